"""Starts for EM from the data alone: clusters of the standardised features, which each start stretches at random."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import seeding
from jaxinfer._numerics import nearest
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._tables import Table
from jaxinfer.distributions import DiagonalGaussian, Gaussian
from jaxinfer.gmm._params import Params

# Two starts in three take so many of Lloyd's steps from their seeds.
LLOYD_STEPS = 8


class _Units(NamedTuple):
    mean: Array  # (D,)
    scale: Array  # (D,)

    def standardize(self, x: Array) -> Array:
        return jnp.where(jnp.isnan(x), 0, (x - self.mean) / self.scale)


def _units(data: Table, reference: Array, covariance: str) -> _Units:
    def average(term: Callable[[Array], Array]) -> Array:
        def block(weights: Array, x: Array) -> Array:
            return jnp.where(jnp.isnan(x), 0, weights[:, None] * jnp.stack([term(x), jnp.ones_like(x)])).sum(1)

        total, count = Blocks.of(*data.x.shape).sum(block, data.weights, data.x)
        return total * reciprocal(count, count != 0)

    mean = reference + average(lambda x: x - reference)
    variances = average(lambda x: (x - mean) ** 2)
    variances = jnp.full_like(mean, variances.mean()) if covariance == "spherical" else variances
    return _Units(mean, jnp.sqrt(jnp.where(variances == 0, 1, variances)))


@compiled("count", "covariance", "size")
def sample(key: Array, data: Table, reference: Array, count: int, covariance: str, size: int) -> Table:
    data = lax.stop_gradient(data)
    x, weights = seeding.sample(
        jax.random.fold_in(key, 1), data.x, data.weights, count, size, _units(data, reference, covariance).standardize
    )
    return data._replace(x=x, weights=weights)


@compiled("count", "covariance", "runs")
def starts(key: Array, data: Table, reference: Array, count: int, covariance: str, runs: int) -> Params:
    """`runs` models, stacked. `reference` is a value within the range of each feature."""
    data = lax.stop_gradient(data)
    units, (_, size), dtype = _units(data, reference, covariance), data.x.shape, data.x.dtype
    x, weights = units.standardize(data.x), jnp.ones_like(data.x[:, 0]) if data.weights is None else data.weights
    seen = ~jnp.isnan(data.x) * weights[:, None]

    def averages(values: Array, labels: Array) -> Array:
        totals = nearest.tally(seen, labels, count)
        return nearest.tally(seen * values, labels, count) * reciprocal(totals, totals > 0)

    def start(key: Array, index: Array) -> Params:
        keys = jax.random.split(key)
        stretch = jnp.exp(jax.random.normal(keys[0], (size,), dtype) * (index % 4).astype(dtype) / 2)
        view = x * stretch

        def lloyd(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            labels = nearest.assign(state[0] * stretch, view)[0]
            return averages(x, labels), labels

        seeds = x[seeding.seed(keys[1], view.T, weights, count)], jnp.zeros(len(x), jnp.int32)
        mean, labels = lax.fori_loop(0, jnp.where(index % 3 == 2, 1, LLOYD_STEPS), lloyd, seeds)
        shares = nearest.tally(weights, labels, count) / weights.sum() + 1 / len(x)
        shares, variances = shares / shares.sum(), averages((x - mean[labels]) ** 2, labels)
        pooled = (shares[:, None] * variances).sum(0)
        pooled = jnp.where(pooled > jnp.finfo(dtype).eps ** 2, pooled, 0.01)
        # A cluster of very few rows, or of one value, borrows the spread of the others, so as not to collapse at once.
        few = nearest.tally((weights > 0).astype(dtype), labels, count)[:, None] < 5
        borrow = few | (variances <= jnp.finfo(dtype).eps ** 2) | (covariance == "tied")
        mean, variances = units.mean + mean * units.scale, jnp.where(borrow, pooled, variances) * units.scale**2
        if covariance in ("full", "tied"):
            return Params(shares, Gaussian(mean, variances[..., None] * jnp.eye(size, dtype=dtype)), covariance)
        if covariance == "spherical":
            variances = jnp.broadcast_to(variances.mean(1, keepdims=True), mean.shape)
        return Params(shares, DiagonalGaussian(mean, variances), covariance)

    return lax.map(lambda run: start(*run), (jax.random.split(jax.random.fold_in(key, 0), runs), jnp.arange(runs)))
