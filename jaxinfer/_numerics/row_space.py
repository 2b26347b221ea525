"""Factors of a least-squares problem of any rank, in any units. Nothing here is differentiated.

The problem is `|x @ w - y|^2 + |w / units|^2`, in which the last term is a prior, or else only breaks ties.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.small import dot


class NullSpace(NamedTuple):
    """The directions that the data do not resolve. Each moves a free regressor, and the basic ones that make it up.

    Written like this, it has exact zeros for the regressors that take no part, however small their units.
    """

    units: Array  # (K,)
    free: Array  # (K,), one or zero
    basic: Array  # (R, K), one-hot
    recipes: Array  # (R, K), each regressor in terms of the basic ones
    axes: Array  # (K, R), an orthonormal basis of the resolved directions

    def solve(self, b: Array) -> Array:
        """The inverse of the prior's precision within this space, times `(K, M)`."""
        units, free = self.units[:, None], self.free[:, None]
        c = free * (units * b - self.recipes.T @ (self.basic @ (units * b)))
        c = free * (c - self.axes @ (self.axes.T @ c))
        return units * (c - self.basic.T @ (self.recipes @ c))


class Factors(NamedTuple):
    """With `R` the smaller side of the data. A direction that is not resolved has zeros."""

    span: Array  # (K, R)
    mix: Array | None  # (R, R). For wide data, it is cheaper to keep this apart from the span
    solution: Array  # (K, M)
    null: NullSpace
    # The same sum of squares with `R` rows, `|upper @ w - targets|^2 + remainder`. Valid only without a prior.
    upper: Array  # (R, K)
    targets: Array  # (R, M)
    remainder: Array  # (M,)

    @property
    def root(self) -> Array:
        """`root @ root.T` is the inverse Hessian in the resolved directions."""
        return self.span if self.mix is None else self.span @ self.mix

    def solve(self, b: Array) -> Array:
        """`root @ root.T @ b`."""
        c = dot(b.T, self.span).T
        return dot(self.span, c if self.mix is None else dot(self.mix, dot(c.T, self.mix).T))


def whiten(gram: Array, squares: Array, floors: Array, varies: Array, limit: float) -> tuple[Array, Array, Array]:
    """`lower` with `lower @ lower.T == gram` on the entries that vary, its inverse, and whether they are accurate.

    `squares` is the diagonal from which `gram` was computed, `floors` the sums of squares that are not resolved, and
    `limit` the largest condition of `gram`, once scaled, that will do.
    """
    scale, eye = reciprocal(jnp.sqrt(squares), varies), jnp.eye(len(gram), dtype=gram.dtype)
    lower = lax.linalg.cholesky(scale[:, None] * gram * scale + eye * ~varies, symmetrize_input=False)
    inverse = solve_triangular(lower, eye, lower=True)
    inflation = (inverse**2).sum(0)
    accurate = (inflation @ inflation < limit**2 + 4 * len(gram)) & (inflation @ (floors * scale * scale) < 1)
    return (varies * jnp.sqrt(squares))[:, None] * lower, inverse * scale, accurate


def _without_pivots(units: Array, free: Array, axes: Array) -> NullSpace:
    return NullSpace(units, free.astype(units.dtype), jnp.zeros_like(axes.T), jnp.zeros_like(axes.T), axes)


def from_columns(lower: Array, inverse: Array, products: Array, units: Array) -> Factors:
    """The factors from `whiten` of the Hessian. `products` is `x.T @ y`, and the caller supplies the remainder."""
    targets, null = inverse @ products, _without_pivots(units, jnp.diag(lower) == 0, jnp.zeros_like(lower))
    return Factors(inverse.T, None, inverse.T @ targets, null, lower.T, targets, jnp.zeros_like(targets[0]))


def _solve_within(square: Array, targets: Array, prior: bool) -> tuple[Array, Array]:
    """The root and the solution of a square problem in units of one. Each zero row has a zero column too."""
    size = len(square)
    ridge = jnp.diag((prior | (square == 0).all(1)).astype(square.dtype))
    upper = jnp.linalg.qr(jnp.block([[square, targets], [ridge, jnp.zeros_like(targets)]]), "r")[:size]
    root = solve_triangular(upper[:, :size], jnp.eye(size, dtype=upper.dtype))
    return root, root @ upper[:, size:]


