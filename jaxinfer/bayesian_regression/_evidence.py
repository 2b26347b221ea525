"""The evidence, and its maximum over the hyperparameters, from a summary of the data. Nothing is differentiated."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinfer._fitting import Update
from jaxinfer._numerics import least_squares
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.rows import Rows
from jaxinfer._predictor import noise_floor

# No correction follows for the covariance, so the Gram matrix serves only to this condition, as a power of `eps`.
UNCORRECTED = -0.4
# The search for one precision looks at so many values, and then takes so many Newton steps from the best.
GRID, POLISH = 192, 5
# A fit is exact if its noise is within this multiple of the floor.
EXACT = 64


class Summary(NamedTuple):
    """The squared error of `weights`, with the best offset, is `|upper @ weights - targets|^2 + remainder`."""

    upper: Array  # (R, D)
    targets: Array  # (R,)
    remainder: Array
    means: Array  # (D + 1,), of the centred features and target
    mass: Array  # the total weight
    freedom: Array  # the same, less one for an intercept
    floor: Array  # the least noise variance


class Hyper(NamedTuple):
    precision: Array  # (D,)
    variance: Array


class Conditioned(NamedTuple):
    upper: Array  # as `Params.chol_precision`
    coefficients: Array  # (1 + D,), the offset less the centre of the targets, and the weights
    misfit: Array  # the least `squared error / variance + precision @ weights**2`


def summarize(rows: Rows) -> Summary:
    rows = lax.stop_gradient(rows)
    factored = least_squares.factorize(rows, power=UNCORRECTED)
    factors = factored.factors
    # From the Gram matrix, the remainder would be a difference of much larger numbers.
    remainder = jnp.where(factored.by_gram, least_squares.residual_sums(rows, factored.solution)[1], factors.remainder)
    remainder += 0 * factored.means.sum()
    count, floor = rows.count, noise_floor(rows)[0]
    return Summary(
        factors.upper, factors.targets[:, 0], remainder[0], factored.means, count, count - rows.intercept, floor
    )


def condition(summary: Summary, hyper: Hyper, intercept: bool) -> Conditioned:
    size, scale = len(hyper.precision), lax.rsqrt(hyper.variance)
    data = jnp.column_stack([summary.upper, summary.targets]) * scale
    upper = jnp.linalg.qr(jnp.concatenate([data, jnp.pad(jnp.diag(jnp.sqrt(hyper.precision)), ((0, 0), (0, 1)))]), "r")
    upper *= jnp.where(jnp.diag(upper) < 0, -1, 1)[:, None]
    misfit, targets, upper = upper[size, size] ** 2, upper[:size, size], upper[:size, :size]
    weights = solve_triangular(upper, targets)
    if intercept:
        first = jnp.concatenate([jnp.ones_like(weights[:1]), summary.means[:size]]) * jnp.sqrt(summary.mass) * scale
        upper = jnp.concatenate([first[None], jnp.pad(upper, ((0, 0), (1, 0)))])
    level = summary.means[size] - summary.means[:size] @ weights
    return Conditioned(upper, jnp.concatenate([level[None], weights]), misfit + summary.remainder / hyper.variance)


def loss(state: Conditioned, hyper: Hyper, count: Array) -> Array:
    """The negative log evidence. The flat prior of an intercept has a density of one."""
    flat = len(state.upper) - len(hyper.precision)
    widths = jnp.pad(lax.rsqrt(hyper.precision), (flat, 0), constant_values=(2 * jnp.pi) ** -0.5)
    noise = count * jnp.log(2 * jnp.pi * hyper.variance)
    return (state.misfit + noise) / 2 + jnp.log(jnp.diag(state.upper) * widths).sum()


def _spectrum(upper: Array, targets: Array) -> tuple[Array, Array]:
    """The squared singular values of `upper`, each to its own precision, and the targets in their basis."""
    values, vectors = jnp.linalg.eigh(upper @ upper.T, symmetrize_input=False)
    unused = jnp.arange(len(values)) < (upper == 0).all(1).sum()
    accurate = unused | (values > values[-1] * jnp.finfo(values.dtype).eps ** -UNCORRECTED)

    def graded() -> tuple[Array, Array]:
        # QR iteration keeps the small values of a matrix that is sorted by size, which the faster methods lose.
        q, triangle = jnp.linalg.qr(upper[:, jnp.argsort(-(upper**2).sum(0))])
        _, roots, left = lax.linalg.svd(
            jnp.nan_to_num(triangle.T), full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR
        )
        return roots[::-1] ** 2, (q @ left.T)[:, ::-1]

    values, vectors = lax.cond(everywhere(accurate), lambda: (values, vectors), graded)
    return jnp.where(unused, 0, values), targets @ vectors


def maximize(summary: Summary, precision: Array | None, variance: Array | None) -> tuple[Hyper, Hyper]:
    """The best values for those that are `None`, with one precision for all weights; and which are at a bound.

    In the basis of the singular vectors this is a search in one number, the ridge penalty `precision * variance`. A
    grid finds the best of several maxima, which features in mixed units do have.
    """
    scale = jnp.ones_like(summary.upper[0]) if precision is None else lax.rsqrt(precision)
    unit = jnp.abs(summary.upper * scale).max()
    unit = jnp.where(unit > 0, unit, 1)
    values, targets = _spectrum(summary.upper * scale / unit, summary.targets)
    freedom, eps = jnp.maximum(summary.freedom, 0), float(jnp.finfo(values.dtype).eps)
    rest = jnp.maximum(summary.remainder + (targets**2 * (values == 0)).sum(), jnp.maximum(freedom, 1) * summary.floor)
    # All that follows is in logarithms of the penalty, because the derivatives of its powers would overflow.
    squares, logs, log_unit = targets**2 * (values > 0), jnp.log(values), 2 * jnp.log(unit)
    count, total = jnp.maximum(freedom, 1), rest + (targets**2).sum()
    unexplained = jnp.log(rest / count) - log_unit

    def noise(t: Array) -> tuple[Array, Array]:
        """The variance, and twice its part of the loss less a constant that would swamp the rest."""
        extra = (squares * jax.nn.sigmoid(t - logs)).sum()
        if variance is not None:
            return variance, extra / variance
        if precision is None:
            return (rest + extra) / jnp.where(freedom > 0, freedom, 1), freedom * jnp.log1p(extra / rest)
        excess = t - unexplained
        return jnp.exp(t + log_unit), freedom * excess + count * (1 + extra / rest) * jnp.exp(-excess)

    def objective(t: Array) -> Array:
        return noise(t)[1] + jax.nn.softplus(jnp.maximum(logs - t, -100)).sum()

    # The search runs from a prior that is wider than the targets call for to one that outweighs all data.
    smallest = jnp.where(values > 0, logs, 0).min()
    if precision is None:
        least = rest / count if variance is None else variance
        low, high = smallest + jnp.log(jnp.minimum(least / total, 1)) - 2, jnp.log(jnp.maximum(values[-1], 1) / eps)
    else:
        low, high = unexplained - 1, jnp.log(2 * total / jnp.clip(freedom, eps, 1)) - log_unit
    grid = jnp.linspace(low, high, GRID)
    start = grid[jnp.argmin(jax.vmap(objective)(grid))]

    def polish(_: int, t: Array) -> Array:
        slope, curvature = jax.jvp(jax.grad(objective), (t,), (jnp.ones_like(t),))
        step = jnp.where(curvature > 0, slope / curvature, jnp.sign(slope))
        return jnp.clip(t - jnp.clip(step, -0.5, 0.5), low, high)

    best = lax.fori_loop(0, POLISH, polish, start)
    # Where the evidence only levels off, the data support no weights at all.
    bound = (precision is None) & (best > high + math.log(eps) / 2)
    best, largest = jnp.where(bound, high, best), math.log(jnp.finfo(values.dtype).max / 16)
    found, exact = noise(best)[0], (rest < EXACT * count * summary.floor) & (best < smallest + math.log(eps) / 2)
    if precision is None:
        precision = jnp.full_like(scale, jnp.exp(jnp.minimum(best + log_unit - jnp.log(found), largest)))
    return Hyper(precision, found), Hyper(bound, exact)


def _relevance(summary: Summary, hyper: Hyper, state: Conditioned) -> Array:
    """How far the data and not the prior decide each weight, from 0 to 1."""
    size = len(hyper.precision)
    inverse = solve_triangular(state.upper[-size:, -size:], jnp.eye(size, dtype=state.upper.dtype))
    by_prior = ((inverse * jnp.sqrt(hyper.precision)[:, None]) ** 2).sum(1)
    by_data = ((summary.upper @ inverse / hyper.variance) @ inverse.T * summary.upper).sum(0)
    return jnp.where(by_prior < 0.99, 1 - by_prior, by_data)


def _sizes(summary: Summary) -> tuple[Array, Array]:
    """Positive sums of squares for each feature, and for the target."""
    squares = (summary.upper**2).sum(0)
    total = jnp.maximum(summary.remainder + summary.targets @ summary.targets, summary.floor)
    return jnp.where(squares > 0, squares, jnp.where(squares.any(), squares.max(), 1)), total


def relevance_start(summary: Summary, variance: Array | None) -> Hyper:
    """Priors so wide that each feature could explain all of the target, whatever its units."""
    squares, total = _sizes(summary)
    return Hyper(squares / total, total / jnp.maximum(summary.freedom, 1) / 10 if variance is None else variance)


def relevance_at_bounds(summary: Summary, hyper: Hyper) -> Hyper:
    """Which hyperparameters have gone so far that they no longer matter."""
    relevance = _relevance(summary, hyper, condition(summary, hyper, False))
    return Hyper(relevance < 1e-3, hyper.variance < EXACT * summary.floor)


@dataclasses.dataclass(frozen=True)
class RelevanceStep:
    """MacKay's update of one precision for each feature, and of the noise."""

    intercept: bool
    learn_noise: bool

    def __call__(self, hyper: Hyper, summary: Summary) -> Update:
        state, eps = condition(summary, hyper, self.intercept), jnp.finfo(summary.floor.dtype).eps
        relevance, weights = _relevance(summary, hyper, state), state.coefficients[1:]
        errors = summary.upper @ weights - summary.targets
        squares, freedom = summary.remainder + errors @ errors, jnp.maximum(summary.freedom - relevance.sum(), eps)
        variance = jnp.maximum(squares / freedom, summary.floor) if self.learn_noise else hyper.variance
        # Beyond this precision a weight is lost in the rounding.
        bound = _sizes(summary)[0] / jnp.maximum(variance, eps * _sizes(summary)[1] / summary.mass) / eps
        precision = jnp.where(relevance > 0, jnp.minimum(relevance / weights / weights, bound), bound)
        gain = (relevance - hyper.precision * weights * weights) @ jnp.log(precision / hyper.precision)
        gain += (squares / hyper.variance - freedom) * jnp.log(variance / hyper.variance)
        return Update(loss(state, hyper, summary.mass), Hyper(precision, variance), gain / 4, jnp.bool_(False))
