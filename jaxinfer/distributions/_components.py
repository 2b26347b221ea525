"""A distribution with a leading axis of `K` components, against `N` rows: what mixtures and hidden chains need of it.

Data are `Rows`, or `(N,)` symbols for a `Categorical`, with -1 where there is none. Weights are `(K, N)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import draws, factor, nearest, small
from jaxinfer._numerics.arithmetic import log
from jaxinfer._numerics.columns import BLOCK_ENTRIES, sum_in_blocks
from jaxinfer._numerics.small import from_lanes, to_lanes
from jaxinfer.distributions import _discrete, _gaussian, _gaussian_fit, _gaussian_rows
from jaxinfer.distributions._discrete import Categorical, Poisson
from jaxinfer.distributions._gaussian import DiagonalGaussian, Gaussian
from jaxinfer.distributions._gaussian_fit import has_weight

Components = Gaussian | DiagonalGaussian | Categorical | Poisson

# A running sum of weights takes about this many rows, beyond which it would lose digits.
TALLIED = 4096


class Refit(NamedTuple):
    """The result of an M step."""

    value: Any
    gain: Array  # a lower bound on the rise of the weighted log-likelihood, free of cancellation
    collapsed: Array  # how many variances rest on a floor


def spread_of(g: Gaussian | DiagonalGaussian) -> Array:
    return g.cov if isinstance(g, Gaussian) else g.variance


def probabilities(components: Categorical, symbols: Array) -> Array:
    """The `(K, N)` probability of each symbol under each component."""
    return _discrete.look_up(components.probs, jnp.arange(len(components.probs))[:, None], symbols)


def log_probabilities(components: Components, data: Any) -> Array:
    """The `(K, N)` log density of each row under each component."""
    if isinstance(components, Categorical):
        return log(probabilities(components, data))
    if isinstance(components, Poisson):

        def term(x: Array, observed: Array, rate: Array) -> Array:
            return jnp.where(observed, _discrete.count_terms(rate, x), 0)

        constants = jnp.where(data.observed, _discrete.count_constants(data.values), 0).sum(0)
        return constants + small.reduce_terms(jnp.add, term, data.values, data.observed, components.rate.T[..., None])
    mean, spread = components.mean, spread_of(components)
    return _gaussian_rows.table(mean, spread, data, _gaussian_rows.whitener(mean, spread))


def refit_probs(probs: Array, counts: Array, pseudocount: Array | float) -> Refit:
    """The most probable `(..., V)` probabilities given their counts. Zeros stay, as do rows without counts."""
    counts = jnp.where(probs > 0, counts + pseudocount, 0)
    totals = counts.sum(-1, keepdims=True)
    best = jnp.where(has_weight(totals), counts * factor.reciprocal(totals, has_weight(totals)), probs)
    old, new, totals = lax.stop_gradient((probs, best, totals))
    return Refit(best, (totals * (jnp.sqrt(new) - jnp.sqrt(old)) ** 2).sum(), jnp.int32(0))


def _tally(symbols: Array, weights: Array, size: int) -> Array:
    def block(symbols: Array, weights: Array) -> Array:
        return jnp.zeros((size, len(weights)), weights.dtype).at[symbols].add(weights.T, wrap_negative_indices=False).T

    return sum_in_blocks(block, BLOCK_ENTRIES / max(TALLIED, 4 * size), symbols, weights)


def summarize(components: Components, data: Any, weights: Array, frozen: frozenset[str] = frozenset()) -> Any:
    """The sufficient statistics of weighted rows, for `refit`; a summary in the sense of `_streams`."""
    if frozen >= vars(components).keys():
        return None
    if isinstance(components, Categorical):
        return _tally(data, weights, components.probs.shape[1])
    if isinstance(components, Poisson):
        return _gaussian_rows.diagonal_moments(jnp.zeros_like(components.rate), data, weights)[:2]
    summary = _gaussian_fit.summarize(components.mean, spread_of(components), data, weights, "mean" not in frozen)
    return summary, jnp.where(data.used, weights, 0).sum(1)


def refit(components: Components, summary: Any, frozen: frozenset[str] = frozenset(), pseudocount: Any = 0.0) -> Refit:
    """Fit each component, given its `frozen` fields. The pseudocount is for symbols."""
    if summary is None:
        return Refit(components, jnp.zeros((), jax.tree.leaves(components)[0].dtype), jnp.int32(0))
    if isinstance(components, Categorical):
        result = refit_probs(components.probs, summary, pseudocount)
        return result._replace(value=Categorical(result.value))
    if isinstance(components, Poisson):
        counts, sums = summary
        rate = jnp.where(has_weight(counts), sums / jnp.where(has_weight(counts), counts, 1), components.rate)
        gain = (counts * (jnp.sqrt(rate) - jnp.sqrt(components.rate)) ** 2).sum()
        return Refit(Poisson(rate), lax.stop_gradient(gain), jnp.int32(0))
    (center, sums, extent), counts = summary
    free = {"free_mean": "mean" not in frozen, "free_spread": frozen <= {"mean"}}
    mean, spread, low = _gaussian_fit.from_moments(center, components.mean, spread_of(components), sums, extent, **free)
    fitted = type(components)(mean, spread)
    return Refit(fitted, _gaussian_fit.gain(components, fitted, counts), low.sum(dtype=jnp.int32))


def draw(key: Array, components: Any, chosen: Array) -> Array:
    """A draw from each `chosen` component, of any distribution that has `.sample(key)`."""
    if isinstance(components, Categorical):
        uniform = draws.uniform(key, chosen.shape, components.probs.dtype)
        return _discrete.search(_discrete.thresholds(components.probs), chosen, uniform)
    if isinstance(components, Poisson):
        return _discrete.draw_counts(key, components.rate[chosen])
    if isinstance(components, DiagonalGaussian):
        return _gaussian.draw(key, DiagonalGaussian(components.mean[chosen], components.variance[chosen]))
    if isinstance(components, Gaussian):
        roots, mean = from_lanes(factor.root(to_lanes(components.cov))), components.mean
        noise = draws.normal(key, (*chosen.shape, mean.shape[1]), mean.dtype)
        columns = jnp.moveaxis(roots, -1, 0), jnp.moveaxis(noise, -1, 0)[..., None]
        return mean[chosen] + small.reduce_terms(jnp.add, lambda column, z: nearest.take(column, chosen) * z, *columns)
    rows = jax.random.split(key, chosen.size), chosen.ravel()
    found = lax.map(lambda row: components.sample(row[0])[row[1]], rows, batch_size=min(chosen.size, 4096))
    return found.reshape(chosen.shape + found.shape[1:])


def num_params(components: Components) -> int:
    """The free parameters of all components."""
    if isinstance(components, Categorical):
        return components.probs.size - len(components.probs)
    if isinstance(components, Gaussian):
        return components.mean.size * (components.mean.shape[1] + 3) // 2
    return sum(x.size for x in jax.tree.leaves(components))
