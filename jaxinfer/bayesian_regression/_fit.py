"""The posterior from data, at given hyperparameters or those of the greatest evidence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinfer import _inputs, _predictor, _tables
from jaxinfer._fitting import Fit, closed_form, iterate, schedule
from jaxinfer._numerics import least_squares
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.implicit import at_root, with_derivatives
from jaxinfer._numerics.rows import Rows
from jaxinfer._predictor import required
from jaxinfer._public import pooling
from jaxinfer._tables import Table
from jaxinfer.bayesian_regression import _evidence
from jaxinfer.bayesian_regression._evidence import Conditioned, Hyper, Summary
from jaxinfer.bayesian_regression._posterior import Params
from jaxinfer.constraints import positive


@pooling
def fit(
    x: Any,
    y: Any = None,
    *,
    prior_precision: Any = None,
    noise_variance: Any = None,
    per_feature: bool = False,
    sample_weight: Any = None,
    intercept: bool = True,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """The posterior. A hyperparameter that is `None` maximises the evidence, whose negative logarithm is the loss.

    The result is differentiable, implicitly at that maximum. One precision for all weights is found by a search of its
    whole range, so the history has one entry.

    Args:
        x: `(N, D)`, or `(N,)` for one feature; or `Chunks` of `(x, y)` or `(x, y, sample_weight)`.
        y: `(N,)`.
        prior_precision: A positive scalar, or `(D,)`.
        noise_variance: A positive scalar.
        per_feature: Learn one precision for each feature (automatic relevance determination). That of an irrelevant
            feature grows until its weight vanishes. This iterates to a local maximum.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        intercept: Whether to fit one. Its flat prior is integrated out, at one degree of freedom.
        max_iters: The most steps with `per_feature`.
        tol: With `per_feature`, stop when a step changes the loss by less than this per row.
        progress: With `per_feature`, whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> params = fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.5, 4.5, 7.0]).params
        >>> print(f"{params.weights[0]:.2f} {params.noise_variance:.3f}")
        1.88 0.225
    """
    plan = schedule("bayesian_regression.fit", max_iters, tol, progress)
    intercept, per_feature = _inputs.as_flag("intercept", intercept), _inputs.as_flag("per_feature", per_feature)
    if per_feature and prior_precision is not None:
        raise ValueError("per_feature=True learns the precisions, so prior_precision must be None")
    options = {"prior_precision": prior_precision, "noise_variance": noise_variance}
    table, options = _predictor.accept_for_fit(x, y, sample_weight, intercept, **options)
    table, given = table._replace(y=_tables.as_vector("y", table.y)), Hyper(*options.values())
    _predictor.check_hyperparameter("prior_precision", given.precision, positive, [table.x.shape[1:]])
    _predictor.check_hyperparameter("noise_variance", given.variance, positive, [])
    if noise_variance is None and not _inputs.is_traced(table.weights):
        count = len(table.x) if table.weights is None else np.asarray(table.weights).sum()
        if intercept and count < 1.001:
            raise ValueError(
                f"learning noise_variance needs more than one row, but got {count:.3g}; sample_weight counts rows, so "
                "do not scale it to a sum of one"
            )
    if per_feature:
        summary, start = _begin_relevance(table, given.variance, intercept)
        step = _evidence.RelevanceStep(intercept, given.variance is None)
        search = iterate(step, start, summary, summary.mass, plan)
        result = _end_relevance(table, given, summary, search, intercept)
    else:
        result = _fit(table, given, intercept)
    _tables.explain(result.loss, table)
    if prior_precision is None and _inputs.first_fault(lambda _, w: ~w.any(), result.params.weights) is not None:
        _predictor.check_resolved(result.params.weights, table)
    return result


@pooling
def log_evidence(
    x: Any,
    y: Any = None,
    *,
    prior_precision: Any,
    noise_variance: Any,
    sample_weight: Any = None,
    intercept: bool = True,
) -> Array:
    """The log density of `y` with the weights and the intercept integrated out. The arguments are those of `fit`."""
    given = {"prior_precision": prior_precision, "noise_variance": noise_variance}
    given = {name: required(name, value) for name, value in given.items()}
    return -fit(x, y, sample_weight=sample_weight, intercept=intercept, **given).loss


@compiled("intercept")
def _fit(table: Table, given: Hyper, intercept: bool) -> Fit[Params]:
    summary = _evidence.summarize(_predictor.rows_for_fit(table, intercept)[0])
    precision, variance = lax.stop_gradient(given)
    precision = None if precision is None else jnp.broadcast_to(precision, table.x.shape[1:])
    if precision is None or variance is None:
        hyper, bounds = _evidence.maximize(summary, precision, variance)
    else:
        hyper, bounds = Hyper(precision, variance), Hyper(jnp.bool_(True), jnp.bool_(True))
    return closed_form(*_posterior(table, given, summary, hyper, bounds, intercept))


@compiled("intercept")
def _begin_relevance(table: Table, variance: Array | None, intercept: bool) -> tuple[Summary, Hyper]:
    summary = _evidence.summarize(_predictor.rows_for_fit(table, intercept)[0])
    return summary, jax.tree.map(lambda x: x[None], _evidence.relevance_start(summary, lax.stop_gradient(variance)))


@compiled("intercept")
def _end_relevance(table: Table, given: Hyper, summary: Summary, search: Fit[Hyper], intercept: bool) -> Fit[Params]:
    bounds = _evidence.relevance_at_bounds(summary, search.params)
    params, loss = _posterior(table, given, summary, search.params, bounds, intercept)
    return Fit(params, loss, *search[2:])


def _posterior(
    table: Table, given: Hyper, summary: Summary, hyper: Hyper, bounds: Hyper, intercept: bool
) -> tuple[Params, Array]:
    """The parameters and the loss. `bounds` says which hyperparameters lie at one, in the shapes that they take."""
    rows, center = _predictor.rows_for_fit(table, intercept)
    state = _evidence.condition(summary, hyper, intercept)
    value = state, hyper, _evidence.loss(state, hyper, summary.mass)
    state, hyper, loss = with_derivatives(value, _differentiable(rows, given, state, hyper, bounds))
    precision = given.precision
    if precision is None:
        precision = hyper.precision if bounds.precision.ndim else hyper.precision[0]
    offset, weights = rows.y_center[0] + state.coefficients[0], state.coefficients[1:]
    return Params(weights, offset, state.upper, precision, hyper.variance, center if intercept else None), loss


def _differentiable(
    rows: Rows, given: Hyper, state: Conditioned, found: Hyper, bounds: Hyper
) -> tuple[Conditioned, Hyper, Array]:
    """The same results by textbook formulas, in coordinates that whiten the posterior, where those lose no digits."""
    eye = jnp.eye(len(state.upper), dtype=state.upper.dtype)
    root = jnp.pad(solve_triangular(state.upper, eye), ((1 - rows.intercept, 0), (0, 0)))
    gram = least_squares.whitened_grams(rows, root, lambda x, _: jnp.ones_like(x[:1]))[0]
    products, squares = least_squares.residual_sums(rows, state.coefficients[:, None])
    weights = state.coefficients[1:]

    def results(log_change: Array) -> tuple[Conditioned, Hyper, Array]:
        precision = found.precision * jnp.exp(log_change[:-1]) if given.precision is None else given.precision
        variance = found.variance * jnp.exp(log_change[-1]) if given.variance is None else given.variance
        hyper = Hyper(jnp.broadcast_to(precision, weights.shape), variance)
        prior = root[1:].T * hyper.precision
        lower = jnp.linalg.cholesky(gram / variance + prior @ root[1:])
        slope = solve_triangular(lower, root.T @ products[:, 0] / variance + prior @ weights, lower=True)
        coefficients = state.coefficients - root @ solve_triangular(lower.T, slope)
        misfit = squares[0] / variance + hyper.precision * weights @ weights - slope @ slope
        new = Conditioned(lower.T @ state.upper, coefficients, misfit)
        return new, hyper, _evidence.loss(new, hyper, rows.count)

    fixed = [jnp.ravel(bound) | (value is not None) for bound, value in zip(bounds, given, strict=True)]
    free, change = ~jnp.concatenate(fixed), jnp.zeros(bounds.precision.size + 1, eye.dtype)
    if given.precision is None or given.variance is None:
        slope = jax.grad(lambda change: results(change)[2])
        hessian = lax.stop_gradient(jax.jacfwd(slope)(change))
        scale = reciprocal(jnp.sqrt(jnp.abs(jnp.diag(hessian))), free & (jnp.diag(hessian) != 0))
        inverse = scale[:, None] * jnp.linalg.pinv(scale[:, None] * hessian * scale, hermitian=True) * scale
        change = at_root(slope, change, lambda b: inverse @ b)
    return results(change)
