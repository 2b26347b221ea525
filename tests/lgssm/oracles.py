"""Naive float64 references: one dense Gaussian over all steps, and statsmodels for long series."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from tests.support import cast


def in_float64(function):
    """Run on float64 copies of the arguments, and return NumPy arrays."""

    @functools.wraps(function)
    def wrapped(*args):
        with jax.enable_x64(True):
            return cast(function(*cast(args, np.float64)), np.float64)

    return wrapped


def _side(params, side, inputs, count):
    def each(name, rank):
        value = getattr(params, f"{side}_{name}")
        return value[:count] if value.ndim > rank else jnp.broadcast_to(value, (count, *value.shape))

    matrices, covs = each("matrix", 2), each("cov", 2)
    offsets = jnp.zeros(matrices.shape[:2])
    if getattr(params, f"{side}_offset") is not None:
        offsets += each("offset", 1)
    if getattr(params, f"{side}_input_matrix") is not None:
        offsets += jnp.einsum("tij,tj->ti", each("input_matrix", 2), inputs[:count])
    return matrices, offsets, (covs + covs.mT) / 2


def joint(params, length, inputs=None):
    """The mean and covariance of all states followed by all observations."""
    size = len(params.initial_mean)
    a, b, q = _side(params, "transition", inputs, length - 1)
    c, d, r = _side(params, "emission", inputs, length)
    shift = jnp.pad(jnp.einsum("st,tij->sitj", jnp.eye(length - 1), a), [(1, 0), (0, 0), (0, 1), (0, 0)])
    eye = jnp.eye(length * size)
    unroll = jax.scipy.linalg.solve_triangular(eye - shift.reshape(eye.shape), eye, lower=True)
    mean = unroll @ jnp.concatenate([params.initial_mean, b.ravel()])
    cov = unroll @ block_diag((params.initial_cov + params.initial_cov.T) / 2, *q) @ unroll.T
    c = block_diag(*c)
    return (
        jnp.concatenate([mean, c @ mean + d.ravel()]),
        jnp.block([[cov, cov @ c.T], [c @ cov, c @ cov @ c.T + block_diag(*r)]]),
    )


def condition(mean, cov, y):
    """The law of everything given the entries of `y` that are not NaN, and their log density."""
    seen, tail = ~jnp.isnan(y.ravel()), slice(len(mean) - y.size, None)
    error = jnp.where(seen, y.ravel() - mean[tail], 0)
    root = jnp.linalg.cholesky(jnp.where(seen & seen[:, None], cov[tail, tail], jnp.eye(y.size)))
    white = jax.scipy.linalg.solve_triangular(root, error, lower=True)
    link = jax.scipy.linalg.solve_triangular(root, jnp.where(seen[:, None], cov[tail], 0), lower=True)
    log_density = -0.5 * (white @ white + seen.sum() * jnp.log(2 * jnp.pi)) - jnp.log(jnp.diag(root)).sum()
    return mean + link.T @ white, cov - link.T @ link, log_density


def _states(mean, cov, length, size):
    cov = cov[: length * size, : length * size].reshape(length, size, length, size)
    t = jnp.arange(length)
    return mean[: length * size].reshape(length, size), cov[t, :, t], cov[t[:-1], :, t[1:]]


@jax.jit
def smooth(params, y, inputs=None):
    """The fields of `lgssm.Smoothed`."""
    mean, cov, log_density = condition(*joint(params, len(y), inputs), y)
    return *_states(mean, cov, len(y), len(params.initial_mean)), log_density


@jax.jit
def filter(params, y, inputs=None):
    """The fields of `lgssm.Filtered`."""
    law, t = joint(params, len(y), inputs), jnp.arange(len(y))

    def given(count):
        mean, cov, log_density = condition(*law, jnp.where(t[:, None] < count, y, jnp.nan))
        return *_states(mean, cov, len(y), len(params.initial_mean))[:2], log_density

    means, covs, totals = jax.lax.map(given, jnp.arange(len(y) + 1))
    return means[t + 1, t], covs[t + 1, t], means[t, t], covs[t, t], jnp.diff(totals), totals[-1]


def log_likelihood(params, y, inputs=None):
    return smooth(params, y, inputs)[-1]


def statsmodels(params, y):
    """The result of statsmodels' smoother, with its steady-state shortcut off."""
    params, y = cast((params, y), np.float64)
    size, states = params.emission_matrix.shape
    model = KalmanSmoother(size, states, tolerance=0)
    model.bind(np.ascontiguousarray(y))
    model["design"], model["obs_cov"] = params.emission_matrix, params.emission_cov
    model["transition"], model["state_cov"] = params.transition_matrix, params.transition_cov
    model["selection"] = np.eye(states)
    model.initialize_known(params.initial_mean, params.initial_cov)
    return model.smooth()


def statsmodels_smooth(params, y):
    """The fields of `lgssm.Smoothed`."""
    result = statsmodels(params, y)
    return result.smoothed_state.T, result.smoothed_state_cov.T, result.smoothed_state_autocov.T[:-1], result.llf
