"""Loops over time.

Inputs are pytrees whose leaves have a leading time axis, of length one for a leaf that is the same at every step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

Tree = TypeVar("Tree")


def one_kernel(function: Callable[[], Tree]) -> Tree:
    """Call `function`, compiled for the CPU as one kernel instead of one dispatch per operation.

    XLA does this by itself only for loop bodies under about 1 KB. The attribute is undocumented. The function must
    run on the CPU, must not be differentiated or vmapped, and may hold no `dot`, sort, scatter or library reduction.
    """
    return set_xla_metadata(jax.jit(function)(), xla_cpu_small_call="true", inlineable="false")


def zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def select(condition: Array, a: Tree, b: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def at_step(inputs: Tree, t: Array | int) -> Tree:
    """The inputs of step `t`."""
    return jax.tree.map(
        lambda x: x[0] if len(x) == 1 else lax.dynamic_index_in_dim(x, t, keepdims=False, allow_negative_indices=False),
        inputs,
    )


def scan(step: Callable[[Tree, Any], tuple[Tree, Any]], start: Tree, inputs: Any, reverse: bool = False) -> Any:
    """`lax.scan` over inputs of which some are the same at every step."""
    leaves, structure = jax.tree.flatten(inputs)

    def body(state: Tree, varying: list[Array | None]) -> tuple[Tree, Any]:
        return step(state, structure.unflatten(x[0] if v is None else v for x, v in zip(leaves, varying, strict=True)))

    varying = [None if len(x) == 1 else x for x in leaves]
    return lax.scan(body, start, varying, length=max(map(len, leaves)), reverse=reverse)


class Recursion(NamedTuple):
    """A costly recursion that tends to a fixed point, driving a cheap one: covariances and means, say."""

    slow: Callable[[Any, Any], tuple[Any, Any]]  # (slow state, inputs) -> (slow state, result)
    fast: Callable[[Any, Any, Any], tuple[Any, Any]]  # (fast state, result, inputs) -> (fast state, outputs)
    agree: Callable[[Any, Any, Array], Array]  # (slow state, slow state, relative tolerance) -> booleans
    reverse: bool


def run_every_step(recursion: Recursion, start: tuple[Any, Any], inputs: Any) -> tuple[tuple[Any, Any], Any]:
    """Run both recursions at every step from `(slow state, fast state)`. Returns the last states and the outputs."""

    def step(states: tuple[Any, Any], now: Any) -> tuple[tuple[Any, Any], Any]:
        slow, result = recursion.slow(states[0], now)
        fast, outputs = recursion.fast(states[1], result, now)
        return (slow, fast), outputs

    return scan(step, start, inputs, recursion.reverse)


class _Watch(NamedTuple):
    state: Any
    result: Any
    anchor: Any  # an earlier state
    age: Array  # steps since the inputs last changed
    calm: Array  # steps for which the state has stayed beside the anchor


def run_until_settled(
    recursion: Recursion, start: tuple[Any, Any], inputs: Any, repeats: Array
) -> tuple[tuple[Any, Any], Any, Array]:
    """`run_every_step`, reusing the slow result for as long as its state has settled and its inputs repeat.

    A slow approach looks settled from one step to the next long before it is. So the state must stay put for a
    quarter of the steps that it took to get there, within half a rounding error for each of them.

    Args:
        recursion: The steps.
        start: `(slow state, fast state)`.
        inputs: The inputs of all steps.
        repeats: `(T,)`, true where the slow step's inputs equal those of the step that ran just before.

    Returns:
        The last states, the outputs, and `(T,)` flags for the steps that reused a result.
    """
    eps = jnp.finfo(jax.tree.leaves(start)[0].dtype).eps
    slow = jax.jit(recursion.slow)  # traced once, for the shapes and for the loop

    def step(carry: tuple[_Watch, Any], now: tuple[Array, Array]) -> tuple[tuple[_Watch, Any], Any]:
        (watch, fast), (t, repeated) = carry, now

        def refresh(watch: _Watch) -> _Watch:
            state, result = slow(watch.state, at_step(inputs, t))
            age = jnp.where(repeated, watch.age + 1, 0)
            tolerance = eps * jnp.clip(age // 8, 4, 128).astype(eps.dtype)
            near = repeated & recursion.agree(state, watch.anchor, tolerance).all()
            return _Watch(state, result, select(near, watch.anchor, state), age, jnp.where(near, watch.calm + 1, 0))

        reuse = repeated & (watch.calm >= jnp.maximum(8, watch.age // 4))
        # A loop that runs at most once leaves its state in place, where `lax.cond` would copy it.
        _, watch = lax.while_loop(lambda c: ~c[0], lambda c: (jnp.bool_(True), refresh(c[1])), (reuse, watch))
        fast, outputs = recursion.fast(fast, watch.result, at_step(inputs, t))
        return (watch, fast), (outputs, reuse)

    blank = zeros(slow.eval_shape(start[0], at_step(inputs, 0))[1])
    watch = _Watch(start[0], blank, start[0], jnp.int32(0), jnp.int32(0))
    steps = (jnp.arange(len(repeats), dtype=jnp.int32), repeats)
    (watch, fast), (outputs, reused) = lax.scan(step, (watch, start[1]), steps, reverse=recursion.reverse)
    return (watch.state, fast), outputs, reused


def prefixes(combine: Callable[[Tree, Tree], Tree], elements: Tree, axis: int, reverse: bool = False) -> Tree:
    """Every running combination of `elements` along a negative `axis`, in logarithmic depth.

    `combine(earlier, later)` must be associative. Unlike `lax.associative_scan`, this doubles the reach of all elements
    in a loop, so `combine` is compiled once whatever the length.
    """
    length = jax.tree.leaves(elements)[0].shape[axis]
    position = jnp.arange(length).reshape((length,) + (1,) * (-axis - 1))

    def double(level: Array, elements: Tree) -> Tree:
        reach = 1 << level
        earlier = jax.tree.map(lambda x: jnp.roll(x, -reach if reverse else reach, axis), elements)
        return select(position < length - reach if reverse else position >= reach, combine(earlier, elements), elements)

    return lax.fori_loop(0, (length - 1).bit_length(), double, elements)
