"""The one iteration driver: stopping, restarts, progress and interruption."""

import math
import numbers
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm import tqdm

from jaxinfer import _inputs, _printing
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import select
from jaxinfer._numerics.shards import spans_processes
from jaxinfer._streams import Stream
from jaxinfer._streams.summaries import on_host

# An eager fit returns to Python about this often, in seconds, so that Ctrl-C and the progress bar work.
CHUNK_SECONDS = 0.1
# Before any step is timed, the first return comes after this many steps times entries of the data and the parameters; a
# step counts for some entries however small it is.
FIRST_CHUNK_ENTRIES, STEP_ENTRIES = 2**20, 2**10
# The steps between two returns grow by at most this factor.
GROWTH = 32
BAR_DELAY_SECONDS = 2.0
# A loss that has not reached a new low for this many steps, or a quarter of all, has converged to its rounding error.
PATIENCE = 50
# With `tol=None`, the tolerance starts at the first figure and grows tenfold every so many steps up to the last. A fit
# that converges briskly is then polished, and one that crawls along a ridge or towards a boundary still ends.
STRICTEST, STEPS_PER_DECADE, LOOSEST = 1e-9, 500, 1e-5


class ConvergenceWarning(UserWarning):
    """An eager fit stopped before it converged."""


class Fit[Params](NamedTuple):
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

    def __repr__(self) -> str:
        return _printing.record("Fit", self._asdict())


def closed_form[Params](params: Params, loss: Array) -> Fit[Params]:
    """The result of a fit that takes no steps."""
    return Fit(params, loss, loss[None], jnp.int32(1), ~jnp.isnan(loss))


def with_result[Params](fit: Fit, params: Params, loss: Array) -> Fit[Params]:
    """`fit`, with what comes after its last step counted as a part of that."""
    earlier = jnp.arange(len(fit.loss_history)) < fit.num_iters - 1
    return fit._replace(params=params, loss=loss, loss_history=jnp.where(earlier, fit.loss_history, loss))


class Update(NamedTuple):
    """What a model's step function returns for given parameters."""

    loss: Array  # at the given parameters
    params: Any  # the next ones
    gain: Array  # a lower bound on the fall of the loss, free of the cancellation in subtracting two losses
    collapsed: Array  # whether the next parameters rest on a variance floor, or how many of them do
    final: Array | bool = False  # whether the step's own test finds that the given parameters have converged


class Schedule(NamedTuple):
    """The checked, static options of a fit."""

    name: str
    max_iters: int
    tol: float | None
    progress: bool | None
    warn: bool = True  # otherwise the model does, because it knows more of the cause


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


class _Turn(NamedTuple):
    """Where a race stands. Each run has a turn in the heats, and each finalist another."""

    count: Any  # of the turns that are over
    run: Any  # whose turn it is
    chosen: Any  # (runs,), which are finalists
    spent: Any  # the steps that this call has taken
    left: Any  # the most that remain of a turn that was cut short
    loss: Any  # the latest
    done: Any


def _first_turn(states: _State) -> _Turn:
    zero, chosen = np.int32(0), np.zeros(len(states.failed), bool)
    return _Turn(zero, zero, chosen, zero, zero, np.zeros((), states.lowest.dtype), np.False_)


type Step = Callable[[Any, Any], Update]


@compiled("max_iters", "tol")
def _begin(starts: Any, num_observations: Any, max_iters: int, tol: float | None) -> tuple[_State, Array]:
    """The states of all runs, stacked, and the tolerance. `starts` is stacked too, or a list."""
    starts = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts) if isinstance(starts, list) else starts
    nan = jnp.full((), jnp.nan, jax.tree.leaves(starts)[0].dtype)
    no, none, count = jnp.bool_(False), jnp.int32(0), jnp.int32(-1)

    def begin(params: Any) -> _State:
        fit = Fit(params, nan, jnp.full(max_iters, nan), count, no)
        return _State(fit, Update(nan, params, nan, none, no), none, jnp.full_like(nan, jnp.inf), count, no)

    limits = (STRICTEST, LOOSEST) if tol is None else (tol or -1,) * 2
    scale = jnp.where(num_observations > 0, num_observations, 1).astype(nan.dtype)
    return jax.vmap(begin)(starts), jnp.asarray(limits, nan.dtype) * lax.stop_gradient(scale)


def _take_step(step: Step, state: _State, data: Any, tolerance: Array) -> _State:
    return _record(state, step(state.candidate.params, data), tolerance)


