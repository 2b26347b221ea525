"""Markov chains of any order over `V` symbols, also known as n-gram models.

    y[0] ~ initial_probs
    y[t] ~ transition_matrix[y[t - order], ..., y[t - 1], :]

`order` is the length of the context, so 1 is a bigram model. A symbol with fewer than `order` symbols before it is
scored given those that it has, so `log_prob` is a joint probability. An unseen context is uniform.
"""

from jaxinfer.markov._fit import fit
from jaxinfer.markov._inference import log_likelihood, log_prob, next_probs, perplexity, sample
from jaxinfer.markov._params import Params, SparseTransitions, num_params
from jaxinfer.markov._stationary import stationary_distribution

__all__ = [
    "Params",
    "SparseTransitions",
    "fit",
    "log_likelihood",
    "log_prob",
    "next_probs",
    "num_params",
    "perplexity",
    "sample",
    "stationary_distribution",
]
