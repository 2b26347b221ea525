"""Covariances in factored form, `basis @ weights @ basis.T`, in the layout of `small`.

Read a factor as a random vector `basis @ z`, where the sources `z` have covariance `weights`. Working on the rows of
the basis has the accuracy of a square-root method, needs no square root, and accepts singular covariances.

The weights are either diagonal or a full matrix. Diagonal weights are faster, but no diagonal factorisation is
differentiable at a singular covariance. With full weights the basis is a constant choice of coordinates, and the
weights, whose value is still diagonal, carry all the derivatives: plain autodiff is then exact to any order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import cpu_loops, device, small
from jaxinfer._numerics.small import matmul, row_sums, transpose

# A covariance scaled to a unit diagonal is indefinite, not merely rounded, when it is this far from any valid one.
INDEFINITE = 1e-4
# A difference is rounding error when it is within this many units in the last place of its terms.
ROUNDINGS = 4
# On an accelerator, `orthogonalize` unrolls up to this many pivots.
UNROLLED = 8
# On the CPU, one problem with so many rows has them in the SIMD lanes, which gains 1.5x to 2.4x.
FEWEST_ACROSS, MOST_ACROSS = 14, 96


class Factor(NamedTuple):
    """The covariance `basis @ weights @ basis.T`."""

    basis: Array  # (n, sources, *lanes)
    weights: Array  # (sources, *lanes) if diagonal, else (sources, sources, *lanes)

    @property
    def is_full(self) -> bool:
        return self.weights.ndim == self.basis.ndim

    def weigh(self, rows: Array) -> Array:
        """`rows @ weights`."""
        return matmul(rows, self.weights) if self.is_full else rows * self.weights[None]

    def cov(self) -> Array:
        return small.symmetrize(matmul(self.weigh(self.basis), transpose(self.basis)))

    def variances(self) -> Array:
        """The diagonal of `cov`, `(n, *lanes)`."""
        return row_sums(self.weigh(self.basis) * self.basis)

    def frozen(self) -> "Factor":
        """The same value with diagonal weights and no derivative."""
        return lax.stop_gradient(Factor(self.basis, small.diagonal(self.weights) if self.is_full else self.weights))


def join_weights(parts: Sequence[Array], full: bool) -> Array:
    """The weights of independent groups of sources, taken together."""
    if full:
        sizes = [len(part) for part in parts]
        parts = [small.pad(part, columns=(sum(sizes[:i]), sum(sizes[i + 1 :]))) for i, part in enumerate(parts)]
    return small.concatenate(parts, 0)


def add(a: Factor, b: Factor) -> Factor:
    """The factor of a sum of independent vectors; its sources are those of `a`, then those of `b`."""
    return Factor(small.concatenate([a.basis, b.basis], 1), join_weights([a.weights, b.weights], a.is_full))


def factorize(cov: Array, *, full: bool = False, roundings: float = ROUNDINGS) -> tuple[Factor, Array]:
    """Factor the symmetric part of a positive semi-definite matrix, by LDL' with pivoting on the correlation scale.

    Args:
        cov: `(n, n, *lanes)`. An indefinite lane gets NaN weights.
        full: Give full weights. Otherwise derivatives hold only along changes that keep the rank.
        roundings: A conditional variance this small, in rounding errors of the marginal one, counts as zero.

    Returns:
        The factor and the inverse of its basis. The basis has a unit diagonal and determinant one.
    """
    cov = small.symmetrize(cov)
    if full:
        constant = lax.stop_gradient(cov)
        (basis, weights), inverse = factorize(constant, roundings=roundings)
        change = matmul(matmul(inverse, cov - constant), transpose(inverse))
        return Factor(basis, small.identity(len(cov), cov) * weights[None] + change), inverse
    return _pivoted_ldl(cov, roundings * jnp.finfo(cov.dtype).eps)


@jax.jit
def _pivoted_ldl(cov: Array, cutoff: Array) -> tuple[Factor, Array]:
    size = len(cov)
    index = small.index_like(size, cov)
    variances = lax.stop_gradient(small.diagonal(cov))
    scale = jnp.sqrt(variances)

    def eliminate(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rest, basis, inverse, weights, left = state
        share = jnp.where(left, small.diagonal(rest) / jnp.where(variances > 0, variances, 1), -jnp.inf)
        chosen = index == jnp.argmax(share, axis=0, keepdims=True)

        def pick(a: Array) -> Array:
            return row_sums(jnp.where(chosen[None], a, 0))

        column = pick(rest)
        pivot, pivot_scale = pick(column[None]), pick(scale[None])
        usable = pivot > cutoff * pivot_scale**2
        valid = usable | ~left | (jnp.abs(column) <= INDEFINITE * scale * pivot_scale)
        left &= ~chosen
        ratios = jnp.where(usable & left, column / jnp.where(usable, pivot, 1), 0)[:, None]
        return (
            rest - ratios * column[None],
            basis + jnp.where(chosen[None], ratios, 0),
            inverse - ratios * pick(transpose(inverse))[None],
            jnp.where(valid, weights + jnp.where(chosen & usable, pivot, 0), jnp.nan),
            left,
        )

    eye = jnp.broadcast_to(small.identity(size, cov), cov.shape)
    start = (cov, eye, eye, jnp.zeros_like(variances), jnp.ones(variances.shape, bool))
    _, basis, inverse, weights, _ = eliminate(index, start) if size == 1 else lax.fori_loop(0, size, eliminate, start)
    return Factor(basis, jnp.where(jnp.isfinite(weights).all(0), weights, jnp.nan)), inverse


def root(cov: Array) -> Array:
    """A matrix `s` with `s @ s.T == cov`, differentiable along changes that keep the rank."""
    (basis, weights), _ = factorize(cov)
    return basis * safe_sqrt(weights)[None]


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero, not infinite."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def tidy(cov: Array) -> Array:
    """Make a computed covariance symmetric, and lift a variance of zero that was rounded to below zero."""
    cov = small.symmetrize(cov)
    return cov - lax.stop_gradient(small.identity(len(cov), cov) * jnp.minimum(cov, 0))


def reciprocal(x: Array, usable: Array) -> Array:
    """`1 / x` where `usable` and zero elsewhere, with finite derivatives."""
    return jnp.where(usable, 1 / jnp.where(usable, x, 1), 0)


def noise_floor(variances: Array) -> Array:
    """The variance that rounding leaves of a row when `orthogonalize` should have cancelled all of it."""
    return (ROUNDINGS * jnp.finfo(variances.dtype).eps) ** 2 * lax.stop_gradient(variances)


class Orthogonalized(NamedTuple):
    """The rows that came in equal `coefficients @ rows[:count]`, plus `rows[count:]` for those past `count`."""

    rows: Array  # (n, sources, *lanes)
    coefficients: Array  # (n, count, *lanes), unit lower triangular
    pivots: Array  # (count, *lanes), the variances of rows[:count]


def orthogonalize(factor: Factor, floors: Array, *, constant: bool = False, in_filter: bool = False) -> Orthogonalized:
    """Regress each of the first rows out of all later ones: modified Gram-Schmidt under the weights.

    Args:
        factor: The joint law of the rows.
        floors: `(count, *lanes)`. A row whose remaining variance is at most its floor is not regressed out.
        constant: Treat the coefficients and pivots as constants when differentiating.
        in_filter: The caller is a Kalman step, which is never transformed while its weights are diagonal.
    """
    metric = factor.frozen() if constant else factor
    hold = lax.stop_gradient if constant else lambda x: x

    def regress(rows: Array, row: Array, position: Array | int, floor: Array) -> tuple[Array, Array]:
        products = matmul(hold(rows), transpose(metric.weigh(hold(row))))[:, 0]
        pivot = _at(products, position)
        return products * reciprocal(pivot, ~(pivot <= floor)), pivot

    lanes = jnp.broadcast_shapes(factor.basis.shape[2:], factor.frozen().weights.shape[1:], floors.shape[1:])
    rows = jnp.broadcast_to(factor.basis, (*factor.basis.shape[:2], *lanes))
    if (
        in_filter
        and not factor.is_full
        and device.is_cpu()
        and lanes == (1,)
        and FEWEST_ACROSS <= len(rows) <= MOST_ACROSS
    ):
        return cpu_loops.one_kernel(_eliminate_across, rows, factor.weights, floors)
    unroll = len(floors) <= UNROLLED and not device.is_cpu()
    return (_eliminate_unrolled if unroll else _eliminate_in_loop)(regress, rows, floors)


def _at(a: Array, i: Array | int) -> Array:
    return lax.dynamic_index_in_dim(a, i, allow_negative_indices=False)


def _put(a: Array, value: Array, i: Array) -> Array:
    return lax.dynamic_update_index_in_dim(a, value, i, 0, allow_negative_indices=False)


def _eliminate_in_loop(regress: Callable[..., tuple[Array, Array]], rows: Array, floors: Array) -> Orthogonalized:
    index = small.index_like(len(rows), rows)

    def eliminate(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        rows, columns, pivots = state
        # Without the barriers XLA recomputes these vectors for every entry of the update, and copies the rows.
        row = lax.optimization_barrier(_at(rows, i))
        ratios, pivot = regress(rows, row, i, _at(floors, i))
        ratios = lax.optimization_barrier(jnp.where(index > i, ratios, 0))
        return rows - ratios[:, None] * row, _put(columns, jnp.where(index == i, 1, ratios), i), _put(pivots, pivot, i)

    columns = jnp.zeros((len(floors), len(rows), *rows.shape[2:]), rows.dtype)
    rows, columns, pivots = lax.fori_loop(0, len(floors), eliminate, (rows, columns, columns[:, 0]))
    return Orthogonalized(rows, transpose(columns), pivots)


def _eliminate_across(rows: Array, weights: Array, floors: Array) -> Orthogonalized:
    """For one lane and diagonal weights, on the transpose, so that each operation runs along the rows."""
    count, weights, floors = len(rows), weights[:, 0], floors[:, 0]
    sources = jnp.pad(rows[..., 0].T, [(0, 0), (0, -count % 8)])
    index = jnp.arange(sources.shape[1], dtype=jnp.int32)

    def eliminate(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        sources, columns, pivots = state
        row = lax.optimization_barrier(lax.dynamic_index_in_dim(sources, i, 1, False, allow_negative_indices=False))
        terms = map(jnp.multiply, sources, lax.optimization_barrier(row * weights))
        products = lax.optimization_barrier(functools.reduce(jnp.add, terms))
        pivot = _at(products, i)
        ratios = jnp.where(index > i, products * reciprocal(pivot, ~(pivot <= _at(floors, i))), 0)
        ratios = lax.optimization_barrier(ratios)
        # LLVM unrolls a short loop with a light body into scalar code. These tests make it heavy enough to vectorise.
        a, b, c = ((x > -jnp.inf) & (x < jnp.inf) for x in (ratios, sources, products))
        new = jnp.where(a & b & c, sources - row[:, None] * ratios, jnp.nan)
        return new, _put(columns, jnp.where(index == i, 1, ratios), i), _put(pivots, pivot, i)

    columns = jnp.zeros((len(floors), len(index)), rows.dtype)
    sources, columns, pivots = lax.fori_loop(0, len(floors), eliminate, (sources, columns, columns[:, 0]))
    return Orthogonalized(small.stored(sources.T[:count, :, None]), columns.T[:count, :, None], pivots[:, None])


def _eliminate_unrolled(regress: Callable[..., tuple[Array, Array]], rest: Array, floors: Array) -> Orthogonalized:
    """Touches only the later rows and lets kernels fuse, which halves the time on a GPU and gains nothing on a CPU."""
    done, columns, pivots = [], [], []
    for i in range(len(floors)):
        ratios, pivot = regress(rest, rest[:1], 0, floors[i])
        done.append(rest[:1])
        columns.append(small.pad(jnp.concatenate([jnp.ones_like(pivot), ratios[1:]])[:, None], rows=(i, 0)))
        pivots.append(pivot)
        rest = rest[1:] - ratios[1:, None] * rest[:1]
    return Orthogonalized(jnp.concatenate([*done, rest]), jnp.concatenate(columns, 1), jnp.concatenate(pivots))


def compress(factor: Factor) -> tuple[Factor, Array, Array]:
    """Rewrite a factor over as many sources as it has rows, with a unit lower triangular basis.

    Returns:
        The new factor; the new sources as rows over the old ones; and the reciprocal of each new source's variance,
        zero where that variance is only rounding error.
    """
    floors = noise_floor(factor.frozen().variances())
    rows, basis, pivots = orthogonalize(factor, floors, constant=True, in_filter=True)
    weights = Factor(rows, factor.weights).cov() if factor.is_full else pivots
    return Factor(basis, weights), rows, reciprocal(pivots, pivots > floors)


def reorthogonalize(factor: Factor, precisions: Array) -> Array:
    """Remove the correlation that rounding left between rows that should be orthogonal. Derivatives are unchanged.

    A row that had a vague source cancelled keeps a trace of it, far below its own size but far above the true value.
    """
    constant = factor.frozen()
    index = small.index_like(len(precisions), factor.basis)
    products = matmul(constant.weigh(constant.basis), transpose(constant.basis))
    ratios = jnp.where(index[:, None] > index[None], products * lax.stop_gradient(precisions)[None], 0)
    return factor.basis - matmul(lax.optimization_barrier(ratios), constant.basis)


def agree(a: Factor, b: Factor, tolerance: Array | float) -> Array:
    """Whether two results of `compress` have the same sources to a relative tolerance, in each lane."""
    variances = a.variances()
    same_weights = jnp.abs(a.weights - b.weights) <= tolerance * a.weights + noise_floor(variances) / 2
    same_basis = Factor(a.basis - b.basis, a.weights).variances() <= tolerance**2 * variances
    return (same_weights & same_basis).all(0)
