"""One step of EM, for the iteration driver. It makes one pass over the rows, unless that would cost digits."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import small
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.loops import zeros
from jaxinfer._tables import Table
from jaxinfer.distributions import _components, _gaussian_fit
from jaxinfer.distributions._gaussian import Normal
from jaxinfer.distributions._gaussian_fit import Extent, has_weight
from jaxinfer.distributions._gaussian_rows import Moments
from jaxinfer.gmm import _passes, _products
from jaxinfer.gmm._params import Params

# Moments are taken again if a mean moves by more than this many of its new standard deviations.
LEAP = 4
# A component stands alone if, in some feature, it is this many standard deviations from each of the others.
ALONE = 5


class Data(NamedTuple):
    x: Array
    weights: Array | None
    extent: Extent
    whole: Array  # whether no entry is missing


@compiled()
def prepare(table: Table) -> tuple[Data, Array]:
    """The data, and their total weight."""
    x, weights = lax.stop_gradient((table.x, table.weights))
    blocks = Blocks.of(len(x), 4 * x.shape[1])

    def ends(index: Array) -> tuple[Array, Array, Array]:
        block = blocks.take(index, x)
        unused = jnp.isnan(block) if weights is None else jnp.isnan(block) | (blocks.take(index, weights)[:, None] == 0)
        low, high = (-small.stored(jnp.where(unused, -jnp.inf, side * block)).max(0) for side in (-1, 1))
        return low, high, jnp.isnan(block.sum())

    low, high, gaps = lax.map(ends, jnp.arange(blocks.count))
    low, high = low.min(0), -high.min(0)
    extent = Extent(jnp.where(low <= high, low, 0), jnp.maximum(high - low, 0))
    return Data(table.x, table.checked_weights, extent, ~gaps.any()), table.count


class _Expected(NamedTuple):
    loss: Array
    counts: Array  # (K,)
    sums: Moments
    center: Array  # (K, D), about which they are taken
    better: Array  # the centre for another pass
    accurate: Array


def _collapse(parts: Normal, low: Array, alive: Array) -> Array:
    """Zero if no variance rests on a floor. Beyond one, it counts only those that the data are unlikely to call for.

    Collinear features put every component on a floor, and a cluster that stands alone may truly be a point.
    """
    floors = low.sum(1, dtype=jnp.int32)
    excess = floors - jnp.where(alive, floors, floors.max()).min()
    near = lax.map(lambda mean: ((mean - parts.mean) ** 2 <= ALONE**2 * parts.variance).all(1) & alive, parts.mean)
    return (low.any() + jnp.where(alive & (near.sum(1) > 1), excess, 0).sum()).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Step:
    gaps: bool  # whether entries may be missing
    frozen: frozenset[str] = frozenset()

    def _free(self, *names: str) -> bool:
        return self.frozen.isdisjoint({"components", *(f"components.{name}" for name in names)})

    def _judge(self, params: Params, found: tuple, center: Array, origin: Array | None) -> _Expected:
        """Add whether the new variances have kept their digits."""
        counts, first, second = found[2]
        squares = second if second.ndim == 2 else jnp.diagonal(second, 0, 1, 2)
        shift = first * reciprocal(counts, has_weight(counts) & self._free("mean"))
        scatter = squares - first * shift
        lost = first * shift / LEAP**2
        if origin is not None:
            lost = counts * (center + shift - origin) ** 2 / _products.MAGNIFICATION
        if params.covariance in ("tied", "spherical"):
            lost, scatter = (x.sum(0 if params.covariance == "tied" else 1) for x in (lost, scatter))
        sums = Moments(jnp.broadcast_to(counts, first.shape) if second.ndim == 2 else counts, first, second)
        return _Expected(found[0], found[1], sums, center, lax.stop_gradient(center + shift), (lost <= scatter).all())

    def _expect(self, params: Params, data: Data) -> _Expected:
        mean = params.components.mean
        mean = lax.stop_gradient(mean) if self._free("mean") else mean

        @jax.jit  # traced once, for the shapes and for the loop
        def by_differences(center: Array) -> _Expected:
            center = center if self._free("mean") else mean
            return self._judge(params, _passes.expect(params, center, data.x, data.weights, self.gaps), center, None)

        def by_products() -> _Expected:
            form = _products.form(params)
            found = _products.expect(params, form, data.x, data.weights)
            return self._judge(params, found, params.components.mean, form.origin)

        def improve(found: _Expected, _: None) -> tuple[_Expected, None]:
            return lax.cond(everywhere(found.accurate), lambda: found, lambda: by_differences(found.better)), None

        found = nothing = zeros(by_differences.eval_shape(mean))._replace(better=mean)
        if _products.suits(params, data.x):
            usable = _products.form(lax.stop_gradient(params)).accurate & data.whole
            found = lax.cond(everywhere(usable), by_products, lambda: nothing)
        return lax.scan(improve, found, length=2)[0]

    def __call__(self, params: Params, data: Data) -> Update:
        found, old = self._expect(params, data), params.components
        mean, spread, low = _gaussian_fit.from_moments(
            found.center,
            old.mean,
            _components.spread_of(old),
            found.sums,
            data.extent,
            free_mean=self._free("mean"),
            free_spread=self._free("cov", "variance"),
            pooled=params.covariance in ("tied", "spherical"),
        )
        parts = type(old)(mean, spread)
        following, gain = params.replace(components=parts), _gaussian_fit.gain(old, parts, found.counts)
        if "weights" not in self.frozen:
            weights = _components.refit_probs(params.weights, found.counts, 0.0)
            following, gain = following.replace(weights=weights.value), gain + weights.gain
        alive = has_weight(found.counts)
        collapsed = lax.cond(
            everywhere(~low), lambda: jnp.int32(0), lambda: _collapse(lax.stop_gradient(parts), low, alive)
        )
        return Update(found.loss, following, gain, collapsed)
