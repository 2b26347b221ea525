"""Passes over arrays whose last axis holds the rows of data, in blocks that fit the cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer._numerics import device, shards, small
from jaxinfer._numerics.blocks import over_blocks

# Work that needs an array for each component, feature and row runs in blocks of about this many entries.
BLOCK_ENTRIES = 2**16
# `sum_terms` adds this many stretches of rows, if each has enough terms to repay the longer compilation.
STRETCHES, FEW_TERMS = 12, 1024


def in_blocks(function: Callable[..., Any], entries: float, *arrays: Array) -> Any:
    """Stack `function` of blocks of the last axis of the arrays, padded with zeros. It needs `entries` for each row."""
    total = arrays[0].shape[-1]
    count = -(-total // max(int(BLOCK_ENTRIES / entries), 256))
    if count == 1:
        return jax.tree.map(lambda x: x[None], function(*arrays))
    size = -(-total // (count * 16)) * 16

    def cut(x: Array) -> Array:
        x = jnp.concatenate([x, jnp.zeros((*x.shape[:-1], count * size - total), x.dtype)], -1)
        return jnp.moveaxis(x.reshape(*x.shape[:-1], count, size), -2, 0)

    return over_blocks(lambda block: function(*block), [cut(x) for x in arrays])


def table_in_blocks(function: Callable[..., Array], entries: int, *arrays: Array) -> Array:
    """`in_blocks` of a function that gives `(K, rows)`, joined to `(K, N)`."""

    def of_shard(*arrays: Array) -> Array:
        blocks = in_blocks(function, entries, *arrays)
        return jnp.swapaxes(blocks, 0, 1).reshape(blocks.shape[1], -1)[:, : arrays[0].shape[-1]]

    return shards.each(of_shard, *arrays, axis=-1, joined=1)


def sum_in_blocks(function: Callable[..., Any], entries: float, *arrays: Array) -> Any:
    """The sum of `in_blocks`, which loses fewer digits than one long product does."""
    return shards.total(lambda *a: jax.tree.map(lambda x: x.sum(0), in_blocks(function, entries, *a)), *arrays, axis=-1)


def sum_terms(term: Callable[..., Array], entries: int, *arrays: Array) -> Array:
    """`term(*arrays).sum(-1)`, where a row gives so many `entries`, and a row of zeros gives zeros.

    XLA would store all the terms for a library to sum. Stretches of rows that are added by hand fuse into one pass.
    """

    def of_block(*arrays: Array) -> Array:
        size, term_once = arrays[0].shape[-1] // STRETCHES, jax.jit(term)
        if entries * size < FEW_TERMS:
            return term(*arrays).sum(-1)
        *stretches, rest = zip(*(jnp.split(x, size * np.arange(1, STRETCHES + 1), -1) for x in arrays), strict=True)
        partial = functools.reduce(jnp.add, [term_once(*stretch) for stretch in stretches])
        return small.stored(partial).sum(-1) + term(*rest).sum(-1)

    if not device.is_cpu():  # an accelerator fuses the terms into their sum
        return term(*arrays).sum(-1)
    # Blocks cost a copy of the arrays, which pays only if the partial sums would be the larger.
    fits = entries * arrays[0].shape[-1] <= STRETCHES * sum(x.size for x in arrays)
    return (
        shards.total(of_block, *arrays, axis=-1)
        if fits
        else sum_in_blocks(of_block, entries / (32 * STRETCHES), *arrays)
    )
