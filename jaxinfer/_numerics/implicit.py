"""Derivatives for results that were computed without any."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def with_derivatives[Tree](value: Tree, formula: Tree) -> Tree:
    """`value`, with the derivatives of `formula`, which is dead code unless they are taken."""
    return value


with_derivatives.defjvp(lambda primals, tangents: (with_derivatives(*primals), tangents[1]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiated_as[Tree](formula: Callable[[Tree, Any], Tree], value: Tree, arguments: Any) -> Tree:
    """The same for `formula(value, arguments)`, which is not even traced unless derivatives are taken."""
    return value


@differentiated_as.defjvp
@jax.default_matmul_precision("highest")
def _(formula: Callable[[Any, Any], Any], primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    result, change = jax.jvp(functools.partial(formula, lax.stop_gradient(primals[0])), primals[1:], tangents[1:])
    return with_derivatives(primals[0], result), change


@jax.custom_jvp
def zero_without_derivative(like: Array, where: Array) -> Array:
    """Zeros, whose derivative is NaN `where` a result's would be a wrong number."""
    return jnp.zeros_like(like)


@zero_without_derivative.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return zero_without_derivative(*primals), tangents[0] * jnp.where(primals[1], jnp.nan, 0).astype(primals[0].dtype)


def at_root(
    slope: Callable[[Array], Array], root: Array, solve: Callable[[Array], Array], symmetric: bool = True
) -> Array:
    """`root`, with derivatives of any order that keep `slope(root)` at zero as what `slope` closes over changes.

    `solve` applies the inverse of the Jacobian of `slope` there, and of its transpose. It needs no derivatives itself.
    `symmetric` says that the Jacobian stays so as the root moves.
    """

    def tangent_solve(jacobian: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(jacobian, b, lambda _, b: solve(b), lambda _, b: solve(b), symmetric=symmetric)

    return lax.custom_root(slope, lax.stop_gradient(root), lambda _, found: found, tangent_solve)
