"""Conversion and checks at the public boundary.

Shapes are always checked. Values are checked when they are concrete, with NumPy, because inside a trace `jnp` turns
even a concrete array into a tracer.
"""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer._numerics.values import assume, is_hidden, is_remote, were_narrowed

# Float64 data are refused when their spread is under this many float32 rounding errors of their size.
ERASED = 8

Method = Literal["auto", "sequential", "parallel"]


def is_tracer(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_traced(tree: Any) -> bool:
    """Whether values cannot be read here: under a trace, or because other processes hold some of them."""
    return any(map(is_hidden, jax.tree.leaves(tree)))


def first_fault(faults: Callable[..., Any], *arrays: Any) -> tuple[int, ...] | None:
    """The first place at which `faults(numpy, *arrays)` is true; `None` if there is none, or the values are hidden."""
    if assume(lambda *arrays: ~faults(jnp, *arrays), *arrays) or is_traced(arrays):
        return None
    if any(map(is_remote, arrays)):
        with jax.ensure_compile_time_eval():  # a reduction where the data are, and no copy to the host
            if not faults(jnp, *arrays).any():
                return None
    found = faults(np, *(x if x is None else np.asarray(x) for x in arrays))
    return tuple(map(int, np.argwhere(found)[0])) if found.any() else None


def gave_nan(result: Any, arguments: Any) -> bool:
    """Whether concrete arguments, whose values have therefore been checked, gave a NaN."""
    return first_fault(lambda xp, x: xp.isnan(x), result) is not None and not is_traced(arguments)


@functools.cache
def _kind(dtype: Any) -> Any:
    """Which of these it is, if any. JAX takes microseconds to say."""
    kinds = jnp.floating, jnp.integer, jnp.bool_, jax.dtypes.prng_key
    return next((kind for kind in kinds if jnp.issubdtype(dtype, kind)), None)


def as_array(name: str, value: Any) -> Any:
    """A JAX or NumPy array of real numbers, in the dtype that `value` has."""
    array: Any
    if isinstance(value, jax.Array):
        array = value
        if is_key(value):
            raise ValueError(f"{name} must hold real numbers, but got a random key; check the order of the arguments")
    elif isinstance(value, list | tuple) and is_tracer(value):
        array = jnp.asarray(value)
    elif type(value).__name__ == "Chunks":
        raise ValueError(f"{name} must be an array, because this function takes no Chunks; see docs/scaling.md")
    elif isinstance(value, Iterator):
        raise ValueError(
            f"{name} must be an array, but got a {type(value).__name__}; to fit chunks, pass jaxinfer.Chunks(function) "
            "for a function that returns such an iterator"
        )
    else:
        try:
            array = np.asarray(value)
            if array.dtype == object and hasattr(value, "to_numpy"):  # pandas, with mixed or nullable columns
                array = value.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must be a rectangular array of numbers ({error}); jaxinfer.pad joins unequal sequences"
            ) from None
    if _kind(array.dtype) is None:
        raise ValueError(f"{name} must hold real numbers, but got {type(value).__name__} of dtype {array.dtype}")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, array)
    return array


def common_float(values: dict[str, Any], arrays: dict[str, Any]) -> Any:
    """The dtype in which to compute with named values, given `as_array` of each.

    That is float64 if x64 is on and an array is float64, and otherwise float32. Python floats and lists of them adapt
    to the float arrays beside them.
    """
    floats = {name: x.dtype for name, x in arrays.items() if _kind(x.dtype) is jnp.floating}
    firm = [
        dtype
        for name, dtype in floats.items()
        if type(values[name]) not in (float, list, tuple) and not getattr(values[name], "weak_type", False)
    ]
    wide = any(dtype.itemsize >= 8 for dtype in firm or floats.values())
    return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)


def on_device[Tree](tree: Tree) -> Tree:
    """Copy NumPy leaves once, for several compiled calls. JAX arrays stay where they are."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def cast(x: Any, dtype: Any) -> Any:
    if x.dtype == dtype and not getattr(x, "weak_type", False):
        return x
    with np.errstate(over="ignore"):
        return x.astype(dtype, order="C") if isinstance(x, np.ndarray) else x.astype(dtype)


def as_floats(values: dict[str, Any], data: Iterable[str] = ()) -> dict[str, Any]:
    """Convert named values to their `common_float`, passing `None` through.

    The values named in `data` are rows or sequences, checked for lost variation.
    """
    arrays = {name: as_array(name, value) for name, value in values.items() if value is not None}
    dtype = common_float(values, arrays)
    for name in data:
        if name in arrays and dtype == np.float32:
            check_variation(name, arrays[name])
    return values | {name: cast(x, dtype) for name, x in arrays.items()}


def extent(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The range and the largest size of each column, ignoring NaN."""
    low, high = np.fmin.reduce(x).astype(float), np.fmax.reduce(x).astype(float)
    with np.errstate(invalid="ignore"):
        return high - low, np.maximum(np.abs(low), np.abs(high))


