"""Filtering one observation at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs
from jaxinfer._numerics import factor
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import Factor
from jaxinfer.constraints import Replaceable, declared, parameters, real
from jaxinfer.distributions import DiagonalGaussian, Gaussian, _conditioning, _gaussian
from jaxinfer.lgssm import _model, _params
from jaxinfer.lgssm._inference import check_density
from jaxinfer.lgssm._params import Params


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


def _accept(side: str, params: Params, belief: Any, step: Any, **others: Any) -> tuple[Params, Belief, dict[str, Any]]:
    """Convert and check what one side of the model needs, with its time-varying fields taken at `step`."""
    if isinstance(belief, Gaussian | DiagonalGaussian):
        (law,), _ = _gaussian.accept({"belief": belief})
        _inputs.check_shape("belief.cov", law.cov, law.mean.shape[-1:] * 2, hint="; batch beliefs with jax.vmap")
        belief = _from_moments(law.mean, law.cov)
    if not isinstance(belief, Belief):
        raise ValueError(f"belief must come from initial_belief or be a Gaussian, but got {type(belief).__name__}")
    params, arrays = _params.convert(params, **others, **vars(belief))
    belief = Belief(*(arrays[name] for name in vars(belief)))
    _inputs.check_shape("belief.mean", belief.mean, params.initial_mean.shape, hint="; batch beliefs with jax.vmap")
    for name, value, constraint in declared(params):
        if name.startswith(side):
            now = _inputs.at_step(name, value, step) if _params.varies(name, value) else value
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
