"""Dense float64 formulas, and data to try them on."""

import numpy as np
from scipy import special, stats


def principal(x, weights=None):
    """The variances and the axes, by an SVD."""
    x, weights = np.float64(x), np.ones(len(x)) if weights is None else np.float64(weights)
    centered = (x - np.average(x, 0, weights)) * np.sqrt(weights / weights.sum())[:, None]
    _, values, axes = np.linalg.svd(centered, full_matrices=False)
    return values**2, axes


def marginal_log_densities(mean, cov, x):
    """Of the entries of each row that are not NaN."""
    mean, cov, result = np.float64(mean), np.float64(cov), []
    for row in np.float64(x):
        seen = ~np.isnan(row)
        error, part = (row - mean)[seen], cov[np.ix_(seen, seen)]
        result.append(-(error @ np.linalg.solve(part, error) + np.linalg.slogdet(2 * np.pi * part)[1]) / 2)
    return np.array(result)


def factor_cov(params):
    loadings = np.float64(params.loadings)
    return loadings @ loadings.T + np.diag(np.float64(params.noise_variance))


def factor_posteriors(params, x):
    loadings, cov, means, covs = np.float64(params.loadings), factor_cov(params), [], []
    for row in np.float64(x):
        seen = ~np.isnan(row)
        gain = np.linalg.solve(cov[np.ix_(seen, seen)], loadings[seen]).T
        means.append(gain @ (row - np.float64(params.mean))[seen])
        covs.append(np.eye(loadings.shape[1]) - gain @ loadings[seen])
    return np.array(means), np.array(covs)


def log_joints(params, x):
    """`(N, K)`, of each row and each component of a mixture."""
    parts = zip(params.components.mean, params.components.cov, strict=True)
    return np.log(np.float64(params.weights)) + np.stack([marginal_log_densities(*part, x) for part in parts], 1)


def mixture_step(params, x):
    """The weights, means and full covariances after one step of EM, in which gaps are latent too."""
    q, means, covs = special.softmax(log_joints(params, x), 1), [], []
    for mean, cov, weights in zip(
        np.float64(params.components.mean), np.float64(params.components.cov), q.T, strict=True
    ):
        filled, doubt = np.float64(x).copy(), np.zeros_like(cov)
        for row, weight in zip(filled, weights, strict=True):
            gap = np.isnan(row)
            gain = np.linalg.solve(cov[np.ix_(~gap, ~gap)], cov[np.ix_(~gap, gap)]).T
            row[gap] = mean[gap] + gain @ (row - mean)[~gap]
            doubt[np.ix_(gap, gap)] += weight * (cov[np.ix_(gap, gap)] - gain @ cov[np.ix_(~gap, gap)])
        means.append(np.average(filled, 0, weights))
        covs.append(np.cov(filled.T, aweights=weights, bias=True) + doubt / weights.sum())
    return q.mean(0), np.array(means), np.array(covs)


def squared_distances(centers, x):
    return ((np.float64(x)[:, None] - np.float64(centers)) ** 2).sum(2)


def amari(found, truth):
    """Zero if two mixing matrices differ only in the order and the scale of their columns."""
    p = np.abs(np.linalg.pinv(np.float64(found)) @ truth)
    return sum((p.sum(a) / p.max(a) - 1).sum() for a in (0, 1)) / (2 * len(p) * (len(p) - 1))


def sources(rng, rows, heavy):
    return np.stack(
        [(stats.laplace(0, 0.5**0.5) if h else stats.uniform(-(3**0.5), 12**0.5)).rvs(rows, rng) for h in heavy], 1
    )


def blobs(seed, rows, size, count, distance=4.0):
    rng = np.random.default_rng(seed)
    return np.float32(
        distance * rng.normal(size=(count, size))[np.arange(rows) % count] + rng.normal(size=(rows, size))
    )


def factors(seed, rows, size, count, noise=0.5):
    rng = np.random.default_rng(seed)
    spread = noise * rng.uniform(0.5, 1.5, size)
    return np.float32(
        rng.normal(size=(rows, count)) @ rng.normal(size=(count, size)) + spread * rng.normal(size=(rows, size))
    )


def with_gaps(x, share=0.15):
    """The first row is missing altogether."""
    gaps = np.random.default_rng(1).random(x.shape) < share
    return np.where(gaps | (np.arange(len(x)) == 0)[:, None], np.nan, x).astype(x.dtype)


# Most tests share one shape, and so what is compiled for it.
ROWS, COUNTS = blobs(0, 120, 5, 3), np.float32(np.random.default_rng(0).permutation(120) % 3)
