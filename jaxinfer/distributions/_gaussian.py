"""Multivariate normal distributions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._inputs import check_broadcast
from jaxinfer._numerics import draws, factor, small
from jaxinfer._numerics.batching import branch, everywhere
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import from_lanes, to_lanes
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import Replaceable, declared, field, nonnegative, parameters, positive_semidefinite

# A point lies on the subspace of a singular Gaussian if it is within this many rounding errors of it.
ROUNDINGS = 256


class _Normal(Replaceable):
    """What the two Gaussians share."""

    @property
    def stddev(self: Any) -> Array:
        """The standard deviation of each coordinate, `(..., D)`."""
        return jnp.sqrt(jnp.asarray(self.variance))

    @on_any_mesh
    def interval(self: Any, probability: Any = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of the central interval of each coordinate that has the given probability."""
        check_coverage(probability)
        (g,), _ = accept({"": self})
        half = -jax.scipy.special.ndtri(jnp.asarray((1 - probability) / 2, g.mean.dtype)) * g.stddev
        return g.mean - half, g.mean + half

    @on_any_mesh
    def log_prob(self: Any, x: Any) -> Array:
        """The log density at `x`, `(..., D)`, whose leading axes broadcast against the batch.

        NaN entries are integrated out. With a singular covariance this is the density on the subspace that holds the
        distribution, and `-inf` off it.
        """
        (g,), arrays = accept({"": self}, ("x",), x=x)
        return log_density(g, _inputs.as_points(arrays["x"], batch_shape(g), g.mean.shape[-1]))

    @on_any_mesh
    def sample(self: Any, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Draws of shape `(*shape, *batch, D)`, differentiable in the parameters."""
        _inputs.check_key(key)
        (g,), _ = accept({"": self})
        return draw(key, g, _inputs.as_shape(shape))


@parameters
class Gaussian(_Normal):
    """A normal distribution with a full covariance, which may be singular.

    Attributes:
        mean: `(..., D)`.
        cov: `(..., D, D)`.

    Example:
        >>> g = Gaussian([0.0, 0.0], [[4.0, 1.0], [1.0, 1.0]])
        >>> print(g.stddev, g.log_prob([0.0, float("nan")]).round(2))
        [2. 1.] -1.61
    """

    mean: Array
    cov: Array = field(constraint=positive_semidefinite)

    @property
    def variance(self) -> Array:
        """The variance of each coordinate, `(..., D)`."""
        return jnp.diagonal(jnp.asarray(self.cov), axis1=-2, axis2=-1)


@parameters
class DiagonalGaussian(_Normal):
    """A normal distribution with independent coordinates.

    Attributes:
        mean: `(..., D)`.
        variance: `(..., D)`.
    """

    mean: Array
    variance: Array = field(constraint=nonnegative)

    @property
    def cov(self) -> Array:
        """The covariance matrix, `(..., D, D)`."""
        variance = jnp.asarray(self.variance)
        return variance[..., None] * jnp.eye(variance.shape[-1], dtype=variance.dtype)


Normal = Gaussian | DiagonalGaussian


def check_coverage(probability: Any) -> None:
    if _inputs.first_fault(lambda _, p: ~((p > 0) & (p < 1)), probability) is not None:
        raise ValueError(f"probability must be between 0 and 1, such as 0.95, but got {probability}")


def batch_shape(g: Normal) -> tuple[int, ...]:
    spread = g.cov.shape[:-2] if isinstance(g, Gaussian) else g.variance.shape[:-1]
    return check_broadcast(**{"mean": g.mean.shape[:-1], "its spread": spread})


def accept(normals: dict[str, Any], data: tuple[str, ...] = (), **others: Any) -> tuple[list[Normal], dict[str, Any]]:
    """Bring named Gaussians and `others` to one dtype, and check the Gaussians."""
    prefixes = {name: f"{name}." if name else "" for name in normals}
    fields: dict[str, Any] = {}
    for name, g in normals.items():
        if not isinstance(g, Normal):
            raise ValueError(f"{name} must be a Gaussian or a DiagonalGaussian, but got {type(g).__name__}")
        fields |= {prefixes[name] + part: value for part, value in vars(g).items()}
    arrays = _inputs.as_floats(fields | others, data)
    checked = {}
    for name, prefix in prefixes.items():
        g = checked[name] = type(normals[name])(*(arrays[prefix + part] for part in vars(normals[name])))
        if g.mean.ndim == 0:
            raise ValueError(f"{prefix}mean must have shape (..., D), but got (); one coordinate is (1,)")
        for part, value, constraint in declared(g, prefix):
            event = g.mean.shape[-1:] * (2 if constraint is positive_semidefinite else 1)
            _inputs.check_shape(part, value, (*value.shape[: -len(event)], *event))
            constraint.check(part, value)
    check_broadcast(**{name: batch_shape(g) for name, g in checked.items()})
    return list(checked.values()), {name: arrays[name] for name in others}


def apply(matrix: Array, x: Array) -> Array:
    """`matrix @ x` for batches of each."""
    if math.prod(matrix.shape[:-2]) == 1 and x.ndim >= matrix.ndim - 1:
        return small.rows_times(x, matrix.reshape(matrix.shape[-2:]).T)
    return jnp.einsum("...ij,...j->...i", matrix, x)


def decompose(cov: Array) -> tuple[Array, Array, Array]:
    """`(basis, weights, inverse of the basis)` of `(..., D, D)` covariances; see `factor.factorize`."""
    # The rounding of a singular matrix grows with its size, and must not pass for a direction with a density.
    (basis, weights), inverse = factor.factorize(to_lanes(cov), roundings=2 + cov.shape[-1] / 2)
    return from_lanes(basis), jnp.moveaxis(weights, 0, -1), from_lanes(inverse)


def error_log_densities(error: Array, variance: Array, slack: Array) -> Array:
    """The log density of each normal error; one of zero variance must be within `slack` of zero."""
    fixed = variance == 0
    safe = jnp.where(fixed, 1, variance)
    terms = -0.5 * ((error * lax.rsqrt(safe)) ** 2 + jnp.log(2 * jnp.pi * safe))
    return jnp.where(fixed, jnp.where(jnp.abs(error) > slack, -jnp.inf, 0 * error), terms)


def _full_log_density(cov: Array, error: Array, size: Callable[[], Array], present: Array | bool) -> Array:
    """`size()` is that of the terms of the errors, which matters only if a covariance is singular."""
    basis, weights, inverse = decompose(cov)
    free, eye = weights != 0, jnp.eye(cov.shape[-1], dtype=cov.dtype)
    sources, variances = apply(inverse, error), jnp.where(free, weights, 1)
    squares = small.sum_along(small.stored((sources * (free * lax.rsqrt(variances))) ** 2), -1)[..., 0]
    normalizer = jnp.where(free & present, jnp.log(2 * jnp.pi * variances), 0).sum(-1)
    # The sources with variance span a subspace, whose volume the basis stretches.
    used = jnp.where(free[..., None, :], basis, 0)
    stretch = jnp.where(free.all(-1)[..., None, None], eye, used.mT @ used + eye * ~free[..., None])

    def strays() -> Array:
        slack = ROUNDINGS * jnp.finfo(cov.dtype).eps * apply(jnp.abs(inverse), size())
        return (~free & (jnp.abs(sources) > slack)).any(-1)

    off = lax.cond(everywhere(free), lambda: jnp.zeros(squares.shape, bool), strays)
    return jnp.where(off, -jnp.inf, -(squares + normalizer + jnp.linalg.slogdet(stretch)[1]) / 2)


@compiled()
def log_density(g: Normal, x: Array, scale: Array | float = 0) -> Array:
    """`g.log_prob(x)` without checks. `scale` is the size of any terms that cancelled in `x` or the mean."""

    def errors(present: Array | bool) -> Array:
        return jnp.where(present, jnp.where(jnp.isinf(x), jnp.nan, x), g.mean) - g.mean

    def size() -> Array:
        law, point, terms = lax.stop_gradient((g, x, scale))
        return jnp.abs(jnp.where(jnp.isnan(point), law.mean, point)) + jnp.abs(law.mean) + law.stddev + terms

    def with_gaps() -> Array:
        present = ~jnp.isnan(x)
        cov = jnp.where(present[..., None] & present[..., None, :], g.cov, jnp.eye(x.shape[-1], dtype=x.dtype))
        return _full_log_density(cov, errors(present), size, present)

    if isinstance(g, DiagonalGaussian):
        terms = error_log_densities(errors(~jnp.isnan(x)), g.variance, ROUNDINGS * jnp.finfo(x.dtype).eps * size())
        return small.sum_along(jnp.where(jnp.isnan(x), 0, terms), -1)[..., 0]
    return branch(None, jnp.isnan(x), lambda: _full_log_density(g.cov, errors(True), size, True), with_gaps)


@compiled("shape")
def draw(key: Array, g: Normal, shape: tuple[int, ...] = ()) -> Array:
    """`g.sample(key, shape)` without checks."""
    noise = draws.normal(key, (*shape, *batch_shape(g), g.mean.shape[-1]), g.mean.dtype)
    if isinstance(g, DiagonalGaussian):
        return g.mean + factor.safe_sqrt(g.variance) * noise
    return g.mean + apply(from_lanes(factor.root(to_lanes(g.cov))), noise)
