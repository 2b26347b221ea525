"""Plain calls on arrays as one compiled program, checks included. See `_numerics.values`."""

import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxinfer import _inputs
from jaxinfer._numerics import shards, values
from jaxinfer.constraints import Replaceable

# Beyond this size, converting data takes longer than checking them in Python.
MOST_CONVERTED = 2**14
# Whole numbers below this size are exact in float32, and so are their differences beside them.
LARGEST_WHOLE = 2**19

_OPTIONS = (bool, int, float, str, slice, types.NoneType, ...)
_NARROW = frozenset(np.dtype(name) for name in ("float32", "int32", "uint32", "bool"))
with jax.core.eval_context():
    _OUTSIDE_TRACES = get_opaque_trace_state()


def _is_static(annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    return annotation in _OPTIONS or origin is typing.Literal or bool(parts and all(map(_is_static, parts)))


@functools.cache
def _is_leaf(kind: Any) -> bool:
    """Whether `jit` takes all values of a type as the function would."""
    return kind in _OPTIONS or (issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer))


def _is_field(x: Any) -> bool:
    """The same for the library's parameters and their fields, which are checked only after they are rounded."""
    if _is_leaf(x.__class__):
        return True
    if isinstance(x, Replaceable):
        return x.__module__.startswith("jaxinfer.") and all(map(_is_field, vars(x).values()))
    return (type(x) is np.ndarray or isinstance(x, np.generic)) and (x.dtype in _NARROW or x.dtype == np.float64)


def _narrowed(x: np.ndarray) -> np.ndarray:
    """With 32 bits, if that loses nothing which the function would keep or refuse."""
    if 0 < x.size <= MOST_CONVERTED:
        if x.dtype == np.int64 and np.abs(x).max() < LARGEST_WHOLE:
            return x.astype(np.int32)
        if x.dtype == np.float64 and (x.ndim == 0 or not _inputs.distant_columns(x).any()):
            return _inputs.cast(x, np.float32)
    raise values.NeededError


def _argument(x: Any) -> Any:
    """What to hand to the program. All containers of the same data share it."""
    if _is_leaf(x.__class__) or (isinstance(x, Replaceable) and _is_field(x)):
        return x
    if type(x) is tuple and len(x) < 16 and {*map(type, x)} <= {str, int}:
        return x
    if type(x) is np.ndarray and (x.dtype in _NARROW or (jax.enable_x64.value and x.dtype == np.float64)):
        return x
    if jax.enable_x64.value or not (type(x) is list or hasattr(x, "__array__")):
        raise values.NeededError
    if type(x) is not np.ndarray and not isinstance(x, np.generic) and len(x) > MOST_CONVERTED:
        raise values.NeededError
    x = _inputs.as_array("data", x)
    return x if x.dtype in _NARROW else _narrowed(x)


def compiled_whole[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The same function, compiled where its arguments allow. Those that are annotated as options are static."""
    static = [name for name, p in inspect.signature(function).parameters.items() if _is_static(p.annotation)]

    @functools.partial(jax.jit, static_argnames=static)
    @functools.wraps(function)
    def program(*args: P.args, **kwargs: P.kwargs) -> tuple[Any, Any]:
        if shards.mesh_of((args, kwargs)) or not jax.sharding.get_abstract_mesh().empty:
            return None, None
        try:
            with values.noting(conditions := list[jax.Array]()):
                return function(*args, **kwargs), functools.reduce(operator.and_, conditions, True)
        except values.NeededError:
            return None, None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if get_opaque_trace_state() == _OUTSIDE_TRACES:
            try:
                result, fine = program(*map(_argument, args), **{name: _argument(x) for name, x in kwargs.items()})
            except (values.NeededError, TypeError, ValueError, OverflowError):
                fine = None  # Python says what is wrong, if anything, in the user's terms
            if fine is not None and np.asarray(fine):
                return result
        return function(*args, **kwargs)

    return call
