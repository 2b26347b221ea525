"""The peers' regressions. Each solver maps `(x, y, tol)` to its weights and intercept."""

import functools
import importlib.util
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.harness import HOPELESS, Contender, disagreement, unchecked

Solver = Callable[[np.ndarray, np.ndarray, float], dict[str, Any]]

# An iterative solver gets the loosest of these with which it agrees with jaxinfer.
TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
# statsmodels and the SVD solvers are many times slower than the others on more entries than this.
SLOW_ABOVE = 3_000_000


def _estimator(build: Callable[[np.ndarray, float], Any]) -> Solver:
    def solve(x: np.ndarray, y: np.ndarray, tol: float) -> dict[str, Any]:
        return {"weights": np.squeeze(build(x, tol).fit(x, y).coef_).T}

    return solve


def _sklearn(model: str, large: bool) -> dict[str, Solver]:
    from sklearn import linear_model as lm

    if model in ("least squares", "ridge"):
        builders = {"Ridge": lambda *_: lm.Ridge(float(model == "ridge"), solver="cholesky")}
        if model == "least squares" and not large:
            builders["LinearRegression"] = lambda *_: lm.LinearRegression()
    elif model == "evidence":
        builders = {"BayesianRidge": lambda _, tol: lm.BayesianRidge(tol=tol)}
    elif model == "relevance":
        builders = {"ARDRegression": lambda _, tol: lm.ARDRegression(tol=tol, threshold_lambda=1e8, max_iter=2000)}
    else:
        builders = {
            solver: lambda _, tol, solver=solver: lm.LogisticRegression(solver=solver, tol=tol, max_iter=1000)
            for solver in ("newton-cholesky", "lbfgs", "newton-cg") * (model != "probit")
        }
    return {name: _estimator(build) for name, build in builders.items()}


def _glum(model: str, large: bool) -> dict[str, Solver]:
    from glum import GeneralizedLinearRegressor

    if model not in ("least squares", "ridge", "logistic"):
        return {}
    family, penalty = "binomial" if model == "logistic" else "normal", float(model != "least squares")
    return {
        "": _estimator(
            lambda x, tol: GeneralizedLinearRegressor(family=family, alpha=penalty / len(x), gradient_tol=tol)
        )
    }


def _statsmodels(model: str, large: bool) -> dict[str, Solver]:
    """The column of ones is added inside the timing. It has no ridge penalty for classifiers."""
    import statsmodels.api as sm

    def design(x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(x)), x])

    def ols(x: np.ndarray, y: np.ndarray, _: float) -> dict[str, Any]:
        return {"weights": sm.OLS(y, design(x), hasconst=True).fit(method="qr").params[1:]}

    def probit(method: str, option: str, x: np.ndarray, y: np.ndarray, tol: float) -> dict[str, Any]:
        fitted = sm.Probit(y, design(x), check_rank=False, hasconst=True)
        options = {option: tol * (100 if method == "newton" else 1), "maxiter": 1000, "skip_hessian": True}
        return {"weights": fitted.fit(method=method, disp=False, **options).params[1:]}

    if model == "probit":
        methods = {"newton": "tol", "lbfgs": "pgtol"}
        return {f"Probit {m}": functools.partial(probit, m, option) for m, option in methods.items()}
    return {"OLS": ols} if model == "least squares" and not large else {}


PACKAGES = {
    "scikit-learn": ("sklearn", _sklearn),
    "glum": ("glum", _glum),
    "statsmodels": ("statsmodels", _statsmodels),
}


def contenders(
    model: str, x: np.ndarray, y: np.ndarray, expected: np.ndarray, tolerance: float, pattern: str
) -> dict[str, Contender]:
    """The solvers that come near the fastest, with one thread and with all. A leading axis is a loop of fits."""
    if not importlib.util.find_spec("sklearn"):
        return {}
    solvers = {
        f"{package} {name}".strip(): solver
        for package, (module, find) in PACKAGES.items()
        if importlib.util.find_spec(module) and re.search(pattern, package)
        for name, solver in find(model, x.size > SLOW_ABOVE and x.ndim == 2).items()
    }
    found, seconds = {}, {}

    def run(solver: Solver, tol: float, count: int | None = None) -> dict[str, Any]:
        if x.ndim == 2:
            return solver(x, y, tol)
        return {"weights": np.stack([solver(*pair, tol)["weights"] for pair in zip(x[:count], y[:count], strict=True)])}

    for name, solver in solvers.items():
        for tol in TOLERANCES:
            with unchecked(1)():
                start = time.perf_counter()
                result = run(solver, tol, 50)
                seconds[name] = time.perf_counter() - start
            if not disagreement({"weights": expected if x.ndim == 2 else expected[:50]}, result, tolerance):
                found[name] = functools.partial(run, solver, tol)
                break
    fastest = min((seconds[name] for name in found), default=0)
    return {
        name + label: Contender(call, settings=unchecked(threads))
        for name, call in found.items()
        if seconds[name] < HOPELESS * fastest + 0.05
        for label, threads in ((", 1 thread", 1), ("", None))[: 4 - x.ndim]
    }
