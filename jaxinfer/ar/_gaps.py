"""Sequences with gaps, as a state-space model whose state at step `t` is the window `y[t : t + order]`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import lgssm
from jaxinfer._numerics.loops import Outputs
from jaxinfer.ar import _recursion
from jaxinfer.ar._params import Data, Params, is_joint
from jaxinfer.distributions import Gaussian, _gaussian
from jaxinfer.lgssm import _engine, _model
from jaxinfer.lgssm._params import Data as StateSpaceData

# The variance of first steps about which nothing is known, in variances of the noise.
VAGUE = 1e6


def state_space(params: Params, initial_mean: Array, initial_cov: Array) -> lgssm.Params:
    """The model of at least one lag, given the law of its first window."""
    matrix, cov = _recursion.companion(params)
    size, width = len(params.offset), len(matrix)
    return lgssm.Params(
        initial_mean=initial_mean.reshape(width),
        initial_cov=initial_cov,
        transition_matrix=matrix,
        transition_cov=cov,
        emission_matrix=jnp.eye(size, width, dtype=matrix.dtype),
        emission_cov=jnp.zeros_like(params.noise_cov),
        transition_offset=jnp.pad(params.offset, (width - size, 0)),
    )


def initial_log_density(params: Params, y: Array, observed: Array) -> Array:
    """The `(B,)` log densities of the observed entries of the first `order` steps, under the initial law."""
    assert params.initial_mean is not None and params.initial_cov is not None
    first = jnp.where(observed, y, jnp.nan)[:, : params.order].reshape(len(y), -1)
    width = first.shape[1]
    return _gaussian.log_density(
        Gaussian(params.initial_mean.ravel()[:width], params.initial_cov[:width, :width]), first
    )


def _levels(params: Params, y: Array, observed: Array) -> tuple[Array, Array]:
    """The `(B, D)` means and variances of the observed values.

    A feature that has none gets the level at which its own equation would rest, and the long-run variance about it.
    """
    counts = observed.sum(1, dtype=y.dtype)
    first = jnp.take_along_axis(jnp.where(observed, y, 0), jnp.argmax(observed, 1, keepdims=True), 1)
    changes, seen, counts = jnp.where(observed, y - first, 0), counts > 0, jnp.maximum(counts, 1)
    drift = changes.sum(1) / counts
    mean, variance = first[:, 0] + drift, (jnp.where(observed, changes - drift[:, None], 0) ** 2).sum(1) / counts
    eye = jnp.eye(y.shape[-1], dtype=y.dtype)
    system = jnp.where(seen[:, :, None], eye, eye - params.coefficients.sum(0))
    solvable = jnp.linalg.slogdet(lax.stop_gradient(system))[0] != 0
    gain, noise = jnp.linalg.inv(jnp.where(solvable[:, None, None], system, eye)), jnp.diag(params.noise_cov)
    rest = _gaussian.apply(gain, jnp.where(seen, mean, params.offset))
    spread = jnp.minimum(_gaussian.apply(gain**2, jnp.where(seen, 0, noise)), VAGUE * noise)
    return jnp.where(seen, mean, rest), jnp.where(seen, variance, spread)


class Problem(NamedTuple):
    """Centred sequences without the missing steps at their ends that bear on nothing."""

    model: _model.Model
    masks: _model.Masks
    center: Array  # (B, D)
    ends: Array  # (B,)
    first_log_prob: Array  # (B,), of the first steps if the filter takes them as given

    def infer(self, job: _engine.Job) -> Outputs:
        """The outputs of a job of `lgssm`, with the `(B,)` `log_likelihood` of this model."""
        outputs = _engine.infer(job, "auto", self.model, self.masks)
        return outputs | {"log_likelihood": outputs["log_likelihood"][:, 0, 0, 0] + self.first_log_prob}


def build(params: Params, data: Data, ahead: int = 0) -> Problem:
    """The problem of integrating out the gaps, and the `ahead` steps after the end of each sequence."""
    y, ends, joint = jnp.where(data.active, data.y, jnp.nan), data.ends, is_joint(params)
    valid = ~jnp.isinf(data.y).any((1, 2))
    if params.order == 0:  # as one lag with no effect, after a step that is given
        y, ends = jnp.pad(y, [(0, 0), (1, 0), (0, 0)], constant_values=jnp.nan), ends + 1
        params = _recursion.with_order(params, 1)
    elif not joint:
        start = jnp.argmax(~jnp.isnan(y).all(-1), 1).astype(ends.dtype)
        steps = start[:, None] + jnp.arange(y.shape[1])
        y, ends = jnp.take_along_axis(y, steps[:, :, None], 1, mode="fill", fill_value=float("nan")), ends - start
    batch, length, size = y.shape
    order, width = params.order, params.order * size
    y = jnp.pad(y, [(0, 0), (0, max(ahead, order + 1 - length)), (0, 0)], constant_values=jnp.nan)
    observed, steps = ~jnp.isnan(y), jnp.arange(y.shape[1], dtype=ends.dtype)
    ends = ends + ahead if ahead else jnp.where(observed.any(-1), steps + 1, 0).max(1)

    level, variance = _levels(params, y, observed)
    center, first_log_prob = lax.stop_gradient(level), jnp.where(valid, 0, jnp.nan).astype(y.dtype)
    given = observed[:, :order].reshape(batch, width)
    if params.initial_mean is not None and params.initial_cov is not None:
        # A whole first window is scored apart, as it is without gaps, so that its law may be singular.
        whole = given.all(1)
        first_log_prob += jnp.where(whole, initial_log_density(params, y, observed & whole[:, None, None]), 0)
        given = jnp.broadcast_to(whole[:, None], given.shape)
        mean, cov = params.initial_mean.ravel(), params.initial_cov
        hidden = given
    else:
        mean, cov = jnp.tile(level, order), jnp.tile(variance, order)[:, None] * jnp.eye(width, dtype=y.dtype)
        hidden = jnp.ones_like(given)
    mean = jnp.where(given, y[:, :order].reshape(batch, width), mean) - jnp.tile(center, order)
    cov = jnp.where(given[:, None], 0, cov)
    # What the law of the first window already holds is not observed again.
    hidden = jnp.pad(hidden.reshape(batch, order, size), [(0, 0), (0, len(steps) - order), (0, 0)])
    y = jnp.where(hidden, jnp.nan, y - center[:, None])

    model, masks = _model.build(state_space(params, mean[0], cov[0]), StateSpaceData(y, None, ends))
    offset = jnp.pad(_recursion.centered_offset(params, center), [(0, 0), (width - size, 0)])
    model = model._replace(
        initial_mean=mean[:, None, :, None], initial_cov=cov[:, None], transition_offset=offset[:, None, :, None]
    )
    return Problem(model, masks, center, ends, first_log_prob)
