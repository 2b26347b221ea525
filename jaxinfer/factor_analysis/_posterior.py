"""The posterior of the factors for a block of `B` rows, which come last in every array.

It is a regression of a row on the loadings, with one more observation of zero for each factor, its prior. Gram-Schmidt
under the precisions solves that without a `D x D` matrix, and keeps its digits when a noise variance nears zero.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import small
from jaxinfer._numerics.factor import Factor, orthogonalize


def _precisions(noise: Array) -> Array:
    """`1 / noise`, whose derivative does not pass through `noise**-2`, which overflows in small units."""
    constant = lax.stop_gradient(1 / noise)
    return constant / (noise * constant)


class Posterior(NamedTuple):
    """Without gaps, the rows share what has a last axis of one here."""

    means: Array  # (M, B)
    errors: Array  # (D, B), left by those means; zero where not observed
    observed: Array  # (D, B or 1)
    # The covariance of [loadings @ z, z] is the sum of the outer products of these, over their pivots.
    basis: Array  # (M, D + M, B or 1)
    pivots: Array  # (M, B or 1)

    @property
    def root(self) -> Array:
        return self.basis / jnp.sqrt(self.pivots)[:, None]

    @property
    def cov(self) -> Array:
        """`(M, M, B or 1)`."""
        root = self.root[:, len(self.errors) :]
        return small.matmul(small.transpose(root), root)

    def terms(self, noise: Array) -> tuple[Array, Array]:
        """Twice the negative log density in two parts: the squared distance, and what does not depend on the values."""
        distances = (
            small.sum_along(self.errors**2 * _precisions(noise)[:, None], 0) + small.sum_along(self.means**2, 0)
        )[0]
        volumes = jnp.where(self.observed, jnp.log(2 * jnp.pi * noise)[:, None], 0).sum(0)
        return distances, volumes + jnp.log(self.pivots).sum(0)


def _columns(loadings: Array) -> Array:
    return jnp.concatenate([loadings.T, jnp.eye(loadings.shape[1], dtype=loadings.dtype)], 1)


class Shared(NamedTuple):
    """The part of the work that is the same for all rows without gaps."""

    basis: Array  # (M, D + M)
    pivots: Array  # (M,)
    precisions: Array  # (D + M,)

    @classmethod
    def of(cls, loadings: Array, noise: Array) -> "Shared":
        precisions = jnp.concatenate([_precisions(noise), jnp.ones_like(loadings[0])])
        basis, _, pivots = orthogonalize(Factor(_columns(loadings), precisions), jnp.zeros_like(loadings[0]))
        return cls(basis, pivots, precisions)

    def posterior(self, errors: Array) -> Posterior:
        """From the `(D, B)` differences of whole rows from the mean."""
        size, dual = len(errors), self.basis * self.precisions / self.pivots[:, None]
        rest = jnp.pad(errors, [(0, len(self.pivots)), (0, 0)]) - self.basis.T @ (dual[:, :size] @ errors)
        rest -= self.basis.T @ (dual @ rest)  # a tiny noise variance magnifies what rounding left of the first pass
        observed = jnp.ones((size, 1), bool)
        return Posterior(-rest[size:], rest[:size], observed, self.basis[..., None], self.pivots[:, None])


def with_gaps(loadings: Array, noise: Array, errors: Array, observed: Array) -> Posterior:
    """From differences that are zero where not `observed`."""
    (size, count), below = loadings.shape, [(0, loadings.shape[1]), (0, 0)]
    precisions = jnp.pad(jnp.where(observed, _precisions(noise)[:, None], 0), below, constant_values=1)
    columns = small.concatenate([_columns(loadings)[..., None], jnp.pad(errors, below)[None]], 0)
    rows, _, pivots = orthogonalize(Factor(columns, precisions), jnp.zeros((count, 1), noise.dtype))
    return Posterior(-rows[count, size:], jnp.where(observed, rows[count, :size], 0), observed, rows[:count], pivots)


def entries(loadings: Array, gaps: bool) -> int:
    """The numbers that a row needs."""
    return sum(loadings.shape) * (1 + loadings.shape[1] * gaps) * 4


def differences(x: Array, mean: Array) -> tuple[Array, Array]:
    """Those of `(B, D)` rows from the mean, transposed and with zeros for the gaps; and what is observed."""
    observed = ~jnp.isnan(x)
    return jnp.where(observed, jnp.where(observed, x, 0) - mean, 0).T, observed.T
