"""The forward and the backward pass as recursions, which `_sequential` and `_parallel` run.

Each pass yields the per-step quantities named in `wanted`, and computes no others.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Recursion
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.distributions import _conditioning
from jaxinfer.lgssm import _steps

Outputs = dict[str, Array]

# What the backward pass reads of the forward pass.
RECORD = frozenset({"w", "basis", "weights", "precisions", "predicted_means", "weighted_innovations"})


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


class Information(NamedTuple):
    """What the observations from a step onwards say about that step's sources `z`, apart from their values."""

    information: Array  # N = Var(r)
    score_noise: Array | None  # Var(r | z)
    shrinkage: Array | None


def _keep(wanted: frozenset[str], **outputs: Array) -> Outputs:
    return {name: value for name, value in outputs.items() if name in wanted}


def while_active(x: Array, step: Step) -> Array:
    """Zero past the end of a sequence, where an unstable model would otherwise overflow."""
    return x if step.active is None else jnp.where(step.active, x, 0)


def forward(wanted: frozenset[str]) -> Recursion:
    """The filter. Its states are the factored covariance and the mean of the prediction."""

    def covariances(prior: Factor, step: Step) -> tuple[Factor, tuple[_conditioning.Correction, Outputs]]:
        prior = Factor(while_active(prior.basis, step), prior.weights)
        posterior, correction, innovation_rows = _conditioning.condition(
            prior, step.emission_matrix, step.emission_noise, step.emission_inverse, step.observed
        )
        moved = _conditioning.propagate(posterior, step.transition_matrix, step.transition_noise)
        following, rows, precisions = factor.compress(moved)
        outputs = _keep(wanted, basis=prior.basis, weights=prior.weights, precisions=correction.precisions)
        if "covs" in wanted:
            outputs.update(covs=posterior.cov(), predicted_covs=prior.cov())
        if "w" in wanted:
            outputs["w"] = _steps.source_map(innovation_rows, correction, Factor(rows, moved.weights), precisions)
            if following.is_full:
                following = Factor(following.basis, Factor(outputs["w"][len(step.y) :], moved.weights).cov())
        return following, (correction, outputs)

    def means(prior: Array, result: tuple[_conditioning.Correction, Outputs], step: Step) -> tuple[Array, Outputs]:
        correction, outputs = result
        prior = while_active(prior, step)
        posterior, innovations = _conditioning.correct(prior, correction, step.emission_matrix, step.y, step.observed)
        following = matmul(step.transition_matrix, posterior)
        if step.transition_offset is not None:
            following += step.transition_offset
        return following, outputs | _keep(
            wanted,
            means=posterior,
            predicted_means=prior,
            step_log_probs=_conditioning.log_density(correction, innovations),
            weighted_innovations=innovations * correction.precisions,
            residuals=innovations * jnp.sqrt(jnp.where(step.observed, correction.precisions, 1)),
        )

    return Recursion(covariances, means, factor.agree, reverse=False)


def no_information(wanted: frozenset[str], like: Array) -> Information | None:
    """The slow state with which `backward` starts; `like` has the shape of a state covariance."""
    zero = jnp.zeros_like(like)
    if "covs" in wanted:
        return Information(zero, zero, zero)
    return Information(zero, None, None) if "noise_cross" in wanted else None


def backward(wanted: frozenset[str]) -> Recursion:
    """The smoother, on `(record of the forward pass, step)`. Its states are an `Information` and the score `r`.

    With `M` the information on all of a step's sources, the noise terms are, in the coordinates of the sources:
    `noise_scores`, the score of `(v, w)`; `emission_information` and `transition_information`, the blocks `M_vv` and
    `M_ww`; and `noise_cross`, the block `M_(v, w)z` times `Var(z) U.T`.
    """

    def covariances(later: Information | None, now: tuple[Outputs, Step]) -> tuple[Information | None, Outputs]:
        record, step = now
        w, precisions, prior = record["w"], record["precisions"], Factor(record["basis"], record["weights"])
        states, size = len(prior.basis), len(precisions)
        spread = prior.weigh(prior.basis)
        result = {"spread": spread, "w": w if "noise_scores" in wanted else w[:, :states]}
        if later is None:
            return None, result

        def block(rows: slice, columns: slice) -> Array:
            return matmul(transpose(w[:, rows]), _steps.pull_back(later.information, w, precisions, columns))

        z, v, rest = slice(states), slice(states, states + size), slice(states + size, None)
        with_state = block(slice(None), z)
        information, noise_cross = with_state[:states], with_state[states:]
        if "noise_cross" in wanted:
            result["noise_cross"] = matmul(noise_cross, transpose(spread))
            result.update(emission_information=block(v, v), transition_information=block(rest, rest))
        if later.score_noise is None or later.shrinkage is None:
            return Information(information, None, None), result
        carried = transpose(w[size:, z])
        noise = factor.add(
            Factor(transpose(noise_cross[:size]), step.emission_noise.weights),
            Factor(transpose(noise_cross[size:]), step.transition_noise.weights),
        )
        score_noise = matmul(noise.weigh(noise.basis), noise_cross)
        score_noise += matmul(matmul(carried, later.score_noise), w[size:, z])
        shrinkage = _steps.shrinkage(prior, information, score_noise)
        result["covs"] = factor.tidy(matmul(spread, shrinkage))
        result["cross_covs"] = matmul(matmul(spread, carried), later.shrinkage)
        return Information(information, score_noise, shrinkage), _keep(wanted | {"spread", "w"}, **result)

    def means(later: Array, result: Outputs, now: tuple[Outputs, Step]) -> tuple[Array, Outputs]:
        record, states = now[0], len(later)
        scores = matmul(transpose(result["w"]), small.concatenate([record["weighted_innovations"], later], 0))
        mean = record["predicted_means"] + matmul(result["spread"], scores[:states])
        return scores[:states], _keep(wanted, means=mean, noise_scores=scores[states:], **result)

    def agree(a: Information | None, b: Information | None, tolerance: Array) -> Array:
        same = jnp.bool_(True)
        if a is not None and b is not None:
            scale = jnp.sqrt(jnp.abs(small.diagonal(a.information)))
            for x, y in zip(a[:2], b[:2], strict=True):
                if x is not None and y is not None:
                    same &= (jnp.abs(x - y) <= tolerance * scale[:, None] * scale[None]).all()
        return same

    return Recursion(covariances, means, agree, reverse=True)
