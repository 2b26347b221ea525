"""Filtering, smoothing, likelihoods and forecasts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import small
from jaxinfer._numerics.batching import steps_from
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.loops import Outputs
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._sequences import Method
from jaxinfer.distributions import Categorical, Mixture
from jaxinfer.hmm import _params
from jaxinfer.hmm._emissions import Precomputed
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._params import Data, Params


class Filtered(NamedTuple):
    """The result of `filter`. A batch adds a leading axis; entries past a sequence's length are zero."""

    probs: Array  # (T, K): of z[t] given y[:t + 1]
    predicted_probs: Array  # (T, K): of z[t] given y[:t]
    step_log_probs: Array  # (T,): log p(y[t] | y[:t])
    log_likelihood: Array  # (): their sum


class Smoothed(NamedTuple):
    """The result of `smooth`. A batch adds a leading axis; entries past a sequence's length are zero."""

    probs: Array  # (T, K): of z[t] given all of y
    transition_counts: Array  # (K, K): the expected number of moves [from, to]
    log_likelihood: Array  # ()


class Forecast(NamedTuple):
    """The result of `forecast`: the marginal law of each future step."""

    states: Categorical  # probs (num_steps, K)
    observations: Any  # a Categorical for symbols, None for Precomputed, and otherwise a Mixture


@compiled("wanted", "method")
def _outputs(wanted: tuple[str, ...], method: Method, params: Params, data: Data) -> Outputs:
    chain = _params.build(params, _params.prepare(params, data))
    outputs = infer(frozenset(wanted) - {"predicted"}, method, chain)
    if "predicted" in wanted:  # apart from the loop, so that the compiler can drop it
        probs = outputs["filtered"]
        matrices = _params.transitions(params, probs.shape[1], chain.lengths.max())
        if len(matrices) == 1:
            moved = small.rows_times(probs, matrices[0])
        else:
            moved = small.sum_along(probs[..., None] * matrices, 2)[:, :, 0]
        time = jnp.arange(probs.shape[1])[:, None]
        moved = jnp.where(time == 0, chain.initial, jnp.roll(moved, 1, 1))
        outputs["predicted"] = jnp.where(time < chain.lengths[:, None, None], moved, 0)
    return _params.unbatch(params, data, outputs)


def _apply(wanted: tuple[str, ...], params: Params, y: Any, lengths: Any, method: Method) -> list[Array]:
    """The `wanted` outputs, then the log-likelihood."""
    _sequences.check_method(method)
    params, data = _params.accept(params, y, lengths)
    outputs = _outputs(wanted, method, params, data)
    _params.check_likelihood(outputs["log_likelihood"], (params, data))
    return [outputs[name] for name in (*wanted, "log_likelihood")]


