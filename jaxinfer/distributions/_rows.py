"""Rows of data in the form on which the components of a mixture, or the states of a chain, are scored and fitted."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import batching, device, shards, small
from jaxinfer._numerics.blocks import over_blocks

# Work that needs an array for each component, feature and row runs in blocks of about this many entries.
BLOCK_ENTRIES = 2**16
# `sum_terms` adds this many stretches of rows, if each has enough terms to repay the longer compilation.
STRETCHES, FEW_TERMS = 12, 1024


class Rows(NamedTuple):
    """`N` rows of `D` features. Rows come last, so that work on them is SIMD work."""

    values: Array  # (D, N); an entry that is not observed holds the `reference`, and an infinite one NaN
    observed: Array  # (D, N); for Gaussians it may be (1, N), if no row is observed in part
    reference: Array  # (D, 1): an observed value of each feature

    @classmethod
    def of(cls, x: Array, used: Array | bool = True) -> "Rows":
        """From `(N, D)` rows, of which only those that are `used` count."""
        x = small.stored(x.T)
        observed = ~jnp.isnan(x) & used
        first = jnp.where(observed, jnp.arange(x.shape[1], dtype=jnp.int32), x.shape[1]).min(1, keepdims=True)
        reference = jnp.take_along_axis(lax.stop_gradient(x), first, 1, mode="fill", fill_value=0)
        return cls(jnp.where(observed, jnp.where(jnp.isinf(x), jnp.nan, x), reference), observed, reference)

    @property
    def used(self) -> Array:
        """`(N,)`: whether a row has an observed entry."""
        return self.observed.any(0)

    def branch(self, whole: Callable[[], Any], with_gaps: Callable[[], Any]) -> Any:
        """Call the first function if each row is observed in full or not at all, and otherwise the second."""
        if len(self.observed) == 1:
            return whole()
        # Under differentiation, the branch that is not taken would otherwise fill its stored values with zeros.
        branches = (jax.checkpoint(f, prevent_cse=False) for f in (whole, with_gaps))
        return lax.cond(batching.everywhere(self.observed == self.observed[:1]), *branches)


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
