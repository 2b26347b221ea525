"""Probability distributions as pytrees, and the algebra of Gaussians. Leading axes are a batch, and broadcast."""

from jaxinfer.distributions._algebra import affine, condition, entropy, kl_divergence, marginal, product
from jaxinfer.distributions._discrete import Categorical, Poisson
from jaxinfer.distributions._gaussian import DiagonalGaussian, Gaussian
from jaxinfer.distributions._mixture import Mixture

__all__ = [
    "Categorical",
    "DiagonalGaussian",
    "Gaussian",
    "Mixture",
    "Poisson",
    "affine",
    "condition",
    "entropy",
    "kl_divergence",
    "marginal",
    "product",
]
