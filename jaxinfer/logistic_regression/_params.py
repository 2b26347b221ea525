"""The parameters, and the checks of arguments."""

import math
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _charts, _inputs, _predictor, _tables
from jaxinfer._numerics.rows import Rows
from jaxinfer._predictor import Predictor
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, field, fixed, parameters
from jaxinfer.logistic_regression._links import Link


@parameters
class Params(Predictor):
    """A linear classifier. `.intercept` is its score at `x = 0`.

    Attributes:
        weights: `(D,)` for two classes, or `(D, C)` for softmax.
        offset: The score at `center`: a scalar, or `(C,)`.
        center: `(D,)`; `None` is zero.
        link: `"logistic"`, or for two classes `"probit"`.
    """

    weights: Array
    offset: Array
    center: Array | None = field(constraint=fixed, default=None)
    link: Link = field(static=True, default="logistic")

    def _structure(self) -> dict[str, _charts.Chart | str]:
        by_class = {"weights": np.ndim(self.weights) == 2, "offset": np.ndim(self.offset) == 1}
        return {name: _charts.ZeroSum() for name in by_class if by_class[name] and columns_of(self) > 1}


@parameters
class Posterior(Replaceable):
    """A Gaussian over the offset and the weights.

    Attributes:
        mean: The parameters at its centre.
        cov_root: `(1 + D, R)`, or `(1 + D, C, R)` for softmax. Times `R` standard normals, it gives the change of the
            offset and then those of the weights.
    """

    mean: Params
    cov_root: Array

    @property
    def cov(self) -> Array:
        """The covariance of the weights: `(D, D)`, or `(D, C, D, C)`."""
        root = jnp.asarray(self.cov_root)[1:]
        return jnp.tensordot(root, root, (-1, -1), precision="highest")


def num_params(params: Params) -> int:
    """The weights and any intercepts, less the sums to zero of softmax."""
    _inputs.check_type(params, Params)
    size, *classes = np.shape(params.weights)
    return (size + _predictor.has_intercept(params)) * (classes[0] - 1 if classes else 1)


def columns_of(params: Params) -> int:
    """The number of scores."""
    return math.prod(np.shape(params.weights)[1:])


def check_link(link: Any, columns: int) -> None:
    _inputs.check_option("link", link, get_args(Link))
    if link == "probit" and columns > 1:
        raise ValueError(f"link must be 'logistic' for softmax over {columns} classes; 'probit' is for two")


def with_labels(table: Table, columns: int) -> Table:
    """The table with its labels checked and `(N,)`."""
    labels = _tables.as_vector("y", table.y)
    if place := _inputs.first_fault(lambda xp, y: ~_are_valid(xp, y, columns), labels):
        _tables.check_finite(y=labels)
        expected = "0 and 1, or -1 and 1" if columns == 1 else f"from 0 to {columns - 1}"
        hint = "; for more classes, fit with num_classes=" if columns == 1 and labels.max() > 1 else ""
        raise ValueError(f"y must hold labels {expected}, but holds {labels[place]:g} at row {place[0]}{hint}")
    return table._replace(y=labels)


def _are_valid(xp: Any, y: Array, columns: int) -> Array:
    if columns == 1:
        return (y == 1) | (y == xp.where((y == -1).any(), -1, 0))
    return (y >= 0) & (y < columns) & (y == xp.floor(y))


def classes(y: Array, columns: int) -> Array:
    """Labels from 0, and NaN for any that is invalid."""
    return jnp.where(_are_valid(jnp, y, columns), jnp.maximum(y, 0), jnp.nan)


def labelled_rows(table: Table, columns: int, intercept: bool) -> tuple[Rows, Array]:
    """The rows about a point among them, and the features of that point."""
    return _predictor.rows_for_fit(table._replace(y=classes(table.y, columns)), intercept, labels=True)


def accept(
    params: Params, x: Any, y: Any = None, sample_weight: Any = None, **others: Any
) -> tuple[Params, Table, dict[str, Any]]:
    params, table, others = _predictor.accept(params, Params, x, y, sample_weight, labels=True, **others)
    if params.weights.shape[1:] in ((0,), (1,)):
        raise ValueError(
            f"weights must have shape (D,), or (D, C) for two classes or more, but got {params.weights.shape}"
        )
    check_link(params.link, columns_of(params))
    return params, table if y is None else with_labels(table, columns_of(params)), others
