"""Information criteria, for choosing among models fitted to the same data. Lower is better."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import nonnegative, positive


def _accept(log_likelihood: Any, **counts: Any) -> list[Any]:
    arrays = {name: _inputs.as_array(name, x) for name, x in ({"log_likelihood": log_likelihood} | counts).items()}
    _inputs.check_broadcast(**{name: x.shape for name, x in arrays.items()})
    nonnegative.check("num_params", arrays["num_params"])
    dtype = _inputs.common_float({"log_likelihood": log_likelihood}, {"log_likelihood": arrays["log_likelihood"]})
    return [_inputs.cast(x, dtype) for x in arrays.values()]


@on_any_mesh
def aic(log_likelihood: Any, num_params: Any) -> Array:
    """Akaike's criterion, `2 * num_params - 2 * log_likelihood`. The arguments broadcast.

    Example:
        >>> print(aic(-100.0, 3))
        206.0
    """
    log_likelihood, num_params = _accept(log_likelihood, num_params=num_params)
    return jnp.asarray(2 * (num_params - log_likelihood))


@on_any_mesh
def bic(log_likelihood: Any, num_params: Any, num_observations: Any) -> Array:
    """Schwarz's criterion, `num_params * log(num_observations) - 2 * log_likelihood`. The arguments broadcast.

    Example:
        >>> print(f"{bic(-100.0, 3, 50):.2f}")
        211.74
    """
    log_likelihood, num_params, count = _accept(
        log_likelihood, num_params=num_params, num_observations=num_observations
    )
    positive.check("num_observations", count)
    return num_params * jnp.log(count) - 2 * log_likelihood
