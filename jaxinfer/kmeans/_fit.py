"""Seeds, and fits from them or from given centres."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _tables
from jaxinfer._fitting import Fit, Race, Schedule, iterate, schedule, seeding
from jaxinfer._fitting.momentum import accelerate
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling, pooling_in_python
from jaxinfer._streams import Stream, fold, rows
from jaxinfer._tables import Table
from jaxinfer.constraints import frozen_fields
from jaxinfer.kmeans._inference import Params, accept
from jaxinfer.kmeans._lloyd import Step

# The steps that every start takes before the poor ones are dropped.
HEAT = 10
# By default, starts times rows times entries of the centres stay within the budget; narrow rows cost as wider ones.
STARTS_BUDGET, FEWEST_STARTS, MOST_STARTS, NARROWEST = 160_000_000, 20, 200, 16
# The search runs on a sample of at least this many rows, and so many for each cluster, if the data have twice as many.
SAMPLE, SAMPLE_PER_CLUSTER = 2**13, 256


def _scale(data: Table | Stream, plan: Schedule) -> Any:
    """What the driver multiplies its tolerance by. The cost has units, so by default only the step decides."""
    return np.finfo(np.float32).tiny if plan.tol is None else fold(lambda table: table.count, data)


@pooling_in_python
def fit_em(
    params: Params,
    x: Any,
    *,
    frozen: Iterable[str] = (),
    sample_weight: Any = None,
    max_iters: int = 1000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Take Lloyd's steps from `params`. The loss is the `cost`. A centre without rows moves to the farthest row.

    Args:
        params: The start.
        x: `(N, D)`; or `Chunks` of `x` or `(x, sample_weight)`.
        frozen: The names of the fields to leave as they are.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        max_iters: The most steps to take.
        tol: Stop when a step changes the cost by less than this per row, or by less than its rounding. With 0, take
            exactly `max_iters` steps, which can be differentiated.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.
    """
    plan = schedule("kmeans.fit_em", max_iters, tol, progress)
    params, data = rows.accept_with(accept, params, x, sample_weight)
    result = iterate(Step(bool(frozen_fields(params, frozen))), [params], data, _scale(data, plan), plan)
    _tables.explain(result.loss, data)
    return result


@compiled("count", "size")
def _sample(key: Array, table: Table, count: int, size: int) -> Table:
    x, weights = seeding.sample(jax.random.fold_in(key, 1), table.x, table.checked_weights, count, size)
    return Table(x, None, None, weights)


def _prepare(key: Array, x: Any, num_clusters: int, sample_weight: Any) -> tuple[Table | Stream, Table, int]:
    """The rows, those on which to search, and the number of clusters."""
    data, count = rows.accept(x, sample_weight), _inputs.as_count("num_clusters", num_clusters)
    size = max(SAMPLE, SAMPLE_PER_CLUSTER * count)
    data, few = rows.with_sample(key, data, size, functools.partial(_sample, count=count, size=size))
    return data, few, _tables.as_clusters("num_clusters", count, few)


@compiled("count", "runs")
def _starts(key: Array, table: Table, count: int, runs: int) -> Params:
    """Stacked; NaN if a row is not finite."""
    x, weights = table.x, table.checked_weights
    weights = jnp.ones_like(x[:, 0]) if weights is None else weights
    keys = jax.random.split(jax.random.fold_in(key, 0), runs)
    valid = jnp.isfinite(x).all() & jnp.isfinite(weights).all()
    return Params(jnp.where(valid, x[lax.map(lambda key: seeding.seed(key, x.T, weights, count), keys)], jnp.nan))


@pooling
def seed(key: Array, x: Any, num_clusters: int, *, sample_weight: Any = None) -> Params:
    """Rows that lie far apart, by greedy k-means++: a start for `fit_em`. Of very many rows it draws a sample first."""
    table, few, count = _prepare(key, x, num_clusters, sample_weight)
    return Params(_tables.explained(_starts(key, few, count, 1).centers[0], table))


@pooling_in_python
def fit(
    key: Array,
    x: Any,
    num_clusters: int,
    *,
    sample_weight: Any = None,
    num_restarts: int | None = None,
    max_iters: int = 1000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Find clusters from the data alone. The loss is the `cost`.

    Many starts each take a few steps, and the best of them go on. The centres come back in the order of their first
    feature. If the rows have fewer distinct values than there are clusters, some centres are repeated.

    Args:
        key: The random key.
        x: As in `fit_em`.
        num_clusters: `K`, at most `N`.
        sample_weight: As in `fit_em`, like the arguments that follow `num_restarts`.
        num_restarts: The number of starts. By default up to 200, falling to 20 as the data grow.
        max_iters: See `fit_em`.
        tol: See `fit_em`.
        progress: See `fit_em`.

    Example:
        >>> result = fit(jax.random.key(0), [0.0, 2.0, 10.0, 11.0, 12.0], 2)
        >>> print(result.params.centers[:, 0], result.loss)
        [ 1. 11.] 4.0
    """
    plan = schedule("kmeans.fit", max_iters, tol, progress)
    table, few, count = _prepare(key, x, num_clusters, sample_weight)
    if num_restarts is None:
        work = len(few.x) * count * max(few.x.shape[1], NARROWEST)
        num_restarts = max(min(STARTS_BUDGET // work, MOST_STARTS, 20 * count), FEWEST_STARTS)
    runs = _inputs.as_count("num_restarts", num_restarts) if count > 1 else 1
    starts, race = _starts(key, few, count, runs), Race(HEAT, max(runs // 4, 2))
    if few is not table:
        found = accelerate(Step(), starts, few, _scale(table, plan), plan._replace(warn=False), race)
        starts = Params(found.params.centers[None])
    result = accelerate(Step(), starts, table, _scale(table, plan), plan, race)
    _tables.explain(result.loss, table)
    return result._replace(params=_in_order(result.params))


@compiled()
def _in_order(params: Params) -> Params:
    return Params(params.centers[seeding.order(params.centers)])
