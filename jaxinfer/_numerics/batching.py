"""Batches of independent problems. Every leaf has a leading batch axis, of length one if the problems share it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import device, shards
from jaxinfer._numerics.loops import Outputs


def batch_size(tree: Any) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(tree))


def absorb_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `jax.vmap` lengthen the batch of `function`, which thus keeps its own layout and its real branches.

    Each device runs it on its own part of the batch, tuned to its platform. The result can be differentiated only
    through an enclosing `jax.custom_jvp`.
    """
    local = jax.custom_batching.custom_vmap(lambda *args: device.specialized(function, *args))
    wrapped = functools.partial(shards.each, local)

    @local.def_vmap
    def rule(outer: int, mapped: list[Any], *args: Any) -> tuple[Any, Any]:
        args = jax.tree.map(lambda x, is_mapped: x if is_mapped else x[None], args, tuple(mapped))
        inner = max(leaf.shape[1] for leaf in jax.tree.leaves(args))

        def merge(x: Array) -> Array:
            if x.shape[:2] == (1, 1):
                return x[0]
            return jnp.broadcast_to(x, (outer, inner, *x.shape[2:])).reshape(outer * inner, *x.shape[2:])

        with shards.unmapped(args):
            outputs = wrapped(*jax.tree.map(merge, args))
        outputs = jax.tree.map(lambda x: x.reshape(outer, inner, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped


def spread(outputs: Outputs, size: int) -> Outputs:
    """Give shared outputs the whole batch axis."""
    return {name: jnp.broadcast_to(x, (size, *x.shape[1:])) for name, x in outputs.items()}


def steps_from(x: Array, starts: Array, count: int) -> Array:
    """`count` steps of each sequence in `(B or 1, T, ...)`, from its own start. A sharded batch stays so."""
    index = (starts[:, None] + jnp.arange(count)).reshape(len(starts), count, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, index, 1, mode="clip")


def map_blocks(function: Callable[..., Outputs], args: tuple[Any, ...], limit: int) -> Outputs:
    """Apply `function` to blocks of at most `limit` problems, so that its working set stays in the cache.

    An output that is shared within a block of several problems must be the same in all blocks, and stays shared.
    """
    total = batch_size(args)
    if total <= limit:
        return function(*args)
    count = -(-total // limit)
    size = min(limit, -(-total // count // 16) * 16)
    function = jax.jit(function)  # traced once, for the shapes and for the loop

    def block(start: Array | int) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, size), args)

    def fill(i: Array, outputs: Outputs) -> Outputs:
        # The last block is clamped to the end and overlaps its neighbour, so nothing is padded.
        results = function(*block(i * size))
        return {name: lax.dynamic_update_slice_in_dim(x, results[name], i * size, 0) for name, x in outputs.items()}

    shapes = function.eval_shape(*block(0))
    outputs = {name: jnp.zeros((total if len(x) == size else 1, *x.shape[1:]), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(0, count, fill, outputs)


@jax.custom_batching.custom_vmap
def everywhere(flags: Array) -> Array:
    """`flags.all()`, over any enclosing `vmap` too, so that a `lax.cond` on it runs one branch and not both."""
    return flags.all()


everywhere.def_vmap(lambda _, __, flags: (everywhere(flags), False))


def branch[Result](
    gaps: bool | None, missing: Array, complete: Callable[[], Result], incomplete: Callable[[], Result]
) -> Result:
    """`incomplete()` if anything is `missing`, and else `complete()`. If `gaps` is known, only one is compiled."""
    if gaps is None:
        # Without the checkpoint, a gradient would fill with zeros all that the branch not taken would have saved.
        return lax.cond(everywhere(~missing), complete, jax.checkpoint(incomplete))
    return incomplete() if gaps else complete()
