"""Maximum likelihood from the data alone."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxinfer import _inputs, _tables
from jaxinfer._fitting import Fit, Race, Schedule, closed_form, closed_unless, quasi_newton, schedule, without_history
from jaxinfer._numerics import batching, spectrum
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling
from jaxinfer._tables import Table
from jaxinfer.factor_analysis import _data, _descent
from jaxinfer.factor_analysis._data import Data
from jaxinfer.factor_analysis._descent import Likelihood, Point
from jaxinfer.factor_analysis._params import NOISES, Params

RESTARTS = 8


@pooling
def fit(
    x: Any,
    num_components: int,
    *,
    noise: str = "diagonal",
    sample_weight: Any = None,
    allow_missing: bool = True,
    num_restarts: int | None = None,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood. The loss is its negative logarithm.

    The loadings are rotated so that the factors are independent given a row, the best determined first. Isotropic noise
    on complete data has a closed form, which is differentiable; the history of any isotropic fit has one entry.

    Args:
        x: `(N, D)`. NaN marks a missing entry.
        num_components: `M`, at most `N` and `D`.
        noise: `"diagonal"`, with which the fit does not depend on the units of the features, or `"isotropic"` for
            probabilistic PCA.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        allow_missing: Whether `x` may have gaps. A trace cannot tell and so compiles both fits, which `False` spares; a
            gap is then an error, or gives NaN under a trace.
        num_restarts: The number of starts, which are always the same ones.
        max_iters: As in `fit_em`, like `tol` and `progress`.
        tol: See `fit_em`.
        progress: See `fit_em`.

    Example:
        >>> import jax
        >>> from jaxinfer import factor_analysis as fa
        >>> truth = fa.Params(mean=[0.0, 0.0, 0.0], loadings=[[3.0], [2.0], [1.0]], noise_variance=[1.0, 1.0, 4.0])
        >>> params = fa.fit(fa.sample(jax.random.key(0), truth, 10_000)[1], 1).params
        >>> print(params.loadings[:, 0].round(), params.noise_variance.round())
        [3. 2. 1.] [1. 1. 4.]
    """
    _inputs.check_option("noise", noise, NOISES)
    plan = schedule("factor_analysis.fit", max_iters, tol, progress)
    table, _ = _tables.accept(x, None, sample_weight)
    count, gaps = _tables.as_components(num_components, table), _data.has_gaps(table, allow_missing)
    runs = None if num_restarts is None else _inputs.as_count("num_restarts", num_restarts)
    if gaps is None:
        return _fit_either_way(table, count, noise, runs, plan)
    result = (
        _closed(table, count) if noise == "isotropic" and not gaps else _climb(table, count, noise, gaps, runs, plan)
    )
    _data.explain(result.loss, table, gaps)
    return result


@compiled("count", "noise", "runs", "plan")
def _fit_either_way(table: Table, count: int, noise: str, runs: int | None, plan: Schedule) -> Fit[Params]:
    def climb(table: Table, gaps: bool = True) -> Fit[Params]:
        return _climb(table, count, noise, gaps, runs, plan)

    missing = jnp.isnan(table.x)
    if noise == "isotropic":
        return closed_unless(
            missing.any(), _closed(table._replace(x=jnp.where(missing, 0, table.x)), count), climb, table, plan
        )
    return batching.branch(None, missing, lambda: climb(table, False), lambda: climb(table))


def search(data: Data, count: int, isotropic: bool, runs: int | None, plan: Schedule) -> Fit[Point]:
    if runs is None:
        runs = 1 if isotropic else RESTARTS
    starts = _descent.starts(data, count, runs, isotropic)
    return quasi_newton.descend(Likelihood(isotropic), starts, data, data.count, plan, Race(15, max(runs // 4, 1)))


def _climb(table: Table, count: int, noise: str, gaps: bool, runs: int | None, plan: Schedule) -> Fit[Params]:
    data = _data.summarize(table, gaps, plan.tol != 0)
    result = _in_order(search(data, count, noise == "isotropic", runs, plan), data, noise)
    return without_history(result) if noise == "isotropic" else result


@compiled("noise")
def _in_order(result: Fit, data: Data, noise: str) -> Fit[Params]:
    point, isotropic = _descent.reached(result.params), noise == "isotropic"
    variances = Likelihood(isotropic).noise(point, data)
    scaled = point.loadings * lax.rsqrt(variances)[:, None]
    rotation = spectrum.singular(lax.stop_gradient(jnp.nan_to_num(scaled)))[1]
    rotation @= spectrum.turn((scaled @ rotation).T @ (scaled @ rotation))
    loadings = point.loadings @ rotation
    loadings *= spectrum.signs(loadings * lax.rsqrt(_descent.units(data, isotropic))[:, None])
    return result._replace(params=Params(data.center + point.mean, loadings, variances, noise))


@compiled("count")
def _closed(table: Table, count: int) -> Fit[Params]:
    """Probabilistic PCA: the noise is the mean discarded variance, and the factors take what exceeds it."""
    rows = spectrum.centered(table.x, table.checked_weights)
    mean, axes, cov, rest = spectrum.leading(rows, count)
    size, info, eye = rows.size, jnp.finfo(cov.dtype), jnp.eye(count, dtype=cov.dtype)
    sizes = lax.stop_gradient(16 * jnp.trace(cov) + rows.x_center @ rows.x_center / 4) / size
    floor = jnp.maximum(info.eps**2 * jnp.where(sizes > 0, sizes, 1), info.tiny / info.eps)
    noise: Array = jnp.where(rest == 0, floor, rest / max(size - count, 1))
    alive = jnp.diag(cov) > noise
    lower = jnp.linalg.cholesky(jnp.where(alive & alive[:, None], cov - noise * eye, eye)) * alive
    inner = jnp.linalg.cholesky(lower @ lower.T + noise * eye)
    volume = size * jnp.log(2 * jnp.pi) + 2 * jnp.log(jnp.diag(inner)).sum() + (size - count) * jnp.log(noise)
    loss = table.count * (volume + jnp.trace(cho_solve((inner, True), cov)) + rest / noise) / 2
    return closed_form(Params(rows.x_center + mean, axes @ lower, jnp.full(size, noise), "isotropic"), loss)
