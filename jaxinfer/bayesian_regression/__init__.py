"""Bayesian linear regression.

    weights ~ N(0, I / prior_precision),    y = offset + (x - center) @ weights + N(0, noise_variance)

The offset has a flat prior. `x` is `(N, D)` without a column of ones, and `y` is `(N,)`.
"""

from jaxinfer.bayesian_regression._fit import fit, log_evidence
from jaxinfer.bayesian_regression._posterior import (
    Params,
    log_likelihood,
    log_prob,
    predict,
    sample_params,
    sample_weights,
    update,
)

__all__ = [
    "Params",
    "fit",
    "log_evidence",
    "log_likelihood",
    "log_prob",
    "predict",
    "sample_params",
    "sample_weights",
    "update",
]
