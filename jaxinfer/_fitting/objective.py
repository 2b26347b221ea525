"""A user's function and its arguments, split into what is compiled and what is passed to the compiled code."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxinfer import _inputs
from jaxinfer._fitting.free import Constrain, is_listed, lay_out
from jaxinfer._fitting.gradient import batch_rows
from jaxinfer._numerics.compile import compiled


@dataclasses.dataclass(frozen=True)
class _ByIdentity:
    """Makes a callable that cannot be hashed, such as a module that holds arrays, a static argument."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    identity: int

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def as_static(name: str, function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise ValueError(f"{name} must be a function, but got {type(function).__name__}")
    try:
        hash(function)
    except TypeError:
        return _ByIdentity(function, id(function))
    return function


def as_scalar(name: str, result: Any, hint: str) -> Array:
    """What the user's function `name` returned, checked."""
    if not isinstance(result, jax.Array | np.ndarray | np.generic | float):
        raise ValueError(f"{name} must return a scalar, but returned a {type(result).__name__}")
    if jnp.shape(result) != ():
        raise ValueError(f"{name} must return a scalar, but returned shape {jnp.shape(result)}; {hint}")
    if not jnp.issubdtype(jnp.result_type(result), jnp.floating):
        raise ValueError(f"{name} must return a real float, but returned {jnp.result_type(result)}")
    return jnp.asarray(result)


class Data(NamedTuple):
    """All that the value of an `Objective` depends on, beside the free coordinates."""

    constrain: Constrain
    arrays: list[Any]  # of the arguments
    captured: dict[Any, list[Any]]  # by the function from an enclosing trace, for each set of `_shapes`


def _shapes(arrays: list[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(np.shape(x) for x in arrays)


@dataclasses.dataclass(frozen=True)
class Objective:
    """Equal functions with arguments of the same structure compare equal, and so are compiled once."""

    function: Callable[..., Any]
    structure: Any  # of the arguments
    statics: tuple[Any, ...]  # their leaves, with `None` for the arrays
    jaxprs: tuple[tuple[Any, Any], ...] = ()  # by `_shapes`; they stand in for a function that captures traced values

    def at(self, params: Any, data: Data) -> Array:
        if self.jaxprs:
            shapes, leaves = _shapes(data.arrays), jax.tree.leaves((params, data.arrays))
            return jax.core.eval_jaxpr(dict(self.jaxprs)[shapes], data.captured[shapes], *leaves)[0]
        arrays = iter(data.arrays)
        args = jax.tree.unflatten(self.structure, [next(arrays) if x is None else x[1] for x in self.statics])
        return as_scalar("loss_fn", self.function(params, *args), "take its sum or mean")

    def __call__(self, free: Any, data: Data) -> Array:
        return self.at(data.constrain._each("value", free), data).astype(jax.tree.leaves(free)[0].dtype)

    def flat(self, data: Data) -> tuple[Array, Callable[[Array], Any], Callable[[Array], Array]]:
        """The anchor's coordinates as one vector, the map back from such vectors, and the loss of them."""
        vector, unravel = ravel_pytree(data.constrain._each("free"))
        return vector, unravel, lambda x: self(unravel(x), data)


@compiled("objective")
def loss_at(objective: Objective, params: Any, data: Data) -> Array:
    return objective.at(params, data)


@functools.partial(jax.make_jaxpr, static_argnums=0)
def _trace(objective: Objective, params: Any, arrays: list[Any]) -> Array:
    unused: Any = None
    return loss_at(objective, params, Data(unused, arrays, {}))


def _is_array(x: Any) -> bool:
    """Python's integers are static, so that they may be sizes."""
    return (
        hasattr(x, "__array__")
        or isinstance(x, jax.Array | list)
        or (isinstance(x, numbers.Real) and not isinstance(x, int))
    )


def prepare(
    loss_fn: Any,
    params: Any,
    args: tuple[Any, ...],
    frozen: str | Iterable[str],
    singular: bool = False,
    batch_size: int | None = None,
) -> tuple[Objective, Data]:
    """Check the arguments of `minimize` or `laplace`."""
    function = as_static("loss_fn", loss_fn)
    leaves, structure = jax.tree.flatten(args, is_listed)
    given = [x for x in leaves if _is_array(x)]
    arrays = [x if isinstance(x, jax.Array | float) else _inputs.as_array("args", x) for x in given]
    floats = [x for x, array in zip(given, arrays, strict=True) if jnp.issubdtype(jnp.result_type(array), jnp.floating)]
    constrain = lay_out(params, frozen, floats, singular)
    dtype = next(x.dtype for x, chart in zip(constrain.anchors, constrain.charts, strict=True) if chart)
    for i, x in enumerate(arrays):
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and dtype == np.float32:
            _inputs.check_variation("args", x)
            arrays[i] = _inputs.cast(x, dtype)
    statics = tuple(None if _is_array(x) else (type(x), x) for x in leaves)
    objective, data = Objective(function, structure, statics), Data(constrain, arrays, {})
    shapes = [arrays]
    if batch_size is not None:
        shapes.append(in_batch(data, np.zeros(batch_rows(count_rows(data), batch_size), int)).arrays)

    # Derivative rules and the driver see only arguments, so traced values that the function captures become ones.
    traces = {_shapes(arrays): _trace(objective, anchor_of(data), arrays) for arrays in shapes}
    captured = {shapes: list(traced.consts) for shapes, traced in traces.items()}
    if not _inputs.is_traced(captured):
        return objective, data
    jaxprs = tuple((shapes, traced.jaxpr) for shapes, traced in traces.items())
    return dataclasses.replace(objective, jaxprs=jaxprs), data._replace(captured=captured)


def count_rows(data: Data) -> int:
    counts = {len(x) for x in data.arrays if np.ndim(x)}
    if len(counts) != 1:
        raise ValueError(
            "batch_size needs args whose arrays all have the rows as their first axis, but got the shapes "
            f"{list(_shapes(data.arrays))}; let loss_fn capture any others"
        )
    return counts.pop()


def in_batch(data: Data, rows: Any) -> Data:
    return data._replace(arrays=[x[rows] if np.ndim(x) else x for x in data.arrays])


def anchor_of(data: Data) -> Any:
    """The parameters as they were given, after conversion."""
    return jax.tree.unflatten(data.constrain.structure, data.constrain.anchors)
