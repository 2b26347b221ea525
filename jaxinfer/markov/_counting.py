"""Counting the n-grams that occur, by sorting them.

The same code runs on NumPy arrays and on tracers. NumPy sorts far faster than XLA does on a CPU, and can
size the result by the n-grams seen; under a trace there is room for every one to be different.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxinfer import _inputs
from jaxinfer.markov._params import Data


class Counts(NamedTuple):
    """Laid out as in `SparseTransitions`."""

    initial: Any  # (V,)
    starts: Any  # (C,)
    stops: Any  # (C,)
    totals: Any  # (C,): how often a symbol follows the context
    symbols: Any  # (E,)
    contexts: Any  # (E,)
    counts: Any  # (E,)
    first_whole: Any  # (): the first entry with a whole context


def _pack(columns: list[np.ndarray], bits: int, low: int) -> np.ndarray:
    """Each row as one number with a digit of `bits` bits per column, from bit `low` on, as far as 64 bits reach."""
    key = np.zeros(len(columns[0]), np.int64)
    for place, column in enumerate(reversed(columns)):
        shift = place * bits - low
        if -bits < shift < 64:
            key |= np.left_shift(column, shift, dtype=np.int64) if shift > 0 else column >> -shift
    return key


def _sort_rows(xp: Any, columns: list[Any], bits: int) -> Iterator[Any]:
    """The columns of a table of `bits`-bit integers, after sorting its rows."""
    if xp is jnp:
        yield from lax.sort(columns, num_keys=len(columns), is_stable=False)
    elif len(columns) * bits < 64:
        key = _pack(columns, bits, 0)
        key.sort()
        for place in reversed(range(len(columns))):
            yield np.right_shift(key, place * bits, out=np.empty(len(key), np.int32), casting="unsafe") & (2**bits - 1)
    else:
        # A radix sort, low bits first. The position below them keeps a pass stable, and tells where the rows went.
        rows = positions = np.arange(len(columns[0]))
        position_bits = len(rows).bit_length()
        for low in range(0, len(columns) * bits, 64 - position_bits):
            key = _pack(columns, bits, low).take(rows)
            key <<= position_bits
            key |= positions
            key.view(np.uint64).sort()
            key &= 2**position_bits - 1
            rows = rows.take(key)
        yield from (column.take(rows) for column in columns)


def _where(xp: Any, mask: Any) -> Any:
    """The positions where `mask` holds, and then its last one, which under a trace fills the room that is left."""
    last = len(mask) - 1
    return np.append(np.flatnonzero(mask), last) if xp is np else jnp.flatnonzero(mask, size=last + 1, fill_value=last)


def _before(xp: Any, mask: Any) -> Any:
    """How often `mask` holds before each position."""
    return xp.cumsum(mask, dtype=np.int32) - mask


def _join(xp: Any, parts: list[Any], fill: int = 0, dtype: Any = np.int32) -> Any:
    """Empty `parts` into one array. There are four sizes to an octave, so that similar data share compiled code."""
    size = sum(map(len, parts))
    step = 2 ** max(size.bit_length() - 3, 6)
    joined = xp.concatenate([*parts, xp.full(step - size % step, fill, np.int32)], dtype=dtype)
    parts.clear()
    return joined


def _windows(xp: Any, data: Data, num_symbols: int, order: int, mark_first: bool) -> list[Any]:
    """The columns of the `order + 1` symbols from each position on, and whether a sequence starts there if asked.

    The symbol `V` follows each sequence, so the row that sorts last is no n-gram.
    """
    y = xp.pad(xp.atleast_2d(data.sequences), [(0, 0), (0, 1)], constant_values=num_symbols)
    if data.lengths is not None:
        steps, lengths = xp.arange(y.shape[1], dtype=np.int32), data.lengths[:, None]
        y = xp.where(steps < lengths, y, num_symbols)
        y = y[steps <= lengths] if xp is np else y
    stream = xp.pad(y.ravel(), (1, order), constant_values=num_symbols)
    columns = [stream[shift : shift + y.size] for shift in range(1, order + 2)]
    return [*columns, stream[: y.size] == num_symbols] if mark_first else columns


def count(data: Data, num_symbols: int, order: int, pooled: bool) -> Counts:
    """Count the n-grams of up to `order + 1` symbols; unless `pooled`, shorter ones only where a sequence starts."""
    xp: Any = jnp if _inputs.is_traced(data) else np
    data = data if xp is jnp else jax.device_get(data)
    columns = _sort_rows(xp, _windows(xp, data, num_symbols, order, not pooled), num_symbols.bit_length())
    return _count_sorted(xp, columns, None, num_symbols, order, pooled)


class Tally(NamedTuple):
    """The distinct rows of a table in order, and how often each occurs. It is a summary in the sense of `_streams`."""

    columns: np.ndarray  # (columns, rows)
    counts: np.ndarray

    @classmethod
    def _of_sorted(cls, columns: np.ndarray, counts: np.ndarray) -> "Tally":
        if not len(counts):
            return cls(columns, counts)
        starts = np.flatnonzero(np.append(True, (columns[:, 1:] != columns[:, :-1]).any(0)))
        counts = np.add.reduceat(counts, starts)
        return cls(columns[:, starts[counts != 0]], counts[counts != 0])

    @classmethod
    def of(cls, columns: list[Any], num_symbols: int) -> "Tally":
        rows = np.array(list(_sort_rows(np, columns, num_symbols.bit_length())), np.int32)
        return cls._of_sorted(rows, np.ones(rows.shape[1], np.int64))

    def merge(self, other: "Tally") -> "Tally":
        columns, counts = np.hstack([self.columns, other.columns]), np.append(self.counts, other.counts)
        order = np.lexsort(columns[::-1])
        return self._of_sorted(columns[:, order], counts[order])


def tally(data: Data, num_symbols: int, order: int, pooled: bool, begins: bool) -> tuple[Tally, Tally]:
    """Of the windows from each position on, and of the first `order` symbols, if the data hold where each `begins`."""
    data = jax.device_get(data)
    *windows, marks = _windows(np, data, num_symbols, order, True)
    marks = marks & begins
    heads = Tally.of([column[marks] for column in windows[:order]], num_symbols)
    return Tally.of(windows if pooled else [*windows, marks], num_symbols), heads


def count_tallied(windows: Tally, num_symbols: int, order: int, pooled: bool) -> Counts:
    """`count`, with floats for the counts, which in a stream can pass the range of int32."""
    return _count_sorted(np, iter(windows.columns), windows.counts.astype(float), num_symbols, order, pooled)


def _count_sorted(xp: Any, columns: Iterator[Any], weights: Any, num_symbols: int, order: int, pooled: bool) -> Counts:
    is_first: Any = None
    if not pooled:
        *others, marks = columns
        columns, is_first = iter(others), marks > 0

    def weight_before(mask: Any) -> Any:
        return _before(xp, mask) if weights is None else np.cumsum(mask * weights) - mask * weights

    def changes(column: Any) -> Any:
        return xp.append(True, column[1:] != column[:-1])

    # Sorted, the rows that begin with one n-gram are a run, and the runs of its children divide it.
    column = next(columns)
    bounds = xp.searchsorted(column, xp.arange(num_symbols + 1, dtype=np.int32))
    new, inside, nodes = changes(column), column < num_symbols, column + 1
    dtype = np.int32 if weights is None else float
    initial = bounds if pooled and weights is None else weight_before(inside if pooled else inside & is_first)[bounds]
    initial = xp.diff(initial).astype(dtype)
    starts, stops, totals = ([xp.zeros(1, np.int32)] for _ in range(3))
    symbols, contexts, counts, size, first = [], [], [], 0, 0
    for length, column in enumerate(columns, 1):
        new |= changes(column)
        inside &= column < num_symbols
        first = size
        opens = new & inside
        entries, seen = _before(xp, opens), weight_before(inside if pooled or length == order else inside & is_first)
        edges = entries[bounds] + first
        starts.append(edges[:-1])
        stops.append(edges[1:])
        totals.append(xp.diff(seen[bounds]))
        bounds = _where(xp, opens)
        symbols.append(column[bounds[:-1]])
        contexts.append(nodes[bounds[:-1]])
        counts.append(xp.diff(seen[bounds]))
        size += len(bounds) - 1
        if size + num_symbols >= 2**30:
            raise ValueError(f"order must be lower for these data: at {order} they have more than 2**30 n-grams")
        nodes = entries + opens + (first + num_symbols)
    by_context = _join(xp, starts), _join(xp, stops), _join(xp, totals, dtype=dtype)
    by_entry = _join(xp, symbols, num_symbols), _join(xp, contexts), _join(xp, counts, dtype=dtype)
    return Counts(initial, *by_context, *by_entry, np.int32(first))
