"""The parameters, and their checks."""

from typing import Any

import numpy as np
from jax import Array

from jaxinfer import _charts, _inputs, _tables
from jaxinfer._tables import Table
from jaxinfer.constraints import Replaceable, field, parameters, positive

NOISES = ("diagonal", "isotropic")


@parameters
class Params(Replaceable):
    """A factor model.

    Attributes:
        mean: `(D,)`.
        loadings: `(D, M)`.
        noise_variance: `(D,)`.
        noise: `"isotropic"` if fits must keep the variances equal, and otherwise `"diagonal"`.
    """

    mean: Array
    loadings: Array
    noise_variance: Array = field(constraint=positive)
    noise: str = field(static=True, default="diagonal")

    def _structure(self) -> dict[str, _charts.Chart | str]:
        return {"noise_variance": _charts.Tied(_charts.Log(), -1)} if self.noise == "isotropic" else {}


def accept(params: Params, x: Any = ..., sample_weight: Any = None) -> tuple[Params, Table]:
    axes = {"mean": "D", "loadings": "DM", "noise_variance": "D"}
    params, table, _ = _tables.accept_params(params, Params, axes, x, sample_weight)
    _inputs.check_option("noise", params.noise, NOISES)
    return params, table


def num_params(params: Params) -> int:
    """The mean, the loadings less their rotations, and the noise; at most those of any Gaussian."""
    _inputs.check_type(params, Params)
    size, count = np.shape(params.loadings)
    count, noises = min(count, size), 1 if params.noise == "isotropic" else size
    return size + min(size * count - count * (count - 1) // 2 + noises, size * (size + 1) // 2)
