"""The forward and the backward pass as recursions, which `_sequential` and `_parallel` run.

The state's prediction error is `U z`, and the two noises are `Lr v` and `Lq w`, for uncorrelated sources `(z, v, w)`.
A forward step orthogonalises the observation and the next state over these sources. That gives the matrix `W` which
maps them to the uncorrelated innovations `e` and the next sources `z'`.

The backward step is the `r`, `N` recursion of Durbin and Koopman, written in these coordinates. It inverts no
covariance, so singular ones need no care, and the coordinates keep vague directions apart from precise ones.

Each pass yields the per-step quantities named in `wanted`. All arrays are in the layout of `_numerics.small`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Outputs, Recursion, total
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.distributions import _conditioning
from jaxinfer.distributions._conditioning import Correction

# What the backward pass reads of the forward pass, for its covariances and for its means.
SLOW_RECORD = frozenset({"w", "basis", "weights", "precisions"})
RECORD = SLOW_RECORD | {"predicted_means", "innovations"}


class Step(NamedTuple):
    """The model and the data at one step, or at every step with a leading time axis."""

    transition_matrix: Array
    transition_offset: Array | None
    transition_noise: Factor
    emission_matrix: Array
    emission_noise: Factor
    emission_inverse: Array  # of the basis of the emission noise
    y: Array  # less its offset
    observed: Array
    active: Array | None  # false past the end of a sequence


class Request(NamedTuple):
    """The outputs wanted of the backward pass."""

    names: frozenset[str]
    summed: frozenset[str]  # those of them that are wanted as a sum over the steps

    def select(self, outputs: Outputs) -> Outputs:
        return {name: total(outputs[name]) if name in self.summed else outputs[name] for name in self.names}


def _keep(wanted: frozenset[str], **outputs: Array) -> Outputs:
    return {name: value for name, value in outputs.items() if name in wanted}


def while_active(x: Array, step: Step) -> Array:
    """Zero past the end of a sequence, where an unstable model would otherwise overflow."""
    return x if step.active is None else jnp.where(step.active, x, 0)


def moves(steps: Step) -> Array:
    """Whether the sequence goes on after each step."""
    active = jnp.ones((len(steps.y), 1, 1, 1), bool) if steps.active is None else steps.active
    return jnp.concatenate([active[1:], jnp.zeros_like(active[:1])])


def emits(steps: Step) -> Array:
    """Whether anything is observed at each step."""
    return steps.observed.any(1, keepdims=True)


def forward_inputs(steps: Step) -> tuple[Step, Step]:
    """The parts of the steps that the covariances need, and those that the means need."""
    unused: Any = None
    return (
        steps._replace(transition_offset=None, y=unused),
        steps._replace(transition_noise=unused, emission_noise=unused, emission_inverse=unused),
    )


def forward(wanted: frozenset[str]) -> Recursion:
    """The filter, which always yields `step_log_probs`. Its states are the prediction's covariance and mean."""

    def covariances(prior: Factor, step: Step) -> tuple[Factor, Correction, Outputs]:
        prior = Factor(while_active(prior.basis, step), prior.weights)
        posterior, correction, innovations = _conditioning.condition(
            prior, step.emission_matrix, step.emission_noise, step.emission_inverse, step.observed
        )
        moved = _conditioning.propagate(posterior, step.transition_matrix, step.transition_noise)
        following, rows, precisions = factor.compress(moved)
        outputs = _keep(wanted, basis=prior.basis, weights=prior.weights, precisions=correction.precisions)
        if "covs" in wanted:
            outputs["covs"] = posterior.cov()
        if "predicted_covs" in wanted:
            outputs["predicted_covs"] = prior.cov()
        if "predicted_basis" in wanted:
            outputs.update(predicted_basis=prior.basis, predicted_weights=prior.weigh(small.identity(len(rows), rows)))
        if "w" in wanted:
            rows = small.concatenate([small.pad(innovations, columns=(0, len(rows))), rows], 0)
            precisions = small.concatenate([correction.precisions[:, 0], precisions], 0)
            outputs["w"] = factor.reorthogonalize(Factor(rows, moved.weights), precisions)
            if following.is_full:
                following = Factor(following.basis, Factor(outputs["w"][len(innovations) :], moved.weights).cov())
        return following, correction, outputs

    def means(prior: Array, correction: Correction, step: Step) -> tuple[Array, Outputs]:
        prior = while_active(prior, step)
        posterior, innovations = _conditioning.correct(prior, correction, step.emission_matrix, step.y, step.observed)
        following = matmul(step.transition_matrix, posterior)
        if step.transition_offset is not None:
            following += step.transition_offset
        return following, _keep(
            wanted | {"step_log_probs"},
            means=posterior,
            predicted_means=prior,
            step_log_probs=_conditioning.log_density(correction, innovations),
            innovations=innovations,
            residuals=innovations * jnp.sqrt(jnp.where(step.observed, correction.precisions, 1)),
        )

    return Recursion(covariances, means, factor.agree, reverse=False)


class Information(NamedTuple):
    """What the observations from a step onwards say about that step's sources `z`, apart from their values."""

    information: Array  # N = Var(r), for the score r
    score_noise: Array | None  # Var(r | z)
    shrinkage: Array | None  # kept_share(...) @ U.T


