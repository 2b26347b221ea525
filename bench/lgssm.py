"""The jobs for state-space models."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench.harness import Contender, Job
from bench.lgssm_peers import FIELDS, PEERS
from bench.sequences import EM_STEPS, Problem, contenders, jitted
from jaxinfer import lgssm


def random_model(rng: np.random.Generator, states: int, size: int) -> lgssm.Params:
    def cov(n: int) -> np.ndarray:
        root = rng.normal(size=(n, n))
        return (root @ root.T / n + np.eye(n)) / 2

    rotation = np.linalg.qr(rng.normal(size=(states, states)))[0]
    emission = rng.normal(size=(size, states))
    fields = (np.zeros(states), np.eye(states), 0.95 * rotation, 0.1 * cov(states), emission, cov(size))
    return lgssm.Params(*(x.astype(np.float32) for x in fields))


def _problem(seed: int, states: int, length: int, batch: int | None, own: bool, missing: float) -> Problem:
    rng = np.random.default_rng(seed)
    params = random_model(rng, states, max(1, min(states // 2, 8)))
    y = np.array(lgssm.sample(jax.random.key(seed), params, length, num_sequences=batch)[1])
    if missing:
        y[rng.random(y.shape) < missing] = np.nan
    # Away from the truth, as in a fit: there the gradient is no mere rounding of zero.
    params = params.replace(**{name: 0.9 * getattr(params, name) for name in FIELDS})
    if own:
        params = jax.tree.map(lambda x: x * rng.uniform(0.8, 1, (batch,) + (1,) * x.ndim).astype(np.float32), params)
    return Problem(params, y, own)


def _moments(result: Any) -> dict[str, Any]:
    return {"means": result.means, "covs": result.covs, "log_likelihood": result.log_likelihood}


def _gradient(params: lgssm.Params, y: Any) -> dict[str, Any]:
    value, gradient = jax.value_and_grad(lgssm.log_likelihood)(params, y)
    return {"log_likelihood": value} | {name: getattr(gradient, name) for name in FIELDS}


def _em(params: lgssm.Params, y: Any) -> dict[str, Any]:
    fitted = lgssm.fit_em(params, y, max_iters=EM_STEPS, tol=0).params
    return {name: getattr(fitted, name) for name in FIELDS}


TASKS = {
    "filter": lambda params, y: _moments(lgssm.filter(params, y)),
    "smoother": lambda params, y: _moments(lgssm.smooth(params, y)),
    "likelihood": lambda params, y: {"log_likelihood": lgssm.log_likelihood(params, y)},
    "gradient": _gradient,
    "EM": _em,
    "gradient of the smoother": lambda params, y: {
        "transition_matrix": jax.grad(lambda p: (lgssm.smooth(p, y).means ** 2).sum())(params).transition_matrix
    },
}


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""

    def job(
        task: str,
        target: float | None,
        states: int,
        length: int,
        batch: int | None = None,
        *,
        own: bool = False,
        missing: float = 0,
        plain: bool = False,
    ) -> Job:
        def build() -> tuple[Contender, dict[str, Contender]]:
            problem = _problem(seed, states, length, batch, own, missing)
            call = functools.partial(TASKS[task], *jax.device_put((problem.params, problem.y)))
            ours = Contender(call) if plain else jitted(TASKS[task], problem)
            return ours, contenders(PEERS, task, problem, peers)

        labels = [f"{EM_STEPS} EM steps" if task == "EM" else task, f"K={states}", f"T={length:,}"]
        if batch:
            labels.append(f"{batch:,} with {'own' if own else 'shared'} parameters")
        labels += [f"{missing:.0%} missing"] * bool(missing) + ["plain call"] * plain
        return Job(", ".join(labels), target, build)

    if jax.default_backend() != "cpu":
        for task, target in (("filter", 10), ("gradient", 10), ("smoother", None)):
            yield from (job(task, target, states, 1_000, 65_536, own=True) for states in (2, 4))
            yield job(task, target, 4, 1_000, 65_536, missing=0.1)
            yield job(task, None, 4, 1_000, 65_536)
            yield job(task, 2, 4, 1_000_000)
        yield job("filter", None, 8, 1_000, 16_384, own=True)
        return
    for task, target, missing in (
        ("filter", 10, 0),
        ("smoother", 10, 0),
        ("filter", 4, 0.1),
        ("smoother", 4, 0.1),
        ("gradient", 20, 0),
        ("EM", 10, 0),
    ):
        yield from (job(task, target, states, 100_000, missing=missing) for states in (2, 4, 8))
    for task in ("filter", "smoother"):
        yield from (job(task, 5, states, 250, 4_096, own=True) for states in (2, 4))
        yield from (job(task, 5, states, 250, 4_096, missing=0.1) for states in (2, 4))
        yield from (job(task, 2, states, 250, 4_096) for states in (2, 4))
        yield job(task, 3, 32, 5_000)
    yield job("gradient", 20, 4, 100_000, missing=0.1)
    yield job("gradient", 5, 4, 250, 4_096, own=True)
    yield job("gradient", 3, 32, 5_000)
    yield job("likelihood", None, 4, 100_000)
    yield job("filter", None, 32, 5_000, missing=0.1)
    yield job("gradient of the smoother", None, 4, 10_000)
    yield job("filter", None, 3, 200)
    yield from (job("filter", None, 3, length, plain=True) for length in (200, 30_000))
