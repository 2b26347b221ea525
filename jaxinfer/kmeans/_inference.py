"""The centres, and the labels and the cost that they give."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import nearest
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, parameters


@parameters
class Params(Replaceable):
    """Clusters.

    Attributes:
        centers: `(K, D)`.
    """

    centers: Array


def accept(params: Params, x: Any, sample_weight: Any = None) -> tuple[Params, Table]:
    return _tables.accept_params(params, Params, {"centers": "KD"}, x, sample_weight)[:2]


@compiled()
def _predict(params: Params, x: Array) -> Array:
    labels, squares = nearest.assign(params.centers, x)
    return jnp.where(jnp.isfinite(squares) & jnp.isfinite(params.centers).all(), labels, -1)


@on_any_mesh
def predict(params: Params, x: Any) -> Array:
    """The nearest centre to each row, `(N,)`. Under a trace, a row that is not finite gets -1.

    Example:
        >>> print(predict(Params([[0.0], [10.0]]), [1.0, 7.0, 4.0]))
        [0 1 0]
    """
    params, table = accept(params, x)
    return _tables.explained(_predict(params, table.x), table)


@compiled()
def _cost(params: Params, table: Table) -> Array:
    squares = nearest.assign(params.centers, table.x)[1]
    valid = jnp.isfinite(squares) & jnp.isfinite(params.centers).all()
    return _tables.weighted_sum(jnp.where(valid, squares, jnp.nan), table.weights)


@pooling
def cost(params: Params, x: Any, *, sample_weight: Any = None) -> Array:
    """The sum of the squared distances from the rows to their nearest centres, with any `(N,)` weights."""
    params, table = accept(params, x, sample_weight)
    return _tables.explained(_cost(params, table), table)


def num_params(params: Params) -> int:
    """The coordinates of the centres."""
    _inputs.check_type(params, Params)
    return int(np.size(params.centers))
