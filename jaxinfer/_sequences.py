"""Conversion and checks for models of sequences: batches, lengths, symbols and fields that vary in time."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer._inputs import (
    as_array,
    as_count,
    as_floats,
    check_option,
    check_shape,
    check_variation,
    first_fault,
    is_traced,
    is_tracer,
    kind_of,
)
from jaxinfer._numerics.values import assume, is_hidden, is_remote

Method = Literal["auto", "sequential", "parallel"]


def check_method(method: Method) -> None:
    check_option("method", method, get_args(Method))


def as_batch(x: Any) -> Any:
    """Sequences `(T,)`, `(T, D)` or `(B, T, D)` as `(B, T, D)`. It copies an eager JAX array, so call it compiled."""
    return x.reshape(_batch_shape(x.shape))


def unbatch[Results](results: Results, is_batch: bool) -> Results:
    """Drop the batch axis of results if the data had none."""
    return results if is_batch else jax.tree.map(lambda x: x[0], results)


def _batch_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape, 1) if len(shape) == 1 else (1, *shape) if len(shape) == 2 else shape


def sequence_shape(name: str, x: Any, features: int | None = None) -> tuple[int, ...]:
    """The `(B, T, D)` of sequences, checked."""
    shape, size = as_array(name, x).shape, "D" if features is None else features
    if len(shape) not in (1, 2, 3) or features not in (None, _batch_shape(shape)[-1]):
        hint = ""
        if len(shape) == 2 and features == 1:
            hint = "; a batch of scalar series is (B, T, 1)"
        elif len(shape) == 2 and shape[0] == features:
            hint = "; time is the first axis, so transpose it"
        raise ValueError(f"{name} must have shape (T, {size}) or (B, T, {size}), but got {shape}{hint}")
    if 0 in shape:
        raise ValueError(f"{name} must not be empty, but got shape {shape}")
    return _batch_shape(shape)


def _on_host(x: Any) -> Any:
    """So that it stays concrete inside a trace, if it is so."""
    return x if is_tracer(x) or is_hidden(x) else np.asarray(x)


def as_lengths(lengths: Any, y: Any, *, symbols: bool = False) -> Any:
    """The `(B,)` lengths of the sequences `y`, or `None`. Sequences of `symbols` have no axis of features."""
    if lengths is None:
        return None
    lengths = as_array("lengths", lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"lengths must be integers, but got dtype {lengths.dtype}")
    length = y.shape[-1] if symbols else _batch_shape(y.shape)[1]
    check_shape("lengths", lengths, y.shape[: -1 if symbols else -2], hint=", for one length per sequence")
    if (where := first_fault(lambda _, n: (n < 0) | (n > length), lengths)) is not None:
        raise ValueError(f"lengths must be from 0 to the {length} steps of y, but got {lengths[where]}")
    return _on_host(lengths).astype(np.int32).reshape(-1)


def as_symbols(name: str, value: Any, num_symbols: int | None, *, missing: bool, lengths: Any = None) -> Any:
    """Symbols of any shape as int32, with -1 for a negative or NaN one, which is refused unless it means `missing`.

    A traced value that is no symbol comes back as at least `num_symbols`, for the caller to turn into NaN. With
    `lengths`, the last axis is time and padding is not looked at.
    """
    x, limit = as_array(name, value), 2**31 - 256 if num_symbols is None else num_symbols
    x = x if is_remote(x) else _on_host(x)

    def faults(xp: Any, x: Any, lengths: Any) -> Any:
        valid = (x < limit) & (x == xp.floor(x)) if kind_of(x.dtype) is jnp.floating else x < limit
        valid &= x >= 0
        bad = ~(valid | ((x < 0) & (x != -np.inf)) | (x != x)) if missing else ~valid
        return bad if lengths is None else bad & (np.arange(x.shape[-1]) < lengths.reshape(*x.shape[:-1], 1))

    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.size and -missing <= x.min() <= x.max() < limit:
        return x.astype(np.int32, copy=False)
    if x.dtype.itemsize < 4:
        x = x.astype(np.float32 if kind_of(x.dtype) is jnp.floating else np.int32)
    if (where := first_fault(faults, x, lengths)) is not None:
        value = float(x[where])
        expected = "from 0" + ("" if num_symbols is None else f" to {num_symbols - 1}")
        advice = "; this model takes no missing values" if not (value >= 0 or value == -np.inf) else ""
        raise ValueError(
            f"{name} must hold symbols, whole numbers {expected}, but holds "
            f"{'an infinite value' if np.isinf(value) else format(value, '.10g')} at {list(where)}{advice}"
        )
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    if x.dtype == np.int32:
        return xp.maximum(x, -1) if missing else xp.where(x < 0, limit, x)
    bad = faults(xp, x, None)
    symbols = xp.where(bad | ~(x >= 0), 0, x).astype(np.int32)
    return xp.where(bad, limit, xp.where(x >= 0, symbols, -1)).astype(np.int32)


def as_symbol_sequences(name: str, value: Any, num_symbols: int | None, lengths: Any, *, missing: bool) -> Any:
    """`as_symbols` of one sequence `(T,)` or a batch `(B, T)`, and `as_lengths`."""
    x = as_array(name, value)
    if x.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (T,) or (B, T), as symbols do, but got {x.shape}")
    if x.size == 0:
        raise ValueError(f"{name} must not be empty, but got shape {x.shape}")
    lengths = as_lengths(lengths, x, symbols=True)
    return as_symbols(name, x, num_symbols, missing=missing, lengths=lengths), lengths


def at_step(name: str, value: Any, step: Any) -> Any:
    """The entry of a field that varies in time; NaN for a traced `step` out of range."""
    if step is None:
        raise ValueError(f"{name} varies in time, so step= must say which entry to use")
    is_index = isinstance(step, Array) and step.shape == () and kind_of(step.dtype) is jnp.integer
    if (is_index and assume(lambda step: (step >= 0) & (step < len(value)), step)) or is_traced(step):
        return jnp.asarray(value).at[step].get(mode="fill", wrap_negative_indices=False)
    if as_count("step", step, 0) >= len(value):
        raise ValueError(f"step must be under the {len(value)} entries of {name}, but got {step}")
    return value[int(step)]


def steps_in_use(value: Any, length: int, lengths: Any, unused: int) -> Any:
    """To check: the entries of a field that varies in time which the longest sequence needs, less its `unused` last."""
    if lengths is not None and is_traced((value, lengths)):
        return np.zeros((0, *value.shape[1:]))
    return _on_host(value)[: max(0, (length if lengths is None else int(np.max(lengths))) - unused)]


def in_sequences(faults: Callable[[Any, Any], Any], x: Any, lengths: Any) -> tuple[int, ...] | None:
    """`first_fault` among sequences as `(B, T, D)`. Padding is not looked at."""

    def inside(xp: Any, x: Any, lengths: Any) -> Any:
        bad = faults(xp, as_batch(x))
        return bad if lengths is None else bad & (np.arange(bad.shape[1]) < lengths[:, None])[..., None]

    return first_fault(inside, x, lengths)


def check_sequence_values(name: str, x: Any, lengths: Any, *, missing: bool) -> None:
    """Refuse infinities in sequences, and NaN unless it means `missing`."""
    if place := in_sequences(lambda xp, x: xp.isinf(x) if missing else ~xp.isfinite(x), x, lengths):
        is_batch = _batch_shape(x.shape)[0] > 1 or place[0] > 0
        where = f"step {place[1]}, feature {place[2]}" + f" of sequence {place[0]}" * is_batch
        advice = "; mark a missing value with NaN" if missing else ""
        raise ValueError(f"{name} must be finite, but is infinite{'' if missing else ' or NaN'} at {where}{advice}")


def pad(sequences: Iterable[Any]) -> tuple[Array, Array]:
    """Join sequences of unequal length into a batch.

    Args:
        sequences: Each `(T_i, D)`, or `(T_i,)`. One-dimensional integers are symbols, and floats are one feature.

    Returns:
        The batch, `(B, T, D)` or `(B, T)` for symbols, padded with zeros; and the `(B,)` lengths to pass with it.

    Example:
        >>> batch, lengths = pad([[1.0, 2.0, 3.0], [4.0]])
        >>> batch.shape, lengths.tolist()
        ((2, 3, 1), [3, 1])
    """
    named = {f"sequences[{i}]": x for i, x in enumerate(sequences)}
    if not named:
        raise ValueError("sequences must hold at least one sequence, but got none")
    arrays = {name: as_array(name, x) for name, x in named.items()}
    real = any(x.size and jnp.issubdtype(x.dtype, jnp.floating) for x in arrays.values())
    if real:
        arrays = {name: x[:, None] if x.ndim == 1 else x for name, x in as_floats(named).items()}
    longest = max(arrays.values(), key=lambda x: x.shape[:1])
    for name, x in arrays.items():
        if x.ndim not in (1, 2) or (x.size and x.shape[1:] != longest.shape[1:]):
            raise ValueError(
                f"{name} must have shape (T,) or (T, D) like the longest, {longest.shape}, but got {x.shape}"
            )
    if real and longest.dtype == np.float32 and not is_traced(named):
        rows = [as_array(name, x).reshape(len(x), -1) for name, x in named.items() if len(x)]
        check_variation("sequences", np.concatenate(rows))
    xp = jnp if is_traced(arrays) else np
    tail = [(0, 0)] * (longest.ndim - 1)
    parts = [
        xp.pad(x, [(0, len(longest) - len(x)), *tail]) if len(x) else xp.zeros_like(longest) for x in arrays.values()
    ]
    return jnp.asarray(xp.stack(parts)), jnp.asarray([len(x) for x in arrays.values()], jnp.int32)
