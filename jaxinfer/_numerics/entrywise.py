"""Runs a function of small arrays one entry at a time, so that it holds nothing but arithmetic on single values.

An array becomes a NumPy array of objects. Each is a constant, or a JAX value that may stand for many lanes. Moving
entries about then costs nothing, and work on known zeros and ones is skipped.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

# What the operations do to constants.
_FOLDED: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
} | {"and": operator.and_, "or": operator.or_, "not": np.invert, "max": np.maximum, "min": np.minimum}
_REDUCERS = {"reduce_sum": lax.add_p, "reduce_and": lax.and_p, "reduce_or": lax.or_p, "reduce_max": lax.max_p}
_HINTS = {"optimization_barrier", "layout_constraint", "stop_gradient", "copy"}


def objects(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """An array of the values, which NumPy does not look into."""
    return np.fromiter(values, object).reshape(shape)


def _constant(x: Any, dtype: Any) -> np.ndarray:
    return objects(np.asarray(x, dtype).flat, np.shape(x))


def _is(value: Any, number: int) -> bool:
    return not isinstance(value, Array) and value == number


def _apply(primitive: Any, params: dict[str, Any], *args: Any) -> Any:
    """An elementwise operation on single entries."""
    name, known = primitive.name, [not isinstance(x, Array) for x in args]
    if all(known) and name in _FOLDED:
        return _FOLDED[name](*args)
    if all(known) and name == "convert_element_type":
        return args[0].astype(params["new_dtype"])
    if name == "select_n" and (known[0] or (all(known[1:]) and args[1] == args[2])):
        return args[1 + (known[0] and int(args[0]))]
    if name in ("add", "mul", "and", "or"):
        neutral, absorbing = {"add": (0, None), "mul": (1, 0), "and": (1, 0), "or": (0, 1)}[name]
        for a, b in (args, args[::-1]):
            if _is(a, neutral):
                return b
            if absorbing is not None and _is(a, absorbing):
                return a
    if name == "sub" and _is(args[1], 0):
        return args[0]
    shape = max(np.shape(x) for x in args)
    return primitive.bind(*(x if np.shape(x) == shape else lax.broadcast(x, shape) for x in args), **params)


def _pad(x: np.ndarray, fill: np.ndarray, padding_config: Any) -> np.ndarray:
    result = np.broadcast_to(fill, [low + n + high for n, (low, high, _) in zip(x.shape, padding_config, strict=True)])
    result = result.copy()
    result[tuple(slice(low, low + n) for n, (low, _, _) in zip(x.shape, padding_config, strict=True))] = x
    return result


def _reduce(x: np.ndarray, axes: tuple[int, ...], combine: Callable[[np.ndarray, np.ndarray], Any]) -> np.ndarray:
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return functools.reduce(combine, np.moveaxis(x, axes, range(len(axes))).reshape(-1, 1, *kept))


def _each(primitive: Any, params: dict[str, Any], *args: np.ndarray) -> np.ndarray:
    together = np.broadcast(*args)
    return objects((_apply(primitive, params, *entries) for entries in together), together.shape)


def _step(equation: Any, *args: np.ndarray) -> list[np.ndarray]:
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    match name:
        case "jit" | "custom_jvp_call":
            inner = params["jaxpr" if name == "jit" else "call_jaxpr"]
            return _evaluate(inner.jaxpr, inner.consts, args)
        case _ if name in _HINTS:
            return list(args)
        case "iota":
            value = _constant(np.indices(result.shape)[params["dimension"]], result.dtype)
        case "broadcast_in_dim":
            new = [axis for axis in range(result.ndim) if axis not in params["broadcast_dimensions"]]
            value = np.broadcast_to(np.expand_dims(args[0], new), result.shape)
        case "reshape" | "squeeze":
            value = args[0]
        case "transpose":
            value = args[0].transpose(params["permutation"])
        case "concatenate":
            value = np.concatenate(args, params["dimension"])
        case "pad":
            value = _pad(*args, **params)
        case "slice":
            value = args[0][tuple(map(slice, params["start_indices"], params["limit_indices"]))]
        case "dynamic_slice":
            value = args[0][tuple(slice(i[()], i[()] + n) for i, n in zip(args[1:], result.shape, strict=True))]
        case "reduce":
            value = _reduce(args[0], params["dimensions"], lambda *x: _evaluate(params["jaxpr"], (), x)[0])
        case _ if name in _REDUCERS:
            value = _reduce(args[0], params["axes"], functools.partial(_each, _REDUCERS[name], {}))
        case _:
            return [_each(equation.primitive, params, *args)]
    return [value.reshape(result.shape)]


def _evaluate(jaxpr: Any, consts: Any, args: Any) -> list[np.ndarray]:
    values = {name: _constant(x, name.aval.dtype) for name, x in zip(jaxpr.constvars, consts, strict=True)}
    values |= dict(zip(jaxpr.invars, args, strict=True))

    def read(name: Any) -> np.ndarray:
        return values[name] if isinstance(name, Var) else _constant(name.val, name.aval.dtype)

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _step(equation, *map(read, equation.invars)), strict=True))
    return [read(name) for name in jaxpr.outvars]


def entrywise(function: Callable[..., Any], *shapes: Any) -> Callable[..., Any]:
    """`function` for pytrees of `objects` with the given shapes. It must hold no loop and no library call."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    structure = jax.tree.structure(results)
    return lambda *args: jax.tree.unflatten(structure, _evaluate(traced.jaxpr, traced.consts, jax.tree.leaves(args)))
