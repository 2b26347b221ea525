"""The inverse Hessian of a loss at its minimum, which may be badly scaled, badly conditioned, or flat in places."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxinfer import _charts
from jaxinfer._fitting.scaling import probe, unknown

# Products with the Hessian are taken this many at a time, which bounds their memory.
TOGETHER = 8
# Up to this many coordinates, `solver` forms the Hessian.
DENSE = 256
# Curvature that does not hold over this share of a standard error is none.
NUDGE = 0.01


class Curvature(NamedTuple):
    """Directions, as columns, along which the Hessian is diagonal."""

    root: Array  # (n, n), with `root @ root.T` the inverse Hessian; zero columns for the flat directions
    flat: Array  # (n, n), the flat directions, each as long as would have unit curvature were nothing to cancel
    units: Array  # (n,), those lengths for the coordinates
    log_det: Array  # of the Hessian, if nothing is flat
    saddle: Array  # whether the loss plainly curves down in some direction


def _product(function: Callable[[Array], Array], x: Array, v: Array) -> Array:
    return jax.jvp(jax.grad(function), (x,), (v,))[1]


def measure(function: Callable[[Array], Array], x: Array, kinds: Array) -> Curvature:
    """Three passes. The second is along the first's axes, and so resolves what cancellation hid from the first.

    The third is at a point nearby. Along a curved valley of equal losses, such as the rotations of a factor model, the
    curvature is only that of the gradient left over, and so does not hold.
    """
    size, eps, idle = len(x), jnp.finfo(x.dtype).eps, kinds == _charts.IDLE
    eye = jnp.eye(size, dtype=x.dtype)

    def one_pass(loop: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Any]:
        point, basis = loop
        products = lax.map(lambda v: _product(function, point, v), basis.T, batch_size=min(size, TOGETHER))
        hessian = (products + idle * basis.T) @ basis
        diagonal = jnp.diag(hessian)
        units = jnp.where((index == 0) & (jnp.abs(diagonal) > jnp.finfo(x.dtype).tiny), lax.rsqrt(jnp.abs(diagonal)), 1)
        values, vectors = jnp.linalg.eigh(units[:, None] * hessian * units)
        lengths = lax.rsqrt(jnp.maximum(jnp.abs(values), 16 * eps))
        axes = (basis * units) @ vectors
        nudge = NUDGE * (axes * (values > 0.5)) @ jnp.cos(1 + 2 * jnp.arange(size, dtype=x.dtype)) / size**0.5
        nudge = jnp.where(kinds == _charts.LOGARITHMIC, jnp.clip(nudge, -NUDGE, NUDGE), nudge)
        volume = jnp.log(units * lengths).sum()
        return (jnp.where(index == 1, x + nudge, x), axes * lengths), (axes * lengths, values, diagonal, units, volume)

    passes: Any = lax.scan(one_pass, (x, eye), jnp.arange(3))[1]
    bases, values, diagonals, units, volumes = passes
    basis, held = bases[1], jnp.abs(diagonals[2] - jnp.sign(values[1])) < 0.5
    lengths = jnp.linalg.norm(basis / units[0][:, None], axis=0)
    curved = held & (values[1] > 16 * eps) & (lengths < 0.01 / eps)
    saddle = (held & (values[1] < 0) & (lengths < 10)).any()
    broken = jnp.where(jnp.isfinite(values[1]).all(), 0, jnp.nan).astype(x.dtype)
    flat, root = basis / lengths * ~curved, basis * curved
    root -= flat @ ((flat / units[0][:, None]).T @ (root / units[0][:, None]))
    return Curvature(root + broken, flat, units[0], -2 * volumes[:2].sum(), saddle)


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
