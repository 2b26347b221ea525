"""The two densities of a source, both of unit variance.

With heavy tails it is `1 / (2 cosh(c h))`, for `c = pi / 2`. With light tails it is an even mixture of two Gaussians,
which is proportional to `exp(-h^2 / 2v) cosh(c h)`. So one `tanh` serves both.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import draws, small

SLOPE = math.pi / 2
# The two Gaussians have the means `±MODE` and the variance `WIDTH`.
MODE = (math.sqrt(1 + 4 * SLOPE**2) - 1) / (2 * SLOPE)
WIDTH = 1 - MODE**2


@jax.custom_jvp
def _log_cosh(h: Array, bend: Array) -> Array:
    return SLOPE * jnp.abs(h) - jnp.log(1 + jnp.abs(bend))


_log_cosh.defjvps(lambda change, _, h, bend: SLOPE * bend * change, None)


def log_cosh(h: Array, bend: Array | None = None) -> Array:
    """Of `SLOPE * h`, whose `tanh` is `bend`."""
    return _log_cosh(h, jnp.tanh(SLOPE * h) if bend is None else bend)


def surprise(log_coshes: Array, squares: Array | float, heavy: Array | bool) -> Array:
    """The negative log density, from `log_cosh(h)` and `h^2`. It is linear in both, so they may be means."""
    light = (squares + MODE**2) / (2 * WIDTH) + math.log(2 * math.pi * WIDTH) / 2 - log_coshes
    return jnp.where(heavy, math.log(2) + log_coshes, light)


def slope(h: Array, variance: Array, heavy: Array) -> Array:
    """Nearly the mean slope of `surprise` under `N(h, variance)`."""
    bend = SLOPE * jnp.tanh(SLOPE * h / jnp.sqrt(1 + math.pi / 2 * SLOPE**2 * variance))
    return jnp.where(heavy, bend, h / WIDTH - bend)


def draw(key: Array, heavy: Array, count: int, dtype: jnp.dtype) -> Array:
    """`(count, M)` sources."""
    keys, shape = jax.random.split(key), (count, len(heavy))
    uniform = 2 * draws.uniform(keys[0], (math.prod(shape),), dtype) - 1
    # A sine and a cosine take half the time of a tangent. The transform is of flat arrays, which XLA vectorises.
    angle = math.pi / 4 * jnp.maximum(1 - jnp.abs(uniform), jnp.finfo(dtype).eps)
    size = small.stored(jnp.log(jnp.cos(angle) / jnp.sin(angle)) / SLOPE).reshape(shape)
    light = MODE + math.sqrt(WIDTH) * draws.normal(keys[1], shape, dtype)
    return jnp.where(uniform.reshape(shape) < 0, -1, 1) * jnp.where(heavy, size, light)
