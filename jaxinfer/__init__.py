"""Differentiable probabilistic inference for JAX, right in float32."""

from jaxinfer import ar, constraints, datasets, distributions, hmm, lgssm, markov
from jaxinfer._fitting import ConvergenceWarning, Fit
from jaxinfer._inputs import pad
from jaxinfer.constraints import field, parameters

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "ar",
    "constraints",
    "datasets",
    "distributions",
    "field",
    "hmm",
    "lgssm",
    "markov",
    "pad",
    "parameters",
]
