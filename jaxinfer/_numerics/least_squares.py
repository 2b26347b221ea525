"""Weighted least squares: the one routine behind every regression in the library.

The centred and scaled Gram matrix gives a first solution and an estimate of its error; if that is too large, a QR
factorisation gives a better one and decides the rank. A correction from the residuals then follows. None of this is
differentiated: derivatives come from the normal equations.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import row_space
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.implicit import at_root, with_derivatives
from jaxinfer._numerics.row_space import Factors
from jaxinfer._numerics.rows import Rows, rough_mean
from jaxinfer._numerics.small import dot, inner_products, stored
from jaxinfer._numerics.squares import ROWS_PER_COLUMN, SOLVER_ROUNDINGS, floors_of, moments, triangle

# The Gram matrix serves while its condition is under `eps` to this power. The correction then squares an error of
# `sqrt(eps)`, and the rounding of the sums cannot pass for rank.
CORRECTED = -0.5


def precise_dot(a: Array, b: Array) -> Array:
    """`(a * b).sum(-1)` with half as many digits again, for sums that cancel, as a distant intercept does."""
    info = jnp.finfo(a.dtype)

    def leading(x: Array, bits: int) -> Array:
        return lax.reduce_precision(lax.stop_gradient(x), info.nexp, bits)

    # Products of half-length numbers are exact, and so is a sum of multiples of one power of two.
    a_high, b_high = (leading(x, (info.nmant - 1) // 2) for x in (a, b))
    products = a_high * b_high
    unit = jnp.maximum(leading(jnp.abs(products).sum(-1, keepdims=True), 0) * (2 * info.eps), info.tiny)
    coarse = jnp.round(products / unit) * unit
    return coarse.sum(-1) + (products - coarse + (a_high * (b - b_high) + (a - a_high) * b)).sum(-1)


class Factored(NamedTuple):
    """A factored problem. Its coefficients are `(1 + K, M)`: the offset at the centre, then the weights."""

    means: Array  # (K + M,), of the centred rows; zero without an intercept
    share: Array  # one over the total weight; likewise
    squares: Array  # (K,), of the regressors about their centre
    factors: Factors
    by_gram: Array  # whether the Gram matrix served

    def _with_offset(self, weights: Array) -> Array:
        return jnp.concatenate([-self.means[None, : len(weights)] @ weights, weights])

    @property
    def solution(self) -> Array:
        return self._with_offset(self.factors.solution).at[0].add(self.means[len(self.squares) :])

    @property
    def root(self) -> Array:
        """`(1 + K, 1 + R)`. `root @ root.T` is the inverse Hessian in the directions that the data resolve."""
        return jnp.pad(self._with_offset(self.factors.root), ((0, 0), (1, 0))).at[0, 0].set(jnp.sqrt(self.share))

    def _solve(self, b: Array, inverse: Callable[[Array], Array]) -> Array:
        return self._with_offset(inverse(b[1:] - self.means[: len(b) - 1, None] * b[0]))

    def solve(self, b: Array) -> Array:
        """`root @ root.T @ b`."""
        return self._solve(b, self.factors.solve).at[0].add(self.share * b[0])

    def solve_null(self, b: Array) -> Array:
        """The rest of the inverse Hessian times `b`, which a prior alone decides."""
        return self._solve(b, self.factors.null.solve)


def _units(squares: Array, floors: Array, precision: Array | None, scaled: bool) -> Array:
    """The scale of each weight's prior. One without a prior gets a scale so large that it only breaks ties."""
    varies = squares > floors
    if scaled:
        return reciprocal(jnp.sqrt(squares), varies)
    least = jnp.sqrt(jnp.where(varies.any(), jnp.where(varies, squares, jnp.inf).min(), 1))
    if precision is None:
        return jnp.full_like(squares, 1 / least)
    return 1 / jnp.maximum(jnp.sqrt(precision), jnp.finfo(squares.dtype).eps * least)


def _by_elimination(rows: Rows, x: Array, y: Array, squares: Array, units: Array, prior: bool) -> Factors:
    floors = floors_of(rows) + (SOLVER_ROUNDINGS * jnp.finfo(squares.dtype).eps) ** 2 * squares
    return row_space.by_elimination(x, y, floors, units, prior)


