"""The parameters, and the sources, densities and draws that they give."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import draws, small
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled, qr
from jaxinfer._numerics.factor import safe_sqrt
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, field, fixed, nonnegative, parameters
from jaxinfer.factor_analysis import _posterior
from jaxinfer.ica import _noisy, _sources

_AXES = {"mean": "D", "mixing": "DM", "noise_variance": "D", "tails": "M"}


@parameters
class Params(Replaceable):
    """A linear mixture of independent sources.

    Attributes:
        mean: `(D,)`.
        mixing: `(D, M)`.
        noise_variance: `(D,)`; zeros or `None` for a model without noise.
        tails: `(M,)`, positive for a source with heavy tails and negative for one with light tails; `None` is heavy.
    """

    mean: Array
    mixing: Array
    noise_variance: Array | None = field(constraint=nonnegative, default=None)
    tails: Array | None = field(constraint=fixed, default=None)


def _noise(params: Params) -> Array:
    return jnp.zeros_like(params.mean) if params.noise_variance is None else params.noise_variance


def _heavy(params: Params) -> Array:
    return jnp.ones(params.mixing.shape[1], bool) if params.tails is None else params.tails >= 0


def _row_sizes(mixing: Array) -> Array:
    sizes = lax.stop_gradient(jnp.abs(mixing).max(1))
    return jnp.where(sizes > 0, sizes, 1)


def _unmixing(mixing: Array) -> tuple[Array, Array]:
    """The pseudo-inverse, with zeros for a column of zeros; and the log determinant of a square matrix."""
    size, count = mixing.shape
    # Where the sources can make any row, scaling the features changes nothing but the rounding.
    sizes = _row_sizes(mixing)[:, None] if count >= size else jnp.ones((size, 1), mixing.dtype)
    absent = jnp.diag((mixing == 0).all(0).astype(mixing.dtype))
    q, r = qr(jnp.concatenate([mixing / sizes, absent]))
    volume = jnp.log(jnp.abs(jnp.diag(r))).sum() + jnp.log(sizes).sum()
    return solve_triangular(r, (q[:size] / sizes).T), jnp.where(absent.any(), jnp.nan, volume)


@compiled()
def _transform(params: Params, x: Array) -> Array:
    mixing, noise = params.mixing, _noise(params)
    # Least squares needs a column of zeros for each source beyond the number of sensors.
    plain = (noise == 0).all() & ((mixing != 0).any(0).sum() <= len(mixing))

    def exact() -> Array:
        return _tables.project(x, params.mean, _unmixing(mixing)[0].T)

    def noisy() -> Array:
        floors = (4 * jnp.finfo(x.dtype).eps * _row_sizes(mixing)) ** 2
        shared = _posterior.Shared.of(mixing, jnp.where(noise < 0, jnp.nan, jnp.maximum(noise, floors)))
        blocks = Blocks.of(len(x), _posterior.entries(mixing, False))
        return blocks.each(lambda x: _noisy.shifted(shared.posterior((x - params.mean).T), _heavy(params))[0].T, x)

    return lax.cond(everywhere(plain), exact, lambda: lax.cond(plain, exact, noisy))


@on_any_mesh
def transform(params: Params, x: Any) -> Array:
    """The `(N, M)` sources of the rows: by least squares, or with noise their approximate posterior means."""
    params, table, _ = _tables.accept_params(params, Params, _AXES, x)
    return _explained(_transform(params, table.x), table)


def _explained(result: Array, table: Table) -> Array:
    cause = "x has no finite sources: the columns of mixing are dependent, or the data overflow"
    return _tables.explained(result, table, cause=cause)


@on_any_mesh
def reconstruct(params: Params, sources: Any) -> Array:
    """The `(N, D)` rows that `(N, M)` sources give without noise."""
    return _reconstruct(*_tables.accept_latents(params, Params, _AXES, "sources", sources))


@compiled()
def _reconstruct(params: Params, sources: Array) -> Array:
    return params.mean + small.rows_times(sources, params.mixing.T)


def _accept_square(params: Params, x: Any, sample_weight: Any = None) -> tuple[Params, Table]:
    params, table, _ = _tables.accept_params(params, Params, _AXES, x, sample_weight)
    if len(set(params.mixing.shape)) > 1:
        raise ValueError(f"mixing must be square for the rows to have a density, but has shape {params.mixing.shape}")
    if params.noise_variance is not None and _inputs.first_fault(lambda _, v: v != 0, params.noise_variance):
        raise ValueError("noise_variance must be zero: with noise the density has no closed form")
    return params, table


@compiled()
def _log_prob(params: Params, x: Array) -> Array:
    unmixing, volume = _unmixing(params.mixing)

    def block(x: Array) -> Array:
        h = unmixing @ (x - params.mean).T
        return -_sources.surprise(_sources.log_cosh(h), h**2, _heavy(params)[:, None]).sum(0) + 0 * h.sum(0)

    return Blocks.of(*x.shape).each(block, x) - jnp.where(_noise(params).any(), jnp.nan, volume)


@on_any_mesh
def log_prob(params: Params, x: Any) -> Array:
    """The log density of each row, `(N,)`, for a square model without noise."""
    params, table = _accept_square(params, x)
    return _explained(_log_prob(params, table.x), table)


@pooling
def log_likelihood(params: Params, x: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights."""
    params, table = _accept_square(params, x, sample_weight)
    return _explained(_tables.weighted_sum(_log_prob(params, table.x), table.weights), table)


@on_any_mesh
def sample(key: Array, params: Params, num_samples: int) -> tuple[Array, Array]:
    """Draw the `(num_samples, M)` sources and the `(num_samples, D)` rows."""
    params = _tables.accept_params(params, Params, _AXES)[0]
    return _sample(key, params, _inputs.as_count("num_samples", num_samples, 0))


@compiled("count")
def _sample(key: Array, params: Params, count: int) -> tuple[Array, Array]:
    keys, dtype = jax.random.split(key), params.mean.dtype
    sources = _sources.draw(keys[0], _heavy(params), count, dtype)
    noise = safe_sqrt(_noise(params)) * draws.normal(keys[1], (count, len(params.mean)), dtype)
    return sources, _reconstruct(params, sources) + noise


def num_params(params: Params) -> int:
    """The mean, the mixing matrix and any noise variances."""
    _inputs.check_type(params, Params)
    noisy = _inputs.is_traced(params.noise_variance) or bool(np.any(params.noise_variance))
    return np.size(params.mixing) + np.size(params.mean) * (1 + noisy)
