"""Passes of a user's function of one row, in blocks that are sized by what the function computes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.partial_eval import dce_jaxpr

from jaxinfer._numerics import shards
from jaxinfer._numerics.blocks import Blocks

# The largest array of a block has about this many numbers. A function and its gradient hold dozens of them.
ENTRIES, FEWEST_ROWS = 2**17, 8


def _pruned(traced: Any) -> Any:
    """The program without the steps that its results do not need."""
    return dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]


def _blocks(function: Callable[..., Any], *rows: Array) -> Blocks:
    """What does not depend on the row, such as the curvature of a Gaussian, is computed once for a block."""

    def sizes(count: int) -> list[int]:
        traced = jax.make_jaxpr(jax.vmap(function))(
            *(jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x in rows)
        )
        return [math.prod(getattr(value.aval, "shape", ())) for step in _pruned(traced).eqns for value in step.outvars]

    # Arrays of which each row has its own are those whose size has this prime factor.
    prime = 1009
    width = max([size // prime for size in sizes(prime) if size % prime == 0] + [math.prod(x.shape[1:]) for x in rows])
    return Blocks.of_about(len(rows[0]), max(ENTRIES // width, FEWEST_ROWS))


def map_rows(function: Callable[..., Any], *rows: Array) -> Any:
    """`jax.vmap(function)(*rows)`."""
    return _blocks(function, *rows).each(jax.vmap(function), *rows)


def sum_rows(function: Callable[..., Array], held: Any, weights: Array, *rows: Array) -> Array:
    """The weighted sum of the scalars `function(held, *row)`. One pass gives it with its gradient in `held`."""
    return shards.total(functools.partial(_sum_shard, function, held), weights, *rows)


def _sum_shard(function: Callable[..., Array], held: Any, weights: Array, *rows: Array) -> Array:
    leaves, structure = jax.tree.flatten(held)
    first = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in rows]
    # What the function captures becomes an argument, since a derivative rule sees nothing else.
    traced = jax.make_jaxpr(lambda leaves, *row: function(jax.tree.unflatten(structure, leaves), *row))(leaves, *first)

    def term(shared: list[Array], *row: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, shared[: len(traced.consts)], *shared[len(traced.consts) :], *row)[0]

    shared = [*traced.consts, *leaves]
    return _sum(term, _blocks(functools.partial(term, shared), *rows), shared, weights, rows)


def _block_sum(term: Callable[..., Array], shared: list[Array], weights: Array, *rows: Array) -> Array:
    return (weights * jax.vmap(functools.partial(term, shared))(*rows)).sum()


def _plain_sum(term: Callable[..., Array], blocks: Blocks, shared: list[Array], weights: Array, rows: Any) -> Array:
    return blocks.sum(functools.partial(_block_sum, term, shared), weights, *rows)


_sum = jax.custom_jvp(_plain_sum, nondiff_argnums=(0, 1))


@functools.partial(_sum.defjvp, symbolic_zeros=True)
@jax.default_matmul_precision("highest")
def _(term: Callable[..., Array], blocks: Blocks, primals: Any, tangents: Any) -> tuple[Array, Array]:
    leaves, structure = jax.tree.flatten(primals)
    changes = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if not isinstance(x, SymbolicZero)}
    moving = {i: leaves[i] for i in changes}

    def joined(moving: dict[int, Array]) -> Any:
        return jax.tree.unflatten(structure, [moving.get(i, x) for i, x in enumerate(leaves)])

    if max(changes, default=0) >= len(primals[0]):  # the rows or their weights vary
        return jax.jvp(lambda moving: _plain_sum(term, blocks, *joined(moving)), (moving,), (changes,))
    block = jax.value_and_grad(lambda moving, *rows: _block_sum(term, joined(moving)[0], *rows))
    value, gradient = blocks.sum(functools.partial(block, moving), primals[1], *primals[2])
    return value, sum(((gradient[i] * changes[i]).sum().astype(value.dtype) for i in changes), jnp.zeros_like(value))
