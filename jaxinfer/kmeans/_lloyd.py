"""Lloyd's step, for the iteration driver."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import nearest, small
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._tables import Table
from jaxinfer.kmeans._inference import Params


def _relocate(centers: Array, empty: Array, table: Table) -> tuple[Array, Array]:
    """Move each empty centre in turn to the row that is then farthest from all others; and what that gains."""
    fixed, x = lax.stop_gradient((jnp.where(empty[:, None], centers[jnp.argmin(empty)], centers), table.x))
    blocks, weights = nearest.blocks(x, centers), 1 if table.weights is None else table.weights
    before = blocks.each(lambda x: nearest.distances(x.T, fixed.T).min(0), x) * (weights > 0)

    def place(squares: Array, wanted: Array) -> tuple[Array, Array]:
        def move() -> tuple[Array, Array]:
            row = jnp.argmax(squares).astype(jnp.int32)
            closer = jnp.minimum(squares, blocks.each(lambda block: ((block - x[row]) ** 2).sum(1), x))
            return closer, jnp.where(squares[row] > 0, row, -1)

        return lax.cond(wanted, move, lambda: (squares, jnp.int32(-1)))

    after, rows = lax.scan(place, before, empty)
    return jnp.where(rows[:, None] < 0, centers, table.x[rows]), lax.stop_gradient((weights * (before - after)).sum())


@dataclasses.dataclass(frozen=True)
class Step:
    """Sums are of the differences from the old centres, which keep the digits that the rows' own sums would lose."""

    frozen: bool = False

    def __call__(self, params: Params, table: Table) -> Update:
        centers, label = params.centers, nearest.labeller(params.centers)

        def block(weights: Array, x: Array) -> tuple[Array, Array, Array]:
            labels = label(x)
            errors = small.stored(x - nearest.take(centers, labels))
            weighted = small.stored(errors * weights[:, None])
            counts, sums = (nearest.tally(values, labels, len(centers)) for values in (weights, weighted))
            return (weighted.ravel() * errors.ravel()).sum(), counts, sums

        loss, counts, sums = nearest.blocks(table.x, centers).sum(block, table.checked_weights, table.x)
        loss += 0 * centers.sum()
        if self.frozen:
            return Update(loss, params, jnp.zeros_like(loss), jnp.int32(0), True)
        means = centers + sums * reciprocal(counts, counts > 0)[:, None]
        gain = lax.stop_gradient(small.dot(counts, (means - centers) ** 2).sum())
        means, more = lax.cond(
            everywhere(counts != 0), lambda: (means, jnp.zeros_like(gain)), lambda: _relocate(means, counts == 0, table)
        )
        return Update(loss, Params(means), gain + more, jnp.int32(0), gain + more <= jnp.finfo(loss.dtype).eps * loss)
