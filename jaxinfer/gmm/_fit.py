"""Maximum likelihood by EM, from given parameters or from the data alone."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._fitting import Fit, Race, iterate, schedule, seeding
from jaxinfer._fitting.momentum import accelerate
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling_in_python
from jaxinfer._streams import Stream, example, fold, rows
from jaxinfer._tables import Table
from jaxinfer.constraints import frozen_fields
from jaxinfer.gmm import _starts
from jaxinfer.gmm._em import Data, Step, survey
from jaxinfer.gmm._inference import explained
from jaxinfer.gmm._params import FAMILIES, Params, accept

# The steps that every start takes before the poor ones are dropped.
HEAT = 15
# By default, starts times rows times entries of the means stay within the budget.
STARTS_BUDGET, FEWEST_STARTS, MOST_STARTS = 10_000_000, 12, 200
# The search runs on a sample of at least this many rows, and so many for each entry of the means, if the data have
# twice as many.
SAMPLE, SAMPLE_PER_ENTRY = 2**13, 32


def _prepare(source: Table | Stream, allow_missing: Any) -> tuple[Data, bool]:
    """The data, and whether they may have gaps."""
    allowed, found = _inputs.as_flag("allow_missing", allow_missing), fold(survey, source)
    if not _inputs.is_traced(found) and found.gaps:
        _tables.check_seen(found.extent.low <= found.extent.high)
    return Data(source, found), allowed and (_inputs.is_traced(found) or bool(found.gaps))


@pooling_in_python
def fit_em(
    params: Params,
    x: Any,
    *,
    frozen: Iterable[str] = (),
    sample_weight: Any = None,
    allow_missing: bool = True,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood by EM, starting from `params`. The loss is its negative logarithm.

    A weight of zero stays zero, and a component without weight keeps its values.

    Args:
        params: The start.
        x: `(N, D)`, where NaN marks a missing entry; or `Chunks` of `x` or `(x, sample_weight)`.
        frozen: The names of the fields to leave as they are, such as `"weights"` or `"components.cov"`.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        allow_missing: Whether `x` may have gaps. A trace cannot tell and so compiles the steps for them, which `False`
            spares; a gap is then an error, or gives NaN under a trace.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per row. By default it starts at 1e-9 and grows
            tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can be differentiated.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.
    """
    plan = schedule("gmm.fit_em", max_iters, tol, progress)
    params, source = rows.accept_with(accept, params, x, sample_weight)
    data, gaps = _prepare(source, allow_missing)
    result = iterate(Step(gaps, frozen_fields(params, frozen)), [params], data, data.survey.total, plan)
    explained(result.loss, params, source, gaps)
    return result


@pooling_in_python
def fit(
    key: Array,
    x: Any,
    num_components: int,
    *,
    covariance: str = "full",
    sample_weight: Any = None,
    allow_missing: bool = True,
    num_restarts: int | None = None,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Fit a mixture to the data alone. The loss is the negative log-likelihood.

    Many starts each take a few steps of EM, and the best of them go on. One in which a component has collapsed loses to
    one in which none has. The components come back in the order of their means, by the first feature.

    Args:
        key: The random key.
        x: As in `fit_em`.
        num_components: `K`, at most `N`.
        covariance: `"full"`, `"diagonal"`, `"tied"` or `"spherical"`.
        sample_weight: As in `fit_em`, like the other arguments but `num_restarts`.
        allow_missing: See `fit_em`.
        num_restarts: The number of starts. By default up to 200, falling to 12 as the data grow.
        max_iters: See `fit_em`.
        tol: See `fit_em`.
        progress: See `fit_em`.

    Example:
        >>> params = fit(jax.random.key(0), [-1.0, 1.0, 17.0, 19.0, 20.0, 20.0, 21.0, 23.0], 2).params
        >>> print(params.weights.round(2), params.components.mean[:, 0].round(2) + 0)
        [0.25 0.75] [ 0. 20.]
    """
    _inputs.check_option("covariance", covariance, list(FAMILIES))
    plan = schedule("gmm.fit", max_iters, tol, progress)
    count = _inputs.as_count("num_components", num_components)
    data, gaps = _prepare(rows.accept(x, sample_weight), allow_missing)
    size, total = max(SAMPLE, SAMPLE_PER_ENTRY * count * example(data.rows).x.shape[1]), data.survey.total
    reference = data.survey.extent.reference
    draw = functools.partial(_starts.sample, reference=reference, count=count, covariance=covariance, size=size)
    source, few = rows.with_sample(key, data.rows, size, draw)
    _tables.as_clusters("num_components", count, few)
    if num_restarts is None:
        num_restarts = int(np.clip(STARTS_BUDGET // (few.x.size * count), FEWEST_STARTS, min(20 * count, MOST_STARTS)))
    runs = _inputs.as_count("num_restarts", num_restarts) if count > 1 else 1
    starts, race = _starts.starts(key, few, reference, count, covariance, runs), Race(HEAT, max(runs // 6, 1))
    if few is not source:
        rough = plan._replace(tol=0 if plan.tol == 0 else max(plan.tol or 0, 1e-2 / size), warn=False)
        found = accelerate(Step(gaps), starts, data._replace(rows=few), total, rough, race)
        starts = jax.tree.map(lambda x: x[None], found.params)
    result = accelerate(Step(gaps), starts, data._replace(rows=source), total, plan, race)
    _tables.explain(result.loss, data.rows, gaps)
    return result._replace(params=_in_order(result.params))


@compiled()
def _in_order(params: Params) -> Params:
    order = seeding.order(params.components.mean)
    return jax.tree.map(lambda x: x[order], params)
