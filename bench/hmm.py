"""The jobs for hidden Markov models."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench.harness import Contender, Job
from bench.hmm_peers import PEERS
from bench.sequences import EM_STEPS, Problem, contenders, jitted
from jaxinfer import distributions, hmm


def _emission(rng: np.random.Generator, family: str, states: int, size: int) -> Any:
    if family == "categorical":
        return distributions.Categorical(rng.dirichlet(np.ones(size), states))
    if family == "Poisson":
        return distributions.Poisson(rng.uniform(1, 20, (states, size)))
    means = 2 * np.sqrt(2 / size) * rng.normal(size=(states, size))
    if family == "diagonal":
        return distributions.DiagonalGaussian(means, rng.uniform(0.5, 1.5, (states, size)))
    root = rng.normal(size=(states, size, size))
    return distributions.Gaussian(means, (root @ root.mT / size + np.eye(size)) / 2)


def random_model(rng: np.random.Generator, states: int, emission: tuple[str, int], ring: bool = False) -> hmm.Params:
    moves = np.roll(np.eye(states), 1, 1) if ring else rng.dirichlet(np.ones(states), states)
    params = hmm.Params(
        np.ones(states) / states, 0.9 * np.eye(states) + 0.1 * moves, _emission(rng, emission[0], states, emission[1])
    )
    return jax.tree.map(np.float32, params)


def _problem(
    seed: int, states: int, length: int, batch: int | None, own: bool, emission: tuple[str, int], ring: bool
) -> Problem:
    params = random_model(np.random.default_rng(seed), states, emission, ring)
    y = np.array(hmm.sample(jax.random.key(seed), params, length, num_sequences=batch)[1])
    if emission[0] != "categorical":
        # Away from the truth, as in a fit: there the gradient is no mere rounding of zero.
        y, params = y.astype(np.float32), params.replace(emission=jax.tree.map(lambda x: 0.9 * x, params.emission))
    if own:
        params = jax.tree.map(lambda x: np.repeat(x[None], batch, 0), params)
    return Problem(params, y, own)


def _filter(params: hmm.Params, y: Any) -> dict[str, Any]:
    result = hmm.filter(params, y)
    return {"probs": result.probs, "log_likelihood": result.log_likelihood}


def _smoother(params: hmm.Params, y: Any) -> dict[str, Any]:
    return dict(zip(("probs", "counts", "log_likelihood"), hmm.smooth(params, y), strict=True))


def _gradient(params: hmm.Params, y: Any) -> dict[str, Any]:
    value, slopes = jax.value_and_grad(hmm.log_likelihood)(params, y)
    fields = {"transition_matrix": slopes.transition_matrix, "emission": jax.tree.leaves(slopes.emission)[0]}
    return {"log_likelihood": value, "all": slopes} | fields


def _em(params: hmm.Params, y: Any) -> dict[str, Any]:
    fitted = hmm.fit_em(params, y, max_iters=EM_STEPS, tol=0).params
    return {"transition_matrix": fitted.transition_matrix, "means": jax.tree.leaves(fitted.emission)[0]}


TASKS = {
    "filter": _filter,
    "smoother": _smoother,
    "likelihood": lambda params, y: {"total": hmm.log_likelihood(params, y)},
    "Viterbi": lambda params, y: {"states": hmm.viterbi(params, y).states},
    "gradient": _gradient,
    "EM": _em,
    "gradient of the smoother": lambda params, y: {
        "transition_matrix": jax.grad(lambda p: (hmm.smooth(p, y).probs ** 2).sum())(params).transition_matrix
    },
}


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""

    def job(
        task: str,
        target: float | None,
        states: int,
        length: int = 100_000,
        batch: int | None = None,
        *,
        own: bool = False,
        emission: tuple[str, int] = ("Gaussian", 2),
        ring: bool = False,
        plain: bool = False,
    ) -> Job:
        def build() -> tuple[Contender, dict[str, Contender]]:
            problem = _problem(seed, states, length, batch, own, emission, ring)
            call = functools.partial(TASKS[task], *jax.device_put((problem.params, problem.y)))
            ours = Contender(call) if plain else jitted(TASKS[task], problem, vmap=own or task == "gradient")
            return ours, contenders(PEERS, task, problem, peers)

        labels = [f"hmm {EM_STEPS} EM steps" if task == "EM" else f"hmm {task}", f"K={states}", f"T={length:,}"]
        if batch:
            labels.append(f"{batch:,} with {'own' if own else 'shared'} parameters")
        labels += [f"{emission[0]} of size {emission[1]}"] * (emission != ("Gaussian", 2))
        return Job(", ".join(labels + ["zero transitions"] * ring + ["plain call"] * plain), target, build)

    if jax.default_backend() != "cpu":
        yield from (job("smoother", 3, states, 1_000, 65_536) for states in (4, 8))
        yield job("smoother", 3, 16, 1_000, 16_384)
        yield job("smoother", 2, 8, 1_000_000)
        yield from (job(task, None, 8, 1_000, 65_536) for task in ("filter", "Viterbi", "gradient"))
        return
    for task, target in (("filter", 2), ("Viterbi", 2), ("smoother", 5), ("EM", 5), ("gradient", 10)):
        yield from (job(task, target, states) for states in (3, 8, 16))
        yield job(task, 2, 64, 20_000)
        yield job(task, 2, 8, 500, 512)
    for task, target in (("smoother", 5), ("EM", 5), ("gradient", 10)):
        for emission in (("Gaussian", 5), ("Gaussian", 12), ("diagonal", 12), ("categorical", 30), ("Poisson", 3)):
            yield job(task, target, 6, emission=emission)
    yield from (job(task, 2, 8, 500, 512, own=True) for task in ("filter", "smoother"))
    yield from (job("smoother", None, states, ring=True) for states in (4, 16))
    yield job("likelihood", None, 8)
    yield job("gradient of the smoother", None, 4, 10_000)
    yield from (job("smoother", None, 4, length, plain=plain) for plain in (False, True) for length in (200, 5_000))