def by_gram(
    rows: Rows, precision: Array | None, penalty: Array | None = None, scaled: bool = False, power: float = CORRECTED
) -> Factored:
    """`factorize` from the Gram matrix alone. The factors hold only if `by_gram` is set."""
    size, eps, floors = rows.size, float(jnp.finfo(rows.x.dtype).eps), floors_of(rows)
    sums = moments(rows)
    count, products = sums[0, 0], sums[1:, 1:] if penalty is None else sums[1:, 1:] + penalty
    means = sums[0, 1:] / count * rows.intercept
    gram, squares = products - count * means[:, None] * means, jnp.diag(products)[:size]
    varies = jnp.diag(gram)[:size] + SOLVER_ROUNDINGS * eps * squares > floors
    prior = jnp.zeros_like(squares) if precision is None else precision
    hessian = gram[:size, :size] + jnp.diag(prior)
    lower, inverse, accurate = row_space.whiten(hessian, squares + prior, floors, varies, eps**power)
    factors = row_space.from_columns(lower, inverse, gram[:size, size:], _units(squares, floors, precision, scaled))
    return Factored(means, rows.intercept / count, squares, factors, accurate)


def _factorize_wide(rows: Rows, precision: Array | None, scaled: bool, power: float) -> Factored:
    """The same from the products of the rows, which are no more than the columns."""
    *parts, weights = rows.whole()
    roots = jnp.sqrt(weights)
    parts = [part.T * roots[:, None] for part in parts]
    ones, squares, floors = roots * lax.rsqrt(rows.count), (parts[0] ** 2).sum(0), floors_of(rows)
    means = jnp.concatenate([dot(roots, part) for part in parts]) / rows.count * rows.intercept
    if rows.intercept:  # a reflection moves the means into the heaviest row, which is dropped
        heaviest = jnp.argmax(ones)
        others, share = (jnp.arange(len(ones)) != heaviest)[:, None], ones[:, None] / (1 + ones[heaviest])
        parts = [others * (part - share * (dot(ones, part) + part[heaviest])) for part in parts]
    x, y = stored(parts[0] * (squares > floors)), parts[1]
    units, prior = _units(squares, floors, precision, scaled), precision is not None
    limit = float(jnp.finfo(x.dtype).eps) ** power
    fast, accurate = row_space.from_rows(x, y, floors * (squares > floors), units, prior, limit)
    factors = lax.cond(everywhere(accurate), lambda: fast, lambda: _by_elimination(rows, x, y, squares, units, prior))
    return Factored(means, rows.intercept / rows.count, squares, factors, jnp.bool_(False))


def factorize(
    rows: Rows,
    precision: Array | None = None,
    *,
    penalty: Array | None = None,
    scaled: bool = False,
    power: float = CORRECTED,
) -> Factored:
    """Factor the problem of `solve`, without derivatives. `power` is as `CORRECTED`."""
    rows, precision, penalty = lax.stop_gradient((rows, precision, penalty))
    if len(rows.y) <= rows.size and penalty is None:
        result = _factorize_wide(rows, precision, scaled, power)
    else:
        result = by_gram(rows, precision, penalty, scaled, power)
        fast, accurate, prior = result.factors, everywhere(result.by_gram), precision is not None

        def slow() -> Factors:
            x, y = jnp.split(triangle(rows, penalty), [rows.size], 1)
            factors = _by_elimination(rows, x, y, result.squares, fast.null.units, prior)
            return factors._replace(span=factors.root, mix=None)

        result = result._replace(factors=lax.cond(accurate, lambda: fast, slow), by_gram=accurate)
    null = result.factors.null
    if precision is not None:  # a direction with neither data nor a prior stays fixed
        null = null._replace(free=null.free * (jnp.sqrt(precision) * null.units > 0.5))
    # Squares that overflow, like data that are not finite, would otherwise pass for a lack of rank.
    means = jnp.where(jnp.isfinite(result.squares).all(), result.means, jnp.nan)
    return result._replace(means=means, factors=result.factors._replace(null=null))


