"""A chain as a tree of n-grams, whether it is stored densely or sparsely.

A node is an integer that stands for an n-gram; node `1 + s` is the symbol `s`. All that the verbs need of the storage
is the child of a node and the law that follows it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import draws
from jaxinfer.distributions._discrete import pick, search, thresholds
from jaxinfer.markov._params import Params, SparseTransitions, num_contexts

# A draw from a sparse context reads this many entries at a time.
CHUNK = 128


class Factors(NamedTuple):
    """Some of the factors of a probability: `probs[indices]`, where `present`."""

    probs: Array
    indices: Array  # (B, T)
    present: Array  # (B, T)


class Dense(NamedTuple):
    """The complete tree. Node 0 is the empty context, and the law after node `i` is row `i`."""

    rows: Array
    depth: int  # the length of the longest context

    @property
    def initial_probs(self) -> Array:
        return self.rows[0]

    def child(self, node: Array, symbol: Array) -> Array:
        return self._row(node) * self.rows.shape[1] + symbol + 1

    def probs(self, context: Array) -> Array:
        return self.rows[self._row(context)]

    def factors(self, y: Array, used: Array) -> list[Factors]:
        return [Factors(self.rows.ravel(), walk(self.child, self.depth, y, unroll=True)[1] - 1, used)]

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return draws.uniform(key, shape, self.rows.dtype)

    def sampler(self) -> Callable[[Array, Any], Array]:
        """From a context and `noise` to the next symbol."""
        limits = thresholds(self.rows)
        return lambda context, noise: search(limits, self._row(context), noise)

    def _row(self, node: Array) -> Array:
        return jnp.minimum(node, len(self.rows) - 1)  # at order 0, all contexts but the empty one share the last row


class Sparse(NamedTuple):
    """The tree of the n-grams seen. Node 0 stands for all others."""

    initial_probs: Array
    table: SparseTransitions
    depth: int

    def child(self, node: Array, symbol: Array) -> Array:
        start, stop = _take(self.table.starts, node), _take(self.table.stops, node)
        num_halvings = 32 - lax.clz(jnp.maximum((stop - start).max(initial=0) - 1, 0))

        def halve(i: Array, entry: Array) -> Array:
            probe = jnp.minimum(entry + (1 << (num_halvings - 1 - i)), stop - 1)
            return jnp.where(_take(self.table.symbols, probe) <= symbol, probe, entry)

        entry = lax.fori_loop(jnp.int32(0), num_halvings, halve, start)
        found = (start < stop) & (_take(self.table.symbols, entry) == symbol)
        return jnp.where(found, entry + len(self.initial_probs) + 1, 0)

    def probs(self, context: Array) -> Array:
        size = len(self.initial_probs)
        entries, present = self._entries(context, self.table.starts[context], min(size, len(self.table.probs)))
        symbols = jnp.where(present, self.table.symbols[entries], size)
        return jnp.full(size, self.table.unseen_probs[context]).at[symbols].set(self.table.probs[entries], mode="drop")

    def factors(self, y: Array, used: Array) -> list[Factors]:
        context, node = walk(self.child, self.depth, y)
        entry = node - len(self.initial_probs) - 1
        return [
            Factors(self.initial_probs, y[:, :1], used[:, :1]),
            Factors(self.table.probs, entry, used & (entry >= 0)),
            Factors(self.table.unseen_probs, context, used & (node == 0)),
        ]

    def noise(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        first, second = jax.random.split(key)
        uniforms = draws.uniform(first, (*shape, 2), self.initial_probs.dtype)
        return uniforms, jax.random.randint(second, shape, 0, len(self.initial_probs), jnp.int32)

    def sampler(self) -> Callable[[Array, Any], Array]:
        return self._draw

    def _draw(self, context: Array, noise: tuple[Array, Array]) -> Array:
        """The law is a uniform floor plus an excess on the entries: choose the floor or a chunk, then within it."""
        (outer, inner), any_symbol = noise
        floor = self.table.unseen_probs[context]

        def excess(start: Array) -> Array:
            entries, present = self._entries(context, start, CHUNK)
            return jnp.where(present, self.table.probs[entries] - floor, 0)

        def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start, chosen, left = state
            mass = excess(start).sum()
            return start + CHUNK, jnp.where(mass > 0, start, chosen), left - mass

        state = (self.table.starts[context], jnp.int32(-1), outer - len(self.initial_probs) * floor)
        _, chosen, _ = lax.while_loop(lambda s: (s[0] < self.table.stops[context]) & (s[2] >= 0), advance, state)
        return jnp.where(chosen < 0, any_symbol, self.table.symbols[chosen + pick(excess(chosen), inner)])

    def _entries(self, context: Array, start: Array, count: int) -> tuple[Array, Array]:
        entries = start + jnp.arange(count, dtype=jnp.int32)
        return entries, entries < self.table.stops[context]


Tree = Dense | Sparse


def _take(x: Array, index: Array) -> Array:
    """`x[index]`, without the pass over `index` that makes negative ones count from the end."""
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def as_tree(params: Params) -> Tree:
    table, initial, size, order = params.transition_matrix, params.initial_probs, params.num_symbols, params.order
    if isinstance(table, SparseTransitions):
        return Sparse(initial, table, order)
    shorter = params.start_matrix
    if shorter is None:
        shorter = jnp.broadcast_to(initial, (num_contexts(size, 1, order - 1), size))
    return Dense(jnp.concatenate([initial[None], shorter, table.reshape(-1, size)]), max(order, 1))


def walk(child: Callable[[Array, Array], Array], depth: int, y: Array, unroll: bool = False) -> tuple[Array, Array]:
    """For each step of `(B, T)` symbols, the node of the up to `depth` symbols before it, and that with its own."""

    def deepen(length: Array, nodes: tuple[Array, Array]) -> tuple[Array, Array]:
        context, reaches = jnp.pad(nodes[1][:, :-1], [(0, 0), (1, 0)]), jnp.arange(y.shape[1]) >= length
        return jnp.where(reaches, context, nodes[0]), jnp.where(reaches, child(context, y), nodes[1])

    return lax.fori_loop(1, min(depth + 1, y.shape[1]), deepen, (jnp.zeros_like(y), y + 1), unroll=unroll)


def histogram(index: Array, present: Array, size: int) -> Array:
    """How often each of `size` values is `present` in `index`. Integers, because a float32 count stops at 2**24."""
    return jnp.zeros(size, jnp.int32).at[jnp.where(present, index, size).ravel()].add(1, mode="drop")
