"""Summaries of data in memory or in a stream, and the control flow that serves both."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather

from jaxinfer import _inputs
from jaxinfer._numerics.batching import everywhere
from jaxinfer._streams.source import Stream


class Same(NamedTuple):
    """A part of a summary that does not depend on the data."""

    value: Any

    def merge(self, other: "Same") -> "Same":
        return self


def merge[Summary](a: Summary, b: Summary) -> Summary:
    def merges(node: Any) -> bool:
        return hasattr(node, "merge")

    with np.errstate(all="ignore"):  # NaN is explained by the fit
        return jax.tree.map(lambda x, y: x.merge(y) if merges(x) else x + y, a, b, is_leaf=merges)


def merge_all[Summary](summaries: Iterable[Summary]) -> Summary:
    """In order, and in pairs of equal size, so that a summary that grows with its data is seldom merged."""
    stack: list[Summary] = []
    for count, summary in enumerate(summaries, 1):
        for _ in range((count & -count).bit_length() - 1):
            summary = merge(stack.pop(), summary)
        stack.append(summary)
    return functools.reduce(merge, stack)


def on_host(x: Any) -> Any:
    """With 64 bits. Waiting for the value also lets a source reuse the memory of its chunk."""
    if _inputs.is_tracer(x):
        raise ValueError("a fit on Chunks reads them from Python, so it cannot be under jit, vmap or grad")
    x = np.asarray(process_allgather(x, tiled=True) if _inputs.is_traced(x) else x)
    return x.astype({"f": np.float64, "i": np.int64}.get(x.dtype.kind, x.dtype))


def fold[Summary](summarize: Callable[[Any], Summary], data: Any, finish: Callable[[Any], Any] = lambda x: x) -> Any:
    """`summarize(data)`; for a stream, the merged summaries of its chunks, which `finish` gets with 64 bits."""
    if not isinstance(data, Stream):
        return summarize(data)
    dtypes: set[Any] = {np.float32}

    def of_chunk(chunk: Any) -> Summary:
        summary = summarize(chunk)
        dtypes.update(x.dtype for x in jax.tree.leaves(summary) if x.dtype.kind == "f")
        return jax.tree.map(on_host, summary)

    result = finish(merge_all(data.map(of_chunk)))
    return jax.tree.map(lambda x: _inputs.cast(np.asarray(x), np.result_type(*dtypes)), result)


def example(data: Any) -> Any:
    """The data, or the shapes of a stream's first chunk."""
    return data.first if isinstance(data, Stream) else data


def when[Result](flags: Array, all_set: Callable[[], Result], otherwise: Callable[[], Result]) -> Result:
    """`lax.cond` on `everywhere(flags)`. Outside a trace it is an `if`, so that a branch may read a stream."""
    if _inputs.is_tracer(flags):
        return lax.cond(everywhere(flags), all_set, otherwise)
    return all_set() if np.all(flags) else otherwise()


def repeat[State](data: Any, body: Callable[[Any, State], State], state: State, count: int) -> State:
    """`lax.fori_loop`, for a body that reads the data."""
    if isinstance(data, Stream):
        return functools.reduce(lambda state, index: body(index, state), range(count), state)
    return lax.fori_loop(0, count, body, state)
