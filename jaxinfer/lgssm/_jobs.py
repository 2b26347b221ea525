"""What the passes are run for. Each job turns a batch into named `(T or 1, rows, columns, lanes)` arrays."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Outputs, total
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.lgssm import _passes
from jaxinfer.lgssm._model import Masks, Model
from jaxinfer.lgssm._parallel import Parallel
from jaxinfer.lgssm._passes import Request, Step
from jaxinfer.lgssm._sequential import OnCpu, Sequential

type Runner = Sequential | OnCpu | Parallel
SIDES = ("transition", "emission")


def _each_step(function: Callable[..., Any], *args: Any) -> Any:
    """Apply a function of `small` matrices at every step, by making time a lane axis."""
    result = function(*jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2), args))
    return jax.tree.map(lambda x: jnp.moveaxis(x, -2, 0), result)


class Problem(NamedTuple):
    """A model with its covariances factored, and the way to run the passes on it."""

    model: Model
    start: tuple[Factor, Array]
    steps: Step
    inverses: dict[str, Array]  # of the bases of the initial, the transition and the emission covariance
    runner: Runner

    def forward(self, *names: str) -> Outputs:
        """The named outputs of the filter, and the log-likelihood."""
        outputs = self.runner.forward(frozenset(names), self.start, self.steps)
        return {name: outputs[name] for name in names} | {"log_likelihood": total(outputs["step_log_probs"])}

    def smooth(self, each: Sequence[str], summed: Sequence[str] = ()) -> tuple[Any, Outputs]:
        """The states of the smoother at the first step; and the named outputs, with the log-likelihood."""
        first, outputs = self.runner.smooth(
            Request(frozenset([*each, *summed]), frozenset(summed)), self.start, self.steps
        )
        outputs["log_likelihood"] = total(outputs.pop("step_log_probs"))
        return first, outputs

    def noise_terms(self, parts: tuple[str, ...], varying: dict[str, bool]) -> tuple[Any, Outputs]:
        """`smooth` for the means, each side's `score`, and its `parts`, summed unless the side is `varying`."""
        summed, each = (
            [f"{side}_{part}" for side in SIDES if varying[side] == v for part in parts] for v in (False, True)
        )
        first, outputs = self.smooth(["means", "noise_scores", *each], summed)
        scores, size = outputs.pop("noise_scores"), self.steps.y.shape[1]
        return first, outputs | {"emission_score": scores[:, :size], "transition_score": scores[:, size:]}


def _factorize(covs: list[Array], full: bool) -> list[tuple[Factor, Array]]:
    """Factor `(T or 1, n, n, lanes)` covariances; as one padded stack if they are alike, which compiles faster."""
    factorize = functools.partial(_each_step, functools.partial(factor.factorize, full=full))
    size = max(cov.shape[1] for cov in covs)
    if any((len(cov), cov.shape[-1]) != (1, covs[0].shape[-1]) for cov in covs):
        return [factorize(cov) for cov in covs]
    stack = factorize(
        jnp.concatenate([jnp.pad(cov, [(0, 0), *[(0, size - cov.shape[1])] * 2, (0, 0)]) for cov in covs])
    )

    def part(i: int, n: int) -> tuple[Factor, Array]:
        return jax.tree.map(lambda x: x[i : i + 1, :n, :n] if x.ndim == 4 else x[i : i + 1, :n], stack)

    return [part(i, cov.shape[1]) for i, cov in enumerate(covs)]


def prepare(model: Model, masks: Masks, runner: Runner, differentiable: bool) -> Problem:
    """Factor the covariances, and give the first state the lanes that later ones will have."""

    factors = _factorize([model.initial_cov, model.transition_cov, model.emission_cov], differentiable)
    (initial, initial_inverse), (transition_noise, transition_inverse), (emission_noise, emission_inverse) = factors
    if model.initial_basis is not None:
        initial = initial._replace(basis=_each_step(matmul, model.initial_basis, initial.basis))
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
    inverses = {"initial": initial_inverse, "transition": transition_inverse, "emission": emission_inverse}
    return Problem(model, start, steps, inverses, runner)


@dataclasses.dataclass(frozen=True)
class PerStep:
    """The job of giving the log-likelihood and the named outputs of the filter, or of the smoother."""

    names: tuple[str, ...]
    smooth: bool = False

    def __call__(self, problem: Problem) -> Outputs:
        if not self.smooth:
            return problem.forward(*self.names)
        _, outputs = problem.smooth(self.names)
        return {name: x[:-1] if name == "cross_covs" else x for name, x in outputs.items()}


