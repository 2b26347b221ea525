"""Time both sides of each size at which the code changes method, under `jit`. Print a Markdown table."""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxinfer as ji
from bench import hmm, lgssm
from bench.harness import Contender, Job, measure
from bench.sweep.cases import KEY, covariances, single, with_gaps
from jaxinfer._numerics import cpu_loops, factor, nearest, rows, small
from jaxinfer.distributions import Gaussian, _gaussian_rows
from jaxinfer.gmm import _products
from jaxinfer.hmm import _backtrack
from jaxinfer.lgssm import _engine

ROWS, STEPS = 60_001, {"max_iters": 3, "tol": 0}
# A function and its arguments.
Call = tuple[Any, ...]


def _kalman(rng: np.random.Generator, states: int = 4, length: int = 1000, batch: int = 1, gaps: bool = True) -> Call:
    params = lgssm.random_model(rng, states, 2)
    y = rng.standard_normal((batch, length, 2), np.float32)
    return ji.lgssm.smooth, params, with_gaps(rng, y) if gaps else y


def _chain(
    rng: np.random.Generator, function: Any, states: int = 5, length: int = ROWS, batch: int = 1, **emission: int
) -> Call:
    params = hmm.random_model(rng, states, next(iter(emission.items()), ("Gaussian", 2)))
    return function, params, ji.hmm.sample(KEY, params, length, num_sequences=batch)[1]


def _table(rng: np.random.Generator, function: Any, features: int = 10, count: int = ROWS) -> Call:
    return function, rng.standard_normal((count, features), np.float32)


def _mixture(rng: np.random.Generator, features: int, count: int = 20_001) -> Call:
    parts = Gaussian(rng.normal(size=(5, features)), covariances(rng, features, 5))
    params = single(ji.gmm.Params(np.full(5, 0.2), parts))
    return functools.partial(ji.gmm.fit_em, allow_missing=False, **STEPS), params, ji.gmm.sample(KEY, params, count)[1]


def _least_squares(x: Any) -> Any:
    return ji.linear_regression.fit(x, x[:, 0] ** 2)


def _prediction(x: Any) -> Any:
    return ji.linear_regression.predict(ji.linear_regression.Params(x[0], 0.0, 1.0, x[1]), x)


def _lloyd(x: Any, count: int = 8) -> Any:
    return ji.kmeans.fit_em(ji.kmeans.Params(x[:count]), x, **STEPS)


def edges() -> Iterator[tuple[str, int, Callable[[np.random.Generator, int], Call]]]:
    """A name, the last size before the change, and the call for a size."""
    smooth, baum_welch = ji.hmm.smooth, functools.partial(ji.hmm.fit_em, **STEPS)
    for states in (factor.FEWEST_ACROSS - 3, factor.FEWEST_ACROSS - 1, small.SMALL - 2):
        yield "lgssm.smooth with gaps, states", states, _kalman
    yield "lgssm.smooth, steps", cpu_loops.LONG - 1, lambda rng, n: _kalman(rng, length=n, gaps=False)
    for batch in (_engine.FEWEST_LANES - 1, _engine.BLOCK):
        yield "lgssm.smooth with gaps, sequences", batch, lambda rng, n: _kalman(rng, batch=n)
    for states in (6, 16, 28):
        yield "hmm.smooth, states", states, lambda rng, n: _chain(rng, smooth, n)
    yield "hmm.viterbi, states", _backtrack.FEW_STATES, lambda rng, n: _chain(rng, ji.hmm.viterbi, n)
    yield "hmm.smooth, steps", 1279, lambda rng, n: _chain(rng, smooth, length=n)
    for batch in (42, 128):
        yield "hmm.smooth, sequences", batch, lambda rng, n: _chain(rng, smooth, length=1000, batch=n)
    yield "hmm.fit_em, features", _gaussian_rows.FEW_FEATURES, lambda rng, n: _chain(rng, baum_welch, Gaussian=n)
    yield "least squares, features", rows.NARROW, lambda rng, n: _table(rng, _least_squares, n)
    yield "least squares, rows", rows.BLOCK_ROWS, lambda rng, n: _table(rng, _least_squares, count=n)
    yield "linear prediction, features", 32, lambda rng, n: _table(rng, _prediction, n)
    yield "linear prediction, rows", ROWS - 1, lambda rng, n: _table(rng, _prediction, count=n)
    yield "kmeans.fit_em, features", nearest.FEW_FEATURES, lambda rng, n: _table(rng, _lloyd, n)
    yield "kmeans.fit_em, clusters", 16, lambda rng, n: _table(rng, functools.partial(_lloyd, count=n), 3)
    for features in (_products.FEWEST_FEATURES - 1, _products.MOST_FEATURES):
        yield "gmm.fit_em, features", features, _mixture
    yield "gmm.fit_em, rows", _products.LEAST_WORK // 50, lambda rng, n: _mixture(rng, 10, n)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the rows whose name matches this expression")
    parser.add_argument("--seed", type=int, default=0, help="of the models and the data")
    args = parser.parse_args()
    print("| job, and what grows | size | ms | with one more | growth |\n|---|--:|--:|--:|--:|")
    for name, size, build in edges():
        if re.search(args.pattern, name):
            calls = (build(np.random.default_rng(args.seed), n) for n in (size, size + 1))
            before, after = (
                Contender(functools.partial(jax.jit(function), *jax.device_put(rest)), lambda _: {})
                for function, *rest in calls
            )
            result = measure(Job(name, None, lambda a=before, b=after: (a, {"after": b})), 5, cold=False)
            times = result.seconds * 1e3, result.peers["after"] * 1e3
            print(f"| {name} | {size:,} | {times[0]:.2f} | {times[1]:.2f} | {times[1] / times[0]:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
