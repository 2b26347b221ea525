"""Rows of data in the form on which the components of a mixture, or the states of a chain, are scored and fitted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import batching, small

# Work that needs an array for each component, feature and row runs in blocks of about this many entries.
BLOCK_ENTRIES = 2**16


class Rows(NamedTuple):
    """`N` rows of `D` features. Rows come last, so that work on them is SIMD work."""

    values: Array  # (D, N); an entry that is not observed holds the `reference`, and an infinite one NaN
    observed: Array  # (D, N)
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
        if len(self.values) == 1:
            return whole()
        # Under differentiation, the branch that is not taken would otherwise fill its stored values with zeros.
        branches = (jax.checkpoint(f, prevent_cse=False) for f in (whole, with_gaps))
        return lax.cond(batching.everywhere(self.observed == self.observed[:1]), *branches)


def in_blocks(function: Callable[..., Any], entries: int, *arrays: Array) -> Any:
    """Stack `function` of blocks of the last axis of the arrays, padded with zeros. It needs `entries` for each row."""
    total = arrays[0].shape[-1]
    count = -(-total // max(BLOCK_ENTRIES // entries, 256))
    if count == 1:
        return jax.tree.map(lambda x: x[None], function(*arrays))
    size = -(-total // (count * 16)) * 16
    padded = [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * size - total)]) for x in arrays]

    @jax.checkpoint
    def block(start: Array) -> Any:
        return function(*(lax.dynamic_slice_in_dim(x, start, size, -1, allow_negative_indices=False) for x in padded))

    return lax.map(block, jnp.arange(count) * size)


def table_in_blocks(function: Callable[..., Array], entries: int, *arrays: Array) -> Array:
    """`in_blocks` of a function that gives `(K, rows)`, joined to `(K, N)`."""
    blocks = in_blocks(function, entries, *arrays)
    return jnp.swapaxes(blocks, 0, 1).reshape(blocks.shape[1], -1)[:, : arrays[0].shape[-1]]


def sum_in_blocks(function: Callable[..., Any], entries: int, *arrays: Array) -> Any:
    """The sum of `in_blocks`, which loses fewer digits than one long product does."""
    return jax.tree.map(lambda x: x.sum(0), in_blocks(function, entries, *arrays))
