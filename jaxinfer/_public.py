"""The decorators of public functions, which let them take arrays on any kind of mesh, and check the place of a key.

Inside such a function, all mesh axes are automatic. Without a mesh, `_plain` compiles it whole.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, reshard, use_abstract_mesh

from jaxinfer import _inputs
from jaxinfer._numerics import shards
from jaxinfer._plain import compiled_whole


def _spec(x: Array) -> PartitionSpec:
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return getattr(sharding, "spec", PartitionSpec())


def _items(arrays: list[Array], mesh: AbstractMesh) -> tuple[int | None, tuple[str, ...] | None]:
    """How many items are sharded, and over which axes; `None` for what a trace hides."""
    for x in arrays:
        if names := (*_spec(x), None)[0]:
            return len(x), names if isinstance(names, tuple) else (names,)
    # Data are taken to be sharded along their first axis, which under `vmap` is the mapped one.
    is_mapped = getattr(max(arrays, key=np.size, default=None), "batch_dim", None) is not None
    return None, None if mesh.auto_axes and _inputs.is_tracer(arrays) and not is_mapped else ()


def _has_place(x: Any) -> bool:
    """A concrete array without a mesh suits any."""
    return isinstance(x, jax.core.Tracer) or (isinstance(x, Array) and isinstance(x.sharding, NamedSharding))


def _place(x: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    if isinstance(x, jax.core.Tracer):
        return reshard(x, _explicit(spec, mesh))
    return jax.device_put(x, NamedSharding(x.sharding.mesh.update(axis_types=mesh.axis_types), spec))


def _explicit(spec: PartitionSpec, mesh: AbstractMesh) -> PartitionSpec:
    """Only explicit axes are part of a traced array's type."""
    groups = (names if isinstance(names, tuple) else (names,) for names in spec)
    return PartitionSpec(*(tuple(name for name in names if name in mesh.explicit_axes) or None for names in groups))


def _check_key_place(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Before Python can blame some other argument for a key that is missing or not wanted."""
    first = next(iter(signature.parameters))
    if first == "key" and (args or "key" in kwargs):
        _inputs.check_key(args[0] if args else kwargs["key"], "; the key is the first argument")
    elif args and _inputs.is_key(args[0]):
        remedy = "pass it as key=" if "key" in signature.parameters else "this function draws nothing, so leave it out"
        raise ValueError(f"the first argument must be {first}, but got a random key; {remedy}")


def _with_meshes[**P, R](function: Callable[P, R], *, per_item: bool) -> Callable[P, R]:
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        _check_key_place(signature, args, kwargs)
        ambient = jax.sharding.get_abstract_mesh()
        leaves, structure = jax.tree.flatten((args, kwargs), lambda x: isinstance(x, Iterator))
        mesh = shards.mesh_of(arrays := [x for x in leaves if isinstance(x, Array)]) or ambient
        if mesh.empty or mesh.manual_axes:
            return function(*args, **kwargs)
        count, axes = _items(arrays, mesh)
        if not mesh.explicit_axes:
            with shards.item_axes(axes if axes or shards.item_axes.value is None else shards.item_axes.value):
                return function(*args, **kwargs)

        def release(x: Any) -> Any:
            return _place(x, automatic, _spec(x)) if _has_place(x) else x

        def restore(x: Any) -> Any:
            if not _has_place(x):
                return x
            return _place(x, mesh, PartitionSpec(axes) if per_item and x.shape[:1] == (count,) else PartitionSpec())

        automatic = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        with use_abstract_mesh(automatic), shards.item_axes(axes):
            positional, named = jax.tree.unflatten(structure, map(release, leaves))
            results = function(*positional, **named)
        with use_abstract_mesh(mesh):
            return jax.tree.map(restore, results)

    return wrapped


def on_any_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a public function. Results that lead with the axis of the items are sharded as those are."""
    return compiled_whole(_with_meshes(function, per_item=True))


def pooling[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The same for a function whose results, such as parameters, belong to no single item. Each device has them all."""
    return compiled_whole(_with_meshes(function, per_item=False))


def pooling_in_python[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The same for one that always needs the values of its data, or returns to Python between steps."""
    return _with_meshes(function, per_item=False)
