"""The parameters, and their checks."""

from typing import Any

import numpy as np
from jax import Array

from jaxinfer import _charts, _inputs, _tables
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, field, parameters, simplex
from jaxinfer.distributions import DiagonalGaussian, Gaussian

FAMILIES = {"full": Gaussian, "diagonal": DiagonalGaussian, "tied": Gaussian, "spherical": DiagonalGaussian}
_AXES = {"weights": "K", "components.mean": "KD", "components.cov": "KDD", "components.variance": "KD"}


@parameters
class Params(Replaceable):
    """A mixture of Gaussians.

    Attributes:
        weights: `(K,)`, summing to one.
        components: A `Gaussian` or a `DiagonalGaussian` with a leading `K` axis.
        covariance: The structure that fits keep. A `Gaussian` is `"full"`, or `"tied"` if all covariances are the same.
            A `DiagonalGaussian` is `"diagonal"`, or `"spherical"` if each component has one variance for all features.
            By default it is the first of the two.
    """

    weights: Array = field(constraint=simplex)
    components: Gaussian | DiagonalGaussian = field()
    covariance: str = field(static=True, default=None)

    def __post_init__(self) -> None:
        if self.covariance is None:
            diagonal = isinstance(self.components, DiagonalGaussian)
            object.__setattr__(self, "covariance", "diagonal" if diagonal else "full")

    def _structure(self) -> dict[str, _charts.Chart | str]:
        if self.covariance == "tied":
            return {"components.cov": _charts.Tied(_charts.LogCholesky(), -3)}
        return {"components.variance": _charts.Tied(_charts.Log(), -1)} if self.covariance == "spherical" else {}


def _check_structure(params: Params) -> None:
    _inputs.check_type(params, Params)
    _inputs.check_option("covariance", params.covariance, list(FAMILIES))
    if not isinstance(params.components, family := FAMILIES[params.covariance]):
        raise ValueError(
            f"components must be a {family.__name__} for covariance={params.covariance!r}, but got "
            f"{type(params.components).__name__}"
        )


def accept(
    params: Params, x: Any = ..., sample_weight: Any = None, **others: Any
) -> tuple[Params, Table, dict[str, Any]]:
    _check_structure(params)
    return _tables.accept_params(params, Params, _AXES, x, sample_weight, **others)


def num_params(params: Params) -> int:
    """The weights less their sum, the means, and what the structure leaves free of the covariances."""
    _check_structure(params)
    count, size = np.shape(params.components.mean)
    matrix = size * (size + 1) // 2
    spreads = {"full": count * matrix, "diagonal": count * size, "tied": matrix, "spherical": count}
    return count - 1 + count * size + spreads[params.covariance]
