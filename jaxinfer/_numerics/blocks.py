"""Passes over rows in blocks that fit the cache, so that the memory of a pass does not grow with the rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import device, shards
from jaxinfer._numerics.loops import add_compensated, zeros

# A block has about this many numbers, and a number of rows within these limits.
ENTRIES, FEWEST_ROWS, MOST_ROWS = 2**19, 256, 2**15
# An accelerator takes so many blocks in one launch. They stay apart, since a longer sum could lose digits.
ACCELERATOR_BLOCKS = 64


def aligned(size: int) -> int:
    """A size that threads can share evenly, if it is large. XLA:CPU does not vectorise a loop that they cannot."""
    return size if size < 1024 else -(-size // 64) * 64


def at_once() -> int:
    """How many blocks the device works on at a time."""
    return 1 if device.is_cpu() else ACCELERATOR_BLOCKS


def over_blocks(function: Callable[[Any], Any], blocks: Any) -> Any:
    """`lax.map` over blocks, or their indices."""
    return lax.map(jax.checkpoint(function), blocks, batch_size=None if at_once() == 1 else at_once())


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`count` blocks of `size` that cover `total` rows. The last overlaps its neighbour, so nothing is padded."""

    total: int
    count: int
    size: int

    @classmethod
    def of_about(cls, total: int, limit: int) -> "Blocks":
        """The fewest blocks of about so many rows."""
        size = min(aligned(-(-total // -(-total // limit))), total)
        return cls(total, -(-total // size), size)

    @classmethod
    def of(cls, total: int, entries: int, least: int = 0) -> "Blocks":
        """For work that needs so many numbers for each row, and blocks of `least` rows."""
        return cls.of_about(total, min(max(ENTRIES // entries, FEWEST_ROWS, least), MOST_ROWS))

    def start(self, index: Array | int) -> Array:
        return jnp.minimum(index * self.size, self.total - self.size)

    def take(self, index: Array | int, arrays: Any) -> Any:
        start = self.start(index)
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, self.size, allow_negative_indices=False), arrays
        )

    def weights(self, index: Array | int, weights: Array | None, dtype: Any) -> Array:
        """Those of a block's rows, with zeros for the rows of the block before."""
        fresh = (self.start(index) + jnp.arange(self.size) >= index * self.size).astype(dtype)
        return fresh if weights is None else fresh * self.take(index, weights)

    def sum(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        """The sum of `function(weights, *arrays)` over the blocks. It is compensated, and so loses no digits."""
        return shards.total(lambda *x: self._for(x)._sum(function, *x), weights, *arrays)

    def stack(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        """`function(weights, *arrays)` of each block, stacked."""

        def of_shard(*x: Any) -> Any:
            return over_blocks(self._for(x)._by_index(function, *x), jnp.arange(self._for(x).count))

        return shards.stacked(of_shard, weights, *arrays)

    def each(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Join the results of `function(*arrays)`, which have a leading axis of rows."""
        return shards.each(lambda *x: self._for(x, at_once())._each(function, *x), *arrays)

    def _for(self, arrays: Any, joined: int = 1) -> "Blocks":
        """For the rows that one device holds, with so many blocks `joined` into one."""
        return self.of_about(len(jax.tree.leaves(arrays)[0]), joined * self.size)

    def _by_index(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        return lambda index: function(self.weights(index, weights, arrays[0].dtype), *self.take(index, arrays))

    def _sum(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        one = self._by_index(function, weights, *arrays)
        groups = self.of_about(self.count, at_once())

        @jax.jit  # traced once, for the shapes and for the loop
        def group(index: Array | int) -> Any:
            if groups.size == 1:
                return one(index)
            # The rows of a block past the last have no weight.
            return jax.tree.map(lambda x: x.sum(0), jax.vmap(one)(index * groups.size + jnp.arange(groups.size)))

        if groups.count == 1:
            return group(0)
        indices = jnp.arange(groups.count)
        start = zeros(group.eval_shape(indices[0]))
        sums, _ = lax.scan(lambda s, i: (add_compensated(s, jax.checkpoint(group)(i)), None), (start, start), indices)
        return sums[0]

    def _each(self, function: Callable[..., Any], *arrays: Any) -> Any:
        if self.count == 1:
            return function(*arrays)
        block = jax.jit(lambda index: function(*self.take(index, arrays)))

        def fill(results: Any, index: Array) -> tuple[Any, None]:
            start, new = self.start(index), jax.checkpoint(block)(index)
            return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), results, new), None

        indices = jnp.arange(self.count)
        empty = jax.tree.map(lambda x: jnp.zeros((self.total, *x.shape[1:]), x.dtype), block.eval_shape(indices[0]))
        return lax.scan(fill, empty, indices)[0]
