"""Densities, responsibilities and draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import draws, small
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._streams import Stream
from jaxinfer._tables import Table
from jaxinfer.constraints import simplex
from jaxinfer.distributions import _components
from jaxinfer.distributions._discrete import pick
from jaxinfer.gmm import _passes
from jaxinfer.gmm._params import Params, accept
from jaxinfer.gmm._passes import posterior


def explained(result: Array, params: Params, table: Table | Stream, missing: bool = True) -> Array:
    """`result`, or the cause of any NaN in it as an error."""
    cause = "a row of x has no density under any component: its distances overflow, or a variance is zero"
    return _tables.explained(result, table, missing, cause) if _inputs.gave_nan(result, params) else result


@compiled()
def _log_prob(params: Params, x: Array) -> Array:
    return _passes.each(lambda densities: posterior(params.weights, densities)[0], params, x)


@on_any_mesh
def log_prob(params: Params, x: Any) -> Array:
    """The log density of the observed entries of each row, `(N,)`."""
    params, table, _ = accept(params, x)
    return explained(_log_prob(params, table.x), params, table)


@pooling
def log_likelihood(params: Params, x: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights."""
    params, table, _ = accept(params, x, sample_weight)
    return explained(_tables.weighted_sum(_log_prob(params, table.x), table.weights), params, table)


@compiled()
def _predict_probs(params: Params, x: Array) -> Array:
    def read(densities: Array) -> Array:
        log_probs, shares = posterior(params.weights, densities)
        return jnp.where(jnp.isfinite(log_probs), shares, jnp.nan).T

    return _passes.each(read, params, x)


@on_any_mesh
def predict_probs(params: Params, x: Any) -> Array:
    """The responsibilities, `(N, K)`: the probability of each component given each row.

    Example:
        >>> from jaxinfer.distributions import DiagonalGaussian
        >>> params = Params([0.75, 0.25], DiagonalGaussian([[0.0], [4.0]], [[1.0], [1.0]]))
        >>> print(predict_probs(params, [2.0, 4.0]).round(2))
        [[0.75 0.25]
         [0.   1.  ]]
    """
    params, table, _ = accept(params, x)
    return explained(_predict_probs(params, table.x), params, table)


@compiled()
def _predict(params: Params, x: Array) -> Array:
    def read(densities: Array) -> Array:
        joint = small.stored(densities + jnp.log(params.weights)[:, None])
        return jnp.where(jnp.isfinite(joint.max(0)), small.first_largest(joint), -1)

    return _passes.each(read, params, x)


@on_any_mesh
def predict(params: Params, x: Any) -> Array:
    """The most probable component of each row, `(N,)`. Under a trace, a row that is not valid gets -1."""
    params, table, _ = accept(params, x)
    return explained(_predict(params, table.x), params, table)


@on_any_mesh
def free_energy(params: Params, x: Any, q: Any, *, sample_weight: Any = None) -> Array:
    """The bound that EM raises: the expected log joint density under `q`, plus the entropy of `q`.

    It equals the log-likelihood less the divergence of `q` from the responsibilities.

    Args:
        params: The model.
        x: `(N, D)`.
        q: `(N, K)`, a distribution over the components for each row.
        sample_weight: `(N,)`.
    """
    params, table, arrays = accept(params, x, sample_weight, q=_inputs.as_array("q", q) if q is None else q)
    _inputs.check_shape("q", arrays["q"], (len(table.x), len(params.weights)))
    simplex.check("q", arrays["q"])
    return explained(_free_energy(params, table, arrays["q"]), params, table)


@compiled()
def _free_energy(params: Params, table: Table, q: Array) -> Array:
    def read(densities: Array, q: Array) -> Array:
        used = q.T != 0
        ratios = jnp.log(jnp.where(used, params.weights[:, None], 1)) - jnp.log(jnp.where(used, q.T, 1))
        return (q.T * jnp.where(used | jnp.isnan(densities), densities + ratios, 0)).sum(0)

    return _tables.weighted_sum(_passes.each(read, params, table.x, q), table.weights)


@on_any_mesh
def sample(key: Array, params: Params, num_samples: int) -> tuple[Array, Array]:
    """Draw the `(num_samples,)` components and the `(num_samples, D)` rows."""
    return _sample(key, accept(params)[0], _inputs.as_count("num_samples", num_samples))


@compiled("count")
def _sample(key: Array, params: Params, count: int) -> tuple[Array, Array]:
    keys = jax.random.split(key)
    labels = pick(params.weights, draws.uniform(keys[0], (count,), params.weights.dtype))
    return labels, _components.draw(keys[1], params.components, labels)
