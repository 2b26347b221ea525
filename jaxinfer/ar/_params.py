"""The parameters of the model, and the checks of parameters and data at the public boundary."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics.values import assume, is_remote
from jaxinfer.constraints import Replaceable, declared, field, parameters, positive_semidefinite


@parameters
class Params(Replaceable):
    """An autoregression of order `p` over `D` features.

    Attributes:
        coefficients: `(p, D, D)`. Entry `i` is the matrix of lag `i + 1`, with a row for each predicted feature.
        offset: `(D,)`, the intercept. It is not the mean, which `stationary_distribution` gives.
        noise_cov: `(D, D)`.
        initial_mean: The mean of the first `p` steps, oldest first: `(p, D)` or flattened. `None` for no initial law.
        initial_cov: `(p * D, p * D)`, their covariance. It is `None` if and only if the mean is.
    """

    coefficients: Array
    offset: Array
    noise_cov: Array = field(constraint=positive_semidefinite)
    initial_mean: Array | None = None
    initial_cov: Array | None = field(constraint=positive_semidefinite, default=None)

    @property
    def order(self) -> int:
        """The number of lags, `p`."""
        return np.shape(self.coefficients)[-3]


def is_joint(params: Params) -> bool:
    """Whether there are first steps with a law of their own."""
    return params.initial_mean is not None and params.order > 0


class Data(NamedTuple):
    """Checked data."""

    sequences: Array  # as the user gave them
    lengths: Array | None  # (B,)

    @property
    def ends(self) -> Array:
        """The `(B,)` lengths, given or not."""
        batch, length, _ = _sequences.sequence_shape("y", self.sequences)
        return jnp.full(batch, length, jnp.int32) if self.lengths is None else self.lengths

    @property
    def active(self) -> Array:
        """`(B, T, 1)`, false past the end of a sequence."""
        return jnp.arange(_sequences.sequence_shape("y", self.sequences)[1])[:, None] < self.ends[:, None, None]

    @property
    def y(self) -> Array:
        """`(B, T, D)`, zero past the end of a sequence. One whose length is out of range is infinite, so invalid."""
        y = _sequences.as_batch(self.sequences)
        if self.lengths is None:
            return y
        valid = (self.lengths >= 0) & (self.lengths <= y.shape[1])
        return jnp.where(valid[:, None, None], jnp.where(self.active, y, 0), jnp.inf)

    def unbatch(self, results: Any) -> Any:
        return _sequences.unbatch(results, self.sequences.ndim == 3)


def accept_params(params: Params, y: Any = None) -> tuple[Params, Any]:
    """Check the parameters, and bring them and `y` to one dtype."""
    _inputs.check_type(params, Params)
    arrays = _inputs.as_floats(vars(params) | {"y": y}, ("y",))
    y, params = arrays.pop("y"), Params(**arrays)
    for name in ("coefficients", "offset", "noise_cov"):
        if arrays[name] is None:
            raise ValueError(f"{name} must be an array, but got None")
    shape = params.coefficients.shape
    if len(shape) != 3 or not 0 < shape[1] == shape[2]:
        raise ValueError(
            f"coefficients must have shape (order, D, D), but got {shape}; a scalar series has (order, 1, 1), and "
            "parameters are batched with jax.vmap"
        )
    if (params.initial_mean is None) != (params.initial_cov is None):
        raise ValueError("initial_mean and initial_cov must be given together, but one of them is None")
    order, size, _ = shape
    shapes: dict[str, list[tuple[int, ...]]] = {
        "coefficients": [shape],
        "offset": [(size,)],
        "noise_cov": [(size, size)],
        "initial_mean": [(order, size), (order * size,)],
        "initial_cov": [(order * size, order * size)],
    }
    for name, value, constraint in declared(params):
        _inputs.check_shape(name, value, *shapes[name], hint=f" (order {order}, D={size} features)")
        constraint.check(name, value)
    return params, y


def accept_data(y: Any, lengths: Any, size: int | None = None) -> tuple[Data, bool | None]:
    """Check converted data. Also says whether they have gaps, or `None` if that is known only at run time."""
    length = _sequences.sequence_shape("y", y, size)[1]
    data = Data(y, _sequences.as_lengths(lengths, y))
    if assume(jnp.isfinite, y):
        return data, False
    xp: Any = jnp if is_remote(y) or _inputs.is_traced(data) else np
    if xp is np and np.isfinite(y).all():
        return data, False
    _sequences.check_sequence_values("y", y, data.lengths, missing=True)
    missing = _sequences.as_batch(xp.isnan(y))
    if data.lengths is not None:
        missing = missing & (np.arange(length) < data.lengths[:, None])[:, :, None]
    gaps = missing.any()  # concrete under `grad` alone
    return data, None if _inputs.is_traced(gaps) else bool(gaps)


def accept(params: Params, y: Any, lengths: Any) -> tuple[Params, Data, bool | None]:
    """Convert and check the arguments of a public function."""
    params, y = accept_params(params, _inputs.as_array("y", y) if y is None else y)
    return params, *accept_data(y, lengths, len(params.offset))


def check_density(result: Array, arguments: Any) -> None:
    """Explain a NaN that checked arguments gave."""
    if _inputs.gave_nan(result, arguments):
        raise ValueError(
            "a one-step prediction of y has no density: its covariance is singular or has overflowed. Add noise to "
            "noise_cov and initial_cov, drop redundant features, or check that the model is not explosive"
        )


def num_params(params: Params) -> int:
    """The number of free parameters: all entries, less the symmetry of the covariances."""
    params, _ = accept_params(params)
    return sum(
        (value.size + len(value)) // 2 if constraint is positive_semidefinite else value.size
        for _, value, constraint in declared(params)
    )
