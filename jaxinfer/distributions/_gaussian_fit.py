"""The weighted fit of `K` Gaussians to `N` rows with gaps, in the shapes of `_gaussian_rows`."""

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import factor, small
from jaxinfer.distributions._gaussian_rows import (
    Moments,
    diagonal_moments,
    eliminate,
    eliminate_rows,
    is_diagonal,
    moments_of_errors,
    whole_moments,
)
from jaxinfer.distributions._rows import Rows, sum_in_blocks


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


def _floors(mean: Array, variances: Array, rows: Rows) -> tuple[Array, Array]:
    """The `(K, D)` least variances that floats resolve at these means, and which features vary at all."""
    info, reach = jnp.finfo(mean.dtype), jnp.abs(rows.values - rows.reference).max(1)
    # At zero the spacing of floats sets no limit, so the floor is far below the range of the feature; or below one, if
    # that is always zero.
    scale = jnp.where(reach > 0, reach, jnp.where(rows.reference[:, 0] == 0, 1, 0))
    least = jnp.maximum(jnp.maximum(info.eps * jnp.abs(mean), info.eps**1.5 * scale) ** 2, info.tiny / info.eps)
    return lax.stop_gradient((jnp.maximum(least, (16 + 2 * mean.shape[1]) * info.eps * variances), reach > 0))


def fit(
    mean: Array, spread: Array, rows: Rows, weights: Array, *, free_mean: bool = True, free_spread: bool = True
) -> tuple[Array, Array, Array]:
    """The means and spreads of highest weighted likelihood, and how many variances rest on a floor that the data lack.

    With covariances and gaps this is one step of EM from the given Gaussians. One without weight stays as it is.
    """
    weights, diagonal = jnp.where(rows.used, weights, 0), is_diagonal(mean, spread)
    center, counts = weighted_means(rows, weights, mean)
    center = center if free_mean else mean
    if diagonal:
        _, first, second = diagonal_moments(center, rows, weights)
    else:
        counts, first, second = _full_moments(center, mean, spread, rows, weights)
    alive = has_weight(counts)
    share = factor.reciprocal(counts, alive)
    shift = first * share if free_mean else jnp.zeros_like(first)
    mean = jnp.where(alive, center + shift, mean)
    if not free_spread:
        return mean, spread, jnp.int32(0)
    if diagonal:
        variances = second * share - shift**2
        floors, varies = _floors(mean, variances, rows)
        best, low = jnp.maximum(variances, floors), variances < floors
    else:
        cov = factor.tidy(small.to_lanes(second * share[..., None] - shift[..., None] * shift[:, None]))
        floors, varies = _floors(mean, small.diagonal(cov).T, rows)
        _, rest, raised = eliminate(lax.stop_gradient(cov), cov[:, :0], jnp.ones((len(cov), 1), bool), floors.T)
        low = (raised == floors.T).T
        lift = lax.stop_gradient(jnp.where(low.T, raised - small.diagonal(rest), 0))
        best, alive = small.from_lanes(cov + small.identity(len(cov), cov) * lift), alive[..., None]
    collapsed = (low & varies & has_weight(counts)).sum(dtype=jnp.int32)
    return mean, jnp.where(alive, best, spread.reshape(best.shape)).reshape(spread.shape), collapsed
