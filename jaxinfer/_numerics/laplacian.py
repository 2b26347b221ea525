"""The Laplacian of a scalar function in one forward pass.

Each intermediate value carries its `D` partial derivatives and its own Laplacian. That is half the work of the
Hessian's diagonal, and the partial derivatives that no later curvature needs are never computed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

# Calls that are worth entering or crossing. A loop is cheaper in reverse mode, and a custom reverse rule needs it.
_CALLS = {"jit", "custom_jvp_call"}
# Operations with an infinite slope at the edge of their domain.
_STEEP = {"sqrt", "rsqrt", "cbrt", "pow", "log", "asin", "acos", "acosh"}
# An operation that is missing here only takes longer.
_ENTRYWISE = {
    *_CALLS,
    *_STEEP,
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "integer_pow", "square"),
    *("exp", "expm1", "log1p", "logistic", "tanh", "sinh", "cosh", "sin", "cos", "erf", "erfc", "lgamma"),
    *("eq", "ne", "lt", "le", "gt", "ge", "select_n", "convert_element_type"),
}


class _Varying(NamedTuple):
    value: Array
    partials: Array  # with a leading axis of D
    laplacian: Array


def _nested(step: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield step
    for body in core.jaxprs_in_params(step.params):
        for inner in body.eqns:
            yield from _nested(inner)


def _is_entrywise(step: core.JaxprEqn, inputs: list[Any]) -> bool:
    """Whether each entry of the result depends on just that entry of one real varying input."""
    first, *others = (x.value for x in inputs if isinstance(x, _Varying))
    fills = all(getattr(x.aval, "shape", None) == first.shape for x in step.outvars)
    named = all(inner.primitive.name in _ENTRYWISE or _spreads_scalar(inner) for inner in _nested(step))
    return not others and fills and named and jnp.isrealobj(first)


def _spreads_scalar(step: core.JaxprEqn) -> bool:
    return step.primitive.name == "broadcast_in_dim" and not step.params["broadcast_dimensions"]


def _apply(step: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    results = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return list(results) if step.primitive.multiple_results else [results]


def _chain_rule(step: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
    """For `y = g(x)`, `Δy = g'(x) Δx + Σ_j g''(x)[∂_j x, ∂_j x]`."""
    varying = {i: x for i, x in enumerate(inputs) if isinstance(x, _Varying)}
    values, partials, laplacians = ({i: x[part] for i, x in varying.items()} for part in range(3))

    def function(values: dict[int, Array]) -> list[Any]:
        return _apply(step, [values.get(i, x) for i, x in enumerate(inputs)])

    def slope(change: Any, at: Any = values) -> list[Any]:
        changes = jax.jvp(function, (at,), (change,))[1]
        return [None if x.dtype == jax.dtypes.float0 else x for x in changes]

    def curvature(change: Any, other: Any) -> list[Any]:
        return jax.jvp(lambda at: slope(change, at), (values,), (other,))[1]

    derivatives = [jax.vmap(slope)(partials), slope(laplacians)]
    if _is_entrywise(step, inputs):
        [(i, x)] = varying.items()
        squares = (x.partials * x.partials).sum(0)
        derivatives.append(curvature({i: jnp.ones_like(x.value)}, {i: squares}))
        if any(inner.primitive.name in _STEEP for inner in _nested(step)):
            # An entry that a mask made constant stays so, where the chain rule would multiply zero by infinity.
            constant = (squares == 0) & (x.laplacian == 0)
            derivatives = jax.tree.map(lambda y: jnp.where(constant & jnp.isnan(y), 0, y), derivatives)
    else:
        derivatives.append(jax.tree.map(lambda x: x.sum(0), jax.vmap(curvature)(partials, partials)))
    parts = zip(function(values), *derivatives, strict=True)
    return [y if bend is None else _Varying(y, slopes, carried + bend) for y, slopes, carried, bend in parts]


def _evaluate(program: Any, arguments: list[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(names: list[Any]) -> list[Any]:
        return [name.val if isinstance(name, core.Literal) else known[name] for name in names]

    for step in jaxpr.eqns:
        inputs = read(step.invars)
        if not any(isinstance(x, _Varying) for x in inputs):
            results = _apply(step, inputs)
        elif step.primitive.name == "jit" and not _is_entrywise(step, inputs):
            results = _evaluate(step.params["jaxpr"], inputs)
        else:
            results = _chain_rule(step, inputs)
        known.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def forward_laplacian(function: Callable[[Array], Array], point: Array) -> Array | None:
    """The trace of the Hessian at a `(D,)` point, or `None` for a function that is better left to reverse mode."""
    program = jax.make_jaxpr(function)(point)
    steps = [inner for step in program.eqns for inner in _nested(step)]
    if any(step.primitive.name not in _CALLS and any(core.jaxprs_in_params(step.params)) for step in steps):
        return None
    [result] = _evaluate(program, [_Varying(point, jnp.eye(len(point), dtype=point.dtype), jnp.zeros_like(point))])
    return result.laplacian if isinstance(result, _Varying) else jnp.zeros_like(result)
