"""The user's density, and the checks of arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._fitting.free import as_pytree
from jaxinfer._fitting.objective import as_scalar, as_static
from jaxinfer._tables import Table


@dataclasses.dataclass(frozen=True)
class Density:
    """Equal functions compare equal, and so are compiled once."""

    function: Callable[[Any, Array], Any]

    def __call__(self, params: Any, point: Array) -> Array:
        hint = f"it is given one point of shape {point.shape}, so sum over the features"
        try:
            value = self.function(params, point)
        except (TypeError, ValueError) as error:
            if isinstance(error, jax.errors.JAXTypeError) or "shape" not in str(error):
                raise
            raise ValueError(
                f"log_density must take one row of x, of shape {point.shape}, but failed: {error} Rows are the first "
                "axis of x, so it may need transposing"
            ) from error
        return as_scalar("log_density", value, hint).astype(point.dtype)


def accept(log_density: Any, params: Any, x: Any, sample_weight: Any = None) -> tuple[Density, Any, Table]:
    """Bring the rows and the floats among `params` to one dtype."""
    density, (leaves, structure) = Density(as_static("log_density", log_density)), as_pytree(params)
    floats = {
        str(i): x for i, x in enumerate(leaves) if jnp.issubdtype(_inputs.as_array("params", x).dtype, jnp.floating)
    }
    table, floats = _tables.accept(x, None, sample_weight, **floats)
    leaves = [floats[str(i)] if str(i) in floats else _inputs.as_array("params", x) for i, x in enumerate(leaves)]
    return density, jax.tree.unflatten(structure, leaves), table


def explained(result: Array, table: Table) -> Array:
    """`result`, unless it is concrete and bad rows made it NaN. The density may give NaN for reasons of its own."""
    if _inputs.gave_nan(result, table):
        _tables.check_finite(x=table.x)
    return result


def spoiled(values: Array, x: Array) -> Array:
    """NaN for a row that is not finite, even where the density does not look at it."""
    return jnp.where(jnp.isfinite(x).all(-1), values.T, jnp.nan).T
