"""Compilation at full float32 precision."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import jax

P = ParamSpec("P")
R = TypeVar("R")


def precise(function: Callable[P, R]) -> Callable[P, R]:
    """Trace `function` with full-precision matrix products; NVIDIA cards otherwise keep about three digits."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def compiled(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` of a `precise` function that keeps its signature; `static` names the static arguments."""
    return lambda function: cast(Callable[P, R], jax.jit(precise(function), static_argnames=static))
