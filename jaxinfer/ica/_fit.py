"""Maximum likelihood from the data alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxinfer import _inputs, _tables
from jaxinfer._fitting import Fit, Race, Schedule, quasi_newton, schedule
from jaxinfer._numerics import spectrum
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling_in_python
from jaxinfer._tables import Table
from jaxinfer.factor_analysis import _data, _descent
from jaxinfer.factor_analysis import _fit as _factors
from jaxinfer.factor_analysis._inference import factors
from jaxinfer.factor_analysis._params import Params as FactorParams
from jaxinfer.ica import _noisy, _unmixing
from jaxinfer.ica._inference import Params
from jaxinfer.ica._unmixing import White


@pooling_in_python
def fit(
    key: Array,
    x: Any,
    num_components: int,
    *,
    noise: str | None = None,
    sample_weight: Any = None,
    num_restarts: int = 1,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Find the sources, and whether each has heavy or light tails.

    They have unit variance in the data, and come in order of the length of their columns in `mixing`. The largest entry
    of each column is positive, and columns beyond the rank of the data are zero.

    Without noise, the loss is the negative log-likelihood of the rows' projection on their first `M` principal axes.
    With noise, it is an upper bound on that of the rows.

    Args:
        key: The random key.
        x: `(N, D)`.
        num_components: `M`.
        noise: `None`, or `"diagonal"` for a noise variance for each feature. The data determine those well only if
            `(D - M)^2 >= D + M`.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        num_restarts: The number of starts.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per row. By default it starts at 1e-9 and grows
            tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can be differentiated.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> from jaxinfer import ica
        >>> truth = ica.Params(mean=[0.0, 0.0], mixing=[[4.0, 1.0], [1.0, 2.0]], tails=[1.0, -1.0])
        >>> params = ica.fit(jax.random.key(0), ica.sample(jax.random.key(1), truth, 10_000)[1], 2).params
        >>> print(params.mixing.round().tolist(), params.tails)
        [[4.0, 1.0], [1.0, 2.0]] [ 1. -1.]
    """
    if noise is not None and not (isinstance(noise, str) and noise == "diagonal"):
        raise ValueError(f"noise must be None or 'diagonal', but got {noise!r}")
    plan = schedule("ica.fit", max_iters, tol, progress)
    table, _ = _tables.accept(x, None, sample_weight)
    count, runs = _inputs.as_count("num_components", num_components), _inputs.as_count("num_restarts", num_restarts)
    result = (_fit_exact if noise is None else _fit_noisy)(key, table, min(count, *table.x.shape), runs, plan)
    _tables.explain(result.loss, table)
    return _in_order(result, count)


@compiled("count")
def _whiten(table: Table, count: int) -> tuple[White, Params]:
    """The whitened rows, and the model whose sources they are."""
    rows = spectrum.centered(table.x, table.checked_weights)
    mean, axes, cov, _ = spectrum.differentiable(spectrum.decompose(rows, count, rest=False), rows)
    alive = jnp.diag(cov) != 0
    lower = jnp.linalg.cholesky(jnp.where(alive & alive[:, None], cov, jnp.eye(count, dtype=cov.dtype)))
    matrix = solve_triangular(lower, axes.T, lower=True).T * alive
    x = _tables.project(table.x, rows.x_center, matrix) - mean @ matrix
    white = White(x, rows.weights, table.count, alive, jnp.log(jnp.diag(lower)).sum())
    return white, Params(rows.x_center + mean, axes @ lower * alive, jnp.zeros_like(mean))


def _fit_exact(key: Array, table: Table, count: int, runs: int, plan: Schedule) -> Fit[Params]:
    white, principal = _whiten(table, count)
    problem, starts, race = _unmixing.Likelihood(), _unmixing.starts(key, white, runs), Race(20, max(runs // 4, 1))
    return _unmixed(quasi_newton.descend(problem, starts, white, white.total, plan, race), white, principal)


@compiled()
def _unmixed(result: Fit, white: White, principal: Params) -> Fit[Params]:
    tails = jnp.where(_unmixing.heavy_tailed(result.params, white), 1, -1).astype(white.x.dtype)
    return result._replace(
        params=principal.replace(mixing=principal.mixing @ jnp.linalg.inv(result.params), tails=tails)
    )


def _fit_noisy(key: Array, table: Table, count: int, runs: int, plan: Schedule) -> Fit[Params]:
    """Factor analysis finds the noise and the span of the sources, and the fit above their rotation."""
    data, rough = _data.summarize(table, False, False), plan._replace(tol=0 if plan.tol == 0 else 1e-5, warn=False)
    point = _factors.search(_data.summarize(table, False, plan.tol != 0), count, False, None, rough).params
    point, scores = _scores(point, table, data)
    inner = _fit_exact(key, table._replace(x=scores), count, runs, rough).params
    starts, problem = _rotated(point, inner, data)
    return _scaled(quasi_newton.descend(_noisy.Bound(), starts, problem, data.count, plan), problem)


@compiled()
def _scores(point: _descent.Point, table: Table, data: _data.Data) -> tuple[_descent.Point, Array]:
    noise = _noisy.Bound.gaussian.noise(point, data)
    return point._replace(mean=data.mean), factors(FactorParams(data.center, point.loadings, noise), table.x)


@compiled()
def _rotated(point: _descent.Point, inner: Params, data: _data.Data) -> tuple[_descent.Point, _noisy.Problem]:
    lengths = jnp.linalg.norm(jnp.where(inner.mixing.any(0), inner.mixing, 1), axis=0)
    point = point._replace(loadings=point.loadings @ (inner.mixing / lengths))
    return jax.tree.map(lambda x: x[None], point), _noisy.Problem(data, jnp.asarray(inner.tails) > 0)


@compiled()
def _scaled(result: Fit, problem: _noisy.Problem) -> Fit[Params]:
    point, noise = _descent.reached(result.params), _noisy.Bound.gaussian.noise(result.params, problem.data)
    mixing, tails = point.loadings * _noisy.bound(point, noise, problem)[1], jnp.where(problem.heavy, 1, -1)
    return result._replace(params=Params(problem.data.center + point.mean, mixing, noise, tails.astype(noise.dtype)))


@compiled("count")
def _in_order(result: Fit[Params], count: int) -> Fit[Params]:
    params, extra = result.params, (0, count - result.params.mixing.shape[1])
    order = jnp.argsort(-(params.mixing**2).sum(0))
    mixing = jnp.pad((params.mixing * spectrum.signs(params.mixing))[:, order], [(0, 0), extra])
    tails = jnp.pad(jnp.asarray(params.tails)[order], extra, constant_values=1)
    return result._replace(params=params.replace(mixing=mixing, tails=tails))
