"""A second backward pass, which gives the smoother's values again but with derivatives that survive a vague prior.

The first pass has `E[z | y] = Var(z) r`. Its derivative multiplies the rounding error in that of `r` by the vague
variance. But for any constant `G`, `z = G [e, z'] + rest`, and the posterior of `rest` follows from its covariance
with `[e, z']`. With `G` the regression on those sources that the data pin down, that covariance is zero along them,
and no large terms are left to cancel. The notation is that of `_passes`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import factor, loops, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Outputs
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.lgssm._passes import Step

# What this pass reads of the first backward pass.
MESSAGES = frozenset({"information", "kept", "scores"})


def _step(later: Outputs, now: tuple[Outputs, Factor, Factor]) -> tuple[Outputs, Outputs]:
    here, emission_noise, transition_noise = now
    source_map, basis, precisions = here["w"], here["basis"], here["precisions"]
    size, states = len(precisions), len(basis)
    weights = factor.join_weights([here["weights"], emission_noise.weights, transition_noise.weights], full=True)
    targets = Factor(source_map, weights)

    variances = targets.frozen().variances()[size:]
    pinned = factor.reciprocal(variances, small.diagonal(later["information"]) * variances > 0.5)
    scales = small.concatenate([precisions[:, 0], pinned], 0)
    regression = lax.stop_gradient(transpose(targets.weigh(source_map)[:, :states]) * scales[None])
    rest = small.pad(small.identity(states, basis), columns=(0, size + states)) - matmul(regression, source_map)
    # Rounding leaves a trace of the vague sources in the rest, which a second regression removes.
    rest -= lax.stop_gradient(matmul(matmul(targets.weigh(rest), transpose(source_map)) * scales[None], source_map))
    link = matmul(targets.weigh(rest), transpose(source_map))

    def stack(top: Array, bottom: Array) -> Array:
        return small.concatenate([top, bottom], 0)

    mean = matmul(regression, stack(here["innovations"], later["mean"]))
    mean += matmul(link, stack(precisions * here["innovations"], later["scores"]))
    explained = stack(precisions * transpose(link[:, :size]), matmul(later["information"], transpose(link[:, size:])))
    rest_with_next = matmul(link[:, size:], later["kept"])
    with_next = matmul(regression[:, size:], later["cov"]) + rest_with_next
    cov = small.symmetrize(
        Factor(rest, weights).cov()
        - matmul(link, explained)
        + matmul(with_next + rest_with_next, transpose(regression[:, size:]))
    )
    noise_map = transpose(source_map[:, states:])
    with_noise = matmul(noise_map, explained) - transpose(rest[:, states:])
    with_noise -= matmul(noise_map[:, size:], matmul(later["kept"], transpose(regression[:, size:])))
    with_noise = matmul(with_noise, transpose(basis))
    outputs = {
        "emission_cross": with_noise[:size],
        "transition_cross": with_noise[size:],
        "means": here["predicted_means"] + matmul(basis, mean),
        "covs": factor.tidy(matmul(matmul(basis, cov), transpose(basis))),
        "cross_covs": matmul(matmul(basis, with_next), transpose(later["basis"])),
    }
    return {name: here[name] for name in MESSAGES} | {"basis": basis, "mean": mean, "cov": cov}, outputs


def smoothed(passes: Outputs, steps: Step) -> Outputs:
    """The smoother's outputs that involve the state, from the filter's record and the `MESSAGES`."""
    matrix, vector = jnp.zeros_like(passes["kept"][0]), jnp.zeros_like(passes["scores"][0])
    last = dict.fromkeys(("information", "kept", "basis", "cov"), matrix) | {"scores": vector, "mean": vector}
    return loops.scan(_step, last, (passes, steps.emission_noise, steps.transition_noise), reverse=True)[1]
