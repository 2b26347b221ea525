"""`K` Gaussians against `N` rows with gaps: their log densities, and the weighted moments of their errors.

Means are `(K, D)`, and a spread is `(K, D)` variances or `(K, D, D)` covariances. Differences from a mean are always
taken first, so data far from zero cost no digits. A feature that earlier ones determine adds nothing to the density.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.linalg import solve_triangular

from jaxinfer._numerics import batching, factor, small
from jaxinfer._numerics.columns import sum_in_blocks, sum_terms, table_in_blocks
from jaxinfer._numerics.compile import protected
from jaxinfer.distributions._gaussian import ROUNDINGS, error_log_densities
from jaxinfer.distributions._rows import Rows

# Up to this many features, products with a covariance's factor are written out, and fuse into one pass over the rows.
FEW_FEATURES = 6
# Up to this many features, `eliminate` is as fast as a library call.
ELIMINATED = 8


class Eliminated(NamedTuple):
    """Errors from a Gaussian's mean after each observed feature is regressed out of the later and the missing ones."""

    errors: Array  # (D, columns, *lanes)
    cov: Array  # (D, D, *lanes): between missing features, their covariance given the observed ones
    variances: Array  # (D, *lanes): of the errors of observed features


def _cutoff(cov: Array) -> float:
    """The share of a variance that is only rounding."""
    return (2 + len(cov) / 2) * float(jnp.finfo(cov.dtype).eps)


def eliminate(cov: Array, errors: Array, observed: Array, floors: Array | None = None) -> Eliminated:
    """In the layout of `small`. Variances are raised to any `floors`; else they are zero or NaN if not positive."""
    index, marginal = small.index_like(len(cov), cov), lax.stop_gradient(small.diagonal(cov))
    cutoff, spread = _cutoff(cov), jnp.sqrt(marginal)

    def step(state: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], Array]:
        errors, cov = state
        row, later = small.stored(cov[i]), (index > i) | ~observed
        variance = row[i]
        if floors is None:
            stray = (index >= i) & ~(jnp.abs(row) <= factor.INDEFINITE * spread * spread[i])
            variance = jnp.where(variance > cutoff * marginal[i], variance, jnp.where(stray.any(0), jnp.nan, 0))
        else:
            variance = jnp.maximum(variance, floors[i])
        inverse = small.stored(factor.reciprocal(variance, observed[i] & (variance != 0)))
        ratios = small.stored(jnp.where(later, row * inverse, 0))[:, None]
        return (errors - ratios * small.stored(errors[i]), cov - ratios * row), variance

    lanes = jnp.broadcast_shapes(cov.shape[2:], errors.shape[2:], observed.shape[1:])
    errors, cov = (jnp.broadcast_to(x, x.shape[:2] + lanes) for x in (errors, cov))
    (errors, cov), variances = lax.scan(step, (errors, cov), jnp.arange(len(cov)))
    return Eliminated(errors, cov, variances)


def _as_lanes(cov: Array) -> Array:
    return small.symmetrize(small.to_lanes(cov))


def eliminate_rows(mean: Array, cov: Array, values: Array, observed: Array) -> Eliminated:
    """With lanes `(K, rows)`. The error of a missing feature comes back as minus its conditional mean."""
    errors = jnp.where(observed[:, None], values[:, None] - mean.T[..., None], 0)
    return eliminate(_as_lanes(cov)[..., None], errors[:, None], observed[:, None])


class Moments(NamedTuple):
    """Weighted sums over the rows: of one, of the errors from a centre, and of their squares or outer products."""

    weight: Array  # (K, D), or (K, 1) beside outer products
    first: Array  # (K, D)
    second: Array  # (K, D) or (K, D, D)


def diagonal_moments(center: Array, rows: Rows, weights: Array) -> Moments:
    def term(power: int, x: Array, observed: Array, weights: Array) -> Array:
        return functools.reduce(jnp.multiply, [x - center[..., None]] * power, jnp.where(observed, weights, 0))

    arrays = rows.values, rows.observed, weights[:, None]
    return Moments(*(sum_terms(functools.partial(term, power), center.size, *arrays) for power in range(3)))


def moments_of_errors(errors: Array, weights: Array) -> Moments:
    weighted = weights[:, None] * errors
    return Moments(weights.sum(1, keepdims=True), weighted.sum(-1), small.inner_products(weighted, errors))


def whole_moments(center: Array, values: Array, weights: Array) -> Moments:
    """With outer products, of rows without gaps."""
    at, size = center[..., None], len(values)
    if size > FEW_FEATURES:
        return sum_in_blocks(lambda x, w: moments_of_errors(x - at, w), center.size, values, weights)
    return Moments(
        weights.sum(1, keepdims=True),
        sum_terms(lambda x, w: w[:, None] * (x - at), center.size, values, weights),
        sum_terms(
            lambda x, w: (w[:, None] * (x - at))[:, None] * (x - at)[:, :, None], at.size * size, values, weights
        ),
    )


class Whitener(NamedTuple):
    """What turns the errors of whole rows into independent ones."""

    matrix: Array  # (D, D, K), unit lower triangular
    variances: Array  # (D, K, 1)
    slack: Array  # (D, K, 1): how far from zero rounding can take an error that has no variance


