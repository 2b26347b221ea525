"""Loops over time.

Inputs are pytrees whose leaves have a leading time axis, of length one for a leaf that is the same at every step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

type Outputs = dict[str, Array]


def zeros[Tree](shapes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def select[Tree](condition: Array, a: Tree, b: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def scan[Tree](step: Callable[[Tree, Any], tuple[Tree, Any]], start: Tree, inputs: Any, reverse: bool = False) -> Any:
    """`lax.scan` over inputs of which some are the same at every step."""
    leaves, structure = jax.tree.flatten(inputs)

    def body(state: Tree, varying: list[Array | None]) -> tuple[Tree, Any]:
        now = [x[0] if row is None else row for x, row in zip(leaves, varying, strict=True)]
        return step(state, jax.tree.unflatten(structure, now))

    varying = [None if len(x) == 1 else x for x in leaves]
    return lax.scan(body, start, varying, length=max(map(len, leaves)), reverse=reverse)


def total(x: Array) -> Array:
    """The sum over the steps. It is taken after a loop: a running sum loses digits in proportion to the length."""
    return x.sum(0, keepdims=True)


def add_compensated[Tree](sums: tuple[Tree, Tree], terms: Tree) -> tuple[Tree, Tree]:
    """Kahan's addition to a running sum and what rounding has added to it."""
    terms = jax.tree.map(jnp.subtract, terms, sums[1])
    new = jax.tree.map(jnp.add, sums[0], terms)
    return new, jax.tree.map(lambda new, old, term: lax.stop_gradient(new - old - term), new, sums[0], terms)


class Recursion(NamedTuple):
    """A costly recursion that tends to a fixed point, driving a cheap one: covariances and means, say."""

    slow: Callable[[Any, Any], tuple[Any, Any, Outputs]]  # (state, inputs) -> (state, result, outputs)
    fast: Callable[[Array, Any, Any], tuple[Array, Outputs]]  # (state, the slow result, inputs) -> (state, outputs)
    agree: Callable[[Any, Any, Array], Array]  # (slow state, slow state, relative tolerance) -> booleans
    reverse: bool


def run_every_step(
    recursion: Recursion, start: tuple[Any, Array], inputs: tuple[Any, Any]
) -> tuple[tuple[Any, Array], Outputs]:
    """Run both recursions at every step; `start` and `inputs` are `(slow, fast)`. Returns last states and outputs."""

    def step(states: tuple[Any, Array], now: tuple[Any, Any]) -> tuple[tuple[Any, Array], Outputs]:
        slow, result, slow_outputs = recursion.slow(states[0], now[0])
        fast, fast_outputs = recursion.fast(states[1], result, now[1])
        return (slow, fast), slow_outputs | fast_outputs

    return scan(step, start, inputs, recursion.reverse)


def prefixes[Tree](combine: Callable[[Tree, Tree], Tree], elements: Tree, axis: int, reverse: bool = False) -> Tree:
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
