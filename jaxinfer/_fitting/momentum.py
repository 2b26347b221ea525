"""Momentum for a step that never raises the loss, such as EM's.

Where the plain step crawls, Nesterov's extrapolation needs about the square root of the number of steps. A trial that
raises the loss, or is no valid model, is dropped, and the plain step follows.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._fitting.driver import Fit, Race, Schedule, Step, Update, iterate
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import select

# The first steps are long and turn sharply, so they are plain ones.
PLAIN_STEPS = 4


class _State(NamedTuple):
    trial: Any  # the point to evaluate next
    best: Any
    update: Update  # the plain step from `best`
    streak: Array  # the trial is extrapolated if this is positive


@dataclasses.dataclass(frozen=True)
class _Step:
    plain: Step

    def __call__(self, state: _State, data: Any) -> Update:
        return _judge(state, self.plain(state.trial, data))


@compiled()
def _judge(state: _State, new: Update) -> Update:
    old = state.update
    new = new._replace(collapsed=jnp.asarray(new.collapsed, jnp.int32), final=jnp.asarray(new.final))
    noise = 2 * jnp.finfo(new.loss.dtype).eps * jnp.abs(new.loss)
    taken = (state.streak <= 0) | ((new.loss <= old.loss + noise) & jnp.isfinite(new.loss))
    # Where rounding hides the change of the loss, a gain that grows is the sign of an overshoot.
    steady = ((new.loss < old.loss - noise) | (new.gain < old.gain)) & (new.collapsed == old.collapsed)
    streak = jnp.where(taken & steady, state.streak + 1, jnp.minimum(state.streak + 1, 0))
    best, update = select(taken, (state.trial, new), (state.best, old))
    push = jnp.maximum(streak, 0).astype(noise.dtype)
    trial = jax.tree.map(lambda now, before: now + push / (push + 3) * (now - before), update.params, old.params)
    return update._replace(
        params=_State(trial, best, update, streak),
        gain=jnp.where(taken, new.gain, jnp.inf),
        final=taken & new.final,
    )


@compiled()
def _begin(starts: Any) -> _State:
    def begin(point: Any) -> _State:
        unknown = jnp.full((), jnp.inf, jax.tree.leaves(point)[0].dtype)
        update = Update(unknown, point, unknown, jnp.int32(0), jnp.bool_(False))
        return _State(point, point, update, jnp.int32(-PLAIN_STEPS))

    return jax.vmap(begin)(starts)


@compiled()
def _finish(fit: Fit) -> Fit:
    """The driver holds the state before the last trial was judged, and the loss after."""
    state = fit.params
    return fit._replace(params=select((fit.loss == state.update.loss) & (state.streak > 0), state.best, state.trial))


def accelerate(step: Step, starts: Any, data: Any, count: Any, plan: Schedule, race: Race | None = None) -> Fit:
    """`iterate` with momentum, from stacked starts. A `tol` of zero gets none: a dropped trial spoils derivatives."""
    if plan.tol == 0:
        return iterate(step, starts, data, count, plan)
    return _finish(iterate(_Step(step), _begin(starts), data, count, plan, race))
