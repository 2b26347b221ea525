"""The one iteration driver: stopping, restarts, progress and interruption."""

import numbers
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import select

Params = TypeVar("Params")

# An eager fit returns to Python about this often, in seconds, so that Ctrl-C and the progress bar work.
CHUNK_SECONDS = 0.1
BAR_DELAY_SECONDS = 2.0
# A loss that has not reached a new low for this many steps, or a quarter of all, has converged to its rounding error.
PATIENCE = 50
# With `tol=None`, the tolerance starts at the first figure and grows tenfold every so many steps up to the last. A fit
# that converges briskly is then polished, and one that crawls along a ridge or towards a boundary still ends.
STRICTEST, STEPS_PER_DECADE, LOOSEST = 1e-9, 500, 1e-5


class ConvergenceWarning(UserWarning):
    """An eager fit stopped before it converged."""


class Fit(NamedTuple, Generic[Params]):
    """The result of every fit.

    Attributes:
        params: The fitted parameters.
        loss: What was minimised, at `params`.
        loss_history: `(max_iters,)`. Entry `i` is the loss after step `i + 1`; the last one pads the rest.
        num_iters: The number of steps taken.
        converged: Whether the loss stopped changing, to `tol` per observation. Never with `tol=0`.
    """

    params: Params
    loss: Array
    loss_history: Array
    num_iters: Array
    converged: Array


class Update(NamedTuple):
    """What a model's step function returns for given parameters."""

    loss: Array  # at the given parameters
    params: Any  # the next ones
    gain: Array  # a lower bound on the fall of the loss, free of the cancellation in subtracting two losses
    collapsed: Array  # whether the next parameters rest on a variance floor, or how many of them do


class Schedule(NamedTuple):
    """The checked, static options of a fit."""

    name: str
    max_iters: int
    tol: float | None
    progress: bool | None


def schedule(name: str, max_iters: Any, tol: Any, progress: Any) -> Schedule:
    """Check the options of the public function `name`."""
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 <= float(tol) < float("inf")):
        raise ValueError(f"tol must be a non-negative number or None, and is static, but got {tol!r}")
    if progress not in (None, True, False):
        raise ValueError(f"progress must be True, False or None, but got {progress!r}")
    return Schedule(name, _inputs.as_count("max_iters", max_iters), None if tol is None else float(tol), progress)


class Race(NamedTuple):
    """All starts take `heat` steps, and the best go on until `finalists` of them have ended without collapsing."""

    heat: int
    finalists: int


class _State(NamedTuple):
    """A step learns the loss of the parameters that it starts from, so `fit` trails `candidate` by one step."""

    fit: Fit
    candidate: Update
    collapsed: Array
    lowest: Array
    lowest_at: Array
    failed: Array  # the candidate had no finite loss


Step = Callable[[Any, Any], Update]


@compiled("max_iters")
def _begin(starts: Any, max_iters: int) -> _State:
    """The states of all runs, stacked. `starts` is stacked too, or a list."""
    starts = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts) if isinstance(starts, list) else starts
    nan = jnp.full((), jnp.nan, jax.tree.leaves(starts)[0].dtype)
    no, none, count = jnp.bool_(False), jnp.int32(0), jnp.int32(-1)

    def begin(params: Any) -> _State:
        fit = Fit(params, nan, jnp.full(max_iters, nan), count, no)
        return _State(fit, Update(nan, params, nan, none), none, jnp.full_like(nan, jnp.inf), count, no)

    return jax.vmap(begin)(starts)


