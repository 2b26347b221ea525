"""The rotation of the factors to a simple structure."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._numerics import batching, spectrum
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal, safe_sqrt
from jaxinfer._public import on_any_mesh
from jaxinfer.factor_analysis._params import Params, accept

# The most turns that each pair of factors gets.
SWEEPS = 300


@on_any_mesh
def varimax(params: Params, *, normalize: bool = False) -> Params:
    """The same model, rotated so that the squared loadings of each factor vary most: some large, the rest near zero.

    The factors come back in order of their summed squared loadings, and the largest loading of each is positive.

    Args:
        params: The model.
        normalize: Weigh all features alike, whatever their units, by scaling each one's loadings to unit length.

    Example:
        >>> rotated = varimax(Params([0.0, 0.0], [[2.0, 2.0], [1.0, -1.0]], [1.0, 1.0]))
        >>> print(abs(rotated.loadings).round(2))
        [[2.83 0.  ]
         [0.   1.41]]
    """
    return _varimax(accept(params)[0], _inputs.as_flag("normalize", normalize))


@compiled("normalize")
def _varimax(params: Params, normalize: bool) -> Params:
    loadings, eps = params.loadings, jnp.finfo(params.loadings.dtype).eps
    size, count = loadings.shape
    lengths = safe_sqrt((loadings**2).sum(1))
    lengths = lengths if normalize else lengths.max()

    def turn(columns: Array, pair: Array) -> tuple[Array, Array]:
        """Each pair has a best angle in closed form, so the sweeps cannot rest on a saddle of two factors."""
        a, b = columns[pair]
        u, v = (x[:size] - x[:size].mean() for x in (a * a - b * b, 2 * a * b))
        sine, cosine = 2 * (u * v).sum(), (u * u - v * v).sum()
        flat = jnp.abs(sine) + jnp.abs(cosine) <= 16 * eps * ((a * a + b * b)[:size] ** 2).sum()
        angle = jnp.arctan2(jnp.where(flat, 0, sine), jnp.where(flat, 1, cosine)) / 4
        c, s = jnp.cos(angle), jnp.sin(angle)
        return columns.at[pair].set(jnp.stack([c * a + s * b, c * b - s * a])), jnp.abs(angle) > 16 * eps

    def sweep(columns: Array) -> tuple[Array, Array]:
        columns, moved = lax.scan(turn, columns, jnp.stack(np.triu_indices(count, 1), 1))
        return columns, batching.everywhere(~moved)

    # The rotation itself rides along below the loadings.
    columns = jnp.concatenate([loadings.T * reciprocal(lengths, lengths > 0), jnp.eye(count, dtype=loadings.dtype)], 1)
    start = columns, jnp.bool_(False)
    (columns, _), _ = lax.scan(
        lambda s, _: (lax.cond(s[1], lambda: s, lambda: sweep(s[0])), None), start, length=SWEEPS
    )
    loadings = loadings @ columns[:, size:].T
    loadings = loadings[:, jnp.argsort(-(loadings**2).sum(0))]
    return params.replace(loadings=loadings * spectrum.signs(loadings))
