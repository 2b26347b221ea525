"""Optax's L-BFGS and line search as a step for the iteration driver, for a loss of which nothing is known.

Three things make them dependable in float32. The coordinates are rescaled by their measured curvature, at the start,
at growing intervals, and whenever progress stops. Changes that the rounding of the loss hides are judged by the slopes
at their two ends. And a run that stops has converged only if the fresh scales promise no more than rounding.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxinfer._charts import ROOT
from jaxinfer._fitting.driver import Update
from jaxinfer._fitting.objective import Data, Objective
from jaxinfer._fitting.scaling import Probed, probe, unknown
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import select

# The steps that are remembered: as many as there are coordinates, within these limits.
LEAST_MEMORY, MOST_MEMORY = 10, 30
MOST_TRIALS = 25
# A step is aimed to grow the root of a variance to at most this many times its present or its first size.
GROWTH = 2.5
# The scales are measured again after this many steps, and then whenever the count has doubled.
FIRST_RESCALING = 16
# A change of the loss within this many rounding errors is not trusted.
HIDDEN = 128
# Progress has stopped after this many steps that gain one rounding error together, or two that each gain this share.
QUIET, NEGLIGIBLE = 10, 1e-4

RUNNING, CONVERGED, STUCK = range(3)


class _Progress(NamedTuple):
    """Of a phase, which lasts from a fresh memory until progress stops."""

    gained: Array
    recent: Array  # gained in the last `quiet` steps
    quiet: Array
    negligible: Array  # steps in a row
    stopped: Array

    def after(self, gain: Array, noise: Array) -> "_Progress":
        now = select(self.stopped, jax.tree.map(jnp.zeros_like, self), self)
        recent, quiet = (jnp.where(now.recent + gain > noise, 0, x) for x in (now.recent + gain, now.quiet + 1))
        negligible = jnp.where(gain > NEGLIGIBLE * noise, 0, now.negligible + 1)
        return _Progress(
            now.gained + gain, recent, quiet, negligible, (gain == 0) | (quiet >= QUIET) | (negligible >= 2)
        )


class State(NamedTuple):
    x: Array
    at: Probed
    memory: Any  # optax's, in units of the scales
    first: Array  # the loss at the start
    steps: Array
    progress: _Progress
    status: Array


def _recursion(size: int) -> Any:
    import optax  # imported late, because that takes longer than the rest of the library

    return optax.scale_by_lbfgs(min(max(size, LEAST_MEMORY), MOST_MEMORY))


def _rescaled(memory: Any, factors: Array) -> Any:
    return memory._replace(
        params=memory.params / factors,
        updates=memory.updates * factors,
        diff_params_memory=memory.diff_params_memory / factors,
        diff_updates_memory=memory.diff_updates_memory * factors,
    )


def _search(function: Callable[[Array], Array], x: Array, at: Probed, direction: Array) -> tuple[Array, Array, Array]:
    """A step along `direction`, under Wolfe's conditions if it can; the rise of the loss; and the new gradient."""
    import optax

    hidden = HIDDEN * jnp.finfo(x.dtype).eps * jnp.abs(at.loss)
    # In units of the first slope, the search's own arithmetic can neither overflow nor underflow.
    slope = jnp.abs(at.gradient @ direction)
    unit = jnp.where(slope > 0, slope, 1)

    def evaluate(step: Array) -> tuple[Array, Array]:
        loss, gradient = jax.value_and_grad(function)(x + step)
        rise, by_slopes = loss - at.loss, (at.gradient + gradient) @ step / 2
        rise = jnp.where(jnp.maximum(jnp.abs(rise), jnp.abs(by_slopes)) <= hidden, by_slopes, rise)
        return jnp.where(jnp.isfinite(rise + by_slopes), rise / unit, jnp.inf), gradient / unit

    rise = jax.custom_vjp(lambda step: evaluate(step)[0])
    rise.defvjp(evaluate, lambda gradient, weight: (weight * gradient,))
    search = optax.scale_by_zoom_linesearch(
        MOST_TRIALS, increase_factor=4.0, approx_dec_rtol=None, initial_guess_strategy="one"
    )
    zero = jnp.zeros_like(x)
    step, end = search.update(direction, search.init(zero), zero, value=zero[0], grad=at.gradient / unit, value_fn=rise)
    return step, end.value * unit, end.grad * unit


def _coarseness(x: Array, at: Probed) -> Array:
    """How much the rounding of the coordinates moves the loss at a minimum."""
    return ((jnp.finfo(x.dtype).eps * x / at.scales) ** 2).sum()


def _ran_away(x: Array, at: Probed, first: Array) -> Array:
    """Whether a run stopped only at the edge of the loss's domain or of the floats, or in a spike too thin for them."""
    info = jnp.finfo(x.dtype)
    spike = (at.loss < -2 * jnp.abs(first)) & (_coarseness(x, at) > info.eps**0.5 * -at.loss)
    underflow = (jnp.abs(x) > info.max**0.45) & (at.gradient == 0)
    return ~at.sound | spike | (underflow.any() | (jnp.abs(at.loss) > info.eps * info.max))


