"""The jobs for latent factors and clusters. Each contender is read as an objective, which is lower if better."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from bench import latent_peers
from bench.harness import Contender, Job, installed
from jaxinfer import factor_analysis, gmm, ica, kmeans, pca
from jaxinfer.distributions import DiagonalGaussian, Gaussian

STEPS, STARTS = 10, 10
# Rows, columns, and components or clusters.
SIZES = ((1_000, 8, 4), (1_000_000, 2, 8), (200_000, 16, 8), (50_000, 64, 16), (10_000, 256, 16))
GPU_SIZE = (4_000_000, 16, 8)
FIT_SIZES = ((1_000, 8, 4), (200_000, 2, 8), (50_000, 16, 8))  # the peer takes minutes on more
FACTOR_SIZES = ((1_000, 8, 2), (1_000_000, 8, 2), (200_000, 32, 5), (50_000, 64, 10), (10_000, 256, 10))
SOURCE_SIZES = ((1_000, 4, 4), (1_000_000, 2, 2), (200_000, 16, 16), (50_000, 64, 64), (10_000, 256, 10))


def _blobs(rng: np.random.Generator, rows: int, size: int, count: int) -> np.ndarray:
    """Clusters of unequal sizes and spreads, whose centres are about eight standard deviations apart."""
    labels = rng.choice(count, rows, p=rng.dirichlet([10] * count))
    centers, spreads = rng.normal(size=(count, size)) * 6 / size**0.5, rng.uniform(0.7, 1.3, (count, size))
    return np.float32(centers[labels] + spreads[labels] * rng.normal(size=(rows, size)))


def _factors(rng: np.random.Generator, rows: int, size: int, count: int) -> np.ndarray:
    noise = rng.uniform(0.5, 1.5, size) * rng.normal(size=(rows, size))
    return np.float32(rng.normal(size=(rows, count)) @ rng.normal(size=(count, size)) + noise)


def _sources(rng: np.random.Generator, rows: int, size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Mixtures of Laplace and uniform sources, and their mixing matrix."""
    shape, mixing = (rows, count), np.linalg.qr(rng.normal(size=(size, count)))[0] * rng.uniform(1, 5, count)
    sources = np.where(np.arange(count) % 2, rng.uniform(-1.7, 1.7, shape), rng.laplace(0, 0.7, shape))
    return np.float32(sources @ mixing.T + 0.01 * (size > count) * rng.normal(size=(rows, size))), mixing


# Each problem gives the rows, our call on them, the peers' calls, and the objective of the parameters that they return.
Problem = tuple[np.ndarray, Callable[[Any], Any], dict[str, latent_peers.Call], Callable[[Any], Any]]


def _pca(rng: np.random.Generator, size: tuple[int, ...], key: Any = None) -> Problem:
    x, count = _factors(rng, *size), size[2]

    def error(params: pca.Params) -> float:
        return np.square(pca.reconstruct(params, pca.transform(params, x)) - x).sum(dtype=float)

    return x, lambda x: pca.fit(x, count, key=key).params, latent_peers.principal(x, count), error


def _factor_analysis(rng: np.random.Generator, size: tuple[int, ...]) -> Problem:
    x, count = _factors(rng, *size), size[2]
    ours, peers = lambda x: factor_analysis.fit(x, count).params, latent_peers.factors(x, count)
    return x, ours, peers, lambda params: -factor_analysis.log_likelihood(params, x)


def _ica(rng: np.random.Generator, size: tuple[int, ...]) -> Problem:
    (x, mixing), count, key = _sources(rng, *size), size[2], jax.random.key(0)

    def impurity(params: ica.Params) -> float:
        """One, plus the mean share of each source's variance that comes from the others."""
        shares = (np.linalg.pinv(params.mixing) @ mixing) ** 2
        return np.mean(shares.sum(1) / shares.max(1))

    return x, lambda x: ica.fit(key, x, count).params, latent_peers.sources(x, count), impurity


