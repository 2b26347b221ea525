"""Likelihoods and forecasts."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import factor
from jaxinfer._numerics.batching import branch, steps_from
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import from_lanes, to_lanes
from jaxinfer._numerics.values import assume
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer.ar import _gaps, _recursion
from jaxinfer.ar._params import Data, Params, accept, check_density, is_joint
from jaxinfer.distributions import Gaussian
from jaxinfer.lgssm import _jobs


@on_any_mesh
def log_prob(params: Params, y: Any, *, lengths: Any = None) -> Array:
    """`log p(y)` of each sequence if there is an initial law, and otherwise `log p(y[order:] | y[:order])`.

    Without an initial law, a sequence starts at its first step that has an observation. An entry that is missing from
    its first `order` steps is integrated out under the mean and variance of that feature in that sequence.

    Args:
        params: The model. Its `noise_cov` must not be singular.
        y: `(T, D)`, `(T,)` for one feature, or a batch `(B, T, D)`. NaN marks a missing entry.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.

    Returns:
        `()`, or `(B,)` for a batch.

    Example:
        >>> from jaxinfer import ar
        >>> walk = ar.Params(coefficients=[[[1.0]]], offset=[0.0], noise_cov=[[1.0]])
        >>> print(ar.log_prob(walk, [0.0, float("nan"), 2.0]).round(2))  # two steps have variance 2
        -2.27
    """
    params, data, gaps = accept(params, y, lengths)
    result = _log_prob(params, data, gaps)
    check_density(result, (params, data))
    return result


@pooling
def log_likelihood(params: Params, y: Any, *, lengths: Any = None) -> Array:
    """The sum of `log_prob` over the sequences, a scalar."""
    values = log_prob(params, y, lengths=lengths)
    return values.sum() if values.ndim else values


@compiled("gaps")
def _log_prob(params: Params, data: Data, gaps: bool | None) -> Array:
    def complete() -> Array:
        errors = _recursion.residuals(params, data.y, data.ends)
        total = _recursion.noise_log_density(params.noise_cov, errors, jnp.maximum(data.ends - params.order, 0))
        if is_joint(params):
            total += _gaps.initial_log_density(params, data.y, data.active)
        return jnp.where(jnp.isinf(data.y).any((1, 2)), jnp.nan, total)

    def incomplete() -> Array:
        return _gaps.build(params, data).infer(_jobs.likelihood)["log_likelihood"]

    return data.unbatch(branch(gaps, jnp.isnan(data.y), complete, incomplete))


@on_any_mesh
def forecast(params: Params, y: Any, num_steps: int, *, lengths: Any = None) -> Gaussian:
    """The marginal law of each of the `num_steps` steps after the end of each sequence, for known parameters.

    Without an initial law, each sequence needs `order` steps. The other arguments are those of `log_prob`.

    Returns:
        A `Gaussian` with mean `(num_steps, D)`, or `(B, num_steps, D)` for a batch. Its `.interval(0.95)` is a band.

    Example:
        >>> from jaxinfer import ar
        >>> params = ar.Params(coefficients=[[[0.5]]], offset=[0.0], noise_cov=[[1.0]])
        >>> ahead = ar.forecast(params, [1.0, 8.0], 2)
        >>> print(ahead.mean[:, 0], ahead.variance[:, 0])
        [4. 2.] [1.   1.25]
    """
    num_steps = _inputs.as_count("num_steps", num_steps)
    params, data, gaps = accept(params, y, lengths)
    shortest = _sequences.sequence_shape("y", data.sequences)[1]
    long_enough = assume(lambda lengths: lengths >= params.order, data.lengths)
    if data.lengths is not None and not long_enough and not _inputs.is_traced(data.lengths):
        shortest = int(np.min(data.lengths))
    if not is_joint(params) and shortest < params.order:
        raise ValueError(
            f"y must have at least order={params.order} steps in each sequence, but one has {shortest}; give params "
            "an initial law to forecast from fewer"
        )
    if is_joint(params) and shortest < params.order:
        gaps = True
    elif is_joint(params) and not long_enough and _inputs.is_traced(data.lengths):
        gaps = None
    result, likelihood = _forecast(params, data, num_steps, gaps)
    check_density(likelihood, (params, data))
    return result


@compiled("num_steps", "gaps")
def _forecast(params: Params, data: Data, num_steps: int, gaps: bool | None) -> tuple[Gaussian, Array]:
    batch, _, size = data.y.shape
    dtype, order, short = data.y.dtype, params.order, data.ends < params.order

    def last(x: Array, ends: Array, count: int) -> Array:
        return steps_from(x, ends - count, count)

    windows = last(data.y, data.ends, order)

    def complete() -> tuple[Array, Array, Array]:
        means = _recursion.extend(params, windows, jnp.zeros((batch, num_steps, size), dtype))
        impulse = jnp.zeros((num_steps, size, size), dtype).at[0].set(jnp.eye(size, dtype=dtype))
        responses = _recursion.respond(params.coefficients, jnp.zeros((size, order * size), dtype), impulse)
        covs = from_lanes(factor.tidy(to_lanes(jnp.cumsum(responses.mT @ params.noise_cov @ responses, 0))))
        return means, jnp.broadcast_to(covs, (batch, *covs.shape)), jnp.zeros(batch, dtype)

    def incomplete() -> tuple[Array, Array, Array]:
        problem = _gaps.build(params, data, num_steps)
        outputs = problem.infer(_jobs.filtered)
        means, covs = (last(outputs[name][:, :, :size, :size], problem.ends, num_steps) for name in ("means", "covs"))
        return means[..., 0] + problem.center[:, None], covs, outputs["log_likelihood"]

    # Given the last window, earlier gaps do not matter, so the filter may not be needed after all.
    unknown = jnp.isnan(windows).any((1, 2)) | (short & is_joint(params))
    means, covs, likelihood = branch(None if gaps else gaps, unknown, complete, incomplete)
    invalid = jnp.isinf(data.y).any((1, 2)) | (short & (not is_joint(params))) | jnp.isnan(likelihood)
    invalid |= jnp.isnan(factor.factorize(params.noise_cov)[0].weights).any()
    result = Gaussian(
        jnp.where(invalid[:, None, None], jnp.nan, means), jnp.where(invalid[:, None, None, None], jnp.nan, covs)
    )
    return data.unbatch(result), likelihood
