"""Work on rows or sequences that are spread over a mesh of devices.

XLA divides elementwise work and sums by itself. It would gather the data for a loop over blocks or a library call, so
those go through `each` or `total`, which run them on each device's own items.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

# The mesh axes that carry the items, or `None` if that is not known and all are taken to.
item_axes = jax.make_user_context(None)


def spans_processes(tree: Any) -> bool:
    """Of concrete arrays."""
    return any(isinstance(x, Array) and not x.is_fully_addressable for x in jax.tree.leaves(tree))


def mesh_of(tree: Any) -> AbstractMesh | None:
    """That of the first array which has one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, Array))
    return next((mesh for mesh in meshes if not mesh.empty), None)


@contextlib.contextmanager
def unmapped(arrays: Any) -> Iterator[None]:
    """For a `vmap` rule, in which the mapped axis holds the items, and may be sharded over any axes of the mesh."""
    if (mesh := mesh_of(arrays)) is None:
        yield
        return
    # JAX reserves the explicit mesh axes of a `vmap`, and has no public way to release those made automatic since.
    with item_axes(None), jax._src.core.remove_explicit_mesh_axis_names(mesh.axis_names):
        yield


def _split(arrays: Any, items: int) -> tuple[Any, tuple[str, ...]]:
    """The mesh, and as many of the axes for items as divide them evenly."""
    mesh = mesh_of(arrays)
    axes: list[str] = []
    if mesh is None or AxisType.Manual in (*mesh.axis_types, *jax.sharding.get_abstract_mesh().axis_types):
        return mesh, ()
    for name in mesh.axis_names if item_axes.value is None else item_axes.value:
        if mesh.shape[name] > 1 and items % math.prod(mesh.shape[axis] for axis in (*axes, name)) == 0:
            axes.append(name)
    return mesh, tuple(axes)


def _count(arrays: Any, axis: int) -> int:
    return max(x.shape[axis] for x in jax.tree.leaves(arrays))


def number(arrays: Any, axis: int = 0) -> int:
    """Into how many parts the items along `axis` are divided."""
    mesh, axes = _split(arrays, _count(arrays, axis))
    return math.prod(mesh.shape[name] for name in axes)


def _map(function: Callable[..., Any], arrays: Any, axis: int, joined: int | None) -> Any:
    mesh, axes = _split(arrays, _count(arrays, axis))

    def along(place: int) -> PartitionSpec:
        return PartitionSpec(*[None] * place, axes)

    inputs = jax.tree.map(lambda x: along(axis % x.ndim) if x.shape[axis] > 1 else PartitionSpec(), arrays)
    outputs = PartitionSpec() if joined is None else along(joined)
    body = functools.partial(function, axes)
    return jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)(*arrays)


def each(function: Callable[..., Any], *arrays: Any, axis: int = 0, joined: int = 0) -> Any:
    """`function(*arrays)`, where items along `axis` do not interact. Results have them along `joined`.

    An array with one entry on that axis is shared by all items.
    """
    if number(arrays, axis) == 1:
        return function(*arrays)
    return _map(lambda _, *arrays: function(*arrays), arrays, axis, joined)


def total(function: Callable[..., Any], *arrays: Any, axis: int = 0) -> Any:
    """`function(*arrays)`, which is a sum over the items."""
    if number(arrays, axis) == 1:
        return function(*arrays)
    return _map(lambda axes, *arrays: lax.psum(function(*arrays), axes), arrays, axis, None)


def stacked(function: Callable[..., Any], *arrays: Any) -> Any:
    """The stacks of summaries that `function` gives for each part of the items, joined and on every device."""
    parts = number(arrays)

    def place(axes: tuple[str, ...], x: Array) -> Array:
        room = jnp.zeros((parts * len(x), *x.shape[1:]), x.dtype)
        return lax.psum(lax.dynamic_update_slice_in_dim(room, x, lax.axis_index(axes) * len(x), 0), axes)

    if parts == 1:
        return function(*arrays)
    return _map(lambda axes, *x: jax.tree.map(functools.partial(place, axes), function(*x)), arrays, 0, None)
