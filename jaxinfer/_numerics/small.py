"""Algebra on many small matrices at once.

A matrix has shape `(rows, columns, *lanes)`, and a vector is a matrix of one column. The lanes hold independent
problems and broadcast. They come last so that each entry is one contiguous run for SIMD units and GPU threads, and
no library is ever called on a tiny matrix.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxinfer._numerics import device
from jaxinfer._numerics.implicit import with_derivatives

# A product whose sides are at most this long, or twice it on one side, compiles to plain loops.
SMALL = 24
# Up to this many entries in its matrix, `rows_times` is two to ten times as fast as a library.
WRITTEN_OUT = 200


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum(x: Array, axis: int) -> Array:
    # XLA:CPU hands a sum that it recognises to a library, which is slower here and cannot run in a fused loop.
    return lax.reduce(x, np.zeros((), x.dtype), lambda a, b: b - (-a), (axis,))


_sum.defjvp(lambda axis, x, dx: (_sum(x[0], axis), dx[0].sum(axis)))


def stored(x: Array) -> Array:
    """`x`, computed once, where XLA might repeat the work inside each consumer; on the CPU, in row-major order."""
    return lax.optimization_barrier(with_layout_constraint(x, Layout(tuple(range(x.ndim)))) if device.is_cpu() else x)


def sum_along(x: Array, axis: int) -> Array:
    """The sum along a short axis, which is kept."""
    return jnp.expand_dims(_sum(x, axis % x.ndim), axis)


def max_along(x: Array, axis: int) -> Array:
    """The same for the maximum of constants without NaN."""
    x, lowest = lax.stop_gradient(x), np.array(-np.inf, x.dtype)
    return jnp.expand_dims(lax.reduce(x, lowest, larger, (axis % x.ndim,)), axis)


def first_largest(x: Array) -> Array:
    """`argmax` along the first axis, as two plain reductions, which XLA vectorises."""
    index = lax.broadcasted_iota(np.int32, (len(x),) + (1,) * (x.ndim - 1), 0)
    top = reduce_terms(larger, lambda row: row, x)
    return reduce_terms(jnp.minimum, lambda row, i: jnp.where(row == top, i, len(x) - 1), x, index)


def larger(a: Array, b: Array) -> Array:
    """`jnp.maximum` without its costly care for NaN."""
    return lax.select(a > b, a, b)


def reduce_terms[Term](
    combine: Callable[[Term, Term], Term], term: Callable[..., Term], *operands: Array, size: int = 8
) -> Term:
    """Combine `term(*rows)` over the rows of the operands.

    XLA vectorises a reduction across lanes only if it is short and its terms are simple, so they are written out,
    `size` at a time.
    """

    def group(start: Array | int, count: int) -> Term:
        rows = [lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False) for x in operands]
        return functools.reduce(combine, [term(*(x[i] for x in rows)) for i in range(count)])

    if len(operands[0]) <= 2 * size:
        return group(0, len(operands[0]))
    groups, extra = divmod(len(operands[0]) - 1, size)
    return lax.fori_loop(
        0, groups, lambda i, rest: combine(rest, group(i * size + extra + 1, size)), group(0, extra + 1)
    )


def row_sums(a: Array) -> Array:
    """The sum of each row, `(rows, *lanes)`."""
    return _sum(a, 1)


@jax.jit
def matmul(a: Array, b: Array) -> Array:
    """The matrix product in each lane."""
    _, middle, longest = sorted((a.shape[0], *b.shape[:2]))
    if middle > SMALL or longest > 2 * SMALL:
        return jnp.einsum("ik...,kj...->ij...", a, b, precision="highest")
    return row_sums(a[:, :, None] * b[None])


def dot(a: Array, b: Array) -> Array:
    """`a @ b` where one side may be a single row or column.

    The CPU has only full precision, but if JAX 0.12 is asked for that, it multiplies by a vector five times as slowly.
    """
    cpu, others = (functools.partial(jnp.matmul, precision=precision) for precision in ("default", "highest"))
    return lax.platform_dependent(a, b, cpu=cpu, default=others)


def rows_times(x: Array, matrix: Array, center: Array | None = None) -> Array:
    """`(x - center) @ matrix` for many `(..., D)` rows. A small product is written out, and so is one pass."""
    product = dot(x if center is None else x - center, matrix)
    if not (device.is_cpu() and 0 < matrix.size <= WRITTEN_OUT and len(matrix) <= 32 and x.size >= 1024 * len(matrix)):
        return product
    columns = [lax.index_in_dim(x, i, x.ndim - 1, keepdims=matrix.ndim == 2) for i in range(len(matrix))]
    columns = columns if center is None else list(map(jnp.subtract, columns, center))
    return with_derivatives(functools.reduce(jnp.add, map(jnp.multiply, columns, matrix)), product)


def inner_products(a: Array, b: Array) -> Array:
    """`a @ b.mT` for long rows. XLA:CPU adds the terms of a tiny product one by one, and so loses digits."""
    sides = a.shape[-2], b.shape[-2]
    if min(sides) < 4 and sides[0] * sides[1] < 32:
        return (a[..., None, :] * b[..., None, :, :]).sum(-1)
    return jnp.matmul(a, b.mT, precision="highest")


def sum_outer(a: Array, b: Array) -> Array:
    """The sum of the outer products of `(..., M)` and `(..., N)` vectors over all leading axes."""
    count = math.prod(a.shape[:-1])
    return inner_products(a.reshape(count, a.shape[-1]).T, b.reshape(count, b.shape[-1]).T)


def transpose(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def symmetrize(a: Array) -> Array:
    return (a + transpose(a)) / 2


def index_like(size: int, matrix: Array) -> Array:
    """`0, ..., size - 1` with shape `(size, 1, ..., 1)`, to broadcast against the lanes of `matrix`."""
    return lax.broadcasted_iota(np.int32, (size,) + (1,) * (matrix.ndim - 2), 0)


def identity(size: int, like: Array) -> Array:
    """The identity, with the dtype of the matrix `like` and lanes that broadcast against it."""
    index = index_like(size, like)
    return (index[:, None] == index[None]).astype(like.dtype)


def diagonal(a: Array) -> Array:
    """The diagonal, `(rows, *lanes)`."""
    return row_sums(jnp.where(identity(a.shape[0], a) > 0, a, 0))


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    """`jnp.concatenate` that broadcasts the other axes."""
    shape = list(np.max([part.shape for part in parts], axis=0))
    return lax.concatenate(
        [jnp.broadcast_to(part, (*shape[:axis], part.shape[axis], *shape[axis + 1 :])) for part in parts], axis
    )


def pad(a: Array, rows: tuple[int, int] = (0, 0), columns: tuple[int, int] = (0, 0)) -> Array:
    """Add zero rows and columns, `(before, after)` of each."""
    return lax.pad(a, np.zeros((), a.dtype), [(*rows, 0), (*columns, 0)] + [(0, 0, 0)] * (a.ndim - 2))


def to_lanes(a: Array) -> Array:
    """`(*batch, rows, columns)` to `(rows, columns, *batch)`."""
    return jnp.moveaxis(a, (-2, -1), (0, 1))


def from_lanes(a: Array) -> Array:
    """The inverse of `to_lanes`."""
    return jnp.moveaxis(a, (0, 1), (-2, -1))
