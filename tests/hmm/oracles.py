"""Naive float64 answers: all paths one by one, and the textbook recursions on logarithms."""

import itertools

import numpy as np
from scipy import stats

from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.support import cast

logsumexp = np.logaddexp.reduce


def log(x):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(x, float))


def table(emission, y):
    """The `(T, K)` log-likelihoods."""
    e = cast(emission, float)
    if isinstance(e, d.Categorical):
        return np.where(y[:, None] < 0, 0, log(e.probs).T[y])
    y = np.asarray(y, float).reshape(len(y), -1)
    if isinstance(e, hmm.Precomputed):
        return np.where(np.isnan(y), 0, y)
    if isinstance(e, d.Gaussian):
        result = np.zeros((len(y), len(e.mean)))
        for seen in np.unique(~np.isnan(y[~np.isnan(y).all(1)]), axis=0):
            rows = (np.isnan(y) != seen).all(1)
            for k, (mean, cov) in enumerate(zip(e.mean, e.cov, strict=True)):
                result[rows, k] = stats.multivariate_normal(mean[seen], cov[seen][:, seen]).logpdf(y[rows][:, seen])
        return result
    if isinstance(e, d.Poisson):
        return np.nansum(stats.poisson.logpmf(y[:, None], e.rate), -1)
    if isinstance(e, d.DiagonalGaussian):
        return np.nansum(stats.norm.logpdf(y[:, None], e.mean, np.sqrt(e.variance)), -1)
    return np.nan_to_num(stats.laplace.logpdf(y, e.center, e.scale))


def _logs(params, y):
    matrix = log(params.transition_matrix)
    moves = np.broadcast_to(matrix, (len(y) - 1, *matrix.shape)) if matrix.ndim == 2 else matrix[: len(y) - 1]
    return log(params.initial_probs), moves, table(params.emission, y)


def log_joint(params, paths, y):
    initial, moves, seen = _logs(params, y)
    time = np.arange(len(y))
    return (
        initial[paths[..., 0]] + moves[time[:-1], paths[..., :-1], paths[..., 1:]].sum(-1) + seen[time, paths].sum(-1)
    )


def all_paths(params, y):
    """Every path, and its joint log probability."""
    paths = np.array(list(itertools.product(range(len(params.initial_probs)), repeat=len(y))))
    return paths, log_joint(params, paths, y)


def smooth_by_enumeration(params, y):
    paths, scores = all_paths(params, y)
    weights, visits = np.exp(scores - logsumexp(scores)), np.eye(len(params.initial_probs))[paths]
    counts = np.einsum("p,pti,ptj->ij", weights, visits[:, :-1], visits[:, 1:])
    return hmm.Smoothed(np.einsum("p,ptk->tk", weights, visits), counts, logsumexp(scores))


def _forward(initial, moves, seen, add=logsumexp):
    """`log p(z[t], y[:t])`."""
    ahead = [initial]
    for move, row in zip(moves, seen, strict=False):
        ahead.append(add((ahead[-1] + row)[:, None] + move, 0))
    return np.array(ahead)


def filter(params, y):
    initial, moves, seen = _logs(params, y)
    ahead = _forward(initial, moves, seen)
    totals = logsumexp(ahead + seen, 1)
    probs = [np.exp(x - logsumexp(x, 1, keepdims=True)) for x in (ahead + seen, ahead)]
    return hmm.Filtered(*probs, np.diff(totals, prepend=0), totals[-1])


def best_score(params, y):
    initial, moves, seen = _logs(params, y)
    return (_forward(initial, moves, seen, np.max) + seen)[-1].max()


def gradient(params, y):
    """Of the log-likelihood in the first law, each step's transitions and the table; and its value."""
    initial, moves, seen = _logs(params, y)
    ahead, behind = _forward(initial, moves, seen), _forward(np.zeros_like(initial), moves[::-1].mT, seen[::-1])[::-1]
    total = logsumexp(ahead[-1] + seen[-1])
    with np.errstate(over="ignore"):
        pairs = np.exp((ahead + seen)[:-1, :, None] + (seen + behind)[1:, None] - total)
        return np.exp(seen[0] + behind[0] - total), pairs, np.exp(ahead + seen + behind - total), total


def smooth(params, y):
    _, pairs, probs, total = gradient(params, y)
    moves = np.exp(_logs(params, y)[1])
    return hmm.Smoothed(probs, (np.where(moves > 0, pairs, 0) * moves).sum(0), total)
