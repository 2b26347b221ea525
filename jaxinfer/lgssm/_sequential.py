"""The passes run step by step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import cpu_loops, loops, small
from jaxinfer._numerics.factor import Factor
from jaxinfer.lgssm import _passes
from jaxinfer.lgssm._passes import Outputs, Step


class Sequential(NamedTuple):
    """Runs the passes with `lax.scan`."""

    cpu: bool  # reuse settled covariances and run small models as one kernel; for the CPU, and not differentiable

    def forward(self, wanted: frozenset[str], start: tuple[Factor, Array], steps: Step) -> Outputs:
        """The outputs of the filter."""
        model = (steps.transition_matrix, steps.transition_noise, steps.emission_matrix, steps.emission_noise)
        repeats = None
        if self.cpu and all(len(leaf) == 1 for leaf in jax.tree.leaves(model)):
            masks = jax.tree.leaves((steps.observed, steps.active))
            repeats = jnp.stack([(mask[1:] == mask[:-1]).all((1, 2, 3)) for mask in masks]).all(0)
            repeats = jnp.pad(repeats, (1, 0))
        return self._run(_passes.forward(wanted), start, steps, steps, repeats)[1]

    def backward(self, wanted: frozenset[str], record: Outputs, steps: Step) -> tuple[Any, Outputs]:
        """The states of the smoother at the first step, and its outputs."""
        start = (_passes.no_information(wanted, record["basis"][0]), jnp.zeros_like(record["predicted_means"][0]))
        repeats = jnp.pad(record["reused"][1:], (0, 1)) if "reused" in record else None
        return self._run(_passes.backward(wanted), start, (record, steps), steps, repeats)

    def _run(
        self, recursion: loops.Recursion, start: Any, inputs: Any, steps: Step, repeats: Array | None
    ) -> tuple[Any, Outputs]:
        if not self.cpu:
            return loops.run_every_step(recursion, start, inputs)
        is_small = sum(steps.emission_matrix.shape[1:3]) <= small.SMALL
        end, outputs, reused = cpu_loops.run(recursion, start, inputs, repeats, fuse=is_small)
        return end, outputs if reused is None else outputs | {"reused": reused}
