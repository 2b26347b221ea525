"""Plain float64 references for the regressions, and data that are hard for float32."""

import numpy as np
from scipy import special, stats


def features(kind, seed=0, rows=80):
    """Five float32 columns, and a standardised score that is linear in them."""
    rng = np.random.default_rng(seed)
    z = np.round(rng.normal(size=(rows, 5)) * 64) / 64  # so that sums of columns are exact
    if kind == "mixed units":
        x = z * [1e6, 1, 1e-6, 30, 1e3] + [5e6, 0, 0, 2000, 0]
    elif kind == "timestamps":
        x = np.c_[1.7e9 + 8192 * z[:, 0], z[:, 1:]]
    elif kind == "powers":
        x = rng.uniform(1, 3, (rows, 1)) ** np.arange(1, 6)
    elif kind == "collinear":  # an income given twice, and indicators that sum to one
        x = np.c_[65536 * z[:, 0], -131072 * z[:, 0], np.eye(3)[rng.integers(0, 3, rows)]]
    else:
        x = z
    x = x.astype(np.float32)
    score = (x - x.mean(0, dtype=float)) / x.std(0, dtype=float) @ [1.0, -0.5, 0.7, 0.3, -0.4]
    return x, score / score.std()


KINDS = ("ordinary", "mixed units", "timestamps", "powers", "collinear")


def targets(score, seed=0, noise=0.3):
    return (3 + score + noise * np.random.default_rng(seed + 1).normal(size=score.shape)).astype(np.float32)


def labels(score, classes=2, seed=0):
    noise = np.random.default_rng(seed + 1).gumbel(size=(len(score), classes))
    return (np.outer(score, np.linspace(-0.7, 0.7, classes)) + noise).argmax(1)


def centered(x, weights=None):
    x = np.asarray(x, float)
    mean = np.average(x, 0, weights)
    return x - mean, mean


def row_space(x):
    """Columns that span the rows of centred `x`, and whiten it."""
    scale = np.linalg.norm(x, axis=0)
    _, values, right = np.linalg.svd(x / np.where(scale > 0, scale, 1), full_matrices=False)
    right = right[values > 1e-9]
    if len(right) == x.shape[1]:
        return right.T / values / scale[:, None]
    # The projector has exact zeros between groups of columns that are not related.
    projector = right.T @ right
    groups = np.unique(np.abs(projector) > 1e-9, axis=0)
    if len(groups) > 1 and (groups.sum(0) <= 1).all():
        parts = [np.eye(x.shape[1])[:, group] @ row_space(x[:, group]) for group in groups if group.any()]
        return np.concatenate(parts, 1)
    return np.linalg.pinv(x, 1e-12) @ np.linalg.svd(x, full_matrices=False)[0][:, : len(right)]


def ridge(x, y, penalty=0.0, weights=None):
    """The weights of least norm, and a function that predicts."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    (x, x_mean), (y, y_mean) = centered(x, weights), centered(y, weights)
    x, y = (x.T * weights**0.5).T, (y.T * weights**0.5).T
    basis = row_space(x) if np.ndim(penalty) == 0 else np.diag(1 / np.linalg.norm(x, axis=0))
    design = np.r_[x @ basis, np.reshape(np.sqrt(penalty), (-1, 1)) * basis]
    scale = np.linalg.norm(design, axis=0)
    w = basis / scale @ np.linalg.lstsq(design / scale, np.r_[y, np.zeros((len(basis), *y.shape[1:]))])[0]
    return w, lambda new: y_mean + (new - x_mean) @ w


def log_evidence(x, y, precision, variance, intercept=True):
    """The density of `y` as one Gaussian, on the contrasts that a flat intercept leaves."""
    x, y, constant = np.asarray(x, float), np.asarray(y, float), 0
    if intercept:
        contrasts = np.linalg.svd(np.ones((1, len(y))))[2][1:]
        x, y, constant = contrasts @ centered(x)[0], contrasts @ y, -np.log(len(y)) / 2
    left, values, _ = np.linalg.svd(x / np.sqrt(precision))
    spread = np.sqrt(np.pad(values**2, (0, len(y) - len(values))) + variance)
    return stats.norm.logpdf(y @ left, scale=spread).sum() + constant


def log_probs(scores, link):
    """`(N, C)` from `(N, 1)` or `(N, C)` scores."""
    if scores.shape[1] > 1:
        return special.log_softmax(scores, 1)
    return (special.log_ndtr if link == "probit" else special.log_expit)(np.c_[-scores, scores])


def classifier(x, y, link="logistic", classes=2, precision=0.0, weights=None):
    """Damped Newton steps in whitened coordinates. Returns the weights, the training scores and the loss."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, float)
    x = centered(x, weights)[0]
    basis, columns = row_space(x * weights[:, None] ** 0.5), classes if classes > 2 else 1
    stacked = np.r_[x @ basis, np.reshape(np.sqrt(precision), (-1, 1)) * basis]
    basis = basis @ np.linalg.inv(np.linalg.qr(stacked, "r"))
    f, sign = np.c_[np.full(len(x), len(x) ** -0.5), x @ basis], (2 * y - 1)[:, None]
    prior = np.pad(basis.T * precision @ basis, (1, 0))
    a = np.zeros((f.shape[1], columns))

    def loss(a):
        return -weights @ log_probs(f @ a, link)[np.arange(len(y)), y] + (a * (prior @ a)).sum() / 2

    for _ in range(200):
        z = f @ a
        if columns > 1:
            p = special.softmax(z, 1)
            slope, curvature = p - np.eye(columns)[y], p[:, :, None] * (np.eye(columns) - p[:, None])
        elif link == "probit":
            hazard = np.exp(stats.norm.logpdf(z) - special.log_ndtr(sign * z))
            slope, curvature = -sign * hazard, (hazard * (hazard + sign * z))[:, None]
        else:
            slope, curvature = -sign * special.expit(-sign * z), (special.expit(z) * special.expit(-z))[:, None]
        blocks = [[f.T * (weights * curvature[:, c, k]) @ f for k in range(columns)] for c in range(columns)]
        hessian = np.block(blocks) + np.kron(np.eye(columns), prior)
        hessian += (columns > 1) * np.kron(np.ones((columns, columns)), np.diag(np.diag(blocks[0][0] + prior)))
        step = np.linalg.solve(hessian, (f.T * weights @ slope + prior @ a).T.ravel()).reshape(columns, -1).T
        while loss(a - step) > loss(a) * (1 + 1e-12):
            step /= 2
        a -= step
        if np.abs(f @ step).max() < 1e-8 * (1 + np.abs(z).max()):
            a -= (columns > 1) * a.mean(1, keepdims=True)
            return np.squeeze(basis @ a[1:], 1 if columns == 1 else ()), np.squeeze(f @ a), loss(a)
    raise AssertionError("the reference did not converge")