@compiled()
def begin(data: Data) -> State:
    x = ravel_pytree(data.constrain._each("free"))[0]
    zero, none = jnp.zeros_like(x[0]), jnp.int32(0)
    at, memory = unknown(x), _recursion(len(x)).init(x)
    memory = memory._replace(weights_memory=memory.weights_memory.astype(x.dtype))
    progress = _Progress(zero + jnp.inf, zero, none, none, jnp.bool_(False))
    return State(x, at, memory, zero, none, progress, jnp.int32(RUNNING))


def params_of(state: State, data: Data) -> Any:
    return data.constrain._each("value", ravel_pytree(data.constrain._each("free"))[1](state.x))


def _verdict(state: State, at: Probed, tol: float) -> tuple[Array, Array]:
    """The status of a run, and the change of the loss that counts as none."""
    info, progress = jnp.finfo(state.x.dtype), state.progress
    rounding = jnp.maximum(info.eps * jnp.abs(at.loss) + _coarseness(state.x, at), info.tiny / info.eps)
    noise, promised = jnp.maximum(rounding, tol), ((at.gradient * at.scales) ** 2).sum() / 2
    # Unless a phase came to rest and the fresh scales agree, the next one has to show that there is nothing to gain.
    rested = (progress.negligible >= 2) & (promised <= NEGLIGIBLE * noise)
    over = (state.status == RUNNING) & progress.stopped & (rested | (progress.gained <= HIDDEN * rounding + noise))
    level = (promised <= rounding / info.eps**0.5 + noise) & ~_ran_away(state.x, at, state.first)
    return jnp.where(over, jnp.where(level, CONVERGED, STUCK), state.status), noise


def _aim(state: State, at: Probed, bound: Array) -> tuple[Array, Any]:
    """The direction of the next step, which keeps within `bound` of zero if it can; and the new memory."""
    memory = _rescaled(state.memory, at.scales / jnp.where(state.steps == 0, at.scales, state.at.scales))
    memory = select(state.progress.stopped, jax.tree.map(jnp.zeros_like, memory), memory)
    change, remembered = _recursion(len(state.x)).update(at.gradient * at.scales, memory, state.x / at.scales)
    direction = -at.scales * jnp.where(memory.count == 0, at.gradient * at.scales, change)
    clipped = jnp.clip(direction, -bound - state.x, bound - state.x)
    return jnp.where(at.gradient @ clipped < 0, clipped, direction), remembered


@dataclasses.dataclass(frozen=True)
class Step:
    objective: Objective
    tol: float | None

    def __call__(self, state: State, data: Data) -> Update:
        (start, _, function), x, stopped = self.objective.flat(data), state.x, state.progress.stopped
        periods = state.steps // FIRST_RESCALING
        due = (state.steps % FIRST_RESCALING == 0) & (periods & (periods - 1) == 0)
        wanted = (state.status == RUNNING) & (stopped | due)
        # While other coordinates make progress, one that hardly matters yet must not be flung onto a plateau.
        at = probe(function, x, state.at, wanted, jnp.where(stopped, jnp.inf, jnp.maximum(jnp.abs(x), 1)))
        # Nor should a step change the root of a variance by much more than itself.
        is_root = ravel_pytree(data.constrain._each("kinds"))[0] == ROOT
        reach = jnp.where(is_root & (x != 0), jnp.abs(x), jnp.inf)
        at = at._replace(scales=jnp.fmin(at.scales, jnp.where(wanted, jnp.sqrt(reach / jnp.abs(at.gradient)), jnp.inf)))

        status, noise = _verdict(state, at, self.tol or 0)
        direction, memory = _aim(state, at, GROWTH * jnp.maximum(reach, jnp.abs(start)))
        usable = (status == RUNNING) & (at.gradient @ direction < 0) & jnp.isfinite(direction).all()
        step, rise, gradient = lax.cond(
            everywhere(~usable),
            lambda: (jnp.zeros_like(x), jnp.zeros_like(at.loss), at.gradient),
            lambda: _search(function, x, at, jnp.where(usable, direction, 0)),
        )
        taken = usable & (rise < 0) & (x + step != x).any()
        x, moved = select(taken, (x + step, at._replace(loss=at.loss + rise, gradient=gradient)), (x, at))
        first, progress = (
            jnp.where(state.steps == 0, at.loss, state.first),
            state.progress.after(jnp.where(taken, -rise, 0), noise),
        )
        new = State(x, moved, memory, first, state.steps + 1, progress, status)
        # The infinite gain leaves it to `status` alone to end the run.
        loss = jnp.where(jnp.isfinite(at.gradient).all(), at.loss, jnp.nan)
        return Update(loss, new, jnp.full_like(loss, jnp.inf), jnp.int32(0), state.status != RUNNING)
