"""Coordinates in which every point satisfies a constraint.

A chart is laid out around an `anchor`, a valid value, whose zeros it keeps. Leading axes are a batch. Each set has two:

- The open one is a bijection, which samplers and Laplace's method need. Its boundary lies at infinity.
- The closed one takes square roots where the open one takes logarithms. A variance of zero is then an ordinary point:
  a second-order method converges to it as quickly as to any other, and finds no plateau around it to get stuck on.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics.compile import qr
from jaxinfer._numerics.factor import INDEFINITE

# Kinds of coordinate. An idle one changes nothing, because it belongs to a zero that is kept.
LINEAR, LOGARITHMIC, ROOT, IDLE = range(4)


def _normal_log_density(x: Array) -> Array:
    return -(x**2 + math.log(2 * math.pi)) / 2


def _in_range(x: Array) -> Array:
    return jnp.clip(x, jnp.finfo(x.dtype).tiny, jnp.finfo(x.dtype).max)


@dataclasses.dataclass(frozen=True)
class Chart:
    """The identity, and the interface."""

    def free(self, anchor: Array) -> Array:
        """The coordinates of the anchor."""
        return anchor

    def value(self, free: Array, anchor: Array) -> Array:
        return free

    def kinds(self, anchor: Array) -> Array:
        """Shaped as the coordinates."""
        return jnp.full(self.free(anchor).shape, LINEAR)

    def log_volume(self, free: Array, anchor: Array) -> Array:
        """The log determinant of the Jacobian of `value`, over the coordinates that are not idle."""
        return jnp.zeros((), free.dtype)

    def closed(self) -> "Chart":
        return self

    def log_jacobian(self, free: Array, anchor: Array) -> Array:
        """Idle coordinates get a standard normal law, so that a sampler's target stays proper."""
        return self.log_volume(free, anchor) + jnp.where(self.kinds(anchor) == IDLE, _normal_log_density(free), 0).sum()


@dataclasses.dataclass(frozen=True)
class Log(Chart):
    def free(self, anchor: Array) -> Array:
        return jnp.log(jnp.where(anchor == 0, 1, anchor))

    def value(self, free: Array, anchor: Array) -> Array:
        return jnp.where(anchor == 0, 0, _in_range(jnp.exp(jnp.where(anchor == 0, 0, free))))

    def kinds(self, anchor: Array) -> Array:
        return jnp.where(anchor == 0, IDLE, LOGARITHMIC)

    def log_volume(self, free: Array, anchor: Array) -> Array:
        return jnp.where(anchor == 0, 0, free).sum()

    def closed(self) -> Chart:
        return Root()


@dataclasses.dataclass(frozen=True)
class Root(Chart):
    def free(self, anchor: Array) -> Array:
        return jnp.sqrt(anchor)

    def value(self, free: Array, anchor: Array) -> Array:
        return jnp.where(anchor == 0, 0, _in_range(free**2))

    def kinds(self, anchor: Array) -> Array:
        return jnp.where(anchor == 0, IDLE, ROOT)


@dataclasses.dataclass(frozen=True)
class Logit(Chart):
    low: float
    high: float

    def free(self, anchor: Array) -> Array:
        return jnp.log(anchor - self.low) - jnp.log(self.high - anchor)

    def value(self, free: Array, anchor: Array) -> Array:
        return self._between(jax.nn.sigmoid(free))

    def _between(self, share: Array) -> Array:
        low, high = np.array([self.low, self.high], share.dtype)
        gaps = np.maximum(np.spacing(np.abs([low, high])), jnp.finfo(share.dtype).tiny)
        return jnp.clip(low + (high - low) * share, low + gaps[0], high - gaps[1])

    def kinds(self, anchor: Array) -> Array:
        return jnp.full(anchor.shape, LOGARITHMIC)

    def log_volume(self, free: Array, anchor: Array) -> Array:
        return (math.log(self.high - self.low) + jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free)).sum()

    def closed(self) -> Chart:
        return Angle(self)


