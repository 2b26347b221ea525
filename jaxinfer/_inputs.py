"""Conversion and checks at the public boundary.

Shapes are always checked. Values are checked by `first_fault`: inside the program of a plain call, and else when they
are concrete, with NumPy, because inside a trace `jnp` turns even a concrete array into a tracer.
"""

import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer._numerics.values import assume, is_hidden, is_remote

# Float64 data are refused when their spread is under this many float32 rounding errors of their size.
ERASED = 8
# A feature is distant if it lies this many of its ranges from zero.
DISTANT = 16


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
    """Whether concrete arguments, whose values have therefore been checked, gave a NaN; or -1, among labels."""
    fault = first_fault(lambda xp, x: x < 0 if kind_of(x.dtype) is jnp.integer else xp.isnan(x), result)
    return fault is not None and not is_traced(arguments)


@functools.cache
def kind_of(dtype: Any) -> Any:
    """Floating, integer, boolean, a random key, or `None`. JAX takes microseconds to say."""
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
    if kind_of(array.dtype) is None:
        raise ValueError(f"{name} must hold real numbers, but got {type(value).__name__} of dtype {array.dtype}")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, array)
    return array


def common_float(values: dict[str, Any], arrays: dict[str, Any]) -> Any:
    """The dtype in which to compute with named values, given `as_array` of each.

    That is float64 if x64 is on and an array is float64, and otherwise float32. Python floats and lists of them adapt
    to the float arrays beside them.
    """
    floats = {name: x.dtype for name, x in arrays.items() if kind_of(x.dtype) is jnp.floating}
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


def distant_columns(x: np.ndarray) -> np.ndarray:
    """Which features lie so far from zero, at a `glance`, that rounding them costs digits of their variation."""
    spread, size = extent(glance(x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)))
    return ~(DISTANT * spread >= size)


def check_variation(name: str, x: Any) -> None:
    if x.dtype.itemsize < 8 or x.size == 0 or is_hidden(x):
        return
    x = np.asarray(x).reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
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


def check_type(params: Any, kind: type) -> None:
    if not isinstance(params, kind):
        model, hint = kind.__module__.split(".")[1], "; pass its .params" if hasattr(params, "params") else ""
        article = "an" if model in ("ar", "hmm", "ica", "lgssm") else "a"
        raise ValueError(f"params must be {article} {model}.{kind.__name__}, but got {type(params).__name__}{hint}")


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
    return isinstance(x, jax.Array) and kind_of(x.dtype) is jax.dtypes.prng_key


def check_key(key: Any, hint: str = "") -> None:
    dtype, shape, typed = getattr(key, "dtype", None), getattr(key, "shape", None), is_key(key)
    if shape != (() if typed else (2,)) or not (typed or dtype == np.uint32):
        got = type(key).__name__ + ("" if shape is None else f" of shape {shape}")
        raise ValueError(f"key must be one random key, such as jax.random.key(0), but got {got}{hint}")


def check_not_infinite(name: str, x: Any) -> None:
    if first_fault(lambda xp, x: xp.isinf(x), x) is not None:
        raise ValueError(f"{name} must be finite, but holds an infinite value; mark a missing value with NaN")
