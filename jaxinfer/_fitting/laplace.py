"""Laplace's approximation: a Gaussian at the minimum of a negative log posterior or likelihood."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxinfer import _charts, _inputs
from jaxinfer._fitting import curvature
from jaxinfer._fitting.free import Constrain
from jaxinfer._fitting.objective import Data, Objective, prepare
from jaxinfer._numerics import draws
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import safe_sqrt
from jaxinfer._numerics.implicit import differentiated_as
from jaxinfer.constraints import Replaceable, parameters

# A parameter is not identified if the flat directions move it by this share of what all directions of their length do.
LOOSE = 0.01
# Beyond this change of a logarithm, draws go on in natural units.
BEND = 3.0


@parameters
class Laplace(Replaceable):
    """A Gaussian approximation to a posterior.

    Attributes:
        standard_errors: Shaped as the parameters, in their units. Zero for what is frozen or is a zero that stays so,
            and infinite for what the loss does not identify.
        log_evidence: The log of the integral of `exp(-loss)` over the free parameters, in natural units; infinite if
            any is not identified.
    """

    standard_errors: Any
    log_evidence: Array
    _constrain: Constrain
    _root: Array  # of the covariance of the free coordinates
    _natural_root: Array

    @property
    def cov(self) -> Array:
        """The covariance of all parameters in natural units, in the order of `jax.flatten_util.ravel_pytree`."""
        return _cov(self)

    def sample(self, key: Array, num_samples: int) -> Any:
        """Parameters with a leading axis of draws. They are Gaussian in the free coordinates, so all are valid."""
        _inputs.check_key(key)
        return _sample(key, self, _inputs.as_count("num_samples", num_samples, 0))


@compiled()
def _cov(found: Laplace) -> Array:
    root, batch = found._natural_root, found.log_evidence.shape
    errors = jnp.concatenate([x.reshape(*batch, -1) for x in jax.tree.leaves(found.standard_errors)], -1)
    return jnp.where(np.eye(errors.shape[-1], dtype=bool), errors[..., None] ** 2, root @ root.mT)


@compiled("count")
def _sample(key: Array, found: Laplace, count: int) -> Any:
    center, unravel = ravel_pytree(found._constrain._each("free"))
    change = draws.normal(key, (count, len(center)), center.dtype) @ found._root.T
    # Near a boundary the standard error of a logarithm is in the thousands, and its exponential would mean nothing.
    far = (ravel_pytree(found._constrain._each("kinds"))[0] == _charts.LOGARITHMIC) & (jnp.abs(change) > BEND)
    change = jnp.where(far, jnp.sign(change) * (BEND + jnp.log1p(jnp.maximum(jnp.abs(change) - BEND, 0))), change)
    return jax.vmap(lambda x: found._constrain._each("value", unravel(x)))(center + change)


@compiled("objective")
def _laplace(objective: Objective, data: Data) -> tuple[Laplace, Array, Array]:
    """The approximation, the loss, and whether the parameters are at a saddle or a maximum."""
    constrain, (x, unravel, function) = data.constrain, objective.flat(data)
    kinds, still = ravel_pytree(constrain._each("kinds"))[0], lax.stop_gradient(data)
    found = curvature.measure(objective.flat(still)[2], lax.stop_gradient(x), kinds)

    def following(measured: curvature.Curvature, data: Data) -> curvature.Curvature:
        x, _, function = objective.flat(data)
        return curvature.following(function, x, ravel_pytree(data.constrain._each("kinds"))[0], measured)

    found = differentiated_as(following, found, data)

    def natural(x: Array) -> tuple[Array, Callable[[Array], Any]]:
        return ravel_pytree(jax.tree.map(lambda leaf: leaf.astype(x.dtype), constrain._each("value", unravel(x))))

    carry = jax.vmap(jax.linearize(lambda x: natural(x)[0], x)[1], 1, 1)
    root, flat, scale = (carry(directions) for directions in (found.root, found.flat, jnp.diag(found.units)))
    loose = jnp.abs(flat).max(1) > LOOSE * jnp.abs(scale).max(1)
    largest = jnp.maximum(jnp.abs(root).max(1), jnp.finfo(x.dtype).tiny)
    errors = jnp.where(loose, jnp.inf, largest * safe_sqrt(((root / largest[:, None]) ** 2).sum(1)))
    loss = function(x)
    evidence = -loss + (len(x) * math.log(2 * math.pi) - found.log_det) / 2 + constrain.log_jacobian(unravel(x))
    evidence = jnp.where(found.flat.any(), jnp.inf, evidence)
    broken = jnp.where(found.saddle | ~jnp.isfinite(loss + found.root.sum()), jnp.nan, 0).astype(x.dtype)
    result = Laplace(natural(x)[1](errors + broken), evidence + broken, constrain, found.root + broken, root + broken)
    return result, loss, found.saddle


def laplace(loss_fn: Callable[..., Any], params: Any, *args: Any, frozen: str | Iterable[str] = ()) -> Laplace:
    """Standard errors, the evidence and draws, from the Hessian of a loss at its minimum.

    Args:
        loss_fn: `loss_fn(params, *args)` is the total negative log-likelihood, plus any negative log prior. A mean
            over the observations would give errors that are too large by the root of their number.
        params: Its minimum, such as the `.params` of a fit. One that lies on a boundary counts as known.
        args: As in `minimize`.
        frozen: The names of what is known.

    Example:
        >>> y = jnp.array([1.0, 2.0, 3.0, 6.0])
        >>> found = laplace(lambda mean, y: ((y - mean) ** 2).sum() / 2, y.mean(), y)
        >>> print(f"{found.standard_errors:.3f}")
        0.500
    """
    objective, data = prepare(loss_fn, params, args, frozen, singular=True)
    result, loss, saddle = _laplace(objective, data)
    if _inputs.is_traced((result, data)):
        return result
    if not math.isfinite(loss):
        raise ValueError(f"loss_fn must be finite at params, but it is {loss}")
    if saddle:
        raise ValueError("params must be a minimum of loss_fn, but it curves downwards there; fit or minimize first")
    if math.isnan(result.log_evidence):
        raise ValueError("loss_fn must have finite second derivatives at params, but they hold NaN or infinity")
    errors = zip(data.constrain.names, jax.tree.leaves(result.standard_errors), strict=True)
    if loose := [name for name, error in errors if np.isinf(error).any()]:
        warnings.warn(
            f"the loss is flat along {', '.join(loose)}, whose standard errors are therefore infinite. Freeze what the "
            "data do not identify, or add a prior",
            stacklevel=2,
        )
    return result
