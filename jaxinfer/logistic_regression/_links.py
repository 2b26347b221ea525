"""The likelihood of rows and its derivatives, accurate in both tails.

Scores are `(C, N)`, or `(1, N)` for two classes. Labels are `(N,)` floats, as from `_params.classes`. A row's margin is
by how much the score of its class beats the others.
"""

import functools
import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import small

Link = Literal["logistic", "probit"]

# Beyond this many standard deviations, the normal tail comes from a continued fraction.
TAIL = 3.0


def _tail_excess(depth: Array) -> Array:
    """`phi(depth) / Phi(-depth) - depth`, which is `1 / (depth + 2 / (depth + 3 / ...))`."""
    inverse, above, below = 1 / depth**2, jnp.zeros_like(depth), jnp.ones_like(depth)
    for k in range(18 if depth.dtype == jnp.float32 else 64, 0, -1):
        above, below = k * below, below + inverse * above
    return above / (below * depth)


def _probit(margin: Array) -> tuple[Array, Array, Array]:
    """`log Phi`, its slope, and that plus the margin."""
    far = margin < -TAIL
    near, depth = jnp.where(far, 0, margin), jnp.where(far, -margin, TAIL)
    beyond, excess = lax.erfc(jnp.abs(near) * math.sqrt(0.5)) / 2, _tail_excess(depth)
    log_density = -(margin**2 + math.log(2 * math.pi)) / 2
    slope = jnp.where(far, depth + excess, jnp.exp(log_density) / jnp.where(near > 0, 1 - beyond, beyond))
    lower = jnp.where(far, log_density, 0) + jnp.log(jnp.where(far, 1 / slope, beyond))
    return jnp.where(near > 0, jnp.log1p(-beyond), lower), slope, excess


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_cdf(margin: Array, link: Link) -> Array:
    if link == "probit":
        return _probit(margin)[0]
    return jnp.minimum(margin, 0) - jnp.log1p(jnp.exp(-jnp.abs(margin)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _slope(margin: Array, link: Link) -> Array:
    if link == "probit":
        return _probit(margin)[1]
    odds = jnp.exp(-jnp.abs(margin))
    return jnp.where(margin > 0, odds, 1) / (1 + odds)


def _curvature(margin: Array, link: Link) -> Array:
    slope, far = _slope(margin, link), margin < -TAIL
    if link == "probit":
        return slope * jnp.where(far, _tail_excess(jnp.where(far, -margin, TAIL)), slope + margin)
    return slope * _slope(-margin, link)


log_cdf.defjvp(lambda link, x, dx: (log_cdf(x[0], link), _slope(x[0], link) * dx[0]))
_slope.defjvp(lambda link, x, dx: (_slope(x[0], link), -_curvature(x[0], link) * dx[0]))


def _is_label(scores: Array, labels: Array) -> Array:
    return jnp.arange(len(scores), dtype=labels.dtype)[:, None] == labels


def margins(scores: Array, labels: Array) -> Array:
    """The margin over each class, shaped as the scores."""
    if len(scores) == 1:
        return (2 * labels - 1) * scores
    return small.sum_along(jnp.where(_is_label(scores, labels), scores, 0), 0) + 0 * labels - scores


def _contest(scores: Array, labels: Array) -> tuple[Array, Array]:
    """The margin over all other classes together, and its gradient. Softmax is the logistic link of that margin."""
    each = margins(scores, labels)
    if len(scores) == 1:
        return each[0], 2 * labels[None] - 1
    own = _is_label(scores, labels)
    others = jnp.where(own, -jnp.inf, -each)
    top = small.stored(small.max_along(others, 0))
    odds = small.stored(jnp.exp(others - top))
    total = small.stored(small.sum_along(odds, 0))
    return -(top + jnp.log(total))[0], jnp.where(own, 1, -odds * (1 / total))


def log_prob(scores: Array, labels: Array, link: Link) -> Array:
    return log_cdf(_contest(scores, labels)[0], link)


def slopes(scores: Array, labels: Array, link: Link) -> Array:
    """The gradient of `log_prob` in the scores."""
    margin, gradient = _contest(scores, labels)
    return _slope(margin, link) * gradient


def contrasts(columns: int) -> np.ndarray:
    """An orthonormal basis, `(C, C - 1)`, of the scores that sum to zero."""
    if columns == 1:
        return np.ones((1, 1))
    basis = np.triu(np.ones((columns, columns - 1))) - np.eye(columns, columns - 1, -1) * np.arange(1, columns)
    return basis / np.linalg.norm(basis, axis=0)


def pairs(columns: int) -> np.ndarray:
    """A row for each pair of classes that takes the difference of their scores."""
    if columns == 1:
        return np.ones((1, 1))
    return np.array([a - b for a, b in itertools.combinations(np.eye(columns), 2)])


def pair_curvatures(scores: Array, labels: Array, link: Link) -> Array:
    """`c` such that a row's Hessian is `-pairs.T @ diag(c) @ pairs`: a sum of positive terms, so nothing cancels."""
    if len(scores) == 1:
        return _curvature(margins(scores, labels), link)
    probs, (first, second) = small.stored(jax.nn.softmax(scores, 0) + 0 * labels), np.triu_indices(len(scores), 1)
    return probs[first] * probs[second]


@functools.cache
def _logistic_as_normals() -> tuple[np.ndarray, np.ndarray]:
    """Variances and log weights of normals whose mixture is the logistic law. Half their scale has Kolmogorov's."""
    half, k = np.geomspace(0.3, 4.5, 20), np.arange(1, 40)[:, None]
    weights = ((-1) ** (k - 1) * k**2 * half**2 * np.exp(-2 * k**2 * half**2)).sum(0)
    return 4 * half**2, np.log(weights / weights.sum())


def log_expected_cdf(mean: Array, variance: Array, link: Link) -> Array:
    """The logarithm of the mean of the link's probability over a normal margin."""
    if link == "probit":
        return log_cdf(mean * lax.rsqrt(1 + variance), link)
    variances, log_weights = (x.astype(mean.dtype).reshape(-1, *[1] * mean.ndim) for x in _logistic_as_normals())
    terms = small.stored(log_cdf(mean * lax.rsqrt(variances + variance), "probit"))
    return jax.nn.logsumexp(log_weights + terms, 0)
