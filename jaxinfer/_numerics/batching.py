"""Batches of independent problems. Every leaf has a leading batch axis, of length one if the problems share it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics.loops import zeros


def batch_size(tree: Any) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(tree))


def absorb_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `jax.vmap` lengthen the batch of `function`, which thus keeps its own layout and its real branches.

    The result can be differentiated only through an enclosing `jax.custom_jvp`.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(outer: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        args = jax.tree.map(lambda x, is_mapped: x if is_mapped else x[None], args, tuple(mapped))
        inner = max(leaf.shape[1] for leaf in jax.tree.leaves(args))

        def merge(x: Array) -> Array:
            if x.shape[:2] == (1, 1):
                return x[0]
            return jnp.broadcast_to(x, (outer, inner, *x.shape[2:])).reshape(outer * inner, *x.shape[2:])

        outputs = jax.tree.map(lambda x: x.reshape(outer, inner, *x.shape[1:]), wrapped(*jax.tree.map(merge, args)))
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped


def map_blocks(function: Callable[..., Any], args: tuple[Any, ...], limit: int) -> Any:
    """Apply `function` to blocks of at most `limit` problems, so that its working set stays in the cache."""
    total = batch_size(args)
    if total <= limit:
        return function(*args)
    count = -(-total // limit)
    size = min(limit, -(-total // count // 16) * 16)
    function = jax.jit(function)  # traced once, for the shapes and for the loop

    def block(start: Array | int) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, size), args)

    def fill(i: Array, outputs: Any) -> Any:
        # The last block is clamped to the end and overlaps its neighbour, so nothing is padded.
        results = function(*block(i * size))
        return jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, i * size, 0), outputs, results)

    shapes = jax.tree.map(lambda x: x.update(shape=(total, *x.shape[1:])), function.eval_shape(*block(0)))
    return lax.fori_loop(0, count, fill, zeros(shapes))
