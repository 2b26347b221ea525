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
    plot,
    score_matching,
)
from jaxinfer._fitting import ConvergenceWarning, Fit
from jaxinfer._fitting.criteria import aic, bic
from jaxinfer._fitting.free import Constrain, unconstrain
from jaxinfer._fitting.laplace import Laplace, laplace
from jaxinfer._fitting.minimize import minimize
from jaxinfer._sequences import pad
from jaxinfer._storage import load, save
from jaxinfer._streams import Chunks
from jaxinfer.constraints import field, parameters

__all__ = [
    "Chunks",
    "Constrain",
    "ConvergenceWarning",
    "Fit",
    "Laplace",
    "aic",
    "ar",
    "basis",
    "bayesian_regression",
    "bic",
    "constraints",
    "datasets",
    "distributions",
    "factor_analysis",
    "field",
    "gmm",
    "hmm",
    "ica",
    "kmeans",
    "laplace",
    "lgssm",
    "linear_regression",
    "load",
    "logistic_regression",
    "markov",
    "minimize",
    "pad",
    "parameters",
    "pca",
    "plot",
    "save",
    "score_matching",
    "unconstrain",
]
