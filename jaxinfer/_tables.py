"""Conversion and checks for models of rows `(N, D)`.

A pass over the data costs as much as a prediction. So the data are not searched for bad values beforehand: compiled
code turns those into NaN, and `explain` then names the cause.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.rows import rough_mean
from jaxinfer._numerics.small import rows_times, stored
from jaxinfer._streams import Stream, example, fold
from jaxinfer.constraints import declared, nonnegative, with_fields

# `project` centres so many entries at a time.
PROJECTED = 2**22


class Table(NamedTuple):
    """Checked rows."""

    x: Array  # (N, D), less `shift`
    shift: Array | None  # (D,)
    y: Any  # (N, ...), or None
    weights: Array | None  # (N,)
    # For rows that stand in for a stream: the points near their mean from which `x` and `y` are already measured.
    x_origin: Array | None = None
    y_origin: Array | None = None

    @property
    def checked_weights(self) -> Array | None:
        """With NaN for a negative one, which a trace cannot refuse."""
        return None if self.weights is None else jnp.where(self.weights < 0, jnp.nan, self.weights)

    @property
    def count(self) -> Any:
        """The total weight."""
        return np.asarray(len(self.x), self.x.dtype) if self.weights is None else self.weights.sum()

    def centers(self, intercept: bool) -> tuple[Array, Array]:
        """A point among the rows, as given and as in `x`. The two differ by exactly the shift."""
        center = self.x_origin
        if center is None:
            center = rough_mean(self.x, self.weights) if intercept else jnp.zeros_like(self.x[0])
        if self.shift is None:
            return center, center
        given = lax.optimization_barrier(center + self.shift)
        return given, given - self.shift


def as_matrix(name: str, x: Any, features: int | None = None) -> Any:
    """The rows of an array, which is one feature if it is 1-D."""
    x = _inputs.as_array(name, x)
    shape, size = x.shape, "D" if features is None else features
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or features not in (None, x.shape[1]):
        hint = ""
        if shape[:1] == (features,):
            hint = f"; one row is (1, {size})" if len(shape) == 1 else "; rows are the first axis, so transpose it"
        raise ValueError(f"{name} must have shape (N, {size}), but got {shape}{hint}")
    if x.size == 0:
        raise ValueError(f"{name} must not be empty, but got shape {shape}")
    return x


def _shift_for(x: np.ndarray) -> np.ndarray | None:
    """A float32 value within each column that lies far from zero, and zero for the others."""
    _inputs.check_variation("x", x)
    few = _inputs.glance(x)
    spread, size = _inputs.extent(few)
    distant = (
        _inputs.distant_columns(x) & (spread > np.finfo(np.float32).eps * size) & (size < np.finfo(np.float32).max)
    )
    return np.where(distant, few[len(few) // 2], 0).astype(np.float32) if distant.any() else None


def accept(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    origin: Any = None,
    features: int | None = None,
    labels: bool = False,
    **others: Any,
) -> tuple[Table, dict[str, Any]]:
    """Bring rows and `others` to one dtype, and check their shapes.

    Args:
        x: The features.
        y: Targets, with one entry or row for each row of `x`.
        sample_weight: `(N,)`.
        origin: A point that may be subtracted from concrete `x` before it is rounded, which keeps the digits of a
            timestamp. `"auto"` picks one where that is needed.
        features: The number of columns that `x` must have.
        labels: Whether `y` holds classes, and so has no say in the dtype.
        others: Arrays, or `None`.
    """
    values = {"x": x, "y": y, "sample_weight": sample_weight} | others
    arrays = {name: _inputs.as_array(name, value) for name, value in values.items() if value is not None or name == "x"}
    ignored = ("sample_weight", "y") if labels else ("sample_weight",)
    dtype = _inputs.common_float(values, {name: a for name, a in arrays.items() if name not in ignored})
    x, shift = as_matrix("x", arrays.pop("x"), features), None
    if dtype == np.float32 and x.dtype != dtype and x.dtype.itemsize >= 4 and not _inputs.is_traced(x):
        if isinstance(origin, str):
            shift = _shift_for(np.asarray(x))
        elif origin is None or _inputs.is_traced(origin):
            _inputs.check_variation("x", x)
        else:
            shift = np.asarray(origin, dtype)
    if shift is not None:
        with np.errstate(over="ignore"):
            x = np.subtract(np.asarray(x), shift, out=np.empty(x.shape, dtype), dtype=float)
    for name in ("y", "sample_weight"):
        if name in arrays and arrays[name].shape[:1] != x.shape[:1]:
            raise ValueError(
                f"{name} must have one entry for each of the {len(x)} rows of x, but got shape {arrays[name].shape}"
            )
    if "y" in arrays and not labels and dtype == np.float32:
        _inputs.check_variation("y", arrays["y"])
    arrays = values | {name: _inputs.cast(a, dtype) for name, a in arrays.items()}
    if (weights := arrays["sample_weight"]) is not None:
        _inputs.check_shape("sample_weight", weights, (len(x),))
        nonnegative.check("sample_weight", weights)
        if _inputs.first_fault(lambda _, w: ~w.any(), weights) is not None:
            raise ValueError("sample_weight must have a positive entry, but all are zero")
    return Table(_inputs.cast(x, dtype), shift, arrays["y"], weights), {name: arrays[name] for name in others}  # type: ignore[arg-type]


def accept_params[Model](
    params: Model, kind: type[Model], axes: dict[str, str], x: Any = ..., sample_weight: Any = None, **others: Any
) -> tuple[Model, Any, dict[str, Any]]:
    """Check the parameters of a model of rows, against any rows, and bring them and `others` to one dtype.

    `axes` spells the shape of each field with a letter for each axis, in which `D` counts the features.
    """
    _inputs.check_type(params, kind)
    fields = {name: value for name, value, _ in declared(params)}
    sizes: dict[str, int] = {}
    for name, value in fields.items():
        shape = _inputs.as_array(name, value).shape
        if len(shape) != len(axes[name]) or 0 in shape:
            hint = "; batch parameters with jax.vmap" * (len(shape) > len(axes[name]))
            raise ValueError(f"{name} must have shape ({', '.join(axes[name])}), but got {shape}{hint}")
        expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes[name], shape, strict=True))
        _inputs.check_shape(name, np.broadcast_to(0, shape), expected)
    if x is ...:
        table, arrays = None, _inputs.as_floats(fields | others)
    else:
        table, arrays = accept(x, None, sample_weight, features=sizes["D"], **fields, **others)
    for name, _, constraint in declared(params):
        constraint.check(name, arrays[name])
    return with_fields(params, {name: arrays.pop(name) for name in fields}), table, arrays


def accept_latents[Model](
    params: Model, kind: type[Model], axes: dict[str, str], name: str, value: Any
) -> tuple[Model, Any]:
    """The same against `(N, M)` values of the latent variables."""
    params, _, arrays = accept_params(
        params, kind, axes, **{name: _inputs.as_array(name, value) if value is None else value}
    )
    field, spelled = next((field, spelled) for field, spelled in axes.items() if "M" in spelled)
    latents = as_matrix(name, arrays[name], getattr(params, field).shape[spelled.index("M")])
    check_finite(**{name: latents})
    return params, latents


def project(x: Array, mean: Array | None, matrix: Array, offset: Array | float = 0.0) -> Array:
    """`offset + (x - mean) @ matrix`; NaN for a row that is not finite."""

    def block(x: Array) -> Array:
        result = offset + rows_times(x, matrix, mean)
        return stored(jnp.where(jnp.isinf(result), jnp.nan, result))

    return Blocks.of_about(len(x), max(PROJECTED // x.shape[1], 1)).each(block, x)


def as_components(num_components: Any, table: Table) -> int:
    """A number of directions among the rows."""
    count, shape = _inputs.as_count("num_components", num_components), table.x.shape
    if count > min(shape):
        raise ValueError(f"num_components must be at most the number of rows and of columns, {shape}, but got {count}")
    return count


def as_clusters(name: str, value: Any, table: Table) -> int:
    count = _inputs.as_count(name, value)
    if count > len(table.x):
        raise ValueError(f"{name} must be at most the number of rows, {len(table.x)}, but got {count}")
    return count


def has_gaps(table: Table) -> bool:
    """Whether concrete rows for a fit have any NaN. Each feature needs an observation that has weight."""
    if not _inputs.gave_nan(table.x, ()):
        return False
    x = np.asarray(table.x)
    used = True if table.weights is None or _inputs.is_traced(table.weights) else np.asarray(table.weights)[:, None] > 0
    check_seen((~np.isnan(x) & used).any(0))
    return True


def check_seen(seen: Any) -> None:
    """`seen` says for each feature whether it has an observation."""
    if not seen.all():
        raise ValueError(f"x must have an observation of each feature, but feature {seen.argmin()} has none")


def as_vector(name: str, y: Any) -> Any:
    """`(N,)` from that or one column."""
    _inputs.check_shape(name, y, y.shape[:1], (len(y), 1))
    return y if y.ndim == 1 else y[:, 0]


@compiled()
def weighted_sum(values: Array, weights: Array | None) -> Array:
    """The sum over the rows, in which one of no weight has no say even if it is infinite."""
    if weights is None:
        return values.sum(0)
    values = jnp.where((weights == 0) & jnp.isinf(values.T), 0, values.T)
    return (jnp.where(weights < 0, jnp.nan, weights) * values).sum(-1)


def check_finite(**arrays: Any) -> None:
    for name, x in arrays.items():
        if x is not None and (where := _inputs.first_fault(lambda xp, x: ~xp.isfinite(x), x)) is not None:
            place = ", ".join(f"{axis} {i}" for axis, i in zip(("row", "column"), where, strict=False))
            if np.isnan(np.asarray(x)[where]):
                raise ValueError(f"{name} is NaN at {place}; this model takes no missing values, so drop or fill them")
            raise ValueError(f"{name} must be finite, but is infinite in {x.dtype} at {place}")


def explain(result: Any, table: Table | Stream, missing: bool = False, cause: str | None = None) -> None:
    """Raise the cause of any NaN in a concrete array computed from `table`, which may have `missing` values.

    If the data are finite, that is the model's own `cause`, or by default an overflow.
    """

    def check(table: Table) -> None:
        check_finite(x=jnp.where(jnp.isnan(table.x), 0, table.x) if missing else table.x, y=table.y)

    if _inputs.gave_nan(result, table):
        fold(check, table)
        overflow = (
            f"the data are too large: their products overflow {example(table).x.dtype}. Give them in larger units"
        )
        raise ValueError(cause or overflow)


def explained(result: Array, table: Table | Stream, missing: bool = False, cause: str | None = None) -> Array:
    """`result`, after `explain`."""
    explain(result, table, missing, cause)
    return result
