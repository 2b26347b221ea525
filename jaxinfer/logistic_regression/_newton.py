"""Newton's method with a line search, which tells an optimum from a loss that only levels off."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.implicit import at_root
from jaxinfer._numerics.loops import select
from jaxinfer.logistic_regression import _curvature, _links
from jaxinfer.logistic_regression._curvature import Basis, Dense, Operator, Plan
from jaxinfer.logistic_regression._objective import Objective

# Progress is slow when a step leaves this share of the decrement.
SLOW = 0.25
# So many steps in a row without progress show that only rounding is left.
IDLE = 3
# So many steps that look like separation confirm it. Fewer can come from one far outlier.
SUSPICIOUS = 4
# Conjugate gradients cut the squared error of a step to this share at least.
FORCING = 0.03
BACKTRACKS = 30
# A step that gains less than this share of the loss changes the Hessian less than sampling does.
BRIEF_STEP = 2e-3


class Setting(NamedTuple):
    """What the steps need besides the objective."""

    basis: Basis
    sample: Objective | None
    unbounded: Array  # whether there is a direction without a prior in which the loss could fall for ever


class Point(NamedTuple):
    coefficients: Array
    loss: Array
    gradient: Array
    errors: Array


class State(NamedTuple):
    point: Point
    sampled: Dense | None  # the last Hessian of a sample
    decrement: Array  # of the last step: twice the fall of the loss that it promised
    idle: Array
    careful: Array  # whether a sampled Hessian has proved too rough to use by itself
    suspicion: Array  # how many steps have looked like separation since the loss last fell for another reason
    done: Array


def _point(objective: Objective, coefficients: Array) -> Point:
    return Point(coefficients, *objective.evaluate(coefficients))


def prepare(objective: Objective, plan: Plan, columns: int) -> tuple[Setting, State]:
    """The start has no weights, and the offsets that match the shares of the classes."""
    rows, precision = objective.rows, objective.precision
    names = jnp.arange(max(columns, 2), dtype=rows.y.dtype)[:, None]
    counts = jnp.where(rows.y[:, 0] == names, 1 if rows.weights is None else rows.weights, 0).sum(1)
    log_shares = jnp.log(jnp.maximum(counts / rows.count, 0.1 / len(rows.y))).astype(rows.y.dtype)
    offset = log_shares - log_shares.mean() if columns > 1 else log_shares[1:] - log_shares[:1]
    offset *= rows.intercept / (2 if objective.link == "probit" else 1)
    unbounded = (rows.intercept & (counts == 0).any()) | (precision is None or (precision == 0).any())
    sample = dataclasses.replace(objective, rows=rows.sample(plan.sample)) if plan.sample and plan.dense else None
    point, no = _point(objective, jnp.pad(offset[None], ((0, rows.size), (0, 0)))), jnp.bool_(False)
    basis, size, none = _curvature.basis_for(objective, plan), max(columns - 1, 1), jnp.int32(0)
    sampled = None if sample is None else Dense(jnp.eye(basis.root.shape[1] * size, dtype=offset.dtype), no)
    point = point._replace(loss=point.loss + 0 * basis.root.sum())  # NaN if the squares of the features overflow
    state = State(point, sampled, jnp.full_like(point.loss, jnp.inf), none, no, none, no)
    return Setting(basis, sample, unbounded), state


def _dense(objective: Objective, setting: Setting, plan: Plan, point: Point) -> Dense | None:
    rows = setting.sample or objective
    return _curvature.dense(rows, setting.basis, plan, point.coefficients) if plan.dense else None


def _inverse(
    objective: Objective, basis: Basis, point: Point, dense: Dense | None, tolerance: Array | float
) -> Operator:
    """The inverse Hessian, in the directions that the data resolve."""
    coefficients = point.coefficients
    rough = _curvature.averaged(basis, point.errors / objective.rows.count) if dense is None else dense.solve

    def solve(gradient: Array) -> Array:
        b = basis.lower(gradient)
        a = _curvature.conjugate_gradients(objective, basis, coefficients, rough, b, tolerance)
        return basis.lift(a, coefficients.shape[1])

    return solve


def _search(objective: Objective, start: Point, step: Array, decrement: Array) -> tuple[Point, Array]:
    """A point along the step with a lower loss, and the number of trials.

    The loss is convex, so a slope that is still downhill proves it lower even where rounding hides the fall.
    """
    rounding = 8 * jnp.finfo(step.dtype).eps * start.loss

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        _, count, length, _ = state
        point = _point(objective, start.coefficients + length * step)
        slope = jnp.vdot(point.gradient, step)
        fell = (point.loss <= start.loss - 1e-4 * length * decrement + rounding) & (slope < 0.9 * decrement)
        shrink = jnp.clip(jnp.nan_to_num(decrement / (decrement + slope)), 0.1, 0.7)
        accepted = (fell | (slope <= 0) | (point.coefficients == start.coefficients).all()) & jnp.isfinite(point.loss)
        return point, count + 1, length * shrink, accepted

    first = start, jnp.int32(0), jnp.ones_like(decrement), jnp.bool_(False)
    point, count, _, accepted = lax.while_loop(lambda s: ~s[3] & (s[1] < BACKTRACKS), attempt, first)
    return select(accepted, point, start), count


@dataclasses.dataclass(frozen=True)
class Step:
    plan: Plan
    tol: float | None

    def __call__(self, state: State, data: tuple[Objective, Setting]) -> Update:
        ended = state.done | ~jnp.isfinite(state.point.loss)
        new = lax.cond(everywhere(ended), lambda: state, lambda: select(ended, state, self._advance(state, *data)))
        return Update(state.point.loss, new, jnp.full_like(state.decrement, jnp.inf), jnp.bool_(False), state.done)

    def _advance(self, state: State, objective: Objective, setting: Setting) -> State:
        old, eps = state.point, float(jnp.finfo(state.decrement.dtype).eps)
        forcing = jnp.clip(jnp.sqrt(state.decrement / old.loss), 1e-3, FORCING)
        fresh = functools.partial(_dense, objective, setting, self.plan, old)
        if state.sampled is None:
            dense = fresh()
        else:
            current = (state.decrement < BRIEF_STEP * old.loss) & ~state.careful
            dense = lax.cond(everywhere(current), lambda: state.sampled, fresh)
        trusted = dense is not None and dense.complete & (self.plan.exact | ~state.careful)
        forcing = jnp.where(trusted, 1, forcing)
        step = -_inverse(objective, setting.basis, old, dense, forcing)(old.gradient)
        decrement = -jnp.vdot(old.gradient, step)
        point, trials = _search(objective, old, step, decrement)

        # A step this small, relative to the margins, leaves an error of a few roundings once it is taken.
        small = eps**0.5 * jnp.where(self.plan.exact & trusted, 4, 0.5).astype(step.dtype)
        enough = decrement <= 2 * (self.tol or 0) * objective.rows.count
        slow = decrement > SLOW * state.decrement
        look = enough | (decrement <= (small / 4) ** 2 * old.loss) | (slow & setting.unbounded) | (state.suspicion > 0)
        unknown = (jnp.full_like(decrement, jnp.inf),) * 2
        seen = lax.cond(everywhere(~look), lambda: unknown, lambda: objective.movement(old.coefficients, step))
        moved, cost = select(look, seen, unknown)
        # The classes are separable if a step moves some margins, but only those of rows that are already certain.
        cost += jnp.vdot(step, objective.pull(step))
        separable = setting.unbounded & (moved > small) & (cost < 3 * eps**0.5 * moved**2)
        fell = point.loss < old.loss * (1 - 8 * eps)
        suspicion = jnp.where(separable, state.suspicion + 1, jnp.where(fell, 0, state.suspicion))

        progress = fell | (decrement < 0.7 * state.decrement)
        idle = jnp.where(progress, jnp.maximum(state.idle - 1, 0), state.idle + 2)
        stalled = (idle >= 2 * IDLE) & ((decrement < BRIEF_STEP * old.loss) | (suspicion > 0))
        done = (suspicion >= SUSPICIOUS) | (moved <= jnp.where(enough, 0.01, small)) | stalled
        careful = state.careful | slow | (trials > 1)
        return State(point, state.sampled and dense, decrement, idle, careful, suspicion, done)


def remaining(objective: Objective, setting: Setting, plan: Plan, coefficients: Array) -> Array:
    """Newton's estimate of how far the loss lies above its minimum."""
    point = _point(objective, coefficients)
    inverse = _inverse(objective, setting.basis, point, _dense(objective, setting, plan, point), 1e-3)
    return jnp.vdot(point.gradient, inverse(point.gradient)) / 2


def at_optimum(objective: Objective, setting: Setting, plan: Plan, coefficients: Array) -> Array:
    """The coefficients, with the derivatives that keep them optimal as the objective changes."""
    fixed, coefficients = lax.stop_gradient((objective, coefficients))
    factored, contrasts = setting.basis.factored, _links.contrasts(coefficients.shape[1]).astype(coefficients.dtype)

    def solve(b: Array) -> Array:
        tolerance = (100 * float(jnp.finfo(b.dtype).eps)) ** 2
        point = _point(fixed, coefficients)
        change = _inverse(fixed, setting.basis, point, _dense(fixed, setting, plan, point), tolerance)(b)
        if factored is None or objective.precision is None:
            return change
        return change + factored.solve_null(b @ contrasts) @ contrasts.T

    return at_root(objective.gradient, coefficients, solve)
