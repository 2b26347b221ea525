"""Distributions over symbols and counts."""

import jax.numpy as jnp
from jax import Array


def pick(probs: Array, uniform: Array) -> Array:
    """The symbols that `uniform` draws from [0, 1) select under `(..., V)` weights; never one of weight zero."""
    cumulative = jnp.cumsum(probs, -1)
    reached = (cumulative <= uniform[..., None] * cumulative[..., -1:]) | (probs <= 0)
    last = probs.shape[-1] - 1 - jnp.argmax(probs[..., ::-1] > 0, -1)
    return jnp.where(reached.all(-1), last, jnp.argmin(reached, -1)).astype(jnp.int32)
