"""Scores, predictions and draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer.distributions._discrete import pick
from jaxinfer.markov._params import Data, Params, accept_data, accept_params, nan_unless
from jaxinfer.markov._tree import Factors, as_tree, histogram, walk

# A gradient is taken through counts if their table has at most this many entries for each step of a sequence.
COUNTS_PER_STEP = 32


def _gather(factors: Factors, neutral: float) -> Array:
    return jnp.where(factors.present, factors.probs[factors.indices], neutral)


@jax.custom_jvp
def _log_product(factors: Factors) -> Array:
    return jnp.log(_gather(factors, 1)).sum(1)


@_log_product.defjvp
def _log_product_jvp(primals: tuple[Factors], tangents: tuple[Factors]) -> tuple[Array, Array]:
    # Autodiff would add 1 / p to the gradient once per step, and that running sum loses every digit on a long text.
    (factors,), change = primals, tangents[0].probs
    (batch, length), size = factors.indices.shape, len(factors.probs)
    if size <= length * (COUNTS_PER_STEP if batch == 1 else 1):
        counts = jax.vmap(histogram, (0, 0, None))(factors.indices, factors.present, size)
        slopes = counts.astype(change.dtype) / jnp.where(counts > 0, factors.probs, 1) * change
    else:
        slopes = _gather(factors._replace(probs=change), 0) / _gather(factors, 1)
    return _log_product(factors), slopes.sum(1)


@compiled("summed")
def score(params: Params, data: Data, summed: bool) -> Array:
    """The log probability of each sequence, or of all."""
    y, used, sound = data.unpack(params.num_symbols)
    parts = as_tree(params).factors(y, used)
    if summed:
        parts = [Factors(probs, index.reshape(1, -1), present.reshape(1, -1)) for probs, index, present in parts]
    total = nan_unless(sound.all() if summed else sound, jnp.stack([_log_product(part) for part in parts]).sum(0))
    return total[0] if summed else data.unbatch(total)


def _accept(params: Params, name: str, symbols: Any, lengths: Any) -> tuple[Params, Data]:
    params = accept_params(params)
    return params, accept_data(name, symbols, params.num_symbols, lengths)


@on_any_mesh
def log_prob(params: Params, symbols: Any, *, lengths: Any = None) -> Array:
    """`log p(y) = Σ_t log p(y[t] | y[max(t - order, 0):t])` of each sequence, in nats.

    Args:
        params: The chain.
        symbols: `(T,)`, or a batch `(B, T)`, of whole numbers from 0 to `V - 1`.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.

    Returns:
        `()`, or `(B,)` for a batch. An impossible sequence scores `-inf`, and one of no steps 0.

    Example:
        >>> weather = Params([0.5, 0.5], [[0.9, 0.1], [0.5, 0.5]])
        >>> print(jnp.exp(log_prob(weather, [[0, 0, 1], [1, 1, 0]], lengths=[3, 2])).round(3))
        [0.045 0.25 ]
    """
    return score(*_accept(params, "symbols", symbols, lengths), False)


@pooling
def log_likelihood(params: Params, symbols: Any, *, lengths: Any = None) -> Array:
    """The sum of `log_prob` over the sequences, a scalar."""
    return score(*_accept(params, "symbols", symbols, lengths), True)


@pooling
def perplexity(params: Params, symbols: Any, *, lengths: Any = None) -> Array:
    """`exp(-log_likelihood / N)` over all `N` symbols, a scalar. The arguments are those of `log_prob`.

    Example:
        >>> die = Params([0.25] * 4, [0.25] * 4)
        >>> print(perplexity(die, [0, 3, 3, 1, 2]).round(3))
        4.0
    """
    params, data = _accept(params, "symbols", symbols, lengths)
    if data.lengths is not None and _inputs.first_fault(lambda _, n: ~n.any(), data.lengths) is not None:
        raise ValueError("symbols must not be empty for a perplexity, but every sequence has length 0")
    return _perplexity(params, data)


@compiled()
def _perplexity(params: Params, data: Data) -> Array:
    total = score(params, data, True)
    return jnp.exp(
        -total / jnp.asarray(data.sequences.size if data.lengths is None else data.lengths.sum(), total.dtype)
    )


@on_any_mesh
def next_probs(params: Params, context: Any, *, lengths: Any = None) -> Array:
    """The law of the symbol that follows a sequence.

    Args:
        params: The chain.
        context: The sequence so far: one symbol, `(T,)`, or a batch `(B, T)`. Only its last `order` symbols matter. A
            shorter one is the start of a sequence, so an empty one gives `initial_probs`.
        lengths: `(B,)`, the length of each context in a padded batch; a scalar for one context.

    Returns:
        `(V,)`, or `(B, V)` for a batch.

    Example:
        >>> weather = Params([0.5, 0.5], [[0.9, 0.1], [0.5, 0.5]])
        >>> print(next_probs(weather, [1, 1, 0]))
        [0.9 0.1]
    """
    context = _inputs.as_array("context", context)
    return _next_probs(*_accept(params, "context", context if context.ndim else context[None], lengths))


@compiled()
def _next_probs(params: Params, data: Data) -> Array:
    tree = as_tree(params)
    y, used, sound = data.unpack(params.num_symbols)
    width, ends = min(tree.depth, y.shape[1]), used.sum(1, keepdims=True)
    kept = jnp.minimum(ends, width)
    _, nodes = walk(tree.child, width, jnp.take_along_axis(y, ends - kept + jnp.arange(width), 1))
    probs = jax.vmap(tree.probs)(jnp.take_along_axis(nodes, kept - 1, 1)[:, 0])
    return data.unbatch(nan_unless(sound[:, None], jnp.where(kept > 0, probs, tree.initial_probs)))


@on_any_mesh
def sample(key: Array, params: Params, num_steps: int, *, num_sequences: int | None = None) -> Array:
    """Simulate the chain.

    Args:
        key: The random key.
        params: The chain.
        num_steps: The length `T`.
        num_sequences: If given, the size `B` of a leading batch axis.

    Returns:
        `(T,)` or `(B, T)` symbols, as int32.

    Example:
        >>> cycle = Params([0, 1, 0], [[0, 1, 0], [0, 0, 1], [1, 0, 0]])
        >>> print(sample(jax.random.key(0), cycle, 7))
        [1 2 0 1 2 0 1]
    """
    num_steps = _inputs.as_count("num_steps", num_steps)
    batch = None if num_sequences is None else _inputs.as_count("num_sequences", num_sequences)
    return _sample(key, accept_params(params), num_steps, batch)


@compiled("length", "batch")
def _sample(key: Array, params: Params, length: int, batch: int | None) -> Array:
    tree = as_tree(lax.stop_gradient(params))
    draw = tree.sampler()

    def step(suffixes: Array, inputs: tuple[Array, Any]) -> tuple[Array, Array]:
        """`suffixes[i]` is the node of the last `i + 1` symbols."""
        longest, noise = inputs
        symbol = draw(suffixes[longest], noise)
        return jnp.append(symbol + 1, tree.child(suffixes[:-1], symbol)), symbol

    def sequence(key: Array) -> Array:
        first_key, other_key = jax.random.split(key)
        first = pick(tree.initial_probs, jax.random.uniform(first_key, (), tree.initial_probs.dtype))
        inputs = jnp.minimum(jnp.arange(length - 1), tree.depth - 1), tree.noise(other_key, (length - 1,))
        return jnp.append(first, lax.scan(step, jnp.full(tree.depth, first + 1), inputs)[1])

    return sequence(key) if batch is None else jax.vmap(sequence)(jax.random.split(key, batch))
