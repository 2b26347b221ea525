"""Maximum likelihood without noise, for whitened rows.

The unmixing matrix has rows of unit length, so the sources have unit variance, but they need not be uncorrelated. Steps
are relative: they mix the current sources. The curvature that guides them is exact for independent ones. Each source
takes whichever density is the more likely.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting.quasi_newton import Local
from jaxinfer._numerics import small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.rows import scattered
from jaxinfer.ica import _sources
from jaxinfer.ica._sources import SLOPE

# The least curvature that a rotation is taken to have; for Gaussian sources it has none.
FLATTEST = 0.02
# Up to this many sources, unmixing is faster written out than as a product.
FEW_SOURCES = 4
# A start takes up to so many steps, until no source turns by an angle whose cosine is less than this.
FIXED_POINT_STEPS, SETTLED = 40, 0.9995
# It does so on a sample of at least this many rows, and so many for each source, if the data have twice as many.
SAMPLE, SAMPLE_PER_SOURCE = 4096, 256


class White(NamedTuple):
    x: Array  # (N, M), of unit covariance
    weights: Array | None
    total: Array  # their sum
    alive: Array  # (M,); the other columns are zero
    volume: Array  # the logarithm of what whitening divided by


class _Means(NamedTuple):
    """Over the rows, for sources `h` and `t = tanh(SLOPE * h)`."""

    log_coshes: Array
    squares: Array  # of t
    products: Array  # (M, M), of t and h


def _means(unmixing: Array, data: White) -> _Means:
    def block(weights: Array, x: Array) -> _Means:
        if len(unmixing) <= FEW_SOURCES:
            h = small.stored(small.reduce_terms(jnp.add, jnp.outer, unmixing.T, small.stored(x.T)))
        else:
            h = small.stored(jnp.inner(unmixing, x))
        bends = small.stored(jnp.tanh(SLOPE * h))
        products = small.inner_products(small.stored(bends * weights), h)
        return _Means(small.stored(_sources.log_cosh(h, bends) * weights).sum(1), (bends**2 * weights).sum(1), products)

    sums = Blocks.of(len(data.x), 16 * len(unmixing)).sum(block, data.weights, data.x)
    return _Means(*(x / data.total for x in sums))


def _is_heavy(means: _Means) -> Array:
    return _sources.surprise(means.log_coshes, 1, True) <= _sources.surprise(means.log_coshes, 1, False)


def heavy_tailed(unmixing: Array, data: White) -> Array:
    return _is_heavy(_means(unmixing, data))


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The problem for `quasi_newton`."""

    def evaluate(self, point: Array, data: White) -> Local:
        means = _means(point, data)
        heavy, pairs = _is_heavy(means), data.alive & data.alive[:, None] & ~jnp.eye(len(point), dtype=bool)
        surprises = jnp.where(data.alive, _sources.surprise(means.log_coshes, 1, heavy), 0)
        loss = data.total * (surprises.sum() - jnp.linalg.slogdet(point)[1] + data.volume)
        slopes = jnp.where(heavy, SLOPE, -SLOPE)[:, None] * means.products
        gradient = data.total * jnp.where(pairs, slopes - (jnp.diag(slopes) - 1)[:, None] * (point @ point.T), 0)
        own = 1 + jnp.maximum(SLOPE * jnp.abs(SLOPE * (1 - means.squares) - jnp.diag(means.products)), FLATTEST)

        def solve(g: Array) -> Array:
            """Entries `(i, j)` and `(j, i)` have the Hessian `[[own[i], 1], [1, own[j]]]`."""
            return (own * g - g.T) / (data.total * (own[:, None] * own - 1))

        noise = 2 * jnp.finfo(loss.dtype).eps * (jnp.abs(loss) + 2 * data.total * len(point))
        return Local(loss, noise, gradient, solve, lambda step: jnp.sqrt(1e-30 + (step**2).sum(1).max()))

    def move(self, point: Array, direction: Array, data: White) -> Array:
        point += direction @ point
        return point / jnp.linalg.norm(point, axis=1, keepdims=True)


def _sample(data: White) -> White:
    size = max(SAMPLE, SAMPLE_PER_SOURCE * len(data.alive))
    if len(data.x) <= 2 * size:
        return data
    index: Any = scattered(len(data.x), size)
    if data.weights is not None:
        index = jnp.searchsorted(jnp.cumsum(data.weights), index * (data.total / len(data.x)), "right")
    return data._replace(x=data.x[index], weights=None, total=jnp.asarray(size, data.x.dtype))


@compiled("runs")
def starts(key: Array, data: White, runs: int) -> Array:
    """Random rotations of the columns that are alive, after Hyvarinen's fixed-point steps, which need no tails."""
    data = _sample(lax.stop_gradient(data))
    size, dtype, pairs = len(data.alive), data.x.dtype, data.alive & data.alive[:, None]
    eye = jnp.eye(size, dtype=dtype)

    def rotation(matrix: Array) -> Array:
        left, _, right = jnp.linalg.svd(jnp.where(pairs & jnp.isfinite(matrix), matrix, eye))
        return jnp.where(pairs, left @ right, eye)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old, count, _ = state
        means = _means(old, data)
        # A sample is not quite white, so the mean slope multiplies its own covariance.
        new = rotation(means.products @ old - (SLOPE * (1 - means.squares))[:, None] * (old @ cov))
        return new, count + 1, (jnp.abs((new * old).sum(1)) >= SETTLED).all()

    def start(normal: Array) -> Array:
        first = rotation(normal), jnp.int32(0), jnp.bool_(False)
        return lax.while_loop(lambda s: (s[1] < FIXED_POINT_STEPS) & ~s[2], step, first)[0]

    cov = small.inner_products(data.x.T, data.x.T) / data.total if data.weights is None else eye
    return lax.map(start, jax.random.normal(key, (runs, size, size), dtype))
