"""A few weighted rows with the count, the mean and the covariance of a whole stream, for fits that need no more."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import _inputs, _tables
from jaxinfer._streams.scatter import Scatter, scatter
from jaxinfer._streams.source import Chunks, Stream
from jaxinfer._streams.summaries import Same, merge_all, on_host
from jaxinfer._tables import Table


class _Form(NamedTuple):
    """How the columns of the rows were given."""

    features: int
    outputs: tuple[int, ...] | None  # the shape of a target
    dtype: Any  # in which to compute
    wide: bool  # whether the features had more digits than that


def _summarize(arrays: dict[str, Any]) -> tuple[Scatter, Same]:
    x, y, weights = _tables.as_matrix("x", arrays["x"]), arrays.get("y"), arrays["sample_weight"]
    named = {"x": x} if y is None else {"x": x, "y": y.reshape(len(y), -1)}
    dtype, origin, columns = _inputs.common_float(named, named), 0.0, list(named.values())
    joined: Any
    if any(isinstance(part, jax.Array) for part in columns):
        joined = jnp.concatenate(columns, 1, dtype=dtype)
    else:
        joined = np.concatenate(columns, 1, dtype=np.result_type(*columns, dtype))
        if joined.dtype != dtype:  # wide numbers are measured from a row of their own before they are rounded
            origin = np.nan_to_num(joined[np.argmax(weights)], posinf=0, neginf=0)
            joined = _inputs.cast(joined - origin, dtype)
    table, size = _tables.accept(joined, None, weights)[0], x.shape[1]
    found = jax.tree.map(on_host, scatter(table.x, table.checked_weights))
    if np.isnan(found.root).any():
        _tables.explain(found.root, table._replace(x=table.x[:, :size], y=table.x[:, size:]))
    form = _Form(size, None if y is None else y.shape[1:], dtype, np.result_type(x.dtype, dtype) != dtype)
    return found._replace(origin=found.origin + origin), Same(form)


def stand_ins(chunks: Chunks, given: dict[str, Any], intercept: bool = True) -> Table:
    """From one pass. `given` is as for a `Stream`, and holds `y` if the rows have targets."""
    moments, (form,) = merge_all(Stream(chunks, dict, given).map(_summarize))
    if "y" in given and form.outputs is None:
        raise ValueError("each chunk must be a tuple (x, y) or a dict of those, but the chunks have no y")
    origin = (moments.mean * intercept).astype(form.dtype)
    rest, spread = moments.origin - origin + moments.offset, moments.root / np.sqrt(moments.count)
    # The means of a constant column differ between chunks by the rounding of a rounding error.
    spread = spread * (np.linalg.norm(spread, axis=0) > 16 * np.finfo(form.dtype).eps ** 2 * np.abs(moments.mean))
    # The rows lie in opposite pairs. Without an intercept only their products count, so the mean may be one of them.
    half = spread if intercept else np.vstack([spread, rest])
    rows: Any = (np.vstack([half, -half]) * np.sqrt(len(half)) + rest * intercept).astype(form.dtype)
    weights: Any = np.full(len(rows), moments.count / len(rows), form.dtype)
    size = form.features
    y = None if form.outputs is None else rows[:, size:].reshape(len(rows), *form.outputs)
    # Wide features were not rounded at their distance from zero, which therefore says nothing about their rank.
    shift = origin[:size] if form.wide else None
    return Table(rows[:, :size], shift, y, weights, origin[:size] * (not form.wide), origin[size:])
