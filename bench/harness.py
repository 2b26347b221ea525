"""Checks that the contenders for a job agree, then times them interleaved."""

import functools
import importlib.util
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

# Outputs agree when the largest difference is this share of the largest entry, which float32 peers can meet.
TOLERANCE = 2e-3
# A peer this many times slower than the fastest in the first round is not timed again.
HOPELESS = 2.0
# In its turn, a contender repeats for this many seconds, since a lone short call is timed in its rival's caches.
TURN = 0.1
# A call of so many seconds is long.
LONG = 1.0


class Contender(NamedTuple):
    run: Callable[[], Any]  # the timed call
    read: Callable[[Any], dict[str, Any]] = dict  # its result as named arrays, in jaxinfer's conventions
    settings: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the timing
    compiles: bool = True  # otherwise a long first call is its timing


class Job(NamedTuple):
    name: str
    target: float | None  # the ratio over the fastest peer to reach
    build: Callable[[], tuple[Contender, dict[str, Contender]]]  # jaxinfer, and the peers by name
    tolerance: float = TOLERANCE


class Result(NamedTuple):
    first_call: float
    seconds: float
    peers: dict[str, float]
    excluded: dict[str, str]  # peers whose outputs differ, and how
    shortfall: float  # by what share our objective is worse than the best peer's, if that is over the tolerance
    traffic: int  # the bytes of our arguments and results, which any implementation must move


def installed(module: str, pattern: str) -> bool:
    """Whether a peer is there, and its name matches."""
    return bool(importlib.util.find_spec(module) and re.search(pattern, module))


def unchecked(threads: int | None) -> Callable[[], AbstractContextManager[None]]:
    """The settings for a NumPy peer: a limit on its threads, and none of scikit-learn's validation."""

    @contextmanager
    def settings() -> Iterator[None]:
        from sklearn import config_context
        from threadpoolctl import threadpool_limits

        trusting = config_context(assume_finite=True, skip_parameter_validation=True)
        with threadpool_limits(threads), trusting, warnings.catch_warnings(action="ignore"):
            yield

    return settings


def _timed(contender: Contender) -> tuple[float, Any]:
    with contender.settings():
        start = time.perf_counter()
        result = contender.run()
        if contender.compiles:
            jax.block_until_ready(result)
        return time.perf_counter() - start, result


def _turn(contender: Contender) -> float:
    times, end = [], time.perf_counter() + TURN
    with contender.settings():
        while not times or time.perf_counter() < end:
            times.append(_timed(contender._replace(settings=nullcontext))[0])
    if contender.settings is not nullcontext:
        time.sleep(TURN)  # a BLAS keeps its threads spinning for about so long after its last call
    return statistics.median(times)


def seconds_of(contender: Contender, rounds: int = 5) -> float:
    """The median time of a contender by itself, after its first call."""
    _timed(contender)
    return statistics.median(_turn(contender) for _ in range(rounds))


def bandwidth() -> float:
    """The bytes per second that the default device reads and writes in a large copy."""
    x = jax.numpy.zeros(2**28, np.float32)
    return 2 * x.nbytes / seconds_of(Contender(functools.partial(jax.jit(lambda x: x + 1), x)))


def disagreement(ours: dict[str, Any], theirs: dict[str, Any], tolerance: float) -> str | None:
    """How a peer's outputs differ from ours, if they do."""
    for name, value in theirs.items():
        if np.result_type(value).kind == "i":  # labels, of which rounding may flip a few
            error = float(np.mean(np.asarray(ours[name] != value)))
        else:
            error = float(abs(ours[name] - value).max() / abs(ours[name]).max())
        if not error <= tolerance:
            return f"{name} differs by {error:.1e}"
    return None


def measure(job: Job, rounds: int, cold: bool = True) -> Result:
    """Time the first call, then take the median of `rounds` rounds that each run all contenders in turn."""
    ours, peers = job.build()
    if cold:
        jax.clear_caches()
    first_call, result = _timed(ours)
    expected = ours.read(result)
    traffic = sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves((getattr(ours.run, "args", ()), result)))
    excluded, times, shortfall = {}, {}, 0.0
    for name, peer in peers.items():
        seconds, result = _timed(peer)
        outputs, result = peer.read(result), None
        if "objective" in outputs:  # a peer that does worse still counts
            theirs = outputs.pop("objective")
            shortfall = max(shortfall, (expected["objective"] - theirs) / abs(theirs))
        if fault := disagreement(expected, outputs, job.tolerance):
            excluded[name] = fault
        else:
            times[name] = [_turn(peer) if peer.compiles or seconds < LONG else seconds]
        del outputs  # the next peer may need the memory
    if peers and not times:
        raise RuntimeError(f"{job.name}: no peer agrees with jaxinfer: {excluded}")
    del expected, result
    close = [name for name in times if times[name][0] < HOPELESS * min(times.values())[0]]
    close = [name for name in close if peers[name].compiles or times[name][0] < LONG]
    own = []
    for _ in range(rounds):
        own.append(_turn(ours))
        for name in close:
            times[name].append(_turn(peers[name]))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return Result(
        first_call, statistics.median(own), medians, excluded, shortfall * (shortfall > job.tolerance), traffic
    )
