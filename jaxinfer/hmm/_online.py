"""Filtering one observation at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs
from jaxinfer._numerics.arithmetic import Differentiable
from jaxinfer._numerics.compile import compiled
from jaxinfer.constraints import Replaceable, parameters, simplex
from jaxinfer.distributions import Categorical
from jaxinfer.hmm import _emissions, _params, _passes
from jaxinfer.hmm._params import Data, Params


@parameters
class Belief(Replaceable):
    """A law of the current state.

    The probabilities are held as `mantissa * 2 ** exponent`, because a state that floats would round to zero can come
    back; `size` scales the derivatives of a zero. To start from a law of your own, pass a `distributions.Categorical`.
    """

    mantissa: Array
    exponent: Array
    size: Array

    @property
    def probs(self) -> Array:
        """The probability of each state, `(..., K)`."""
        return Differentiable(*map(jnp.asarray, vars(self).values())).value


def _as_belief(numbers: Differentiable) -> Belief:
    return Belief(*vars(numbers[:, 0]).values())


def _as_numbers(belief: Belief) -> Differentiable:
    return Differentiable(*vars(belief).values())[:, None]


@compiled()
def _from_probs(probs: Array) -> Belief:
    return _as_belief(Differentiable.of(_params.valid(probs)[:, None]))


def initial_belief(params: Params) -> Belief:
    """The law of `z[0]` before any observation.

    Example:
        >>> from jaxinfer import hmm
        >>> coins = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Categorical([[0.5, 0.5], [0.0, 1.0]]))
        >>> belief = hmm.initial_belief(coins)
        >>> for y in [1, 0]:
        ...     belief, log_prob = hmm.update(coins, belief, y)
        ...     belief = hmm.advance(coins, belief)
        >>> round(float(belief.probs[0]), 2)
        0.9
    """
    return _from_probs(_params.convert(params)[0].initial_probs)


def _fields(belief: Any) -> dict[str, Any]:
    if not isinstance(belief, Belief | Categorical):
        raise ValueError(f"belief must come from initial_belief or be a Categorical, but got {type(belief).__name__}")
    return {f"belief.{name}": value for name, value in vars(belief).items()}


def _rebuild(params: Params, belief: Belief | Categorical, arrays: dict[str, Any]) -> Belief:
    values = [arrays[name] for name in _fields(belief)]
    _inputs.check_shape("belief.probs", values[0], params.initial_probs.shape, hint="; batch beliefs with jax.vmap")
    if isinstance(belief, Belief):
        return Belief(*values)
    simplex.check("belief.probs", values[0])
    return _from_probs(values[0])


def update(params: Params, belief: Belief | Categorical, y_t: Any) -> tuple[Belief, Array]:
    """Condition the belief on one observation.

    Args:
        params: The model.
        belief: The law of the state before this observation.
        y_t: `(D,)`, or a scalar for one feature or a symbol. NaN marks a missing entry.

    Returns:
        The new belief, and the log probability of `y_t` under the old one.
    """
    params, y, arrays = _params.convert_with_data(params, "y_t", y_t, **_fields(belief))
    states = len(params.initial_probs)
    if isinstance(params.emission, Categorical):
        _inputs.check_shape("y_t", y, ())
    else:
        y = y.reshape(1) if y.ndim == 0 else y
        _inputs.check_shape("y_t", y, (_emissions.features(params.emission, states) or y.shape[-1],))
    data = Data(*_emissions.check_data("y_t", params.emission, y[None], None, states))
    updated, log_prob = _update(params, _rebuild(params, belief, arrays), data)
    _params.check_likelihood(log_prob, (params, belief, data))
    return updated, log_prob


@compiled()
def _update(params: Params, belief: Belief, data: Data) -> tuple[Belief, Array]:
    chain = _params.build(params, _params.prepare(params, data))
    likelihoods, log_scale = _passes.scaled(Differentiable, chain.likelihoods is None, chain.table[0])
    after, total = (_as_numbers(belief) * likelihoods).split()
    return _as_belief(after), (total.log() + log_scale)[0, 0]


def advance(params: Params, belief: Belief | Categorical, *, step: Any = None) -> Belief:
    """Move the belief one step on. If the transitions vary in time, `step` is the index of the step being left."""
    params, arrays = _params.convert(params, **_fields(belief))
    matrix = params.transition_matrix
    matrix = _inputs.at_step("transition_matrix", matrix, step) if matrix.ndim == 3 else matrix
    simplex.check("transition_matrix", matrix)
    return _advance(matrix, _rebuild(params, belief, arrays))


@compiled()
def _advance(matrix: Array, belief: Belief) -> Belief:
    return _as_belief(_as_numbers(belief).times(Differentiable.of(_params.valid(matrix)[..., None])))
