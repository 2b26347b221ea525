"""Runs a job on a batch: the choice of method and layout, and the derivatives.

Values come from the fast passes, which JAX never differentiates. The derivative of a log-likelihood comes from the
`gradient` job. Any other derivative, that job's own included, is autodiff of the same passes on full weights.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxinfer._numerics import batching, device
from jaxinfer._numerics.compile import protected
from jaxinfer._numerics.loops import Outputs
from jaxinfer._sequences import Method
from jaxinfer.lgssm import _jobs
from jaxinfer.lgssm._model import Masks, Model
from jaxinfer.lgssm._parallel import CHUNK, Parallel
from jaxinfer.lgssm._sequential import OnCpu, Sequential

type Job = Callable[[_jobs.Problem], Outputs]

# On the CPU, a batch runs in blocks of this many sequences, or one by one if it would not fill a SIMD register.
BLOCK, FEWEST_LANES = 128, 8
# An accelerator spends its time on launches, and so gains from the parallel method, for few enough long sequences.
PARALLEL_STEPS, PARALLEL_BATCH = 256, 1024


def _run_in_lanes(job: Job, runner: _jobs.Runner, model: Model, masks: Masks, differentiable: bool = False) -> Outputs:
    """The outputs, of which those that all sequences share have a batch axis of length one."""
    model, masks = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (model, masks))
    return {
        name: jnp.moveaxis(x, -1, 0) for name, x in job(_jobs.prepare(model, masks, runner, differentiable)).items()
    }


def _run(job: Job, runner: _jobs.Runner, model: Model, masks: Masks, differentiable: bool = False) -> Outputs:
    return batching.spread(
        _run_in_lanes(job, runner, model, masks, differentiable), batching.batch_size((model, masks))
    )


def _run_sharing(job: Job, runner: _jobs.Runner, block: int, model: Model, masks: Masks) -> Outputs:
    """`_run` on blocks of sequences. Covariances do not depend on the values seen, so equal gaps share them."""

    def run(masks: Masks) -> Outputs:
        outputs = batching.map_blocks(functools.partial(_run_in_lanes, job, runner), (model, masks), block)
        return batching.spread(outputs, size)

    size = batching.batch_size((model, masks))
    if block == 1 or batching.batch_size(masks) == 1 or batching.batch_size(model.covariance_inputs()) > 1:
        return run(masks)
    first = jax.tree.map(lambda mask: mask[:1], masks)
    alike = jnp.stack([(mask == mask[:1]).all() for mask in jax.tree.leaves(masks)]).all()
    return lax.cond(alike, lambda: run(first), lambda: run(masks))


def _values(job: Job, method: Method, model: Model, masks: Masks) -> Outputs:
    size, length = batching.batch_size((model, masks)), model.y.shape[1]
    few_and_long = not device.is_cpu() and size <= PARALLEL_BATCH and length >= PARALLEL_STEPS
    if length > CHUNK and (method == "parallel" or (method == "auto" and few_and_long)):
        return _run(job, Parallel(), model, masks)
    if device.is_cpu():
        return _run_sharing(job, OnCpu(), 1 if size < FEWEST_LANES else BLOCK, model, masks)
    if size > PARALLEL_BATCH:
        return _run_sharing(job, Sequential(), size, model, masks)
    return _run(job, Sequential(), model, masks)


def infer(job: Job, method: Method, model: Model, masks: Masks) -> Outputs:
    """The outputs of `job`, each `(B, T or 1, rows, columns)`."""
    return protected(functools.partial(_infer, job, method))(model, masks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _infer(job: Job, method: Method, model: Model, masks: Masks) -> Outputs:
    return batching.absorb_vmap(functools.partial(_values, job, method))(model, masks)


@_infer.defjvp
def _infer_jvp(
    job: Job, method: Method, primals: tuple[Model, Masks], tangents: tuple[Model, Masks]
) -> tuple[Outputs, Outputs]:
    (model, masks), change = primals, tangents[0]
    outputs: Outputs = {}
    changes: Outputs = {}
    if job is not _jobs.likelihood:
        run = functools.partial(_run, job, Sequential(), masks=masks, differentiable=True)
        outputs, changes = jax.jvp(run, (model,), (change,))
    if job in (_jobs.likelihood, _jobs.filtered, _jobs.smoothed):
        # If only the likelihood is used, the compiler drops the pass above.
        gradient = infer(_jobs.gradient, method, model, masks)
        outputs["log_likelihood"] = gradient.pop("log_likelihood")
        terms = [(g * getattr(change, name)).sum((1, 2, 3), keepdims=True) for name, g in gradient.items()]
        changes["log_likelihood"] = functools.reduce(jnp.add, terms)
    return outputs, changes