def glance(x: np.ndarray) -> np.ndarray:
    """A few evenly spaced rows."""
    return x[:: 1 + len(x) // 64]


def are_near_zero(x: Array, ranges: Any) -> Array:
    """Whether each traced column lies within so many of its ranges from zero."""
    return ranges * (jnp.nanmax(x, 0) - jnp.nanmin(x, 0)).astype(float) >= jnp.nanmax(jnp.abs(x), 0)


def check_variation(name: str, x: Any) -> None:
    if (x.dtype.itemsize < 8 and not were_narrowed()) or x.size < 2:
        return
    columns = x.shape[-1] if x.ndim > 1 else 1
    if assume(lambda x: are_near_zero(x.reshape(-1, columns), 1 / (4 * ERASED * np.finfo(np.float32).eps)), x):
        return
    if is_hidden(x):
        return
    x = np.asarray(x).reshape(-1, columns)
    spread, size = extent(glance(x))
    for column in np.flatnonzero(~(spread > 2 * ERASED * np.finfo(np.float32).eps * size)):
        spread[column], size[column] = extent(x[:, column])
    erased = (spread > 64 * np.finfo(float).eps * size) & (spread < ERASED * np.finfo(np.float32).eps * size)
    if erased.any():
        column = erased.argmax()
        raise ValueError(
            f"{name} varies by {spread[column]:.3g} around {size[column]:.9g} in feature {column}, which float32 "
            "would erase; subtract a reference value first, or turn on jax_enable_x64 and pass float64"
        )


def check_shape(name: str, x: Any, *allowed: tuple[int, ...], hint: str = "") -> None:
    if x.shape not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} must have shape {expected}, but got {x.shape}{hint}")


def check_broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        got = " and ".join(f"{shape} for {name}" for name, shape in shapes.items())
        raise ValueError(f"leading axes must broadcast, but got {got}") from None


def as_points(x: Any, batch: tuple[int, ...], size: int) -> Any:
    """The `(..., size)` points at which to evaluate a batch of distributions."""
    x = as_array("x", x)
    x = x.reshape(*x.shape, 1) if size == 1 and x.ndim < 2 and x.shape != (1,) else x
    check_shape("x", x, (*x.shape[:-1], size))
    check_broadcast(x=x.shape[:-1], **{"the distribution": batch})
    check_not_infinite("x", x)
    return x


def check_option(name: str, value: Any, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, but got {value!r}")


def check_method(method: Method) -> None:
    check_option("method", method, get_args(Method))


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, and is static, but got {value!r}")
    return bool(value)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """A static size."""
    if isinstance(value, jax.Array) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < minimum:
        static = "; it is static, so it cannot be traced" if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer of at least {minimum}, but got {value!r}{static}")
    return int(value)


def as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(as_count("shape", size, 0) for size in (shape if isinstance(shape, tuple | list) else (shape,)))


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and _kind(x.dtype) is jax.dtypes.prng_key


def check_key(key: Any, hint: str = "") -> None:
    dtype, shape, typed = getattr(key, "dtype", None), getattr(key, "shape", None), is_key(key)
    if shape != (() if typed else (2,)) or not (typed or dtype == np.uint32):
        got = type(key).__name__ + ("" if shape is None else f" of shape {shape}")
        raise ValueError(f"key must be one random key, such as jax.random.key(0), but got {got}{hint}")


def as_batch(x: Any) -> Any:
    """Sequences `(T,)`, `(T, D)` or `(B, T, D)` as `(B, T, D)`. It copies an eager JAX array, so call it compiled."""
    return x.reshape(_batch_shape(x.shape))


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
    return (lengths if is_tracer(lengths) or is_hidden(lengths) else np.asarray(lengths)).astype(np.int32).reshape(-1)


def as_symbols(name: str, value: Any, num_symbols: int | None, *, missing: bool, lengths: Any = None) -> Any:
    """Symbols of any shape as int32, with -1 for a negative or NaN one, which is refused unless it means `missing`.

    A traced value that is no symbol comes back as at least `num_symbols`, for the caller to turn into NaN. With
    `lengths`, the last axis is time and padding is not looked at.
    """
    x, limit = as_array(name, value), 2**31 - 256 if num_symbols is None else num_symbols

    def faults(xp: Any, x: Any, lengths: Any) -> Any:
        valid = (x < limit) & (x == xp.floor(x)) if _kind(x.dtype) is jnp.floating else x < limit
        valid &= x >= 0
        bad = ~(valid | ((x < 0) & (x != -np.inf)) | (x != x)) if missing else ~valid
        return bad if lengths is None else bad & (np.arange(x.shape[-1]) < lengths.reshape(*x.shape[:-1], 1))

    if x.dtype.itemsize < 4:
        x = x.astype(np.float32 if _kind(x.dtype) is jnp.floating else np.int32)
    if (where := first_fault(faults, x, lengths)) is not None:
        value = float(x[where])
        expected = "from 0" + ("" if num_symbols is None else f" to {num_symbols - 1}")
        advice = "; this model takes no missing values" if not (value >= 0 or value == -np.inf) else ""
        raise ValueError(
            f"{name} must hold symbols, whole numbers {expected}, but holds "
            f"{'an infinite value' if np.isinf(value) else format(value, '.10g')} at {list(where)}{advice}"
        )
    xp: Any = jnp if is_remote(x) or is_tracer(x) else np
    x = xp.asarray(x)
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
    if assume(lambda step: (step >= 0) & (step < len(value)), step) or is_traced(step):
        return jnp.asarray(value).at[step].get(mode="fill", wrap_negative_indices=False)
    if as_count("step", step, 0) >= len(value):
        raise ValueError(f"step must be under the {len(value)} entries of {name}, but got {step}")
    return value[int(step)]


def steps_in_use(value: Any, length: int, lengths: Any, unused: int) -> Any:
    """To check: the entries of a field that varies in time which the longest sequence needs, less its `unused` last."""
    if lengths is not None and is_traced((value, lengths)):
        return np.zeros((0, *value.shape[1:]))
    value = value if is_tracer(value) or is_hidden(value) else np.asarray(value)
    return value[: max(0, (length if lengths is None else int(np.max(lengths))) - unused)]


def check_not_infinite(name: str, x: Any) -> None:
    if first_fault(lambda xp, x: xp.isinf(x), x) is not None:
        raise ValueError(f"{name} must be finite, but holds an infinite value; mark a missing value with NaN")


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
