"""L-BFGS for models that know roughly their own curvature, as a step for the iteration driver.

Each step is one evaluation: a trial that raises the loss is dropped, and a shorter one follows. Changes that the
rounding of the loss hides are judged by the slopes at their two ends.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from jaxinfer._fitting.driver import Fit, Race, Schedule, Update, iterate
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import select
from jaxinfer._numerics.small import dot

# The steps that are remembered.
MEMORY = 8
# After this many steps in a row that change the loss by no more than its rounding, a run has converged.
QUIET = 8


class Local(NamedTuple):
    """What a model knows at a point. Gradients and directions are shaped as the point."""

    loss: Array
    noise: Array  # how far rounding may move the loss
    gradient: Any
    solve: Callable[[Any], Any]  # a positive definite guess at the inverse Hessian, times a gradient
    reach: Callable[[Any], Array]  # the length of a direction, where one is the longest that is sensible


class Problem(Protocol):
    """Static, so equal problems must compare equal to be compiled once."""

    def evaluate(self, point: Any, data: Any) -> Local: ...

    def move(self, point: Any, direction: Any, data: Any) -> Any: ...


class _State(NamedTuple):
    trial: Any  # the point to evaluate next: `best`, moved by `direction`
    best: Any
    loss: Array  # at `best`, like the gradient and the gain; infinite before the first step
    gradient: Array
    gain: Array  # what the next steps should bring
    direction: Array
    steps: Array  # (MEMORY, size), the oldest first
    changes: Array  # of the gradient, over those
    stretch: Array  # grows while steps fall short
    quiet: Array


def _newton(steps: Array, changes: Array, gradient: Array, solve: Callable[[Array], Array]) -> Array:
    """The inverse Hessian times the gradient: the two loops of L-BFGS, as two triangular solves."""
    products = steps @ changes.T
    curvatures = jnp.diag(products)
    upper = products + jnp.diag(curvatures == 0)
    first = solve_triangular(upper, dot(steps, gradient))
    guess = solve(gradient - dot(first, changes))
    return guess + dot(solve_triangular(upper, curvatures * first - dot(changes, guess), trans=1), steps)


@dataclasses.dataclass(frozen=True)
class _Step:
    problem: Problem

    def __call__(self, state: _State, data: Any) -> Update:
        local, fresh = self.problem.evaluate(state.trial, data), jnp.isinf(state.loss)
        gradient, unravel = ravel_pytree(local.gradient)
        before, after = ((g * state.direction).sum() for g in (state.gradient, gradient))
        rise = local.loss - jnp.where(fresh, local.loss, state.loss)
        hidden = jnp.abs(rise) <= local.noise
        rise = jnp.where(hidden, (before + after) / 2, rise)
        taken = fresh | ((rise <= 1e-4 * before) & jnp.isfinite(local.loss + after))
        quiet = jnp.where(~fresh & jnp.where(taken, hidden, -before <= local.noise), state.quiet + 1, 0)

        curved = after - before > -1e-3 * before
        steps, changes = (
            jnp.where(curved, jnp.concatenate([old[1:], new[None]]), old)
            for old, new in ((state.steps, state.direction), (state.changes, gradient - state.gradient))
        )
        direction = -_newton(steps, changes, gradient, lambda g: ravel_pytree(local.solve(unravel(g)))[0])
        gain = -(gradient * direction).sum() / 2
        stretch = jnp.where(curved | fresh, 1, 3 * state.stretch)
        # Steps that are made of rounding errors would spoil the derivatives of a run that has no tolerance.
        settled = (quiet > QUIET) | (gain <= jnp.finfo(gain.dtype).eps ** 0.75 * local.noise)
        length = jnp.where(settled, 0, stretch / jnp.maximum(stretch * local.reach(unravel(direction)), 1))
        forward = _State(
            None, state.trial, local.loss, gradient, gain, length * direction, steps, changes, stretch, quiet
        )

        # The lowest point of the parabola, within limits.
        shorter = -before / jnp.where(rise > before, 2 * (rise - before), 1)
        shorter = jnp.where(rise > before, jnp.clip(shorter, 0.1, 0.5), 0.1) * (quiet <= QUIET)
        back = state._replace(trial=None, direction=shorter * state.direction, stretch=jnp.ones_like(stretch))
        state = select(taken, forward, back)
        trial = self.problem.move(state.best, unravel(state.direction), data)
        return Update(state.loss, state._replace(trial=trial, quiet=quiet), state.gain, jnp.int32(0), quiet >= QUIET)


@compiled()
def _begin(starts: Any) -> _State:
    def begin(point: Any) -> _State:
        zero = jnp.zeros_like(ravel_pytree(point)[0])
        memory, one = jnp.zeros((MEMORY, len(zero)), zero.dtype), jnp.ones((), zero.dtype)
        return _State(point, point, jnp.inf * one, zero, one, zero, memory, memory, one, jnp.int32(0))

    return jax.vmap(begin)(starts)


@compiled()
def _finish(fit: Fit) -> Fit:
    """The driver holds the state before the last trial was judged, and the loss after."""
    return fit._replace(params=select(fit.loss == fit.params.loss, fit.params.best, fit.params.trial))


def descend(problem: Problem, starts: Any, data: Any, count: Any, plan: Schedule, race: Race | None = None) -> Fit:
    """`iterate` towards the lowest loss of `problem`, from stacked points."""
    return _finish(iterate(_Step(problem), _begin(starts), data, count, plan, race))
