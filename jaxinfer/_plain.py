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

from jaxinfer._numerics import shards, values
from jaxinfer.constraints import Replaceable

# How a call can take an argument: as it is, by rounding it to 32 bits, or only in Python.
EXACT, ROUNDED, OTHER = range(3)
# Beyond this size, rounding takes longer than the checks, and a needless second run would cost more.
MOST_ROUNDED = 2**14

_OPTIONS = (bool, int, float, str, slice, types.NoneType, ...)
_EXACT_DTYPES = frozenset(np.dtype(name) for name in ("float32", "int32", "uint32", "bool"))
with jax.core.eval_context():
    _OUTSIDE_TRACES = get_opaque_trace_state()


def _is_static(annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    return annotation in _OPTIONS or origin is typing.Literal or bool(parts and all(map(_is_static, parts)))


def _of_numpy(x: Any) -> int:
    if x.dtype in _EXACT_DTYPES:
        return EXACT
    fits = 0 < x.size <= MOST_ROUNDED and (x.dtype == np.float64 or (x.dtype == np.int64 and abs(x).max() < 2**31))
    return ROUNDED if fits else OTHER


def _of_parameters(params: Replaceable) -> int:
    """Only data are checked before they are rounded."""
    return OTHER if OTHER in map(_kind, vars(params).values()) else EXACT


@functools.cache
def _judge(kind: Any) -> int | Callable[[Any], int]:
    """The verdict on all values of a type, or the function that gives it for each. Cached, since every call asks."""
    if kind is np.ndarray or issubclass(kind, np.generic):
        return _of_numpy
    if issubclass(kind, Replaceable) and kind.__module__.startswith("jaxinfer."):
        return _of_parameters
    if kind is tuple:
        return lambda option: EXACT if len(option) < 16 and {*map(type, option)} <= {str, int} else OTHER
    is_array = issubclass(kind, jax.Array) and not issubclass(kind, jax.core.Tracer)
    return EXACT if is_array or kind in _OPTIONS else OTHER


def _kind(x: Any) -> int:
    judge = _judge(x.__class__)
    return judge if isinstance(judge, int) else judge(x)


def compiled_whole[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The same function, compiled where its arguments allow. Those that are annotated as options are static."""
    parameters = inspect.signature(function).parameters

    def build(narrowed: bool) -> Any:
        @functools.wraps(function)
        def whole(*args: P.args, **kwargs: P.kwargs) -> tuple[R | None, Any]:
            if shards.mesh_of((args, kwargs)) or not jax.sharding.get_abstract_mesh().empty:
                return None, None
            try:
                with values.noting(assumptions := values.Assumptions(narrowed)):
                    return function(*args, **kwargs), functools.reduce(operator.and_, assumptions.conditions, True)
            except values.NeededError:
                return None, None

        return jax.jit(whole, static_argnames=[name for name, p in parameters.items() if _is_static(p.annotation)])

    programs = {EXACT: build(False), ROUNDED: build(True)}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        kind = max(map(_kind, (*args, *kwargs.values())), default=OTHER)
        if kind != OTHER and get_opaque_trace_state() == _OUTSIDE_TRACES:
            try:
                result, fine = programs[kind](*args, **kwargs)
            except (TypeError, ValueError, OverflowError):
                fine = None  # Python says what is wrong in the user's terms
            if fine is not None and np.asarray(fine):
                return result
        return function(*args, **kwargs)

    return call
