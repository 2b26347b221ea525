"""Starts for EM from the data alone.

States differ in their level, or in their spread, or only in when they occur. So the starts take turns: they cluster
single steps, or the mean and spread of windows of random width, or deal out stretches of time at random.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import seeding
from jaxinfer._numerics import factor, nearest
from jaxinfer._numerics.compile import compiled
from jaxinfer.distributions import Categorical, Poisson, _components
from jaxinfer.distributions._rows import Rows
from jaxinfer.hmm import _emissions
from jaxinfer.hmm._params import Batch, Params

# Symbols are clustered as random points with this many coordinates.
SYMBOL_FEATURES = 8
# The share of a uniform law that `loosened` mixes in.
LOOSENING = 1e-3


def _standardized(x: Array, observed: Array) -> Array:
    counts = jnp.maximum(observed.sum(1, keepdims=True), 1).astype(x.dtype)
    x = jnp.where(observed, x - jnp.where(observed, x, 0).sum(1, keepdims=True) / counts, 0)
    variance = (x**2).sum(1, keepdims=True) / counts
    return x * factor.reciprocal(jnp.sqrt(variance), variance > 0)


def _features(key: Array, emission: Any, data: Any, dtype: Any) -> Array:
    """`(D, N)`, with zero mean and unit variance, and zero where not observed."""
    if isinstance(data, Rows):
        x = jnp.sqrt(data.values) if isinstance(emission, Poisson) else data.values - data.reference
        return _standardized(x, data.observed)
    points = jax.random.normal(key, (SYMBOL_FEATURES, emission.probs.shape[1]), dtype)
    return _standardized(points[:, jnp.maximum(data, 0)], data[None] >= 0)


def _window_means(x: Array, used: Array, reach: Array) -> Array:
    """Of `(D, N)` features, within each sequence. `used` is `(B, T)`."""
    length, terms = used.shape[1], jnp.concatenate([jnp.where(used, x.reshape(-1, *used.shape), 0), used[None]])
    sums, time = jnp.pad(jnp.cumsum(terms, 2), [(0, 0), (0, 0), (1, 0)]), jnp.arange(length)
    sums = sums[..., jnp.minimum(time + reach + 1, length)] - sums[..., jnp.maximum(time - reach, 0)]
    return (sums[:-1] / jnp.maximum(sums[-1], 1)).reshape(x.shape)


def _labels(key: Array, index: Array, blank: Params, batch: Batch) -> Array:
    """A first guess at the state of each of the `N` steps."""
    states, dtype = len(blank.initial_probs), blank.initial_probs.dtype
    keys, used = jax.random.split(key, 3), _emissions.used(blank.emission, batch.observations)
    x, uniform = _features(keys[0], blank.emission, batch.observations, dtype), jax.random.uniform(keys[1], (2,), dtype)
    longest = min(max(batch.active.shape[1] // (4 * states), 2), 64)
    reach = jnp.where(index % 3 == 0, 0, (longest ** uniform[0]).astype(jnp.int32))
    grid = used.reshape(batch.active.shape)
    level = jnp.where(reach == 0, x, _window_means(x, grid, reach))
    spread = _standardized(_window_means(jnp.abs(x - level), grid, reach), used[None])
    both = jnp.concatenate([_standardized(level, used[None]), 2 * uniform[1] * spread])
    seeds = seeding.seed(keys[2], both, used.astype(dtype), states)
    # A stretch of time begins at each of several random steps, and the states take them in turn.
    begins = jax.random.uniform(keys[2], used.shape, dtype) * used.sum() < used * states * 4 ** uniform[1]
    stretches = jnp.cumsum(begins.reshape(grid.shape), 1) + jnp.arange(len(grid))[:, None]
    return jnp.where(index % 6 == 5, stretches.ravel() % states, nearest.closest(both, both[:, seeds]))


@compiled("count")
def starts(key: Array, blank: Params, batch: Batch, count: int) -> Params:
    """`count` models with the shapes of `blank`, stacked."""
    states, dtype = len(blank.initial_probs), blank.initial_probs.dtype
    data, used = batch.observations, _emissions.used(blank.emission, batch.observations)
    batch = lax.stop_gradient(batch)

    def start(index: Array) -> Params:
        keys = jax.random.split(jax.random.fold_in(key, index))
        weights = jnp.where(used, jax.nn.one_hot(_labels(keys[0], index, blank, batch), states, dtype=dtype, axis=0), 0)
        sizes = weights.sum(1, keepdims=True)
        # A share of all the data keeps a small cluster from collapsing, and a probability or a rate from zero, which EM
        # would never leave. A large Gaussian cluster gets none, or a distant one would swamp its variance.
        if isinstance(blank.emission, Categorical):
            borrowed = 1 + sizes / 2
        else:
            few = isinstance(blank.emission, Poisson) or sizes < 2 * len(data.values) + 3
            borrowed = jnp.where(few, 1, 0).astype(dtype)
        shared = weights + borrowed * used / jnp.maximum(used.sum(), 1).astype(dtype)
        pairs = weights[:, :-1] @ weights[:, 1:].T
        pairs += 0.1 * (sizes + 1) * jax.random.uniform(keys[1], (states, states), dtype, 0.1, 1.9) / states
        emission = _components.refit(blank.emission, _components.summarize(blank.emission, data, shared)).value
        return blank.replace(transition_matrix=pairs / pairs.sum(1, keepdims=True), emission=emission)

    return lax.map(start, jnp.arange(count))


@compiled()
def loosened(params: Params) -> Params:
    """A start from a fit to a sample, which rules out nothing that the other data may hold."""

    def mixed(x: Array, axis: int) -> Array:
        return (1 - LOOSENING) * x + LOOSENING * x.mean(axis, keepdims=True)

    emission = params.emission
    if isinstance(emission, Categorical):
        emission = Categorical(mixed(emission.probs, 1))
    elif isinstance(emission, Poisson):
        emission = Poisson(jnp.maximum(emission.rate, LOOSENING))
    return Params(mixed(params.initial_probs, 0), mixed(params.transition_matrix, 1), emission)
