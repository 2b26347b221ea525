"""Passes over blocks of `B` rows, which take each row's difference from each mean and so lose no digits."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.factor import reciprocal
from jaxinfer.distributions import Gaussian, _gaussian_fit, _gaussian_rows
from jaxinfer.distributions._components import spread_of
from jaxinfer.distributions._gaussian_rows import Moments
from jaxinfer.distributions._rows import Rows
from jaxinfer.gmm._params import Params


def posterior(weights: Array, densities: Array) -> tuple[Array, Array]:
    """The `(B,)` log densities of the rows and the `(K, B)` responsibilities, from the components' log densities.

    The weights stay out of the logarithm, so that one of zero has a derivative.
    """
    densities, logs = small.stored(densities), jnp.log(lax.stop_gradient(weights))
    top = small.reduce_terms(small.larger, jnp.add, lax.stop_gradient(densities), logs)
    top = jnp.where(top == -jnp.inf, 0, top)
    terms = weights[:, None] * jnp.exp(jnp.minimum(densities - top, -jnp.log(jnp.finfo(top.dtype).tiny)))
    terms = small.stored(terms)
    total = small.stored(small.reduce_terms(jnp.add, lambda term: term, terms))
    return top + jnp.log(total) + 0 * jnp.sqrt(lax.stop_gradient(weights)).sum(), terms * reciprocal(total, total != 0)


def weigh(params: Params, densities: Array, weights: Array) -> tuple[Array, Array]:
    """The negative log-likelihood of a block, and its responsibilities times the weights of its rows."""
    log_probs, shares = posterior(params.weights, densities)
    log_probs = jnp.where((weights == 0) & (log_probs == -jnp.inf), 0, log_probs)
    return -(weights * log_probs).sum(), small.stored(shares * weights)


def _blocks(params: Params, x: Array) -> Blocks:
    """The sums of a block should be small beside its rows."""
    count, size = params.components.mean.shape
    return Blocks.of(len(x), 4 * (count + size), 8 * size if isinstance(params.components, Gaussian) else 0)


def _densities(params: Params) -> Callable[[Rows], Array]:
    mean, spread = params.components.mean, spread_of(params.components)
    white = _gaussian_rows.whitener(mean, spread)
    return lambda rows: _gaussian_rows.table(mean, spread, rows, white)


def each(read: Callable[..., Array], params: Params, x: Array, *others: Array) -> Array:
    """Join `read(log densities, *others)` over the blocks; the first are `(K, B)`."""
    densities = _densities(params)
    return _blocks(params, x).each(lambda x, *others: read(densities(Rows.of(x)), *others), x, *others)


def expect(params: Params, center: Array, x: Array, weights: Array | None, gaps: bool) -> tuple[Array, Array, Moments]:
    """The loss, the `(K,)` weight of each component, and its moments about the `(K, D)` centres."""
    densities, parts = _densities(params), params.components

    def block(weights: Array, x: Array) -> Any:
        rows = Rows.of(x) if gaps else Rows(small.stored(x.T), jnp.ones((1, len(x)), bool), x[:1].T)
        loss, shares = weigh(params, densities(rows), weights * rows.used)
        return loss, shares.sum(1), _gaussian_fit.moments(center, parts.mean, spread_of(parts), rows, shares)

    return _blocks(params, x).sum(block, weights, x)
