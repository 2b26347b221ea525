"""The parameters of the model, and the checks of parameters and data at the public boundary."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer.constraints import Replaceable, declared, field, parameters, positive_semidefinite


@parameters
class Params(Replaceable):
    """A linear Gaussian state-space model with `K` states, `D` observed features and `U` inputs.

    One extra leading axis on a `transition_*` or `emission_*` field is time. `transition_*[t]` takes step `t` to
    `t + 1`, so it has `T - 1` entries, or `T` with the last unused. Covariances may be singular so long as each
    one-step prediction of `y` has a density.

    Attributes:
        initial_mean: `(K,)`, the mean of `x[0]`.
        initial_cov: `(K, K)`, its covariance.
        transition_matrix: `A`, `(K, K)`.
        transition_cov: `Q`, `(K, K)`.
        emission_matrix: `C`, `(D, K)`.
        emission_cov: `R`, `(D, D)`.
        transition_offset: `b`, `(K,)`, or `None` for none.
        emission_offset: `d`, `(D,)`, or `None`.
        transition_input_matrix: `B`, `(K, U)`, or `None`.
        emission_input_matrix: `D`, `(D, U)`, or `None`.
    """

    initial_mean: Array
    initial_cov: Array = field(constraint=positive_semidefinite)
    transition_matrix: Array = field()
    transition_cov: Array = field(constraint=positive_semidefinite)
    emission_matrix: Array = field()
    emission_cov: Array = field(constraint=positive_semidefinite)
    transition_offset: Array | None = None
    emission_offset: Array | None = None
    transition_input_matrix: Array | None = None
    emission_input_matrix: Array | None = None


class Data(NamedTuple):
    """Checked data."""

    sequences: Array  # as the user gave them
    inputs: Array | None  # (B or 1, T, U)
    lengths: Array | None  # (B,)

    @property
    def y(self) -> Array:
        """`(B, T, D)`."""
        return _sequences.as_batch(self.sequences)

    def unbatch(self, results: Any) -> Any:
        return _sequences.unbatch(results, self.sequences.ndim == 3)


def varies(name: str, value: Any) -> bool:
    """Whether a field has a time axis."""
    return not name.startswith("initial") and value.ndim == (2 if name.endswith("offset") else 3)


def input_size(params: Params) -> int | None:
    matrices = [x for x in (params.transition_input_matrix, params.emission_input_matrix) if x is not None]
    return matrices[0].shape[-1] if matrices else None


def convert(params: Params, data: tuple[str, ...] = (), **others: Any) -> tuple[Params, dict[str, Any]]:
    """Bring the parameters and `others` to one dtype, and check the parameters' shapes apart from their time axes."""
    _inputs.check_type(params, Params)
    arrays = _inputs.as_floats(vars(params) | others, data)
    params = Params(**{name: arrays[name] for name in vars(params)})
    for name, ranks in (("initial_mean", (1,)), ("emission_matrix", (2, 3))):
        if arrays[name] is None or arrays[name].ndim not in ranks or arrays[name].size == 0:
            expected = "(K,); batch parameters with jax.vmap" if ranks == (1,) else "(D, K) or (T, D, K)"
            raise ValueError(f"{name} must have shape {expected}, but got {np.shape(arrays[name])}")
    states, size = len(params.initial_mean), params.emission_matrix.shape[-2]
    driven = [x.shape[-1] for name, x, _ in declared(params) if name.endswith("input_matrix") and x.ndim > 1]
    for name, value in vars(params).items():
        kind, part = name.split("_", 1)
        rows = size if kind == "emission" else states
        if value is None and part in ("matrix", "cov"):
            raise ValueError(f"{name} must be an array, but got None")
        if value is not None:
            columns = {"cov": (rows,), "matrix": (states,), "input_matrix": (driven[0] if driven else 1,)}.get(part, ())
            time = value.shape[:1] if varies(name, value) else ()
            _inputs.check_shape(name, value, (*time, rows, *columns), hint=f" (K={states} states, D={size} features)")
    return params, {name: arrays[name] for name in others}


def check_params(params: Params, length: int | None = None, longest: Any = None) -> None:
    """Check time axes against `length` steps if given, and the values of the `longest` steps that are in use."""
    for name, value, constraint in declared(params):
        if varies(name, value) and length is not None:
            unused = int(name.startswith("transition"))
            shapes = [(length - skip, *value.shape[1:]) for skip in (unused, 0)]
            _inputs.check_shape(name, value, *shapes, hint=f"; its first axis is time, and there are {length} steps")
            value = _sequences.steps_in_use(value, length, longest, unused)
        constraint.check(name, value)


def check_inputs_given(params: Params, inputs: Any) -> None:
    size = input_size(params)
    if size is None and inputs is not None:
        raise ValueError("inputs were given, but params has no transition_input_matrix or emission_input_matrix")
    if size is not None and inputs is None:
        raise ValueError(f"inputs with {size} per step are needed, because params has an input matrix")


def check_inputs(params: Params, inputs: Any, batch: int | None, length: int, lengths: Any) -> Any:
    """`inputs` as `(B or 1, T, U)`, or `None`. `batch` is `None` for a single sequence."""
    check_inputs_given(params, inputs)
    if (size := input_size(params)) is None:
        return None
    inputs = inputs[:, None] if inputs.ndim == 1 and size == 1 else inputs
    _inputs.check_shape("inputs", inputs, (length, size), *([] if batch is None else [(batch, length, size)]))
    inputs = inputs if inputs.ndim == 3 else inputs[None]
    if params.emission_input_matrix is None:  # the last input of each sequence moves nothing
        lengths = (np.array([length]) if lengths is None else lengths) - 1
    _sequences.check_sequence_values("inputs", inputs, lengths, missing=False)
    return inputs


def check_data(params: Params, arrays: dict[str, Any], lengths: Any, ahead: int = 0) -> Data:
    """Check converted `y` and `inputs` against the parameters, which with the inputs cover `ahead` more steps."""
    y = arrays["y"]
    batch, length, _ = _sequences.sequence_shape("y", y, params.emission_matrix.shape[-2])
    lengths = _sequences.as_lengths(lengths, y)
    _sequences.check_sequence_values("y", y, lengths, missing=True)
    length, ends = length + ahead, None if lengths is None else lengths + ahead
    check_params(params, length, ends)
    inputs = check_inputs(params, arrays["inputs"], batch if y.ndim == 3 else None, length, ends)
    return Data(y, inputs, lengths)


def accept(params: Params, y: Any, inputs: Any, lengths: Any, ahead: int = 0) -> tuple[Params, Data]:
    """Convert and check the arguments of a public function."""
    params, arrays = convert(params, ("y", "inputs"), y=y, inputs=inputs)
    return params, check_data(params, arrays, lengths, ahead)


def num_params(params: Params) -> int:
    """The number of free parameters: all entries, less symmetries and the `K * K` choices of basis for the state.

    For a model with fixed structure, such as one from `structural`, count the fitted values instead.
    """
    params, _ = convert(params)
    total = 0
    for _, value, constraint in declared(params):
        size = value.shape[-1]
        total += value.size // size * (size + 1) // 2 if constraint is positive_semidefinite else value.size
    states = len(params.initial_mean)
    # With both offsets, the origin of the state is a free choice too.
    shifts = states if params.transition_offset is not None and params.emission_offset is not None else 0
    return total - states**2 - shifts