def _kmeans(rng: np.random.Generator, size: tuple[int, ...], task: str) -> Problem:
    count, key = size[2], jax.random.key(0)
    x = _blobs(rng, *size) if task != "steps" else rng.standard_normal(size[:2], np.float32)  # which never settles
    ours = {
        "steps": lambda rows: kmeans.fit_em(kmeans.Params(x[:count]), rows, max_iters=STEPS, tol=0).params,
        "seeding": lambda rows: kmeans.seed(key, rows, count),
        "fit": lambda rows: kmeans.fit(key, rows, count, num_restarts=STARTS).params,
    }
    return x, ours[task], latent_peers.clusters(x, count, task, STEPS, STARTS), lambda params: kmeans.cost(params, x)


def _gmm(rng: np.random.Generator, size: tuple[int, ...], covariance: str, task: str) -> Problem:
    x, count, key = _blobs(rng, *size), size[2], jax.random.key(0)
    parts = DiagonalGaussian(x[:count] / 2, np.tile(x.var(0), (count, 1)))
    parts = Gaussian(parts.mean, np.asarray(parts.cov)) if covariance == "full" else parts
    start = gmm.Params(np.full(count, 1 / count, np.float32), parts)
    ours = {
        "steps": lambda rows: gmm.fit_em(start, rows, max_iters=STEPS, tol=0).params,
        "fit": lambda rows: gmm.fit(key, rows, count, covariance=covariance, num_restarts=STARTS).params,
    }
    return x, ours[task], latent_peers.mixtures(x, start, task, STEPS, STARTS), lambda p: -gmm.log_likelihood(p, x)


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""

    def job(name: str, size: tuple[int, ...], target: float | None, problem: Any, tolerance: float, *args: Any) -> Job:
        def build() -> tuple[Contender, dict[str, Contender]]:
            x, ours, others, objective = problem(np.random.default_rng(seed), size, *args)

            def read(params: Any) -> dict[str, Any]:
                return {"objective": float(objective(params))}

            wanted = {name: call for name, call in others.items() if installed(name.split()[0], peers)}
            return Contender(functools.partial(ours, jax.device_put(x)), read), latent_peers.contenders(wanted, read)

        return Job(f"{name}, {size[0]:,} x {size[1]:,}, K={size[2]}", target, build, tolerance)

    if jax.default_backend() != "cpu":
        yield job("PCA", GPU_SIZE, 2, _pca, 1e-4)
        yield job(f"{STEPS} k-means steps", GPU_SIZE, 2, _kmeans, 1e-4, "steps")
        yield from (job(f"{STEPS} {c} GMM steps", GPU_SIZE, 3, _gmm, 1e-4, c, "steps") for c in ("full", "diagonal"))
        return
    yield from (job("PCA", size, 2, _pca, 1e-4) for size in FACTOR_SIZES)
    yield job("PCA", (300, 10_000, 10), None, _pca, 1e-4)
    yield job("randomised PCA", (10_000, 2_000, 10), None, _pca, 1e-4, jax.random.key(0))
    yield from (job("factor analysis", size, 10, _factor_analysis, 1e-6) for size in FACTOR_SIZES)
    yield from (job("ICA", size, 2, _ica, 1e-3) for size in SOURCE_SIZES)
    yield from (job(f"{STEPS} k-means steps", size, 2, _kmeans, 1e-4, "steps") for size in SIZES)
    yield job(f"{STEPS} k-means steps", (50_000, 32, 256), 2, _kmeans, 1e-4, "steps")
    yield from (job("k-means seeding", size, 2, _kmeans, 0.25, "seeding") for size in SIZES)  # one draw varies so much
    yield from (job(f"k-means, {STARTS} starts", size, 2, _kmeans, 1e-4, "fit") for size in SIZES)
    for covariance in ("full", "diagonal"):
        yield from (job(f"{STEPS} {covariance} GMM steps", s, 3, _gmm, 1e-4, covariance, "steps") for s in SIZES)
    yield from (job(f"full GMM, {STARTS} starts", s, 2, _gmm, 1e-4, "full", "fit") for s in FIT_SIZES)
    yield from (job(f"diagonal GMM, {STARTS} starts", s, 2, _gmm, 1e-4, "diagonal", "fit") for s in SIZES[3:])
