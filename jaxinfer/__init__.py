"""Differentiable probabilistic inference for JAX, right in float32."""

from jaxinfer import constraints, datasets, distributions, lgssm
from jaxinfer._fitting import ConvergenceWarning, Fit
from jaxinfer._inputs import pad
from jaxinfer.constraints import field, parameters

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "constraints",
    "datasets",
    "distributions",
    "field",
    "lgssm",
    "pad",
    "parameters",
]