def from_rows(x: Array, y: Array, floors: Array, units: Array, prior: bool, limit: float) -> tuple[Factors, Array]:
    """The factors of no more rows than columns, from the products of the rows; and whether they are accurate."""
    scaled = x * units
    gram = scaled @ scaled.T
    varies = (x != 0).any(1)
    noise = jnp.full_like(gram[0], floors @ units**2 / len(x))
    lower, inverse, accurate = whiten(gram, jnp.diag(gram), noise, varies, limit)
    span, targets = (scaled * units).T, y * varies[:, None]
    root, solution = _solve_within(lower, targets, prior)
    null = _without_pivots(units, jnp.ones_like(units), (inverse @ scaled).T)
    factors = Factors(
        span, inverse.T @ root, dot(span, inverse.T @ solution), null, x, targets, ((y - targets) ** 2).sum(0)
    )
    return factors, accurate


class _Elimination(NamedTuple):
    x: Array  # what is left of the columns
    y: Array
    recipes: Array  # (R, K), the multiples of each pivot column that have been taken from them
    floors: Array  # (K,), infinite once a column has dropped out
    pivot_floors: Array  # (R,)


def _eliminate(x: Array, y: Array, floors: Array, sizes: Array) -> tuple[_Elimination, tuple[Array, Array, Array]]:
    """Gram-Schmidt on the columns of `x`, those of the largest `sizes` first.

    A column drops out once what is left of it is under its floor plus those of the columns that were taken from it.
    Returns the end, and for each step its one-hot pivot and its rows of the factors of `x` and `y`.
    """

    def step(now: _Elimination, index: Array) -> tuple[_Elimination, tuple[Array, Array, Array]]:
        squares = (now.x**2).sum(0)
        alive = squares > now.floors + (now.pivot_floors[:, None] * now.recipes**2).sum(0)
        pivot = jnp.argmax(jnp.where(alive, jnp.sqrt(squares) * sizes, -1))
        basic = (jnp.arange(len(floors)) == pivot) & alive
        scale = reciprocal(jnp.sqrt(squares[pivot]), alive[pivot])
        direction = now.x[:, pivot] * scale
        row, target = jnp.where(alive, dot(direction, now.x), 0), direction @ now.y
        # Twice, or the rounding of that sum would stay behind and pass for rank.
        row += jnp.where(alive, dot(direction, now.x - jnp.outer(direction, row)), 0)
        new = _Elimination(
            now.x - jnp.outer(direction, row),
            now.y - jnp.outer(direction, target),
            now.recipes + jnp.outer((steps == index) - now.recipes[:, pivot], row * scale),
            jnp.where(alive & ~basic, now.floors + jnp.finfo(x.dtype).eps ** 2 * squares, jnp.inf),
            now.pivot_floors.at[index].set(jnp.where(alive[pivot], now.floors[pivot], 0)),
        )
        return new, (basic.astype(x.dtype), row, target)

    steps = jnp.arange(min(x.shape))
    none = jnp.zeros_like(x[: len(steps)])
    return lax.scan(step, _Elimination(x, y, none, floors, none[:, 0]), steps)


def by_elimination(x: Array, y: Array, floors: Array, units: Array, prior: bool) -> Factors:
    """The factors for any condition and rank.

    An SVD would find the rank too, but its null vectors hold rounding errors in the regressors that take no part. In
    mixed units, the solution of least norm would exploit those.
    """
    spread = jnp.sqrt((x**2).sum(0))
    scale, sizes = reciprocal(spread, spread > 0), spread * units
    end, (basic, upper, targets) = _eliminate(x * scale, y, floors * scale * scale, sizes)
    triangle, used, free = jnp.triu(upper @ basic.T), basic.sum(1) > 0, 1 - basic.sum(0)
    unused, pivots = jnp.diag(~used).astype(x.dtype), basic @ sizes
    recipes = end.recipes * free * sizes * reciprocal(pivots, used)[:, None] + basic
    # The order of the pivots keeps the recipes small, so their products lose nothing.
    lower = jnp.linalg.cholesky(recipes @ recipes.T + unused)
    axes = solve_triangular(lower, recipes, lower=True).T
    root, solution = _solve_within((triangle * pivots) @ lower, targets, prior)
    null, span = NullSpace(units, free, basic, recipes, axes), units[:, None] * axes
    return Factors(span, root, span @ solution, null, upper * spread, targets, (end.y**2).sum(0))
