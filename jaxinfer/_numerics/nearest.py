"""Squared distances between rows and centres.

Differences lose no digits. A matrix product is several times as fast for many features, and serves wherever its
rounding is small beside the distances that matter.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import small
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.loops import select

# Up to this many features, differences are as fast as a product.
FEW_FEATURES = 8
# A product resolves squared distances of this many roundings of the squared lengths.
ROUNDINGS = 10_000


def distances(x: Array, centers: Array) -> Array:
    """`(K, N)`, between `(D, N)` rows and `(D, K)` centres, by differences."""
    return small.reduce_terms(jnp.add, lambda row, center: (row - center[:, None]) ** 2, x, centers)


def closest(x: Array, centers: Array) -> Array:
    """The index of the nearest of the `(D, K)` centres to each of the `(D, N)` rows."""
    if len(x) > FEW_FEATURES:
        return small.first_largest(small.stored(-distances(x, centers)))

    def measure(center: Array, index: Array) -> tuple[Array, Array]:
        return distances(x, center[:, None])[0], jnp.full(x.shape[1], index)

    def nearer(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return select(b[0] < a[0], b, a)

    index = jnp.arange(centers.shape[1], dtype=jnp.int32)
    return small.stored(small.reduce_terms(nearer, measure, centers.T, index)[1])


def blocks(x: Array, centers: Array) -> Blocks:
    return Blocks.of(len(x), sum(centers.shape) * (4 if centers.shape[1] <= FEW_FEATURES else 1))


def labeller(centers: Array) -> Callable[[Array], Array]:
    """The function from a `(B, D)` block to the index of each row's nearest among `(K, D)` centres."""
    centers = lax.stop_gradient(centers)

    def by_differences(x: Array) -> Array:
        return closest(small.stored(lax.stop_gradient(x).T), centers.T)

    if centers.shape[1] <= FEW_FEATURES:
        return by_differences
    origin = centers.mean(0)
    moved = centers - origin
    halves = (moved**2).sum(1) / 2

    def scores(x: Array) -> Array:
        return jnp.inner(moved, lax.stop_gradient(x) - origin) - halves[:, None]

    def neighbours(centers: Array, own: Array) -> Array:
        return (own - scores(centers) <= ROUNDINGS * jnp.finfo(own.dtype).eps * own).sum(0)

    resolved = everywhere(blocks(centers, centers).each(neighbours, centers, halves) <= 1)
    return lambda x: lax.cond(resolved, lambda: small.first_largest(small.stored(scores(x))), lambda: by_differences(x))


def assign(centers: Array, x: Array) -> tuple[Array, Array]:
    """The nearest of `(K, D)` centres to each of `(N, D)` rows, and its squared distance."""
    label = labeller(centers)

    def block(x: Array) -> tuple[Array, Array]:
        labels = label(x)
        return labels, small.row_sums((x - take(centers, labels)) ** 2)

    return blocks(x, centers).each(block, x)


def take(values: Array, labels: Array) -> Array:
    return values.at[labels].get(mode="promise_in_bounds", wrap_negative_indices=False)


def tally(values: Array, labels: Array, count: int) -> Array:
    """The sum of the values that have each label."""
    zeros = jnp.zeros((count, *values.shape[1:]), values.dtype)
    return zeros.at[labels].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
