"""The passes run in parallel over time, in logarithmic depth.

The series is cut into short chunks, which become one more lane axis. A prefix scan over summaries of the chunks finds
the state with which each one starts, and the ordinary passes then run on all chunks at once.

A chunk acts on the state before it like a single step of a state-space model: it observes that state through at most
K combinations, then moves it and adds noise. So summaries are built, and combined, by the filter's own step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import factor, loops, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Outputs
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.distributions import _conditioning
from jaxinfer.lgssm import _passes
from jaxinfer.lgssm._passes import Information, Request, Step

CHUNK = 16
# The chunks' axis among the lanes, before the batch.
AXIS = -2
# How far, in rounding errors, the start of a chunk may be from the end of the one before. A start from the summaries
# is about as accurate as that end, and both are off by the first figure in an ill-conditioned model, so only a larger
# gap shows a failure. A start from repeated sweeps is still converging, and its gap is its error.
SUMMARY_SEAM, SWEEP_SEAM = 8192, 64


class Summary(NamedTuple):
    """A run of steps, as a function of the state `x` before it."""

    cov: Factor  # of the state after it, given x and the run's observations
    mean: Array  # (K, K + 1): that state's mean is mean @ [x, 1]
    evidence: Array  # (K, K + 1): the observations' log-likelihood is -|evidence @ [x, 1]|^2 / 2 plus a constant


def _absorb(summary: Summary, step: Step) -> Summary:
    """Extend a run by one step. Its observation and its offset have the `K + 1` columns of the summary's mean."""
    states = len(summary.mean)
    prior = Factor(_passes.while_active(summary.cov.basis, step), summary.cov.weights)
    cov, correction, _ = _conditioning.condition(
        prior, step.emission_matrix, step.emission_noise, step.emission_inverse, step.observed
    )
    mean, innovations = _conditioning.correct(
        _passes.while_active(summary.mean, step),
        correction,
        step.emission_matrix,
        small.pad(step.y, columns=(states, 0)),
        step.observed,
    )
    mean = matmul(step.transition_matrix, mean)
    if step.transition_offset is not None:
        mean += small.pad(step.transition_offset, columns=(states, 0))
    rows = transpose(small.concatenate([summary.evidence, innovations * jnp.sqrt(correction.precisions)], 0))
    stacked = Factor(rows, jnp.ones_like(rows[0]))
    floors = factor.noise_floor(stacked.variances()[:states])
    _, coefficients, pivots = factor.orthogonalize(stacked, floors)
    evidence = transpose(coefficients * jnp.sqrt(jnp.where(pivots <= floors, 0, pivots))[None])
    return Summary(
        factor.compress(_conditioning.propagate(cov, step.transition_matrix, step.transition_noise))[0], mean, evidence
    )


def _combine(earlier: Summary, later: Summary) -> Summary:
    states = len(later.mean)
    eye = small.identity(states, later.mean)
    ones = jnp.ones_like(eye[:, :1])
    step = Step(
        transition_matrix=later.mean[:, :states],
        transition_offset=later.mean[:, states:],
        transition_noise=later.cov,
        emission_matrix=later.evidence[:, :states],
        emission_noise=Factor(eye, ones[:, 0]),
        emission_inverse=eye,
        y=-later.evidence[:, states:],
        observed=ones > 0,
        active=None,
    )
    return _absorb(earlier, step)


def _split(tree: Any) -> Any:
    """`(T, ..., batch)` to `(CHUNK, ..., chunks, batch)`, padded with zeros."""

    def split(x: Array) -> Array:
        if len(x) == 1:
            return jnp.expand_dims(x, AXIS)
        x = jnp.pad(x, [(0, -len(x) % CHUNK)] + [(0, 0)] * (x.ndim - 1))
        return jnp.moveaxis(x.reshape(-1, CHUNK, *x.shape[1:]), 0, AXIS)

    return jax.tree.map(split, tree)


def _join(outputs: Outputs, length: int) -> Outputs:
    return {
        name: jnp.moveaxis(x, AXIS, 0).reshape(-1, *x.shape[1:AXIS], x.shape[-1])[:length]
        for name, x in outputs.items()
    }


def _shift(tree: Any, first: Any, reverse: bool = False) -> Any:
    """Give each chunk the value of the one before it, and the first chunk `first`."""

    def shift(x: Array, edge: Array) -> Array:
        parts = [x[..., 1:, :], edge] if reverse else [edge, x[..., :-1, :]]
        return small.concatenate(parts, x.ndim + AXIS)

    return jax.tree.map(shift, tree, first)


def _guess_starts(start: tuple[Factor, Array], steps: Step) -> tuple[Factor, Array]:
    """The prediction at the first step of each chunk; NaN where a chunk has no density given the state before it."""
    (cov, mean), states = start, len(start[1])
    blank = jnp.zeros((states, states + 1, *steps.y.shape[AXIS:-1], mean.shape[-1]), mean.dtype)
    eye = small.identity(states, blank) + blank[:, :states]
    is_first = jnp.arange(blank.shape[AXIS])[:, None] == 0
    summaries = loops.select(
        is_first,
        Summary(cov, small.pad(mean, columns=(states, 0)), blank),
        Summary(Factor(eye, blank[:, 0]), small.pad(eye, columns=(0, 1)), blank),
    )
    summaries, _ = loops.scan(lambda summary, step: (_absorb(summary, step), None), summaries, steps)
    ends = loops.prefixes(_combine, summaries, AXIS)
    return _shift((ends.cov, ends.mean[:, states:]), start)


def _is_nan(state: tuple[Factor, Array]) -> Array:
    return jnp.isnan(state[0].variances() + state[1][:, 0]).any(0)


