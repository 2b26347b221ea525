"""Linear maps and linear observations of a Gaussian, on factored covariances in the layout of `_numerics.small`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.small import matmul, transpose


class Correction(NamedTuple):
    """How an observation moves the mean."""

    whitener: Array  # (D, D): the residual to the innovations e
    gain: Array  # (K, D): e to the change of the mean
    precisions: Array  # (D, 1): 1 / Var(e), zero where missing
    log_normalizer: Array  # (1, 1)


def condition(
    prior: Factor, matrix: Array, noise: Factor, noise_inverse: Array, observed: Array
) -> tuple[Factor, Correction, Array]:
    """Condition on the `observed` entries of `matrix @ x + noise`.

    Returns:
        The posterior covariance, the correction of the mean, and the uncorrelated innovations as rows over the sources
        of the prior and the noise.
    """
    size, states = matrix.shape[:2]
    joint = factor.add(
        Factor(small.concatenate([matmul(matrix, prior.basis), prior.basis], 0), prior.weights),
        Factor(small.pad(noise.basis, rows=(0, states)), noise.weights),
    )
    # Only singular noise can leave an observation without a density, which must give NaN.
    singular = (noise.frozen().weights == 0).any(0)
    floors = jnp.where(singular, factor.noise_floor(Factor(joint.basis[:size], joint.weights).variances()), 0)
    rows, coefficients, pivots = factor.orthogonalize(joint, jnp.where(observed[:, 0], floors, jnp.inf), in_filter=True)
    variances = jnp.where(observed, jnp.where(pivots > floors, pivots, jnp.nan)[:, None], 1)
    index = small.index_like(size, matrix)
    whitener = jnp.where(index[:, None] >= index[None], matmul(rows[:size, states:], noise_inverse), 0)
    correction = Correction(
        whitener=jnp.where(jnp.isnan(variances), jnp.nan, whitener),
        gain=coefficients[size:],
        precisions=jnp.where(observed, 1 / variances, 0),
        log_normalizer=-0.5 * _total(jnp.where(observed, jnp.log(2 * jnp.pi * variances), 0)),
    )
    return Factor(rows[size:], joint.weights), correction, rows[:size]


def correct(mean: Array, correction: Correction, matrix: Array, y: Array, observed: Array) -> tuple[Array, Array]:
    """The posterior mean and the innovations."""
    innovations = matmul(correction.whitener, jnp.where(observed, y - matmul(matrix, mean), 0))
    return mean + matmul(correction.gain, innovations), innovations


def log_density(correction: Correction, innovations: Array) -> Array:
    return correction.log_normalizer - 0.5 * _total(innovations * correction.precisions * innovations)


def observe(
    prior: Factor, mean: Array, matrix: Array, noise_cov: Array, y: Array, observed: Array
) -> tuple[Factor, Array, Array]:
    """All of the above at once: the posterior covariance and mean, and the log density of `y`, of shape `lanes`."""
    posterior, correction, _ = condition(prior, matrix, *factor.factorize(noise_cov, full=prior.is_full), observed)
    mean, innovations = correct(mean, correction, matrix, jnp.where(jnp.isinf(y), jnp.nan, y), observed)
    return posterior, mean, log_density(correction, innovations)[0, 0]


def _total(column: Array) -> Array:
    return small.row_sums(transpose(column))[None]


def propagate(posterior: Factor, matrix: Array, noise: Factor) -> Factor:
    """The covariance of `matrix @ x + noise`, before it is compressed."""
    return factor.add(Factor(matmul(matrix, posterior.basis), posterior.weights), noise)
