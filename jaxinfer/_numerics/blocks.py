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
# An accelerator has no cache to fit, and blocks so many times as large spare it launches.
ACCELERATOR_FACTOR = 64


def for_device(size: int) -> int:
    """The size of a block, given that for the CPU."""
    return size if device.is_cpu() else ACCELERATOR_FACTOR * size


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`count` blocks of `size` that cover `total` rows. The last overlaps its neighbour, so nothing is padded."""

    total: int
    count: int
    size: int

    @classmethod
    def of_at_most(cls, total: int, limit: int) -> "Blocks":
        count = -(-total // limit)
        return cls(total, count, -(-total // count))

    @classmethod
    def of(cls, total: int, entries: int, least: int = 0) -> "Blocks":
        """For work that needs so many numbers for each row, and blocks of `least` rows."""
        return cls.of_at_most(
            total, min(max(for_device(ENTRIES) // entries, FEWEST_ROWS, least), for_device(MOST_ROWS))
        )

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

    def _of_shard(self, arrays: Any) -> "Blocks":
        total = len(jax.tree.leaves(arrays)[0])
        return self if total == self.total else self.of_at_most(total, self.size)

    def sum(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        """The sum of `function(weights, *arrays)` over the blocks. It is compensated, and so loses no digits."""
        return shards.total(lambda *x: self._of_shard(x)._sum(function, *x), weights, *arrays)

    def each(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Join the results of `function(*arrays)`, which have a leading axis of rows."""
        return shards.each(lambda *x: self._of_shard(x)._each(function, *x), *arrays)

    def stack(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        """`function(weights, *arrays)` of each block, stacked."""

        def of_shard(weights: Array | None, *arrays: Any) -> Any:
            own, dtype = self._of_shard(arrays), arrays[0].dtype
            return lax.map(
                lambda i: function(own.weights(i, weights, dtype), *own.take(i, arrays)), jnp.arange(own.count)
            )

        return shards.stacked(of_shard, weights, *arrays)

    def _sum(self, function: Callable[..., Any], weights: Array | None, *arrays: Any) -> Any:
        @jax.jit  # traced once, for the shapes and for the loop
        def block(index: Array | int) -> Any:
            return function(self.weights(index, weights, arrays[0].dtype), *self.take(index, arrays))

        if self.count == 1:
            return block(0)

        def add(sums: tuple[Any, Any], index: Array) -> tuple[tuple[Any, Any], None]:
            return add_compensated(sums, jax.checkpoint(block)(index)), None

        indices = jnp.arange(self.count)
        start = zeros(block.eval_shape(indices[0]))
        return lax.scan(add, (start, start), indices)[0][0]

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
