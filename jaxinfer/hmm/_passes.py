"""The forward and backward recursions, in any arithmetic. They know nothing of emissions.

With `b[t]` the likelihood of step `t` in each state, the two are mirror images:

    predicted[t] = normalize(predicted[t - 1] * b[t - 1]) @ A[t - 1]      predicted[0] = initial
    future[t] = A[t] @ normalize(future[t + 1] * b[t + 1])                future[T - 1] = 1
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import small
from jaxinfer._numerics.arithmetic import Differentiable, Plain, as_floats, is_tiny, suits_library
from jaxinfer._numerics.chunks import Layout, Sweep
from jaxinfer._numerics.loops import Outputs, add_compensated, select

# A running sum of more terms than this is compensated for rounding.
LONGEST_SUM = 1024


class Chain(NamedTuple):
    """A batch of problems. Each leaf leads with `B`, or with one if shared. Just one of the two tables is given."""

    initial: Array  # (B, K)
    transitions: Array  # (B, K, K, T or 1), of which entry t leaves step t
    log_likelihoods: Array | None  # (B, K, T), zero past the end
    likelihoods: Array | None  # (B, K, T), one past the end; unlike logarithms, these have derivatives at zero
    lengths: Array  # (B,); -1 gives NaN
    exponents: Array | None = None  # (B, K): the powers of two by which `initial` is multiplied

    @property
    def table(self) -> Any:
        return self.likelihoods if self.log_likelihoods is None else self.log_likelihoods


class Way(NamedTuple):
    """How to run the recursions."""

    numbers: Any  # the arithmetic
    layout: Layout
    speculative: bool = False  # whether chunks guess their starts, or find them by a parallel scan


class Step(NamedTuple):
    """What a recursion reads at one step; or at all steps, folded."""

    time: Array  # (): the index of the step within its chunk
    bounds: Array  # (3, lanes): the indices at which the sequence ends, and at which links begin and end
    table: Array  # (K, lanes)
    matrix: Any  # (K, K, lanes): that transition, in the direction of the recursion
    restart: Any  # (K, lanes): the message where there is no link
    earlier: Any = None  # the output of an earlier recursion

    @property
    def active(self) -> Array:
        """Whether the sequence has not ended."""
        return self.time < self.bounds[0]

    @property
    def linked(self) -> Array:
        """Whether a transition joins this step to the one that ran before."""
        return (self.bounds[1] <= self.time) & (self.time < self.bounds[2])


class Notes(NamedTuple):
    """What one step finds."""

    before: Any  # the state that it began with
    message: Any  # `predicted` or `future`
    likelihoods: Any  # over the exponential of `log_scale`
    log_scale: Any
    after: Any  # the product of the message and the likelihoods, over its sum
    total: Any  # that sum


def fold(chain: Chain, way: Way) -> tuple[Step, Step]:
    """The steps of the forward and the backward recursion."""
    layout, table = way.layout, way.layout.fold(chain.table)
    index, begins = jnp.arange(layout.steps, dtype=jnp.int32), -layout.offsets()
    ends = begins + jnp.repeat(jnp.broadcast_to(chain.lengths, (layout.batch,)), layout.chunks)
    entering, leaving, initial, ones = (
        way.numbers.of(layout.fold(x))
        for x in (
            jnp.roll(chain.transitions, 1, -1),
            jnp.swapaxes(chain.transitions, 1, 2),
            chain.initial[..., None],
            jnp.ones_like(chain.initial[:1, :, None]),
        )
    )
    if chain.exponents is not None:
        initial = initial.shifted(layout.fold(chain.exponents[..., None]))
    return (
        Step(index, jnp.stack([ends, begins + 1, ends])[None], table, entering, initial),
        Step(index, jnp.stack([ends, begins, ends - 1])[None], table, leaving, ones),
    )


def scaled(numbers: Any, in_logs: bool, table: Array) -> tuple[Any, Any]:
    """The `(K, lanes)` likelihoods of one step over a scale, and the log of that scale."""
    if not in_logs:
        return numbers.of(table), 0
    log_scale = jnp.maximum(small.max_along(table, 0), jnp.finfo(table.dtype).min)
    return numbers.exp(table - log_scale).stored(), log_scale


def _advance(numbers: Any, in_logs: bool, state: Any, now: Step) -> tuple[Any, Notes]:
    """One step of either recursion."""
    likelihoods, log_scale = scaled(numbers, in_logs, now.table if in_logs else jnp.where(now.active, now.table, 1))
    message = select(now.linked, state.times(now.matrix), now.restart).stored()
    after, total = (message * likelihoods).split()
    return after, Notes(state, message, likelihoods, log_scale, after, total)


def _run(chain: Chain, way: Way, steps: Step, record: Any, tally: Outputs, reverse: bool) -> tuple[Outputs, Any, Array]:
    """The tally and the outputs of a recursion, and whether they are exact."""
    numbers, layout = way.numbers, way.layout
    ones = jnp.ones((steps.table.shape[1], layout.lanes), steps.table.dtype)

    def watch(tally: Outputs, notes: Notes, now: Step) -> tuple[Outputs, Any]:
        """Plain floats lose nothing that matters to underflow if no message comes near it."""
        tally, outputs = record(tally, notes, now)
        if numbers is Plain:
            lowest = jnp.where(now.linked, notes.message.value, notes.total.value)
            tally = tally | {"lowest": jnp.where(lowest < tally["lowest"], lowest, tally["lowest"])}
        return tally, outputs

    def in_range(tally: Outputs) -> Array:
        return (tally["lowest"] >= Plain.floor(ones.dtype)).all() if numbers is Plain else jnp.bool_(True)

    advance = functools.partial(_advance, numbers, chain.likelihoods is None)
    sweep = Sweep(advance, watch, steps, numbers.of(ones), tally | {"lowest": ones}, reverse)
    if way.speculative:
        tally, outputs, agreed = sweep.speculate(layout, lambda a, b: a.agrees(b), in_range)
        return tally, outputs, agreed & in_range(tally)
    start = sweep.guess
    if layout.chunks > 1:
        identity = numbers.of(ones * small.identity(len(ones), ones[None]))
        start = sweep.starts(layout, identity, lambda a, b: a.times(b).normalized()).normalized()
    tally, outputs = (
        sweep.run_differentiably() if numbers is Differentiable else sweep.run(start, fuse=is_tiny(*ones.shape))
    )
    return tally, outputs, in_range(tally)


def forward(chain: Chain, way: Way, steps: Step, wanted: frozenset[str]) -> tuple[Outputs, Array]:
    """The folded `"step_log_probs"` and other wanted outputs, and whether they are exact."""

    def record(tally: Outputs, notes: Notes, now: Step) -> tuple[Outputs, Outputs]:
        rows = {
            "step_log_probs": lambda: jnp.where(now.active, notes.total.log() + notes.log_scale, 0)[0],
            "filtered": lambda: jnp.where(now.active, notes.after.value, 0),
            "log_filtered": notes.after.log,
            "message": lambda: notes.message,
            "predicted_floats": lambda: jnp.stack(as_floats(notes.message)),
        }
        return tally, {name: row() for name, row in rows.items() if name in wanted}

    return _run(chain, way, steps, record, {}, False)[1:]


def backward(chain: Chain, way: Way, steps: Step, wanted: frozenset[str]) -> tuple[Outputs, Outputs, Array]:
    """The wanted sums of each sequence, the wanted folded outputs, and whether they are exact."""
    numbers, layout, states = way.numbers, way.layout, steps.table.shape[1]
    varying = chain.transitions.shape[-1] > 1
    # One plain matrix for all steps can multiply the pairs after they are summed.
    late = numbers is Plain and not varying
    by_library = late and layout.batch == 1 and suits_library(states, layout.lanes)

    def record(tally: Outputs, notes: Notes, now: Step) -> tuple[Outputs, Outputs]:
        zero, tally = numbers.of(jnp.zeros((), now.table.dtype)), dict(tally)
        joint = now.earlier * notes.likelihoods
        # Dividing by zero blanks the steps past the end.
        total = select(now.active, (joint * notes.message).stored().sum(0), zero)
        leaving = (joint / total).stored()
        pairs = select(now.linked, leaving, zero).stored()[None] * notes.before[:, None]  # [to, from], as the matrix is
        if "initial" in tally:
            tally["initial"] = (notes.likelihoods * notes.message / total).value
        if by_library and "pairs" in tally:
            term = jnp.matmul(notes.before.value, jnp.where(now.linked, leaving.value, 0).T, precision="highest")
            tally |= _add(tally, term[..., None])
        elif "pairs" in tally:
            tally |= _add(tally, (pairs * now.matrix if "counts" in wanted and not late else pairs).value)
        smoothed = (leaving * notes.message).value
        rows = {"smoothed": smoothed, "weights": smoothed, "log_likelihoods": smoothed}
        if "likelihoods" in wanted:
            rows["likelihoods"] = (now.earlier * notes.message / total).value
        if varying:
            rows["transitions"] = jnp.swapaxes(pairs.value, 0, 1)
        return tally, {name: row for name, row in rows.items() if name in wanted}

    zeros = jnp.zeros((states, states, layout.lanes), steps.table.dtype)
    tally = {"initial": zeros[0]} if "initial" in wanted else {}
    if "counts" in wanted or ("transitions" in wanted and not varying):
        zeros = zeros[..., :1] if by_library else zeros
        tally |= {"pairs": zeros} | ({"lost": zeros} if layout.steps > LONGEST_SUM else {})
    tally, outputs, exact = _run(chain, way, steps, record, tally, True)
    sums = {"initial": tally["initial"][:, :: layout.chunks].T} if "initial" in wanted else {}
    if "pairs" in tally:
        pairs = (tally["pairs"][None, ..., 0] if by_library else layout.total(tally["pairs"])).mT
        if "counts" in wanted:
            sums["counts"] = pairs * chain.transitions[..., 0] if late else pairs
        else:
            sums["transitions"] = pairs[..., None]
    return sums, outputs, exact


def _add(tally: Outputs, term: Array) -> Outputs:
    """Add to `"pairs"`; by Kahan's method if the tally keeps what rounding has `"lost"`."""
    if "lost" not in tally:
        return {"pairs": tally["pairs"] + term}
    return dict(zip(("pairs", "lost"), add_compensated((tally["pairs"], tally["lost"]), term), strict=True))


def forward_backward(chain: Chain, wanted: frozenset[str], way: Way) -> tuple[Array, Callable[[], Outputs]]:
    """Whether the recursions were exact, and a function that gives the `wanted` results with a leading batch axis.

    A result that is named for a field of `Chain` is the gradient of the log-likelihood in that field.
    """
    layout, (onward, back) = way.layout, fold(chain, way)
    smoothing = wanted & {"smoothed", "weights", "counts", *Chain._fields}
    sums: Outputs = {}
    rows, exact = forward(chain, way, onward, wanted | {"step_log_probs"} | ({"message"} if smoothing else set()))
    if smoothing:
        sums, more, also = backward(chain, way, back._replace(earlier=rows.pop("message")), wanted)
        rows, exact = rows | more, exact & also

    def finish() -> Outputs:
        time_last = {"log_filtered", "weights", *Chain._fields}
        results = {n: layout.unfold_time_last(x) if n in time_last else layout.unfold(x) for n, x in rows.items()}
        results |= sums | {"log_likelihood": jnp.where(chain.lengths < 0, jnp.nan, results["step_log_probs"].sum(1))}
        return {name: results[name] for name in wanted}

    return exact, finish
