"""The model's equation on complete data. A window is `order` consecutive steps, oldest first and flattened.

Data far from zero are centred, and the offset is moved to match, so that no digits go to their level.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics.factor import ROUNDINGS
from jaxinfer._numerics.least_squares import precise_dot
from jaxinfer._numerics.small import rows_times
from jaxinfer.ar._params import Params


def window_matrix(coefficients: Array) -> Array:
    """The `(D, order * D)` matrix that predicts a step from the window before it."""
    order, size, _ = coefficients.shape
    return coefficients[::-1].swapaxes(0, 1).reshape(size, order * size)


def from_window_matrix(matrix: Array) -> Array:
    """The inverse of `window_matrix`."""
    size, width = matrix.shape
    return matrix.reshape(size, width // size, size).swapaxes(0, 1)[::-1]


def with_order(params: Params, order: int) -> Params:
    """The same dynamics with at least `order` lags, and no initial law."""
    coefficients = jnp.pad(params.coefficients, [(0, max(order - params.order, 0)), (0, 0), (0, 0)])
    return Params(coefficients, params.offset, params.noise_cov)


def companion(params: Params) -> tuple[Array, Array]:
    """The matrix that moves a window on by one step, and the covariance of the noise that this adds."""
    matrix = window_matrix(params.coefficients)
    size, width = matrix.shape
    shift = jnp.eye(width - size, width, size, dtype=matrix.dtype)
    return jnp.concatenate([shift, matrix]), jnp.pad(params.noise_cov, (width - size, 0))


def centered_offset(params: Params, center: Array) -> Array:
    """The offset of the same model for `y - center`; both are `(B, D)`."""
    eye = jnp.eye(len(params.offset), dtype=center.dtype)
    terms = jnp.concatenate([window_matrix(params.coefficients), -eye, params.offset[:, None]], 1)
    return precise_dot(terms, jnp.pad(jnp.tile(center, params.order + 1), [(0, 0), (0, 1)], constant_values=1)[:, None])


def residuals(params: Params, y: Array, ends: Array) -> Array:
    """The `(B, T - order, D)` errors of the one-step predictions; zero past the `(B,)` ends of the sequences."""
    # The middle step is of the size of most, even if a sequence starts far from its level or explodes.
    order, center = params.order, lax.stop_gradient(jnp.take_along_axis(y, ends[:, None, None] // 2, 1)[:, 0])
    y = y - center[:, None]
    errors = y[:, order:] - centered_offset(params, center)[:, None]

    def subtract(errors: Array, lag: tuple[Array, Array]) -> tuple[Array, None]:
        start, matrix = lag
        return errors - rows_times(lax.dynamic_slice_in_dim(y, start, errors.shape[1], 1), matrix.T), None

    errors, _ = lax.scan(subtract, errors, (order - 1 - jnp.arange(order), params.coefficients))
    return jnp.where(jnp.arange(order, y.shape[1])[:, None] < ends[:, None, None], errors, 0)


def whitener(cov: Array) -> Array:
    """The inverse of the Cholesky factor; NaN if `cov` is singular to rounding."""
    if len(cov) == 1:
        return lax.rsqrt(jnp.where(cov > 0, cov, jnp.nan))
    lower = lax.linalg.cholesky(cov)
    lower = jnp.where(jnp.diag(lower) ** 2 > ROUNDINGS * jnp.finfo(cov.dtype).eps * jnp.diag(cov), lower, jnp.nan)
    return lax.linalg.triangular_solve(lower, jnp.eye(len(cov), dtype=cov.dtype), left_side=True, lower=True)


def noise_log_density(cov: Array, errors: Array, counts: Array) -> Array:
    """Of `(B, T, D)` errors, which are zero but at `(B,)` counts of steps."""
    matrix = whitener(cov)
    normalizer = jnp.log(jnp.diag(matrix) * (2 * math.pi) ** -0.5).sum()
    return counts.astype(cov.dtype) * normalizer - 0.5 * (rows_times(errors, matrix.T) ** 2).sum((1, 2))


def respond(coefficients: Array, windows: Array, inputs: Array) -> Array:
    """The `(T, B, D)` steps that follow `(B, order * D)` windows, when each step adds its `(T, B, D)` input."""
    matrix, size = window_matrix(coefficients), coefficients.shape[-1]

    def step(windows: Array, added: Array) -> tuple[Array, Array]:
        following = windows @ matrix.T + added
        return jnp.concatenate([windows, following], 1)[:, size:], following

    return lax.scan(step, windows, inputs)[1]


def extend(params: Params, windows: Array, noise: Array) -> Array:
    """The `(B, T, D)` steps that follow `(B, order, D)` steps, given their `(B, T, D)` noise."""
    center = lax.stop_gradient(windows[:, -1:].sum(1))  # the last step, and zero at order 0
    inputs = noise.swapaxes(0, 1) + centered_offset(params, center)
    windows = (windows - center[:, None]).reshape(len(windows), -1)
    return (respond(params.coefficients, windows, inputs) + center).swapaxes(0, 1)
