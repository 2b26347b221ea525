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

from jaxinfer._numerics.loops import select

# A round has this many probes: the coordinates themselves if they are so few, and else random signs.
PROBES, MOST_ROUNDS = 4, 10
# A round changes a width by at most the first factor, and is the last if it changes none by more than the second.
LARGEST_CHANGE, SETTLED = 1e3, 8.0
# A probe should change the loss by this share of it, times the root of the precision: 3e-5 in float32.
VISIBLE = 0.09
# The first width, as a share of the coordinate.
GUESS = 1e-3
_SIGNS = np.random.default_rng(0).choice([-1, 1], (PROBES * MOST_ROUNDS, 1021))


class Probed(NamedTuple):
    loss: Array
    gradient: Array
    scales: Array  # roughly one over the root of each coordinate's curvature
    sound: Array  # whether the loss was finite at every probe of the last round


def unknown(x: Array) -> Probed:
    zeros = jnp.zeros_like(x)
    return Probed(zeros[0], zeros, zeros, jnp.bool_(True))


class _Loop(NamedTuple):
    found: Probed
    widths: Array
    squares: Array  # of the responses in this round, in units of the level
    turn: Array  # -1 for the centre
    done: Array


def _size(loss: Array) -> Array:
    return jnp.where(loss == 0, 1, jnp.maximum(jnp.abs(loss), jnp.finfo(loss.dtype).tiny ** 0.5))


def probe(function: Callable[[Array], Array], x: Array, known: Probed, wanted: Array, widest: Array) -> Probed:
    """Measure the scales at `x` if that is `wanted`, from the `known` ones, by moves no larger than `widest`."""
    count, eps, few = min(len(x), PROBES), jnp.finfo(x.dtype).eps, len(x) <= PROBES
    signs = jnp.asarray(np.eye(len(x)) if few else _SIGNS[:, : len(x)], x.dtype)
    share = VISIBLE * float(eps) ** 0.5

    # One loop takes the centre and then all probes of all rounds, so the gradient is compiled once.
    def take(loop: _Loop) -> _Loop:
        found, widths, squares, turn, _ = loop
        central, last = turn < 0, (turn >= 0) & (turn % count == count - 1)
        direction = signs[turn % len(signs), jnp.arange(len(x)) % signs.shape[1]]
        loss, gradient = jax.value_and_grad(function)(x + jnp.where(central, 0, widths * direction))
        found = select(central, found._replace(loss=loss, gradient=gradient), found)
        level = share * _size(found.loss)
        response = jnp.where(jnp.isfinite(loss), (gradient - found.gradient) * widths / level, jnp.nan)
        squares += jnp.where(central, 0, response**2 / (1 if few else count))
        # Where the loss is straight, its slope sets a width with which a step would gain about the loss's own size.
        size = jnp.maximum(jnp.sqrt(squares), (found.gradient * widths / level) ** 2 * share / 4)
        change = jnp.clip(jnp.where(size == 0, 1, lax.rsqrt(size)), eps, LARGEST_CHANGE)
        change = jnp.where(jnp.isnan(change), 1 / (2 * SETTLED), change)
        guess = jnp.where(known.scales > 0, known.scales * jnp.sqrt(level), GUESS * jnp.where(x == 0, 1, jnp.abs(x)))
        wished = jnp.minimum(jnp.where(central, guess, jnp.where(last, widths * change, widths)), widest)
        new = jnp.maximum(jnp.maximum(wished, widths / LARGEST_CHANGE), 8 * eps * jnp.abs(x))
        settled = last & (jnp.maximum(new / widths, widths / new) < SETTLED).all()
        found = found._replace(scales=wished / jnp.sqrt(level), sound=jnp.isfinite(squares).all())
        done = settled | (turn + 1 >= count * MOST_ROUNDS) | ~jnp.isfinite(found.loss)
        return _Loop(found, new, jnp.where(last, 0, squares), turn + 1, done)

    start = _Loop(known, jnp.zeros_like(x), jnp.zeros_like(x), jnp.int32(-1), ~wanted)
    return lax.while_loop(lambda loop: ~loop.done, take, start).found
