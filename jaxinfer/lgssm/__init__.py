"""Linear Gaussian state-space models: the Kalman filter and all that rests on it.

    x[0]     ~ N(initial_mean, initial_cov)
    x[t + 1] = A x[t] + B u[t] + b + N(0, Q)
    y[t]     = C x[t] + D u[t] + d + N(0, R)

`Params` names the matrices. NaN in `y` is a missing value, entry by entry.
"""

from jaxinfer.lgssm._builders import discretize, structural
from jaxinfer.lgssm._fit import fit, fit_em
from jaxinfer.lgssm._inference import (
    Filtered,
    Forecast,
    Smoothed,
    filter,
    forecast,
    log_likelihood,
    log_prob,
    residuals,
    smooth,
)
from jaxinfer.lgssm._online import Belief, advance, filter_chunk, initial_belief, update
from jaxinfer.lgssm._params import Params, num_params
from jaxinfer.lgssm._paths import log_joint, sample, sample_posterior

__all__ = [
    "Belief",
    "Filtered",
    "Forecast",
    "Params",
    "Smoothed",
    "advance",
    "discretize",
    "filter",
    "filter_chunk",
    "fit",
    "fit_em",
    "forecast",
    "initial_belief",
    "log_joint",
    "log_likelihood",
    "log_prob",
    "num_params",
    "residuals",
    "sample",
    "sample_posterior",
    "smooth",
    "structural",
    "update",
]
