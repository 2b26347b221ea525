"""Decisions, probabilities and likelihoods."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _predictor, _tables
from jaxinfer._numerics import draws, small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._predictor import required
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.logistic_regression import _links
from jaxinfer.logistic_regression._params import Params, Posterior, accept, classes, columns_of


@on_any_mesh
def decision_function(params: Params, x: Any) -> Array:
    """The scores: `(N,)`, or `(N, C)` for softmax."""
    params, table, _ = accept(params, x)
    return _tables.explained(_predictor.scores(params, table), table)


@on_any_mesh
def predict(params: Params, x: Any) -> Array:
    """The index of each row's most probable class, `(N,)`.

    A score of 0 is class 1. Under a trace, a row that is not finite gives -1.
    """
    return _decide(decision_function(params, x))


@compiled()
def _decide(scores: Array) -> Array:
    choice = scores >= 0 if scores.ndim == 1 else small.stored(small.first_largest(small.stored(scores.T)))
    return jnp.where(jnp.isnan(small.row_sums(0 * scores.reshape(len(scores), -1))), -1, choice.astype(jnp.int32))


@on_any_mesh
def predict_probs(params: Params | Posterior, x: Any) -> Array:
    """The probability of each class, `(N, C)`.

    Given a `posterior`, it is averaged over the weights: exactly for two classes, and for softmax by combining the
    exact averages for each pair of classes.
    """
    if isinstance(params, Posterior):
        mean, table, arrays = accept(params.mean, x, cov_root=required("cov_root", params.cov_root))
        root, (size, *outputs) = arrays["cov_root"], mean.weights.shape
        _inputs.check_shape("cov_root", root, (1 + size, *outputs, *root.shape[-1:]))
        return _tables.explained(_averaged_probs(mean, root, table), table)
    params, table, _ = accept(params, x)
    return _tables.explained(_probs(params, table), table)


@compiled()
def _probs(params: Params, table: Table) -> Array:
    scores = _predictor.scores(params, table)
    if scores.ndim == 2:
        return jax.nn.softmax(small.stored(scores.T), 0).T
    return small.stored(jnp.exp(_links.log_cdf(jnp.stack([-scores, scores]), params.link))).T


@compiled()
def _averaged_probs(params: Params, root: Array, table: Table) -> Array:
    def block(x: Array, scores: Array) -> Array:
        """With the rows on the last axis."""
        spread = root[0][..., None] + jnp.tensordot(root[1:], x - _predictor.local_center(params, table), (0, 1))
        if scores.ndim == 1:
            both, variance = jnp.stack([-scores, scores]), small.stored((spread**2).sum(0))
            return small.stored(jnp.exp(_links.log_expected_cdf(both, variance, params.link))).T
        variances = small.stored(((spread[:, None] - spread) ** 2).sum(-2))
        wins = _links.log_expected_cdf(scores.T[:, None] - scores.T, variances, params.link)
        return jax.nn.softmax(-jax.nn.logsumexp(small.transpose(wins) - wins, 1), 0).T

    blocks = Blocks.of(len(table.x), columns_of(params) ** 2 * (32 + root.shape[-1]))
    return blocks.each(block, table.x, _predictor.scores(params, table))


@on_any_mesh
def log_prob(params: Params, x: Any, y: Any) -> Array:
    """The log probability of each row's label, `(N,)`."""
    params, table, _ = accept(params, x, required("y", y))
    return _tables.explained(row_log_probs(params, table), table)


@compiled()
def row_log_probs(params: Params, table: Table) -> Array:
    scores = _predictor.scores(params, table).reshape(len(table.x), -1).T
    return _links.log_prob(scores, classes(table.y, len(scores)), params.link)


@pooling
def log_likelihood(params: Params, x: Any, y: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights."""
    params, table, _ = accept(params, x, required("y", y), sample_weight)
    return _tables.explained(_tables.weighted_sum(row_log_probs(params, table), table.weights), table)


@on_any_mesh
def sample(key: Array, params: Params | Posterior, x: Any) -> Array:
    """A class index for each row, drawn from `predict_probs`."""
    return _draw(key, predict_probs(params, x))


@compiled()
def _draw(key: Array, probs: Array) -> Array:
    return _decide(small.stored(jnp.log(probs.T) + draws.gumbel(key, probs.T.shape, probs.dtype)).T)
