"""Whether code can read the values of arrays, and what a plain call assumes about those that it cannot.

A plain call is traced whole, so that its checks cost no time in Python. Each check of values then `assume`s that they
are fine, and the compiled program says whether they were. If not, or if any code asks `is_hidden` without such a
condition, the function runs again in Python, where it can name the cause.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array


class NeededError(Exception):
    """The code that is being traced would do otherwise if it knew the values."""


@dataclasses.dataclass
class Assumptions:
    narrowed: bool  # whether some data had 64 bits before the call rounded them
    conditions: list[Array] = dataclasses.field(default_factory=list)


_assumptions = contextvars.ContextVar[Assumptions | None]("assumptions", default=None)


@contextlib.contextmanager
def noting(assumptions: Assumptions | None) -> Iterator[None]:
    token = _assumptions.set(assumptions)
    try:
        yield
    finally:
        _assumptions.reset(token)


def were_narrowed() -> bool:
    return bool((assumptions := _assumptions.get()) and assumptions.narrowed)


def is_hidden(x: Any) -> bool:
    """Whether it is a tracer, or an array of which this process holds only a part."""
    if isinstance(x, jax.core.Tracer):
        if _assumptions.get():
            raise NeededError
        return True
    return isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def assume(condition: Callable[..., Any], *arrays: Any) -> bool:
    """Whether a plain call is being traced, and has noted that all of `condition(*arrays)` must hold."""
    assumptions = _assumptions.get()
    if assumptions is None or not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        return False
    assumptions.conditions.append(jax.numpy.all(condition(*arrays)))
    return True


def is_remote(x: Any) -> bool:
    """Whether it is an array that NumPy could read only by a copy from an accelerator or from several devices."""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
        return False
    devices: Any = x.sharding.device_set
    return len(devices) > 1 or next(iter(devices)).platform != "cpu"
