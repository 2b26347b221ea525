"""Choosing a path from its end: each state is the best one given its own scores and the state after it."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import small
from jaxinfer._numerics.arithmetic import Best, is_tiny
from jaxinfer._numerics.chunks import Sweep
from jaxinfer._numerics.loops import Outputs
from jaxinfer._sequences import Method
from jaxinfer.hmm import _engine, _passes
from jaxinfer.hmm._passes import Chain, Step, Way

# Up to this many states, comparing with each one is faster than a gather.
FEW_STATES = 16


def _choose(later: Array, now: Step) -> tuple[Array, Array]:
    matrix = now.matrix.score  # [to, from]
    states, lanes = now.table.shape
    if later.ndim == 1 and states <= FEW_STATES and not is_tiny(states, 8 * lanes):
        index = jnp.arange(states, dtype=jnp.int32)
        moves = small.reduce_terms(jnp.add, lambda i, row: jnp.where(later == i, row, 0), index, matrix)
    else:
        moves = jnp.moveaxis(matrix.at[later, :, jnp.arange(matrix.shape[-1])].get(mode="clip"), -1, -2)
    scores = small.stored(now.table + jnp.where(now.linked, moves, 0))
    return (small.first_largest(jnp.moveaxis(scores, -2, 0)),) * 2


def _backtrack(way: Way, steps: Step) -> tuple[Array, Array]:
    """The folded path for the scores in `steps.table`, and whether it is right."""
    layout, states = way.layout, steps.table.shape[1]

    def record(tally: Any, state: Array, now: Step) -> tuple[Any, Array]:
        return tally, jnp.where(now.active, state, -1)

    steps = steps._replace(restart=None)
    sweep = Sweep(_choose, record, steps, jnp.zeros(layout.lanes, jnp.int32), None, True)
    if way.speculative:
        return sweep.speculate(layout, lambda a, b: (a == b).all(), lambda _: jnp.bool_(True))[1:]
    start = sweep.guess
    if layout.chunks > 1:
        identity = lax.broadcasted_iota(jnp.int32, (states, layout.lanes), 0)
        start = sweep.starts(layout, identity, lambda first, then: jnp.take_along_axis(then, first, 0))
    return sweep.run(start, fuse=is_tiny(states, layout.lanes))[1], jnp.bool_(True)


def _attempt(chain: Chain, maximize: bool, way: Way) -> tuple[Array, Callable[[], Outputs]]:
    onward, back = _passes.fold(chain, way)
    exact = jnp.bool_(True)
    outputs: Outputs = {}
    if maximize:
        outputs, exact = _passes.forward(chain, way, onward, frozenset({"log_filtered"}))
        back = back._replace(table=outputs.pop("log_filtered"))
    outputs["states"], also = _backtrack(way, back)
    return exact & also, lambda: {name: way.layout.unfold(x) for name, x in outputs.items()}


def _path(maximize: bool, method: Method, chain: Chain) -> Outputs:
    speculative, sure = _engine.layouts(chain, method)
    ways = ([Way(Best, speculative, True)] if speculative else []) + [Way(Best, sure)]
    return _engine.first_exact([functools.partial(_attempt, chain, maximize, way) for way in ways])


def path(chain: Chain, method: Method, *, maximize: bool) -> Array:
    """The `(B, T)` states, with -1 past each length.

    With `maximize`, the path is the most probable one of the chain. Without, the table holds the scores themselves.
    """
    return _engine.in_blocks(functools.partial(_path, maximize, method), lax.stop_gradient(chain))["states"]
