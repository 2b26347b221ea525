"""Maximum likelihood and MAP: by Newton's method, or by any optax optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _predictor, _tables
from jaxinfer._fitting import Fit, Schedule, gradient, iterate, schedule, warn_unless_converged
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.implicit import with_derivatives
from jaxinfer._predictor import required
from jaxinfer._public import pooling_in_python
from jaxinfer._tables import Table
from jaxinfer.constraints import nonnegative
from jaxinfer.logistic_regression import _curvature, _links, _newton
from jaxinfer.logistic_regression._links import Link
from jaxinfer.logistic_regression._objective import Objective
from jaxinfer.logistic_regression._params import Params, check_link, labelled_rows, with_labels

NEWTON_STEPS, GRADIENT_STEPS = 100, 2000
# A Newton fit with no more products of a feature and a weight than this is too brief to need Ctrl-C or a bar.
BRIEF = 2**23
# An optimizer that has stopped moving has converged only if its loss is within this share of the minimum.
NEAR = 1e-3


class _Options(NamedTuple):
    link: Link
    columns: int
    intercept: bool
    schedule: Schedule
    plan: _curvature.Plan


@pooling_in_python
def fit(
    x: Any,
    y: Any,
    *,
    link: Link = "logistic",
    num_classes: int = 2,
    prior_precision: Any = 0.0,
    sample_weight: Any = None,
    intercept: bool = True,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    max_iters: int | None = None,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Minimise the negative log-likelihood plus `prior_precision / 2 * |weights|^2`.

    The default is Newton's method, which needs no scaling of the features. The result is differentiable, implicitly at
    the optimum. Separable classes without a prior have no optimum: they give finite weights, `converged=False` and a
    warning.

    Args:
        x: `(N, D)`, or `(N,)` for one feature.
        y: `(N,)` labels: `{0, 1}`, `{-1, 1}` or booleans, or from 0 to `num_classes - 1`.
        link: `"logistic"`, or for two classes `"probit"`.
        num_classes: With more than two the model is softmax, whose weights sum to zero over the classes.
        prior_precision: A scalar or `(D,)`, for the prior `N(0, 1 / prior_precision)` on each weight.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        intercept: Whether to fit one. It has no prior.
        optimizer: An optax optimizer to use instead, on the summed loss, from zero and with the features as given.
        batch_size: With an optimizer, update on about this many rows at a time. A step is then one pass over them all.
        key: Shuffles the mini-batches.
        max_iters: The most steps: by default 100, or 2,000 with an optimizer.
        tol: Stop when a step changes the loss by less than this per row. By default Newton's method goes on to the
            rounding error. With 0, take exactly `max_iters` steps; an optimizer is then differentiated through them.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> params = fit([0.0, 0.0, 0.0, 1.0, 1.0, 1.0], [0, 0, 1, 0, 1, 1]).params
        >>> print(params.weights.round(2), params.intercept.round(2))
        [1.39] -0.69
    """
    columns = _inputs.as_count("num_classes", num_classes, 2)
    columns, batch_size = columns if columns > 2 else 1, gradient.check_options(optimizer, batch_size, key)
    check_link(link, columns)
    intercept = _inputs.as_flag("intercept", intercept)
    if max_iters is None:
        max_iters = NEWTON_STEPS if optimizer is None else GRADIENT_STEPS
    timing = schedule("logistic_regression.fit", max_iters, tol, progress)._replace(warn=False)
    origin, prior = "auto" if intercept and optimizer is None else None, required("prior_precision", prior_precision)
    table, arrays = _tables.accept(
        x, required("y", y), sample_weight, origin=origin, labels=True, prior_precision=prior
    )
    table, precision = with_labels(table, columns), arrays["prior_precision"]
    _predictor.check_hyperparameter("prior_precision", precision, nonnegative, [table.x.shape[1:]])
    if not _inputs.is_traced(precision) and not np.any(np.asarray(precision)):
        precision = None
    options = _Options(
        link,
        columns,
        intercept,
        timing,
        _curvature.plan_for(len(table.x), table.x.shape[1], columns, precision is not None),
    )
    if optimizer is not None:
        step = gradient.GradientStep(_loss, optimizer, len(table.x), batch_size)
        result, separable = _by_optimizer(_inputs.on_device(table), precision, key, step, options)
    elif table.x.size * columns <= BRIEF and not progress:
        result, separable = _by_newton_at_once(table, precision, options)
    else:
        result, separable = _by_newton(_inputs.on_device(table), precision, options)
    _tables.explain(result.loss, table)
    if precision is None and optimizer is None:
        _predictor.check_resolved(result.params.weights, table)
    if not _inputs.is_traced(result):
        reason = None if optimizer is None else "raise max_iters, or change the optimizer's learning rate"
        if separable:
            reason = "the classes are separable, or one has no rows, so there is no finite optimum"
            reason += "; a positive prior_precision bounds the weights"
        warn_unless_converged(timing, result, reason)
    return result