@compiled()
def _record(state: _State, update: Update, tolerance: Array) -> _State:
    """`tolerance` holds the first and the largest one for the total loss; a negative one is never met."""
    fit, candidate, count = state.fit, state.candidate, state.fit.num_iters + 1
    update = update._replace(collapsed=jnp.asarray(update.collapsed, jnp.int32), final=jnp.asarray(update.final))
    improved = update.loss < state.lowest
    lowest_at = jnp.where(improved, count, state.lowest_at)
    change = jnp.abs(update.loss - fit.loss) - jnp.finfo(fit.loss.dtype).eps * jnp.abs(fit.loss)
    stalled = count - lowest_at >= jnp.maximum(PATIENCE, count // 4)
    allowed = jnp.minimum(
        tolerance[0] * 10 ** jnp.minimum(count.astype(change.dtype) / STEPS_PER_DECADE, 9), tolerance[1]
    )
    converged = (allowed >= 0) & ((jnp.maximum(change, candidate.gain) <= allowed) | stalled | update.final)
    history = fit.loss_history.at[jnp.maximum(count - 1, 0)].set(update.loss)
    fit = Fit(candidate.params, update.loss, history, count, converged)
    lowest = jnp.where(improved, update.loss, state.lowest)
    taken = _State(fit, update, candidate.collapsed, lowest, lowest_at, state.failed)
    return select(jnp.isfinite(update.loss), taken, state._replace(failed=jnp.bool_(True)))


def _first(states: _State, among: Array) -> Array:
    """The best run: one that did not fail, then one that collapsed least, then the one of lowest loss."""
    loss = lax.stop_gradient(states.fit.loss)
    for key in (~jnp.isfinite(loss), states.failed, states.collapsed, jnp.where(jnp.isnan(loss), jnp.inf, loss)):
        among &= key == jnp.where(among, key, key.max()).min()
    return jnp.argmax(among).astype(jnp.int32)


def _ended(states: _State) -> Array:
    return states.fit.converged | states.failed | (states.fit.num_iters >= states.fit.loss_history.shape[-1])


@compiled()
def _best(states: _State) -> Fit:
    """The best of the runs that have ended."""
    index = _first(states, _ended(states))
    fit = jax.tree.map(lambda x: x[index], states.fit)
    steps = jnp.maximum(fit.num_iters, 0)
    history = jnp.where(jnp.arange(len(fit.loss_history)) < steps, fit.loss_history, fit.loss)
    params = jax.tree.map(lambda x: jnp.where(jnp.isnan(fit.loss), jnp.nan, x).astype(x.dtype), fit.params)
    return Fit(params, fit.loss, history, steps, fit.converged)


def _next_finalist(states: _State, chosen: Array, finalists: int) -> tuple[Array, Array]:
    """The best run that is not yet `chosen`, and whether too few sound ones are."""
    sound = chosen & ~states.failed & (states.collapsed <= states.collapsed[_first(states, jnp.ones_like(chosen))])
    return _first(states, ~chosen), (sound.sum() < finalists) & ~chosen.all()


@compiled("step", "race")
def _advance(
    step: Step, race: Race, states: _State, turn: _Turn, data: Any, tolerance: Array, budget: Any
) -> tuple[_State, _Turn]:
    """Take up to `budget` more steps of a race. One loop serves the heats and the final, so `step` is compiled once."""
    runs, max_iters = states.fit.loss_history.shape

    def take_turn(loop: tuple[_State, _Turn]) -> tuple[_State, _Turn]:
        states, turn = loop
        stop = jnp.where(turn.count < runs, race.heat, max_iters)

        def is_over(state: _State) -> Array:
            return state.fit.converged | state.failed | (state.fit.num_iters >= stop)

        state, spent = lax.while_loop(
            lambda loop: ~is_over(loop[0]) & (loop[1] < budget),
            lambda loop: (_take_step(step, loop[0], data, tolerance), loop[1] + 1),
            (jax.tree.map(lambda x: x[turn.run], states), turn.spent),
        )
        states, over = jax.tree.map(lambda x, new: x.at[turn.run].set(new), states, state), is_over(state)
        count, chosen = turn.count + over, turn.chosen.at[turn.run].set(turn.count >= runs)
        finalist, wanted = _next_finalist(states, chosen, race.finalists) if race.finalists else (count, False)
        run = jnp.where(over, jnp.where(count < runs, count, finalist), turn.run)
        left = jnp.where(over, 0, stop - state.fit.num_iters)
        done = over & (count >= runs) & ~jnp.asarray(wanted)
        return states, _Turn(count, run, chosen, spent, left, state.fit.loss, done)

    start = (states, turn._replace(spent=jnp.int32(0)))
    return lax.while_loop(lambda loop: ~loop[1].done & (loop[1].spent < budget), take_turn, start)


@compiled("step", "plan", "race")
def _run_traced(step: Step, plan: Schedule, race: Race, states: _State, data: Any, tolerance: Array) -> Fit:
    def run_all_steps(state: _State) -> _State:
        return lax.scan(lambda s, _: (_take_step(step, s, data, tolerance), None), state, length=plan.max_iters + 1)[0]

    @jax.custom_jvp
    def run_to_tolerance(states: _State, data: Any, tolerance: Array) -> _State:
        return _advance(step, race, states, _first_turn(states), data, tolerance, np.iinfo(np.int32).max)[0]

    @run_to_tolerance.defjvp
    def refuse(*_: Any) -> Any:
        raise ValueError(
            f"{plan.name} cannot be differentiated while it stops at a tolerance. Pass tol=0 to differentiate through "
            "exactly max_iters steps, or apply jax.lax.stop_gradient to its arguments"
        )

    return _best(lax.map(run_all_steps, states) if plan.tol == 0 else run_to_tolerance(states, data, tolerance))


def _progress_bar(plan: Schedule, total: int) -> Any:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    shown = watched if plan.progress is None else plan.progress
    delay = 0 if plan.progress else BAR_DELAY_SECONDS
    return tqdm(total=total, desc=plan.name, disable=not shown, delay=delay, leave=bool(plan.progress))


def _run_eagerly(step: Step, plan: Schedule, race: Race, states: _State, data: Any, tolerance: Array) -> Fit:
    runs, final, turn = len(states.failed), plan.max_iters - race.heat, _first_turn(states)
    sizes = [sum(np.size(x) for x in jax.tree.leaves(tree)) for tree in (data, states.fit.params)]
    chunk = max(2, FIRST_CHUNK_ENTRIES // (sizes[0] + sizes[1] // runs + STEP_ENTRIES))
    with _progress_bar(plan, runs * race.heat + race.finalists * final) as bar:
        while not turn.done:
            started = time.perf_counter()
            states, turn = _advance(step, race, states, turn, data, tolerance, chunk)
            jax.block_until_ready(turn.done)
            chunk = max(1, min(GROWTH * chunk, int(CHUNK_SECONDS * chunk / (time.perf_counter() - started))))
            if bar.disable or (turn.done and not plan.progress):
                continue
            news = jax.tree.map(np.asarray, turn)
            begun = int(news.count) + bool(news.left)
            reached = min(begun, runs) * race.heat + max(begun - runs, 0) * final - int(news.left)
            bar.set_postfix_str(f"loss {news.loss:.7g}", refresh=False)
            bar.update(min(reached, bar.total) - bar.n)
    return _best(states)


def _run_on_stream(step: Step, plan: Schedule, states: _State, data: Any, tolerance: Array) -> Fit:
    """One start, whose steps run in Python because they read chunks."""
    state = jax.tree.map(lambda x: x[0], states)
    with _progress_bar(plan, plan.max_iters + 1) as bar:
        while not on_host(_ended(state)):
            state = _take_step(step, state, data, tolerance)
            bar.set_postfix_str(f"loss {state.fit.loss:.7g}", refresh=False)
            bar.update()
    return _best(jax.tree.map(lambda x: x[None], state))


def warn_unless_converged(plan: Schedule, fit: Fit, reason: str | None = None) -> None:
    """Warn about a concrete fit that has a loss but has not converged."""
    if plan.tol != 0 and not fit.converged and math.isfinite(fit.loss):
        failed = fit.num_iters < plan.max_iters
        reason = reason or ("its next step gave a loss that is not finite" if failed else "raise max_iters, or tol")
        message = f"{plan.name} did not converge in {fit.num_iters} steps; {reason}"
        warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(str(Path(__file__).parents[1]) + os.sep,))


def iterate(step: Step, starts: Any, data: Any, num_observations: Any, plan: Schedule, race: Race | None = None) -> Fit:
    """Repeat `step` from each start, and return the run with the lowest loss among those that collapsed least.

    Args:
        step: `(params, data) -> Update`. Static, so equal functions must compare equal to be compiled once.
        starts: The parameters from which to start: a list, or stacked along a leading axis.
        data: A pytree for `step`. If it holds a `Stream`, there must be one start.
        num_observations: What `plan.tol` is multiplied by.
        plan: From `schedule`.
        race: How to drop poor starts early. Without it, or with a `tol` of zero, all run to the end.

    Returns:
        The fit. A step to a loss that is not finite is never taken; if the start has none, the fit is all NaN.
    """
    states, tolerance = _begin(starts, num_observations, plan.max_iters, plan.tol)
    if race is None or plan.tol == 0 or race.heat >= plan.max_iters or race.finalists >= len(states.failed):
        race = Race(plan.max_iters, 0)
    arguments = states, data, tolerance
    if any(isinstance(leaf, Stream) for leaf in jax.tree.leaves(data)):
        fit = _run_on_stream(step, plan, *arguments)
    elif _inputs.is_traced(arguments) or spans_processes(arguments):
        # Several processes must run the same programs, so their clocks cannot decide when to return to Python.
        fit = _run_traced(step, plan._replace(progress=None), race, *arguments)
    else:
        fit = _run_eagerly(step, plan, race, states, _inputs.on_device(data), tolerance)
    if plan.warn and not _inputs.is_traced(fit):
        warn_unless_converged(plan, fit)
    return fit
