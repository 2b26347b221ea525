"""Passes over the rows of a regression, in blocks that fit the cache, so that no copy of the data is ever made."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import shards
from jaxinfer._numerics.blocks import Blocks, over_blocks
from jaxinfer._numerics.small import dot, inner_products, stored

# A block has at most this many rows, and this many numbers.
BLOCK_ROWS, BLOCK_ENTRIES = 2**13, 2**20
# Up to this many columns, a block is worth transposing in memory.
NARROW = 16
# The mean of this many rows is near enough that of more than a block.
CENTER_ROWS = 512


def scattered(total: int, count: int) -> np.ndarray:
    """One index from each of `count` equal runs of rows, at places that follow no period of the data."""
    places = np.arange(count) + np.arange(count) ** 2 * (np.sqrt(5) - 1) / 2 % 1
    return np.minimum(places * (total / count), total - 1).astype(np.int32)


def rough_mean(x: Array, weights: Array | None) -> Array:
    """A point well within the spread of the rows, from which to measure them."""
    if weights is not None:
        return inner_products(weights[None] / weights.sum(), x.T)[0]
    return (x if len(x) <= BLOCK_ROWS else x[scattered(len(x), CENTER_ROWS)]).mean(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Regressors `x - x_center`, and targets `y - y_center`.

    Attributes:
        x: `(N, K)`. Values must be finite even in rows of no weight.
        y: `(N, M)`.
        weights: `(N,)`, non-negative with a positive sum; `None` for ones.
        x_center: `(K,)`; zero without an intercept.
        y_center: `(M,)`; likewise.
        intercept: Whether the model has one.
        window: The regressors of row `n` are `x[n : n + window]`, flattened. So `x` has at least `N + window - 1` rows,
            and `K / window` columns.
        centered: Whether the centres have been subtracted from `x` and `y` already.
    """

    x: Array
    y: Array
    weights: Array | None
    x_center: Array
    y_center: Array
    intercept: bool = dataclasses.field(metadata={"static": True})
    window: int = dataclasses.field(default=1, metadata={"static": True})
    centered: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of regressors."""
        return self.window * self.x.shape[1]

    @property
    def is_narrow(self) -> bool:
        """Whether blocks are transposed in memory. Otherwise they are used so that their transposes cancel."""
        return self.x.shape[1] <= NARROW

    @property
    def count(self) -> Array:
        return jnp.asarray(len(self.y), self.x.dtype) if self.weights is None else self.weights.sum()

    def replace(self, **fields: Any) -> "Rows":
        return dataclasses.replace(self, **fields)

    def sample(self, count: int) -> "Rows":
        """`count` scattered rows, weighted to stand for all."""
        index, share = scattered(len(self.y), count), len(self.y) / count
        weights = jnp.full(count, share, self.x.dtype) if self.weights is None else self.weights[index] * share
        return self.replace(x=self.x[index], y=self.y[index], weights=weights)

    def join(self, parts: list[Array]) -> Array:
        """Concatenate `(columns, rows)` parts of a block."""
        if self.is_narrow:
            return jnp.concatenate(parts)
        return jnp.concatenate([part.T for part in parts], 1).T

    def stored(self, part: Array) -> Array:
        """A `(columns, rows)` part of a block, written out in the block's own order."""
        return stored(part) if self.is_narrow else stored(part.T).T

    def map(self, function: Callable[[Array, Array, Array], Any], *, scratch: int = 0, least: int = 32) -> Any:
        """Stack `function(x, y, weights)` over blocks of `B` centred rows: `(K, B)`, `(M, B)` and `(B,)`.

        `function` needs `scratch` numbers for each row, and blocks of `least` rows whatever their size.
        """
        return self._by_shard(shards.stacked, lambda rows: rows._map(function, scratch, least))

    def _by_shard(self, join: Callable[..., Any], function: Callable[["Rows"], Any]) -> Any:
        """Each device gets its share of the rows, and the rows of `x` after it that its last windows reach."""
        parts, spare = shards.number(self.x), len(self.x) - len(self.y)
        if parts == 1:
            return function(self)
        y, weights, after = self.y, self.weights, None
        if spare:
            weights = jnp.pad(jnp.ones_like(y[:, 0]) if weights is None else weights, (0, spare))
            y = jnp.pad(y, [(0, spare), (0, 0)])
            index = np.arange(1, parts + 1)[:, None] * (len(y) // parts) + np.arange(self.window)
            after = self.x[np.minimum(index.ravel(), len(y) - 1)]

        def of_shard(x: Array, y: Array, weights: Array | None, after: Array | None) -> Any:
            return function(self.replace(x=x if after is None else jnp.concatenate([x, after]), y=y, weights=weights))

        return join(of_shard, self.x, y, weights, after)

    def _map(self, function: Callable[[Array, Array, Array], Any], scratch: int, least: int) -> Any:
        width = 1 + self.size + self.y.shape[1] + scratch
        blocks = Blocks.of_about(len(self.y), max(min(BLOCK_ROWS, BLOCK_ENTRIES // width), least))
        count, size = blocks.count, blocks.size
        x_center, y_center = (0, 0) if self.centered else (self.x_center, self.y_center)

        def block(index: Array | int) -> Any:
            x = (lax.dynamic_slice_in_dim(self.x, blocks.start(index), size + self.window - 1) - x_center).T
            y = (blocks.take(index, self.y) - y_center).T
            weights = blocks.weights(index, self.weights, y.dtype)
            return function(self.join([x[:, i : i + size] for i in range(self.window)]), y, weights)

        if count == 1:
            return jax.tree.map(lambda x: x[None], block(0))
        return over_blocks(block, jnp.arange(count))

    def sum(self, function: Callable[[Array, Array, Array], Any], *, scratch: int = 0, least: int = 32) -> Any:
        """The sum of `map`, taken after the loop, because a running sum loses digits."""
        return self._by_shard(
            shards.total, lambda rows: jax.tree.map(lambda x: x.sum(0), rows._map(function, scratch, least))
        )

    def whole(self) -> tuple[Array, Array, Array]:
        """All rows as one block."""
        return jax.tree.map(lambda x: x[0], self._map(lambda *block: block, 0, len(self.y)))

    def predict(self, coefficients: Array, x: Array) -> Array:
        """The `(M, B)` predictions for a block, of `(1 + K, M)` coefficients whose first row is the offset."""
        if self.is_narrow:
            return coefficients[:1].T + dot(coefficients[1:].T, x)
        if coefficients.shape[1] == 1:
            return (coefficients[0] + dot(x.T, coefficients[1:, 0]))[None]
        return coefficients[:1].T + lax.dot_general(coefficients[1:], x.T, (((0,), (1,)), ((), ())))

    def correlate(self, x: Array, errors: Array) -> Array:
        """The transpose of `predict`."""
        if self.is_narrow:
            products = inner_products(x, errors)
        else:
            products = dot(errors[0], x.T)[:, None] if len(errors) == 1 else (errors @ x.T).T
        return jnp.concatenate([errors.sum(1)[None], products])
