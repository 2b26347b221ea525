"""How time and memory grow with the data, in memory and in chunks; and what CPU devices gain. Prints Markdown."""

import argparse
import functools
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxinfer as ji
from bench import hmm, lgssm
from bench.harness import Contender, seconds_of
from jaxinfer.distributions import Gaussian

STEPS = {"max_iters": 3, "tol": 0}
FEATURES, CLUSTERS, LENGTH = 10, 8, 250


class Case(NamedTuple):
    function: Callable[..., Any]  # of the data
    draw: Callable[[np.random.Generator, int], tuple[np.ndarray, ...]]  # so many items
    items: int  # the usual number
    unit: str
    streams: bool = False


def cases() -> dict[str, Case]:
    def rows(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        return (rng.standard_normal((count, FEATURES), np.float32),)

    def pairs(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        (x,) = rows(rng, count)
        return x, x[:, 0] + rng.standard_normal(count, np.float32)

    def series(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        return (rng.standard_normal((count, 2), np.float32),)

    def batch(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        return (rng.standard_normal((count, LENGTH, 2), np.float32),)

    def gappy(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        (y,) = batch(rng, count)
        return (np.where(rng.random(y.shape, np.float32) < 0.1, np.nan, y),)

    def symbols(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        return (rng.integers(0, 30, count, np.int32),)

    rng = np.random.default_rng(0)
    linear, chain = lgssm.random_model(rng, 4, 2), hmm.random_model(rng, 8, ("Gaussian", 2))
    (centers,), eyes = rows(rng, CLUSTERS), np.tile(np.eye(FEATURES, dtype=np.float32), (CLUSTERS, 1, 1))
    mixture = ji.gmm.Params(np.full(CLUSTERS, 1 / CLUSTERS, np.float32), Gaussian(centers, eyes))
    bind, million = functools.partial, 1_000_000
    return {
        "Kalman filter": Case(bind(ji.lgssm.filter, linear), series, 100_000, "steps"),
        "Kalman gradient": Case(bind(jax.grad(ji.lgssm.log_likelihood), linear), series, 100_000, "steps"),
        "Kalman filter, 10% missing": Case(bind(ji.lgssm.filter, linear), gappy, 4_096, "sequences"),
        "state-space EM": Case(bind(ji.lgssm.fit_em, linear, **STEPS), batch, 4_096, "sequences", True),
        "HMM smoother": Case(bind(ji.hmm.smooth, chain), series, 100_000, "steps"),
        "HMM smoother, batch": Case(bind(ji.hmm.smooth, chain), batch, 1_024, "sequences"),
        "HMM EM": Case(bind(ji.hmm.fit_em, chain, **STEPS), batch, 1_024, "sequences", True),
        "trigrams": Case(bind(ji.markov.fit, num_symbols=30, order=2), symbols, million, "symbols", True),
        "least squares": Case(ji.linear_regression.fit, pairs, million, "rows", True),
        "Bayesian regression": Case(ji.bayesian_regression.fit, pairs, million, "rows", True),
        "PCA": Case(bind(ji.pca.fit, num_components=3), rows, million, "rows", True),
        "k-means": Case(bind(ji.kmeans.fit_em, ji.kmeans.Params(centers), **STEPS), rows, million, "rows", True),
        "GMM": Case(bind(ji.gmm.fit_em, mixture, **STEPS), rows, million, "rows", True),
    }


def _in_memory(case: Case, items: int, sharding: Any = None) -> tuple[float, int]:
    """The seconds, and the bytes of the compiled program's arguments, results and temporaries."""
    data = jax.device_put(case.draw(np.random.default_rng(0), items), sharding)
    compiled = jax.jit(case.function).lower(*data).compile()
    use = compiled.memory_analysis()
    size = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return seconds_of(Contender(functools.partial(compiled, *data))), size


def _in_chunks(name: str, factor: int) -> tuple[float, int]:
    """For a process of its own: the seconds, and its peak memory. Each chunk is a fresh copy, as from a file."""
    case = cases()[name]
    chunk = case.draw(np.random.default_rng(0), case.items // 4)

    def source(count: int) -> Iterator[tuple[np.ndarray, ...]]:
        return (tuple(map(np.copy, chunk)) for _ in range(count))

    case.function(ji.Chunks(functools.partial(source, 2)))
    start = time.perf_counter()
    jax.block_until_ready(case.function(ji.Chunks(functools.partial(source, 4 * factor))))
    return time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _growth(rows: Iterator[tuple[str, Case, Any, Any]]) -> None:
    print("| job | usual size | ms | at 10x | growth | MB | at 10x | growth |\n|---|---|" + "--:|" * 6)
    for name, case, (seconds, size), (later, larger) in rows:
        times = f"{seconds * 1e3:,.1f} | {later * 1e3:,.1f} | {later / seconds:.1f}x"
        sizes = f"{size / 1e6:,.0f} | {larger / 1e6:,.0f} | {larger / size:.1f}x"
        print(f"| {name} | {case.items:,} {case.unit} | {times} | {sizes} |", flush=True)


def memory() -> None:
    _growth((name, c, _in_memory(c, c.items), _in_memory(c, 10 * c.items)) for name, c in cases().items())


def chunks() -> None:
    def apart(name: str, factor: int) -> tuple[float, int]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_in_chunks, name, factor).result()

    _growth((name, c, apart(name, 1), apart(name, 10)) for name, c in cases().items() if c.streams)


def devices() -> None:
    cores = len(os.sched_getaffinity(0))
    jax.config.update("jax_num_cpu_devices", cores)
    cpus = jax.devices("cpu")
    spread = NamedSharding(jax.make_mesh((cores,), ("items",), devices=cpus), PartitionSpec("items"))
    print(f"| job | size | one device, ms | {cores} devices, ms | gain |\n|---|---|--:|--:|--:|")
    for name, case in cases().items():
        if case.unit in ("rows", "sequences"):
            items = case.items // cores * cores
            one, many = (_in_memory(case, items, sharding)[0] for sharding in (cpus[0], spread))
            print(f"| {name} | {items:,} {case.unit} | {one * 1e3:.1f} | {many * 1e3:.1f} | {one / many:.1f}x |")


if __name__ == "__main__":
    tables = {table.__name__: table for table in (memory, chunks, devices)}
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
