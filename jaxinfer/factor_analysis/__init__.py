"""Factor analysis and probabilistic PCA.

    z ~ N(0, I),    x = mean + loadings @ z + N(0, diag(noise_variance))

Rows `x` have `D` features and `M` factors `z`. NaN marks a missing entry, which is integrated out.
"""

from jaxinfer.factor_analysis._em import fit_em
from jaxinfer.factor_analysis._fit import fit
from jaxinfer.factor_analysis._inference import impute, log_likelihood, log_prob, posterior, sample, transform
from jaxinfer.factor_analysis._params import Params, num_params
from jaxinfer.factor_analysis._varimax import varimax

__all__ = [
    "Params",
    "fit",
    "fit_em",
    "impute",
    "log_likelihood",
    "log_prob",
    "num_params",
    "posterior",
    "sample",
    "transform",
    "varimax",
]
