"""What the model does without data: stability, the stationary law, simulation, and its state-space form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs, lgssm
from jaxinfer._numerics import factor
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.least_squares import precise_dot
from jaxinfer._public import on_any_mesh
from jaxinfer.ar import _gaps, _recursion
from jaxinfer.ar._params import Params, accept_params, is_joint
from jaxinfer.distributions import Gaussian, _gaussian

# A root counts as on the unit circle if it is within about 2 ** MARGIN rounding errors of it.
MARGIN = 4


class _Stationary(NamedTuple):
    """The law of a window, with covariance `basis @ cov @ basis.T`. It means nothing unless the model is `stable`."""

    stable: Array
    mean: Array
    basis: Array
    cov: Array

    def gaussian(self) -> Gaussian:
        return Gaussian(self.mean, factor.tidy(self.basis @ self.cov @ self.basis.T))


def _solve(params: Params) -> _Stationary:
    """Sum `F^t Q F^t.T` over all `t` by squaring the companion matrix `F`, which needs no eigenvalues.

    With roots close together, as in a smooth series, the powers grow far before they decay, and squaring them loses
    every digit. So each doubling first moves to coordinates in which the growth so far is undone.
    """
    info, size = jnp.finfo(params.offset.dtype), len(params.offset)
    unit = lax.stop_gradient(jnp.sqrt(jnp.abs(jnp.diag(params.noise_cov))))
    unit = lax.reduce_precision(jnp.where(unit > 0, unit, 1), info.nexp, 0)  # powers of two scale exactly
    scaled = Params(
        params.coefficients * unit / unit[:, None], params.offset / unit, params.noise_cov / unit / unit[:, None]
    )
    power, cov = _recursion.companion(scaled)
    eye = jnp.eye(len(power), dtype=power.dtype)

    def double(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], Array]:
        excess, cov, basis = state  # the power less the identity, which keeps the digits of a root near one
        lower = jnp.linalg.qr(jnp.concatenate([eye, eye + lax.stop_gradient(excess).T]), "r").T

        def undo(a: Array) -> Array:
            return lax.linalg.triangular_solve(lower, a, left_side=True, lower=True)

        excess, cov = undo(excess @ lower), undo(undo(cov).T)
        cov += (eye + excess) @ cov @ (eye + excess).T
        excess = 2 * excess + excess @ excess
        return (excess, cov, basis @ lower), ((eye + excess) ** 2).sum()

    (_, cov, basis), squares = lax.scan(double, (power - eye, cov, eye), length=info.nmant + 1)
    decays = squares[info.nmant - MARGIN - 1] < 0.25

    terms = jnp.concatenate([eye[None, :size, :size], -scaled.coefficients])
    gain = jnp.linalg.inv(precise_dot(jnp.moveaxis(terms, 0, -1), jnp.ones((), power.dtype)))
    # A root at one moves furthest when coefficients are rounded: by the gain times their rounding error.
    clear_of_one = info.eps * (jnp.abs(gain) * jnp.abs(scaled.coefficients).sum(0).T).sum(1).max() < 1
    mean = jnp.tile(unit * (gain @ scaled.offset), params.order)
    return _Stationary(decays & clear_of_one, mean, jnp.tile(unit, params.order)[:, None] * basis, factor.tidy(cov))


def _default_start(params: Params) -> _Stationary:
    """The stationary law of a window if there is one, and otherwise that of independent steps without any lags."""
    stable = _solve(lax.stop_gradient(params)).stable
    return _solve(params.replace(coefficients=jnp.where(stable, params.coefficients, 0)))._replace(stable=stable)


@on_any_mesh
def is_stable(params: Params) -> Array:
    """Whether all eigenvalues of the companion matrix are inside the unit circle, so that the past is forgotten.

    A root within rounding of the circle, about 2e-6 in float32, counts as on it.

    Example:
        >>> from jaxinfer import ar
        >>> [bool(ar.is_stable(ar.Params([[[0.7]], [[a]]], [0.0], [[1.0]]))) for a in (0.29, 0.3)]
        [True, False]
    """
    return _stationary(accept_params(params)[0], 1)[1]


@on_any_mesh
def stationary_distribution(params: Params, *, num_steps: int = 1) -> Gaussian:
    """The law that a step has in the long run. An unstable model is an error, or gives NaN under a trace.

    Args:
        params: The model.
        num_steps: Give the joint law of this many consecutive steps, oldest first and flattened. It holds the
            autocovariances, and with `num_steps=order` it is the initial law of the exact likelihood.

    Returns:
        A `Gaussian` over `num_steps * D` coordinates.

    Example:
        >>> from jaxinfer import ar
        >>> law = ar.stationary_distribution(ar.Params([[[0.5]]], [1.0], [[3.0]]))
        >>> print(law.mean, law.variance.round(3))
        [2.] [4.]
    """
    law, stable = _stationary(accept_params(params)[0], _inputs.as_count("num_steps", num_steps))
    if _inputs.first_fault(lambda _, stable, __: ~stable, stable, law.mean) is not None:
        raise ValueError(
            "params has no stationary distribution, because it is not stable: its companion matrix has an eigenvalue "
            "on or outside the unit circle. Model the differences of the series instead"
        )
    return law


@compiled("num_steps")
def _stationary(params: Params, num_steps: int) -> tuple[Gaussian, Array]:
    solved, width = _solve(_recursion.with_order(params, num_steps)), num_steps * len(params.offset)
    law = solved._replace(mean=solved.mean[:width], basis=solved.basis[:width]).gaussian()
    valid = solved.stable & ~jnp.isnan(factor.factorize(params.noise_cov)[0].weights).any()
    return jax.tree.map(lambda x: x * jnp.where(valid, 1, jnp.nan).astype(x.dtype), law), solved.stable


@on_any_mesh
def sample(key: Array, params: Params, num_steps: int, *, num_sequences: int | None = None) -> Array:
    """Simulate the model, differentiably.

    The first `order` steps come from the initial law. Without one they come from the stationary law, or, if the model
    is not stable, each from `N(offset, noise_cov)`.

    Args:
        key: The random key.
        params: The model.
        num_steps: The length `T`, with the first steps.
        num_sequences: If given, the size `B` of a leading batch axis.

    Returns:
        `(T, D)`, or `(B, T, D)`.

    Example:
        >>> from jaxinfer import ar
        >>> ar.sample(jax.random.key(0), ar.Params([[[0.5]]], [1.0], [[3.0]]), 50, num_sequences=3).shape
        (3, 50, 1)
    """
    num_steps = _inputs.as_count("num_steps", num_steps)
    batch = None if num_sequences is None else _inputs.as_count("num_sequences", num_sequences)
    return _sample(key, accept_params(params)[0], num_steps, batch)


@compiled("length", "batch")
def _sample(key: Array, params: Params, length: int, batch: int | None) -> Array:
    first_key, noise_key = jax.random.split(key)
    count, order, size = batch or 1, params.order, len(params.offset)
    if order == 0:
        first = jnp.zeros((count, 0), params.offset.dtype)
    elif params.initial_mean is not None and params.initial_cov is not None:
        first = _gaussian.draw(first_key, Gaussian(params.initial_mean.ravel(), params.initial_cov), (count,))
    else:
        law = _default_start(params)
        first = (
            law.mean + _gaussian.draw(first_key, Gaussian(jnp.zeros_like(law.mean), law.cov), (count,)) @ law.basis.T
        )
    first = first.reshape(count, order, size)
    noise = _gaussian.draw(
        noise_key, Gaussian(jnp.zeros_like(params.offset), params.noise_cov), (count, max(length - order, 0))
    )
    y = jnp.concatenate([first, _recursion.extend(params, first, noise)], 1)[:, :length]
    return y[0] if batch is None else y


@on_any_mesh
def to_lgssm(params: Params) -> lgssm.Params:
    """The same model in state-space form, whose smoother fills gaps.

    The state at step `t` is `y[t : t + order]`, flattened, and its first `D` entries are observed without noise. So
    with an initial law, `lgssm.log_prob` equals `log_prob`. Without one, the first state has the stationary law, or, if
    the model is not stable, a million times the noise covariance around the offset. Order 0 has one step as its state.

    Example:
        >>> from jaxinfer import ar, lgssm
        >>> walk = ar.Params(coefficients=[[[1.0]]], offset=[0.0], noise_cov=[[1.0]])
        >>> print(lgssm.smooth(ar.to_lgssm(walk), [1.0, float("nan"), 5.0]).means[:, 0].round(2))
        [1. 3. 5.]
    """
    return _to_lgssm(accept_params(params)[0])


@compiled()
def _to_lgssm(params: Params) -> lgssm.Params:
    if is_joint(params):
        assert params.initial_mean is not None and params.initial_cov is not None
        return _gaps.state_space(params, params.initial_mean, params.initial_cov)
    params = _recursion.with_order(params, 1)
    start = _default_start(params)
    law = start.gaussian()
    return _gaps.state_space(params, law.mean, jnp.where(start.stable, law.cov, _gaps.VAGUE * law.cov))
