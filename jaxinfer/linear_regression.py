"""Linear regression, by maximum likelihood or MAP.

    y = offset + (x - center) @ weights + N(0, noise_variance)

`x` is `(N, D)` without a column of ones. `y` is `(N,)`, or `(N, M)` for outputs with independent noise.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _predictor, _tables
from jaxinfer._fitting import Fit, closed_form
from jaxinfer._numerics import draws, least_squares
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import safe_sqrt
from jaxinfer._predictor import Predictor, StandardErrors, required
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import field, fixed, nonnegative, parameters, positive

__all__ = ["Params", "fit", "log_likelihood", "log_prob", "num_params", "predict", "sample", "standard_errors"]


@parameters
class Params(Predictor):
    """A linear model. `.intercept` is its prediction at `x = 0`.

    Attributes:
        weights: `(D,)`, or `(D, M)`.
        offset: The prediction at `center`: a scalar, or `(M,)`.
        noise_variance: A scalar, or `(M,)`.
        center: `(D,)`; `None` is zero.
    """

    weights: Array
    offset: Array
    noise_variance: Array = field(constraint=positive)
    center: Array | None = field(constraint=fixed, default=None)


def _accept(params: Params, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Params, Table]:
    params, table, _ = _predictor.accept(params, Params, x, y, sample_weight)
    outputs = params.weights.shape[1:]
    _inputs.check_shape("noise_variance", params.noise_variance, outputs, ())
    if y is not None and outputs in ((), (1,)):
        _tables.as_vector("y", table.y)
    elif y is not None:
        _inputs.check_shape("y", table.y, (len(table.x), *outputs))
    return params, table


@pooling
def fit(
    x: Any,
    y: Any = None,
    *,
    prior_precision: Any = None,
    noise_variance: Any = None,
    sample_weight: Any = None,
    intercept: bool = True,
) -> Fit[Params]:
    """Least squares, or with a prior the MAP weights. A closed form, so it is differentiable.

    The loss is the negative log-likelihood plus `prior_precision / 2 * |weights|^2`. Where the data leave the weights
    open, they have the least norm.

    Args:
        x: `(N, D)`, or `(N,)` for one feature; or `Chunks` of `(x, y)` or `(x, y, sample_weight)`.
        y: `(N,)` or `(N, M)`.
        prior_precision: A scalar or `(D,)`, for the prior `N(0, 1 / prior_precision)` on each weight. It needs
            `noise_variance`, and the product of the two is the ridge penalty.
        noise_variance: A scalar or `(M,)`; by default the mean squared error.
        sample_weight: `(N,)`; a weight of 2 equals the row given twice.
        intercept: Whether to fit one. It has no prior.

    Example:
        >>> params = fit([0.0, 1.0, 2.0, 3.0], [1.0, 3.5, 4.5, 7.0]).params
        >>> print(params.weights.round(2), params.intercept.round(2))
        [1.9] 1.15
    """
    intercept = _inputs.as_flag("intercept", intercept)
    if prior_precision is not None and noise_variance is None:
        raise ValueError(
            "prior_precision needs noise_variance too, to weigh the prior against the data; pass noise_variance=1.0 "
            "for a plain ridge penalty, or let bayesian_regression.fit choose it"
        )
    options = {"prior_precision": prior_precision, "noise_variance": noise_variance}
    table, options = _predictor.accept_for_fit(x, y, sample_weight, intercept, **options)
    if table.y.ndim > 2 or table.y.size == 0:
        raise ValueError(f"y must have shape (N,) or (N, M), but got {table.y.shape}")
    _predictor.check_hyperparameter("prior_precision", options["prior_precision"], nonnegative, [table.x.shape[1:]])
    _predictor.check_hyperparameter("noise_variance", options["noise_variance"], positive, [table.y.shape[1:]])
    result = _fit(table, options["prior_precision"], options["noise_variance"], intercept)
    _tables.explain(result.loss, table)
    if prior_precision is None:
        _predictor.check_resolved(result.params.weights, table)
    return result


@compiled("intercept")
def _fit(table: Table, precision: Array | None, variance: Array | None, intercept: bool) -> Fit[Params]:
    rows, center = _predictor.rows_for_fit(table, intercept)
    if precision is None or variance is None:
        solution = least_squares.solve(rows)
    elif variance.ndim == 0:
        solution = least_squares.solve(rows, jnp.broadcast_to(precision * variance, center.shape))
    else:  # each output has a penalty of its own

        def of_output(y: Array, y_origin: Array | None, variance: Array) -> Fit[Params]:
            return _fit(table._replace(y=y, y_origin=y_origin), precision, variance, intercept)

        fits = jax.vmap(of_output)(table.y.T, table.y_origin, variance)
        params = Params(fits.params.weights.T, fits.params.offset, variance, center if intercept else None)
        return closed_form(params, fits.loss.sum())
    errors, weights = solution.squared_errors, solution.coefficients
    if variance is None:
        variance = jnp.maximum(errors / rows.count, _predictor.noise_floor(rows))
    variance = jnp.broadcast_to(variance, errors.shape)
    loss = (rows.count * jnp.log(2 * jnp.pi * variance) + errors / variance).sum() / 2
    if precision is not None:
        loss += (jnp.where(precision < 0, jnp.nan, precision) * weights.T**2).sum() / 2
    outputs = table.y.shape[1:]
    offset = (solution.y_center + solution.level).reshape(outputs)
    params = Params(weights.reshape(-1, *outputs), offset, variance.reshape(outputs), center if intercept else None)
    return closed_form(params, loss)


@on_any_mesh
def predict(params: Params, x: Any) -> Array:
    """The mean of `y` for each row: `(N,)`, or `(N, M)`."""
    params, table = _accept(params, x)
    return _tables.explained(_predictor.scores(params, table), table)


@on_any_mesh
def log_prob(params: Params, x: Any, y: Any) -> Array:
    """The log density of each row of `y` given `x`, `(N,)`."""
    params, table = _accept(params, x, required("y", y))
    return _tables.explained(_log_prob(params, table), table)


@compiled()
def _log_prob(params: Params, table: Table) -> Array:
    return _predictor.normal_log_density(_predictor.errors(params, table), params.noise_variance).sum(1)


@pooling
def log_likelihood(params: Params, x: Any, y: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights."""
    params, table = _accept(params, x, required("y", y), sample_weight)
    return _tables.explained(_tables.weighted_sum(_log_prob(params, table), table.weights), table)


