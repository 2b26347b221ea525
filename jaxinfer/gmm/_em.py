"""One step of EM, for the iteration driver. It makes one pass over the rows, unless that would cost digits."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.loops import zeros
from jaxinfer._streams import example, fold, repeat, when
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


class Survey(NamedTuple):
    """What one pass learns of the rows."""

    extent: Extent
    total: Array  # of their weights
    gaps: Array  # positive if an entry is missing


class Data(NamedTuple):
    rows: Any  # a `Table`, or a `Stream` of them
    survey: Survey


@compiled()
def survey(table: Table) -> Survey:
    x, weights = lax.stop_gradient((table.x, table.weights))

    def ends(weights: Array, block: Array) -> tuple[Array, Array, Array]:
        unused = jnp.isnan(block) | (weights[:, None] == 0)
        low, high = (-small.stored(jnp.where(unused, -jnp.inf, side * block)).max(0) for side in (-1, 1))
        return low, high, block.sum()

    low, high, sums = Blocks.of(len(x), 4 * x.shape[1]).stack(ends, weights, x)
    return Survey(Extent(low.min(0), -high.min(0)), table.count, jnp.isnan(sums).sum())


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

    def __call__(self, params: Params, data: Data) -> Update:
        mean = params.components.mean
        mean = lax.stop_gradient(mean) if self._free("mean") else mean

        def by_differences(center: Array, rows: Any = data.rows) -> _Expected:
            center = center if self._free("mean") else mean
            return _judge(self, params, fold(partial(_by_differences, self.gaps, params, center), rows), center, None)

        def by_products() -> _Expected:
            found = fold(partial(_by_products, params), data.rows)
            return _judge(self, params, found, params.components.mean, form.origin)

        def improve(_: int, found: _Expected) -> _Expected:
            return when(found.accurate, lambda: found, lambda: by_differences(found.better))

        rows = example(data.rows)
        found = nothing = zeros(jax.eval_shape(by_differences, mean, rows))._replace(better=mean)
        if _products.suits(params, rows.x):
            form = _form(lax.stop_gradient(params))
            found = when(form.accurate & (data.survey.gaps == 0), by_products, lambda: nothing)
        return _maximize(self, params, repeat(data.rows, improve, found, 2), data.survey.extent)


_form = compiled()(_products.form)


@compiled("gaps")
def _by_differences(gaps: bool, params: Params, center: Array, table: Table) -> tuple[Array, Array, Moments]:
    return _passes.expect(params, center, table.x, table.checked_weights, gaps)


@compiled()
def _by_products(params: Params, table: Table) -> tuple[Array, Array, Moments]:
    # Made again, inside the branch, so that the derivatives of a form that is not used cannot spoil the others.
    return _products.expect(params, _form(params), table.x, table.checked_weights)


@compiled("step")
def _judge(step: Step, params: Params, found: tuple, center: Array, origin: Array | None) -> _Expected:
    """Add whether the new variances have kept their digits."""
    counts, first, second = found[2]
    squares = second if second.ndim == 2 else jnp.diagonal(second, 0, 1, 2)
    shift = first * reciprocal(counts, has_weight(counts) & step._free("mean"))
    scatter = squares - first * shift
    lost = first * shift / LEAP**2
    if origin is not None:
        lost = counts * (center + shift - origin) ** 2 / _products.MAGNIFICATION
    if params.covariance in ("tied", "spherical"):
        lost, scatter = (x.sum(0 if params.covariance == "tied" else 1) for x in (lost, scatter))
    sums = Moments(jnp.broadcast_to(counts, first.shape) if second.ndim == 2 else counts, first, second)
    return _Expected(found[0], found[1], sums, center, lax.stop_gradient(center + shift), (lost <= scatter).all())


@compiled("step")
def _maximize(step: Step, params: Params, found: _Expected, extent: Extent) -> Update:
    old = params.components
    mean, spread, low = _gaussian_fit.from_moments(
        found.center,
        old.mean,
        _components.spread_of(old),
        found.sums,
        extent,
        free_mean=step._free("mean"),
        free_spread=step._free("cov", "variance"),
        pooled=params.covariance in ("tied", "spherical"),
    )
    parts = type(old)(mean, spread)
    following, gain = params.replace(components=parts), _gaussian_fit.gain(old, parts, found.counts)
    if "weights" not in step.frozen:
        weights = _components.refit_probs(params.weights, found.counts, 0.0)
        following, gain = following.replace(weights=weights.value), gain + weights.gain
    alive = has_weight(found.counts)
    collapsed = when(~low, lambda: jnp.int32(0), lambda: _collapse(lax.stop_gradient(parts), low, alive))
    return Update(found.loss, following, gain, collapsed)