def residual_sums(rows: Rows, coefficients: Array) -> tuple[Array, Array]:
    """The weighted products of the errors with ones and regressors, `(1 + K, M)`, and with themselves, `(M,)`."""

    def block(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
        errors = rows.predict(coefficients, x) - y
        return rows.correlate(x, errors * weights), (errors * weights * errors).sum(1)

    return rows.sum(block)


class Solution(NamedTuple):
    """The predictor `y_center + level + (x - x_center) @ coefficients`."""

    coefficients: Array  # (K, M)
    level: Array  # (M,)
    x_center: Array  # (K,)
    y_center: Array  # (M,)
    squared_errors: Array  # (M,), their weighted sum, or what the rounding of the predictions would add

    @property
    def intercept(self) -> Array:
        """The prediction at zero, which makes up for the rounding of the coefficients."""
        terms = jnp.concatenate([self.coefficients, self.y_center[None], self.level[None]]).T
        return precise_dot(terms, jnp.concatenate([-self.x_center, jnp.ones(2, terms.dtype)]))


def centered(x: Array, y: Array, weights: Array | None = None, *, intercept: bool = True, window: int = 1) -> Rows:
    """`Rows` about constant centres near their means."""
    centers = (rough_mean(a[: len(y)], weights) if intercept else jnp.zeros_like(a[0]) for a in (x, y))
    x_center, y_center = map(lax.stop_gradient, centers)
    return Rows(x, y, weights, x_center, y_center, intercept, window)


def solve(
    rows: Rows, precision: Array | None = None, *, penalty: Array | None = None, scaled: bool = False
) -> Solution:
    """Minimise the weighted squared errors plus `precision @ coefficients**2`. Call it from a `compiled` function.

    Directions in which the regressors vary by no more than their rounding are left out, and the coefficients then have
    the least norm. Derivatives of any order are those of the exact solution; with neither full rank nor a prior, only
    the first ones are, along changes that keep the rank.

    Args:
        rows: The data.
        precision: `(K,)`, non-negative.
        penalty: `(K + M, K + M)`, the summed covariance of uncertain rows `[x, y]`, added to their Gram matrix.
        scaled: Take the norm in units of each regressor's spread, and treat the directions left out as fixed.
    """
    size = rows.size
    if size == 0:  # a column of zeros gets no coefficient
        padded = rows.replace(x=jnp.zeros_like(rows.y[:, :1]), x_center=jnp.zeros_like(rows.y_center[:1]), window=1)
        solution = solve(padded, penalty=None if penalty is None else jnp.pad(penalty, (1, 0)), scaled=True)
        return solution._replace(coefficients=solution.coefficients[:0], x_center=solution.x_center[:0])

    def pull(coefficients: Array) -> Array:
        """The slope of the prior and the penalty."""
        weights = coefficients[1:]
        slope = jnp.zeros_like(weights) if precision is None else precision[:, None] * weights
        if penalty is not None:
            slope += penalty[:size, :size] @ weights - penalty[:size, size:]
        return jnp.pad(slope, ((1, 0), (0, 0)))

    factored = factorize(rows, precision, penalty=penalty, scaled=scaled)
    first = factored.solution
    products, squares = residual_sums(rows, first)
    step = -factored.solve(products + pull(first))
    # The level makes up for the rounding of the weights.
    rounding = lax.optimization_barrier(first + step) - first - step
    squares += (step * (products - pull(first + step))).sum(0)
    coefficients = (first + step).at[0].add(-factored.means[:size] @ rounding[1:])

    coefficients = at_root(
        lambda c: residual_sums(rows, c)[0] + pull(c),
        coefficients,
        lambda b: factored.solve(b) if precision is None else factored.solve(b) + factored.solve_null(b),
    )
    if precision is None and not scaled:
        coefficients = _within_row_space(rows, factored, coefficients)
    noise = ((jnp.finfo(first.dtype).eps * jnp.sqrt(factored.squares)[:, None] * first[1:]) ** 2).sum(0)
    squares = with_derivatives(jnp.maximum(squares, noise), residual_sums(rows, coefficients)[1])
    return Solution(coefficients[1:], coefficients[0], jnp.tile(rows.x_center, rows.window), rows.y_center, squares)


def _within_row_space(rows: Rows, factored: Factored, coefficients: Array) -> Array:
    """Give the solution of least norm the derivative that keeps it a combination of the rows as they turn."""
    null = factored.factors.null
    unit = null.units[0]
    dual = factored.solve(lax.stop_gradient(coefficients).at[0].set(0) / unit) / unit * null.free.max()
    combination = residual_sums(rows.replace(y=jnp.zeros_like(rows.y), y_center=0 * rows.y_center), dual)[0]
    return with_derivatives(coefficients, coefficients + factored.solve_null(combination))


def whitened_grams(rows: Rows, root: Array, curvatures: Callable[[Array, Array], Array], count: int = 1) -> Array:
    """`(count, R, R)` Gram matrices of the features `predict(root, x)`, one for each row of `curvatures(x, y)`.

    The features are formed first, so no digits are lost to the condition of the regressors.
    """

    def block(x: Array, y: Array, weights: Array) -> Array:
        features = rows.predict(root, x)
        weighted = (curvatures(x, y) * weights)[:, None] * features
        return inner_products(weighted.reshape(-1, len(weights)), features).reshape(count, len(features), -1)

    return rows.sum(block, scratch=count * root.shape[1], least=ROWS_PER_COLUMN * root.shape[1])


def inverse_root(hessian: Array) -> Array:
    """`root` with `root @ root.T` the inverse of a Hessian, whose rows of zeros stay so."""
    used = jnp.diag(hessian) != 0
    lower = jnp.linalg.cholesky(hessian + jnp.diag(~used))
    return jax.scipy.linalg.solve_triangular(lower, jnp.diag(used).astype(hessian.dtype), lower=True).T
