"""The long-run law of a chain."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer.markov._params import Params, SparseTransitions, accept_params, nan_unless
from jaxinfer.markov._tree import Sparse, Tree, as_tree

# Chains with up to this many contexts are solved by elimination, which takes cubic time, and larger ones by iteration.
MOST_ELIMINATED = 4096
# The states that are eliminated between two matrix products.
BLOCK = 32
# An iteration ends when its change is `SETTLED` rounding errors, or has not halved in `PATIENCE` steps. It has failed
# if the change is then above `NOISE` rounding errors, or if two starts end more than `AGREED` of them apart.
SETTLED, NOISE, AGREED, PATIENCE = 2, 32, 512, 100


@on_any_mesh
def stationary_distribution(params: Params, *, joint: bool = False) -> Array:
    """The long-run frequency of each symbol: for order 1, the `π` with `π @ transition_matrix = π`.

    A periodic chain gives the average over its cycle. A reducible one has many stationary laws, and gives the one that
    it reaches from its start. Up to 4,096 contexts (`V ** order`), the method is that of Grassmann, Taksar and Heyman,
    an elimination without subtractions, so small entries and nearly reducible chains keep their relative accuracy.
    Larger chains are iterated, and must have one stationary law and halve their distance to it every 100 steps.

    Args:
        params: The chain.
        joint: Give the joint law of `order` consecutive symbols instead.

    Returns:
        `(V,)`, or with `joint` an axis of `V` for each symbol of context, oldest first.

    Raises:
        ValueError: If the iteration for a large chain does not settle. Under a trace the result is NaN.

    Example:
        >>> weather = Params([0.5, 0.5], [[0.9, 0.1], [0.5, 0.5]])
        >>> print("{:.4f} {:.4f}".format(*stationary_distribution(weather)))
        0.8333 0.1667
    """
    params = accept_params(params)
    if joint not in (True, False):
        raise ValueError(f"joint must be True or False, but got {joint!r}")
    contexts = params.num_symbols**params.order
    sparse = isinstance(params.transition_matrix, SparseTransitions)
    if joint and sparse and params.order > 1 and contexts > MOST_ELIMINATED:
        raise ValueError(f"joint must be False for a sparse chain with more than {MOST_ELIMINATED} contexts")
    result = _stationary(params, bool(joint))
    if _inputs.gave_nan(result, params):
        raise ValueError(
            f"params has over {MOST_ELIMINATED} contexts, so its stationary distribution is found by iteration, but "
            "the chain is reducible or mixes too slowly for that; a larger pseudocount makes it mix faster"
        )
    return result


@compiled("joint")
def _stationary(params: Params, joint: bool) -> Array:
    tree, size, order = as_tree(params), params.num_symbols, params.order
    if order == 0:
        return jnp.ones((), tree.initial_probs.dtype) if joint else tree.probs(jnp.int32(1))
    if size**order <= MOST_ELIMINATED:
        start, rows = _tabulate(tree, size)
        states = jnp.arange(len(rows))[:, None]
        matrix = jnp.zeros((len(rows),) * 2, rows.dtype).at[states, (states * size + jnp.arange(size)) % len(rows)]
        law = _eliminate(start, matrix.set(rows))
    elif isinstance(tree, Sparse):
        return _iterate_sparse(tree)
    else:
        law = _iterate_dense(*_tabulate(tree, size))
    return law.reshape((size,) * order) if joint else law.reshape(-1, size).sum(0)


def _tabulate(tree: Tree, size: int) -> tuple[Array, Array]:
    """The law of the first whole context, `(V ** order,)`, and the law after each, `(V ** order, V)`."""
    symbols = jnp.arange(size, dtype=jnp.int32)
    nodes, start = symbols + 1, tree.initial_probs
    for _ in range(tree.depth - 1):
        start = (start[:, None] * jax.vmap(tree.probs)(nodes)).ravel()
        nodes = tree.child(jnp.repeat(nodes, size), jnp.tile(symbols, len(nodes)))
    return start, jax.vmap(tree.probs)(nodes)


def _divide(x: Array, y: Array) -> Array:
    return x / jnp.where(y > 0, y, 1)


def _eliminate(start: Array, matrix: Array) -> Array:
    """The long-run average law of a first-order chain.

    Removing a state sends all that entered it to where it leads. A state that leads nowhere else is the last of a
    closed class, and stays. The start is one more row, which thus ends as the chance of reaching each class.
    """
    count = len(start)
    block = min(BLOCK, count)
    size = math.ceil(count / block) * block
    matrix = jnp.pad(matrix, [(0, size - count)] * 2)
    matrix, states = jnp.concatenate([matrix, jnp.pad(start, (0, size - count))[None]]), jnp.arange(size)

    @jax.checkpoint
    def remove_block(carry: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        matrix, kept = carry

        def remove(panels: tuple[Array, Array, Array], i: Array) -> tuple[tuple[Array, Array, Array], Any]:
            rows, columns, kept = panels
            others = states != first + i
            exits = jnp.where(kept & others, rows[i], 0)
            outflow, entries = exits.sum(), columns[i]
            exits = jnp.where(outflow > 0, _divide(exits, outflow), 0)
            rows += lax.dynamic_slice_in_dim(entries, first, block)[:, None] * exits
            columns += lax.dynamic_slice_in_dim(exits, first, block)[:, None] * entries
            return (rows, columns, kept & (others | (outflow == 0))), (entries, exits, outflow)

        rows, columns = (lax.dynamic_slice_in_dim(matrix, first, block, axis) for axis in (0, 1))
        (_, _, kept), (entries, exits, outflows) = lax.scan(remove, (rows, columns.T, kept), jnp.arange(block))
        return (matrix + entries.T @ exits, kept), (entries[:, :-1], outflows)

    (matrix, kept), steps = lax.scan(remove_block, (matrix, jnp.ones(size, bool)), states[::block])

    def restore(carry: tuple[Array, Array], step: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        """Balance a state's inflow with its outflow. Each class keeps a sum of one, so nothing overflows."""
        (law, classes), (state, entries, outflow) = carry, step
        flows = jnp.where(kept[state], 0, law * entries)
        inflow, home = flows.sum(), classes[flows.argmax()]
        shared = jnp.where((classes == home) & (inflow > 0), law * _divide(outflow, inflow + outflow), law)
        joins = (states == state) & ~kept[state]
        return (jnp.where(joins, _divide(inflow, inflow + outflow), shared), jnp.where(joins, home, classes)), None

    steps = (states, steps[0].reshape(size, size), steps[1].ravel())
    (law, classes), _ = lax.scan(restore, (kept.astype(start.dtype), states), steps, reverse=True)
    law = (law * matrix[-1, classes])[:count]
    return law / law.sum()


