"""Lloyd's step, for the iteration driver."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import nearest, small
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._streams import Stream, fold, repeat, when
from jaxinfer._tables import Table
from jaxinfer.kmeans._inference import Params


class _Farthest(NamedTuple):
    square: Array  # its distance from the nearest centre
    row: Array
    weight: Array

    def merge(self, other: "_Farthest") -> "_Farthest":
        return other if other.square > self.square else self


@compiled()
def _farthest(centers: Array, empty: Array, table: Table) -> _Farthest:
    """The row that is farthest from the centres that are not `empty`."""
    fixed, x = lax.stop_gradient((jnp.where(empty[:, None], centers[jnp.argmin(empty)], centers), table.x))
    weights = jnp.ones_like(x[:, 0]) if table.weights is None else table.weights
    squares = nearest.blocks(x, centers).each(lambda x: nearest.distances(x.T, fixed.T).min(0), x) * (weights > 0)
    # A mask picks the row, because an index would gather sharded data.
    index = jnp.arange(len(x))
    chosen = index == jnp.where(squares == squares.max(), index, len(x)).min()
    return _Farthest(squares.max(), jnp.where(chosen[:, None], table.x, 0).sum(0), jnp.where(chosen, weights, 0).sum())


def _relocate(update: Update, empty: Array, data: Table | Stream) -> Update:
    """Move each empty centre in turn to the row that is then farthest from all others."""

    def place(index: Array, state: tuple[Update, Array]) -> tuple[Update, Array]:
        update, empty = state

        def move() -> tuple[Update, Array]:
            found = fold(functools.partial(_farthest, update.params.centers, empty), data)
            moves = (jnp.arange(len(empty)) == index) & empty & (found.square > 0)
            centers = jnp.where(moves[:, None], found.row, update.params.centers)
            gain = update.gain + jnp.where(moves.any(), lax.stop_gradient(found.square * found.weight), 0)
            final = update.final & ~moves.any()
            return update._replace(params=Params(centers), gain=gain, final=final), empty & ~moves

        return when(~empty[index], lambda: state, move)

    return repeat(data, place, (update, empty), len(empty))[0]


@compiled()
def _sums(centers: Array, table: Table) -> tuple[Array, Array, Array]:
    """Of the differences from the centres, which keep the digits that the rows' own sums would lose."""
    label = nearest.labeller(centers)

    def block(weights: Array, x: Array) -> tuple[Array, Array, Array]:
        labels = label(x)
        errors = small.stored(x - nearest.take(centers, labels))
        weighted = small.stored(errors * weights[:, None])
        counts, sums = (nearest.tally(values, labels, len(centers)) for values in (weights, weighted))
        return (weighted.ravel() * errors.ravel()).sum(), counts, sums

    loss, counts, sums = nearest.blocks(table.x, centers).sum(block, table.checked_weights, table.x)
    return loss + 0 * centers.sum(), counts, sums


@compiled()
def _move(centers: Array, loss: Array, counts: Array, sums: Array) -> Update:
    means = centers + sums * reciprocal(counts, counts > 0)[:, None]
    gain = lax.stop_gradient(small.dot(counts, (means - centers) ** 2).sum())
    return Update(loss, Params(means), gain, jnp.int32(0), gain <= jnp.finfo(loss.dtype).eps * loss)


@dataclasses.dataclass(frozen=True)
class Step:
    frozen: bool = False

    def __call__(self, params: Params, data: Table | Stream) -> Update:
        loss, counts, sums = fold(functools.partial(_sums, params.centers), data)
        if self.frozen:
            return Update(loss, params, jnp.zeros_like(loss), jnp.int32(0), True)
        update = _move(params.centers, loss, counts, sums)
        return when(counts != 0, lambda: update, lambda: _relocate(update, counts == 0, data))
