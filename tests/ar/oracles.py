"""Random models, and naive float64 answers for them."""

import numpy as np
from scipy.stats import multivariate_normal

from jaxinfer import ar
from tests.support import cast, random_cov


def ordinary(seed, size=2, order=2, length=12, joint=True):
    """A stable float32 model, and data that it did not generate."""
    rng = np.random.default_rng(seed)
    rotations = np.linalg.qr(rng.normal(size=(order, size, size)))[0]
    initial = (rng.normal(size=(order, size)), random_cov(rng, order * size)) if joint and order else ()
    params = ar.Params(0.8 / max(order, 1) * rotations, rng.normal(size=size), random_cov(rng, size), *initial)
    return cast((params, rng.normal(size=(length, size))), np.float32)


def with_gaps(seed, y, share=0.2):
    return np.where(np.random.default_rng(seed).random(y.shape) < share, np.float32("nan"), y)


def companion(coefficients):
    """For the state that has the newest step first."""
    order, size, _ = coefficients.shape
    return np.vstack([np.hstack(list(coefficients)), np.eye((order - 1) * size, order * size)]).astype(float)


def dense(params, length, initial=None):
    """The mean and covariance of the flattened sequence, from the linear system that defines it."""
    params = cast(params, float)
    order, size, _ = params.coefficients.shape
    total, first = max(length, order) * size, order * size
    system = np.eye(total)
    for i, matrix in enumerate(params.coefficients):
        system[first:] -= np.kron(np.eye(total // size, k=-i - 1), matrix)[first:]
    mean, cov = np.tile(params.offset, total // size), np.kron(np.eye(total // size), params.noise_cov)
    if order:
        start, cov[:first, :first] = initial or (params.initial_mean, params.initial_cov)
        mean[:first] = start.ravel()
    inverse = np.linalg.inv(system)[: length * size]
    return inverse @ mean, inverse @ cov @ inverse.T


def _law(params, y, ahead=0):
    """The dense law, and the flattened data with NaN at all entries that it does not score."""
    y, order, initial = np.array(y, float), params.order, None
    if params.initial_mean is None and order:
        y = y[np.isnan(y).all(1).argmin() :]
        missing = np.isnan(y[:order])
        initial = np.where(missing, np.nanmean(y, 0), y[:order]), np.diag((missing * np.nanvar(y, 0)).ravel())
        y[:order] = np.nan
    y = np.vstack([y, np.full((ahead, y.shape[1]), np.nan)])
    return *dense(params, len(y), initial), y.ravel()


def log_prob(params, y):
    mean, cov, y = _law(params, y)
    seen = ~np.isnan(y)
    return multivariate_normal(mean[seen], cov[seen][:, seen]).logpdf(y[seen]) if seen.any() else 0.0


def forecast(params, y, ahead):
    size = len(params.offset)
    mean, cov, y = _law(params, y, ahead)
    seen = ~np.isnan(y)
    gain = np.linalg.solve(cov[seen][:, seen], cov[seen]).T
    mean, cov = mean + gain @ (y - mean)[seen], cov - gain @ cov[seen]
    steps = len(y) // size
    return mean.reshape(-1, size)[-ahead:], np.einsum("titj->tij", cov.reshape(steps, size, steps, size))[-ahead:]


def lags(y, order):
    return np.hstack([y[order - 1 - i : len(y) - 1 - i] for i in range(order)]).astype(float)


def residuals(params, y):
    params = cast(params, float)
    return y[params.order :] - params.offset - lags(y, params.order) @ np.hstack(list(params.coefficients)).T


def least_squares_residuals(y, order):
    x, target = (a - a.mean(0) for a in (lags(y, order), y[order:].astype(float)))
    x /= np.where(x.any(0), x.std(0), 1)
    return target - x @ np.linalg.lstsq(x, target, rcond=1e-12)[0]
