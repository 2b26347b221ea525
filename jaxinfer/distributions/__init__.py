"""Probability distributions as pytrees, and the algebra of Gaussians. Leading axes are a batch, and broadcast."""

from jaxinfer.distributions._algebra import affine, condition, entropy, kl_divergence, marginal, product
from jaxinfer.distributions._gaussian import DiagonalGaussian, Gaussian

__all__ = ["DiagonalGaussian", "Gaussian", "affine", "condition", "entropy", "kl_divergence", "marginal", "product"]
