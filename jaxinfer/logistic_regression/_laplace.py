"""The Gaussian approximation to the posterior, from the observed Hessian."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs, _predictor, _tables
from jaxinfer._numerics import least_squares
from jaxinfer._numerics.compile import compiled
from jaxinfer._predictor import StandardErrors, required
from jaxinfer._public import pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import nonnegative
from jaxinfer.logistic_regression import _links
from jaxinfer.logistic_regression._objective import Objective
from jaxinfer.logistic_regression._params import Params, Posterior, accept, classes, columns_of, labelled_rows


@pooling
def posterior(
    params: Params, x: Any, y: Any, *, prior_precision: Any = 0.0, sample_weight: Any = None, intercept: bool = True
) -> Posterior:
    """The Laplace approximation around fitted `params`, from the data and options of the fit.

    `predict_probs` takes it in place of parameters. Softmax weights keep their sums of zero, and a direction that
    neither the data nor a prior resolves gets no variance.
    """
    prior = required("prior_precision", prior_precision)
    params, table, arrays = accept(params, x, required("y", y), sample_weight, prior_precision=prior)
    _predictor.check_hyperparameter("prior_precision", arrays["prior_precision"], nonnegative, [table.x.shape[1:]])
    result = _posterior(params, table, arrays["prior_precision"], _inputs.as_flag("intercept", intercept))
    if _inputs.gave_nan(result.cov_root, table):
        _tables.check_finite(x=table.x)
        raise ValueError("the Hessian at params is singular, as it is for separable classes; pass a prior_precision")
    return result


@compiled("intercept")
def _posterior(params: Params, table: Table, precision: Array, intercept: bool) -> Posterior:
    columns, precision = columns_of(params), jnp.broadcast_to(precision, table.x.shape[1:])
    scores = _predictor.scores(params, table).reshape(len(table.x), -1).T
    curvatures = lax.stop_gradient(_links.pair_curvatures(scores, classes(table.y, columns), params.link)).sum(0)
    # Coordinates that whiten the rows near the boundaries, which are those that the Hessian holds.
    curvatures *= 1 if table.weights is None else table.weights
    rows, center = labelled_rows(table, columns, intercept)
    near = rows.replace(weights=curvatures)
    root = least_squares.factorize(near, penalty=jnp.diag(jnp.pad(precision, (0, 1)))).root
    coefficients = _predictor.coefficients_at(params, center)
    inverse = least_squares.inverse_root(Objective(rows, precision, params.link).hessian(coefficients, root))
    contrasts = _links.contrasts(columns).astype(root.dtype)
    cov_root = jnp.einsum("di,ca,iar->dcr", root, contrasts, inverse.reshape(root.shape[1], -1, len(inverse)))
    mean = (
        params.replace(offset=coefficients[0].reshape(params.weights.shape[1:]), center=center) if intercept else params
    )
    return Posterior(mean, cov_root.reshape(len(root), *params.weights.shape[1:], -1))


@pooling
def standard_errors(
    params: Params, x: Any, y: Any, *, prior_precision: Any = 0.0, sample_weight: Any = None, intercept: bool = True
) -> StandardErrors:
    """The standard errors of `.weights` and `.intercept`: their standard deviations under `posterior`."""
    result = posterior(params, x, y, prior_precision=prior_precision, sample_weight=sample_weight, intercept=intercept)
    return _predictor.standard_errors(result.cov_root, result.mean.center if intercept else None)
