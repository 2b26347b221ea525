"""Lets public functions take arrays on any kind of mesh. Inside them, all mesh axes are automatic."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec, reshard, use_abstract_mesh

from jaxinfer._numerics import shards


def _spec(x: Array) -> PartitionSpec:
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return getattr(sharding, "spec", PartitionSpec())


def _items(arrays: list[Array], mesh: AbstractMesh) -> tuple[int | None, tuple[str, ...] | None]:
    """How many items are sharded, and over which axes; `None` for what a trace hides."""
    for x in arrays:
        if names := (*_spec(x), None)[0]:
            return len(x), names if isinstance(names, tuple) else (names,)
    hidden = any(isinstance(x, jax.core.Tracer) for x in arrays) and mesh.auto_axes
    return None, None if hidden else ()


def _place(x: Array, mesh: AbstractMesh, spec: PartitionSpec) -> Array:
    if isinstance(x, jax.core.Tracer) or not isinstance(x.sharding, NamedSharding):
        return reshard(x, PartitionSpec(*(_explicit(names, mesh) for names in spec)))
    return jax.device_put(x, NamedSharding(x.sharding.mesh.update(axis_types=mesh.axis_types), spec))


def _explicit(names: Any, mesh: AbstractMesh) -> tuple[str, ...] | None:
    names = names if isinstance(names, tuple) else (names,)
    return tuple(name for name in names if name in mesh.explicit_axes) or None


def on_any_mesh[**P, R](function: Callable[P, R], *, per_item: bool = True) -> Callable[P, R]:
    """Decorates a public function. Results that lead with the axis of the items are sharded as those are."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        ambient = jax.sharding.get_abstract_mesh()
        leaves, structure = jax.tree.flatten((args, kwargs))
        mesh = shards.mesh_of(arrays := [x for x in leaves if isinstance(x, Array)]) or ambient
        if mesh.empty or mesh.manual_axes:
            return function(*args, **kwargs)
        count, axes = _items(arrays, mesh)
        if not mesh.explicit_axes:
            with shards.item_axes(axes if axes or shards.item_axes.value is None else shards.item_axes.value):
                return function(*args, **kwargs)

        def release(x: Any) -> Any:
            moves = isinstance(x, jax.core.Tracer) or (isinstance(x, Array) and shards.mesh_of(x))
            return _place(x, automatic, _spec(x)) if moves else x

        def restore(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            return _place(x, mesh, PartitionSpec(axes) if per_item and x.shape[:1] == (count,) else PartitionSpec())

        automatic = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Auto))
        with use_abstract_mesh(automatic), shards.item_axes(axes):
            positional, named = jax.tree.unflatten(structure, map(release, leaves))
            results = function(*positional, **named)
        with use_abstract_mesh(mesh):
            return jax.tree.map(restore, results)

    return wrapped


def pooling[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """The same for a function whose results, such as parameters, belong to no single item. Each device has them all."""
    return on_any_mesh(function, per_item=False)
