"""Whether code can read the values of arrays, and what a plain call assumes about those that it cannot.

A plain call is traced whole, so that its checks cost no time in Python. Each check of values then `assume`s that they
are fine, and the compiled program says whether they were. If not, or if any code asks `is_hidden` without such a
condition, the function runs again in Python, where it can name the cause.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array


class NeededError(Exception):
    """The code that is being traced would do otherwise if it knew the values."""


_conditions = contextvars.ContextVar[list[Array] | None]("conditions", default=None)


@contextlib.contextmanager
def noting(conditions: list[Array] | None) -> Iterator[None]:
    """Collect what is assumed in this list. With `None`, tracers are hidden as under any trace."""
    token = _conditions.set(conditions)
    try:
        yield
    finally:
        _conditions.reset(token)


def need_values() -> None:
    """Send a plain call that is being traced back to Python."""
    if _conditions.get() is not None:
        raise NeededError


def is_hidden(x: Any) -> bool:
    """Whether it is a tracer, or an array of which this process holds only a part."""
    if isinstance(x, jax.core.Tracer):
        need_values()
        return True
    return isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def assume(condition: Callable[..., Any], *arrays: Any) -> bool:
    """Whether a plain call is being traced, and has noted that all of `condition(*arrays)` must hold."""
    conditions = _conditions.get()
    if conditions is None or not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        return False
    conditions.append(jax.numpy.all(condition(*arrays)))
    return True


def is_remote(x: Any) -> bool:
    """Whether it is an array that NumPy could read only by a copy from an accelerator or from several devices."""
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
        return False
    devices: Any = x.sharding.device_set
    return len(devices) > 1 or next(iter(devices)).platform != "cpu"
