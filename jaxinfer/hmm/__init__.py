"""Hidden Markov models.

    z[0]     ~ Categorical(initial_probs)
    z[t + 1] ~ Categorical(transition_matrix[z[t]])
    y[t]     ~ emission[z[t]]

NaN in `y` is a missing value, entry by entry, and so is a negative symbol.
"""

from jaxinfer.hmm._emissions import Precomputed
from jaxinfer.hmm._fit import fit, fit_em
from jaxinfer.hmm._inference import (
    Filtered,
    Forecast,
    Smoothed,
    filter,
    forecast,
    log_likelihood,
    log_prob,
    marginal_modes,
    smooth,
)
from jaxinfer.hmm._online import Belief, advance, filter_chunk, initial_belief, update
from jaxinfer.hmm._params import Params, num_params
from jaxinfer.hmm._paths import Path, log_joint, sample, sample_posterior, viterbi

__all__ = [
    "Belief",
    "Filtered",
    "Forecast",
    "Params",
    "Path",
    "Precomputed",
    "Smoothed",
    "advance",
    "filter",
    "filter_chunk",
    "fit",
    "fit_em",
    "forecast",
    "initial_belief",
    "log_joint",
    "log_likelihood",
    "log_prob",
    "marginal_modes",
    "num_params",
    "sample",
    "sample_posterior",
    "smooth",
    "update",
    "viterbi",
]
