"""What the passes are run for. Each job turns one batch in the lanes layout into named `(T or 1, rows, columns)` arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.lgssm._model import Masks, Model
from jaxinfer.lgssm._parallel import Parallel
from jaxinfer.lgssm._passes import RECORD, Outputs, Step
from jaxinfer.lgssm._sequential import Sequential


def _each_step(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a function of `small` matrices at every step, by making time a lane axis."""
    result = function(*jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2), args))
    return jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), result)


class Problem(NamedTuple):
    """A model with its covariances factored, and the way to run the passes on it."""

    model: Model
    start: tuple[Factor, Array]
    steps: Step
    initial_inverse: Array  # of the basis of the initial covariance
    transition_inverse: Array  # of the basis of the transition noise
    runner: Sequential | Parallel

    def forward(self, *wanted: str) -> Outputs:
        outputs = self.runner.forward(frozenset({"step_log_probs", *wanted}), self.start, self.steps)
        # Summed after the loop: a running float32 sum loses digits in proportion to the length.
        return outputs | {"log_likelihood": outputs["step_log_probs"].sum(0, keepdims=True)}

    def backward(self, *wanted: str) -> tuple[Any, Outputs]:
        record = self.forward(*RECORD)
        first, outputs = self.runner.backward(frozenset(wanted), record, self.steps)
        return first, outputs | {"log_likelihood": record["log_likelihood"]}


def prepare(model: Model, masks: Masks, runner: Sequential | Parallel, differentiable: bool) -> Problem:
    """Factor the covariances, and give the first state the lanes that later ones will have."""

    def factorize(cov: Array) -> tuple[Factor, Array]:
        return _each_step(lambda x: factor.factorize(x, full=differentiable), cov)

    initial, initial_inverse = factorize(model.initial_cov)
    transition_noise, transition_inverse = factorize(model.transition_cov)
    emission_noise, emission_inverse = factorize(model.emission_cov)
    steps = Step(
        transition_matrix=model.transition_matrix,
        transition_offset=model.transition_offset,
        transition_noise=transition_noise,
        emission_matrix=model.emission_matrix,
        emission_noise=emission_noise,
        emission_inverse=emission_inverse,
        y=model.y,
        observed=masks.observed,
        active=masks.active,
    )

    def widen(tree: Any, *influences: Any) -> Any:
        lanes = max(leaf.shape[-1] for leaf in jax.tree.leaves(influences))
        return jax.tree.map(lambda x: jnp.broadcast_to(x[0], (*x.shape[1:-1], lanes)), tree)

    shaping = model if isinstance(runner, Parallel) else model.covariance_inputs()
    start = (widen(initial, shaping, masks), widen(model.initial_mean, model, masks))
    return Problem(model, start, steps, initial_inverse, transition_inverse, runner)


def _only(outputs: Outputs, *names: str) -> Outputs:
    return {name: outputs[name] for name in ("log_likelihood", *names)}


def likelihood(problem: Problem) -> Outputs:
    return _only(problem.forward())


def filtered(problem: Problem) -> Outputs:
    names = ("means", "covs", "predicted_means", "predicted_covs", "step_log_probs")
    return _only(problem.forward(*names), *names)


def residuals(problem: Problem) -> Outputs:
    return _only(problem.forward("residuals"), "residuals")


def smoothed_means(problem: Problem) -> Outputs:
    return _only(problem.backward("means")[1], "means")


def smoothed(problem: Problem) -> Outputs:
    outputs = _only(problem.backward("means", "covs", "cross_covs")[1], "means", "covs", "cross_covs")
    return outputs | {"cross_covs": outputs["cross_covs"][:-1]}


NOISE_TERMS = ("means", "noise_scores", "noise_cross", "emission_information", "transition_information")


def _noise_terms(outputs: Outputs, side: str, size: int) -> tuple[Array, Array, Array]:
    """The score of one noise, its information, and its cross term with the state; `size` is that of an observation."""
    rows = slice(size) if side == "emission" else slice(size, None)
    return outputs["noise_scores"][:, rows], outputs[f"{side}_information"], outputs["noise_cross"][:, rows]


