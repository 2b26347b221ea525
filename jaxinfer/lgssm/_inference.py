"""Filtering, smoothing, likelihoods, forecasts and residuals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics.batching import steps_from
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import Outputs
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._sequences import Method
from jaxinfer.distributions import Gaussian, _algebra
from jaxinfer.lgssm import _jobs, _model
from jaxinfer.lgssm._engine import Job, infer
from jaxinfer.lgssm._params import Data, Params, accept


class Filtered(NamedTuple):
    """The result of `filter`. A batch adds a leading axis; entries past a sequence's length are zero."""

    means: Array  # (T, K): of x[t] given y[:t + 1]
    covs: Array  # (T, K, K)
    predicted_means: Array  # (T, K): of x[t] given y[:t]
    predicted_covs: Array  # (T, K, K)
    step_log_probs: Array  # (T,): log p(y[t] | y[:t])
    log_likelihood: Array  # (): their sum


class Smoothed(NamedTuple):
    """The result of `smooth`. A batch adds a leading axis; entries past a sequence's length are zero."""

    means: Array  # (T, K): of x[t] given all of y
    covs: Array  # (T, K, K)
    cross_covs: Array  # (T - 1, K, K): Cov(x[t], x[t + 1] | y)
    log_likelihood: Array  # ()


class Forecast(NamedTuple):
    """The result of `forecast`: the marginal law of each future step."""

    states: Gaussian  # mean (num_steps, K)
    observations: Gaussian  # mean (num_steps, D)


@compiled("job", "method")
def _outputs(job: Job, method: Method, params: Params, data: Data) -> Outputs:
    model, masks = _model.build(params, data)
    outputs = infer(job, method, model, masks)
    if "residuals" in outputs:
        outputs["residuals"] = jnp.where(masks.observed, outputs["residuals"], jnp.nan)
    return data.unbatch(squeezed(outputs))


def squeezed(outputs: Outputs) -> Outputs:
    """Without the axes that make vectors and scalars matrices."""
    unit_axes = {"log_likelihood": (1, 2, 3), "step_log_probs": (2, 3)}
    return {name: x if name.endswith("covs") else x.squeeze(unit_axes.get(name, 3)) for name, x in outputs.items()}


def check_density(log_likelihood: Array, arguments: Any) -> None:
    """Explain a NaN that checked arguments gave."""
    if _inputs.gave_nan(log_likelihood, arguments):
        raise ValueError(
            "a one-step prediction of y has no density: its covariance, emission_matrix @ P @ emission_matrix.T + "
            "emission_cov, is singular or has overflowed. Add noise to emission_cov, drop redundant features, or "
            "check that transition_matrix is not explosive"
        )


def _apply(job: Job, params: Params, y: Any, inputs: Any, lengths: Any, method: Method) -> Outputs:
    _sequences.check_method(method)
    params, data = accept(params, y, inputs, lengths)
    outputs = _outputs(job, method, params, data)
    check_density(outputs["log_likelihood"], (params, data))
    return outputs


@on_any_mesh
def filter(params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto") -> Filtered:
    """The law of each state given the observations so far.

    Args:
        params: The model.
        y: `(T, D)`, `(T,)` for one feature, or a batch `(B, T, D)`. NaN marks a missing entry.
        inputs: `(T, U)`, or `(B, T, U)` for a batch, if the model has an input matrix.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.
        method: `"sequential"`, `"parallel"` in time, or `"auto"` for the faster on this device. All are as accurate.

    Example:
        >>> from jaxinfer import lgssm
        >>> walk = lgssm.structural(observation_variance=1.0, level_variance=1.0)
        >>> print(lgssm.filter(walk, [1.0, float("nan"), 5.0]).means[:, 0].round(2))
        [1. 1. 4.]
    """
    return Filtered(**_apply(_jobs.filtered, params, y, inputs, lengths, method))


@on_any_mesh
def smooth(params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto") -> Smoothed:
    """The law of each state given all observations. The means are also the most probable sequence of states.

    The arguments are those of `filter`.

    Example:
        >>> from jaxinfer import lgssm
        >>> walk = lgssm.structural(observation_variance=1.0, level_variance=1.0)
        >>> print(lgssm.smooth(walk, [1.0, float("nan"), 5.0]).means[:, 0].round(2))
        [2. 3. 4.]
    """
    return Smoothed(**_apply(_jobs.smoothed, params, y, inputs, lengths, method))


@on_any_mesh
def log_prob(params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto") -> Array:
    """`log p(y)` of each sequence: `()`, or `(B,)` for a batch. The arguments are those of `filter`."""
    return _apply(_jobs.likelihood, params, y, inputs, lengths, method)["log_likelihood"]


@pooling
def log_likelihood(
    params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto"
) -> Array:
    """The sum of `log_prob` over the sequences, a scalar."""
    values = log_prob(params, y, inputs=inputs, lengths=lengths, method=method)
    return values.sum() if values.ndim else values


@on_any_mesh
def residuals(params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto") -> Array:
    """The standardised innovations, `(T, D)` or `(B, T, D)`: independent standard normals if the model is right.

    Each is the error in predicting one entry from earlier steps and the earlier features of its own step, over its
    standard deviation. They are NaN where `y` is missing or has ended. The arguments are those of `filter`.
    """
    return _apply(_jobs.residuals, params, y, inputs, lengths, method)["residuals"]


@on_any_mesh
def forecast(
    params: Params, y: Any, num_steps: int, *, inputs: Any = None, lengths: Any = None, method: Method = "auto"
) -> Forecast:
    """The laws of the `num_steps` states and observations after the end of each sequence.

    The other arguments are those of `filter`, but `inputs` and time-varying fields cover `T + num_steps` steps. A
    shorter sequence uses the entries that follow its own end.

    Example:
        >>> from jaxinfer import lgssm
        >>> walk = lgssm.structural(observation_variance=1.0, level_variance=1.0)
        >>> print(lgssm.forecast(walk, [3.0], 2).observations.variance[:, 0].round(2))
        [3. 4.]
    """
    _sequences.check_method(method)
    num_steps = _inputs.as_count("num_steps", num_steps)
    params, data = accept(params, y, inputs, lengths, ahead=num_steps)
    result, likelihood = _forecast(params, data, num_steps, method)
    check_density(likelihood, (params, data))
    return result


@compiled("num_steps", "method")
def _forecast(params: Params, data: Data, num_steps: int, method: Method) -> tuple[Forecast, Array]:
    (extended, ends), length = _model.extend(data, num_steps), data.y.shape[1]
    outputs = infer(_jobs.filtered, method, *_model.build(params, extended))

    def future(x: Array) -> Array:
        return x if x.shape[1] == 1 else steps_from(x, ends, num_steps)

    used = _model.steps_before(length + num_steps if data.lengths is None else ends + num_steps, length + num_steps)
    matrix, cov, offset = jax.tree.map(future, _model.side(params, "emission", data.inputs, used))
    states = Gaussian(future(outputs["means"])[..., 0], future(outputs["covs"]))
    noise = Gaussian(jnp.zeros_like(cov[..., 0]) if offset is None else offset[..., 0], cov)
    return data.unbatch(Forecast(states, _algebra.push(states, matrix, noise))), outputs["log_likelihood"]
