"""Runs the recursions on a batch: the choice of arithmetic and layout, and the derivatives.

Values come from the fastest way that turns out to be exact, which JAX never differentiates. The derivative of a
log-likelihood comes from the backward pass. Any other derivative is autodiff of the same recursions.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import batching, device
from jaxinfer._numerics.arithmetic import Differentiable, Plain, Wide
from jaxinfer._numerics.chunks import Layout
from jaxinfer._numerics.compile import kept, protected
from jaxinfer._numerics.loops import Outputs
from jaxinfer._sequences import Method
from jaxinfer.hmm._passes import Chain, Way, forward_backward

# How many lanes keep a CPU's SIMD units, or an accelerator, busy. A CPU takes a larger batch in blocks of that size.
CPU_LANES, ACCELERATOR_LANES = 128, 32768
SHORTEST_CHUNK = 64

# Runs the recursions, and returns whether they are exact and a function that gives the outputs.
type Attempt = Callable[[], tuple[Array, Callable[[], Outputs]]]


def layouts(chain: Chain, method: Method) -> tuple[Layout | None, Layout]:
    """The chunks in which to speculate, if any; and those that are sure to work, which are run in parallel."""
    batch, (states, length) = batching.batch_size(chain), chain.table.shape[1:]
    on_cpu = device.is_cpu()
    # With few states a step's time goes to starting its kernels, and long sequences can afford more lanes.
    lanes = CPU_LANES * (2 if states <= 6 and batch * length >= 512 * CPU_LANES else 1) if on_cpu else ACCELERATOR_LANES
    count = min(lanes // batch, length // SHORTEST_CHUNK)
    # Guessing pays once the lanes make up for its extra steps, and for a loop that is no longer one kernel.
    pays = method == "auto" and count >= 3 and batch * count * states >= 96
    speculative = Layout.cut(batch, length, count) if pays else None
    parallel = method == "parallel" or (speculative is not None and not on_cpu)
    # Joining two chunks takes K^3 terms, so chunks grow with K to keep the memory at T x K x K.
    return speculative, Layout.cut(batch, length, length // max(SHORTEST_CHUNK // 2, states) if parallel else 1)


def first_exact(attempts: Sequence[Attempt]) -> Outputs:
    """The outputs of the first attempt that is exact, which the last must be."""
    exact, finish = attempts[0]()
    return finish() if len(attempts) == 1 else lax.cond(exact, finish, lambda: first_exact(attempts[1:]))


def _values(wanted: frozenset[str], method: Method, chain: Chain) -> Outputs:
    speculative, sure = layouts(chain, method)
    if speculative:
        faster = [Way(Plain, speculative, True), Way(Wide, speculative, True)]
    else:
        faster = [Way(Plain, sure)] if sure.chunks == 1 else []
    return first_exact([functools.partial(forward_backward, chain, wanted, way) for way in (*faster, Way(Wide, sure))])


def in_blocks(function: Callable[[Chain], Outputs], chain: Chain) -> Outputs:
    """Apply a function that cannot be differentiated to a batch, which `vmap` lengthens."""

    def run(chain: Chain) -> Outputs:
        block = CPU_LANES if device.is_cpu() else batching.batch_size(chain)
        return batching.map_blocks(function, (chain,), block)

    return batching.absorb_vmap(run)(chain)


def infer(wanted: frozenset[str], method: Method, chain: Chain) -> Outputs:
    """The log-likelihood, and the `wanted` results of `_passes.forward_backward`."""
    return protected(functools.partial(_infer, wanted | {"log_likelihood"}, method), thrifty=True)(chain)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _infer(wanted: frozenset[str], method: Method, chain: Chain) -> Outputs:
    return in_blocks(functools.partial(_values, wanted, method), chain)


@_infer.defjvp
def _infer_jvp(
    wanted: frozenset[str], method: Method, primals: tuple[Chain], tangents: tuple[Chain]
) -> tuple[Outputs, Outputs]:
    (chain,), (change,) = primals, tangents
    fields = frozenset(name for name, x in chain._asdict().items() if name != "lengths" and x is not None)

    def differentiable(chain: Chain) -> Outputs:
        return forward_backward(chain, wanted, Way(Differentiable, layouts(chain, "sequential")[1].in_segments()))[1]()

    outputs, changes = jax.jvp(differentiable, primals, tangents) if len(wanted) > 1 else ({}, {})
    if not wanted & fields and chain.exponents is None:
        # If only the likelihood is used, the compiler drops the pass above.
        gradient = kept(infer(fields, method, chain))
        outputs["log_likelihood"] = gradient.pop("log_likelihood")
        terms = [(g * getattr(change, name)).reshape(len(g), -1).sum(1) for name, g in gradient.items()]
        changes["log_likelihood"] = functools.reduce(jnp.add, terms)
    return outputs, changes
