"""Estimation from counts."""

import itertools
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._fitting import Fit, closed_form
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling_in_python
from jaxinfer._streams import Chunks
from jaxinfer._streams.summaries import on_host
from jaxinfer.distributions._discrete import as_pseudocount
from jaxinfer.markov._counting import Counts, count, count_tallied, tally
from jaxinfer.markov._inference import score
from jaxinfer.markov._params import Data, Params, SparseTransitions, nan_unless, num_contexts
from jaxinfer.markov._pieces import Pieces
from jaxinfer.markov._tree import histogram, walk

Start = Literal["pooled", "first"]

# By default a table is dense if it has no more entries than this, or than the data have symbols.
DENSE_ENTRIES = 2**20
# A dense table has an axis for each symbol of an n-gram, and int32 indices.
MOST_AXES, MOST_ENTRIES = 30, 2**30


@pooling_in_python
def fit(
    symbols: Any,
    num_symbols: int,
    *,
    order: int = 1,
    pseudocount: Any = 0.0,
    lengths: Any = None,
    start: Start = "pooled",
    sparse: bool | None = None,
) -> Fit[Params]:
    """Fit a chain by counting: `p(s | c) = (n(c, s) + a) / (n(c) + V a)`, for the pseudocount `a`.

    An unseen context is uniform. Without a pseudocount, an unseen symbol in a seen context is impossible.

    Args:
        symbols: `(T,)`, or a batch `(B, T)`, of whole numbers from 0 to `V - 1`. No n-gram crosses sequences.
            Or `Chunks` of either: successive pieces of one sequence, or batches `symbols` or `(symbols, lengths)`.
        num_symbols: `V`.
        order: The length of the context: 0 for independent symbols, 1 for bigrams, 2 for trigrams.
        pseudocount: Added to every count. It may be traced, and differentiated.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.
        start: What `initial_probs` and the contexts shorter than `order` are counted from. `"pooled"` uses every
            position, which suits text that may be cut anywhere. `"first"` uses the first symbols of each sequence,
            which is maximum likelihood, and suits many sequences with a real beginning.
        sparse: Whether to store only the n-grams seen, as a `SparseTransitions`. By default, when the
            `V ** (order + 1)` entries of a table exceed both `2 ** 20` and the size of `symbols`. Never at order 0.

    Returns:
        The fit. Its `loss` is the negative log-likelihood plus the penalty `-a Σ_c Σ_s log(V p(s | c))`, over contexts
        of every length, to which an unseen context adds nothing.

    Example:
        >>> print(fit([0, 0, 1, 0, 0, 0, 1, 1], 2).params.transition_matrix)
        [[0.6 0.4]
         [0.5 0.5]]
    """
    num_symbols, order = _inputs.as_count("num_symbols", num_symbols), _inputs.as_count("order", order, 0)
    if num_symbols >= MOST_ENTRIES:
        raise ValueError(f"num_symbols must be less than 2**30, but got {num_symbols}; number the symbols from 0")
    _inputs.check_option("start", start, get_args(Start))
    pseudocount = as_pseudocount(pseudocount)
    if isinstance(symbols, Chunks):
        return _fit_chunks(Pieces(symbols, lengths, num_symbols, order), pseudocount, start == "pooled", sparse)
    data = Data(*_sequences.as_symbol_sequences("symbols", symbols, num_symbols, lengths, missing=False))
    if not _is_sparse(sparse, num_symbols, order, data.sequences.size):
        return _fit_dense(data, pseudocount, num_symbols, order, start == "pooled")
    if _inputs.is_traced(data):
        return _fit_sparse_traced(data, pseudocount, num_symbols, order, start == "pooled")
    return _fit_sparse(data, pseudocount, num_symbols, order, start == "pooled")


def _is_sparse(sparse: bool | None, num_symbols: int, order: int, num_tokens: int) -> bool:
    if sparse not in (None, True, False):
        raise ValueError(f"sparse must be True, False or None, but got {sparse!r}")
    entries = num_symbols ** (order + 1) if order < MOST_AXES else MOST_ENTRIES
    if sparse is None:
        sparse = entries > max(DENSE_ENTRIES, min(num_tokens, MOST_ENTRIES - 1))
    if not sparse and entries >= MOST_ENTRIES:
        raise ValueError(f"sparse must not be False for a table of {num_symbols}**{order + 1} entries")
    return bool(sparse) and order > 0


def _checked(pseudocount: Array, sound: Array) -> Array:
    """NaN in place of the pseudocount if a traced argument is invalid, so that every result is NaN."""
    return nan_unless(sound.all() & (pseudocount >= 0) & jnp.isfinite(pseudocount), pseudocount)


def _estimate(counts: Array, totals: Array, pseudocount: Array, num_symbols: int) -> Array:
    # The pseudocount cancels in an unseen context, so any positive one serves there.
    added = jnp.where(totals > 0, pseudocount, nan_unless(~jnp.isnan(pseudocount), jnp.ones_like(pseudocount)))
    return (counts.astype(added.dtype) + added) / (totals.astype(added.dtype) + num_symbols * added)


def _penalty(counts: Array, totals: Array, pseudocount: Array, num_symbols: int) -> Array:
    """`-a Σ log(V p)`, from `V p = (1 + n(c, s) / a) / (1 + n(c) / (V a))`, in which zero counts vanish."""
    scale = 1 / jnp.maximum(pseudocount, jnp.finfo(pseudocount.dtype).tiny ** 0.5)
    contexts = jnp.log1p(totals.astype(scale.dtype) * (scale / num_symbols)).sum()
    return pseudocount * (num_symbols * contexts - jnp.log1p(counts.astype(scale.dtype) * scale).sum())