@dataclasses.dataclass(frozen=True)
class Angle(Chart):
    ends: Logit

    def free(self, anchor: Array) -> Array:
        return jnp.arctan2(jnp.sqrt(anchor - self.ends.low), jnp.sqrt(self.ends.high - anchor))

    def value(self, free: Array, anchor: Array) -> Array:
        return self.ends._between(jnp.sin(free) ** 2)


@dataclasses.dataclass(frozen=True)
class LogOdds(Chart):
    """Of all other probabilities against the one that is largest in the anchor."""

    def _others(self, x: Array, anchor: Array) -> Array:
        before = jnp.arange(x.shape[-1] - 1) < anchor.argmax(-1, keepdims=True)
        return jnp.where(before, x[..., :-1], x[..., 1:])

    def _logits(self, free: Array, anchor: Array) -> Array:
        place, zero = jnp.arange(anchor.shape[-1]) - anchor.argmax(-1, keepdims=True), jnp.zeros_like(anchor[..., :1])
        before, after = jnp.concatenate([free, zero], -1), jnp.concatenate([zero, free], -1)
        return jnp.where(anchor == 0, -jnp.inf, jnp.where(place < 0, before, jnp.where(place > 0, after, 0)))

    def free(self, anchor: Array) -> Array:
        return self._others(Log().free(anchor / anchor.max(-1, keepdims=True)), anchor)

    def value(self, free: Array, anchor: Array) -> Array:
        return jnp.where(anchor == 0, 0, _in_range(jax.nn.softmax(self._logits(free, anchor))))

    def kinds(self, anchor: Array) -> Array:
        return self._others(Log().kinds(anchor), anchor)

    def log_volume(self, free: Array, anchor: Array) -> Array:
        return jnp.where(anchor == 0, 0, jax.nn.log_softmax(self._logits(free, anchor))).sum()

    def closed(self) -> Chart:
        return Sphere()


@dataclasses.dataclass(frozen=True)
class Sphere(Root):
    def value(self, free: Array, anchor: Array) -> Array:
        squares = super().value(free, anchor)
        return squares / squares.sum(-1, keepdims=True)


