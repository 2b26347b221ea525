"""Checks that the contenders for a job agree, then times them interleaved."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

# Outputs agree when the largest difference is this share of the largest entry, which float32 peers can meet.
TOLERANCE = 2e-3
# A peer this many times slower than the fastest in the first round is not timed again.
HOPELESS = 2.0
# In its turn, a contender repeats for this many seconds, since a lone short call is timed in its rival's caches.
TURN = 0.1


class Contender(NamedTuple):
    run: Callable[[], Any]  # the timed call
    read: Callable[[Any], dict[str, Any]] = dict  # its result as named arrays, in jaxinfer's conventions


class Job(NamedTuple):
    name: str
    target: float | None  # the ratio over the fastest peer to reach
    build: Callable[[], tuple[Contender, dict[str, Contender]]]  # jaxinfer, and the peers by name


class Result(NamedTuple):
    first_call: float
    seconds: float
    peers: dict[str, float]
    excluded: dict[str, str]  # peers whose outputs differ, and how


def _timed(contender: Contender) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(contender.run())
    return time.perf_counter() - start, result


def _turn(contender: Contender) -> float:
    times: list[float] = []
    while sum(times) < TURN:
        times.append(_timed(contender)[0])
    return statistics.median(times)


def disagreement(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """How a peer's outputs differ from ours, if they do."""
    for name, value in theirs.items():
        if np.asarray(value).dtype.kind == "i":  # labels, of which rounding may flip a few
            error = float(np.mean(ours[name] != value))
        else:
            error = float(abs(ours[name] - value).max() / abs(ours[name]).max())
        if not error <= TOLERANCE:
            return f"{name} differs by {error:.1e}"
    return None


def measure(job: Job, rounds: int) -> Result:
    """Time the first call, then take the median of `rounds` rounds that each run all contenders in turn."""
    ours, peers = job.build()
    jax.clear_caches()
    first_call, result = _timed(ours)
    expected = ours.read(result)
    excluded, times = {}, {}
    for name, peer in peers.items():
        if fault := disagreement(expected, peer.read(_timed(peer)[1])):
            excluded[name] = fault
        else:
            times[name] = [_turn(peer)]
    if peers and not times:
        raise RuntimeError(f"{job.name}: no peer agrees with jaxinfer: {excluded}")
    del expected, result
    close = [name for name in times if times[name][0] < HOPELESS * min(times.values())[0]]
    own = []
    for _ in range(rounds):
        own.append(_turn(ours))
        for name in close:
            times[name].append(_turn(peers[name]))
    return Result(first_call, statistics.median(own), {n: statistics.median(t) for n, t in times.items()}, excluded)