def _surprise(counts: Array, probs: Array) -> Array:
    return -(counts.astype(probs.dtype) * jnp.log(jnp.where(counts > 0, probs, 1))).sum()


def _fit_chunks(pieces: Pieces, pseudocount: Array, pooled: bool, sparse: bool | None) -> Fit[Params]:
    size, order = pieces.num_symbols, pieces.order
    if not _is_sparse(sparse, size, order, 0) or not _is_sparse(sparse, size, order, pieces.size()):
        scored = pieces.total(lambda data, _: on_host(_histogram(data, size, order)), np.negative)
        return _estimate_dense(scored.astype(pseudocount.dtype), pseudocount, order, pooled)
    windows, heads = pieces.total(
        lambda data, begins: tally(data, size, order, pooled, begins),
        lambda tallies: tuple(part._replace(counts=-part.counts) for part in tallies),
    )
    lengths = np.cumprod(heads.columns < size, 0).sum(0, dtype=np.int32)
    counts = count_tallied(windows, size, order, pooled)
    return _from_counts(counts, Data(heads.columns.T, lengths), heads.counts.astype(float), pseudocount, order)


@compiled("size", "order")
def _histogram(data: Data, size: int, order: int) -> Array:
    """How often each symbol is scored in each context."""
    y, used, _ = data.unpack(size)
    nodes = walk(lambda node, symbol: node * size + symbol + 1, order, y, unroll=True)[1]
    return histogram(nodes - 1, used, num_contexts(size, 1, order + 1)).reshape(-1, size)


@compiled("size", "order", "pooled")
def _fit_dense(data: Data, pseudocount: Array, size: int, order: int, pooled: bool) -> Fit[Params]:
    return _estimate_dense(_histogram(data, size, order), _checked(pseudocount, data.unpack(size)[2]), order, pooled)


@compiled("order", "pooled")
def _estimate_dense(scored: Array, pseudocount: Array, order: int, pooled: bool) -> Fit[Params]:
    counts, size = scored, scored.shape[1]
    edges = [num_contexts(size, 0, length - 1) for length in range(order + 2)]
    if pooled:
        # An n-gram either starts a sequence, or ends one that is a symbol longer.
        levels = [scored[first:stop] for first, stop in itertools.pairwise(edges)]
        for length in reversed(range(order)):
            levels[length] += levels[length + 1].reshape(size, -1, size).sum(0, dtype=scored.dtype)
        counts = jnp.concatenate(levels)
    totals = counts.sum(1, keepdims=True)
    rows = _estimate(counts, totals, pseudocount, size)
    params = Params(
        rows[0], rows[edges[-2] :].reshape((size,) * (order + 1)), rows[1 : edges[-2]] if order > 1 else None
    )
    return closed_form(params, _surprise(scored, rows) + _penalty(counts, totals, pseudocount, size))


def _fit_sparse(data: Data, pseudocount: Array, size: int, order: int, pooled: bool) -> Fit[Params]:
    xp: Any = jnp if _inputs.is_traced(data) else np
    heads = Data(data.sequences[..., :order], None if data.lengths is None else xp.minimum(data.lengths, order))
    return _from_counts(count(data, size, order, pooled), heads, None, pseudocount, order)


def _from_counts(counts: Counts, heads: Data, repeats: Any, pseudocount: Array, order: int) -> Fit[Params]:
    counts = _inputs.on_device(counts)
    result = _estimate_sparse(counts, heads, repeats, pseudocount, order)
    # The integers are joined to the result outside compiled code, which would copy them.
    table = result.params.transition_matrix.replace(starts=counts.starts, stops=counts.stops, symbols=counts.symbols)
    return result._replace(params=result.params.replace(transition_matrix=table))


@compiled("size", "order", "pooled")
def _fit_sparse_traced(data: Data, pseudocount: Array, size: int, order: int, pooled: bool) -> Fit[Params]:
    return _fit_sparse(data, _checked(pseudocount, data.unpack(size)[2]), size, order, pooled)


@compiled("order")
def _estimate_sparse(counts: Counts, heads: Data, repeats: Array | None, pseudocount: Array, order: int) -> Fit:
    """The fit, without the integers of its table. `heads` are the first `order` symbols, of so many `repeats` each."""
    size, total, pseudocount = len(counts.initial), counts.initial.sum(), _checked(pseudocount, jnp.bool_(True))
    probs = _estimate(counts.counts, counts.totals[counts.contexts], pseudocount, size)
    unseen_probs = _estimate(jnp.int32(0), counts.totals, pseudocount, size)
    table = SparseTransitions(counts.starts, counts.stops, counts.symbols, probs, unseen_probs, order)
    params = Params(_estimate(counts.initial, total, pseudocount, size), table)
    whole = jnp.where(jnp.arange(len(probs)) >= counts.first_whole, counts.counts, 0)
    loss = _surprise(whole, probs)
    loss -= score(params, heads, True) if repeats is None else repeats.astype(loss.dtype) @ score(params, heads, False)
    loss += _penalty(counts.initial, total, pseudocount, size) + _penalty(
        counts.counts, counts.totals, pseudocount, size
    )
    return closed_form(params.replace(transition_matrix=table.replace(starts=None, stops=None, symbols=None)), loss)