def _take_step(step: Step, state: _State, data: Any, tolerance: Array) -> _State:
    """One step. `tolerance` holds the first and the largest one for the total loss; a negative one is never met."""
    fit, candidate = state.fit, state.candidate
    update, count = step(candidate.params, data), fit.num_iters + 1
    update = update._replace(collapsed=jnp.asarray(update.collapsed, jnp.int32))
    improved = update.loss < state.lowest
    lowest_at = jnp.where(improved, count, state.lowest_at)
    change = jnp.abs(update.loss - fit.loss) - jnp.finfo(fit.loss.dtype).eps * jnp.abs(fit.loss)
    stalled = count - lowest_at >= jnp.maximum(PATIENCE, count // 4)
    allowed = jnp.minimum(
        tolerance[0] * 10 ** jnp.minimum(count.astype(change.dtype) / STEPS_PER_DECADE, 9), tolerance[1]
    )
    converged = (allowed >= 0) & ((jnp.maximum(change, candidate.gain) <= allowed) | stalled)
    history = fit.loss_history.at[jnp.maximum(count - 1, 0)].set(update.loss)
    fit = Fit(candidate.params, update.loss, history, count, converged)
    lowest = jnp.where(improved, update.loss, state.lowest)
    taken = _State(fit, update, candidate.collapsed, lowest, lowest_at, state.failed)
    return select(jnp.isfinite(update.loss), taken, state._replace(failed=jnp.bool_(True)))


@compiled("step")
def _advance(step: Step, states: _State, run: Any, data: Any, tolerance: Array, stop: Any) -> _State:
    """Take steps in one run until convergence, failure or step `stop`."""
    state = lax.while_loop(
        lambda state: ~(state.fit.converged | state.failed) & (state.fit.num_iters < stop),
        lambda state: _take_step(step, state, data, tolerance),
        jax.tree.map(lambda x: x[run], states),
    )
    return jax.tree.map(lambda x, new: x.at[run].set(new), states, state)


def _first(states: _State, among: Array) -> Array:
    """The best run: one that did not fail, then one that collapsed least, then the one of lowest loss."""
    loss = lax.stop_gradient(states.fit.loss)
    for key in (~jnp.isfinite(loss), states.failed, states.collapsed, jnp.where(jnp.isnan(loss), jnp.inf, loss)):
        among &= key == jnp.where(among, key, key.max()).min()
    return jnp.argmax(among).astype(jnp.int32)


def _ended(states: _State) -> Array:
    return states.fit.converged | states.failed | (states.fit.num_iters >= states.fit.loss_history.shape[1])


@compiled()
def _next_finalist(states: _State, chosen: Any, finalists: int) -> tuple[Array, Array]:
    """The best run that is not yet `chosen`, and whether too few sound ones are."""
    sound = chosen & ~states.failed & (states.collapsed <= states.collapsed[_first(states, jnp.ones_like(chosen))])
    return _first(states, ~chosen), (sound.sum() < finalists) & ~chosen.all()


@compiled()
def _best(states: _State) -> tuple[Fit, Array]:
    """The best of the runs that have ended, and whether it failed."""
    index = _first(states, _ended(states))
    fit, failed = jax.tree.map(lambda x: x[index], (states.fit, states.failed))
    steps = jnp.maximum(fit.num_iters, 0)
    history = jnp.where(jnp.arange(len(fit.loss_history)) < steps, fit.loss_history, fit.loss)
    params = jax.tree.map(lambda x: jnp.where(jnp.isnan(fit.loss), jnp.nan, x), fit.params)
    return Fit(params, fit.loss, history, steps, fit.converged), failed


@compiled("step", "plan", "race")
def _run_traced(step: Step, plan: Schedule, race: Race, states: _State, data: Any, tolerance: Array) -> Fit:
    runs = len(states.failed)

    def run_all_steps(state: _State) -> _State:
        return lax.scan(lambda s, _: (_take_step(step, s, data, tolerance), None), state, length=plan.max_iters + 1)[0]

    @jax.custom_jvp
    def run_to_tolerance(states: _State, data: Any, tolerance: Array) -> _State:
        # One loop serves the heats and the final, so that the step is compiled once.
        def turn(loop: tuple[Array, Array, _State]) -> tuple[Array, Array, _State]:
            count, chosen, states = loop
            final = count >= runs
            run = jnp.where(final, _next_finalist(states, chosen, race.finalists)[0], count)
            states = _advance(step, states, run, data, tolerance, jnp.where(final, plan.max_iters, race.heat))
            return count + 1, chosen.at[run].set(final), states

        start = (jnp.int32(0), jnp.zeros(runs, bool), states)
        return lax.while_loop(lambda s: (s[0] < runs) | _next_finalist(s[2], s[1], race.finalists)[1], turn, start)[2]

    @run_to_tolerance.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(
            f"{plan.name} cannot be differentiated while it stops at a tolerance. Pass tol=0 to differentiate through "
            "exactly max_iters steps, or apply jax.lax.stop_gradient to its arguments"
        )

    return _best(lax.map(run_all_steps, states) if plan.tol == 0 else run_to_tolerance(states, data, tolerance))[0]


def _progress_bar(plan: Schedule, total: int) -> Any:
    from tqdm.auto import tqdm  # imported late, because it imports IPython's widgets

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = watched if plan.progress is None else plan.progress
    delay = 0 if plan.progress else BAR_DELAY_SECONDS
    return tqdm(total=total, desc=plan.name, disable=not shown, delay=delay, leave=bool(plan.progress))


def _run_eagerly(step: Step, plan: Schedule, race: Race, states: _State, data: Any, tolerance: Array) -> Fit:
    runs, chunk = len(states.failed), 1

    def advance(run: int, done: int, stop: int) -> None:
        nonlocal states, chunk
        while done < stop:
            started = time.perf_counter()
            states = _advance(step, states, run, data, tolerance, min(done + chunk, stop))
            news = jax.device_get((states.fit.num_iters, states.fit.loss, states.fit.converged, states.failed))
            count, loss, *ended = (x[run] for x in news)
            pace = max(int(count) - done, 1) / (time.perf_counter() - started)
            chunk = max(1, min(8 * chunk, int(CHUNK_SECONDS * pace)))
            reached = stop if any(ended) else int(count)
            bar.set_postfix_str(f"loss {loss:.7g}", refresh=False)
            bar.update(reached - done)
            done = reached

    with _progress_bar(plan, runs * race.heat + race.finalists * (plan.max_iters - race.heat)) as bar:
        for run in range(runs):
            advance(run, 0, race.heat)
        chosen = np.zeros(runs, bool)
        while race.heat < plan.max_iters:
            run, wanted = jax.device_get(_next_finalist(states, chosen.copy(), race.finalists))
            if not wanted:
                break
            advance(int(run), race.heat, plan.max_iters)
            chosen[run] = True
    fit, failed = _best(states)
    if plan.tol != 0 and not fit.converged and jnp.isfinite(fit.loss):
        reason = "its next step gave a loss that is not finite" if failed else "raise max_iters, or tol"
        message = f"{plan.name} did not converge in {fit.num_iters} steps; {reason}"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return fit


def iterate(step: Step, starts: Any, data: Any, num_observations: Any, plan: Schedule, race: Race | None = None) -> Fit:
    """Repeat `step` from each start, and return the run with the lowest loss among those that collapsed least.

    Args:
        step: `(params, data) -> Update`. Static, so equal functions must compare equal to be compiled once.
        starts: The parameters from which to start: a list, or stacked along a leading axis.
        data: A pytree for `step`.
        num_observations: What `plan.tol` is multiplied by.
        plan: From `schedule`.
        race: How to drop poor starts early. Without it, or with a `tol` of zero, all run to the end.

    Returns:
        The fit. A step to a loss that is not finite is never taken; if the start has none, the fit is all NaN.
    """
    states = _begin(starts, plan.max_iters)
    if race is None or plan.tol == 0 or race.heat >= plan.max_iters or race.finalists >= len(states.failed):
        race = Race(plan.max_iters, 0)
    limits = (STRICTEST, LOOSEST) if plan.tol is None else (plan.tol or -1,) * 2
    tolerance = jnp.asarray(limits, states.lowest.dtype) * jnp.maximum(num_observations, 1)
    if _inputs.is_traced((states, data, tolerance)):
        return _run_traced(step, plan._replace(progress=None), race, states, data, tolerance)
    return _run_eagerly(step, plan, race, states, jax.device_put(data), tolerance)
