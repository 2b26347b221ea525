"""Weighted least squares: the one routine behind every regression in the library.

Rows are read in blocks that fit the cache, so the matrix of regressors is never formed. The centred and scaled Gram
matrix gives a first solution and an estimate of its error; if that is too large, a QR factorisation gives a better one
and decides the rank. A correction from the residuals then follows. Its derivatives, of any order, are those of the
exact solution, so nothing before it is differentiated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.small import inner_products

# A block holds about this many numbers, but at least so many rows for each column.
BLOCK_ENTRIES, ROWS_PER_COLUMN = 2**16, 32
# Variation is not resolved if it is under these multiples of `eps`: of a column's size, which the rounding of the data
# can explain, or of its spread, which that of the factorisation can.
DATA_ROUNDINGS, SOLVER_ROUNDINGS = 0.5, 6


class Solution(NamedTuple):
    """The predictor `intercept + x @ coefficients`."""

    coefficients: Array  # (K, M)
    intercept: Array  # (M,), which makes up for the rounding of the coefficients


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


class _Rows(NamedTuple):
    x: Array
    y: Array
    weights: Array | None
    x_center: Array
    y_center: Array
    window: int

    def map(self, function: Callable[[Array, Array], Array]) -> Array:
        """Stack `function(columns, weights)` over the blocks. `columns` holds ones, regressors and targets as rows."""
        total, width = len(self.y), 1 + self.window * self.x.shape[1] + self.y.shape[1]
        count = -(-total // max(BLOCK_ENTRIES // width, ROWS_PER_COLUMN * width))
        size = -(-total // count)

        def block(first: Array | int) -> Array:
            start = jnp.minimum(first, total - size)  # the last block overlaps its neighbour, with zero weights
            x = (lax.dynamic_slice_in_dim(self.x, start, size + self.window - 1) - self.x_center).T
            y = (lax.dynamic_slice_in_dim(self.y, start, size) - self.y_center).T
            lags = [x[:, i : i + size] for i in range(self.window)]
            weights = (start + jnp.arange(size) >= first).astype(y.dtype)
            if self.weights is not None:
                weights *= lax.dynamic_slice_in_dim(self.weights, start, size)
            return function(jnp.concatenate([jnp.ones_like(y[:1]), *lags, y]), weights)

        return block(0)[None] if count == 1 else lax.map(jax.checkpoint(block), size * jnp.arange(count))


def _by_cholesky(gram: Array, squares: Array, floors: Array) -> tuple[Array, Array, Array]:
    """A root of the inverse Gram matrix of the regressors, the coefficients, and whether one correction will do.

    `squares` is the diagonal from which `gram` was computed, and `floors` the sums of squares that are not resolved.
    """
    size, eps = len(floors), jnp.finfo(gram.dtype).eps
    varies = jnp.diag(gram)[:size] + SOLVER_ROUNDINGS * eps * squares > floors
    scale = reciprocal(jnp.sqrt(squares), varies)[:, None]
    eye = jnp.eye(size, dtype=gram.dtype)
    lower = lax.linalg.cholesky(scale * gram[:size, :size] * scale.T + eye * ~varies, symmetrize_input=False)
    root = lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True).T
    inflation = (root**2).sum(1)
    # The correction squares the error `eps * condition`, which matches QR's `eps * sqrt(condition)` up to this bound.
    accurate = (inflation @ inflation < eps ** (-4 / 3)) & (inflation @ (floors * scale[:, 0] ** 2) < 1)
    root *= scale
    return root, root @ (root.T @ gram[:size, size:]), accurate


def _by_qr(rows: _Rows, intercept: bool, penalty: Array | None, squares: Array, floors: Array) -> tuple[Array, Array]:
    """The same for any condition and rank."""
    size, eps = len(floors), jnp.finfo(floors.dtype).eps
    parts = rows.map(lambda columns, weights: jnp.linalg.qr((columns * jnp.sqrt(weights))[1 - intercept :].T, "r"))
    width = parts.shape[-1]
    extra = jnp.zeros((width, width), parts.dtype)
    if penalty is not None:
        spread = jnp.sqrt(jnp.maximum(jnp.diag(penalty), 0))
        scale = reciprocal(spread, spread > 0)
        values, vectors = jnp.linalg.eigh(scale[:, None] * penalty * scale)
        extra = jnp.pad(jnp.sqrt(jnp.maximum(values, 0))[:, None] * vectors.T * spread, (int(intercept), 0))
    upper = jnp.linalg.qr(jnp.concatenate([parts.reshape(-1, width), extra]), "r")[intercept:, intercept:]
    x, y = upper[:size, :size], upper[:size, size:]
    floors += (SOLVER_ROUNDINGS * eps) ** 2 * squares
    norms = (x**2).sum(0)
    scale = reciprocal(jnp.sqrt(norms), norms > floors)
    left, values, right = jnp.linalg.svd(jnp.nan_to_num(x * scale), full_matrices=False)
    resolved = values**2 > jnp.maximum(right**2 @ (floors * scale**2), (eps * values[0]) ** 2)
    root = scale[:, None] * right.T * reciprocal(values, resolved)
    return root, root @ (left.T @ y)


def solve(
    x: Array,
    y: Array,
    weights: Array | None = None,
    *,
    window: int = 1,
    intercept: bool = True,
    penalty: Array | None = None,
) -> Solution:
    """Minimise `sum_n weights[n] * |y[n] - intercept - x[n] @ coefficients|^2`. Call it from a `compiled` function.

    Directions in which the regressors vary by no more than their rounding are left out. The coefficients then have the
    least norm in units of each regressor's spread, so a constant gets none and duplicates share theirs. Derivatives
    treat those directions as fixed.

    Args:
        x: `(N, K)`. Values must be finite even in rows of no weight.
        y: `(N, M)`.
        weights: `(N,)`, non-negative with a positive sum; by default ones.
        window: The regressors of row `n` are `x[n : n + window]`, flattened. So `x` has at least `N + window - 1` rows,
            and `K / window` columns.
        intercept: Whether to fit one; otherwise it is zero.
        penalty: `(K + M, K + M)`, positive semi-definite, added to the centred Gram matrix of `[x, y]`. It is the
            summed covariance of uncertain rows, or the precision of a prior.
    """
    if window * x.shape[1] == 0:  # a column of zeros gets no coefficient
        padded = None if penalty is None else jnp.pad(penalty, (1, 0))
        solution = solve(jnp.zeros_like(y[:, :1]), y, weights, intercept=intercept, penalty=padded)
        return Solution(solution.coefficients[:0], solution.intercept)

    def center(a: Array) -> Array:
        """Near enough the mean: the column of ones takes up the rest."""
        if not intercept:
            return jnp.zeros_like(a[0])
        return lax.stop_gradient(a.mean(0) if weights is None else (weights[:, None] * a).sum(0) / weights.sum())

    rows = _Rows(x, y, weights, center(x[: len(y)]), center(y), window)
    size, x_center = window * x.shape[1], jnp.tile(rows.x_center, window)
    moments = rows.map(lambda columns, weights: inner_products(columns * weights, columns)).sum(0)
    count, products = moments[0, 0], moments[1:, 1:] if penalty is None else moments[1:, 1:] + penalty
    means = moments[0, 1:] / count * intercept
    gram = products - count * means[:, None] * means

    squares = jnp.diag(products)[:size]
    floors = count * (DATA_ROUNDINGS * jnp.finfo(y.dtype).eps * x_center) ** 2
    fixed_rows = _Rows(*lax.stop_gradient(rows[:-1]), window)
    fixed_gram, fixed_penalty, squares, floors = lax.stop_gradient((gram, penalty, squares, floors))
    *fast, accurate = _by_cholesky(fixed_gram, squares, floors)
    root, first = lax.cond(
        everywhere(accurate),
        lambda: tuple(fast),
        lambda: _by_qr(fixed_rows, intercept, fixed_penalty, squares, floors),
    )

    # The constant is taken out first: one left in the residuals would swamp their correlation with the regressors.
    level = lax.stop_gradient(means[size:] - means[:size] @ first)
    to_residuals = jnp.concatenate([-level[None], -first, jnp.eye(y.shape[1], dtype=y.dtype)]).T

    def correlate(columns: Array, weights: Array) -> Array:
        return inner_products(columns, to_residuals @ columns * weights)[: 1 + size]

    sums = rows.map(correlate).sum(0)
    slope = sums[1:] - means[:size, None] * sums[0]
    if penalty is not None:
        slope += penalty[:size, size:] - penalty[:size, :size] @ first
    coefficients = first + lax.custom_linear_solve(
        lambda a: gram[:size, :size] @ a, slope, lambda _, b: root @ (root.T @ b), symmetric=True
    )
    level += (sums[0] / count - means[:size] @ (coefficients - first)) * intercept
    terms = jnp.concatenate([coefficients, rows.y_center[None], level[None]]).T
    return Solution(coefficients, precise_dot(terms, jnp.concatenate([-x_center, jnp.ones(2, y.dtype)])))
