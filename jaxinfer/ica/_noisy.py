"""A variational bound on the likelihood with sensor noise.

Were the sources Gaussian, this would be factor analysis. Each row's posterior is taken to be a Gaussian with the
covariance that it would then have, and a mean that the true density of the sources has moved.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._fitting.quasi_newton import Local
from jaxinfer._numerics.blocks import Blocks
from jaxinfer.factor_analysis import _descent, _posterior
from jaxinfer.factor_analysis._data import Data
from jaxinfer.factor_analysis._descent import Point
from jaxinfer.factor_analysis._posterior import Posterior, Shared
from jaxinfer.ica import _sources

# The mean takes so many steps. Any mean gives a valid bound, and this damping makes them converge for any noise.
STEPS, DAMPING = 6, 0.65
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


def shifted(found: Posterior, heavy: Array) -> tuple[Array, Array]:
    """The `(M, B)` posterior means, and the divergence of each posterior from that for Gaussian sources."""
    cov = found.cov[..., 0]

    def step(pull: Array, _: None) -> tuple[Array, None]:
        means = found.means + cov @ pull
        return pull + DAMPING * (means - _sources.slope(means, jnp.diag(cov)[:, None], heavy[:, None]) - pull), None

    pull = lax.scan(step, jnp.zeros_like(found.means), length=STEPS)[0]
    return found.means + cov @ pull, (pull * (cov @ pull)).sum(0) / 2


class Problem(NamedTuple):
    data: Data
    heavy: Array


def bound(point: Point, noise: Array, problem: Problem) -> tuple[Array, Array]:
    """The negative bound, and the `(M,)` scales by which to multiply the loadings for the model that has it.

    Those give the sources unit variance in the data, also where their density is not the one assumed.
    """
    (data, heavy), shared = problem, Shared.of(point.loadings, noise)
    weights = jnp.ones_like(data.x[:, 0]) if data.weights is None else data.weights

    def infer(x: Array) -> tuple[Array, Array]:
        found = shared.posterior(data.differences(x, None, point.mean)[0])
        means, divergences = shifted(found, heavy)
        return means.T, jnp.add(*found.terms(noise)) / 2 + divergences

    means, losses = Blocks.of(len(data.x), _posterior.entries(point.loadings, False)).each(infer, data.x)
    variances = (shared.basis[:, len(noise) :] ** 2 / shared.pivots[:, None]).sum(0)
    squares = (means.T**2 * weights).sum(1) / data.count + variances

    def log_coshes(weights: Array, means: Array) -> Array:
        h, spread = means.T * lax.rsqrt(squares)[:, None], jnp.sqrt(variances / squares)[:, None]
        terms = (
            w * _sources.log_cosh(h + node * spread)
            for node, w in zip(NODES.tolist(), NODE_WEIGHTS.tolist(), strict=True)
        )
        return (sum(terms) * weights).sum(1) / math.sqrt(2 * math.pi)

    sums = Blocks.of(len(means), len(NODES) * len(heavy)).sum(log_coshes, data.weights, means)
    # Each source swaps its Gaussian prior for its own, and rescaling changes its entropy.
    swaps = _sources.surprise(sums / data.count, 1, heavy) - (squares + math.log(2 * math.pi) - jnp.log(squares)) / 2
    return (weights * losses).sum() + data.count * swaps.sum(), jnp.sqrt(squares)


@dataclasses.dataclass(frozen=True)
class Bound:
    """The problem for `quasi_newton`, guided by the curvature of factor analysis."""

    gaussian = _descent.Likelihood(isotropic=False)

    def evaluate(self, point: Point, problem: Problem) -> Local:
        return self.gaussian.local(
            lambda p: bound(p, self.gaussian.noise(p, problem.data), problem)[0], point, problem.data
        )

    def move(self, point: Point, direction: Point, problem: Problem) -> Point:
        return self.gaussian.move(point, direction, problem.data)
