"""The weighted fit of `K` Gaussians to `N` rows with gaps, in the shapes of `_gaussian_rows`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.columns import sum_in_blocks
from jaxinfer.distributions._gaussian import Normal
from jaxinfer.distributions._gaussian_rows import (
    Moments,
    diagonal_moments,
    eliminate,
    eliminate_rows,
    is_diagonal,
    moments_of_errors,
    unless_definite,
    whole_moments,
)
from jaxinfer.distributions._rows import Rows


def has_weight(totals: Array) -> Array:
    """Whether a sum of weights is large enough to divide by, under differentiation too."""
    return totals > 8 * jnp.finfo(totals.dtype).tiny ** 0.5


def weighted_means(rows: Rows, weights: Array, default: Array) -> tuple[Array, Array]:
    """The `(K, D)` means of the observed entries under `(K, N)` weights, or the `default`; and their total weights."""
    counts, offsets, _ = diagonal_moments(jnp.broadcast_to(rows.reference.T, default.shape), rows, weights)
    means = rows.reference.T + offsets / jnp.where(has_weight(counts), counts, 1)
    return jnp.where(has_weight(counts), means, default), counts


def _full_moments(center: Array, mean: Array, cov: Array, rows: Rows, weights: Array) -> Moments:
    """With outer products, which at the gaps are expected under `mean` and `cov`."""

    def with_gaps(values: Array, observed: Array, weights: Array) -> Moments:
        errors, unknown, _ = eliminate_rows(mean, cov, values, observed)
        expected = (mean - center)[..., None] - jnp.swapaxes(errors[:, 0], 0, 1)
        sums = moments_of_errors(jnp.where(observed, values - center[..., None], expected), weights)
        both = (~observed[:, None] & ~observed)[:, :, None]
        return sums._replace(second=sums.second + small.from_lanes((jnp.where(both, unknown, 0) * weights).sum(-1)))

    return rows.branch(
        lambda: whole_moments(center, rows.values, weights),
        lambda: sum_in_blocks(with_gaps, cov.size, rows.values, rows.observed, weights),
    )


def moments(center: Array, mean: Array, spread: Array, rows: Rows, weights: Array) -> Moments:
    """About `(K, D)` centres, of the kind that the spread needs. The weights are zero for rows that are not used."""
    if is_diagonal(mean, spread):
        return diagonal_moments(center, rows, weights)
    return _full_moments(center, mean, spread, rows, weights)


class Extent(NamedTuple):
    """The least and the largest value of each feature, `(D,)`; `inf` and `-inf` if there is none."""

    low: Any
    high: Any

    @property
    def reference(self) -> Array:
        """A value within the range."""
        return jnp.where(self.low <= self.high, self.low, 0)

    @property
    def reach(self) -> Array:
        return jnp.maximum(self.high - self.low, 0)

    def merge(self, other: "Extent") -> "Extent":
        return Extent(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def _resolution(size: int, dtype: jnp.dtype) -> float:
    """The least share of a variance that a covariance of so many features can leave unexplained."""
    return (16 + 2 * size) * float(jnp.finfo(dtype).eps)


def _floors(mean: Array, variances: Array, extent: Extent) -> Array:
    """The `(K, D)` least variances that floats resolve at these means."""
    info = jnp.finfo(mean.dtype)
    # At zero the spacing of floats sets no limit, so the floor is far below the range of the feature; or below one, if
    # that is always zero.
    scale = jnp.where(extent.reach > 0, extent.reach, jnp.where(extent.reference == 0, 1, 0))
    least = jnp.maximum(jnp.maximum(info.eps * jnp.abs(mean), info.eps**1.5 * scale) ** 2, info.tiny / info.eps)
    return lax.stop_gradient(jnp.maximum(least, _resolution(mean.shape[1], mean.dtype) * variances))


def _lifts(cov: Array, floors: Array) -> tuple[Array, Array]:
    """What to add to the `(D, K)` variances so that none, given the earlier features, is under its floor; and where."""

    def lift() -> tuple[Array, Array]:
        _, rest, raised = eliminate(cov, cov[:, :0], jnp.ones((len(cov), 1), bool), floors)
        return jnp.where(raised == floors, raised - small.diagonal(rest), 0), raised == floors

    return unless_definite(cov, floors, lambda: (jnp.zeros_like(floors), jnp.zeros(floors.shape, bool)), lift)


def _nearly_singular(cov: Array) -> Array:
    """For `(K, D, D)` matrices. Rounding can lift the last pivot of a singular one far above its floor."""
    size, cov = cov.shape[1], lax.stop_gradient(cov)
    shrunk = cov * (1 - _resolution(size, cov.dtype) * jnp.eye(size, dtype=cov.dtype))
    return jnp.isnan(lax.linalg.cholesky(shrunk, symmetrize_input=False)[:, -1, -1])


def from_moments(
    center: Array,
    mean: Array,
    spread: Array,
    sums: Moments,
    extent: Extent,
    *,
    free_mean: bool = True,
    free_spread: bool = True,
    pooled: bool = False,
) -> tuple[Array, Array, Array]:
    """The most likely means and spreads, and `(K, D)` flags for the variances that rest on a floor that the data lack.

    A Gaussian without weight stays as it is. `pooled` covariances are the same for all Gaussians, and pooled variances
    for all features.
    """
    counts, first, second = sums
    alive, varies = has_weight(counts), extent.reach > 0
    shift = first * factor.reciprocal(counts, alive) if free_mean else jnp.zeros_like(first)
    mean = jnp.where(alive, center + shift, mean)
    if not free_spread:
        return mean, spread, jnp.zeros(mean.shape, bool)
    if second.ndim == 2:
        scatter, counts = second - first * shift, jnp.broadcast_to(counts, second.shape)
        scatter, counts = (x.sum(1, keepdims=True) if pooled else x for x in (scatter, counts))
        changed = has_weight(counts)
        variances = scatter * factor.reciprocal(counts, changed)
        floors = _floors(mean, variances, extent)
        floors = jnp.where(varies | ~varies.any(), floors, 0).max(1, keepdims=True) if pooled else floors
        best, low = jnp.broadcast_to(jnp.maximum(variances, floors), mean.shape), variances < floors
    else:
        scatter = second - first[..., None] * shift[:, None]
        scatter, counts = (x.sum(0, keepdims=True) if pooled else x for x in (scatter, counts))
        changed = has_weight(counts)[..., None]
        cov = factor.tidy(small.to_lanes(scatter * factor.reciprocal(counts[..., None], changed)))
        floors = _floors(mean, small.diagonal(cov).T, extent)
        floors = jnp.where(alive, floors, 0).max(0, keepdims=True) if pooled else floors
        lift, low = _lifts(lax.stop_gradient(cov), floors.T)
        best, low = small.from_lanes(cov + small.identity(len(cov), cov) * lift), low.T
        if len(cov) > 2:
            low = low.at[:, 0].set(low[:, 0] | (_nearly_singular(best) & ~low.any(1)))
    best = jnp.where(changed, best, spread.reshape(second.shape)).reshape(spread.shape)
    return mean, best, low & varies & alive


class Summary(NamedTuple):
    """What `from_moments` needs of weighted rows."""

    center: Array  # (K, D)
    sums: Moments
    extent: Extent

    def _about(self, center: Array) -> Moments:
        (weight, first, second), gap = self.sums, self.center - center
        moved = first + weight * gap
        if second.ndim == 2:
            return Moments(weight, moved, second + (first + moved) * gap)
        return Moments(weight, moved, second + first[..., None] * gap[:, None] + gap[..., None] * moved[:, None])

    def merge(self, other: "Summary") -> "Summary":
        """About a centre between the two, so that nothing cancels."""
        total = self.sums.weight + other.sums.weight
        center = self.center + other.sums.weight / np.where(total > 0, total, 1) * (other.center - self.center)
        sums = jax.tree.map(np.add, self._about(center), other._about(center))
        return Summary(center, sums, self.extent.merge(other.extent))


def summarize(mean: Array, spread: Array, rows: Rows, weights: Array, free_mean: bool) -> Summary:
    """Of rows with `(K, N)` weights. With covariances and gaps, the fit to it is one step of EM."""
    weights, values = jnp.where(rows.used, weights, 0), lax.stop_gradient(rows.values)
    center = weighted_means(rows, weights, mean)[0] if free_mean else mean
    seen = jnp.broadcast_to(rows.observed.any(1), len(values))
    extent = Extent(jnp.where(seen, values.min(1), jnp.inf), jnp.where(seen, values.max(1), -jnp.inf))
    return Summary(center, moments(center, mean, spread, rows, weights), extent)


def gain(old: Normal, new: Normal, counts: Array) -> Array:
    """A lower bound on what a fit to `(K,)` total weights gained: two Gaussians diverge as much as any one feature."""
    old, new, counts = lax.stop_gradient((old, new, counts))
    steps = ((new.mean - old.mean) ** 2 / 2 + (new.stddev - old.stddev) ** 2 / 2) / old.variance
    return (counts * jnp.where(old.variance > 0, steps, 0).max(1)).sum()
