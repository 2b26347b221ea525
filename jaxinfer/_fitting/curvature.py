"""The inverse Hessian of a loss at its minimum, which may be badly scaled, badly conditioned, or flat in places."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg

from jaxinfer import _charts
from jaxinfer._fitting.scaling import probe, unknown

# Products with the Hessian are taken this many at a time, which bounds their memory.
TOGETHER = 8
# Up to this many coordinates, `solver` forms the Hessian.
DENSE = 256
# Curvature that does not hold over this share of a standard error is none.
NUDGE = 0.01
# A point is no minimum if its Hessian, scaled to a unit diagonal, has an eigenvalue this far below zero.
SADDLE = 0.01


class Curvature(NamedTuple):
    """Directions, as columns, along which the Hessian is diagonal."""

    root: Array  # (n, n), with `root @ root.T` the inverse Hessian; zero columns for the flat directions
    flat: Array  # (n, n), the flat directions, each as long as would have unit curvature were nothing to cancel
    units: Array  # (n,), those lengths for the coordinates
    log_det: Array  # of the Hessian, if nothing is flat
    saddle: Array  # whether the loss plainly curves down in some direction


def _product(function: Callable[[Array], Array], x: Array, v: Array) -> Array:
    return jax.jvp(jax.grad(function), (x,), (v,))[1]


def _projected(function: Callable[[Array], Array], x: Array, kinds: Array, basis: Array) -> Array:
    """`basis.T @ hessian @ basis`, with unit curvature for idle coordinates."""
    products = lax.map(lambda v: _product(function, x, v), basis.T, batch_size=min(len(x), TOGETHER))
    return (products + jnp.where(kinds == _charts.IDLE, basis.T, 0)) @ basis


class _Pass(NamedTuple):
    axes: Array  # on which the Hessian is diagonal
    values: Array  # that diagonal
    units: Array


def measure(function: Callable[[Array], Array], x: Array, kinds: Array) -> Curvature:
    """Three passes. The second is along the first's axes, and so resolves what cancellation hid from the first.

    The third is at a point nearby. Along a curved valley of equal losses, such as the rotations of a factor model, the
    curvature is only that of the gradient left over, and so does not hold. None of this can be differentiated.
    """
    size, info = len(x), jnp.finfo(x.dtype)

    def lengths(values: Array) -> Array:
        return lax.rsqrt(jnp.maximum(jnp.abs(values), 16 * info.eps))

    def one_pass(before: tuple[_Pass, Array], index: Array) -> tuple[tuple[_Pass, Array], _Pass]:
        (axes, values, units), nudge = before
        basis = axes * lengths(values)
        hessian = _projected(function, jnp.where(index == 2, x + nudge, x), kinds, basis)
        # What has no curvature to begin with is kept apart from the rest.
        apart = (index == 2) & ((values <= 16 * info.eps) | (_norms(basis, units) > 0.01 / info.eps))
        hessian = jnp.where(apart | apart[:, None], -1e3 * jnp.diag(apart).astype(x.dtype), hessian)
        diagonal = jnp.abs(jnp.diag(hessian))
        scales = jnp.where((index == 0) & (diagonal > info.tiny), lax.rsqrt(diagonal), 1)
        values, vectors = jnp.linalg.eigh(scales[:, None] * hessian * scales)
        found = _Pass((basis * scales) @ vectors, values, jnp.where(index == 0, scales, units))
        mixed = jnp.where(values > 0.5, jnp.cos(1 + 2 * jnp.arange(size, dtype=x.dtype)), 0) / size**0.5
        most = jnp.where(kinds == _charts.LOGARITHMIC, 1, jnp.abs(x))
        return (found, jnp.where(index == 0, NUDGE * jnp.clip(found.axes @ mixed, -most, most), nudge)), found

    ones = jnp.ones_like(x)
    (last, _), passes = lax.scan(one_pass, (_Pass(jnp.diag(ones), ones, ones), ones), jnp.arange(3))
    order, units = jnp.argsort(jnp.abs(last.values - 1) < 0.5), last.units[:, None]
    axes, curved = last.axes[:, order], jnp.abs(last.values[order] - 1) < 0.5
    flat = jnp.where(curved, 0, jnp.linalg.qr(axes / units)[0])
    root = jnp.where(curved, axes, 0)
    root -= units * (flat @ (flat.T @ (root / units)))
    broken = jnp.where(jnp.isfinite(passes.values[:2]).all(), 0, jnp.nan).astype(x.dtype)
    log_det = -2 * (jnp.log(units).sum() + jnp.log(lengths(passes.values[:2])).sum())
    # A logarithm that tends to a boundary has next to no curvature, and rounding may give that either sign.
    resolved = ((kinds != _charts.LOGARITHMIC) | (last.units < 1 / SADDLE))[:, None]
    share = (jnp.where(resolved, passes.axes[0] / units, 0) ** 2).sum(0)
    saddle = ((passes.values[0] < -SADDLE) & (share > 0.9)).any()
    return Curvature(root + broken, units * flat, last.units, log_det, saddle)


def _norms(basis: Array, units: Array) -> Array:
    return jnp.linalg.norm(basis / units[:, None], axis=0)


def following(function: Callable[[Array], Array], x: Array, kinds: Array, found: Curvature) -> Curvature:
    """`found`, as a differentiable function of a Hessian that is near the one it was measured on."""
    absent = jnp.diag(~found.root.any(0)).astype(x.dtype)
    lower = jnp.linalg.cholesky(_projected(function, x, kinds, found.root) + absent)
    root = solve_triangular(lower, found.root.T, lower=True).T
    return found._replace(root=root, log_det=found.log_det + 2 * jnp.log(jnp.diag(lower)).sum())


def solver(function: Callable[[Array], Array], x: Array, kinds: Array) -> Callable[[Array], Array]:
    """Applies the inverse Hessian at `x`; within its range, if it is singular."""
    if len(x) <= DENSE:
        root = measure(function, x, kinds).root
        return lambda b: root @ (b @ root)
    scales = probe(function, x, unknown(x), jnp.bool_(True), jnp.full_like(x, jnp.inf)).scales

    def solve(b: Array) -> Array:
        size = jnp.maximum(jnp.abs(scales * b).max(), jnp.finfo(x.dtype).tiny)
        tolerance = float(jnp.finfo(x.dtype).eps ** 0.75)
        found, _ = cg(lambda v: scales * _product(function, x, scales * v), scales * b / size, tol=tolerance)
        return scales * found * size

    return solve