def _seamless(a: tuple[Factor, Array], b: tuple[Factor, Array], roundings: Array) -> Array:
    tolerance = roundings.astype(a[1].dtype) * jnp.finfo(a[1].dtype).eps
    mean, scale = a[1][:, 0], jnp.sqrt(a[0].variances())
    # Rounding a large entry of the mean disturbs the others through the gain, each in proportion to its spread.
    reach = 1 + (jnp.abs(mean) * factor.reciprocal(scale, scale > 0)).max(0) / 16
    same_mean = jnp.abs(mean - b[1][:, 0]) <= tolerance * (jnp.abs(mean) / 16 + scale * reach)
    return (same_mean.all(0) & factor.agree(a[0], b[0], tolerance)) | (_is_nan(a) & _is_nan(b))


class Parallel:
    """Runs the passes on all chunks at once. The covariances must have a lane for each sequence."""

    def forward(self, wanted: frozenset[str], start: tuple[Factor, Array], steps: Step) -> Outputs:
        """The outputs of the filter.

        Where a chunk does not start as its predecessor ends, it runs again from that end. So the result is as accurate
        as the sequential one even when the summaries are not, at the price of more sweeps.
        """
        length, steps = len(steps.y), _split(steps)
        start = jax.tree.map(lambda x: jnp.expand_dims(x, AXIS), start)
        sweep = jax.jit(
            lambda starts: loops.run_every_step(_passes.forward(wanted), starts, _passes.forward_inputs(steps))
        )

        def again(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, _, starts, summarized, _ = state
            ends, outputs = sweep(starts)
            ends = _shift(ends, start)
            ends = loops.select(jnp.cumsum(_is_nan(ends), AXIS) > 0, jax.tree.map(lambda _: jnp.nan, ends), ends)
            seamless = _seamless(ends, starts, jnp.where(summarized, allowed, SWEEP_SEAM))
            return count + 1, seamless.all(), loops.select(seamless, starts, ends), summarized & seamless, outputs

        starts = _guess_starts(start, steps)
        summarized = ~_is_nan(starts)
        starts = loops.select(summarized, starts, start)
        # A gap that is small beside a vague prediction is large beside what later data make of it.
        weights = starts[0].weights
        later = lax.cummin(weights, weights.ndim + AXIS, reverse=True)
        shrinkage = jnp.where(later < weights, later / weights, 1).min(0)
        allowed = jnp.maximum(SUMMARY_SEAM * shrinkage, SWEEP_SEAM * jnp.sqrt(shrinkage))
        state = (jnp.int32(0), jnp.bool_(False), starts, summarized, loops.zeros(sweep.eval_shape(starts)[1]))
        *_, outputs = lax.while_loop(lambda state: ~state[1] & (state[0] < steps.y.shape[AXIS]), again, state)
        return _join(outputs, length)

    def smooth(self, request: Request, start: tuple[Factor, Array], steps: Step) -> tuple[Any, Outputs]:
        """The states of the smoother at the first step, and its outputs.

        Each state is affine in its own later value, so a sweep from zero and a prefix scan give it at every seam. The
        first sweep settles `r` and `N`, a second the score noise, which depends on `N`, and the last the outputs.
        """
        filtered = self.forward(_passes.RECORD, start, steps)
        recursion, edge, inputs = _passes.backward(request.names, filtered, steps)
        inputs, edge = _split(inputs), jax.tree.map(lambda x: jnp.expand_dims(x, AXIS), edge)
        record = inputs[0]
        size, states = steps.emission_matrix.shape[1:3]
        zero = jax.tree.map(lambda x: jnp.repeat(x, record["basis"].shape[AXIS], AXIS), edge)
        sweep = jax.jit(lambda ends: loops.run_every_step(recursion, ends, inputs))
        has_covs = zero[0] is not None and zero[0].score_noise is not None
        eye = small.identity(states, record["basis"][0]) + jnp.zeros_like(record["basis"][0])
        carried, _ = lax.scan(
            lambda product, w: (matmul(product, transpose(w[size:, :states])), None), eye, record["w"]
        )

        def combine(later: tuple[Any, ...], earlier: tuple[Any, ...]) -> tuple[Any, ...]:
            carry = earlier[0]
            slow = jax.tree.map(lambda x, y: matmul(matmul(carry, x), transpose(carry)) + y, later[1], earlier[1])
            return matmul(carry, later[0]), slow, matmul(carry, later[2]) + earlier[2]

        def again(count: Array, state: tuple[Any, Any, Outputs]) -> tuple[Any, Any, Outputs]:
            ends = state[0]
            starts, outputs = sweep(ends)
            _, slow, score = loops.prefixes(combine, (carried, *starts), AXIS, reverse=True)
            solved = _shift((slow, score), edge, reverse=True)
            if has_covs:
                information = jnp.where(count == 0, solved[0].information, ends[0].information)
                noise = jnp.where(count == 0, 0, solved[0].score_noise)
                prior = Factor(record["basis"][0], record["weights"][0])
                prior = _shift(prior, jax.tree.map(lambda x: jnp.zeros_like(x[..., :1, :]), prior), reverse=True)
                kept = _passes.kept_share(prior, information, noise)
                slow = Information(information, noise, matmul(kept, transpose(prior.basis)))
                solved = (slow, jnp.where(count == 0, solved[1], ends[1]))
            return solved, starts, outputs

        state = (zero, *loops.zeros(sweep.eval_shape(zero)))
        _, starts, outputs = lax.fori_loop(0, 3 if has_covs else 2, again, state)
        outputs = request.select(_join(outputs, len(steps.y))) | {"step_log_probs": filtered["step_log_probs"]}
        return jax.tree.map(lambda x: x[..., 0, :], starts), outputs
