"""Vector autoregression of any order `p`.

    y[t] = offset + coefficients[0] @ y[t - 1] + ... + coefficients[p - 1] @ y[t - p] + N(0, noise_cov)

With an initial law for the first `p` steps the likelihood is joint; without one it is conditional on them. NaN in `y`
is a missing value, entry by entry.
"""

from jaxinfer.ar._dynamics import is_stable, sample, stationary_distribution, to_lgssm
from jaxinfer.ar._fit import fit, fit_em
from jaxinfer.ar._inference import forecast, log_likelihood, log_prob
from jaxinfer.ar._params import Params, num_params

__all__ = [
    "Params",
    "fit",
    "fit_em",
    "forecast",
    "is_stable",
    "log_likelihood",
    "log_prob",
    "num_params",
    "sample",
    "stationary_distribution",
    "to_lgssm",
]
