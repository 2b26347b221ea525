"""The peers' factors and clusters, by the name of their module. Each call returns jaxinfer's parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bench.harness import Contender, unchecked
from jaxinfer import factor_analysis, gmm, ica, kmeans, pca
from jaxinfer.distributions import DiagonalGaussian, Gaussian

Call = Callable[[], Any]


def principal(x: np.ndarray, count: int) -> dict[str, Call]:
    def run(solver: str) -> pca.Params:
        from sklearn.decomposition import PCA

        model = PCA(count, svd_solver=solver, random_state=0).fit(x)
        return pca.Params(model.mean_, model.components_, model.explained_variance_)

    def by_faiss() -> pca.Params:
        import faiss

        model = faiss.PCAMatrix(x.shape[1], count)
        model.max_points_per_d = len(x)
        model.train(x)
        mean, axes = map(faiss.vector_to_array, (model.mean, model.A))
        return pca.Params(mean, axes.reshape(count, -1), np.ones(count))

    solvers = ["covariance_eigh"] if x.shape[1] <= 256 else ["randomized", "arpack"]
    return {f"sklearn {solver}": functools.partial(run, solver) for solver in solvers} | {"faiss": by_faiss}


def factors(x: np.ndarray, count: int) -> dict[str, Call]:
    def run(solver: str) -> factor_analysis.Params:
        from sklearn.decomposition import FactorAnalysis

        # In float32 the rounding of its likelihood stops it too early or never.
        model = FactorAnalysis(count, svd_method=solver).fit(np.float64(x))
        return factor_analysis.Params(model.mean_, model.components_.T, model.noise_variance_)

    return {f"sklearn {solver}": functools.partial(run, solver) for solver in ("lapack", "randomized")}


def sources(x: np.ndarray, count: int) -> dict[str, Call]:
    def fast_ica() -> ica.Params:
        from sklearn.decomposition import FastICA

        model = FastICA(count, whiten_solver="eigh", random_state=0).fit(x)
        return ica.Params(model.mean_, model.mixing_)

    def by_picard() -> ica.Params:
        from picard import picard

        white, unmixing, _ = picard(x.T, n_components=count, tol=1e-3, check_fun=False, random_state=0)
        return ica.Params(x[0], np.linalg.pinv(unmixing @ white))

    return {"sklearn FastICA": fast_ica, "picard": by_picard}


def clusters(x: np.ndarray, count: int, task: str, steps: int, starts: int) -> dict[str, Call]:
    def run(algorithm: str) -> kmeans.Params:
        from sklearn.cluster import KMeans, kmeans_plusplus

        if task == "seeding":
            return kmeans.Params(kmeans_plusplus(x, count, random_state=0)[0])
        options = {"init": x[:count], "max_iter": steps, "tol": 0} if task == "steps" else {"n_init": starts}
        return kmeans.Params(KMeans(count, algorithm=algorithm, random_state=0, **options).fit(x).cluster_centers_)

    def by_faiss() -> kmeans.Params:
        import faiss

        options = {"niter": steps} if task == "steps" else {"nredo": starts}
        model = faiss.Kmeans(x.shape[1], count, max_points_per_centroid=len(x), **options)
        model.train(x, init_centroids=x[:count] if task == "steps" else None)
        return kmeans.Params(model.centroids)

    if task == "seeding":
        return {"sklearn": functools.partial(run, "")}
    return {f"sklearn {name}": functools.partial(run, name) for name in ("lloyd", "elkan")} | {"faiss": by_faiss}


def mixtures(x: np.ndarray, start: gmm.Params, task: str, steps: int, starts: int) -> dict[str, Call]:
    full, (weights, mean, spread), rows = start.covariance == "full", jax.tree.leaves(start), jax.device_put(x)
    kind, family = ("full", Gaussian) if full else ("diag", DiagonalGaussian)

    def by_sklearn() -> gmm.Params:
        from sklearn.mixture import GaussianMixture

        model = GaussianMixture(len(weights), covariance_type=kind, n_init=starts, random_state=0)
        if task == "steps":
            model.set_params(n_init=1, max_iter=steps, tol=0, init_params="random_from_data", weights_init=weights)
            model.set_params(means_init=mean, precisions_init=np.linalg.inv(spread) if full else 1 / spread)
        model.fit(x)
        return gmm.Params(model.weights_, family(model.means_, model.covariances_))

    def by_gmmx() -> gmm.Params:
        from gmmx import EMFitter, GaussianMixtureModelJax

        model = GaussianMixtureModelJax.from_squeezed(mean, spread, weights, covariance_type=kind)
        model = EMFitter(steps, tol=-1).fit(rows, model).gmm
        return gmm.Params(model.weights_numpy, family(model.means_numpy, model.covariances.values_numpy))

    return {"sklearn": by_sklearn} | ({"gmmx": by_gmmx} if task == "steps" else {})


def contenders(calls: dict[str, Call], read: Callable[[Any], dict[str, Any]]) -> dict[str, Contender]:
    """With one thread and with all; XLA takes no such limit."""
    return {
        name + label: Contender(call, read, unchecked(threads), compiles=name == "gmmx")
        for name, call in calls.items()
        for label, threads in ((", 1 thread", 1), ("", None))[name == "gmmx" :]
    }