def gradient(problem: Problem) -> Outputs:
    """The gradient of each sequence's log-likelihood, under the names of `Model`, from the Fisher identity.

    For a term `noise = target - matrix @ x` whose score has posterior mean `s` and information `N`, the gradient is
    `(s s' - N) / 2` for the covariance, and the posterior mean of `score @ x.T` for the matrix.
    """
    model, observed = problem.model, problem.steps.observed
    (first, first_score), outputs = problem.backward(*NOISE_TERMS)

    def natural(inverse: Array, x: Array) -> Array:
        return _each_step(lambda a, b: matmul(transpose(a), b), inverse, x)

    def excess(score: Array, other: Array, term: Array, inverse: Array, like: Array) -> Array:
        """`score @ other.T - term`, summed over the steps unless the parameter or the coordinates vary."""
        if len(like) > 1 or len(inverse) > 1:
            return score * other.swapaxes(1, 2) - term
        return sum_outer(score, other) - term.sum(0, keepdims=True)

    def fold(x: Array, like: Array) -> Array:
        return x if len(like) > 1 else x.sum(0, keepdims=True)

    def cov_gradient(score: Array, information: Array, inverse: Array) -> Array:
        half = natural(inverse, excess(score, score, information, inverse, inverse) / 2)
        return _each_step(small.symmetrize, natural(inverse, half.swapaxes(1, 2)))

    result = {
        "log_likelihood": outputs["log_likelihood"],
        "initial_mean": natural(problem.initial_inverse, first_score[None]),
        "initial_cov": cov_gradient(first_score[None], first.information[None], problem.initial_inverse),
    }
    for side, inverse in (("transition", problem.transition_inverse), ("emission", problem.steps.emission_inverse)):
        score, information, cross = _noise_terms(outputs, side, observed.shape[1])
        matrix = getattr(model, f"{side}_matrix")
        result[f"{side}_cov"] = cov_gradient(score, information, inverse)
        result[f"{side}_matrix"] = fold(natural(inverse, excess(score, outputs["means"], cross, inverse, matrix)), matrix)
        if side == "emission":
            result["y"] = -natural(inverse, score)
        elif model.transition_offset is not None:
            result["transition_offset"] = fold(natural(inverse, score), model.transition_offset)
    return result


def sum_outer(a: Array, b: Array) -> Array:
    """The sum over the steps of `a @ b.T`, for columns."""
    if a.shape[-1] == b.shape[-1] == 1:
        return jnp.einsum("ti,tj->ij", a[:, :, 0, 0], b[:, :, 0, 0], precision="highest")[None, :, :, None]
    return (a * b.swapaxes(1, 2)).sum(0, keepdims=True)


def moments(problem: Problem) -> Outputs:
    """The posterior moments that EM needs. Those of each side are the fields of `_em.Moments`."""
    steps = problem.steps
    _, outputs = problem.backward("covs", *NOISE_TERMS)
    result = _only(outputs, "means") | {"first_cov": outputs["covs"][:1]}
    length = len(steps.y)
    active = jnp.ones((length, 1, 1, 1), bool) if steps.active is None else steps.active
    moves = jnp.concatenate([active[1:], jnp.zeros_like(active[:1])])
    sides = (
        ("transition", steps.transition_noise, problem.transition_inverse, moves),
        ("emission", steps.emission_noise, steps.emission_inverse, steps.observed.any(1, keepdims=True)),
    )

    def weigh(noise: Factor, x: Array) -> Array:
        return _each_step(lambda f, a: transpose(f.weigh(transpose(a))), noise, x)

    for side, noise, inverse, counts in sides:
        score, information, cross = _noise_terms(outputs, side, steps.observed.shape[1])
        covs = jnp.where(counts, outputs["covs"], 0)
        if len(noise.basis) == 1:
            information, cross, covs = (x.sum(0, keepdims=True) for x in (information, cross, covs))
        result |= {
            f"{side}_basis": noise.basis,
            f"{side}_inverse": inverse,
            f"{side}_prior": weigh(noise, small.identity(inverse.shape[1], inverse[0])[None]),
            f"{side}_counts": counts.astype(covs.dtype),
            f"{side}_noise": weigh(noise, score),
            f"{side}_explained": weigh(noise, weigh(noise, information).swapaxes(1, 2)),
            f"{side}_cross": weigh(noise, cross),
            f"{side}_state_covs": covs,
        }
    return result
