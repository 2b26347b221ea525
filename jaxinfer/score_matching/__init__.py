"""Score matching: fitting a density whose normaliser is unknown.

`log_density(params, point)` is your unnormalised log density of one `(D,)` point, and its score is the gradient
`ψ = ∇ log_density` in the point. The objective

    mean over rows of  Σ_j (∂ψ_j / ∂x_j + ψ_j² / 2)

differs by a constant from the Fisher divergence, half the mean squared distance from the data's own score.

Example:
    >>> import jax
    >>> x = 3 + 2 * jax.random.normal(jax.random.key(0), (500, 1))
    >>> def log_density(params, point):
    ...     return -params["precision"] * ((point - params["mean"]) ** 2).sum() / 2
    >>> params = fit(log_density, {"mean": 0.0, "precision": 1.0}, x).params
    >>> print(f"{params['mean'] / x.mean():.3f} {params['precision'] * x.var():.3f}")
    1.000 1.000
"""

from jaxinfer.score_matching._fit import fit, fit_exponential_family
from jaxinfer.score_matching._langevin import sample
from jaxinfer.score_matching._losses import denoising_loss, loss, score, sliced_loss

__all__ = ["denoising_loss", "fit", "fit_exponential_family", "loss", "sample", "score", "sliced_loss"]
