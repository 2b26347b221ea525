"""The kind of device for which code is being traced. Every choice of method, block size or unrolling asks here."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

# "cpu" or "accelerator", in place of the default device.
target = jax.make_user_context(None)


def is_cpu() -> bool:
    return (target.value or jax.default_backend()) == "cpu"


_deferred = Primitive("traced_when_lowered")
_deferred.multiple_results = True
_deferred.def_abstract_eval(lambda *_, function, results: results)
mlir.register_lowering(_deferred, lambda context, *args, function, results: mlir.lower_fun(function)(context, *args))


def specialized[Result](function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)`, tuned to the platform that it is lowered for. It cannot be differentiated or vmapped.

    `lax.platform_dependent` alone would trace it for every platform, and so slow each first call by seconds.
    """
    here, (leaves, structure) = jax.jit(function), jax.tree.flatten(args)
    traced = here.trace(*args)
    other, x64 = "accelerator" if is_cpu() else "cpu", jax.enable_x64.value

    def retrace(*leaves: Any) -> list[Any]:
        with target(other), jax.enable_x64(x64), jax.default_matmul_precision("highest"):
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    def elsewhere(*_: Any) -> Result:
        results = _deferred.bind(*leaves, function=retrace, results=tuple(traced.jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    choose = functools.partial(lax.platform_dependent, *args)
    return choose(cpu=here, default=elsewhere) if is_cpu() else choose(cpu=elsewhere, default=here)