likelihood = PerStep(())
filtered = PerStep(("means", "covs", "predicted_means", "predicted_covs", "step_log_probs"))
continued = PerStep((*filtered.names, "predicted_basis", "predicted_weights"))
residuals = PerStep(("residuals",))
smoothed = PerStep(("means", "covs", "cross_covs"), smooth=True)
smoothed_means = PerStep(("means",), smooth=True)


def _sum_outer(a: Array, b: Array) -> Array:
    """The sum over the steps of `a @ b.T`, for columns."""
    if a.shape[-1] == b.shape[-1] == 1:
        return small.sum_outer(a[:, :, 0, 0], b[:, :, 0, 0])[None, :, :, None]
    return total(a * b.swapaxes(1, 2))


def gradient(problem: Problem) -> Outputs:
    """The gradient of each sequence's log-likelihood, under the names of `Model`, from the Fisher identity.

    For a term `noise = target - matrix @ x` whose score has posterior mean `s` and information `N`, the gradient is
    `(s s' - N) / 2` for the covariance, and the posterior mean of `score @ x.T` for the matrix.
    """
    fields = problem.model._asdict()
    varying = {side: len(fields[f"{side}_matrix"]) > 1 or len(fields[f"{side}_cov"]) > 1 for side in SIDES}
    (first, first_score), outputs = problem.noise_terms(("information", "cross"), varying)
    outputs |= {"initial_score": first_score[None], "initial_information": first.information[None]}

    def natural(side: str, x: Array) -> Array:
        return _each_step(lambda inverse, x: matmul(transpose(inverse), x), problem.inverses[side], x)

    def excess(side: str, other: Array, term: Array) -> Array:
        score = outputs[f"{side}_score"]
        return natural(side, (score * other.swapaxes(1, 2) if len(term) > 1 else _sum_outer(score, other)) - term)

    result = {}
    for side, offset in (("initial", "initial_mean"), ("transition", "transition_offset"), ("emission", "y")):
        score = outputs[f"{side}_score"]
        cov = natural(side, excess(side, score, outputs[f"{side}_information"]).swapaxes(1, 2))
        result[f"{side}_cov"] = (cov + cov.swapaxes(1, 2)) / 4
        if side in SIDES:
            result[f"{side}_matrix"] = excess(side, outputs["means"], outputs[f"{side}_cross"])
        if fields[offset] is not None:
            result[offset] = natural(side, -score if offset == "y" else score)
    result = {name: x if len(fields[name]) > 1 else total(x) for name, x in result.items()}
    return result | {"log_likelihood": outputs["log_likelihood"]}


def moments(problem: Problem) -> Outputs:
    """The posterior moments that EM needs. Those of each side are the fields of `_em.Moments`."""
    steps = problem.steps
    sides = {
        "transition": (steps.transition_noise, _passes.moves(steps)),
        "emission": (steps.emission_noise, _passes.emits(steps)),
    }
    varying = {side: len(noise.basis) > 1 for side, (noise, _) in sides.items()}
    (first, _), outputs = problem.noise_terms(("information", "cross", "state_covs"), varying)
    prior = problem.start[0]
    result = {name: outputs[name] for name in ("log_likelihood", "means")}
    result["first_cov"] = factor.tidy(matmul(prior.weigh(prior.basis), first.shrinkage))[None]

    def weigh(noise: Factor, x: Array) -> Array:
        return _each_step(lambda f, a: transpose(f.weigh(transpose(a))), noise, x)

    for side, (noise, counts) in sides.items():
        result |= {
            f"{side}_basis": noise.basis,
            f"{side}_inverse": problem.inverses[side],
            f"{side}_prior": weigh(noise, small.identity(noise.basis.shape[1], noise.basis[0])[None]),
            f"{side}_counts": counts.astype(noise.basis.dtype),
            f"{side}_noise": weigh(noise, outputs[f"{side}_score"]),
            f"{side}_explained": weigh(noise, weigh(noise, outputs[f"{side}_information"]).swapaxes(1, 2)),
            f"{side}_cross": weigh(noise, outputs[f"{side}_cross"]),
            f"{side}_state_covs": outputs[f"{side}_state_covs"],
        }
    return result
