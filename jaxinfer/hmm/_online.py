"""Filtering one observation, or one chunk, at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics.arithmetic import Differentiable, as_floats
from jaxinfer._numerics.batching import steps_from
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer._sequences import Method
from jaxinfer.constraints import Replaceable, parameters, simplex
from jaxinfer.distributions import Categorical
from jaxinfer.hmm import _emissions, _params, _passes
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._inference import Filtered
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
    return Belief(*vars(Differentiable.of(_params.valid(probs))).values())


@on_any_mesh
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


@on_any_mesh
def filter_chunk(
    params: Params, belief: Belief | Categorical, y: Any, *, lengths: Any = None, method: Method = "auto"
) -> tuple[Belief, Filtered]:
    """`filter` the next stretch of a stream: `update` and `advance` for each of its steps.

    Args:
        params: The model. Transitions that vary in time have one entry for each step of the chunk.
        belief: The law of the state at its first step, before that is observed; for a batch, one or one each.
        y: As in `filter`, like `lengths` and `method`.
        lengths: See `filter`.
        method: See `filter`.

    Returns:
        The belief for the next chunk, and the results for this one. Its `log_likelihood` is given the earlier chunks.

    Example:
        >>> from jaxinfer import hmm
        >>> coins = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Categorical([[0.5, 0.5], [0.0, 1.0]]))
        >>> belief = hmm.initial_belief(coins)
        >>> for chunk in ([1, 1], [1, 0]):
        ...     belief, filtered = hmm.filter_chunk(coins, belief, chunk)
        >>> round(float(belief.probs[0]), 2)
        0.9
    """
    _sequences.check_method(method)
    params, y, arrays = _params.convert_with_data(params, "y", y, **_fields(belief))
    data = Data(*_emissions.check_data("y", params.emission, y, lengths, len(params.initial_probs)))
    batch, length = _params.batch_shape(params, data)
    _params.check_transitions(params, length + 1, None if data.lengths is None else data.lengths + 1)
    belief = _rebuild(params, belief, arrays, batch if _params.is_batch(params, data) else None)
    following, result = _filter_chunk(params, belief, data, method)
    _params.check_likelihood(result.log_likelihood, (params, belief, data))
    return following, result


@compiled("method")
def _filter_chunk(params: Params, belief: Belief, data: Data, method: Method) -> tuple[Belief, Filtered]:
    """The prediction for one more step, at which nothing is observed, is the next belief."""
    batch = _params.prepare(params, data)
    chain, (size, length) = _params.build(params, batch), batch.active.shape
    initial, exponents = (jnp.atleast_2d(x) for x in as_floats(Differentiable(*vars(belief).values())))
    table = jnp.pad(chain.table, [(0, 0), (0, 0), (0, 1)], constant_values=int(chain.log_likelihoods is None))
    chain = chain._replace(
        initial=initial,
        exponents=exponents,
        transitions=jnp.moveaxis(_params.transitions(params, length + 1, batch.lengths.max() + 1), 0, -1)[None],
        lengths=jnp.where(batch.lengths < 0, -1, batch.lengths + 1),
        **{"likelihoods" if chain.log_likelihoods is None else "log_likelihoods": table},
    )
    outputs = infer(frozenset({"filtered", "predicted_floats", "step_log_probs"}), method, chain)
    floats = outputs["predicted_floats"]
    predicted = Differentiable.of(floats[:, :, 0]).shifted(floats[:, :, 1])
    ends = jnp.broadcast_to(batch.lengths, (size,))
    following = Belief(*(steps_from(x, ends, 1)[:, 0] for x in vars(predicted).values()))
    probs, before = (jnp.where(batch.active[..., None], x[:, :-1], 0) for x in (outputs["filtered"], predicted.value))
    steps = jnp.where(batch.active, outputs["step_log_probs"][:, :-1], 0)
    return _params.unbatch(
        params, data, (following, Filtered(probs, before, steps, jnp.where(ends < 0, jnp.nan, steps.sum(1))))
    )


def _fields(belief: Any) -> dict[str, Any]:
    if not isinstance(belief, Belief | Categorical):
        raise ValueError(f"belief must come from initial_belief or be a Categorical, but got {type(belief).__name__}")
    return {f"belief.{name}": value for name, value in vars(belief).items()}


def _rebuild(params: Params, belief: Belief | Categorical, arrays: dict[str, Any], batch: int | None = None) -> Belief:
    values = [arrays[name] for name in _fields(belief)]
    shapes = [(*lead, len(params.initial_probs)) for lead in ((), (batch,) if batch else ())]
    _inputs.check_shape("belief.probs", values[0], *shapes, hint="; batch beliefs with jax.vmap" * (batch is None))
    if isinstance(belief, Belief):
        return Belief(*values)
    simplex.check("belief.probs", values[0])
    return _from_probs(values[0])


@on_any_mesh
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


@on_any_mesh
def advance(params: Params, belief: Belief | Categorical, *, step: Any = None) -> Belief:
    """Move the belief one step on. If the transitions vary in time, `step` is the index of the step being left."""
    params, arrays = _params.convert(params, **_fields(belief))
    matrix = params.transition_matrix
    matrix = _sequences.at_step("transition_matrix", matrix, step) if matrix.ndim == 3 else matrix
    simplex.check("transition_matrix", matrix)
    return _advance(matrix, _rebuild(params, belief, arrays))


@compiled()
def _advance(matrix: Array, belief: Belief) -> Belief:
    return _as_belief(_as_numbers(belief).times(Differentiable.of(_params.valid(matrix)[..., None])))
