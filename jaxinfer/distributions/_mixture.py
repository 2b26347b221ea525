"""Finite mixtures."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxinfer import _inputs
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import Replaceable, field, parameters, simplex
from jaxinfer.distributions import _components
from jaxinfer.distributions._discrete import Categorical, Poisson
from jaxinfer.distributions._gaussian import Normal, check_coverage


@parameters
class Mixture(Replaceable):
    """A draw from one of `K` components, chosen with the given weights.

    Attributes:
        weights: `(..., K)`; the leading axes are the batch.
        components: A distribution over `D` coordinates with one leading axis, `K`, and no batch of its own.

    Example:
        >>> from jaxinfer.distributions import DiagonalGaussian
        >>> mixture = Mixture([0.5, 0.5], DiagonalGaussian([[0.0], [4.0]], [[1.0], [1.0]]))
        >>> print(mixture.mean, mixture.variance, jnp.stack(mixture.interval(0.95))[:, 0].round(2))
        [2.] [5.] [-1.64  5.64]
    """

    weights: Array = field(constraint=simplex)
    components: Any = field()

    def _average(self, x: Any) -> Array:
        return (jnp.asarray(self.weights)[..., None] * jnp.asarray(x)).sum(-2)

    @property
    def mean(self) -> Array:
        """The mean of each coordinate, `(..., D)`."""
        return self._average(self.components.mean)

    @property
    def variance(self) -> Array:
        """The variance of each coordinate, `(..., D)`."""
        spread = (jnp.asarray(self.components.mean) - self.mean[..., None, :]) ** 2
        return self._average(jnp.asarray(self.components.variance) + spread)

    @property
    def stddev(self) -> Array:
        """The standard deviation of each coordinate, `(..., D)`."""
        return jnp.sqrt(self.variance)

    def interval(self, probability: Any = 0.95) -> tuple[Array, Array]:
        """The ends of each coordinate's central interval, from the mixture's quantiles; for Gaussians and counts."""
        check_coverage(probability)
        if not isinstance(self.components, Normal | Poisson):
            raise ValueError(f"interval needs Gaussian or Poisson components, but got {type(self.components).__name__}")
        arrays = type(self.components)(*map(jnp.asarray, vars(self.components).values()))
        low, high = (
            _quantile(Mixture(jnp.asarray(self.weights), arrays), (1 + side * probability) / 2) for side in (-1, 1)
        )
        return low, high

    @on_any_mesh
    def log_prob(self, x: Any) -> Array:
        """The log density at `x`, `(..., D)`, whose leading axes broadcast against the batch."""
        x = _inputs.as_array("x", x)
        x = x[..., None] if x.ndim == 0 else x
        return special.logsumexp(self.components.log_prob(x[..., None, :]), -1, b=jnp.asarray(self.weights))

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Draws of shape `(*shape, *batch, D)`."""
        _inputs.check_key(key)
        keys, arrays = (
            jax.random.split(key),
            jax.tree.map(jnp.asarray, self.components, is_leaf=lambda x: type(x) is list),
        )
        return _components.draw(keys[0], arrays, Categorical(self.weights).sample(keys[1], shape))


def _probability_below(mixture: Mixture, x: Array) -> Array:
    parts = mixture.components
    if isinstance(parts, Poisson):
        return mixture._average(special.gammaincc(jnp.floor(jnp.maximum(x, -0.5))[..., None, :] + 1, parts.rate))
    return mixture._average(special.ndtr((x[..., None, :] - parts.mean) / parts.stddev))


@compiled()
def _quantile(mixture: Mixture, level: Any) -> Array:
    constant = lax.stop_gradient(mixture)
    below = functools.partial(_probability_below, constant)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        short = below(middle) < level
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    reach = constant.stddev / jnp.sqrt(jnp.minimum(level, 1 - level))  # Chebyshev's bound
    x = lax.stop_gradient(lax.fori_loop(0, 64, halve, (constant.mean - reach, constant.mean + reach))[1])
    if isinstance(mixture.components, Poisson):
        return jnp.floor(x)
    # A Newton step of length zero carries the derivative of the root.
    excess, density = _probability_below(mixture, x) - level, jax.jvp(below, (x,), (jnp.ones_like(x),))[1]
    return x - jnp.where(density > 0, (excess - lax.stop_gradient(excess)) / jnp.where(density > 0, density, 1), 0)
