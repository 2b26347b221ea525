"""Models from a few numbers."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxinfer import _inputs
from jaxinfer._numerics import loops, small
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import nonnegative, positive_semidefinite, real
from jaxinfer.lgssm._params import Params

# `discretize` halves a step until the drift moves the state by a quarter at most, up to this many times.
MOST_HALVINGS = 40


@on_any_mesh
def structural(
    *,
    observation_variance: Any,
    level_variance: Any,
    slope_variance: Any = None,
    seasonal_variance: Any = None,
    period: float | None = None,
    num_harmonics: int | None = None,
    initial_level: Any = 0.0,
    initial_variance: Any = 1e6,
) -> Params:
    """A scalar series as level, slope and season, differentiable in the variances.

        y[t]         = level[t] + season[t] + N(0, observation_variance)
        level[t + 1] = level[t] + slope[t] + N(0, level_variance)
        slope[t + 1] = slope[t] + N(0, slope_variance)

    The state is the level, then the slope, then the seasonal states. A variance of zero gives a fixed term.

    Args:
        observation_variance: Of the noise on each observation.
        level_variance: Of each step of the level.
        slope_variance: Of each step of the slope; `None` for no slope.
        seasonal_variance: Of the seasonal noise; `None` for no season.
        period: The length of the season in steps. Static.
        num_harmonics: With `None`, the last `period - 1` seasonal effects are states, and any `period` in a row sum to
            noise. Otherwise the season is this many sinusoids of two noisy states each, and `period` may be fractional.
        initial_level: The prior mean of the first level.
        initial_variance: The prior variance of each first state. It is vague if far above the data's squared distance
            from `initial_level`; raise it for data in the thousands and beyond.

    Example:
        >>> monthly = structural(observation_variance=1.0, level_variance=0.1, seasonal_variance=0.01, period=12)
        >>> monthly.transition_matrix.shape
        (12, 12)
    """
    variances = {
        "observation_variance": observation_variance,
        "level_variance": level_variance,
        "slope_variance": slope_variance,
        "seasonal_variance": seasonal_variance,
        "initial_variance": initial_variance,
    }
    values = _inputs.as_floats(variances | {"initial_level": initial_level})
    for name, value in values.items():
        if value is not None or name not in ("slope_variance", "seasonal_variance"):
            _inputs.check_shape(name, _inputs.as_array(name, value), ())
            (nonnegative if name in variances else real).check(name, value)
    if (seasonal_variance is None) != (period is None) or (period is None and num_harmonics is not None):
        raise ValueError("a season needs both seasonal_variance and period, but got only a part of it")
    if period is not None and num_harmonics is None:
        period = _inputs.as_count("period, without num_harmonics,", period, 2)
    elif period is not None:
        num_harmonics = _inputs.as_count("num_harmonics", num_harmonics)
        if not isinstance(period, numbers.Real) or not 2 * num_harmonics <= float(period) < np.inf:
            raise ValueError(f"period must be a number of at least twice num_harmonics, but got {period!r}")
    return _structural(values, period, num_harmonics)


def _season(period: float, num_harmonics: int | None) -> list[tuple[Any, Any, Any]]:
    """Blocks of `(transition matrix, which states have noise, which are observed)`."""
    if num_harmonics is None:
        matrix = np.eye(int(period) - 1, k=-1)
        matrix[0] = -1
        first = np.eye(len(matrix))[0]
        return [(matrix, first, first)]
    blocks = []
    for harmonic in range(1, num_harmonics + 1):
        cos, sin = np.cos(2 * np.pi * harmonic / period), np.sin(2 * np.pi * harmonic / period)
        # At half the sampling rate the second state would never be seen.
        size = 1 if 2 * harmonic == period else 2
        blocks.append((np.array([[cos, sin], [-sin, cos]])[:size, :size], np.ones(size), np.eye(size)[0]))
    return blocks


@compiled("period", "num_harmonics")
def _structural(values: dict[str, Any], period: float | None, num_harmonics: int | None) -> Params:
    dtype = values["level_variance"].dtype
    trend = jnp.stack([values[name] for name in ("level_variance", "slope_variance") if values[name] is not None])
    blocks = [(np.triu(np.ones((len(trend),) * 2)), trend, np.eye(len(trend))[0])]
    if period is not None:
        for matrix, noisy, seen in _season(period, num_harmonics):
            blocks.append((matrix, values["seasonal_variance"] * noisy.astype(dtype), seen))
    matrices, variances, observed = zip(*blocks, strict=True)
    eye = jnp.eye(sum(map(len, matrices)), dtype=dtype)
    return Params(
        initial_mean=values["initial_level"] * eye[0],
        initial_cov=values["initial_variance"] * eye,
        transition_matrix=block_diag(*(matrix.astype(dtype) for matrix in matrices)),
        transition_cov=jnp.diag(jnp.concatenate(variances)),
        emission_matrix=jnp.asarray(np.concatenate(observed)[None], dtype),
        emission_cov=values["observation_variance"].reshape(1, 1),
    )


@on_any_mesh
def discretize(drift: Any, diffusion: Any, dt: Any) -> tuple[Array, Array]:
    """The exact transition of `dx = drift @ x dt + dW` over time steps `dt`, differentiable in all three.

    Args:
        drift: `(K, K)`.
        diffusion: `(K, K)`, the covariance of `dW` per unit time; for noise `L dB`, `L @ L.T`. May be singular.
        dt: Non-negative steps of any shape, such as `np.diff(times)`.

    Returns:
        `transition_matrix` and `transition_cov`, each `(*dt.shape, K, K)`.

    Example:
        >>> matrix, cov = discretize([[0.0, 1.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 3.0]], 2.0)
        >>> print(np.array([matrix[0], cov[0]]).round(3))
        [[1. 2.]
         [8. 6.]]
    """
    drift, diffusion, dt = _inputs.as_floats({"drift": drift, "diffusion": diffusion, "dt": dt}).values()
    if drift.ndim != 2 or drift.shape[0] != drift.shape[1]:
        raise ValueError(f"drift must have shape (K, K), but got {drift.shape}")
    _inputs.check_shape("diffusion", diffusion, drift.shape)
    real.check("drift", drift)
    positive_semidefinite.check("diffusion", diffusion)
    nonnegative.check("dt", dt)
    return _discretize(drift, diffusion, dt)


@compiled()
def _discretize(drift: Array, diffusion: Array, dt: Array) -> tuple[Array, Array]:
    """Taylor series over a short step, then doubling. The usual block exponential overflows for a stiff drift."""
    size, shape = len(drift), dt.shape
    dt = dt.reshape(-1)
    reach = lax.stop_gradient(4 * jnp.abs(drift).sum(1).max() * dt)
    halvings = jnp.ceil(jnp.log2(jnp.maximum(reach, 1))).astype(jnp.int32)
    short = jnp.where((dt >= 0) & (halvings <= MOST_HALVINGS), dt, jnp.nan) * jnp.ldexp(jnp.ones_like(reach), -halvings)
    move, noise = drift[..., None] * short, small.symmetrize(diffusion)[..., None] * short

    # The state is (A - I, Q): the identity would swamp the first over a short step.
    def horner(state: tuple[Array, Array], order: Array) -> tuple[tuple[Array, Array], None]:
        spread = matmul(move, state[1])
        return (move + matmul(move, state[0]) / order, noise + (spread + transpose(spread)) / order), None

    def double(state: tuple[Array, Array], level: Array) -> tuple[Array, Array]:
        change, cov = state
        matrix = change + small.identity(size, change)
        doubled = (2 * change + matmul(change, change), cov + matmul(matmul(matrix, cov), transpose(matrix)))
        return loops.select(level < halvings, doubled, state)

    def double_if_needed(state: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
        return lax.cond(everywhere(level >= halvings), lambda state, _: state, double, state, level), None

    # In a chain of integrators, an entry of Q starts at the power 2K - 1 of the step.
    orders = jnp.arange(14 + min(2 * size, 16), 1, -1, dtype=dt.dtype)
    state, _ = lax.scan(horner, (move, noise), orders)
    (change, cov), _ = lax.scan(jax.checkpoint(double_if_needed), state, jnp.arange(MOST_HALVINGS))
    matrix, cov = change + small.identity(size, change), small.symmetrize(cov)
    return small.from_lanes(matrix).reshape(*shape, size, size), small.from_lanes(cov).reshape(*shape, size, size)
