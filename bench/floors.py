"""How far the main kernels are above their floors, under `jit`. Print a Markdown table.

A floor is the time for the textbook's multiply-adds at the rate of a large matrix product, or for the bytes of the
arguments and results at the rate of a large copy, whichever is longer. It leaves out the cost of exponentials, and that
a step must wait for the one before.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxinfer as ji
from bench import hmm, lgssm
from bench.harness import Contender, seconds_of
from bench.sweep.cases import KEY, covariances, single, with_gaps

N = 100_000


def _timed(function: Any, *args: Any) -> tuple[float, int]:
    """The seconds of a call, and the bytes of its arguments and results."""
    run = functools.partial(jax.jit(function), *jax.device_put(args))
    return seconds_of(Contender(run)), sum(x.nbytes for x in jax.tree.leaves((run.args, run())))


def kernels(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    """A name, the multiply-adds for each step or row, the function and its arguments."""
    for k, d in ((4, 2), (8, 4)):
        model, y = lgssm.random_model(rng, k, d), rng.standard_normal((N, d), np.float32)
        means, covs = k * k + 2 * k * d + d * d, 3 * k**3 // 2 + 3 * k * k * d // 2 + 3 * k * d * d // 2
        yield f"Kalman filter, K={k}", means, lgssm.TASKS["filter"], model, y
        yield f"Kalman filter, K={k}, 10% missing", means + covs, lgssm.TASKS["filter"], model, with_gaps(rng, y)
    chain = hmm.random_model(rng, 8, ("Gaussian", 2))
    yield "HMM smoother, K=8", 3 * 8 * 8 + 8 * 5, ji.hmm.smooth, chain, ji.hmm.sample(KEY, chain, N)[1]
    x = rng.standard_normal((N, 64), np.float32)
    yield "least squares, D=64", 65 * 66 // 2, ji.linear_regression.fit, x, x[:, 0] ** 2
    yield "PCA, D=64", 64 * 65 // 2, lambda x: ji.pca.fit(x, 5), x
    yield "k-means labels, D=64, K=16", 64 * 16, ji.kmeans.predict, ji.kmeans.Params(x[:16]), x
    parts = ji.distributions.Gaussian(rng.normal(size=(8, 16)), covariances(rng, 16, 8))
    mixture = single(ji.gmm.Params(np.full(8, 1 / 8), parts))
    yield "GMM responsibilities, D=16, K=8", 8 * 16 * 19 // 2, ji.gmm.predict_probs, mixture, x[:, :16]


def main() -> None:
    square = np.ones((2048, 2048), np.float32)
    rate = len(square) ** 3 / _timed(lambda a, b: a @ b, square, square)[0]
    seconds, traffic = _timed(lambda x: x + 1, square)
    bandwidth = traffic / seconds
    print(f"{rate / 1e9:.0f} multiply-adds and {bandwidth / 1e9:.0f} bytes per nanosecond; {N:,} steps or rows.\n")
    print("| kernel | multiply-adds per row | bytes per row | floor, ms | jaxinfer, ms | above the floor |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, operations, *call in kernels(np.random.default_rng(0)):
        seconds, traffic = _timed(*call)
        floor = max(N * operations / rate, traffic / bandwidth)
        times = f"{floor * 1e3:.2f} | {seconds * 1e3:.1f} | {seconds / floor:.0f}x"
        print(f"| {name} | {operations:,} | {traffic / N:.0f} | {times} |")


if __name__ == "__main__":
    main()
