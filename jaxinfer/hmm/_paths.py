"""Whole paths of the state: the most probable one, simulation, posterior draws and the joint probability."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import draws, loops
from jaxinfer._numerics.arithmetic import log
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer._sequences import Method
from jaxinfer.distributions import _components, _discrete
from jaxinfer.hmm import _backtrack, _params
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._params import Data, Params
from jaxinfer.hmm._passes import Chain


class Path(NamedTuple):
    """The result of `viterbi`. A batch adds a leading axis."""

    states: Array  # (T,): -1 past a sequence's length, and throughout an impossible sequence
    log_joint: Array  # (): log p(states, y)


def _score(chain: Chain, states: Array) -> Array:
    """The `(B,)` log joint probability of `(B, T)` states; NaN if one is out of range."""
    size, length = chain.table.shape[1:]
    time = jnp.arange(length)
    active = time < chain.lengths[:, None]
    sound = (chain.lengths >= 0) & (~active | ((states >= 0) & (states < size))).all(1)
    states, matrices = jnp.clip(states, 0, size - 1), chain.transitions[0]
    moves = matrices.at[states[:, :-1], states[:, 1:], time[:-1] % matrices.shape[-1]].get(mode="promise_in_bounds")
    reached = jnp.where(active, jnp.concatenate([chain.initial[0, states[:, :1]], moves], 1), 1)
    seen = jnp.take_along_axis(chain.table, states[:, None], 1, mode="promise_in_bounds")[:, 0]
    return jnp.where(sound, (log(reached) + (seen if chain.likelihoods is None else log(seen))).sum(1), jnp.nan)


@on_any_mesh
def viterbi(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Path:
    """The most probable sequence of states, and its joint log probability with `y`. The arguments are `filter`'s.

    Example:
        >>> from jaxinfer import distributions, hmm
        >>> regimes = distributions.DiagonalGaussian([[0.0], [3.0]], [[1.0], [1.0]])
        >>> model = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], regimes)
        >>> print(hmm.viterbi(model, [0.2, 2.0, -0.3, 3.1, 2.7]).states)
        [0 0 0 1 1]
    """
    _sequences.check_method(method)
    params, data = _params.accept(params, y, lengths)
    result = _viterbi(params, data, method)
    _params.check_likelihood(result.log_joint, (params, data))
    return result


@compiled("method")
def _viterbi(params: Params, data: Data, method: Method) -> Path:
    chain = _params.build(params, _params.prepare(params, data))
    states = _backtrack.path(chain, method, maximize=True)
    # A maximum can step over a NaN, which must show.
    invalid = sum((~(x < jnp.inf)).reshape(len(x), -1).any(1) for x in (chain.initial, chain.transitions, chain.table))
    score = jnp.where(invalid, jnp.nan, _score(chain, states))
    return _params.unbatch(params, data, Path(jnp.where(jnp.isfinite(score)[:, None], states, -1), score))


@on_any_mesh
def log_joint(params: Params, states: Any, y: Any, *, lengths: Any = None) -> Array:
    """`log p(states, y)` of each sequence. Less `log_prob`, it is the posterior log probability of the path.

    `states` is `(T,)` or `(B, T)`, and the other arguments are those of `filter`.
    """
    params, data = _params.accept(params, y, lengths)
    states, shape = _inputs.as_array("states", states), _params.batch_shape(params, data)
    _inputs.check_shape("states", states, shape if _params.is_batch(params, data) else shape[1:])
    states = _sequences.as_symbols("states", states, len(params.initial_probs), missing=False, lengths=data.lengths)
    return _log_joint(params, states, data)


@compiled()
def _log_joint(params: Params, states: Array, data: Data) -> Array:
    chain = _params.build(params, _params.prepare(params, data))
    return _params.unbatch(params, data, _score(chain, jnp.atleast_2d(states)))


@on_any_mesh
def sample(key: Array, params: Params, num_steps: int, *, num_sequences: int | None = None) -> tuple[Array, Array]:
    """Simulate the model. An emission of your own needs a `sample(key)` that gives one draw for each state.

    Args:
        key: The random key.
        params: The model.
        num_steps: The length `T`.
        num_sequences: If given, the size `B` of a leading batch axis.

    Returns:
        The states `(T,)`, and the observations `(T, D)`, or `(T,)` symbols.

    Example:
        >>> from jaxinfer import distributions, hmm
        >>> model = hmm.Params([1.0, 0.0], [[0.0, 1.0], [1.0, 0.0]], distributions.Poisson([[1.0], [9.0]]))
        >>> states, y = hmm.sample(jax.random.key(0), model, 4)
        >>> print(states, y.shape)
        [0 1 0 1] (4, 1)
    """
    num_steps = _inputs.as_count("num_steps", num_steps)
    batch = () if num_sequences is None else (_inputs.as_count("num_sequences", num_sequences),)
    params, _ = _params.convert(params)
    _params.check_transitions(params, num_steps)
    if not hasattr(params.emission, "sample"):
        raise ValueError(f"sample needs an emission with a sample method, but got {type(params.emission).__name__}")
    return _sample(key, params, num_steps, batch)


@compiled("length", "batch")
def _sample(key: Array, params: Params, length: int, batch: tuple[int, ...]) -> tuple[Array, Array]:
    keys, dtype = jax.random.split(key, 3), params.initial_probs.dtype
    first = _discrete.pick(params.initial_probs, draws.uniform(keys[0], batch, dtype))
    thresholds = _discrete.thresholds(lax.stop_gradient(_params.transitions(params, length, length)))

    def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return _discrete.search(now[0], state, now[1]), state

    states = jnp.moveaxis(
        loops.scan(step, first, (thresholds, draws.uniform(keys[1], (length, *batch), dtype)))[1], 0, -1
    )
    return states, _components.draw(keys[2], params.emission, states)


@on_any_mesh
def sample_posterior(key: Array, params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Array:
    """One joint draw of all states given `y`: `(T,)` or `(B, T)`, with -1 past a length and in an impossible sequence.

    For more draws, `jax.vmap` over keys; they share the forward pass. The other arguments are those of `filter`.
    """
    _sequences.check_method(method)
    params, data = _params.accept(params, y, lengths)
    states, likelihood = _sample_posterior(key, params, data, method)
    _params.check_likelihood(likelihood, (params, data))
    return states


@compiled("method")
def _sample_posterior(key: Array, params: Params, data: Data, method: Method) -> tuple[Array, Array]:
    chain = lax.stop_gradient(_params.build(params, _params.prepare(params, data)))
    outputs = infer(frozenset({"log_filtered"}), method, chain)
    # The largest of log probabilities plus Gumbel noise is a draw.
    scores = outputs["log_filtered"] + draws.gumbel(key, chain.table.shape, chain.table.dtype)
    states = _backtrack.path(chain._replace(log_likelihoods=scores, likelihoods=None), method, maximize=False)
    states = jnp.where(jnp.isfinite(outputs["log_likelihood"])[:, None], states, -1)
    return _params.unbatch(params, data, states), outputs["log_likelihood"]