def _objective(table: Table, precision: Array | None, options: _Options) -> tuple[Objective, Array]:
    """The objective about a centre, and that."""
    rows, center = labelled_rows(table, options.columns, options.intercept)
    precision = None if precision is None else jnp.broadcast_to(precision, center.shape)
    return Objective(rows, precision, options.link), center


def _result(
    objective: Objective, coefficients: Array, center: Array | None, search: Fit, converged: Array
) -> Fit[Params]:
    shaped = coefficients[:, 0] if coefficients.shape[1] == 1 else coefficients
    loss = with_derivatives(search.loss, objective.evaluate(coefficients)[0])
    params = Params(shaped[1:], shaped[0], center, objective.link)
    return Fit(params, loss, search.loss_history, search.num_iters, search.converged & converged)


def _by_newton(table: Table, precision: Array | None, options: _Options) -> tuple[Fit[Params], Array]:
    objective, setting, start = _begin_newton(table, precision, options)
    # The features join the objective out here, because a compiled function would return a copy of them.
    objective = objective.with_rows(x=lax.stop_gradient(table.x))
    step = _newton.Step(options.plan, options.schedule.tol)
    search = iterate(step, start, (objective, setting), objective.rows.count, options.schedule)
    return _end_newton(table, precision, setting, search, options)


_by_newton_at_once = compiled("options")(_by_newton)


@compiled("options")
def _begin_newton(
    table: Table, precision: Array | None, options: _Options
) -> tuple[Objective, _newton.Setting, _newton.State]:
    objective = lax.stop_gradient(_objective(table, precision, options)[0])
    setting, start = _newton.prepare(objective, options.plan, options.columns)
    return objective.with_rows(x=None), setting, jax.tree.map(lambda x: x[None], start)


@compiled("options")
def _end_newton(
    table: Table, precision: Array | None, setting: _newton.Setting, search: Fit[_newton.State], options: _Options
) -> tuple[Fit[Params], Array]:
    (objective, center), separable = _objective(table, precision, options), search.params.suspicion > 0
    coefficients = _newton.at_optimum(objective, setting, options.plan, search.params.point.coefficients)
    converged = search.params.done & ~separable
    return _result(objective, coefficients, center if options.intercept else None, search, converged), separable


def _loss(coefficients: Array, objective: Objective, batch: tuple[Array, Array] | None) -> Array:
    rows = objective.rows
    if batch is not None:
        index, factors = batch
        weights = factors if rows.weights is None else factors * rows.weights[index]
        objective = objective.with_rows(x=rows.x[index], y=rows.y[index], weights=weights)
    return objective.evaluate(coefficients if rows.intercept else coefficients.at[0].set(0))[0]


def _by_optimizer(
    table: Table, precision: Array | None, key: Array | None, step: gradient.GradientStep, options: _Options
) -> tuple[Fit[Params], Array]:
    objective = _uncentered(table, precision, options).with_rows(x=table.x)
    start = jnp.zeros((1 + table.x.shape[1], options.columns), table.x.dtype)
    data = objective if options.schedule.tol == 0 else lax.stop_gradient(objective)
    search = step.run(start, data, key, data.rows.count, options.schedule)
    return _end_optimizer(table, precision, search, options)


@compiled("options")
def _uncentered(table: Table, precision: Array | None, options: _Options) -> Objective:
    objective = _objective(table, precision, options._replace(intercept=False))[0]
    return objective.with_rows(x=None, intercept=options.intercept)


@compiled("options")
def _end_optimizer(
    table: Table, precision: Array | None, search: Fit[Array], options: _Options
) -> tuple[Fit[Params], Array]:
    objective, center = _objective(table, precision, options)
    # Softmax is blind to a shift of all scores, which an optimizer that scales each coordinate can bring in.
    coefficients = search.params - (options.columns > 1) * search.params.mean(1, keepdims=True)
    coefficients = coefficients.at[0].add(center @ coefficients[1:])
    converged = separable = jnp.bool_(False)
    if options.schedule.tol != 0:
        fixed, found = lax.stop_gradient((objective, coefficients))
        setting = _newton.prepare(fixed, options.plan, options.columns)[0]
        wrong = fixed.rows.sum(lambda x, y, w: ((_links.margins(fixed.rows.predict(found, x), y[0]) < 0) * w).sum())
        separable = ~fixed.pull(found).any() & (wrong == 0) & found.any()
        converged = ~separable & (_newton.remaining(fixed, setting, options.plan, found) <= NEAR * search.loss)
        coefficients = _newton.at_optimum(objective, setting, options.plan, coefficients)
    result = _result(objective, coefficients, None, search, converged)
    offset = with_derivatives(search.params[0], coefficients[0] - center @ coefficients[1:])
    offset = offset - offset.mean() if options.columns > 1 else offset[0]
    return result._replace(params=result.params.replace(offset=offset)), separable
