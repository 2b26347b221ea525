"""The jobs for regression and classification."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from bench import regression_peers
from bench.harness import Contender, Job
from jaxinfer import bayesian_regression, linear_regression, logistic_regression

CLASSES = 5
# The peers' weights must be this near ours, as a share of the largest.
TOLERANCE = 2e-4
# scikit-learn's evidence leaves out the intercept's degree of freedom, which moves the weights by about `1 / N`.
EVIDENCE_TOLERANCE = 2e-2

FITS: dict[str, tuple[Callable[..., Any], float | None]] = {
    "least squares": (linear_regression.fit, 2),
    "ridge": (functools.partial(linear_regression.fit, prior_precision=1.0, noise_variance=1.0), 2),
    "evidence": (bayesian_regression.fit, 5),
    "relevance": (functools.partial(bayesian_regression.fit, per_feature=True), 5),
    "logistic": (functools.partial(logistic_regression.fit, prior_precision=1.0), 2),
    "probit": (functools.partial(logistic_regression.fit, link="probit"), 2),
    "softmax": (functools.partial(logistic_regression.fit, num_classes=CLASSES, prior_precision=1.0), 2),
}


def data(model: str, seed: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Standardised features with correlation 0.5 between neighbours, and scores with a standard deviation near 1.5."""
    rng, size = np.random.default_rng(seed), shape[-1]
    correlation = 0.5 ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    x = rng.standard_normal(shape, np.float32) @ np.linalg.cholesky(correlation).T.astype(np.float32)
    weights = rng.normal(size=(size, CLASSES)) * 1.5 / size**0.5
    scores = x @ (weights * (np.arange(size)[:, None] % 2 if model == "relevance" else 1)).astype(np.float32)
    if model == "softmax":
        return x, (scores + rng.gumbel(size=scores.shape)).argmax(-1).astype(np.int32)
    y = scores[..., 0] + 0.5 + (rng.logistic if model == "logistic" else rng.normal)(size=shape[:-1])
    return x, (y > 0).astype(np.int32) if model in ("logistic", "probit") else y.astype(np.float32)


def _tolerance(model: str) -> float:
    return EVIDENCE_TOLERANCE if model in ("evidence", "relevance") else TOLERANCE


def _read(fit: Any) -> dict[str, Any]:
    return {"weights": np.asarray(fit.params.weights)}


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""

    @functools.lru_cache(1)
    def problem(model: str, shape: tuple[int, ...]) -> tuple[Any, Any, dict[str, Contender]]:
        x, y = data(model, seed, shape)
        expected = _read((jax.vmap(FITS[model][0]) if len(shape) == 3 else FITS[model][0])(x, y))["weights"]
        return x, y, regression_peers.contenders(model, x, y, expected, _tolerance(model) / 2, peers)

    def job(model: str, shape: tuple[int, ...], plain: bool = False) -> Job:
        fit, target = FITS[model]

        def build() -> tuple[Contender, dict[str, Contender]]:
            x, y, others = problem(model, shape)
            traced = jax.jit(jax.vmap(fit) if len(shape) == 3 else fit)
            call = functools.partial(fit, x, y) if plain else functools.partial(traced, *jax.device_put((x, y)))
            return Contender(call, _read), others

        labels = [model, *[f"{shape[0]:,} fits"] * (len(shape) == 3), f"{shape[-2]:,} x {shape[-1]:,}"]
        return Job(
            ", ".join(labels + ["plain call"] * plain), 20 if len(shape) == 3 else target, build, _tolerance(model)
        )

    if jax.default_backend() != "cpu":
        yield from (job(model, (4_000_000, 32)) for model in ("least squares", "logistic"))
        return
    for model in FITS:
        if model == "relevance":
            yield from (job(model, shape) for shape in ((1_000, 10), (30_000, 30)))
            continue
        for shape in ((1_000, 10), (5_000, 100), (30_000, 30), (1_000_000, 10), (1_000_000, 100)):
            yield job(model, shape)
            if shape in ((1_000, 10), (1_000_000, 100)):
                yield job(model, shape, plain=True)
        yield job(model, (1_000, 200, 5))
    yield from (job(model, (500, 5_000))._replace(target=None) for model in ("ridge", "logistic"))
