"""The first clusters for models with discrete states."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import small
from jaxinfer.distributions._discrete import pick


def _distances(x: Array, centers: Array) -> Array:
    """The `(K, N)` squared distances of `(D, N)` rows from `(D, K)` centres, by differences, which lose no digits."""
    return small.reduce_terms(jnp.add, lambda row, center: (row - center[:, None]) ** 2, x, centers)


def seed(key: Array, x: Array, weights: Array, count: int) -> Array:
    """The indices of `count` rows that lie far apart, by greedy k-means++.

    Each is the best of a few rows drawn in proportion to their weight and their squared distance from those before.

    Args:
        key: The random key.
        x: `(D, N)`, the rows.
        weights: `(N,)`.
        count: How many to choose. If there are fewer distinct rows, some are repeated.
    """

    def choose(nearest: Array, uniform: Array) -> tuple[Array, Array]:
        first = jnp.isinf(nearest[0])
        odds = jnp.where(first, 0, nearest) * weights
        drawn = pick(jnp.where(odds.any(), odds, weights), jnp.where(first, uniform[0], uniform))
        options = jnp.minimum(nearest, _distances(x, x[:, drawn]))
        best = jnp.argmin(options @ weights)
        return options[best], drawn[best]

    uniform = jax.random.uniform(key, (count, 2 + int(math.log(count))), x.dtype)
    return lax.scan(choose, jnp.full_like(weights, jnp.inf), uniform)[1]


def nearest(x: Array, centers: Array) -> Array:
    """The index of the nearest of the `(D, K)` centres to each of the `(D, N)` rows."""
    return small.first_largest(-_distances(x, centers))
