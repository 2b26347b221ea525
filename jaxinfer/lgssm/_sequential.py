"""The passes run step by step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import cpu_loops, loops, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.loops import Outputs
from jaxinfer.lgssm import _passes, _stable_derivatives
from jaxinfer.lgssm._passes import RECORD, SLOW_RECORD, Request, Step


class Sequential:
    """Runs the passes with `lax.scan`, on any device and under any transformation."""

    def forward(self, wanted: frozenset[str], start: tuple[Factor, Array], steps: Step) -> Outputs:
        """The outputs of the filter."""
        return loops.run_every_step(_passes.forward(wanted), start, _passes.forward_inputs(steps))[1]

    def smooth(self, request: Request, start: tuple[Factor, Array], steps: Step) -> tuple[Any, Outputs]:
        """The states of the smoother at the first step, and its outputs with the filter's `step_log_probs`."""
        record = self.forward(RECORD, start, steps)
        is_differentiated = start[0].is_full
        wanted = request.names | _stable_derivatives.MESSAGES if is_differentiated else request.names
        first, outputs = loops.run_every_step(*_passes.backward(wanted, record, steps))
        if is_differentiated:
            outputs |= _stable_derivatives.smoothed(record | outputs, steps)
        return first, request.select(outputs) | {"step_log_probs": record["step_log_probs"]}


def _varies(steps: Step) -> bool:
    model = (steps.transition_matrix, steps.transition_noise, steps.emission_matrix, steps.emission_noise)
    return any(len(leaf) > 1 for leaf in jax.tree.leaves(model))


def _repeats(steps: Step) -> Array | None:
    """Whether each step acts on the covariances as the one before it did."""
    if _varies(steps):
        return None
    masks = jax.tree.leaves((steps.observed, steps.active, _passes.moves(steps)))
    return jnp.pad(jnp.stack([(mask[1:] == mask[:-1]).all((1, 2, 3)) for mask in masks]).all(0), (1, 0))


def _is_small(steps: Step) -> bool:
    return sum(steps.emission_matrix.shape[1:3]) <= small.SMALL


class OnCpu:
    """`Sequential` tuned for the CPU, where settled covariances are reused. It cannot be transformed."""

    def forward(self, wanted: frozenset[str], start: tuple[Factor, Array], steps: Step) -> Outputs:
        recursion, inputs, sparse = _passes.forward(wanted), _passes.forward_inputs(steps), wanted & SLOW_RECORD
        return cpu_loops.run(recursion, start, inputs, _repeats(steps), fuse=_is_small(steps), sparse=sparse)[1]

    def smooth(self, request: Request, start: tuple[Factor, Array], steps: Step) -> tuple[Any, Outputs]:
        record = self.forward(RECORD, start, steps)
        first, outputs = cpu_loops.run(
            *_passes.backward(request.names, record, steps),
            None if _varies(steps) else jnp.pad(record["reused"][1:], (0, 1)),
            fuse=_is_small(steps),
            summed=request.summed,
            sources=record.get("sources"),
        )
        return first, {name: outputs[name] for name in request.names} | {"step_log_probs": record["step_log_probs"]}
