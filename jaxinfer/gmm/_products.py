"""The E step as matrix products, for rows without gaps.

A log density is linear in a row's features and their products, and the moments are sums of the same. All components
share those, if they are measured from one origin. That cancels digits, so it serves only while every component is wide
beside its distance from the origin.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxinfer._numerics import small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer.distributions._components import spread_of
from jaxinfer.distributions._gaussian_rows import Moments
from jaxinfer.gmm._params import Params
from jaxinfer.gmm._passes import weigh

# The most by which cancellation may magnify the rounding of a variance.
MAGNIFICATION = 256
# Products repay their compilation from this many rows times entries of the means.
LEAST_WORK = 2**17
# They are the faster within these numbers of features; the second is for full covariances only.
FEWEST_FEATURES, MOST_FEATURES = 5, 48


def suits(params: Params, x: Array) -> bool:
    count, size = params.components.mean.shape
    too_wide = params.covariance == "full" and size > MOST_FEATURES
    return size >= FEWEST_FEATURES and not too_wide and x.size * count >= LEAST_WORK


class Form(NamedTuple):
    """Each component's log density, as a quadratic in the distance from the origin."""

    origin: Array  # (D,)
    mean: Array  # (K, D), from the origin
    constant: Array  # (K,)
    linear: Array  # (K, D)
    precision: Array  # (K, D) or (K, D, D)
    accurate: Array


def form(params: Params) -> Form:
    parts, spread = params.components, spread_of(params.components)
    origin = lax.stop_gradient(small.dot(params.weights, parts.mean))
    mean, eye = parts.mean - origin, jnp.eye(len(origin), dtype=origin.dtype)
    if spread.ndim == 2:
        precision = sharpness = 1 / spread
        linear, logs, alike = precision * mean, jnp.log(spread), jnp.bool_(True)
    else:
        kept = spread[:1] if params.covariance == "tied" else spread
        lower = jnp.linalg.cholesky(kept)
        precision, alike = cho_solve((lower, True), jnp.broadcast_to(eye, lower.shape)), (spread == kept).all()
        linear, sharpness = (precision * mean[:, None]).sum(2), jnp.diagonal(precision, 0, 1, 2)
        logs = 2 * jnp.log(jnp.diagonal(lower, 0, 1, 2))
    constant = -(linear * mean + logs + np.log(2 * np.pi).item()).sum(1) / 2
    accurate = alike & (jnp.abs((mean**2 + parts.variance) * sharpness) <= MAGNIFICATION).all()
    return Form(origin, mean, constant, linear, precision, accurate)


def _squares(covariance: str, precision: Array) -> tuple[Callable[..., Any], Callable[[Array], Array], int]:
    """How to take the quadratic terms of a `(B, D)` block, how to unpack their sums, and how many a row has.

    The first returns the terms of the densities, and the function from the weighted responsibilities to the sums.
    """
    size = precision.shape[1]
    if covariance == "tied":
        return (
            lambda x: ((x @ precision[0] * x).sum(1), lambda shares: (x * shares.sum(0)[:, None]).T @ x),
            lambda sums: sums[None],
            size,
        )
    if precision.ndim == 2:
        return lambda x: (jnp.inner(precision, x * x), lambda shares: shares @ (x * x)), lambda sums: sums, size
    left, right = np.triu_indices(size)
    place = np.zeros((size, size), np.int32)
    place[left, right] = place[right, left] = np.arange(len(left))
    coefficients = precision[:, left, right] * np.where(left == right, 1, 2).astype(precision.dtype)

    def pairs(x: Array) -> tuple[Array, Callable[[Array], Array]]:
        x = small.stored(x.T)
        products = jnp.concatenate([x[i] * x[i:] for i in range(size)])
        return coefficients @ products, lambda shares: small.inner_products(shares, products)

    return pairs, lambda sums: sums[:, place], len(left)


def expect(params: Params, form: Form, x: Array, weights: Array | None) -> tuple[Array, Array, Moments]:
    """`_passes.expect` about the means. Of tied covariances' second moments, only the sum is right."""
    squares, unpack, entries = _squares(params.covariance, form.precision)

    def block(weights: Array, x: Array) -> tuple[Array, ...]:
        x = small.stored(x - form.origin)
        quadratic, sum_squares = squares(x)
        loss, shares = weigh(params, form.constant[:, None] + jnp.inner(form.linear, x) - quadratic / 2, weights)
        return loss, shares.sum(1), shares @ x, sum_squares(shares)

    loss, counts, sums, second = Blocks.of(len(x), 8 * (entries + len(form.mean))).sum(block, weights, x)
    mean, second = form.mean, unpack(second)
    first = sums - counts[:, None] * mean
    if second.ndim == 2:
        return (
            loss,
            counts,
            Moments(counts[:, None], first, second - (sums + first) * mean),
        )
    second = second * (len(second) / len(mean)) - sums[..., None] * mean[:, None] - mean[..., None] * first[:, None]
    return loss, counts, Moments(counts[:, None], first, second)