@on_any_mesh
def filter(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Filtered:
    """The law of each state given the observations so far.

    From a step that is impossible under the model, the probabilities are zero and the log probabilities `-inf`.

    Args:
        params: The model.
        y: `(T, D)`, `(T,)` for one feature, or a batch `(B, T, D)`, where NaN marks a missing entry. Symbols are `(T,)`
            or `(B, T)`, where a negative one is missing.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.
        method: `"sequential"`, `"parallel"` in time, or `"auto"` for the fastest on this device. All are as accurate.

    Example:
        >>> from jaxinfer import hmm
        >>> coins = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Categorical([[0.5, 0.5], [0.0, 1.0]]))
        >>> print(hmm.filter(coins, [1, -1, 0]).probs[:, 1].round(1))
        [0.7 0.6 0. ]
    """
    return Filtered(*_apply(("filtered", "predicted", "step_log_probs"), params, y, lengths, method))


@on_any_mesh
def smooth(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Smoothed:
    """The law of each state given all observations; zero for an impossible sequence. The arguments are `filter`'s.

    Example:
        >>> from jaxinfer import hmm
        >>> coins = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Categorical([[0.5, 0.5], [0.0, 1.0]]))
        >>> print(hmm.smooth(coins, [1, -1, 0]).probs[:, 1].round(2))
        [0.31 0.16 0.  ]
    """
    return Smoothed(*_apply(("smoothed", "counts"), params, y, lengths, method))


@on_any_mesh
def marginal_modes(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Array:
    """The most probable state at each step, `(T,)` or `(B, T)`; -1 past a length and in an impossible sequence.

    Together they may make a path that the model forbids; `viterbi` gives the most probable path. The arguments are
    those of `filter`.
    """
    return _modes(*_apply(("smoothed",), params, y, lengths, method))


@compiled()
def _modes(probs: Array, log_likelihood: Array) -> Array:
    known = (probs > 0).any(-1) & jnp.isfinite(log_likelihood)[..., None]
    return jnp.where(known, small.first_largest(jnp.moveaxis(probs, -1, 0)), -1)


@on_any_mesh
def log_prob(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Array:
    """`log p(y)` of each sequence: `()`, or `(B,)` for a batch. The arguments are those of `filter`."""
    return _apply((), params, y, lengths, method)[0]


@pooling
def log_likelihood(params: Params, y: Any, *, lengths: Any = None, method: Method = "auto") -> Array:
    """The sum of `log_prob` over the sequences, a scalar."""
    values = log_prob(params, y, lengths=lengths, method=method)
    return values.sum() if values.ndim else values


@on_any_mesh
def forecast(params: Params, y: Any, num_steps: int, *, lengths: Any = None, method: Method = "auto") -> Forecast:
    """The laws of the `num_steps` states and observations after the end of each sequence.

    The other arguments are those of `filter`, but transitions that vary in time cover `T + num_steps` steps. A shorter
    sequence uses the entries that follow its own end.

    Example:
        >>> from jaxinfer import hmm
        >>> coins = hmm.Params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Categorical([[0.5, 0.5], [0.0, 1.0]]))
        >>> print(hmm.forecast(coins, [0], 2).observations.probs[:, 1].round(2))
        [0.55 0.59]
    """
    _sequences.check_method(method)
    num_steps = _inputs.as_count("num_steps", num_steps)
    params, data = _params.accept(params, y, lengths, ahead=num_steps)
    result, likelihood = _forecast(params, data, num_steps, method)
    _params.check_likelihood(likelihood, (params, data))
    return result


@compiled("num_steps", "method")
def _forecast(params: Params, data: Data, num_steps: int, method: Method) -> tuple[Forecast, Array]:
    batch = _params.prepare(params, data)
    outputs = infer(frozenset({"filtered"}), method, _params.build(params, batch))
    size, length = batch.active.shape
    ends = jnp.broadcast_to(batch.lengths, (size,))
    matrices = _params.transitions(params, length + num_steps, ends.max() + num_steps)

    def step(probs: Array, ahead: Array) -> tuple[Array, Array]:
        matrix = matrices if len(matrices) == 1 else matrices[ends + ahead - 1]
        moved = jnp.where((ends + ahead > 0)[:, None], (probs[:, None] @ matrix)[:, 0], params.initial_probs)
        total = moved.sum(1, keepdims=True)  # or rounding would pile up over a long horizon
        return (moved / jnp.where(total == 0, 1, total),) * 2

    last = steps_from(outputs["filtered"], ends - 1, 1)[:, 0]
    probs = jnp.swapaxes(lax.scan(step, last, jnp.arange(num_steps))[1], 0, 1)
    probs = _params.unbatch(
        params, data, jnp.where(jnp.isnan(outputs["log_likelihood"])[:, None, None], jnp.nan, probs)
    )
    observations: Any = None if isinstance(params.emission, Precomputed) else Mixture(probs, params.emission)
    if isinstance(params.emission, Categorical):
        observations = Categorical(probs @ params.emission.probs)
    return Forecast(Categorical(probs), observations), outputs["log_likelihood"]