@pooling
def standard_errors(
    params: Params, x: Any, y: Any, *, sample_weight: Any = None, intercept: bool = True
) -> StandardErrors:
    """The standard errors of least-squares `.weights` and `.intercept`, from the data and options of the fit.

    The noise is estimated from the residuals, on their degrees of freedom. With collinear features these are the errors
    of the estimate of least norm.
    """
    params, table = _accept(params, x, required("y", y), sample_weight)
    result, freedom = _standard_errors(params, table, _inputs.as_flag("intercept", intercept))
    _tables.explain(freedom, table)
    if _inputs.first_fault(lambda _, n: n <= 0, freedom) is not None:
        raise ValueError("standard errors need more rows than independent weights and intercept, but the fit is exact")
    _tables.explain(result.weights, table)
    return result


@compiled("intercept")
def _standard_errors(params: Params, table: Table, intercept: bool) -> tuple[StandardErrors, Array]:
    rows, center = _predictor.rows_for_fit(table, intercept)
    root = least_squares.factorize(rows).root
    gram = least_squares.whitened_grams(rows, root, lambda x, _: jnp.ones_like(x[:1]))[0]
    freedom = rows.count - (jnp.diag(gram) != 0).sum() + 0 * gram.sum()
    squares = _tables.weighted_sum(_predictor.errors(params, table) ** 2, table.weights)
    noise = safe_sqrt(squares / jnp.where(freedom > 0, freedom, jnp.nan)).reshape(params.weights.shape[1:])
    weights, at_zero = _predictor.standard_errors(root @ least_squares.inverse_root(gram), center)
    return StandardErrors(jnp.multiply.outer(weights, noise), at_zero * noise), freedom


@on_any_mesh
def sample(key: Array, params: Params, x: Any) -> Array:
    """A draw of `y` for each row of `x`."""
    params, table = _accept(params, x)
    return _tables.explained(_sample(key, params, table), table)


@compiled()
def _sample(key: Array, params: Params, table: Table) -> Array:
    mean = _predictor.scores(params, table)
    return mean + jnp.sqrt(params.noise_variance) * draws.normal(key, mean.shape, mean.dtype)


def num_params(params: Params) -> int:
    """The weights, the variances, and the intercepts unless the model has none: no centre, and an offset of zero."""
    _inputs.check_type(params, Params)
    shape = np.shape(params.weights)
    return (shape[0] + _predictor.has_intercept(params)) * int(np.prod(shape[1:])) + np.size(params.noise_variance)
