"""K-means: the `K` centres that leave the least summed squared distance from each row to its nearest."""

from jaxinfer.kmeans._fit import fit, fit_em, seed
from jaxinfer.kmeans._inference import Params, cost, num_params, predict

__all__ = ["Params", "cost", "fit", "fit_em", "num_params", "predict", "seed"]
