"""The first clusters for models with discrete states, and the sample of many rows on which to search."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import nearest, small
from jaxinfer._numerics.batching import everywhere
from jaxinfer.distributions._discrete import pick

# Among more rows than this, a draw picks a run of rows first, which spares a long cumulative sum.
FEW_ROWS = 512


def _draw(odds: Array, uniform: Array) -> Array:
    """The rows that `(2, count)` uniform numbers select."""
    if len(odds) <= FEW_ROWS:
        return pick(odds, uniform[0])
    width = max(math.isqrt(len(odds) // uniform.shape[1]), 8)
    runs = jnp.pad(odds, (0, -len(odds) % width)).reshape(-1, width)
    chosen = pick(runs.sum(1), uniform[0])
    return chosen * width + pick(runs[chosen], uniform[1])


def seed(key: Array, x: Array, weights: Array, count: int) -> Array:
    """The indices of `count` rows that lie far apart, by greedy k-means++.

    Each is the best of a few rows drawn in proportion to their weight and their squared distance from those before.

    Args:
        key: The random key.
        x: `(D, N)`, the rows.
        weights: `(N,)`.
        count: How many to choose. If there are fewer distinct rows, some are repeated.
    """
    x, weights = lax.stop_gradient((x, weights))
    moved = x - small.dot(x, weights / weights.sum())[:, None]
    lengths = (moved**2).sum(0)
    unresolved = nearest.ROUNDINGS * jnp.finfo(x.dtype).eps * small.dot(lengths, weights)

    def choose(least: Array, uniform: Array) -> tuple[Array, Array]:
        first = jnp.isinf(least[0])
        odds = jnp.where(first, 0, least) * weights
        drawn = _draw(jnp.where(odds.any(), odds, weights), jnp.where(first, uniform[:, :1], uniform))

        def best_of(distances: Array) -> tuple[Array, Array, Array]:
            costs = small.dot(jnp.minimum(least, distances), weights)
            best = jnp.argmin(costs)
            return jnp.minimum(least, distances[best]), drawn[best], costs[best]

        def by_differences() -> tuple[Array, Array, Array]:
            return best_of(small.stored(nearest.distances(x, x[:, drawn])))

        if len(x) <= nearest.FEW_FEATURES:
            return by_differences()[:2]
        found = best_of(jnp.maximum(lengths + lengths[drawn, None] - 2 * moved[:, drawn].T @ moved, 0))
        return lax.cond(everywhere(found[2] > unresolved), lambda: found, by_differences)[:2]

    uniform = jax.random.uniform(key, (count, 2, 2 + int(math.log(count))), x.dtype)
    return lax.scan(choose, jnp.full_like(weights, jnp.inf), uniform)[1]


def sample(
    key: Array, x: Array, weights: Array | None, count: int, size: int, view: Callable[[Array], Array] = lambda x: x
) -> tuple[Array, Array]:
    """`size` weighted rows that stand for all of `(N, D)`, in a search for `count` clusters of `view(rows)`.

    Small clusters and distant rows are drawn more often, and weigh less in return, so they are not lost.
    """
    x, weights = lax.stop_gradient((x, jnp.ones_like(x[:, 0]) if weights is None else weights))
    keys, few = jax.random.split(key, 3), size // 8
    rough = view(x[_draw(weights, jax.random.uniform(keys[0], (2, few), x.dtype))])
    centers = rough[seed(keys[1], rough.T, jnp.ones(few, x.dtype), count)]
    labels, squares = nearest.blocks(x, centers).each(lambda x: nearest.assign(centers, view(x)), x)
    sizes, cost = nearest.tally(weights, labels, count), small.dot(squares, weights)
    rates = 1 / weights.sum() + squares / jnp.where(cost > 0, cost, 1) + nearest.take(1 / (count * sizes), labels)
    odds = jnp.where(weights == 0, 0, weights * rates)
    # Evenly spaced draws vary less than independent ones.
    uniform = jax.random.uniform(keys[2], (2, size), x.dtype)
    spaced = jnp.minimum((jnp.arange(size, dtype=x.dtype) + uniform[0]) / size, 1 - jnp.finfo(x.dtype).eps)
    index = _draw(odds, uniform.at[0].set(spaced))
    return x[index], odds.sum() / (size * rates[index])


def order(centers: Array) -> Array:
    """The order in which fits return `(K, D)` centres: by the first feature, with ties broken by the next few."""
    return jnp.lexsort(centers.T[:4][::-1])
