"""The data in the form that the fits take."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import spectrum
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._tables import Table
from jaxinfer.factor_analysis import _posterior
from jaxinfer.factor_analysis._posterior import Posterior, Shared

# Up to this many features, many whole rows are replaced by `D + 1` that have the same moments.
REDUCED = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """Rows, and a summary of each feature. Means are measured from the centre.

    Attributes:
        x: The rows; or a root of their covariance, and then their mean.
        weights: Of those, or `None`.
        ones: For the second form, one for the mean and zero for the rest.
        center: `(D,)`.
        mean: `(D,)`, like the variances and the observed weight in `counts`.
        gaps: Whether entries may be missing.
    """

    x: Array
    weights: Array | None
    ones: Array | None
    center: Array
    mean: Array
    variances: Array
    counts: Array
    gaps: bool = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> Array:
        return self.counts.max()

    def floors(self, isotropic: bool) -> Array:
        """The least noise variances: those of rounding the data, or the errors that the factors leave."""
        info, variances = jnp.finfo(self.x.dtype), lax.stop_gradient(self.variances)
        size = jnp.where((self.center == 0) & (variances == 0), 1, self.center)
        floors = jnp.maximum(jnp.maximum((info.eps / 2 * size) ** 2, info.eps**1.5 * variances), info.tiny / info.eps)
        return jnp.where(variances > 0, floors, 0).mean(keepdims=True).clip(floors.min()) if isotropic else floors

    def differences(self, x: Array, ones: Array | None, mean: Array) -> tuple[Array, Array]:
        """Those of a block from `mean`, `(D, B)`, and what is observed."""
        if self.gaps:
            errors, observed = _posterior.differences(x, self.center)
            return jnp.where(observed, errors - mean[:, None], 0), observed
        errors = x - self.center - mean if ones is None else x - ones[:, None] * mean
        return errors.T, jnp.ones((len(mean), 1), bool)

    def sum(self, read: Callable[[Posterior, Array, Array], Any], mean: Array, loadings: Array, noise: Array) -> Any:
        """The sum of `read(posterior, weights, ones)` over blocks."""
        shared = None if self.gaps else Shared.of(loadings, noise)

        def block(weights: Array, x: Array, ones: Array | None) -> Any:
            errors, observed = self.differences(x, ones, mean)
            found = shared.posterior(errors) if shared else _posterior.with_gaps(loadings, noise, errors, observed)
            return read(found, weights, jnp.ones_like(weights) if ones is None else ones)

        return Blocks.of(len(self.x), _posterior.entries(loadings, self.gaps)).sum(
            block, self.weights, self.x, self.ones
        )


def negative_log_likelihood(found: Posterior, weights: Array, ones: Array, noise: Array) -> Array:
    distances, volumes = found.terms(noise)
    return (weights * (distances + ones * volumes)).sum() / 2


@compiled("gaps", "reduce")
def summarize(table: Table, gaps: bool, reduce: bool) -> Data:
    """`reduce` allows the second form, which has no derivatives of its own."""
    x, weights = table.x, table.checked_weights
    if reduce and not gaps and x.shape[1] < min(len(x), REDUCED + 1):
        rows = spectrum.centered(x, weights)
        mean, cov = spectrum.covariance(rows)
        root, counts = spectrum.root(rows, mean, cov), jnp.full_like(mean, table.count)
        ones = jnp.zeros(len(mean) + 1, x.dtype).at[-1].set(1)
        stacked, variances = jnp.concatenate([root, mean[None]]), (root**2).sum(0) + 0 * cov.sum()
        return Data(stacked, jnp.full_like(ones, table.count), ones, rows.x_center, mean, variances, counts, False)

    def moments(center: Array) -> Array:
        def block(weights: Array, x: Array) -> Array:
            errors, observed = _posterior.differences(x, center)
            terms = jnp.stack([observed.astype(x.dtype), errors if gaps else (x - center).T, errors**2])
            return (terms * weights).sum(-1)

        return Blocks.of(len(x), 4 * x.shape[1]).sum(block, weights, x)

    counts, first, _ = lax.stop_gradient(moments(jnp.zeros_like(x[0])))
    center = first / counts
    counts, first, second = moments(center)
    variances = jnp.maximum(second / counts - (first / counts) ** 2, 0)
    return Data(x, weights, None, center, first / counts, variances, counts, gaps)


def has_gaps(table: Table, allow_missing: Any) -> bool | None:
    """`None` if only the compiled program can tell. Concrete data must have an observation of each feature."""
    if not _inputs.as_flag("allow_missing", allow_missing):
        return False
    if _inputs.is_traced(table.x):
        return None
    return _tables.has_gaps(table)


def explain(loss: Array, table: Table, gaps: bool | None) -> None:
    """`_tables.explain`, for a fit."""
    if not _inputs.is_traced((loss, table)):
        _tables.explain(np.where(math.isinf(loss), np.nan, loss), table, missing=bool(gaps))
