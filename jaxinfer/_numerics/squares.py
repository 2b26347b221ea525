"""Rows reduced to a square: their Gram matrix, or the triangular factor that keeps twice its digits."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.rows import Rows
from jaxinfer._numerics.small import inner_products

# A block that is reduced to a square has at least so many rows for each column.
ROWS_PER_COLUMN = 8
# Variation is not resolved if it is under these multiples of `eps`: of a column's size, which the rounding of the data
# can explain, or of its spread, which that of the factorisation can.
DATA_ROUNDINGS, SOLVER_ROUNDINGS = 0.5, 6
# A sum over more than a few rows can be off by about so many roundings.
FEW_ROWS, SUM_ROUNDINGS = 128, 100


def _columns(rows: Rows, function: Callable[[Array], Array], summed: bool = False) -> Array:
    """Stack or sum `function` of the blocks of ones, regressors and targets, times the roots of their weights."""

    def block(x: Array, y: Array, weights: Array) -> Array:
        roots = jnp.sqrt(weights)
        return function(rows.join([roots[None], x * roots if rows.is_narrow else (x.T * roots[:, None]).T, y * roots]))

    return (rows.sum if summed else rows.map)(block, least=ROWS_PER_COLUMN * (1 + rows.size + rows.y.shape[1]))


def moments(rows: Rows) -> Array:
    """The weighted products of ones, regressors and targets with each other."""

    def products(columns: Array) -> Array:
        if rows.is_narrow or columns.shape[1] % 2:
            return inner_products(columns, columns)
        # XLA:CPU gives a product with a small result to one thread, and shares out a batch of them.
        halves = columns.T.reshape(2, -1, len(columns))
        return jnp.einsum("pbi,pbj->pij", halves, halves, precision="highest").sum(0)

    return _columns(rows, products, summed=True)


def floors_of(rows: Rows) -> Array:
    """For each regressor, the sum of squares that rounding or underflow can explain."""
    info = jnp.finfo(rows.x.dtype)
    return rows.count * (jnp.tile(DATA_ROUNDINGS * info.eps * rows.x_center, rows.window) ** 2 + info.tiny)


def _penalty_rows(penalty: Array) -> Array:
    spread = jnp.sqrt(jnp.maximum(jnp.diag(penalty), 0))
    scale = reciprocal(spread, spread > 0)
    values, vectors = jnp.linalg.eigh(scale[:, None] * penalty * scale)
    return jnp.sqrt(jnp.maximum(values, 0))[:, None] * vectors.T * spread


def triangle(rows: Rows, penalty: Array | None = None) -> Array:
    """The triangular factor of regressors and targets about their means."""
    skip, eps = int(rows.intercept), jnp.finfo(rows.x.dtype).eps
    width = skip + rows.size + rows.y.shape[1]
    extra = jnp.zeros((width, width), rows.x.dtype) if penalty is None else jnp.pad(_penalty_rows(penalty), (skip, 0))

    def reduce(transform: Callable[[Array], Array]) -> Array:
        # Unless a block is stored, LAPACK's column-major order spreads back to all of `x`, which is then copied.
        parts = _columns(rows, lambda columns: jnp.linalg.qr(transform(rows.stored(columns[1 - skip :]).T), "r"))
        return jnp.linalg.qr(jnp.concatenate([parts.reshape(-1, width), transform(extra)]), "r")

    upper = reduce(lambda part: part)
    if len(rows.y) <= FEW_ROWS:
        return upper[skip:, skip:]
    # Long sums of repeated values, such as indicators, round in one direction and can hide a lack of rank. Dividing
    # the rows by the first factor lifts the weak directions clear of that.
    norms = jnp.linalg.norm(upper, axis=0)
    first = jnp.linalg.qr(jnp.concatenate([upper, jnp.diag(jnp.where(norms > 0, SUM_ROUNDINGS * eps * norms, 1))]), "r")

    def divide(part: Array) -> Array:
        return lax.linalg.triangular_solve(first, part)

    clear = jnp.abs(divide(jnp.diag(norms))[:, : skip + rows.size]) < 1 / (10 * SUM_ROUNDINGS * eps)
    return lax.cond(everywhere(clear), lambda: upper, lambda: reduce(divide) @ first)[skip:, skip:]
