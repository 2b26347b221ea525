"""Differentiable probabilistic inference for JAX, right in float32."""

from jaxinfer import (
    ar,
    basis,
    bayesian_regression,
    constraints,
    datasets,
    distributions,
    factor_analysis,
    gmm,
    hmm,
    ica,
    kmeans,
    lgssm,
    linear_regression,
    logistic_regression,
    markov,
    pca,
)
from jaxinfer._fitting import ConvergenceWarning, Fit
from jaxinfer._inputs import pad
from jaxinfer.constraints import field, parameters

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "ar",
    "basis",
    "bayesian_regression",
    "constraints",
    "datasets",
    "distributions",
    "factor_analysis",
    "field",
    "gmm",
    "hmm",
    "ica",
    "kmeans",
    "lgssm",
    "linear_regression",
    "logistic_regression",
    "markov",
    "pad",
    "parameters",
    "pca",
]
