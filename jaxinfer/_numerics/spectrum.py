"""The leading eigenvectors of the covariance of rows.

They come from the products of the columns, or of the rows if those are fewer. Products keep half the digits, so if what
is wanted is small beside the largest variance, an SVD follows. None of this is differentiated: derivatives come from
the equations of an invariant subspace, which hold when eigenvalues tie.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxinfer._numerics import row_space, squares
from jaxinfer._numerics.batching import everywhere
from jaxinfer._numerics.factor import reciprocal
from jaxinfer._numerics.implicit import at_root, differentiated_as
from jaxinfer._numerics.rows import Rows, rough_mean
from jaxinfer._numerics.small import inner_products

# Products serve for variances down to `eps` to this power of the largest, which then have four digits in float32.
RESOLVED = 0.4
# Eigenvalues tie if they are within this many roundings of each other.
TIED = 64


class Spectrum(NamedTuple):
    """The first `M` principal axes of rows."""

    mean: Array  # (D,), of the centred rows
    axes: Array  # (D, M), orthonormal; the largest entry of each is positive
    cov: Array  # (M, M) along the axes: diagonal, except for derivatives where variances tie; zero if not resolved
    rest: Array  # the variance in all other directions


def centered(x: Array, weights: Array | None) -> Rows:
    """Rows without targets, about a constant point among them."""
    center = lax.stop_gradient(rough_mean(x, weights))
    return Rows(x, x[:, :0], weights, center, center[:0], True)


def means(rows: Rows) -> Array:
    return rows.sum(lambda x, _, weights: inner_products(x, weights[None])[:, 0]) / rows.count


def variances(rows: Rows, mean: Array) -> Array:
    return rows.sum(lambda x, _, weights: inner_products((x - mean[:, None]) ** 2, weights[None])[:, 0]) / rows.count


def times(rows: Rows, mean: Array, vectors: Array) -> Array:
    """The covariance times `(D, M)` vectors."""
    coefficients = jnp.concatenate([-(mean @ vectors)[None], vectors])
    sums = rows.sum(lambda x, _, weights: rows.correlate(x, rows.predict(coefficients, x) * weights))
    return (sums[1:] - mean[:, None] * sums[0]) / rows.count


def covariance(rows: Rows) -> tuple[Array, Array]:
    """The mean and the covariance, from one pass."""
    sums = squares.moments(rows) / rows.count
    return sums[0, 1:], sums[1:, 1:] - sums[0, 1:, None] * sums[0, 1:]


def root(rows: Rows, mean: Array, cov: Array) -> Array:
    """A `(D, D)` matrix whose Gram matrix is the covariance, to the digits that the rows have in each direction."""
    floors, spread = squares.floors_of(rows) / rows.count, jnp.diag(cov)
    limit = float(jnp.finfo(cov.dtype).eps) ** -RESOLVED
    lower, _, accurate = row_space.whiten(cov, spread + mean**2, floors, spread > floors, limit)
    return lax.cond(everywhere(accurate), lambda: lower.T, lambda: squares.triangle(rows) * lax.rsqrt(rows.count))


def singular(matrix: Array) -> tuple[Array, Array]:
    """The squared singular values and the right vectors. With the columns in order of size, small ones keep digits."""
    order = jnp.argsort(-jnp.abs(matrix).max(0))
    if len(matrix) >= len(order):
        left, values, _ = jnp.linalg.svd(jnp.linalg.qr(matrix[:, order], "r").T)
    else:
        left, values, _ = jnp.linalg.svd(matrix[:, order].T, full_matrices=False)
    return values**2, left[jnp.argsort(order)]


def signs(axes: Array) -> Array:
    """What makes the largest entry of each column positive; among near ties, the first."""
    sizes = jnp.abs(axes)
    first = jnp.argmax(sizes >= (1 - float(jnp.finfo(axes.dtype).eps) ** (2 / 3)) * sizes.max(0), 0)
    return jnp.where(jnp.take_along_axis(axes, first[None], 0)[0] < 0, -1, 1).astype(axes.dtype)


def decompose(rows: Rows, count: int, keep: int | None = None, rest: bool = True) -> Spectrum:
    """The first `count` axes, without derivatives; or the first `keep`, of which `count` are accurate.

    So is the variance that they leave, if the `rest` is wanted.
    """
    rows, keep, size = lax.stop_gradient(rows), count if keep is None else keep, rows.size
    eps = float(jnp.finfo(rows.x.dtype).eps)
    if wide := len(rows.x) < size:
        mean = means(rows)
        shares = (jnp.ones_like(rows.x[:, 0]) if rows.weights is None else rows.weights) / rows.count
        data = (rows.x - rows.x_center - mean) * jnp.sqrt(shares)[:, None]
        products, spread = data @ data.T, (data**2).sum(0)
    else:
        mean, products = covariance(rows)
        spread = jnp.diag(products)
    values, axes = (a[..., ::-1] for a in jnp.linalg.eigh(products, symmetrize_input=False))
    axes = axes[:, :keep]
    if wide:
        axes = data.T @ (axes * reciprocal(jnp.sqrt(values[:keep]), values[:keep] > eps * values[0]))
    least = eps**RESOLVED * values[0]
    accurate = (values[count - 1] > least) & ((count == size or not rest) | (values[count:].sum() > least))

    def slow() -> tuple[Array, Array]:
        values, axes = singular(data if wide else root(rows, mean, products))
        noise = squares.floors_of(rows) / rows.count + (squares.SOLVER_ROUNDINGS**2 + size) * eps**2 * spread
        return jnp.where(values > noise @ axes**2, values, 0), axes[:, :keep]

    finite = jnp.isfinite(products).all()
    values, axes = lax.cond(everywhere(accurate | ~finite), lambda: (values, axes), slow)
    result = mean, axes * signs(axes), jnp.diag(values[:keep]), values[count:].sum()
    return Spectrum(*(jnp.where(finite, x, jnp.nan) for x in result))


def _inverse_gaps(a: Array, b: Array) -> Array:
    """`1 / (a[i] - b[j])`, and zero where they tie."""
    gaps = a[:, None] - b
    return reciprocal(gaps, jnp.abs(gaps) > TIED * jnp.finfo(a.dtype).eps * jnp.maximum(a[:, None], b))


def turn(matrix: Array) -> Array:
    """The identity, with the derivatives of the rotation that keeps a matrix diagonal wherever its entries differ."""
    eye, values = jnp.eye(len(matrix), dtype=matrix.dtype), lax.stop_gradient(jnp.diag(matrix))
    inverses = _inverse_gaps(values, values)

    def rotation(angles: Array) -> Array:
        half = (angles - angles.T) / 4
        return jnp.linalg.solve(eye - half, eye + half)

    def coupling(angles: Array) -> Array:
        return jnp.where(inverses == 0, 0, rotation(angles).T @ matrix @ rotation(angles))

    return rotation(at_root(coupling, jnp.zeros_like(matrix), lambda b: b * inverses, False))


def _formula(found: Spectrum, rows: Rows) -> Spectrum:
    mean, start, count = means(rows), found.axes, len(found.cov)
    whole, values = decompose(rows, count, min(rows.x.shape)), jnp.diag(found.cov)
    others, other_values = whole.axes[:, count:], jnp.diag(whole.cov)[count:]

    def outside(vectors: Array) -> Array:
        return vectors - start @ (start.T @ vectors)

    def leak(tilt: Array) -> Array:
        basis = start + outside(tilt)
        image = times(rows, mean, basis)
        return image - basis @ (start.T @ image)

    def solve(b: Array) -> Array:
        # The directions that wide rows do not span have no variance.
        null = -reciprocal(values, values > 0) * (len(rows.x) < rows.size)
        b = outside(b)
        return outside(null * b + others @ ((_inverse_gaps(other_values, values) - null) * (others.T @ b)))

    basis = start + outside(at_root(leak, jnp.zeros_like(start), solve, False))
    basis = solve_triangular(jnp.linalg.cholesky(basis.T @ basis), basis.T, lower=True).T
    cov = basis.T @ times(rows, mean, basis)
    cov = found.cov + ((cov + cov.T) / 2 - lax.stop_gradient((cov + cov.T) / 2))
    rotation = turn(cov)
    return Spectrum(mean, basis @ rotation, rotation.T @ cov @ rotation, variances(rows, mean).sum() - jnp.trace(cov))


def differentiable(found: Spectrum, rows: Rows) -> Spectrum:
    """The axes that were `found`, with the derivatives of the exact ones."""
    return differentiated_as(_formula, found, rows)


def leading(rows: Rows, count: int) -> Spectrum:
    """The first `count` axes, at most as many as rows or columns. Call it from a `compiled` function."""
    return differentiable(decompose(rows, count), rows)
