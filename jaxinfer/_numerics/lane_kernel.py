"""A whole loop over time as one GPU kernel, in which each thread takes one lane through every step.

XLA launches several kernels for each step and passes the state through memory. Here it stays in registers.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import device, loops
from jaxinfer._numerics.entrywise import entrywise, objects

# The threads of a block, which Mosaic GPU fixes.
WIDTH = 128
# Less work does not repay the seconds that a kernel takes to compile.
FEWEST_STEPS = 2**17


def suits(dtype: Any, steps: int) -> bool:
    """Whether to use a kernel for so many steps, counting those of all sequences."""
    return device.runs_kernels() and dtype == np.float32 and steps >= FEWEST_STEPS


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], start: Any, inputs: Any, reverse: bool = False, axes: int = 1
) -> tuple[Any, Any]:
    """`loops.scan` for a step that suits `entrywise`. The last `axes` of every array are lanes, which never mix."""
    from jax.experimental import pallas  # imported late, because that takes a second
    from jax.experimental.pallas import mosaic_gpu

    given = jax.tree.map(lambda x: x[None], start), inputs
    lanes = np.broadcast_shapes(*(x.shape[-axes:] for x in jax.tree.leaves(given)))
    length, blocks = max(map(len, jax.tree.leaves(inputs))), -(-math.prod(lanes) // WIDTH)
    last, outputs = jax.eval_shape(lambda: loops.scan(step, start, inputs, reverse))
    wanted = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), last), outputs

    def lane(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[1:-axes] + (1,) * axes, x.dtype)

    def packed(x: Any) -> jax.ShapeDtypeStruct:
        """`(steps, entries, threads)`. What all lanes share has one block, which every block reads or writes."""
        shape = (x.shape[0], lane(x).size, WIDTH * (blocks if math.prod(x.shape[-axes:]) > 1 else 1))
        return jax.ShapeDtypeStruct(shape, np.int32 if x.dtype == bool else x.dtype)

    def pack(x: Array) -> Array:
        like = packed(x)
        x = jnp.broadcast_to(x, x.shape[:-axes] + lanes) if math.prod(x.shape[-axes:]) > 1 else x
        x = x.reshape(*like.shape[:2], -1).astype(like.dtype)
        spare = like.shape[2] - x.shape[2]
        return jnp.broadcast_to(x, like.shape) if x.shape[2] == 1 else jnp.pad(x, [(0, 0), (0, 0), (0, spare)])

    def unpack(x: Array, like: Any) -> Array:
        own = lanes if math.prod(like.shape[-axes:]) > 1 else (1,) * axes
        x = x[..., : math.prod(own)].reshape(like.shape[:-axes] + own).astype(like.dtype)
        return lax.slice(x, (0,) * x.ndim, like.shape)

    by_entry = entrywise(step, *jax.tree.map(lane, given))

    def kernel(*refs: Any) -> None:
        count, block = len(jax.tree.leaves(given)), lax.axis_index("block")
        sources = jax.tree.unflatten(jax.tree.structure(given), refs[:count])
        sinks = jax.tree.unflatten(jax.tree.structure(wanted), refs[count:])
        layout = mosaic_gpu.Layout.WG_STRIDED((WIDTH,), vec_size=1)

        def place(ref: Any, t: Any, entry: int) -> tuple[Any, ...]:
            return t, entry, pallas.ds(block * WIDTH if ref.shape[2] > WIDTH else 0, WIDTH)

        def read(ref: Any, like: Any, t: Any) -> np.ndarray:
            rows = (ref.at[place(ref, t, i)] for i in range(ref.shape[1]))
            values = (mosaic_gpu.load(row, layout=layout, optimized=False) for row in rows)
            return objects((x != 0 if like.dtype == bool else x for x in values), lane(like).shape)

        def spread(x: Any) -> Array:
            return mosaic_gpu.layout_cast(jnp.broadcast_to(x, (WIDTH,)), layout)

        def write(refs: Any, values: Any, t: Any) -> None:
            for ref, entries in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
                for i, x in enumerate(entries.flat):
                    ref[place(ref, t, i)] = spread(x).astype(ref.dtype)

        first, fixed = jax.tree.map(lambda ref, like: read(ref, like, 0), sources, given)

        def as_lists(state: Any) -> list[list[Array]]:
            return [[spread(x) for x in entries.flat] for entries in jax.tree.leaves(state)]

        def as_state(lists: list[list[Array]]) -> Any:
            likes, structure = jax.tree.flatten(first)
            return jax.tree.unflatten(structure, [objects(x, like.shape) for x, like in zip(lists, likes, strict=True)])

        def advance(i: Array, lists: list[list[Array]]) -> list[list[Array]]:
            t = length - 1 - i if reverse else i
            now = jax.tree.map(lambda ref, x, old: read(ref, x, t) if len(x) > 1 else old, sources[1], inputs, fixed)
            state, results = by_entry(as_state(lists), now)
            write(sinks[1], results, t)
            return as_lists(state)

        write(sinks[0], as_state(lax.fori_loop(np.int32(0), np.int32(length), advance, as_lists(first))), 0)

    results = mosaic_gpu.kernel(
        kernel,
        out_type=[packed(x) for x in jax.tree.leaves(wanted)],
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=mosaic_gpu.CompilerParams(lowering_semantics=mosaic_gpu.LoweringSemantics.Lane),
    )(*map(pack, jax.tree.leaves(given)))
    last, outputs = jax.tree.map(unpack, jax.tree.unflatten(jax.tree.structure(wanted), results), wanted)
    return jax.tree.map(lambda x: x[0], last), outputs
