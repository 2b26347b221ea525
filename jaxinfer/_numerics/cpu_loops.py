"""Recursions on the CPU: settled results are reused, and small steps compile to one kernel.

Nothing here can be differentiated or vmapped. Inputs are as in `loops`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxinfer._numerics.loops import Recursion, select, zeros

# From JAX 0.12, a loop is no longer one kernel if two of its operations each see 256 KiB of arrays, even to take one
# row. So a fused loop runs on tiles of time in which no array is larger than this.
TILE_BYTES = 96 * 1024


def _fused_loop(function: Callable[..., Any], count: Array | int, *args: Any) -> Any:
    """Call `function(count, *args)`, a loop of `count` steps, compiled as one kernel instead of one per operation.

    XLA does this by itself only for loop bodies under about 1 KB, and the attribute is undocumented. On JAX 0.10 the
    function must close over no array, and hold no `dot`, sort, scatter or library reduction.
    """

    def using_every_argument(count: Array, *args: Any) -> Any:
        firsts = jnp.stack([x[(0,) * x.ndim] != 0 for x in jax.tree.leaves(args)])
        return function(jnp.minimum(count, count + firsts.sum(dtype=jnp.int32)), *args)  # the same count

    # JAX 0.10 aborts the process if optimisation leaves an argument unused, or replaces it by a constant.
    outputs = jax.jit(using_every_argument)(*lax.optimization_barrier((jnp.int32(count), *args)))
    return set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")


def _window(inputs: Any, start: Array | int, size: int) -> Any:
    return jax.tree.map(
        lambda x: x if len(x) in (1, size) else lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False),
        inputs,
    )


def _at(inputs: Any, t: Array | int) -> Any:
    return jax.tree.map(lambda x: x[0], _window(inputs, t, 1))


def _write(outputs: Any, values: Any, start: Array) -> Any:
    return jax.tree.map(
        lambda x, value: lax.dynamic_update_slice_in_dim(x, value, start, 0, allow_negative_indices=False),
        outputs,
        values,
    )


def _loop(step: Callable[..., tuple[Any, Any]], carry: Any, inputs: Any, shapes: Any, reverse: bool, fuse: bool) -> Any:
    """A scan of `step(carry, inputs, t)`, whose outputs have the given `shapes`."""
    length = max(len(x) for x in jax.tree.leaves(inputs))
    rows = jax.tree.leaves(shapes) + [x[0] for x in jax.tree.leaves(inputs) if len(x) > 1]
    widest = max(math.prod(x.shape) * x.dtype.itemsize for x in rows)
    tile = min(length, max(1, TILE_BYTES // widest)) if fuse else length

    def blank(size: int) -> Any:
        return zeros(jax.tree.map(lambda x: x.update(shape=(size, *x.shape)), shapes))

    def loop(count: Array | int, carry: Any, inputs: Any) -> tuple[Any, Any]:
        def body(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            t = tile - 1 - i if reverse else i
            carry, outputs = step(state[0], inputs, t)
            return carry, _write(state[1], jax.tree.map(lambda x: x[None], outputs), t)

        return lax.fori_loop(0, count, body, (carry, blank(tile)))

    run_tile = functools.partial(_fused_loop, loop) if fuse else loop
    if tile == length:
        return run_tile(length, carry, inputs)

    def next_tile(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        # The first tile is the short one, so that the second overwrites its unused rows.
        stop = (length - 1) % tile + 1 + i * tile
        done = jnp.maximum(stop - tile, 0)
        start = length - tile - done if reverse else done
        carry, outputs = run_tile(stop - done, state[0], _window(inputs, start, tile))
        return carry, _write(state[1], outputs, start)

    return lax.fori_loop(0, -(-length // tile), next_tile, (carry, blank(length)))


class _Watch(NamedTuple):
    state: Any
    result: Any
    anchor: Any  # an earlier state
    age: Array  # steps since the inputs last changed
    calm: Array  # steps for which the state has stayed beside the anchor


def run(
    recursion: Recursion, start: tuple[Any, Any], inputs: Any, repeats: Array | None, *, fuse: bool
) -> tuple[tuple[Any, Any], Any, Array | None]:
    """`loops.run_every_step`, reusing the slow result for as long as its state has settled and its inputs repeat.

    A slow approach looks settled from one step to the next long before it is. So the state must stay put for a
    quarter of the steps that it took to get there, within half a rounding error for each of them.

    Args:
        recursion: The steps.
        start: `(slow state, fast state)`.
        inputs: The inputs of all steps.
        repeats: `(T,)`, true where the slow step's inputs equal those of the step that ran just before; or `None`.
        fuse: Whether the steps are small enough for `_fused_loop`.

    Returns:
        The last states, the outputs, and if there are `repeats`, flags for the steps that reused a result.
    """
    slow, fast = jax.jit(recursion.slow), jax.jit(recursion.fast)  # traced once, for the shapes and for the loop
    first = _at(inputs, 0)
    result = zeros(slow.eval_shape(start[0], first)[1])
    shapes = fast.eval_shape(start[1], result, first)[1]

    def plain_step(states: tuple[Any, Any], inputs: Any, t: Array) -> tuple[Any, Any]:
        slow_state, result = slow(states[0], _at(inputs, t))
        fast_state, outputs = fast(states[1], result, _at(inputs, t))
        return (slow_state, fast_state), outputs

    if repeats is None:
        return *_loop(plain_step, start, inputs, shapes, recursion.reverse, fuse), None
    eps = jnp.finfo(jax.tree.leaves(start)[0].dtype).eps

    def step(carry: tuple[_Watch, Any], tile: tuple[Any, Array], t: Array) -> tuple[Any, Any]:
        (watch, fast_state), inputs, repeated = carry, tile[0], _at(tile[1], t)

        def refresh(watch: _Watch) -> _Watch:
            state, result = slow(watch.state, _at(inputs, t))
            age = jnp.where(repeated, watch.age + 1, 0)
            tolerance = eps * jnp.clip(age >> 3, 4, 128).astype(eps.dtype)
            near = repeated & recursion.agree(state, watch.anchor, tolerance).all()
            return _Watch(state, result, select(near, watch.anchor, state), age, jnp.where(near, watch.calm + 1, 0))

        reuse = repeated & (watch.calm >= jnp.maximum(8, watch.age >> 2))
        # A loop that runs at most once leaves its state in place, where `lax.cond` would copy it.
        _, watch = lax.while_loop(lambda c: ~c[0], lambda c: (jnp.bool_(True), refresh(c[1])), (reuse, watch))
        fast_state, outputs = fast(fast_state, watch.result, _at(inputs, t))
        return (watch, fast_state), (outputs, reuse)

    carry = (_Watch(start[0], result, start[0], jnp.int32(0), jnp.int32(0)), start[1])
    shapes = (shapes, jax.ShapeDtypeStruct((), bool))
    (watch, fast_state), (outputs, reused) = _loop(step, carry, (inputs, repeats), shapes, recursion.reverse, fuse)
    return (watch.state, fast_state), outputs, reused