def unless_definite(cov: Array, floors: Array, definite: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """The first function, if elimination would be slow and a library finds all its pivots well above the floors."""
    if len(cov) <= ELIMINATED:
        return otherwise()
    lower = lax.linalg.cholesky(small.from_lanes(lax.stop_gradient(cov)), symmetrize_input=False)
    return lax.cond(batching.everywhere(2 * floors < jnp.diagonal(lower, 0, 1, 2).T ** 2), definite, otherwise)


def whitener(mean: Array, spread: Array) -> Whitener | None:
    """`None` for variances."""
    if is_diagonal(mean, spread):
        return None
    cov = _as_lanes(spread)
    eye = small.identity(len(cov), cov)

    def by_library() -> tuple[Array, Array]:
        lower = lax.linalg.cholesky(small.from_lanes(cov), symmetrize_input=False)
        roots, eyes = jnp.diagonal(lower, 0, 1, 2), jnp.broadcast_to(eye[..., 0], lower.shape)
        return small.to_lanes(solve_triangular(lower / roots[:, None], eyes, lower=True)), roots.T**2

    floors = _cutoff(cov) * small.diagonal(cov)
    matrix, variances = unless_definite(
        cov, floors, by_library, lambda: eliminate(cov, eye, jnp.ones((len(cov), 1), bool))[::2]
    )
    sizes = jnp.abs(mean.T) + 4 * jnp.sqrt(small.diagonal(cov))
    slack = ROUNDINGS * jnp.finfo(cov.dtype).eps * small.row_sums(lax.stop_gradient(jnp.abs(matrix) * sizes))
    return Whitener(matrix, variances[..., None], slack[..., None])


@jax.custom_jvp
def _quadratic(mean: Array, spread: Array, rows: Rows, white: Whitener | None) -> Array:
    """`table` for variances, or for rows without gaps. Derivatives go through `spread`, and not its whitener."""
    values = rows.values
    if white is None:

        def term(x: Array, observed: Array, center: Array, variance: Array) -> Array:
            slack = ROUNDINGS * jnp.finfo(x.dtype).eps * jnp.abs(center)
            return jnp.where(observed, error_log_densities(x - center, variance, slack), 0)

        observed = jnp.broadcast_to(rows.observed, values.shape)
        return small.reduce_terms(jnp.add, term, values, observed, mean.T[..., None], spread.T[..., None])

    def of_block(values: Array) -> Array:
        errors = small.from_lanes(white.matrix) @ (values - mean[..., None])
        return small.reduce_terms(jnp.add, error_log_densities, jnp.swapaxes(errors, 0, 1), *white[1:])

    if len(values) > FEW_FEATURES:
        return table_in_blocks(of_block, mean.size, values)
    errors = [row - center[:, None] for row, center in zip(values, mean.T, strict=True)]
    errors = [sum((white.matrix[i, j, :, None] * errors[j] for j in range(i)), e) for i, e in enumerate(errors)]
    return functools.reduce(jnp.add, map(error_log_densities, errors, *white[1:]))


@functools.partial(_quadratic.defjvp, symbolic_zeros=True)
@jax.default_matmul_precision("highest")
def _quadratic_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The change is a quadratic in the errors: the transpose of their moments, so a gradient is an M step's work."""
    (mean, spread, rows, white), shift = primals, tangents[2].values
    moved, stretched = (jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t for t in tangents[:2])
    if white is None:
        precision = factor.reciprocal(spread, spread != 0)
        moments, solve = functools.partial(diagonal_moments, mean, rows), lambda x: precision[..., None] * x
        terms = Moments(-precision * stretched / 2, precision * moved, precision * stretched * precision / 2)
    else:
        matrix, variances = small.from_lanes(white.matrix), jnp.swapaxes(white.variances, 0, 1)
        precision = matrix.mT @ (matrix * factor.reciprocal(variances, variances != 0))
        moments, solve = functools.partial(whole_moments, mean, rows.values), lambda x: precision @ x
        curvature = precision @ (stretched + stretched.mT) @ precision / 4
        terms = Moments(-(precision * stretched).sum((1, 2))[:, None] / 2, solve(moved[..., None])[..., 0], curvature)
    result = _quadratic(*primals)
    (change,) = jax.vjp(moments, jnp.zeros_like(result))[1](terms)
    if not isinstance(shift, SymbolicZero):
        change -= (solve(rows.values - mean[..., None]) * jnp.where(rows.observed, shift, 0)).sum(1)
    return result, change


def is_diagonal(mean: Array, spread: Array) -> bool:
    return spread.size == mean.size


def table(mean: Array, spread: Array, rows: Rows, white: Whitener | None) -> Array:
    """The log density of each row under each Gaussian, `(K, N)`; zero for a row that is not observed."""
    if white is None:
        return protected(_quadratic)(mean, spread.reshape(mean.shape), rows, None)

    def with_gaps(values: Array, observed: Array) -> Array:
        errors, _, variances = eliminate_rows(mean, spread, values, observed)
        # The last term is NaN if a covariance is indefinite anywhere.
        terms = error_log_densities(errors[:, 0], variances, white.slack) + 0 * white.variances
        return jnp.where(observed[:, None], terms, 0).sum(0)

    return rows.branch(
        lambda: jnp.where(rows.observed[0], _quadratic(mean, spread, rows, white), 0),
        lambda: table_in_blocks(with_gaps, spread.size, rows.values, rows.observed),
    )
