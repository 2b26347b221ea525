"""Maximum likelihood by L-BFGS, in the logarithms of the noise variances.

EM crawls where a variance tends to zero. In logarithms each step takes a constant share of what is left.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting.quasi_newton import Local
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import Factor, orthogonalize, reciprocal, safe_sqrt
from jaxinfer._numerics.implicit import zero_without_derivative
from jaxinfer.factor_analysis._data import Data, negative_log_likelihood
from jaxinfer.factor_analysis._posterior import Shared

# The passes of subspace iteration that give a start its loadings.
PASSES = 4
# No step changes the logarithm of a variance by more.
REACH = 2.0
# A noise variance under this share of its feature's is on the boundary, where the steps magnify errors in derivatives.
BOUNDARY = 1e-4


class Point(NamedTuple):
    mean: Array  # (D,), from the centre of the data
    loadings: Array  # (D, M)
    logs: Array  # (D,) or (1,), of the noise variances over their `units`


def reached(point: Point) -> Point:
    """The end of a descent, with NaN for derivatives on the boundary."""
    return jax.tree.map(lambda x: x + zero_without_derivative(x, jnp.exp(point.logs.min()) < BOUNDARY), point)


def units(data: Data, isotropic: bool) -> Array:
    variances = lax.stop_gradient(data.variances.mean(keepdims=True) if isotropic else data.variances)
    return jnp.maximum(variances, data.floors(isotropic))


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The problem for `quasi_newton`."""

    isotropic: bool

    def noise(self, point: Point, data: Data) -> Array:
        return jnp.broadcast_to(units(data, self.isotropic) * jnp.exp(point.logs), point.mean.shape)

    def loss(self, point: Point, data: Data) -> Array:
        noise = self.noise(point, data)
        return data.sum(functools.partial(negative_log_likelihood, noise=noise), point.mean, point.loadings, noise)

    def _lowest(self, data: Data) -> Array:
        return jnp.log(data.floors(self.isotropic) / units(data, self.isotropic))

    def evaluate(self, point: Point, data: Data) -> Local:
        return self.local(lambda point: self.loss(point, data), point, data)

    def local(self, function: Callable[[Point], Array], point: Point, data: Data) -> Local:
        """For any loss that has much the same curvature as the likelihood."""
        loss, gradient = jax.value_and_grad(function)(point)
        noise, loadings, eps = self.noise(point, data), point.loadings, jnp.finfo(loss.dtype).eps
        basis, pivots, _ = Shared.of(loadings, noise)
        # The share of each feature's noise that the factors do not absorb.
        shares = jnp.maximum(1 - (basis[:, : len(noise)] ** 2 / pivots[:, None]).sum(0) / noise, eps)
        curvatures = (data.counts * shares**2).reshape(len(point.logs), -1).sum(1) / 2 + jnp.abs(gradient.logs)
        free = (point.logs > self._lowest(data)) | (gradient.logs < 0)

        def spread(columns: Array) -> Array:
            """The covariance of a row times `columns`, over the number of rows."""
            return (noise / data.counts)[:, None] * columns + loadings @ (loadings.T @ columns) / data.count

        def solve(g: Point) -> Point:
            both = spread(jnp.concatenate([g.mean[:, None], g.loadings], 1))
            return Point(both[:, 0], both[:, 1:], free * g.logs / curvatures)

        sizes = jnp.abs(loss) + data.counts @ (1 + safe_sqrt(shares * data.variances / noise))
        gradient = gradient._replace(logs=free * gradient.logs)
        return Local(loss, 2 * eps * sizes, gradient, solve, lambda step: jnp.abs(step.logs).max() / REACH)

    def move(self, point: Point, direction: Point, data: Data) -> Point:
        point = jax.tree.map(jnp.add, point, direction)
        return point._replace(logs=jnp.maximum(point.logs, self._lowest(data)))


@compiled("count", "runs", "isotropic")
def starts(data: Data, count: int, runs: int, isotropic: bool) -> Point:
    """Stacked points: guesses at the noise, with the loadings that suit them. The first guess is even."""
    size, dtype, scale = len(data.mean), data.mean.dtype, units(data, isotropic)
    lowest = jnp.log(data.floors(isotropic) / scale)

    def start(index: Array) -> Point:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(0), index))
        shares = jax.random.uniform(keys[0], scale.shape, dtype, 0.1, 1) ** (1 + index % 3).astype(dtype)
        logs = jnp.maximum(jnp.log(jnp.where(index == 0, 0.3, shares)), lowest)
        spread = jnp.sqrt(scale * jnp.exp(logs))

        def improve(basis: Array, _: None) -> tuple[Array, Array]:
            def block(weights: Array, x: Array, ones: Array | None) -> Array:
                errors = data.differences(x, ones, data.mean)[0]
                return ((basis / spread) @ errors * weights) @ errors.T / spread

            image = Blocks.of(*data.x.shape).sum(block, data.weights, data.x, data.ones) / data.counts
            floors = jnp.full(count, jnp.finfo(dtype).eps)
            rows, pivots = orthogonalize(Factor(image, jnp.ones(size, dtype)), floors)[::2]
            return rows * reciprocal(safe_sqrt(pivots), pivots > floors)[:, None], safe_sqrt(pivots)

        basis, variances = lax.scan(improve, jax.random.normal(keys[1], (count, size), dtype), length=PASSES)
        return Point(data.mean, (basis * spread).T * jnp.sqrt(jnp.maximum(variances[-1] - 1, 0.1)), logs)

    return lax.map(start, jnp.arange(runs))
