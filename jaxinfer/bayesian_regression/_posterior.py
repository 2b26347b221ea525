"""The posterior, and what follows from it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxinfer import _inputs, _predictor, _tables, linear_regression
from jaxinfer._numerics import draws, shards, small
from jaxinfer._numerics.compile import compiled, qr
from jaxinfer._numerics.values import need_values
from jaxinfer._predictor import Predictor, required
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import field, fixed, parameters, positive
from jaxinfer.distributions import DiagonalGaussian


@parameters
class Params(Predictor):
    """A Gaussian posterior. `.intercept` is its mean prediction at `x = 0`, and `.cov` the covariance of the weights.

    Attributes:
        weights: `(D,)`, their mean.
        offset: The mean prediction at `center`.
        chol_precision: Upper triangular, with `chol_precision.T @ chol_precision` the joint precision of the offset
            and the weights, `(1 + D, 1 + D)`; `(D, D)` in a model without an intercept.
        prior_precision: A scalar or `(D,)`.
        noise_variance: A scalar.
        center: `(D,)`; `None` is zero.
    """

    weights: Array
    offset: Array
    chol_precision: Array
    prior_precision: Array = field(constraint=positive)
    noise_variance: Array = field(constraint=positive)
    center: Array | None = field(constraint=fixed, default=None)

    @property
    def cov(self) -> Array:
        """`(D, D)`."""
        return _cov(jnp.asarray(self.chol_precision), jnp.shape(self.weights)[-1])


@compiled("size")
def _cov(upper: Array, size: int) -> Array:
    upper = upper[..., -size:, -size:]
    root = solve_triangular(upper, jnp.broadcast_to(jnp.eye(size, dtype=upper.dtype), upper.shape))
    return root @ root.mT


def _accept(params: Params, x: Any, y: Any = None, sample_weight: Any = None) -> tuple[Params, Table]:
    params, table, _ = _predictor.accept(params, Params, x, y, sample_weight)
    size = len(params.weights)
    _inputs.check_shape("weights", params.weights, (size,), hint="; batch parameters with jax.vmap")
    _inputs.check_shape("chol_precision", params.chol_precision, (size + 1, size + 1), (size, size))
    _inputs.check_shape("noise_variance", params.noise_variance, ())
    return params, table if y is None else table._replace(y=_tables.as_vector("y", table.y))


def _design(params: Params, table: Table) -> Array:
    """The rows in the coordinates of `chol_precision`."""
    x = table.x - _predictor.local_center(params, table)
    return jnp.pad(x, ((0, 0), (len(params.chol_precision) - x.shape[1], 0)), constant_values=1)


@on_any_mesh
def predict(params: Params, x: Any, *, include_noise: bool = True) -> DiagonalGaussian:
    """The predictive law of each row's `y`, with `.mean`, `.variance` and `.stddev` `(N,)`, and `.interval(0.95)`.

    Without `include_noise` it is the law of the regression function.

    Example:
        >>> from jaxinfer import bayesian_regression
        >>> params = bayesian_regression.fit([-1.0, 1.0], [0.0, 4.0], prior_precision=2.0, noise_variance=1.0).params
        >>> predictive = predict(params, [0.0, 2.0])
        >>> print(predictive.mean.round(2), predictive.variance.round(2))
        [2. 4.] [1.5 2.5]
    """
    params, table = _accept(params, x)
    result = _predict(params, table, _inputs.as_flag("include_noise", include_noise))
    _tables.explain(result.mean, table)
    return result


@compiled("include_noise")
def _predict(params: Params, table: Table, include_noise: bool) -> DiagonalGaussian:
    upper, mean = params.chol_precision, _predictor.scores(params, table)
    whitened = _design(params, table) @ solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
    variance = (whitened**2).sum(1) + include_noise * params.noise_variance
    return DiagonalGaussian(mean, jnp.where(jnp.isnan(mean), jnp.nan, variance))


@on_any_mesh
def log_prob(params: Params, x: Any, y: Any) -> Array:
    """The predictive log density of each row by itself, `(N,)`."""
    params, table = _accept(params, x, required("y", y))
    return _tables.explained(_log_prob(params, table), table)


@compiled()
def _log_prob(params: Params, table: Table) -> Array:
    variance = _predict(params, table, True).variance
    return _predictor.normal_log_density(_predictor.errors(params, table)[:, 0], variance)


@pooling
def log_likelihood(params: Params, x: Any, y: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights: a score for held-out rows."""
    params, table = _accept(params, x, required("y", y), sample_weight)
    return _tables.explained(_tables.weighted_sum(_log_prob(params, table), table.weights), table)


@pooling
def update(params: Params, x: Any, y: Any, *, sample_weight: Any = None) -> Params:
    """Condition on more rows, at fixed hyperparameters. The result is that of one fit to all the rows so far.

    `x` is `(N, D)` and `y` is `(N,)`. One row may also be given as `(D,)` and a scalar, as in a `lax.scan`.
    """
    if _inputs.as_array("y", y).ndim == 0:
        need_values()  # a plain call would take these features for one, and might round them too early
        x, y = _inputs.as_array("x", x).reshape(1, -1), [y]
        sample_weight = None if sample_weight is None else [sample_weight]
    params, table = _accept(params, x, y, sample_weight)
    result = _update(params, table)
    _tables.explain(result.weights, table)
    return result


@compiled()
def _update(params: Params, table: Table) -> Params:
    weights = jnp.ones_like(table.y) if table.weights is None else table.weights
    scale = (jnp.sqrt(weights / params.noise_variance))[:, None]
    size, old = len(params.weights), params.chol_precision
    design, errors = scale * _design(params, table), scale * _predictor.errors(params, table)
    parts = shards.number(design)

    def reduce(design: Array, errors: Array) -> tuple[Array, Array]:
        """Each device takes a share of the old rows, which gives its own full rank."""
        q, upper = qr(jnp.concatenate([old / parts**0.5, design]))
        return upper, q[len(old) :].T @ errors

    upper, targets = shards.stacked(reduce, design, errors)
    if parts > 1:
        q, upper = qr(upper)
        targets = q.T @ targets
    step = solve_triangular(upper, targets)[:, 0]
    return params.replace(
        weights=params.weights + step[-size:],
        offset=params.offset + step[:-size].sum(),
        chol_precision=jnp.sign(jnp.diag(upper))[:, None] * upper,
    )


@on_any_mesh
def sample_weights(key: Array, params: Params, num_samples: int) -> Array:
    """Draws of the weights from the posterior, `(num_samples, D)`."""
    return sample_params(key, params, num_samples).weights


@on_any_mesh
def sample_params(key: Array, params: Params, num_samples: int) -> linear_regression.Params:
    """Joint draws of the weights and the offset, as linear models stacked along a leading axis for `jax.vmap`."""
    _inputs.check_type(params, Params)
    params, _ = _accept(params, np.zeros((1, np.shape(params.weights)[0]), np.float32))
    return _sample(key, params, _inputs.as_count("num_samples", num_samples))


@compiled("count")
def _sample(key: Array, params: Params, count: int) -> linear_regression.Params:
    upper, size = params.chol_precision, len(params.weights)

    def model(step: Array) -> linear_regression.Params:
        offset = params.offset + step[:-size].sum()
        return linear_regression.Params(params.weights + step[-size:], offset, params.noise_variance, params.center)

    root = solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
    return jax.vmap(model)(small.rows_times(draws.normal(key, (count, len(upper)), upper.dtype), root.T))
