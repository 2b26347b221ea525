"""Linear classifiers, on the scores `offset + (x - center) @ weights`.

With weights `(D,)`, class 1 has the probability `sigmoid(score)`, or `Phi(score)` under the probit link, and labels are
`{0, 1}`, `{-1, 1}` or booleans. With weights `(D, C)`, the probabilities are `softmax(scores)` and labels run from 0.
"""

from jaxinfer.logistic_regression._fit import fit
from jaxinfer.logistic_regression._inference import (
    decision_function,
    log_likelihood,
    log_prob,
    predict,
    predict_probs,
    sample,
)
from jaxinfer.logistic_regression._laplace import posterior, standard_errors
from jaxinfer.logistic_regression._params import Params, Posterior, num_params

__all__ = [
    "Params",
    "Posterior",
    "decision_function",
    "fit",
    "log_likelihood",
    "log_prob",
    "num_params",
    "posterior",
    "predict",
    "predict_probs",
    "sample",
    "standard_errors",
]
