"""The mathematics of the smoother's step. That of the filter is `distributions._conditioning`.

The prediction error of the state is `U z`, and the two noises are `Lr v` and `Lq w`, for uncorrelated sources
`(z, v, w)`. A forward step orthogonalises the observation and the next state over these sources. That gives a matrix
`W` which maps them to the uncorrelated innovations `e` and the next sources `z'`.

The backward step is the `r`, `N` recursion of Durbin and Koopman, written in these coordinates. It inverts no
covariance, so singular ones need no care, and the coordinates keep vague directions apart from precise ones.

All arrays are in the layout of `_numerics.small`.
"""

from jax import Array

from jaxinfer._numerics import factor, small
from jaxinfer._numerics.factor import Factor
from jaxinfer._numerics.small import matmul, transpose
from jaxinfer.distributions._conditioning import Correction


def source_map(innovation_rows: Array, correction: Correction, next_state: Factor, next_precisions: Array) -> Array:
    """`W`, `(D + K, K + D + K)`, accurate enough for the backward step."""
    rows = small.concatenate([small.pad(innovation_rows, columns=(0, len(next_precisions))), next_state.basis], 0)
    precisions = small.concatenate([correction.precisions[:, 0], next_precisions], 0)
    return factor.reorthogonalize(Factor(rows, next_state.weights), precisions)


def pull_back(information: Array, w: Array, precisions: Array, columns: slice) -> Array:
    """Columns of `diag(precisions, N') @ W`. Multiplied by `W.T` they give the information on the sources."""
    size = len(precisions)
    return small.concatenate([precisions * w[:size, columns], matmul(information, w[size:, columns])], 0)


def shrinkage(prior: Factor, information: Array, score_noise: Array) -> Array:
    """The matrix `S` for which the smoothed covariance is `U Var(z) S`.

    The textbook has `(I - N Var(z)) U.T`, which cancels completely under a vague prior. This is its Joseph form, a sum
    of two positive terms: `score_noise` is the covariance of the part of `r` that does not depend on `z`.
    """
    kept = small.identity(len(information), information) - prior.weigh(information)
    return matmul(matmul(kept, kept) + prior.weigh(score_noise), transpose(prior.basis))
