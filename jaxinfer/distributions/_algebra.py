"""Operations under which Gaussians stay Gaussian, and information measures."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs
from jaxinfer._inputs import check_broadcast
from jaxinfer._numerics import factor
from jaxinfer._numerics.arithmetic import log
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import from_lanes, to_lanes
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import positive_semidefinite
from jaxinfer.distributions import _conditioning
from jaxinfer.distributions._discrete import Categorical, accept_probs
from jaxinfer.distributions._gaussian import (
    DiagonalGaussian,
    Gaussian,
    Normal,
    accept,
    apply,
    batch_shape,
    decompose,
)


@on_any_mesh
def affine(g: Normal, matrix: Any, noise: Any = None) -> Gaussian:
    """The law of `matrix @ x + e`, for `x` drawn from `g`.

    Args:
        g: Over `D` coordinates.
        matrix: `(..., M, D)`.
        noise: The law of the independent `e`: a Gaussian, or the `(..., M, M)` covariance of one with mean zero.

    Example:
        >>> print(affine(DiagonalGaussian([1.0, 2.0], [1.0, 3.0]), [[1.0, 1.0]], [[0.5]]).variance)
        [4.5]
    """
    is_law = isinstance(noise, Normal)
    laws = {"g": g, "noise": noise} if is_law else {"g": g}
    (g, *added), arrays = accept(laws, matrix=matrix, noise=None if is_law else noise)
    matrix, cov = arrays["matrix"], arrays["noise"]
    if matrix.ndim < 2 or matrix.shape[-1] != g.mean.shape[-1]:
        raise ValueError(f"matrix must have shape (..., M, {g.mean.shape[-1]}), but got {matrix.shape}")
    size = matrix.shape[-2]
    if not is_law:
        cov = jnp.zeros((size, size), matrix.dtype) if cov is None else cov
        _inputs.check_shape("noise", cov, (*cov.shape[:-2], size, size))
        positive_semidefinite.check("noise", cov)
        added = [Gaussian(jnp.zeros(size, matrix.dtype), cov)]
    _inputs.check_shape("noise.mean", added[0].mean, (*added[0].mean.shape[:-1], size))
    check_broadcast(g=batch_shape(g), matrix=matrix.shape[:-2], noise=batch_shape(added[0]))
    return push(g, matrix, added[0])


@compiled()
def push(g: Normal, matrix: Array, noise: Normal) -> Gaussian:
    """`affine` without checks."""
    mean, cov = apply(matrix, g.mean) + noise.mean, matrix @ g.cov @ matrix.mT + noise.cov
    cov = from_lanes(factor.tidy(to_lanes(cov)))
    batch = jnp.broadcast_shapes(mean.shape[:-1], cov.shape[:-2])
    return Gaussian(jnp.broadcast_to(mean, batch + mean.shape[-1:]), jnp.broadcast_to(cov, batch + cov.shape[-2:]))


@compiled()
def _observe(g: Normal, matrix: Array, noise_cov: Array, y: Array) -> tuple[Gaussian, Array]:
    """The posterior of `x` given `y = matrix @ x + noise`, and `log p(y)`."""
    operands = (g.mean[..., None], g.cov, matrix, noise_cov, y[..., None])
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    mean, cov, matrix, noise_cov, y = (to_lanes(jnp.broadcast_to(x, batch + x.shape[-2:])) for x in operands)
    prior, _ = factor.factorize(cov, full=True)
    posterior, mean, log_prob = _conditioning.observe(prior, mean, matrix, noise_cov, y, ~jnp.isnan(y))
    return Gaussian(from_lanes(mean)[..., 0], from_lanes(posterior.cov())), log_prob


def _check_same_size(names: tuple[str, str], a: Normal, b: Normal) -> None:
    if a.mean.shape[-1] != b.mean.shape[-1]:
        sizes = f"{a.mean.shape[-1]} and {b.mean.shape[-1]}"
        raise ValueError(f"{names[0]} and {names[1]} must have the same number of coordinates, but have {sizes}")


def _check_density(log_prob: Array, subject: str, arguments: Any) -> None:
    if _inputs.gave_nan(log_prob, arguments):
        raise ValueError(f"{subject} is singular, so there is no density to condition on")


@on_any_mesh
def product(g1: Normal, g2: Normal) -> tuple[Gaussian, Array]:
    """The product of two densities, as a Gaussian and the log of its integral.

    Example:
        >>> g, log_normalizer = product(Gaussian([0.0], [[1.0]]), Gaussian([2.0], [[1.0]]))
        >>> print(g.mean, g.variance)
        [1.] [0.5]
    """
    (g1, g2), _ = accept({"g1": g1, "g2": g2})
    _check_same_size(("g1", "g2"), g1, g2)
    result, log_normalizer = _observe(g1, jnp.eye(g1.mean.shape[-1], dtype=g1.mean.dtype), g2.cov, g2.mean)
    _check_density(log_normalizer, "g1.cov + g2.cov", (g1, g2))
    return result, log_normalizer


def _as_indices(indices: Any, size: int) -> np.ndarray:
    if _inputs.is_traced(indices):
        raise ValueError("indices are static, so they cannot be traced")
    chosen = np.atleast_1d(np.arange(size)[indices] if isinstance(indices, slice) else np.asarray(indices))
    if chosen.dtype == bool and chosen.shape == (size,):
        chosen = np.flatnonzero(chosen)
    valid = chosen.ndim == 1 and chosen.dtype.kind in "iu" and ((chosen >= -size) & (chosen < size)).all()
    if not valid or not 0 < len(chosen) == len(set(chosen % size)):
        raise ValueError(f"indices must be distinct coordinates from 0 to {size - 1}, but got {indices}")
    return chosen % size


def _select(g: Normal, chosen: np.ndarray) -> Any:
    mean = jnp.asarray(g.mean)[..., chosen]
    if isinstance(g, DiagonalGaussian):
        return DiagonalGaussian(mean, jnp.asarray(g.variance)[..., chosen])
    return Gaussian(mean, jnp.asarray(g.cov)[..., chosen[:, None], chosen])


@on_any_mesh
def marginal(g: Normal, indices: int | slice | Iterable[int]) -> Normal:
    """The law of the coordinates `indices`, in that order. They are static: integers, a slice or a mask."""
    (g,), _ = accept({"g": g})
    return _select(g, _as_indices(indices, g.mean.shape[-1]))


@on_any_mesh
def condition(g: Normal, indices: int | slice | Iterable[int], values: Any) -> Gaussian:
    """The law of the other coordinates, in their order, given that those at `indices` equal `values`.

    `values` is `(..., len(indices))`, and a NaN in it is not conditioned on.

    Example:
        >>> g = condition(Gaussian([0.0, 0.0], [[1.0, 0.5], [0.5, 1.0]]), [1], [2.0])
        >>> print(g.mean, g.variance)
        [1.] [0.75]
    """
    (g,), arrays = accept({"g": g}, values=values)
    size, values = g.mean.shape[-1], arrays["values"]
    chosen = _as_indices(indices, size)
    values = values.reshape(1) if values.ndim == 0 else values
    _inputs.check_shape("values", values, (*values.shape[:-1], len(chosen)))
    check_broadcast(g=batch_shape(g), values=values.shape[:-1])
    _inputs.check_not_infinite("values", values)
    eye = jnp.eye(size, dtype=values.dtype)
    result, log_prob = _observe(g, eye[chosen], jnp.zeros((len(chosen),) * 2, values.dtype), values)
    _check_density(log_prob, "the covariance of the coordinates at indices", (g, values))
    return _select(result, np.setdiff1d(np.arange(size), chosen))


@on_any_mesh
def entropy(p: Normal | Categorical) -> Array:
    """The entropy in nats. That of a Gaussian is differential, and `-inf` if the covariance is singular."""
    if isinstance(p, Categorical):
        return _surprise(*accept_probs(**{"p.probs": p.probs}))
    (p,), _ = accept({"p": p})
    return _entropy(p)


@compiled()
def _surprise(p: Array, q: Array | None = None) -> Array:
    """`-sum p log(p)`, or with `q`, `-sum p log(q / p)`."""
    safe = jnp.where(p == 0, 1, p)
    return -(p * log(safe if q is None else jnp.where(p == 0, 1, q) / safe)).sum(-1)


def _conditional_variances(g: Normal) -> Array:
    return g.variance if isinstance(g, DiagonalGaussian) else decompose(g.cov)[1]


@compiled()
def _entropy(p: Normal) -> Array:
    return jnp.broadcast_to(0.5 * jnp.log(2 * jnp.pi * jnp.e * _conditional_variances(p)).sum(-1), batch_shape(p))


@on_any_mesh
def kl_divergence(p: Normal | Categorical, q: Normal | Categorical) -> Array:
    """`KL(p || q)` in nats, of two Gaussians or two `Categorical`s.

    It is infinite if `p` has mass where `q` has none, and if just one covariance is singular; NaN if both are.

    Example:
        >>> print(kl_divergence(Gaussian([0.0], [[1.0]]), Gaussian([2.0], [[1.0]])))
        2.0
    """
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        first, second = accept_probs(**{"p.probs": p.probs, "q.probs": q.probs})
        _inputs.check_shape("q.probs", second, (*second.shape[:-1], first.shape[-1]))
        check_broadcast(p=first.shape[:-1], q=second.shape[:-1])
        return _surprise(first, second)
    (p, q), _ = accept({"p": p, "q": q})
    _check_same_size(("p", "q"), p, q)
    return _kl_divergence(p, q)


@compiled()
def _kl_divergence(p: Normal, q: Normal) -> Array:
    shift, spread, own = p.mean - q.mean, p.variance, _conditional_variances(p)
    if isinstance(q, DiagonalGaussian):
        weights = q.variance
    else:
        _, weights, inverse = decompose(q.cov)
        shift, spread = apply(inverse, shift), ((inverse @ p.cov) * inverse).sum(-1)
    total = 0.5 * (shift / weights * shift + (spread / weights - 1) - jnp.log(own / weights)).sum(-1)
    return jnp.where((weights == 0).any(-1) & (own > 0).all(-1), jnp.inf, total)
