"""Parameters and data in the one form that inference runs on."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.lgssm._params import Data, Params


class Model(NamedTuple):
    """The differentiable inputs, each `(B or 1, T or 1, rows, columns)`, with inputs folded into the offsets."""

    initial_mean: Array
    initial_cov: Array
    transition_matrix: Array
    transition_offset: Array | None
    transition_cov: Array
    emission_matrix: Array
    emission_cov: Array
    y: Array  # less its offset, and zero where missing
    initial_basis: Array | None = None  # if given, `initial_cov` is that of the coordinates in this basis

    def covariance_inputs(self) -> tuple[Array | None, ...]:
        """The fields on which the covariances of the states depend."""
        initial = self.initial_cov, self.initial_basis
        return *initial, self.transition_matrix, self.transition_cov, self.emission_matrix, self.emission_cov


class Masks(NamedTuple):
    observed: Array  # (B, T, D, 1)
    active: Array | None  # (B, T, 1, 1), false past the end of a sequence; None if all have full length


def steps_before(end: Array | int, length: int) -> Array:
    """The mask `(B or 1, T, 1, 1)` of the steps before `end`."""
    return jnp.arange(length)[None, :, None, None] < jnp.reshape(end, (-1, 1, 1, 1))


def side(params: Params, name: str, inputs: Array | None, used: Array) -> tuple[Array, Array, Array | None]:
    """The matrix, covariance and total offset of the `"transition"` or the `"emission"`, in the layout of `Model`.

    `used` is a mask from `steps_before`. Time-varying values are zero at the other steps, whatever they held.
    """

    def per_step(x: Array) -> Array:
        if x.ndim == 2:
            return x[None, None]
        x = jnp.pad(x, [(0, used.shape[1] - len(x)), (0, 0), (0, 0)])
        return jnp.where(used, x[None], 0)

    matrix, cov = (per_step(getattr(params, f"{name}_{part}")) for part in ("matrix", "cov"))
    offset, input_matrix = getattr(params, f"{name}_offset"), getattr(params, f"{name}_input_matrix")
    if offset is not None:
        offset = per_step(offset[..., None])
    if input_matrix is not None and inputs is not None:
        driven = (per_step(input_matrix) * jnp.where(used, inputs[:, :, None], 0)).sum(-1, keepdims=True)
        offset = driven if offset is None else offset + driven
    return matrix, cov, offset


def extend(data: Data, steps: int) -> tuple[Data, Array]:
    """The data with so many missing steps after the end of each sequence; and the `(B,)` ends before."""
    batch, length, _ = data.y.shape
    ends = jnp.full(batch, length) if data.lengths is None else data.lengths
    y = jnp.where(steps_before(ends, length + steps)[..., 0], jnp.pad(data.y, [(0, 0), (0, steps), (0, 0)]), jnp.nan)
    lengths = None if data.lengths is None else jnp.where(ends < 0, -1, ends + steps)
    return Data(y, data.inputs, lengths), ends


def build(params: Params, data: Data) -> tuple[Model, Masks]:
    """Put checked parameters and data into the form of `Model`."""
    y, length = data.y[..., None], data.y.shape[1]
    end = length if data.lengths is None else data.lengths
    active = steps_before(end, length)
    transition_matrix, transition_cov, transition_offset = side(
        params, "transition", data.inputs, steps_before(end - 1, length)
    )
    emission_matrix, emission_cov, emission_offset = side(params, "emission", data.inputs, active)
    observed = ~jnp.isnan(y) & active
    y = jnp.where(jnp.isinf(y), jnp.nan, y)
    if data.lengths is not None:
        y = jnp.where(((data.lengths < 0) | (data.lengths > length))[:, None, None, None], jnp.nan, y)
    model = Model(
        initial_mean=params.initial_mean[None, None, :, None],
        initial_cov=params.initial_cov[None, None],
        transition_matrix=transition_matrix,
        transition_offset=transition_offset,
        transition_cov=transition_cov,
        emission_matrix=emission_matrix,
        emission_cov=emission_cov,
        y=jnp.where(observed, y if emission_offset is None else y - emission_offset, 0),
    )
    return model, Masks(observed, None if data.lengths is None else active)
