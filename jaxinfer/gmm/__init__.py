"""Gaussian mixtures.

    z ~ Categorical(weights),    x ~ N(mean[z], cov[z])

Rows `x` have `D` features, and there are `K` components. NaN marks a missing entry, which is integrated out.
"""

from jaxinfer.gmm._fit import fit, fit_em
from jaxinfer.gmm._inference import free_energy, log_likelihood, log_prob, predict, predict_probs, sample
from jaxinfer.gmm._params import Params, num_params

__all__ = [
    "Params",
    "fit",
    "fit_em",
    "free_energy",
    "log_likelihood",
    "log_prob",
    "num_params",
    "predict",
    "predict_probs",
    "sample",
]
