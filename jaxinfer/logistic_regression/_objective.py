"""The loss and its derivatives, by passes over the rows.

Coefficients are `(1 + D, C)`, or `(1 + D, 1)` for two classes: the offset, then the weights.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer._numerics import least_squares, small
from jaxinfer._numerics.rows import Rows
from jaxinfer.logistic_regression import _links
from jaxinfer.logistic_regression._links import Link


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """The negative log-likelihood of labelled rows, plus `precision / 2 * |weights|^2`."""

    rows: Rows
    precision: Array | None  # (D,)
    link: Link = dataclasses.field(metadata={"static": True})

    def with_rows(self, **fields: Any) -> "Objective":
        return dataclasses.replace(self, rows=self.rows.replace(**fields))

    def pull(self, coefficients: Array) -> Array:
        """The gradient of the prior's term."""
        if self.precision is None:
            return jnp.zeros_like(coefficients)
        return jnp.pad(jnp.where(self.precision < 0, jnp.nan, self.precision), (1, 0))[:, None] * coefficients

    def evaluate(self, coefficients: Array) -> tuple[Array, Array, Array]:
        """The loss, its gradient, and for each score the summed size of its slopes."""

        def block(x: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
            scores = self.rows.predict(coefficients, x)
            errors = small.stored(-weights * _links.slopes(scores, y[0], self.link))
            loss = -(weights * _links.log_prob(scores, y[0], self.link)).sum()
            return loss, self.rows.correlate(x, errors), jnp.abs(errors).sum(1)

        loss, gradient, errors = self.rows.sum(block, scratch=2 * coefficients.shape[1])
        pull = self.pull(coefficients)
        return loss + (pull * coefficients).sum() / 2, gradient + pull, errors

    def gradient(self, coefficients: Array) -> Array:
        return self.evaluate(coefficients)[1]

    def times_hessian(self, coefficients: Array, direction: Array) -> Array:
        return jax.jvp(self.gradient, (coefficients,), (direction,))[1]

    def hessian(self, coefficients: Array, root: Array) -> Array:
        """The Hessian in the flattened `a` of the change `root @ a @ contrasts.T`."""
        columns, dtype = coefficients.shape[1], coefficients.dtype
        pairs = (_links.pairs(columns) @ _links.contrasts(columns)).astype(dtype)

        def curvatures(x: Array, y: Array) -> Array:
            return small.stored(_links.pair_curvatures(self.rows.predict(coefficients, x), y[0], self.link))

        grams = least_squares.whitened_grams(self.rows, root, curvatures, len(pairs))
        if columns == 1:
            return grams[0] + root.T @ self.pull(root)
        prior = jnp.kron(root.T @ self.pull(root), jnp.eye(columns - 1, dtype=dtype))
        return jnp.einsum("pij,pab->iajb", grams, pairs[:, :, None] * pairs[:, None]).reshape(prior.shape) + prior

    def movement(self, coefficients: Array, step: Array) -> tuple[Array, Array]:
        """How far a step moves any margin, relative to its size; and the largest square of a move that has a cost."""

        def block(x: Array, y: Array, weights: Array) -> Array:
            scores = self.rows.predict(coefficients, x)
            moves = jnp.abs(_links.margins(self.rows.predict(step, x), y[0])) * (weights > 0)
            relative = moves / (1 + jnp.abs(_links.margins(scores, y[0])))
            return jnp.stack([relative.max(), (jnp.abs(_links.slopes(scores, y[0], self.link)) * moves**2).max()])

        relative, cost = self.rows.map(block, scratch=2 * coefficients.shape[1]).max(0)
        return relative, cost
