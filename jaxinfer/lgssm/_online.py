"""Filtering one observation, or one chunk, at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import factor
from jaxinfer._numerics.batching import steps_from
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import Factor
from jaxinfer._public import on_any_mesh
from jaxinfer._sequences import Method
from jaxinfer.constraints import Replaceable, declared, parameters, real
from jaxinfer.distributions import DiagonalGaussian, Gaussian, _conditioning, _gaussian
from jaxinfer.lgssm import _jobs, _model, _params
from jaxinfer.lgssm._engine import infer
from jaxinfer.lgssm._inference import Filtered, check_density, squeezed
from jaxinfer.lgssm._params import Data, Params


@parameters
class Belief(Replaceable):
    """A Gaussian law of the current state.

    The covariance is held as `basis @ weights @ basis.T`, because as one float32 matrix it would lose a precise
    direction beside a vague one. To start from a law of your own, pass a `distributions.Gaussian` as the belief.
    """

    mean: Array
    basis: Array
    weights: Array

    @property
    def cov(self) -> Array:
        """The covariance, `(..., K, K)`."""
        cov = jnp.einsum("...ij,...jk,...lk->...il", self.basis, self.weights, self.basis, precision="highest")
        return (cov + cov.mT) / 2


@compiled()
def _from_moments(mean: Array, cov: Array) -> Belief:
    return Belief(mean, *factor.factorize(cov, full=True)[0])


@on_any_mesh
def initial_belief(params: Params) -> Belief:
    """The law of `x[0]` before any observation.

    Example:
        >>> from jaxinfer import lgssm
        >>> walk = lgssm.structural(observation_variance=1.0, level_variance=1.0)
        >>> belief = lgssm.initial_belief(walk)
        >>> for y in [1.0, 4.0]:
        ...     belief, log_prob = lgssm.update(walk, belief, y)
        ...     belief = lgssm.advance(walk, belief)
        >>> print(belief.mean.round(2))
        [3.]
    """
    params, _ = _params.convert(params)
    for name, value, constraint in declared(params):
        if not _params.varies(name, value):
            constraint.check(name, value)
    return _from_moments(params.initial_mean, params.initial_cov)


def _as_belief(belief: Any) -> Belief:
    if isinstance(belief, Gaussian | DiagonalGaussian):
        (law,), _ = _gaussian.accept({"belief": belief})
        _inputs.check_shape("belief.cov", law.cov, law.mean.shape[-1:] * 2, hint="; batch beliefs with jax.vmap")
        return _from_moments(law.mean, law.cov)
    if not isinstance(belief, Belief):
        raise ValueError(f"belief must come from initial_belief or be a Gaussian, but got {type(belief).__name__}")
    return belief


def _accept(side: str, params: Params, belief: Any, step: Any, **others: Any) -> tuple[Params, Belief, dict[str, Any]]:
    """Convert and check what one side of the model needs, with its time-varying fields taken at `step`."""
    belief = _as_belief(belief)
    params, arrays = _params.convert(params, **others, **vars(belief))
    belief = Belief(*(arrays[name] for name in vars(belief)))
    _inputs.check_shape("belief.mean", belief.mean, params.initial_mean.shape, hint="; batch beliefs with jax.vmap")
    for name, value, constraint in declared(params):
        if name.startswith(side):
            now = _sequences.at_step(name, value, step) if _params.varies(name, value) else value
            constraint.check(name, now)
            params = params if now is value else params.replace(**{name: now})
    matrix, inputs = getattr(params, f"{side}_input_matrix"), arrays["inputs"]
    if matrix is not None or _params.input_size(params) is None:
        _params.check_inputs_given(params, inputs)
    if matrix is not None:
        arrays["inputs"] = _vector("inputs", inputs, matrix.shape[-1])
        real.check("inputs", inputs)
    return params, belief, arrays


def _vector(name: str, x: Any, size: int) -> Any:
    x = x.reshape(1) if x.ndim == 0 else x
    _inputs.check_shape(name, x, (size,))
    return x


def _side(params: Params, name: str, inputs: Array | None) -> tuple[Array, Array, Array | float]:
    inputs = None if inputs is None else inputs.reshape(1, 1, -1)
    matrix, cov, offset = _model.side(params, name, inputs, _model.steps_before(1, 1))
    return matrix[0, 0], cov[0, 0], 0.0 if offset is None else offset[0, 0]


@on_any_mesh
def update(
    params: Params, belief: Belief | Gaussian, y_t: Any, *, inputs: Any = None, step: Any = None
) -> tuple[Belief, Array]:
    """Condition the belief on one observation.

    Args:
        params: The model.
        belief: The law of the state before this observation.
        y_t: `(D,)`, or a scalar for one feature. NaN marks a missing entry.
        inputs: `(U,)`, if the model has an `emission_input_matrix`.
        step: The time index, which may be traced, if an `emission_*` field varies in time.

    Returns:
        The new belief, and the log density of `y_t` under the old one.
    """
    params, belief, arrays = _accept("emission", params, belief, step, y_t=y_t, inputs=inputs)
    y = _vector("y_t", _inputs.as_array("y_t", arrays["y_t"]), len(params.emission_matrix))
    _inputs.check_not_infinite("y_t", y)
    updated, log_prob = _update(params, belief, y, arrays["inputs"])
    check_density(log_prob, ())
    return updated, log_prob


@compiled()
def _update(params: Params, belief: Belief, y: Array, inputs: Array | None) -> tuple[Belief, Array]:
    matrix, noise_cov, offset = _side(params, "emission", inputs)
    prior, mean, y = Factor(belief.basis, belief.weights), belief.mean[:, None], y[:, None]
    cov, mean, log_prob = _conditioning.observe(prior, mean, matrix, noise_cov, y - offset, ~jnp.isnan(y))
    return Belief(mean[:, 0], *factor.compress(cov)[0]), log_prob


@on_any_mesh
def advance(params: Params, belief: Belief | Gaussian, *, inputs: Any = None, step: Any = None) -> Belief:
    """Move the belief one step on.

    `inputs` and `step` are as in `update`, for the `transition_*` fields; both belong to the step being left.
    """
    params, belief, arrays = _accept("transition", params, belief, step, inputs=inputs)
    return _advance(params, belief, arrays["inputs"])


@compiled()
def _advance(params: Params, belief: Belief, inputs: Array | None) -> Belief:
    matrix, noise_cov, offset = _side(params, "transition", inputs)
    noise, _ = factor.factorize(noise_cov, full=True)
    cov = _conditioning.propagate(Factor(belief.basis, belief.weights), matrix, noise)
    return Belief((matrix @ belief.mean[:, None] + offset)[:, 0], *factor.compress(cov)[0])


@on_any_mesh
def filter_chunk(
    params: Params,
    belief: Belief | Gaussian,
    y: Any,
    *,
    inputs: Any = None,
    lengths: Any = None,
    method: Method = "auto",
) -> tuple[Belief, Filtered]:
    """`filter` the next stretch of a stream: `update` and `advance` for each of its steps.

    Args:
        params: The model. Fields that vary in time have one entry for each step of the chunk.
        belief: The law of the state at its first step, before that is observed; for a batch, one or one each.
        y: As in `filter`, like `inputs`, `lengths` and `method`.
        inputs: See `filter`.
        lengths: See `filter`.
        method: See `filter`.

    Returns:
        The belief for the next chunk, and the results for this one. Its `log_likelihood` is given the earlier chunks.

    Example:
        >>> from jaxinfer import lgssm
        >>> walk = lgssm.structural(observation_variance=1.0, level_variance=1.0)
        >>> belief = lgssm.initial_belief(walk)
        >>> for chunk in ([1.0, float("nan")], [5.0]):
        ...     belief, filtered = lgssm.filter_chunk(walk, belief, chunk)
        >>> print(filtered.means[:, 0].round(2))
        [4.]
    """
    _sequences.check_method(method)
    belief = _as_belief(belief)
    params, arrays = _params.convert(params, ("y", "inputs"), y=y, inputs=inputs, **vars(belief))
    data, belief = _params.check_data(params, arrays, lengths), Belief(*(arrays[name] for name in vars(belief)))
    length, states = _sequences.sequence_shape("y", data.sequences)[1], params.initial_mean.shape
    _inputs.check_shape("belief.mean", belief.mean, states, data.sequences.shape[:-2] + states)
    for name, value, constraint in declared(params):
        if name.startswith("transition") and _params.varies(name, value):
            _inputs.check_shape(
                name, value, (length, *value.shape[1:]), hint="; the last entry leads to the next chunk"
            )
            constraint.check(name, value[-1] if data.lengths is None else value[:0])
    if data.inputs is not None:
        _sequences.check_sequence_values("inputs", data.inputs, data.lengths, missing=False)
    following, result = _filter_chunk(params, belief, data, method)
    check_density(result.log_likelihood, (params, belief, data))
    return following, result


@compiled("method")
def _filter_chunk(params: Params, belief: Belief, data: Data, method: Method) -> tuple[Belief, Filtered]:
    """The prediction for one more step, at which nothing is observed, is the next belief."""
    extended, ends = _model.extend(data, 1)
    if data.inputs is not None:
        inputs = jnp.where(_model.steps_before(ends, data.y.shape[1])[..., 0], data.inputs, 0)
        extended = extended._replace(inputs=jnp.pad(inputs, [(0, 0), (0, 1), (0, 0)]))
    model, masks = _model.build(params, extended)
    mean, basis, weights = (
        x.reshape(-1, 1, *x.shape[-2:]) for x in (belief.mean[..., None], belief.basis, belief.weights)
    )
    model = model._replace(initial_mean=mean, initial_basis=basis, initial_cov=weights)
    outputs = infer(_jobs.continued, method, model, masks)
    parts = outputs["predicted_means"][..., 0], outputs.pop("predicted_basis"), outputs.pop("predicted_weights")
    following = Belief(*(steps_from(x, ends, 1)[:, 0] for x in parts))
    inside = _model.steps_before(ends, data.y.shape[1])
    outputs |= {name: jnp.where(inside, outputs[name][:, :-1], 0) for name in _jobs.filtered.names}
    return data.unbatch((following, Filtered(**squeezed(outputs))))
