"""Principal component analysis.

    x ≈ mean + scores @ components

The `M` components are the orthonormal directions that leave the least squared error.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _charts, _inputs, _tables
from jaxinfer._fitting import Fit, Update, closed_form, iterate, schedule, with_result
from jaxinfer._numerics import small, spectrum
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal, safe_sqrt
from jaxinfer._numerics.rows import Rows
from jaxinfer._numerics.spectrum import Spectrum
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._streams import Chunks
from jaxinfer._streams.stand_ins import stand_ins
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, field, nonnegative, parameters

__all__ = ["Params", "fit", "num_params", "reconstruct", "transform"]

# The randomised solver follows this many directions more than it keeps.
SPARE = 10
_AXES = {"mean": "D", "components": "MD", "explained_variance": "M", "residual_variance": ""}


@parameters
class Params(Replaceable):
    """Principal axes.

    Attributes:
        mean: `(D,)`.
        components: `(M, D)`, orthonormal rows. The largest entry of each is positive.
        explained_variance: `(M,)`, the variance along each, in falling order; zero beyond the rank of the data.
        residual_variance: The sum of the variances in all other directions.
    """

    mean: Array
    components: Array
    explained_variance: Array = field(constraint=nonnegative)
    residual_variance: Array = field(constraint=nonnegative, default=0.0)

    def _structure(self) -> dict[str, _charts.Chart | str]:
        return {"components": _charts.Orthonormal()}

    @property
    def explained_variance_ratio(self) -> Array:
        """`(M,)`, the share of each component in the total variance."""
        variances = jnp.asarray(self.explained_variance)
        total = (variances.sum(-1) + self.residual_variance)[..., None]
        return variances * reciprocal(total, total != 0)


@pooling
def fit(
    x: Any,
    num_components: int,
    *,
    sample_weight: Any = None,
    key: Array | None = None,
    max_iters: int = 100,
    tol: float = 1e-3,
    progress: bool | None = None,
) -> Fit[Params]:
    """Find the directions of largest variance. The loss is the mean squared distance of a row from its reconstruction.

    The fit is differentiable, also where variances tie, as far as a result does not depend on how a tie is broken.

    Args:
        x: `(N, D)`; or `Chunks` of `x` or `(x, sample_weight)`, which always get the exact solver.
        num_components: `M`, at most `N` and `D`.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        key: A random key selects the randomised solver, which is faster for a few components of a large matrix.
        max_iters: The most steps of that solver, each one pass over the data.
        tol: It stops when a step changes no kept variance by more than this share.
        progress: Whether it shows a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> result = fit([[1.0, 1.0], [-1.0, -1.0], [0.5, -0.5], [-0.5, 0.5]], 1)
        >>> print(result.params.components.round(3), result.params.explained_variance.round(3), result.loss.round(3))
        [[0.707 0.707]] [1.] 0.25
    """
    plan = schedule("pca.fit", max_iters, tol, progress)
    if isinstance(x, Chunks):
        table, key = stand_ins(x, {"x": x, "sample_weight": sample_weight}), None
    else:
        table, _ = _tables.accept(x, None, sample_weight)
    count = _tables.as_components(num_components, table)
    if key is None:
        result = _fit(table, count)
    else:
        _inputs.check_key(key)
        table = _inputs.on_device(table)
        start, data = _begin(key, table, count)
        steps = iterate(_Step(count), [start], (lax.stop_gradient(table), data), data.total, plan)
        result = _finish(steps, table, data, count)
    _tables.explain(result.loss, table)
    return result


def _rows(table: Table) -> Rows:
    rows = spectrum.centered(table.x, table.checked_weights)
    return rows if table.x_origin is None else rows.replace(x_center=table.centers(True)[0], centered=True)


def _params(rows: Rows, found: Spectrum) -> Params:
    found = spectrum.differentiable(found, rows)
    return Params(rows.x_center + found.mean, found.axes.T, jnp.diag(found.cov), found.rest)


@compiled("count")
def _fit(table: Table, count: int) -> Fit[Params]:
    rows = _rows(table)
    params = _params(rows, spectrum.decompose(rows, count))
    return closed_form(params, params.residual_variance)


class _Summary(NamedTuple):
    center: Array
    mean: Array  # about the centre
    total: Array  # of the variances


@compiled("count")
def _begin(key: Array, table: Table, count: int) -> tuple[tuple[Array, Array], _Summary]:
    rows = _rows(lax.stop_gradient(table))
    mean, shape = spectrum.means(rows), (rows.size, min(count + SPARE, *rows.x.shape))
    basis = jnp.linalg.qr(jax.random.normal(key, shape, mean.dtype))[0]
    return (basis, jnp.zeros(count, mean.dtype)), _Summary(rows.x_center, mean, spectrum.variances(rows, mean).sum())


@dataclasses.dataclass(frozen=True)
class _Step:
    """Subspace iteration, on an orthonormal basis and the variances that the one before it held."""

    count: int

    def __call__(self, params: tuple[Array, Array], data: tuple[Table, _Summary]) -> Update:
        (basis, before), (table, summary) = params, data
        image = spectrum.times(_rows(table).replace(x_center=summary.center), summary.mean, basis)
        values, vectors = (a[..., ::-1] for a in jnp.linalg.eigh(basis.T @ image))
        kept = values[: self.count]
        resolved = kept > (100 * jnp.finfo(kept.dtype).eps) ** 2 * kept[0]
        change = (jnp.abs(kept - before) * reciprocal(kept, resolved)).max()
        # The change stands in for the next one, which is smaller.
        following = jnp.linalg.qr(image @ vectors)[0], kept
        return Update(summary.total - kept.sum(), following, change * summary.total, jnp.int32(0))


@compiled("count")
def _finish(steps: Fit, table: Table, summary: _Summary, count: int) -> Fit[Params]:
    """The exact axes within the span that the steps found."""
    rows, basis = _rows(table), steps.params[0]
    fixed = lax.stop_gradient(rows)
    scores = _tables.project(fixed.x, summary.center, basis)
    within = spectrum.decompose(spectrum.centered(scores, fixed.weights), count)
    axes = basis @ within.axes

    def squared_errors(x: Array, _: Array, weights: Array) -> Array:
        x = x.T - summary.mean
        return ((x - x @ axes @ axes.T) ** 2).sum(1) @ weights / fixed.count

    rest = summary.total - jnp.trace(within.cov)
    accurate = rest > float(jnp.finfo(rest.dtype).eps) ** spectrum.RESOLVED * summary.total
    rest = lax.cond(accurate, lambda: rest, lambda: fixed.sum(squared_errors))
    params = _params(rows, Spectrum(summary.mean, axes * spectrum.signs(axes), within.cov, rest))
    return with_result(steps, params, params.residual_variance)


@on_any_mesh
def transform(params: Params, x: Any, *, whiten: bool = False) -> Array:
    """The `(N, M)` scores of the rows. Whitened ones have unit variance, or are zero for a component without any."""
    params, table, _ = _tables.accept_params(params, Params, _AXES, x)
    return _tables.explained(_transform(params, table.x, _inputs.as_flag("whiten", whiten)), table)


@compiled("whiten")
def _transform(params: Params, x: Array, whiten: bool) -> Array:
    spread = safe_sqrt(params.explained_variance)
    axes = params.components.T * (reciprocal(spread, spread != 0) if whiten else 1)
    return _tables.project(x, params.mean, axes)


@on_any_mesh
def reconstruct(params: Params, scores: Any, *, whiten: bool = False) -> Array:
    """The `(N, D)` rows that have the `(N, M)` scores; the inverse of `transform` with the same `whiten`."""
    params, scores = _tables.accept_latents(params, Params, _AXES, "scores", scores)
    return _reconstruct(params, scores, _inputs.as_flag("whiten", whiten))


@compiled("whiten")
def _reconstruct(params: Params, scores: Array, whiten: bool) -> Array:
    return params.mean + small.rows_times(
        scores * (safe_sqrt(params.explained_variance) if whiten else 1), params.components
    )


def num_params(params: Params) -> int:
    """The mean, the orthonormal components and their variances."""
    _inputs.check_type(params, Params)
    count, size = np.shape(params.components)
    return size + count * size - count * (count - 1) // 2
