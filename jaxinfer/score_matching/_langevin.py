"""Metropolis-adjusted Langevin chains that tune themselves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import draws
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import row_sums, rows_times
from jaxinfer._public import on_any_mesh
from jaxinfer.score_matching._density import Density, accept, spoiled
from jaxinfer.score_matching._losses import LogDensity

# The steps come in stages. The first ones each refine the shape of the proposals, and up to the second figure each
# chain tunes their size. The rest change nothing, and so leave the density exactly invariant.
SHAPING, TUNING, STAGES = 20, 25, 50
# The best rate of acceptance for Langevin proposals in many dimensions.
ACCEPTANCE = 0.574


class _Chains(NamedTuple):
    x: Array  # (N, D)
    value: Array  # (N,)
    score: Array
    size: Array  # (N,), of the steps


def _reshaped(shape: Array, responses: Array, moves: Array, count: int) -> Array:
    """A shape in which the curvature is nearer the identity, from the changes of the score over `count` proposals.

    `responses` sums their outer products, which go as the squared curvature, and `moves` the squares of the steps.
    """
    squares, size = jnp.diag(responses), len(shape)
    units = jnp.where(squares > 0, lax.rsqrt(squares), 0)
    values, vectors = jnp.linalg.eigh(units[:, None] * responses * units)
    values = jnp.maximum(values / values.max(), 1e-4) + size / count
    # The stiffest direction keeps the steps that were tuned to it, and so does one in which nothing responds.
    stretch = jnp.sqrt(jnp.sqrt(moves) * units)
    stretch = jnp.clip(stretch / jnp.where(squares > 0, stretch, jnp.inf).min(), 1, 1e3)
    return (shape * stretch) @ (vectors * values**-0.25) @ vectors.T


@compiled("density", "length")
def _sample(key: Array, density: Density, params: Any, x: Array, length: int) -> Array:
    evaluate = jax.vmap(jax.value_and_grad(lambda point: density(params, point)))
    count, dtype = len(x), x.dtype

    def stage(state: tuple[_Chains, Array], index: Array) -> tuple[tuple[_Chains, Array], None]:
        chains, shape = state
        rate = jnp.where(index < SHAPING, 1.0, jnp.where(index < TUNING, 0.2, 0.0)).astype(dtype)

        def step(loop: tuple[_Chains, Array, Array], key: Array) -> tuple[tuple[_Chains, Array, Array], None]:
            (now, responses, moves), keys = loop, jax.random.split(key)
            noise, (draw, jitter) = (
                draws.normal(keys[0], x.shape, dtype),
                draws.uniform(keys[1], (2, count), dtype),
            )
            # A size that varies at random frees a chain from a place that is too steep for the usual one.
            width, slope = (now.size * (0.05 + 1.5 * jitter))[:, None], rows_times(now.score, shape)
            move = width * (noise + width / 2 * slope)
            proposal = now.x + rows_times(move, shape.T)
            value, score = evaluate(proposal)
            new_slope = rows_times(score, shape)
            back = noise + width / 2 * (slope + new_slope)
            # Far from the mode, rounding hides the change of the density. While nothing need be exact, slopes tell it.
            rise, by_slopes = value - now.value, row_sums((now.score + score) * (proposal - now.x)) / 2
            hidden = (index < SHAPING) & (jnp.abs(rise - by_slopes) < jnp.finfo(dtype).eps ** 0.5 * jnp.abs(now.value))
            log_ratio = jnp.where(hidden, by_slopes, rise) + row_sums((noise - back) * (noise + back)) / 2
            chance = jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)
            taken = draw < chance
            new = (jnp.where(taken, a.T, b.T).T for a, b in zip((proposal, value, score), now, strict=False))
            reach = jnp.sqrt(row_sums(move**2))[:, None]
            response, move = (
                jnp.where(taken[:, None], v / reach, 0) for v in (rows_times(score - now.score, shape), move)
            )
            tuned = now.size * jnp.exp(rate * (jnp.where(index < SHAPING, chance, chance.mean()) - ACCEPTANCE))
            return (_Chains._make([*new, tuned]), responses + response.T @ response, moves + (move**2).sum(0)), None

        start = chains, jnp.zeros_like(shape), jnp.zeros_like(shape[0])
        (chains, *sums), _ = lax.scan(step, start, jax.random.split(jax.random.fold_in(key, index), length))
        reshaped = _reshaped(shape, sums[0], sums[1], count * length)
        shape = jnp.where((index < SHAPING) & jnp.isfinite(reshaped).all(), reshaped, shape)
        # A chain's own size depends on where it is, and would keep it there for long. So in the end all share one.
        shared = jnp.exp(jnp.log(chains.size).mean())
        return (chains._replace(size=jnp.where(index < SHAPING - 1, chains.size / shared, 1)), shape * shared), None

    start = _Chains(x, *evaluate(x), jnp.ones(count, dtype))
    # The first proposals have the spread of the points, or failing that their size.
    scales = jnp.where(x.std(0) > 0, x.std(0), jnp.where(x[0] == 0, 1, jnp.abs(x[0])))
    (end, _), _ = lax.scan(stage, (start, jnp.diag(scales)), jnp.arange(STAGES))
    return spoiled(end.x, jnp.concatenate([x, start.value[:, None], start.score], 1))


@on_any_mesh
def sample(key: Array, log_density: LogDensity, params: Any, initial_points: Any, *, num_steps: int = 1000) -> Array:
    """One draw from each of `N` Metropolis-adjusted Langevin chains, to check a fit.

    The first half of the steps tunes the size and the shape of the proposals. Chains seldom cross between modes that
    lie far apart, so start them where the data are.

    Args:
        key: A random key.
        log_density: `(params, point)` to a scalar; `-inf` outside the support.
        params: Any pytree.
        initial_points: `(N, D)`.
        num_steps: Of each chain, rounded up to a multiple of 50.

    Returns:
        The last points, `(N, D)`.

    Example:
        >>> draws = sample(jax.random.key(0), lambda std, x: -((x / std) ** 2).sum() / 2, 30.0, jnp.zeros((2000, 1)))
        >>> print(f"{draws.std():.0e}")
        3e+01
    """
    density, params, table = accept(log_density, params, _tables.as_matrix("initial_points", initial_points))
    points = _sample(key, density, params, table.x, -(-_inputs.as_count("num_steps", num_steps) // STAGES))
    if _inputs.gave_nan(points, (params, table)):
        _tables.check_finite(initial_points=table.x)
        row = jnp.isnan(points).any(1).argmax()
        raise ValueError(f"log_density and its score must be finite at initial_points, but are not at row {row}")
    return points
