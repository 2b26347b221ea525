"""The parameters of the model, the checks at the public boundary, and the form that inference runs on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer.constraints import Replaceable, field, parameters, simplex
from jaxinfer.distributions import Categorical, _components
from jaxinfer.hmm import _emissions
from jaxinfer.hmm._passes import Chain


@parameters
class Params(Replaceable):
    """A hidden Markov model with `K` states.

    Attributes:
        initial_probs: `(K,)`, the law of the first state.
        transition_matrix: `(K, K)`, indexed `[from, to]`. One extra leading axis is time: entry `t` takes step `t` to
            `t + 1`, so there are `T - 1` entries, or `T` with the last unused.
        emission: A distribution with a leading `K` axis; `Precomputed()`; or any pytree whose `log_prob(y_t)` gives the
            `(K,)` log-likelihoods of one `(D,)` observation. For EM, its `fit_weighted(y, weights)` takes `(N, D)` rows
            and `(N, K)` weights, and returns a new emission.
    """

    initial_probs: Array = field(constraint=simplex)
    transition_matrix: Array = field(constraint=simplex)
    emission: Any = field()


class Data(NamedTuple):
    """Checked data."""

    sequences: Array  # as the user gave them
    lengths: Array | None  # (B,)


class Batch(NamedTuple):
    """Data that are ready for the emission."""

    observations: Any  # from `_emissions.observations`
    active: Array  # (B, T)
    lengths: Array  # (B or 1,); -1 for one out of range


def is_batch(params: Params, data: Data) -> bool:
    return data.sequences.ndim == (2 if isinstance(params.emission, Categorical) else 3)


def batch_shape(params: Params, data: Data) -> tuple[int, ...]:
    """`(B, T)`."""
    return data.sequences.shape[:2] if is_batch(params, data) else (1, len(data.sequences))


def unbatch(params: Params, data: Data, results: Any) -> Any:
    return _sequences.unbatch(results, is_batch(params, data))


def convert(params: Params, data: tuple[str, ...] = (), **others: Any) -> tuple[Params, dict[str, Any]]:
    """Bring the parameters and `others` to one dtype, and check the parameters apart from the transitions' values."""
    _inputs.check_type(params, Params)
    chain = {name: getattr(params, name) for name in ("initial_probs", "transition_matrix")}
    arrays = _inputs.as_floats(chain | _emissions.real_leaves(params.emission) | others, data)
    initial, transitions = (_inputs.as_array(name, arrays[name]) for name in chain)
    if initial.ndim != 1 or initial.size == 0:
        raise ValueError(f"initial_probs must have shape (K,); batch parameters with jax.vmap, but got {initial.shape}")
    states, time = len(initial), transitions.shape[:1] if transitions.ndim == 3 else ()
    _inputs.check_shape("transition_matrix", transitions, (*time, states, states), hint=f" (K={states} states)")
    simplex.check("initial_probs", initial)
    emission = _emissions.rebuild(params.emission, arrays, states)
    return Params(initial, transitions, emission), {name: arrays[name] for name in others}


def check_transitions(params: Params, length: int, lengths: Any = None) -> None:
    """Check a time axis against `length` steps, and the values that sequences of these `lengths` use."""
    matrix: Any = params.transition_matrix
    if matrix.ndim == 3:
        shapes = [(steps, *matrix.shape[1:]) for steps in (length - 1, length)]
        hint = f"; its first axis is time, and there are {length} steps"
        _inputs.check_shape("transition_matrix", matrix, *shapes, hint=hint)
        matrix = _sequences.steps_in_use(matrix, length, lengths, 1)
    simplex.check("transition_matrix", matrix)


def convert_with_data(params: Params, name: str, y: Any, **others: Any) -> tuple[Params, Any, dict[str, Any]]:
    """`convert`, with the data too unless the emission takes them as they are."""
    if not (isinstance(params, Params) and _emissions.takes_floats(params.emission, y)):
        params, arrays = convert(params, **others)
        return params, _inputs.as_array(name, y), arrays
    # Only differences between states matter in log-likelihoods, so their variation in time is not checked.
    data = () if isinstance(params.emission, _emissions.Precomputed) else (name,)
    params, arrays = convert(params, data, **{name: y}, **others)
    return params, _inputs.as_array(name, arrays[name]), arrays


def accept(params: Params, y: Any, lengths: Any, ahead: int = 0) -> tuple[Params, Data]:
    """Convert and check the arguments of a public function. The transitions cover `ahead` more steps."""
    params, y, _ = convert_with_data(params, "y", y)
    data = Data(*_emissions.check_data("y", params.emission, y, lengths, len(params.initial_probs)))
    ends = None if data.lengths is None else data.lengths + ahead
    check_transitions(params, batch_shape(params, data)[1] + ahead, ends)
    return params, data


def prepare(params: Params, data: Data) -> Batch:
    batch, length = batch_shape(params, data)
    lengths = jnp.full(1, length, jnp.int32) if data.lengths is None else data.lengths
    lengths = jnp.where((lengths < 0) | (lengths > length), -1, lengths)
    active = jnp.broadcast_to(jnp.arange(length) < lengths[:, None], (batch, length))
    y = data.sequences if is_batch(params, data) else data.sequences[None]
    return Batch(_emissions.observations(params.emission, y, active), active, lengths)


def valid(probs: Array) -> Array:
    """NaN in place of a negative probability, which only a trace lets through."""
    return probs * jnp.where(probs < 0, jnp.nan, 1).astype(probs.dtype)


def transitions(params: Params, length: int, longest: Array | int) -> Array:
    """`(T or 1, K, K)`, with the identity at the steps that no sequence leaves, whatever they held."""
    matrix = params.transition_matrix
    if matrix.ndim == 2:
        return valid(matrix)[None]
    matrix = jnp.pad(matrix[:length], [(0, max(0, length - len(matrix))), (0, 0), (0, 0)])
    eye = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return valid(jnp.where(jnp.arange(length)[:, None, None] + 1 < longest, matrix, eye))


def build(params: Params, batch: Batch) -> Chain:
    states, dtype = len(params.initial_probs), params.initial_probs.dtype
    tables = _emissions.table(params.emission, batch.observations, states, dtype)
    logs, plain = jax.tree.map(lambda x: jnp.swapaxes(x.reshape(states, *batch.active.shape), 0, 1), tables)
    matrices = transitions(params, batch.active.shape[1], batch.lengths.max())
    return Chain(valid(params.initial_probs)[None], jnp.moveaxis(matrices, 0, -1)[None], logs, plain, batch.lengths)


def check_likelihood(log_likelihood: Array, arguments: Any) -> None:
    """Explain a NaN that checked arguments gave."""
    if _inputs.gave_nan(log_likelihood, arguments):
        raise ValueError(
            "emission.log_prob gave NaN or +inf. An emission of your own must handle a NaN entry itself, unless the "
            "whole observation is missing"
        )


def num_params(params: Params) -> int:
    """The number of free parameters, less sums to one. Each float in an emission of your own counts as one."""
    params, _ = convert(params)
    states, emission = len(params.initial_probs), params.emission
    chain = (states - 1) * (1 + params.transition_matrix.size // states)
    if isinstance(emission, _components.Components):
        return chain + _components.num_params(emission)
    return chain + sum(np.size(x) for x in _emissions.real_leaves(emission).values())
