"""Recursions on the CPU: settled results are reused, and small steps compile to one kernel.

Nothing here can be differentiated or vmapped. Inputs are as in `loops`. Inside, each step of an array is one flat row,
because XLA copies long rows with SIMD but small matrices entry by entry.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxinfer._numerics.loops import Outputs, Recursion, select, total, zeros
from jaxinfer._numerics.small import stored

# XLA does not make a loop one kernel if two independent operations each see 256 KiB of arrays, even to take
# one row. So `run` works on tiles of time in which no array is larger than this, and `scan_into` chains its accesses.
TILE_BYTES = 96 * 1024
# Settled stretches get a loop of their own in series at least this long. It takes up to this many tiles at a time.
LONG, STRIDE = 2048, 8


def one_kernel(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)`, a loop, compiled as one kernel instead of one per operation.

    XLA does this by itself only for loop bodies under about 1 KB, and the attribute is undocumented. The function
    should hold no `dot`, sort, scatter or library reduction.
    """
    return set_xla_metadata(jax.jit(function)(*args), xla_cpu_small_call="true", inlineable="false")


def _window(rows: Any, start: Array | int, size: int) -> Any:
    return jax.tree.map(
        lambda x: x if len(x) in (1, size) else lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False),
        rows,
    )


def _read(rows: Any, t: Array, shapes: Any) -> Any:
    return jax.tree.map(lambda x, like: x.reshape(like.shape), _window(rows, t, 1), shapes)


def _write(rows: Outputs, values: Outputs, start: Array) -> Outputs:
    return rows | {
        name: lax.dynamic_update_slice_in_dim(rows[name], x, start, 0, allow_negative_indices=False)
        for name, x in values.items()
    }


def _as_rows(step: Outputs) -> Outputs:
    return {name: x.reshape(1, -1) for name, x in step.items()}


def _blank(shapes: dict[str, Any], length: int) -> Outputs:
    return {name: jnp.zeros((length, math.prod(x.shape)), x.dtype) for name, x in shapes.items()}


def _tile_length(inputs: Any, shapes: Any) -> int:
    sizes = [x.size // len(x) * x.dtype.itemsize for x in jax.tree.leaves(inputs) if len(x) > 1]
    return max(1, TILE_BYTES // max(sizes + [x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)]))


def _after(position: Array, x: Array) -> Array:
    """The same position, which the compiler takes to depend on `x`."""
    return jnp.minimum(position, position + (x[(0,) * x.ndim] != 0).astype(position.dtype))


def scan_into(
    step: Callable[[Any, Any], tuple[Any, Any]], first: Array, start: Any, inputs: Any, outputs: Any, *, reverse: bool
) -> tuple[Any, Any]:
    """`loops.scan` from its `first` step on, overwriting those steps of `outputs`.

    Each access to a large array is made to depend on the one before, so that the loop can still be one kernel.
    """
    length = max(map(len, jax.tree.leaves(inputs)))

    def body(i: Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        t = length - 1 - i if reverse else i

        def read(x: Array) -> Array:
            nonlocal t
            row = _window(x, t, 1)[0]
            if len(x) > 1 and x.size * x.dtype.itemsize > TILE_BYTES:
                row = stored(row)
                t = _after(t, row)
            return row

        def write(x: Array, row: Array) -> Array:
            nonlocal t
            x = lax.dynamic_update_index_in_dim(x, row, t, 0, allow_negative_indices=False)
            t = _after(t, x) if x.size * x.dtype.itemsize > TILE_BYTES else t
            return x

        carry, rows = step(loop[0], jax.tree.map(read, inputs))
        t = functools.reduce(_after, [x for x in jax.tree.leaves(carry) if x.size * x.dtype.itemsize > TILE_BYTES], t)
        return carry, jax.tree.map(write, loop[1], rows)

    return lax.fori_loop(first, jnp.int32(length), body, (start, outputs))


def unwritten(step: Callable[[Any, Any], tuple[Any, Any]], start: Any, inputs: Any, reverse: bool) -> Any:
    """Room for the outputs of `scan_into`."""
    length = max(map(len, jax.tree.leaves(inputs)))
    shapes = jax.eval_shape(step, start, jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], inputs)))[1]
    fills = itertools.count(int(reverse), 2)  # XLA would build equal arrays once, and then copy them
    return jax.tree.map(lambda x: jnp.full((length, *x.shape), next(fills), x.dtype), shapes)


