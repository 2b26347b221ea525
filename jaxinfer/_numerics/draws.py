"""Random numbers in bulk.

On the CPU, JAX's default generator runs as five passes over memory, and is slow to compile. Any generator is several
times slower again for an array with a short last axis. So each draw seeds Philox from the user's key, and is flat.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxinfer._numerics.blocks import aligned


def _flat(sampler: Callable[..., Array]) -> Callable[[Array, tuple[int, ...], Any], Array]:
    def draw(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl="philox4x32")
        size = math.prod(shape)
        return lax.optimization_barrier(sampler(key, (aligned(size),), dtype))[:size].reshape(shape)

    return draw


normal, uniform, gumbel = _flat(jax.random.normal), _flat(jax.random.uniform), _flat(jax.random.gumbel)
