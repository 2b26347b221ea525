"""Independent component analysis.

    x = mean + mixing @ h + N(0, diag(noise_variance))

Rows `x` have `D` features. The `M` sources `h` are independent, with unit variance and heavy or light tails.
"""

from jaxinfer.ica._fit import fit
from jaxinfer.ica._inference import Params, log_likelihood, log_prob, num_params, reconstruct, sample, transform

__all__ = ["Params", "fit", "log_likelihood", "log_prob", "num_params", "reconstruct", "sample", "transform"]