def kept_share(prior: Factor, information: Array, score_noise: Array) -> Array:
    """The matrix `S` for which `Var(z | y) = Var(z) S`.

    The textbook has `I - N Var(z)`, which cancels completely under a vague prior. This is its Joseph form, a sum
    of two positive terms.
    """
    kept = small.identity(len(information), information) - prior.weigh(information)
    return matmul(kept, kept) + prior.weigh(score_noise)


def _informations_agree(a: Information | None, b: Information | None, tolerance: Array) -> Array:
    same = jnp.bool_(True)
    if a is not None and b is not None:
        scale = jnp.sqrt(jnp.abs(small.diagonal(a.information)))
        for x, y in zip(a[:2], b[:2], strict=True):
            if x is not None and y is not None:
                same &= (jnp.abs(x - y) <= tolerance * scale[:, None] * scale[None]).all()
    return same


def backward(
    wanted: frozenset[str], record: Outputs, steps: Step
) -> tuple[Recursion, tuple[Any, Array], tuple[Any, Any]]:
    """The smoother, with its last states and its inputs. The states are an `Information` or `None`, and the score `r`.

    With `M` the information on all of a step's sources, the noise terms are, in the coordinates of the sources:
    `noise_scores`, the score of `(v, w)`; `emission_information` and `transition_information`, the blocks `M_vv` and
    `M_ww`; and `emission_cross` and `transition_cross`, the blocks `M_vz` and `M_wz` times `Var(z) U.T`. The
    `state_covs` of a side are the smoothed covariances, zero at the steps where that side does not count.
    """
    size, states = steps.emission_matrix.shape[1:3]
    z, v, w = slice(states), slice(states, states + size), slice(states + size, None)
    has_noise_terms, has_covs = (
        "noise_scores" in wanted,
        bool(wanted & {"covs", "cross_covs", "emission_state_covs", "kept"}),
    )

    def covariances(later: Information | None, now: Outputs) -> tuple[Information | None, tuple[Array, ...], Outputs]:
        source_map, prior = now["w"], Factor(now["basis"], now["weights"])
        spread = prior.weigh(prior.basis)
        result = (spread, now["precisions"], source_map if has_noise_terms else source_map[:, z])
        if later is None:
            return None, result, {}

        def block(rows: slice, columns: slice) -> Array:
            """Of `M = W.T diag(1 / Var(e), N') W`."""
            weighted = [
                now["precisions"] * source_map[:size, columns],
                matmul(later.information, source_map[size:, columns]),
            ]
            return matmul(transpose(source_map[:, rows]), small.concatenate(weighted, 0))

        outputs: Outputs = {}
        with_state = block(slice(None), z)
        information, with_noise = with_state[z], with_state[states:]
        if has_noise_terms:
            cross = matmul(with_noise, transpose(spread))
            outputs.update(emission_cross=cross[:size], emission_information=block(v, v))
            outputs.update(transition_cross=cross[size:], transition_information=block(w, w))
        if later.score_noise is None or later.shrinkage is None:
            return Information(information, None, None), result, outputs
        carried = source_map[size:, z]
        noise = factor.add(
            Factor(transpose(with_noise[:size]), now["emission_weights"]),
            Factor(transpose(with_noise[size:]), now["transition_weights"]),
        )
        score_noise = matmul(noise.weigh(noise.basis), with_noise)
        score_noise += matmul(matmul(transpose(carried), later.score_noise), carried)
        kept = kept_share(prior, information, score_noise)
        shrunk = matmul(kept, transpose(prior.basis))
        covs = factor.tidy(matmul(spread, shrunk))
        cross_covs = matmul(matmul(spread, transpose(carried)), later.shrinkage)
        outputs |= _keep(wanted, information=information, kept=kept, covs=covs, cross_covs=cross_covs)
        if "emission_state_covs" in wanted:
            outputs.update(emission_state_covs=jnp.where(now["emits"], covs, 0))
            outputs.update(transition_state_covs=jnp.where(now["moves"], covs, 0))
        return Information(information, score_noise, shrunk), result, outputs

    def means(later: Array, result: tuple[Array, ...], now: Outputs) -> tuple[Array, Outputs]:
        spread, precisions, source_map = result
        scores = matmul(transpose(source_map), small.concatenate([precisions * now["innovations"], later], 0))
        mean = now["predicted_means"] + matmul(spread, scores[z])
        return scores[z], _keep(wanted, means=mean, scores=scores[z], noise_scores=scores[states:])

    slow = {name: record[name] for name in SLOW_RECORD}
    if has_covs:
        slow.update(emission_weights=steps.emission_noise.weights, transition_weights=steps.transition_noise.weights)
    if "emission_state_covs" in wanted:
        slow.update(emits=emits(steps), moves=moves(steps))
    zero = jnp.zeros_like(record["basis"][0])
    last = Information(zero, zero, zero) if has_covs else Information(zero, None, None) if has_noise_terms else None
    return (
        Recursion(covariances, means, _informations_agree, reverse=True),
        (last, jnp.zeros_like(record["predicted_means"][0])),
        (slow, {name: record[name] for name in RECORD - SLOW_RECORD}),
    )
