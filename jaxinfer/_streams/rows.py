"""Streams of rows, and samples of them on which to search for a start."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._streams.source import Chunks, Stream
from jaxinfer._streams.summaries import merge_all, on_host
from jaxinfer._tables import Table


def accept(x: Any, sample_weight: Any) -> Table | Stream:
    """Checked rows, or a stream of them."""

    def convert(x: Any, sample_weight: Any) -> Table:
        return _tables.accept(x, None, sample_weight)[0]

    if isinstance(x, Chunks):
        return Stream(x, convert, {"x": x, "sample_weight": sample_weight})
    return _inputs.on_device(convert(x, sample_weight))


def accept_with[Model](
    check: Callable[..., Any], params: Model, x: Any, sample_weight: Any
) -> tuple[Model, Table | Stream]:
    """The same with parameters, for a model's `check(params, x, sample_weight)` that returns both."""
    if not isinstance(x, Chunks):
        params, table = check(params, x, sample_weight)[:2]
        return params, _inputs.on_device(table)
    given = {"x": x, "sample_weight": sample_weight}
    return Stream(x, lambda x, sample_weight: check(params, x, sample_weight)[:2], given).unpair()


@dataclasses.dataclass(frozen=True)
class _Sample:
    x: Any
    weights: Any
    whole: bool  # whether no row that has weight was dropped
    thin: Callable[["_Sample"], "_Sample"]

    def merge(self, other: "_Sample") -> "_Sample":
        x, weights = np.concatenate([self.x, other.x]), np.concatenate([self.weights, other.weights])
        return self.thin(_Sample(x, weights, self.whole and other.whole, self.thin))


def with_sample(
    key: Array, data: Table | Stream, size: int, draw: Callable[[Array, Table], Table]
) -> tuple[Table | Stream, Table]:
    """The data, and at most `2 * size` weighted rows that stand for them: the same table, if that holds them all.

    `draw(key, table)` picks `size` rows. A stream's chunks are drawn from, and so are the draws as they are joined.
    """
    if isinstance(data, Table):
        return data, draw(key, data) if len(data.x) > 2 * size else data
    turns = itertools.count()

    def fetched(table: Table, whole: bool) -> _Sample:
        x, weights = (on_host(a).astype(table.x.dtype) for a in (table.x, table.weights))
        return _Sample(x[weights != 0], weights[weights != 0], whole, thin)

    def drawn(table: Table) -> _Sample:
        few = draw(jax.random.fold_in(key, next(turns)), table)
        return fetched(few, False)

    def thin(rows: _Sample) -> _Sample:
        if len(rows.x) <= 2 * size:
            return rows
        extra = 4 * size - len(rows.x)
        x: Any = np.pad(rows.x, [(0, extra), (0, 0)], "edge")
        weights: Any = np.pad(rows.weights, (0, extra))
        return drawn(Table(x, None, None, weights))

    def of_chunk(table: Table) -> _Sample:
        return drawn(table) if np.count_nonzero(on_host(table.weights)) > 2 * size else fetched(table, True)

    rows = merge_all(data.map(of_chunk))
    few = _inputs.on_device(Table(rows.x, None, None, rows.weights))
    return few if rows.whole else data, few
