"""Ways to apply the inverse Hessian.

They work in coordinates that whiten the features, so units and collinearity cost nothing, and a direction that the data
do not resolve has no coordinate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import least_squares
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.least_squares import Factored
from jaxinfer._numerics.loops import select
from jaxinfer._numerics.small import dot
from jaxinfer._numerics.squares import SOLVER_ROUNDINGS, floors_of
from jaxinfer.logistic_regression import _links
from jaxinfer.logistic_regression._objective import Objective

# A sample for a Hessian has at least this many rows for each unknown, and at least `LEAST_ROWS`.
ROWS_PER_UNKNOWN, LEAST_ROWS = 64, 4096
# A Hessian is formed if that costs no more than this many passes for a gradient.
AFFORDABLE = 8
# With more rows and features than this, the features are only scaled and not whitened. A prior bounds the condition.
WHITENED, WHITENED_WITH_PRIOR = 1024, 256
# A prior with no more than this share of the curvature is not worth making diagonal.
WEAK = 0.01

type Operator = Callable[[Array], Array]


class Plan(NamedTuple):
    """What the sizes of a problem call for."""

    sample: int | None  # how many rows stand for all in Gram matrices and Hessians; `None` for all
    dense: bool  # whether Hessians are formed
    whiten: bool

    @property
    def exact(self) -> bool:
        return self.dense and self.sample is None


def plan_for(rows: int, features: int, columns: int, prior: bool) -> Plan:
    size, pairs = 1 + min(rows, features), max(columns * (columns - 1) // 2, 1)
    # The cost of a row, in multiply-adds of a large matrix product.
    gradient = features * (12 + 2 * columns) + 200 * columns
    hessian = size * (features + pairs * (size + 20)) + gradient
    sample = max(ROWS_PER_UNKNOWN * size * max(columns - 1, 1), LEAST_ROWS, rows * gradient // (4 * hessian))
    sample = rows if 3 * sample > rows else sample
    factoring = (size * max(columns - 1, 1)) ** 3
    dense = sample * hessian + factoring <= AFFORDABLE * (rows * gradient + 10**6)
    whiten = size <= (WHITENED_WITH_PRIOR if prior else WHITENED)
    return Plan(None if sample == rows else sample // 64 * 64, dense and whiten, whiten)


class Basis(NamedTuple):
    """Coordinates `a`, `(R, C - 1)`, in which the Hessian at zero is near the identity."""

    root: Array  # (1 + D, R); or its diagonal, (1 + D,)
    factored: Factored | None
    prior: Array  # (R,), the diagonal of the prior's precision in these coordinates

    def lift(self, a: Array, columns: int) -> Array:
        """The change of the coefficients."""
        change = self.root[:, None] * a if self.root.ndim == 1 else dot(self.root, a)
        return change if columns == 1 else change @ _links.contrasts(columns).T.astype(a.dtype)

    def lower(self, gradient: Array) -> Array:
        """The transpose of `lift`."""
        columns = gradient.shape[1]
        gradient = gradient if columns == 1 else gradient @ _links.contrasts(columns).astype(gradient.dtype)
        return self.root[:, None] * gradient if self.root.ndim == 1 else dot(gradient.T, self.root).T


def basis_for(objective: Objective, plan: Plan) -> Basis:
    rows, precision = objective.rows, objective.precision
    rows = rows.replace(y=rows.y[:, :0], y_center=rows.y_center[:0])
    if not plan.whiten:
        squares = rows.sum(lambda x, _, weights: (x * x * weights).sum(1))
        varies = squares > floors_of(rows) * SOLVER_ROUNDINGS**2
        root = reciprocal(jnp.sqrt(squares + (0 if precision is None else precision)), varies)
        root = jnp.concatenate([(rows.intercept * lax.rsqrt(rows.count))[None], root + 0 * squares])
        return Basis(root, None, root * objective.pull(root[:, None])[:, 0])
    if plan.sample is None:
        factored = least_squares.factorize(rows, precision)
    else:  # a sample of full rank shows that all the rows have it
        sampled = least_squares.by_gram(rows.sample(plan.sample), precision)
        enough = sampled.by_gram & ~sampled.factors.null.free.any()
        factored = lax.cond(everywhere(enough), lambda: sampled, lambda: least_squares.factorize(rows, precision))
    root = factored.root
    if not plan.dense and precision is not None:
        weights, pull = root[:, 1:], objective.pull(root[:, 1:])
        weak = everywhere((weights * pull).sum(0) < WEAK)
        root = root.at[:, 1:].set(
            lax.cond(weak, lambda: weights, lambda: weights @ jnp.linalg.eigh(weights.T @ pull)[1])
        )
    return Basis(root, factored, (root * objective.pull(root)).sum(0))


class Dense(NamedTuple):
    """A factored Hessian."""

    lower: Array
    complete: Array  # whether the curvature shows in every direction, above the damping

    def solve(self, b: Array) -> Array:
        return jax.scipy.linalg.cho_solve((self.lower, True), b.ravel()).reshape(b.shape)


def dense(sample: Objective, basis: Basis, plan: Plan, coefficients: Array) -> Dense:
    hessian, eps = sample.hessian(coefficients, basis.root), float(jnp.finfo(coefficients.dtype).eps)
    diagonal, used = jnp.diag(hessian), jnp.repeat(basis.root.any(0), max(coefficients.shape[1] - 1, 1))
    # Enough to outweigh the rounding, and what a few rows that the sample missed would add.
    damping = 4 * len(hessian) ** 0.5 * eps * diagonal + (diagonal == 0) + eps**2 * diagonal.max()
    damping += 0 if plan.sample is None else 4 * diagonal.mean() / plan.sample
    lower = lax.linalg.cholesky(hessian + jnp.diag(damping), symmetrize_input=False)
    complete = ((jnp.diag(lower) ** 2 > (100 if plan.exact else 4) * damping) | ~used).all()
    return Dense(jnp.where(jnp.isnan(lower[-1, -1]), jnp.diag(jnp.sqrt(diagonal + damping)), lower), complete)


def averaged(basis: Basis, errors: Array) -> Operator:
    """The inverse Hessian if all rows had one curvature for each score, which is half the mean size of its `errors`."""
    contrasts = _links.contrasts(len(errors)).astype(errors.dtype)
    curvatures = jnp.maximum(errors / 2, jnp.finfo(errors.dtype).eps ** 2)
    diagonal = jnp.maximum(1 - basis.prior, 0)[:, None] * curvatures + basis.prior[:, None]
    return lambda b: (b @ contrasts.T / diagonal) @ contrasts


def conjugate_gradients(
    objective: Objective, basis: Basis, coefficients: Array, rough: Operator, b: Array, tolerance: Array | float
) -> Array:
    """The inverse Hessian times `b`, until the error's square has fallen by `tolerance`. One or more leaves `rough(b)`.

    Unlike JAX's own solver it measures errors by the preconditioner, and stops at a direction without curvature.
    """
    columns, first = coefficients.shape[1], rough(b)
    start = jnp.vdot(b, first)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, residual, direction, size = state
        product = basis.lower(objective.times_hessian(coefficients, basis.lift(direction, columns)))
        curvature = jnp.vdot(direction, product)
        x_new, residual = x + size / curvature * direction, residual - size / curvature * product
        guess = rough(residual)
        new_size = jnp.vdot(residual, guess)
        x_new, new_size = select(curvature > 0, (x_new, new_size), (x, jnp.zeros_like(size)))
        return count + 1, x_new, residual, guess + new_size / size * direction, new_size

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[4] > tolerance * start) & (state[0] < min(20 + 4 * b.size, 1000))

    state: tuple[Array, ...] = jnp.int32(0), jnp.zeros_like(b), b, first, start
    x = lax.while_loop(unfinished, step, state)[1]
    return jnp.where(x.any(), x, first)
