"""The first two moments of rows, held so that those of two sets join without losing digits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer._numerics import spectrum
from jaxinfer._numerics.compile import compiled


class Scatter(NamedTuple):
    count: Any  # the total weight
    origin: Any  # (D,), a point among the rows
    offset: Any  # (D,), from there to their mean
    root: Any  # (D, D); its Gram matrix is that of the rows about their mean

    @property
    def mean(self) -> Any:
        return self.origin + self.offset

    def merge(self, other: "Scatter") -> "Scatter":
        if self.count == 0 or other.count == 0:
            return other if self.count == 0 else self
        count, gap = self.count + other.count, other.origin - self.origin + other.offset - self.offset
        between = np.sqrt(self.count * other.count / count) * gap
        root = np.linalg.qr(np.vstack([self.root, other.root, between]), "r")
        return Scatter(count, self.origin, self.offset + other.count / count * gap, root)

    def rows(self) -> np.ndarray:
        """`(1 + D, 1 + D)`, with the Gram matrix of the rows after a column of ones."""
        first = np.sqrt(self.count) * np.append(1, self.mean)
        return np.vstack([first, np.pad(self.root, [(0, 0), (1, 0)])])


@compiled()
def scatter(x: Array, weights: Array | None) -> Scatter:
    rows = spectrum.centered(x, weights)
    mean, cov = spectrum.covariance(rows)
    parts = rows.x_center, mean, spectrum.root(rows, mean, cov) * jnp.sqrt(rows.count) + 0 * cov
    return Scatter(rows.count, *(jnp.where(rows.count == 0, 0, part) for part in parts))