def scan(step: Callable[[Any, Any], tuple[Any, Any]], start: Any, inputs: Any, *, reverse: bool, fuse: bool) -> Any:
    """`loops.scan`, as one kernel if XLA sees fit; with `fuse` regardless, if the step suits `one_kernel`."""
    loop = functools.partial(scan_into, step, reverse=reverse)
    args = jnp.int32(0), start, inputs, unwritten(step, start, inputs, reverse)
    return one_kernel(loop, *args) if fuse else loop(*args)


class _Watch(NamedTuple):
    """The slow recursion, and whether it has settled.

    A slow approach looks settled from one step to the next long before it is. So the state must stay put for a
    quarter of the steps that it took to get there, within half a rounding error for each of them.
    """

    state: Any
    result: Any  # of the last step
    outputs: Outputs  # of the last step
    anchor: Any  # an earlier state
    age: Array  # steps since the inputs last changed
    calm: Array  # steps for which the state has stayed beside the anchor

    @property
    def settled(self) -> Array:
        return self.calm >= jnp.maximum(8, self.age >> 2)

    def advance(self, recursion: Recursion, inputs: Any, repeated: Array, eps: Any) -> "_Watch":
        state, result, outputs = recursion.slow(self.state, inputs)
        age = jnp.where(repeated, self.age + 1, 0)
        near = repeated & recursion.agree(state, self.anchor, eps * jnp.clip(age >> 3, 4, 128).astype(eps.dtype)).all()
        return _Watch(state, result, outputs, select(near, self.anchor, state), age, jnp.where(near, self.calm + 1, 0))


