"""The natural size of each coordinate of a loss, from differences of its gradient.

No second derivative is compiled, and none need exist. Each round moves the coordinates by their current widths and
corrects each width by how much the gradient responded, which equilibrates the rows of the Hessian.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A round has this many probes: the coordinates themselves if they are so few, and else random signs.
PROBES, MOST_ROUNDS = 4, 10
# A round changes a width by at most the first factor, and is the last if it changes none by more than the second.
LARGEST_CHANGE, SETTLED = 1e3, 8.0
# A probe should change the loss by this many of its rounding errors.
VISIBLE = 256
_SIGNS = np.random.default_rng(0).choice(np.int8([-1, 1]), (PROBES * MOST_ROUNDS, 1021))


class Probed(NamedTuple):
    loss: Array
    gradient: Array
    scales: Array  # roughly one over the root of each coordinate's curvature
    rounds: Array
    sound: Array  # whether the loss was finite at every probe of the last round


def unknown(x: Array) -> Probed:
    zeros = jnp.zeros_like(x)
    return Probed(zeros[0], zeros, zeros, jnp.int32(0), jnp.bool_(True))


def _level(loss: Array) -> Array:
    info = jnp.finfo(loss.dtype)
    return (
        VISIBLE
        * info.eps**0.5
        * jnp.finfo(jnp.float32).eps ** 0.5
        * jnp.where(loss == 0, 1, jnp.maximum(jnp.abs(loss), info.tiny**0.5))
    )


def probe(function: Callable[[Array], Array], x: Array, known: Probed, wanted: Array, widest: Array) -> Probed:
    """Measure the scales at `x` if that is `wanted`, starting from the `known` ones; zeros stand for none."""
    count, eps = min(len(x), PROBES), jnp.finfo(x.dtype).eps

    signs = np.eye(len(x), dtype=x.dtype) if len(x) <= PROBES else _SIGNS[:, : len(x)].astype(x.dtype)

    def direction(turn: Array) -> Array:
        place = jnp.arange(len(x), dtype=jnp.int32)
        return jnp.asarray(signs)[turn % len(signs), place % signs.shape[1]]

    # One loop takes the centre and then all probes of all rounds, so the gradient is compiled once.
    def take(loop: tuple[Probed, Array, Array, Array, Array]) -> tuple[Probed, Array, Array, Array, Array]:
        found, widths, squares, turn, _ = loop
        central, last = turn < 0, (turn >= 0) & (turn % count == count - 1)
        loss, gradient = jax.value_and_grad(function)(x + jnp.where(central, 0, widths * direction(turn)))
        center = jnp.where(central, loss, found.loss), jnp.where(central, gradient, found.gradient)
        level = _level(center[0])
        response = jnp.where(jnp.isfinite(loss), (gradient - center[1]) * widths / level, jnp.nan)
        squares += jnp.where(central, 0, response**2 / (1 if len(x) <= PROBES else count))
        # Where the loss is straight, its slope sets a width with which a step would bring about the loss's own size.
        size = jnp.maximum(
            jnp.sqrt(squares),
            (center[1] * widths / level) ** 2 * level / jnp.where(center[0] == 0, 1, 4 * jnp.abs(center[0])),
        )
        change = jnp.clip(jnp.where(size == 0, 1, lax.rsqrt(size)), eps, LARGEST_CHANGE)
        change = jnp.where(jnp.isnan(change), 1 / (2 * SETTLED), change)
        guess = jnp.where(known.scales > 0, known.scales * jnp.sqrt(level), 1e-3 * jnp.where(x == 0, 1, jnp.abs(x)))
        wished = jnp.minimum(jnp.where(central, guess, jnp.where(last, widths * change, widths)), widest)
        new = jnp.maximum(jnp.maximum(wished, jnp.where(central, 0, widths / LARGEST_CHANGE)), 8 * eps * jnp.abs(x))
        settled = last & (jnp.maximum(new / widths, widths / new) < SETTLED).all()
        found = Probed(*center, wished / jnp.sqrt(level), found.rounds + last, jnp.isfinite(squares).all())
        done = settled | (found.rounds >= MOST_ROUNDS) | ~jnp.isfinite(center[0])
        return found, new, jnp.where(last, 0, squares), turn + 1, done

    start = known._replace(rounds=jnp.int32(0)), jnp.ones_like(x), jnp.zeros_like(x), jnp.int32(-1), ~wanted
    return lax.while_loop(lambda loop: ~loop[-1], take, start)[0]
