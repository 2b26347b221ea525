"""Whole paths of the state: simulation, posterior draws and the joint density."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import loops, small
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer._sequences import Method
from jaxinfer.distributions import Gaussian, _gaussian
from jaxinfer.lgssm import _jobs, _model, _params
from jaxinfer.lgssm._engine import infer
from jaxinfer.lgssm._inference import check_density
from jaxinfer.lgssm._params import Data, Params


def _perturb(key: Array, model: _model.Model) -> tuple[Array, Array, Array]:
    """The first state, each transition's offset plus noise, and each emission's noise, in the layout of `Model`."""
    batch, length = model.y.shape[:2]

    def noise(key: Array, cov: Array, steps: int) -> Array:
        return _gaussian.draw(key, Gaussian(jnp.zeros((batch, steps, cov.shape[-1]), cov.dtype), cov))[..., None]

    keys = jax.random.split(key, 3)
    moves = noise(keys[1], model.transition_cov, length)
    if model.transition_offset is not None:
        moves += model.transition_offset
    return model.initial_mean + noise(keys[0], model.initial_cov, 1), moves, noise(keys[2], model.emission_cov, length)


@on_any_mesh
def sample(
    key: Array, params: Params, num_steps: int, *, num_sequences: int | None = None, inputs: Any = None
) -> tuple[Array, Array]:
    """Simulate the model, differentiably.

    Args:
        key: The random key.
        params: The model.
        num_steps: The length `T`.
        num_sequences: If given, the size `B` of a leading batch axis.
        inputs: `(T, U)`, or `(B, T, U)` for a batch, if the model has an input matrix.

    Returns:
        The states `(T, K)` and the observations `(T, D)`.

    Example:
        >>> from jaxinfer import lgssm
        >>> trend = lgssm.structural(observation_variance=1.0, level_variance=0.1, slope_variance=0.01)
        >>> states, y = lgssm.sample(jax.random.key(0), trend, 50, num_sequences=3)
        >>> states.shape, y.shape
        ((3, 50, 2), (3, 50, 1))
    """
    num_steps = _inputs.as_count("num_steps", num_steps)
    batch = None if num_sequences is None else _inputs.as_count("num_sequences", num_sequences)
    params, arrays = _params.convert(params, ("inputs",), inputs=inputs)
    _params.check_params(params, num_steps)
    return _sample(
        key, params, _params.check_inputs(params, arrays["inputs"], batch, num_steps, None), num_steps, batch
    )


@compiled("length", "batch")
def _sample(key: Array, params: Params, inputs: Array | None, length: int, batch: int | None) -> tuple[Array, Array]:
    shape = (length, params.emission_matrix.shape[-2])
    zeros = Data(jnp.zeros(shape if batch is None else (batch, *shape), params.initial_mean.dtype), inputs, None)
    model, _ = _model.build(params, zeros)
    first, moves, errors = _perturb(key, model)
    first, steps = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (first, (model.transition_matrix, moves)))
    _, states = loops.scan(lambda x, step: (small.matmul(step[0], x) + step[1], x), first[0], steps)
    states = jnp.moveaxis(states, -1, 0)[..., 0]
    # With zeros for data, model.y is minus the emission's offset.
    y = _gaussian.apply(model.emission_matrix, states) + (errors - model.y)[..., 0]
    return zeros.unbatch((states, y))


@on_any_mesh
def sample_posterior(
    key: Array, params: Params, y: Any, *, inputs: Any = None, lengths: Any = None, method: Method = "auto"
) -> Array:
    """One joint draw of all states given `y`: `(T, K)`, or `(B, T, K)` with zeros past each length.

    For more draws, `jax.vmap` over keys; they share the covariances. The other arguments are those of `filter`.
    """
    _sequences.check_method(method)
    params, data = _params.accept(params, y, inputs, lengths)
    states, likelihood = _sample_posterior(key, params, data, method)
    check_density(likelihood, (params, data))
    return states


@compiled("method")
def _sample_posterior(key: Array, params: Params, data: Data, method: Method) -> tuple[Array, Array]:
    # The posterior mean of a model whose three noises are shifted by draws from themselves is a posterior draw. Unlike
    # a correction to a simulated path, it involves nothing that grows away from the data.
    model, masks = _model.build(params, data)
    first, moves, errors = _perturb(key, model)
    shifted = model._replace(initial_mean=first, transition_offset=moves, y=model.y - errors)
    outputs = infer(_jobs.smoothed_means, method, shifted, masks)
    return data.unbatch(outputs["means"][..., 0]), outputs["log_likelihood"]


@on_any_mesh
def log_joint(params: Params, states: Any, y: Any, *, inputs: Any = None, lengths: Any = None) -> Array:
    """`log p(states, y)` of each sequence. Less `log_prob`, it is the joint posterior density of the states.

    `states` is `(T, K)` or `(B, T, K)`, and the other arguments are those of `filter`. A noise with a singular
    covariance has its density on the subspace that holds it, so a path that it cannot produce scores `-inf`.
    """
    params, arrays = _params.convert(params, ("y", "inputs", "states"), y=y, inputs=inputs, states=states)
    data = _params.check_data(params, arrays, lengths)
    states = arrays["states"]
    shape = _sequences.sequence_shape("states", states, len(params.initial_mean))
    if shape[:2] != _sequences.sequence_shape("y", data.sequences)[:2]:
        raise ValueError(f"states must have the steps of y, {arrays['y'].shape}, but got {arrays['states'].shape}")
    _sequences.check_sequence_values("states", states, data.lengths, missing=False)
    return _log_joint(params, states, data)


@compiled()
def _log_joint(params: Params, states: Array, data: Data) -> Array:
    model, masks = _model.build(params, data)
    length = data.y.shape[1]
    ends = length if data.lengths is None else data.lengths
    active, moving = (_model.steps_before(end, length)[..., 0] for end in (ends, ends - 1))
    states = jnp.where(active, _sequences.as_batch(states), 0)

    def term(target: Array, used: Array, matrix: Array, source: Array, offset: Array | None, cov: Array) -> Array:
        mean = _gaussian.apply(matrix, source) + (0 if offset is None else offset[..., 0])
        # A step that is not used at all is scored at its mean and dropped, which spares factoring its covariance.
        counts = used.any(-1, keepdims=True)
        invalid = jnp.where(jnp.isnan(target), jnp.inf, target)  # a NaN here is bad input, and must not pass as missing
        x = jnp.where(counts, jnp.where(used, invalid, jnp.nan), mean)
        scale = _gaussian.apply(jnp.abs(matrix), jnp.abs(source))
        return jnp.where(counts[..., 0], _gaussian.log_density(Gaussian(mean, cov), x, scale), 0).sum(1)

    eye = jnp.eye(states.shape[-1], dtype=states.dtype)
    following = jnp.roll(states, -1, 1)
    total = (
        term(states[:, :1], active[:, :1], eye, model.initial_mean[..., 0], None, model.initial_cov)
        + term(following, moving, model.transition_matrix, states, model.transition_offset, model.transition_cov)
        + term(model.y[..., 0], masks.observed[..., 0], model.emission_matrix, states, None, model.emission_cov)
    )
    return data.unbatch(total)