def run(
    recursion: Recursion,
    start: tuple[Any, Array],
    inputs: tuple[Any, Any],
    repeats: Array | None,
    *,
    fuse: bool,
    summed: frozenset[str] = frozenset(),
    sparse: frozenset[str] = frozenset(),
    sources: Array | None = None,
) -> tuple[tuple[Any, Array], Outputs]:
    """`loops.run_every_step`, reusing the slow result for as long as its state has settled and its inputs repeat.

    Args:
        recursion: The steps.
        start: The slow and the fast state.
        inputs: The slow and the fast inputs of all steps.
        repeats: `(T,)`, true where the slow inputs equal those of the step that ran just before; `None` if never.
        fuse: Whether the steps are small enough for `one_kernel`.
        summed: The slow outputs to sum over the steps.
        sparse: The slow outputs that may be left blank in settled stretches.
        sources: `(T,)`, the step at which to find each step's slow inputs, if those are sparse.

    Returns:
        The last states and the outputs. These gain the `(T,)` flags `"reused"`, and the `"sources"` of sparse ones.
    """
    length, reverse, eps = max(map(len, jax.tree.leaves(inputs))), recursion.reverse, jnp.finfo(start[1].dtype).eps
    # Compiled so that each is traced once, for the shapes and for the loops.
    slow, fast = jax.jit(recursion.slow), jax.jit(recursion.fast)
    recursion = recursion._replace(slow=slow)
    examples = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], inputs))
    _, result, slow_shapes = slow.eval_shape(start[0], examples[0])
    fast_shapes = fast.eval_shape(start[1], result, examples[1])[1]
    shapes = slow_shapes | fast_shapes | {"reused": jax.ShapeDtypeStruct((), bool)}
    slow_rows, fast_rows = jax.tree.map(lambda x: x.reshape(len(x), -1), inputs)
    flags = jnp.zeros(length, bool) if repeats is None else repeats
    tile = min(length, _tile_length(inputs, shapes))
    stride = tile * min(STRIDE, _tile_length(inputs[1], fast_shapes) // tile)

    def kernel(step: Callable[..., Any], size: int, written: dict[str, Any], count: Any, carry: Any, *args: Any) -> Any:
        """The first `count` of a tile's steps, in the order of the recursion; its other rows are zero."""

        def loop(count: Array, carry: Any, *args: Any) -> tuple[Any, Outputs]:
            def body(i: Array, state: tuple[Any, Outputs]) -> tuple[Any, Outputs]:
                t = size - 1 - i if reverse else i
                carry, outputs = step(t, state[0], *args)
                return carry, _write(state[1], _as_rows(outputs), t)

            return lax.fori_loop(jnp.int32(0), count, body, (carry, _blank(written, size)))

        return one_kernel(loop, jnp.int32(count), carry, *args) if fuse else loop(jnp.int32(count), carry, *args)

    def fast_step(t: Array, state: Array, result: Any, rows: Any) -> tuple[Array, Outputs]:
        return fast(state, result, _read(rows, t, examples[1]))

    def full_step(t: Array, carry: tuple[_Watch, Array], slow_rows: Any, fast_rows: Any, flags: Array) -> Any:
        repeated = _window(flags, t, 1)[0]
        reuse = repeated & carry[0].settled
        # A loop that runs at most once leaves its state in place, where `lax.cond` would copy it.
        _, watch = lax.while_loop(
            lambda s: ~s[0],
            lambda s: (jnp.bool_(True), s[1].advance(recursion, _read(slow_rows, t, examples[0]), repeated, eps)),
            (reuse, carry[0]),
        )
        state, outputs = fast_step(t, carry[1], watch.result, fast_rows)
        return (watch, state), watch.outputs | outputs | {"reused": reuse}

    def locate(done: Array, size: int) -> Array:
        return length - size - done if reverse else done

    def add_sums(rows: Outputs, sums: Outputs, done: Array) -> Outputs:
        """Each tile has a row for the sums over the steps that start with it, and the end has a spare."""
        return _write(rows, sums, (done + tile - 1) // tile)

    def full_tile(done: Array, carry: Any, rows: Outputs) -> tuple[Array, Any, Outputs]:
        # The tile that runs first is the short one, so that the second overwrites its unused rows.
        count, begin = jnp.where(done == 0, (length - 1) % tile + 1, tile), locate(done, tile)
        if sources is None:
            slow_tile = _window(slow_rows, begin, tile)
        else:
            steps = _window(sources, begin, tile)
            slow_tile = jax.tree.map(lambda x: x if len(x) == 1 else x.at[steps].get(mode="clip"), slow_rows)
        carry, part = kernel(
            full_step, tile, shapes, count, carry, slow_tile, *_window((fast_rows, flags), begin, tile)
        )
        sums = {name: total(part.pop(name)) for name in summed}
        if "sources" in rows:
            part["sources"] = begin + jnp.arange(tile, dtype=jnp.int32)[:, None]
        return done + count, carry, add_sums(_write(rows, part, begin), sums, done)

    def settled_stretch(done: Array, carry: tuple[_Watch, Array], rows: Outputs) -> tuple[Array, Any, Outputs]:
        watch = carry[0]

        def goes_on(s: tuple[Array, Array, Outputs]) -> Array:
            return (s[0] + stride <= length) & watch.settled & _window(flags, locate(s[0], stride), stride).all()

        def fast_tiles(s: tuple[Array, Array, Outputs]) -> tuple[Array, Array, Outputs]:
            begin = locate(s[0], stride)
            inputs = _window(fast_rows, begin, stride)
            state, part = kernel(fast_step, stride, fast_shapes, stride, s[1], watch.result, inputs)
            return s[0] + stride, state, _write(s[2], part, begin)

        end, state, fast_part = lax.while_loop(goes_on, fast_tiles, (done, carry[1], {n: rows[n] for n in fast_shapes}))

        def repeat(name: str, row: Array) -> Array:
            def fill(i: Array, x: Outputs) -> Outputs:
                return _write(x, {name: jnp.broadcast_to(row, (stride, row.size))}, locate(done + i * stride, stride))

            return lax.fori_loop(jnp.int32(0), (end - done) // stride, fill, {name: rows[name]})[name]

        same = _as_rows(watch.outputs | {"reused": jnp.bool_(True), "sources": locate(done - 1, 1)})
        sums = {name: (end - done).astype(eps.dtype) * same.pop(name) for name in summed}
        # A loop for each output, so that the compiler can drop those that the caller does not use.
        slow_part = {name: repeat(name, row) for name, row in same.items() if name in rows.keys() - sparse}
        return end, (watch, state), add_sums(rows | fast_part | slow_part, sums, done)

    has_settled_loop = repeats is not None and length >= max(LONG, 4 * stride)

    def next_tiles(state: tuple[Array, Any, Outputs]) -> tuple[Array, Any, Outputs]:
        return settled_stretch(*full_tile(*state)) if has_settled_loop else full_tile(*state)

    kept = shapes | ({"sources": jax.ShapeDtypeStruct((), jnp.int32)} if sparse and has_settled_loop else {})
    rows = _blank({name: x for name, x in kept.items() if name not in summed}, length)
    rows |= _blank({name: shapes[name] for name in summed}, -(-length // tile) + 1)
    watch = _Watch(start[0], *zeros((result, slow_shapes)), start[0], jnp.int32(0), jnp.int32(0))
    state = (jnp.int32(0), (watch, start[1]), rows)
    state = next_tiles(state) if tile == length else lax.while_loop(lambda s: s[0] < length, next_tiles, state)
    _, (watch, last), rows = state
    outputs = {name: x.reshape(len(x), *kept[name].shape) for name, x in rows.items()}
    return (watch.state, last), outputs | {name: total(outputs[name]) for name in summed}
