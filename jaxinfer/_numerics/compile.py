"""Compilation at full float32 precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxinfer._numerics.values import noting


def compiled[**P, R](*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` with full-precision matrix products, of which NVIDIA cards otherwise keep about three digits.

    `static` names the static arguments. The function keeps its signature for type checkers.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def precise(*args: P.args, **kwargs: P.kwargs) -> R:
            with jax.default_matmul_precision("highest"), noting(None):
                return function(*args, **kwargs)

        return jax.jit(precise, static_argnames=static)

    return decorate


@jax.custom_jvp
def qr(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The reduced QR factors. JAX's own derivative rule takes its products at the precision of whoever calls it."""
    q, r = jax.numpy.linalg.qr(matrix)
    return q, r


@qr.defjvp
@jax.default_matmul_precision("highest")
def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    return jax.jvp(qr.fun, primals, tangents)


def protected[**P, R](function: Callable[P, R], *, thrifty: bool = False) -> Callable[P, R]:
    """Keep the rule of a `jax.custom_jvp` function for derivatives of every order.

    Differentiating a `lax.scan` strips the rule from a bare `custom_jvp` inside it. A checkpoint prevents that, but
    its policy overrides those inside it. So reverse mode saves everything, or if `thrifty` only what is `kept`.
    """
    policies = jax.checkpoint_policies
    policy = policies.save_only_these_names("kept") if thrifty else policies.everything_saveable
    return jax.checkpoint(function, prevent_cse=False, policy=policy)


def kept[R](tree: R) -> R:
    """The same values, marked for a thrifty `protected` to save."""
    return jax.tree.map(lambda x: checkpoint_name(x, "kept"), tree)
