"""The kind of device for which code is being traced. Every choice of method, block size or unrolling asks here."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

# Overrides the default device: "cpu", "accelerator", or "hopper" for one that also runs `lane_kernel`.
target = jax.make_user_context(None)


def _kind() -> str:
    if target.value is not None:
        return target.value
    device = jax.devices()[0]
    if device.platform == "cpu":
        return "cpu"
    is_cuda = "cuda" in device.client.platform_version
    return "hopper" if is_cuda and float(device.compute_capability) >= 9 else "accelerator"


def is_cpu() -> bool:
    return _kind() == "cpu"


def runs_kernels() -> bool:
    """Whether it is an NVIDIA card of the H100's generation or later, as Mosaic GPU needs."""
    return _kind() == "hopper"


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