def _lower(entries: Array, size: int) -> Array:
    """The triangular matrix with these entries, row by row."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size)] = np.arange(entries.shape[-1])
    return jnp.tril(entries[..., places])


def _entries(matrix: Array) -> Array:
    return matrix[..., *np.tril_indices(matrix.shape[-1])]


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _cholesky(cov: Array) -> Array:
    """With a column of zeros for each pivot that rounding leaves nothing of; NaN if it is indefinite."""
    size, cov = cov.shape[-1], (cov + cov.mT) / 2
    floors = jnp.finfo(cov.dtype).eps * _diagonal(cov)

    def eliminate(rest: Array, j: Array) -> tuple[Array, Array]:
        pivot = rest[..., j, j, None]
        gone = pivot <= floors[..., j, None]
        column = jnp.where(gone | (jnp.arange(size) < j), 0, rest[..., j] / jnp.sqrt(jnp.where(gone, 1, pivot)))
        return rest - column[..., None] * column[..., None, :], column

    rest, columns = lax.scan(eliminate, cov, jnp.arange(size))
    scales = jnp.sqrt(_diagonal(lax.stop_gradient(cov)))
    valid = jnp.abs(rest) <= INDEFINITE**0.5 * scales[..., None] * scales[..., None, :]
    return jnp.where(valid.all((-2, -1), keepdims=True), jnp.moveaxis(columns, 0, -1), jnp.nan)


@jax.jit
def is_singular(cov: Array) -> Array:
    return (_diagonal(_cholesky(cov)) == 0).any()


def _definite(root: Array) -> Array:
    """`root @ root.T`, with more on the diagonal if it is so near singular that rounding might make it indefinite."""
    cov, eye = root @ root.mT, np.eye(root.shape[-1], dtype=root.dtype)
    # The least eigenvalue of a correlation matrix is over a third of its determinant.
    determinant = (_diagonal(root) ** 2 / _in_range(_diagonal(cov))).prod(-1, keepdims=True)
    lack = ((len(eye) + 2) * jnp.finfo(root.dtype).eps - determinant / 3) * _diagonal(cov)
    return (cov + cov.mT) / 2 + eye * lax.stop_gradient(jnp.maximum(lack, 0))[..., None]


@dataclasses.dataclass(frozen=True)
class LogCholesky(Chart):
    """The lower triangle of `U` in `cov = U @ D @ U.T`, with the logarithms of `D` in place of its unit diagonal."""

    def free(self, anchor: Array) -> Array:
        root, eye = _cholesky(anchor), np.eye(anchor.shape[-1], dtype=bool)
        pivots = jnp.where(_diagonal(root) == 0, 1, _diagonal(root))[..., None, :]
        return _entries(jnp.where(eye, 2 * jnp.log(pivots), root / pivots))

    def value(self, free: Array, anchor: Array) -> Array:
        matrix, eye = _lower(free, anchor.shape[-1]), np.eye(anchor.shape[-1], dtype=bool)
        pivots = Log().value(_diagonal(matrix), _diagonal(_cholesky(anchor)))
        roots = jnp.where(pivots == 0, 0, jnp.sqrt(jnp.where(pivots == 0, 1, pivots)))
        return _definite(jnp.where(eye, 1, matrix) * roots[..., None, :])

    def kinds(self, anchor: Array) -> Array:
        columns, eye = Log().kinds(_diagonal(_cholesky(anchor)))[..., None, :], np.eye(anchor.shape[-1], dtype=bool)
        return _entries(jnp.where(eye | (columns == IDLE), columns, LINEAR))

    def log_volume(self, free: Array, anchor: Array) -> Array:
        size = anchor.shape[-1]
        terms = _diagonal(_lower(free, size)) * np.arange(size, 0, -1, dtype=free.dtype)
        return Log().log_volume(terms, _diagonal(_cholesky(anchor)))

    def closed(self) -> Chart:
        return Cholesky()


@dataclasses.dataclass(frozen=True)
class Cholesky(Chart):
    def free(self, anchor: Array) -> Array:
        return _entries(_cholesky(anchor))

    def value(self, free: Array, anchor: Array) -> Array:
        return _definite(_lower(free, anchor.shape[-1]))

    def kinds(self, anchor: Array) -> Array:
        return _entries(jnp.broadcast_to(np.where(np.eye(anchor.shape[-1]), ROOT, LINEAR), anchor.shape))


@dataclasses.dataclass(frozen=True)
class Tied(Chart):
    """Values that are the same along an axis."""

    inner: Chart
    axis: int

    def free(self, anchor: Array) -> Array:
        return self.inner.free(anchor.mean(self.axis))

    def value(self, free: Array, anchor: Array) -> Array:
        return jnp.broadcast_to(
            jnp.expand_dims(self.inner.value(free, anchor.mean(self.axis)), self.axis), anchor.shape
        )

    def kinds(self, anchor: Array) -> Array:
        return self.inner.kinds(anchor.mean(self.axis))

    def log_volume(self, free: Array, anchor: Array) -> Array:
        return self.inner.log_volume(free, anchor.mean(self.axis))

    def closed(self) -> Chart:
        return Tied(self.inner.closed(), self.axis)


@dataclasses.dataclass(frozen=True)
class ZeroSum(Chart):
    """All but the last entry, of values that sum to zero along the last axis."""

    def free(self, anchor: Array) -> Array:
        return (anchor - anchor.mean(-1, keepdims=True))[..., :-1]

    def value(self, free: Array, anchor: Array) -> Array:
        return jnp.concatenate([free, -free.sum(-1, keepdims=True)], -1)


@dataclasses.dataclass(frozen=True)
class Orthonormal(Chart):
    """Rows, by Gram-Schmidt. This is no bijection; normal coordinates make all sets of rows equally likely."""

    def value(self, free: Array, anchor: Array) -> Array:
        q, r = qr(free.mT)
        return q.mT * jnp.where(_diagonal(r) < 0, -1, 1)[..., None].astype(q.dtype)

    def log_volume(self, free: Array, anchor: Array) -> Array:
        return _normal_log_density(free).sum()
