"""What the regressions share: the linear predictor `offset + (x - center) @ weights`, and its standard errors."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _tables
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.factor import safe_sqrt
from jaxinfer._numerics.least_squares import precise_dot
from jaxinfer._numerics.rows import Rows, rough_mean
from jaxinfer._streams import Chunks, when
from jaxinfer._streams.stand_ins import stand_ins
from jaxinfer._tables import Table
from jaxinfer.constraints import Constraint, Replaceable, declared


class Predictor(Replaceable):
    """Parameters with `weights`, `offset` and `center`."""

    @property
    def intercept(self: Any) -> Array:
        """The predictor at `x = 0`. Far from the data it has fewer digits than `offset`."""
        arrays = _inputs.as_floats({"weights": self.weights, "offset": self.offset, "center": self.center})
        return jnp.asarray(arrays["offset"]) if self.center is None else _intercept(**arrays)


class StandardErrors(NamedTuple):
    """Shaped as the parameters of the same names."""

    weights: Array
    intercept: Array


@compiled()
def _intercept(weights: Array, offset: Array, center: Array) -> Array:
    """Leading axes, which come from a fit under `vmap`, are a batch."""
    if weights.ndim > center.ndim:
        weights, center = weights.mT, center[..., None, :]
    offset = jnp.broadcast_to(offset, weights.shape[:-1])[..., None]
    point = jnp.concatenate([jnp.ones_like(center[..., :1]), -center], -1)
    return precise_dot(jnp.concatenate([offset, weights], -1), point)


def accept[Model: Predictor](
    params: Model,
    kind: type[Model],
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    labels: bool = False,
    **others: Any,
) -> tuple[Model, Table, dict[str, Any]]:
    """Check parameters with `(D,)` or `(D, M)` weights against rows, and bring them and `others` to one dtype."""
    _inputs.check_type(params, kind)
    constraints = {name: constraint for name, _, constraint in declared(params)}
    fields = {name: getattr(params, name) for name in constraints}
    shape = _inputs.as_array("weights", fields.get("weights")).shape
    if len(shape) not in (1, 2):
        raise ValueError(f"weights must have shape (D,) or (D, M), but got {shape}; batch parameters with jax.vmap")
    center = fields.get("center")
    _inputs.check_shape("offset", _inputs.as_array("offset", fields.get("offset")), shape[1:], ())
    if center is not None:
        _inputs.check_shape("center", _inputs.as_array("center", center), shape[:1])
    table, arrays = _tables.accept(
        x, y, sample_weight, origin=center, features=shape[0], labels=labels, **fields, **others
    )
    for name, constraint in constraints.items():
        constraint.check(name, arrays[name])
    return params.replace(**{name: arrays.pop(name) for name in fields}), table, arrays


def accept_for_fit(x: Any, y: Any, sample_weight: Any, intercept: bool, **options: Any) -> tuple[Table, dict[str, Any]]:
    """The rows of a regression, or for `Chunks` a few that stand in for them; and the options in their dtype."""
    if isinstance(x, Chunks):
        table = stand_ins(x, {"x": x, "y": y, "sample_weight": sample_weight}, intercept)
        arrays = {name: None if value is None else _inputs.as_array(name, value) for name, value in options.items()}
        return table, {name: None if a is None else _inputs.cast(a, table.x.dtype) for name, a in arrays.items()}
    return _tables.accept(x, required("y", y), sample_weight, origin="auto" if intercept else None, **options)


def required(name: str, value: Any) -> Any:
    """`value`, unless it is `None`, which would pass for an argument that does not apply."""
    return _inputs.as_array(name, value) if value is None else value


def check_hyperparameter(name: str, value: Any, constraint: Constraint, shapes: Collection[tuple[int, ...]]) -> None:
    if value is not None:
        _inputs.check_shape(name, value, (), *shapes)
        constraint.check(name, value)


def check_resolved(weights: Array, table: Table) -> None:
    """Refuse a concrete fit without a prior that gave a feature no weight because its squares underflow."""
    least = 100 * np.sqrt(np.finfo(table.x.dtype).tiny)

    def faults(xp: Any, weights: Array, x: Array) -> Array:
        unused = ~weights.reshape(x.shape[1], -1).any(1)
        # Only a feature without weight is worth a pass over the rows.
        spreads = when(~unused, lambda: xp.zeros(len(unused), x.dtype), lambda: xp.ptp(x, 0))
        return unused & (spreads > 0) & (spreads < least)

    if place := _inputs.first_fault(faults, weights, table.x):
        raise ValueError(
            f"x varies by only {np.ptp(np.asarray(table.x)[:, place[0]]):.3g} in feature {place[0]}, whose square "
            f"underflows {table.x.dtype}; give it in smaller units, or leave it out"
        )


def local_center(params: Any, table: Table) -> Array:
    """The centre of the parameters, as a row of `table.x`."""
    center = jnp.zeros_like(table.x[0]) if params.center is None else params.center
    return center if table.shift is None else center - table.shift


@compiled()
def scores(params: Any, table: Table) -> Array:
    """The predictor for each row; NaN for one that is not finite."""
    center = None if params.center is None else local_center(params, table)
    return _tables.project(table.x, center, params.weights, params.offset)


def errors(params: Any, table: Table) -> Array:
    """`y` less the predictor, `(N, M)`. The offset goes first, so that targets far from zero keep their digits."""
    y = jnp.where(jnp.isinf(table.y), jnp.nan, table.y).reshape(len(table.x), -1)
    return y - params.offset - scores(params.replace(offset=jnp.zeros_like(params.offset)), table).reshape(y.shape)


def normal_log_density(error: Array, variance: Array) -> Array:
    return -((error * lax.rsqrt(variance)) ** 2 + jnp.log(2 * jnp.pi * variance)) / 2


def has_intercept(params: Any) -> bool:
    return params.center is not None or _inputs.is_traced(params.offset) or bool(np.any(params.offset))


def rows_for_fit(table: Table, intercept: bool, labels: bool = False) -> tuple[Rows, Array]:
    """The rows about a point among them, and the features of that point."""
    center, local = table.centers(intercept)
    y = table.y.reshape(len(table.x), -1)
    if table.y_origin is not None:
        return Rows(table.x, y, table.weights, local, table.y_origin.ravel(), intercept, centered=True), center
    y_center = lax.stop_gradient(rough_mean(y, table.weights)) if intercept and not labels else jnp.zeros_like(y[0])
    return Rows(table.x, y, table.checked_weights, local, y_center, intercept), center


def noise_floor(rows: Rows) -> Array:
    """The variance of the rounding of each output, `(M,)`. It keeps the likelihood of an exact fit finite."""
    info, y = jnp.finfo(rows.y.dtype), lax.stop_gradient(rows.y + rows.y_center if rows.centered else rows.y)
    size = rough_mean(jnp.abs(y), lax.stop_gradient(rows.weights))
    return jnp.maximum((info.eps / 2 * jnp.where(size > 0, size, 1)) ** 2, info.tiny)


def coefficients_at(params: Any, center: Array) -> Array:
    """`(1 + D, M)`: the offset at another centre, then the weights."""
    weights = params.weights.reshape(len(center), -1)
    offset = _intercept(weights, params.offset, -center if params.center is None else params.center - center)
    return jnp.concatenate([offset[None], weights])


@compiled()
def standard_errors(cov_root: Array, center: Array | None) -> StandardErrors:
    """From a root of the covariance of the offset at `center` and the weights, `(1 + D, ..., R)`."""
    at_zero = cov_root[0] if center is None else cov_root[0] - jnp.tensordot(center, cov_root[1:], 1)
    return StandardErrors(safe_sqrt((cov_root[1:] ** 2).sum(-1)), safe_sqrt((at_zero**2).sum(-1)))
