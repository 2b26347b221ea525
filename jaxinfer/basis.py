"""Features for the linear models. Each function takes `x` as `(N, D)`, or `(N,)` for one feature.

None adds a column of ones, because the models have an intercept of their own. All are differentiable.
"""

import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import reduce_terms, rows_times, stored
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import positive, real

__all__ = ["fourier", "polynomial", "rbf"]


@on_any_mesh
def polynomial(x: Any, degree: int, *, interactions: bool = False) -> Array:
    """The powers 1 to `degree` of each feature, lowest first: `(N, degree * D)`.

    Powers of a feature far from zero are nearly collinear, so subtract a reference value first.

    Args:
        x: The rows.
        degree: The highest power.
        interactions: Give every product of up to `degree` features instead, in lexical order within each degree.

    Example:
        >>> print(polynomial([2.0, 3.0], 3))
        [[ 2.  4.  8.]
         [ 3.  9. 27.]]
    """
    table, _ = _tables.accept(x)
    degree, interactions = _inputs.as_count("degree", degree), _inputs.as_flag("interactions", interactions)
    return _tables.explained(_polynomial(table.x, degree, interactions), table)


@compiled("degree", "interactions")
def _polynomial(x: Array, degree: int, interactions: bool) -> Array:
    def terms(power: int) -> Array:
        if not interactions:
            return x**power
        factors = zip(*itertools.combinations_with_replacement(range(x.shape[1]), power), strict=True)
        return math.prod((x[:, jnp.array(index)] for index in factors), start=jnp.ones((), x.dtype))

    features = jnp.concatenate([terms(power) for power in range(1, degree + 1)], 1)
    return jnp.where(jnp.isinf(features), jnp.nan, features)


@on_any_mesh
def rbf(x: Any, centers: Any, width: Any) -> Array:
    """Gaussian bumps, `exp(-|x - centers[m]|^2 / (2 width^2))`: `(N, M)`.

    Args:
        x: The rows.
        centers: `(M, D)`, or `(M,)` for one feature.
        width: A scalar; `(M,)`, one for each centre; or `(1, D)` or `(M, D)`, one for each feature.

    Example:
        >>> print(rbf([0.0], [0.0, 2.0], 2.0).round(2))
        [[1.   0.61]]
    """
    table, arrays = _tables.accept(x, centers=centers, width=width)
    size = table.x.shape[1]
    centers, width = _tables.as_matrix("centers", arrays["centers"], size), _inputs.as_array("width", arrays["width"])
    _inputs.check_shape("width", width, (), centers.shape[:1], (1, size), centers.shape)
    real.check("centers", centers)
    positive.check("width", width)
    return _tables.explained(_rbf(table.x, centers, width), table)


@compiled()
def _rbf(x: Array, centers: Array, width: Array) -> Array:
    scale = jnp.broadcast_to(1 / (width[:, None] if width.ndim == 1 else width), centers.shape)
    x = jnp.where(jnp.isinf(x), jnp.nan, x)
    # Direct differences, a few features at a time: expanding the square would lose the digits of distant data.
    squares = reduce_terms(jnp.add, lambda a, b, s: ((a[:, None] - b) * s) ** 2, x.T, centers.T, scale.T)
    return jnp.exp(-squares / 2)


@on_any_mesh
def fourier(x: Any, frequencies: Any) -> Array:
    """The sines of `2 pi x @ frequencies[m]`, and then the cosines: `(N, 2 M)`.

    Args:
        x: The rows.
        frequencies: In cycles per unit of `x`: `(M, D)`, or `(M,)` for one feature.

    Example:
        >>> print(fourier([1.0], [1 / 12]).round(2))
        [[0.5  0.87]]
    """
    table, arrays = _tables.accept(x, frequencies=frequencies)
    frequencies = _tables.as_matrix("frequencies", arrays["frequencies"], table.x.shape[1])
    real.check("frequencies", frequencies)
    return _tables.explained(_fourier(table.x, frequencies), table)


@compiled()
def _fourier(x: Array, frequencies: Array) -> Array:
    cycles = rows_times(x, frequencies.T)
    angles = stored(2 * jnp.pi * (cycles - jnp.round(cycles))).ravel()  # flat, which XLA vectorises
    return jnp.concatenate([stored(wave(angles)).reshape(cycles.shape) for wave in (jnp.sin, jnp.cos)], 1)