def _settle(step: Callable[[Array], Array], x: Array) -> Array:
    """The fixed point of `step` from `x`, or NaN. Each step goes part of the way, so that cycles die out."""
    eps = jnp.finfo(x.dtype).eps

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        x, _, record, waited = state
        change = step(x) - x
        x += 0.75 * change
        errors = _divide(jnp.abs(change).sum(), jnp.abs(x).sum()) / eps
        halved = errors < record / 2
        return x, errors, jnp.where(halved, errors, record), jnp.where(halved, 0, waited + 1)

    endless = jnp.full((), jnp.inf, x.dtype)
    x, errors, _, _ = lax.while_loop(
        lambda state: (state[1] > SETTLED) & (state[3] < PATIENCE), advance, (x, endless, endless, jnp.int32(0))
    )
    return nan_unless(errors <= NOISE, x)


def _fixed_point(step: Callable[[Array], Array], guesses: Array) -> Array:
    """The point that `step` leads both guesses to, or NaN if it keeps them apart. It is differentiated implicitly."""

    def solve(residual: Callable[[Array], Array], guess: Array) -> Array:
        first, second = lax.map(lambda x: _settle(lambda x: x + residual(x), x), guesses)
        agreed = jnp.abs(first - second).sum() <= AGREED * jnp.finfo(guess.dtype).eps * first.sum()
        return nan_unless(agreed, jnp.maximum(first, 0))

    def series(linear: Callable[[Array], Array], b: Array) -> Array:
        return _settle(lambda x: x + linear(x) - b, -b)

    def tangent_solve(linear: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(linear, b, series, series)

    return lax.custom_root(lambda x: step(x) - x, guesses[0], solve, tangent_solve)


def _peaks(allowed: Array, dtype: Any) -> Array:
    """An irregular law on a few of the `allowed` states. It weighs any set of states unlike the uniform law."""
    heights = jnp.where(allowed, jax.random.uniform(jax.random.key(0), allowed.shape, dtype), 0)
    heights = _divide(heights, heights.max()) ** jnp.maximum(allowed.sum().astype(dtype) / 16, 1)
    return _divide(heights, heights.sum())


def _iterate_dense(start: Array, rows: Array) -> Array:
    def step(law: Array) -> Array:
        law = (law[:, None] * rows).reshape(rows.shape[1], -1).sum(0)
        return law / law.sum()

    irregular = (start + _peaks(jnp.ones(len(rows), bool), rows.dtype)) / 2
    return _fixed_point(step, jnp.stack([jnp.full_like(start, 1 / len(start)), irregular]))


def _segment_sum(x: Array, segments: Array) -> Array:
    """Sums that are free of the drift of a running sum: the terms' leading bits add exactly, and the rest are tiny."""

    def add(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, segments, len(x))

    limits, values = jnp.finfo(x.dtype), lax.stop_gradient(x)
    bounds = jnp.maximum(4 * limits.eps * add(jnp.abs(values)), limits.tiny)
    units = (bounds.view(f"int{limits.bits}") >> limits.nmant << limits.nmant).view(x.dtype)[segments]  # powers of two
    leading = jnp.round(values / units) * units
    return add(leading) + add(x - leading)


def _iterate_sparse(tree: Sparse) -> Array:
    """Iterate the chance that the history ends with each stored context, of any length. Node 0 is the empty one."""
    table, size = tree.table, len(tree.initial_probs)
    contexts, entries = (jnp.arange(len(x), dtype=jnp.int32) for x in (table.starts, table.symbols))
    firsts = jnp.where(table.starts < table.stops, table.starts, len(entries))
    owners = lax.cummax(jnp.zeros_like(entries).at[firsts].set(contexts, mode="drop"))
    by_entry = (table.symbols < size, owners, table.symbols, table.probs - table.unseen_probs[owners])
    to_nodes = (1 + size, max(len(contexts) - 1 - size - len(entries), 0))
    real, parents, symbols, excess = (jnp.pad(x, to_nodes) for x in by_entry)

    # The link of an n-gram is the node that is left without its oldest symbol, which was seen too.
    def lengthen(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        links, lengths = state
        longer = jnp.where(parents <= size, symbols + 1, tree.child(links[parents], symbols))
        return jnp.where(real, longer, 0), jnp.where(real, lengths[parents] + 1, lengths)

    singles = jnp.zeros_like(parents).at[1 : 1 + size].set(1)
    links, lengths = lax.fori_loop(0, tree.depth, lengthen, (jnp.zeros_like(parents), singles))
    stored = (lengths[: len(contexts)] > 0) & (lengths[: len(contexts)] <= tree.depth)

    def by_suffix(x: Array, length: int) -> Array:
        """For every node, the sum of `x` over the nodes of `length` symbols that end with it."""

        def shorten(i: Array, x: Array) -> Array:
            return x + _segment_sum(jnp.where(lengths[: len(x)] == length - i, x, 0), links[: len(x)])

        return lax.fori_loop(0, tree.depth, shorten, jnp.where(lengths[: len(x)] == length, x, 0))

    def step(law: Array) -> Array:
        law = law.at[0].set(law[1 : 1 + size].sum())
        floors = law / size + by_suffix(law * (table.unseen_probs - 1 / size), tree.depth)
        law = by_suffix(law[parents] * excess, tree.depth + 1)[: len(law)] + floors[parents[: len(law)]]
        return jnp.where(stored, law, 0) / law[1 : 1 + size].sum()

    # One guess is spread over all contexts, which are mostly unseen, and the other starts among those seen.
    uniform = jnp.where(singles[: len(contexts)] > 0, 1 / size, 0).astype(excess.dtype)
    seen = by_suffix(_peaks(lengths[: len(contexts)] == tree.depth, excess.dtype), tree.depth)
    guesses = jnp.stack([uniform, jnp.where(seen.any(), jnp.where(stored, seen, 0), uniform)])
    return _fixed_point(step, guesses)[1 : 1 + size]
