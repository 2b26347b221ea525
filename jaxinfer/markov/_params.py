"""The parameters of a chain, and the checks of parameters and data at the public boundary."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _charts, _inputs, _sequences
from jaxinfer.constraints import Replaceable, declared, field, nonnegative, parameters, simplex


@parameters
class SparseTransitions(Replaceable):
    """The transitions after contexts of every length up to `order`, as a tree of the n-grams that `fit` saw.

    Node 0 stands for every unseen context, node `1 + s` is the symbol `s`, and node `1 + V + e` is entry `e`: its
    context followed by `symbols[e]`. The arrays end in padding, which no context points to.

    Attributes:
        starts: `(C,)` integers. Context `c` has the entries from `starts[c]` up to `stops[c]`.
        stops: `(C,)` integers.
        symbols: `(E,)` integers, the last symbol of each entry. They increase within a context.
        probs: `(E,)`, the probability of that symbol in its context.
        unseen_probs: `(C,)`, the probability of each symbol that has no entry in the context.
        order: The length of the longest contexts. Static.
    """

    starts: Array
    stops: Array
    symbols: Array
    probs: Array = field(constraint=nonnegative)
    unseen_probs: Array = field(constraint=nonnegative)
    order: int = field(static=True)

    def _structure(self) -> dict[str, _charts.Chart | str]:
        return dict.fromkeys(
            (name for name, _, _ in declared(self)),
            "it is a part of sparse transitions, which only markov.fit estimates",
        )


@parameters
class Params(Replaceable):
    """A Markov chain over `V` symbols.

    Attributes:
        initial_probs: `(V,)`, the law of the first symbol.
        transition_matrix: `[from, to]`, with one axis per symbol of context, oldest first: `(V, V)` for order 1,
            `(V, V, V)` for order 2, and `(V,)` for order 0. A large fitted chain has a `SparseTransitions` instead.
        start_matrix: `(V + V**2 + ... + V**(order - 1), V)`, for the symbols that have less than a whole context: a
            row for each context of one symbol, then for each of two, and so on. With `None` they follow
            `initial_probs`, unless the transitions are sparse, which hold these contexts too.

    Example:
        >>> weather = Params([0.5, 0.5], [[0.9, 0.1], [0.5, 0.5]])
        >>> weather.order, weather.num_symbols
        (1, 2)
    """

    initial_probs: Array = field(constraint=simplex)
    transition_matrix: Array | SparseTransitions = field(constraint=simplex)
    start_matrix: Array | None = field(constraint=simplex, default=None)

    @property
    def num_symbols(self) -> int:
        """`V`."""
        return _inputs.as_array("initial_probs", self.initial_probs).shape[-1]

    @property
    def order(self) -> int:
        """The length of a whole context."""
        if isinstance(self.transition_matrix, SparseTransitions):
            return self.transition_matrix.order
        batch_axes = _inputs.as_array("initial_probs", self.initial_probs).ndim - 1
        return _inputs.as_array("transition_matrix", self.transition_matrix).ndim - 1 - batch_axes


class Data(NamedTuple):
    """Checked symbols."""

    sequences: Any  # (T,) or (B, T); a traced value that is no symbol is at least V
    lengths: Any  # (B,), or None

    def unpack(self, num_symbols: int) -> tuple[Array, Array, Array]:
        """The `(B, T)` symbols, all in range; whether each step is in use; and whether each sequence is sound."""
        y = jnp.atleast_2d(self.sequences)
        lengths = jnp.full(len(y), y.shape[1]) if self.lengths is None else self.lengths
        used = jnp.arange(y.shape[1]) < lengths[:, None]
        sound = (jnp.where(used, y, 0).max(1) < num_symbols) & (lengths >= 0) & (lengths <= y.shape[1])
        return jnp.minimum(y, num_symbols - 1), used, sound

    def unbatch(self, result: Array) -> Array:
        return _sequences.unbatch(result, self.sequences.ndim == 2)


def nan_unless(sound: Array, x: Array) -> Array:
    """`x`, with NaN values and derivatives where `sound` is false."""
    return x * jnp.where(sound, 1, jnp.nan).astype(x.dtype)


def num_contexts(num_symbols: int, shortest: int, longest: int) -> int:
    return sum(num_symbols**length for length in range(shortest, longest + 1))


def convert(params: Params) -> Params:
    """Bring the probabilities to one dtype, and check their shapes."""
    _inputs.check_type(params, Params)
    table = params.transition_matrix
    if isinstance(table, SparseTransitions):
        if params.start_matrix is not None:
            raise ValueError("start_matrix must be None beside sparse transitions, which hold the short contexts too")
        floats = {"initial_probs": params.initial_probs, "probs": table.probs, "unseen_probs": table.unseen_probs}
        floats = _inputs.as_floats(floats)
        params = Params(floats.pop("initial_probs"), table.replace(**floats))
    else:
        params = Params(**_inputs.as_floats(vars(params)))
    if (initial := _inputs.as_array("initial_probs", params.initial_probs)).ndim != 1 or initial.size == 0:
        raise ValueError(f"initial_probs must have shape (V,), but got {initial.shape}; batch parameters with jax.vmap")
    size, table = len(initial), params.transition_matrix
    if isinstance(table, SparseTransitions):
        for name, like in (("starts", table.unseen_probs), ("stops", table.unseen_probs), ("symbols", table.probs)):
            _inputs.check_shape(f"transition_matrix.{name}", getattr(table, name), (like.size,))
        return params
    hint = f"; it has an axis of the {size} symbols for each symbol of context, and one for the next symbol"
    _inputs.check_shape("transition_matrix", table, (size,) * max(params.order + 1, 1), hint=hint)
    if params.start_matrix is not None:
        shape = (num_contexts(size, 1, params.order - 1), size)
        _inputs.check_shape("start_matrix", params.start_matrix, shape, hint=f", at order {params.order}")
    return params


def accept_params(params: Params) -> Params:
    """Convert and check the parameters of a public function.

    Sparse transitions come from `fit`, and their values are not read: that would cost far more than most calls.
    """
    params = convert(params)
    for name, value in vars(params).items():
        if value is not None and not isinstance(value, SparseTransitions):
            simplex.check(name, value)
    return params


def accept_data(name: str, value: Any, num_symbols: int, lengths: Any) -> Data:
    """Convert and check sequences. Those of no steps come back as one step of padding."""
    x = _inputs.as_array(name, value)
    if x.ndim in (1, 2) and x.shape[-1] == 0:
        _sequences.as_lengths(lengths, x, symbols=True)
        x, lengths = np.zeros((*x.shape[:-1], 1), np.int32), np.zeros(x.shape[:-1], np.int32)
    return Data(*_sequences.as_symbol_sequences(name, x, num_symbols, lengths, missing=False))


def num_params(params: Params) -> int:
    """The number of free parameters: `V - 1` for each context that has a law of its own, seen or not.

    Example:
        >>> num_params(Params([0.5, 0.5], [[0.9, 0.1], [0.5, 0.5]]))
        3
    """
    params = convert(params)
    size, order = params.num_symbols, params.order
    has_starts = params.start_matrix is not None or isinstance(params.transition_matrix, SparseTransitions)
    return (size - 1) * (1 + num_contexts(size, 1 if has_starts else max(order, 1), order))
