"""Rows of data in the form on which the components of a mixture, or the states of a chain, are scored and fitted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import batching, small


class Rows(NamedTuple):
    """`N` rows of `D` features. Rows come last, so that work on them is SIMD work."""

    values: Array  # (D, N); an entry that is not observed holds the `reference`, and an infinite one NaN
    observed: Array  # (D, N); for Gaussians it may be (1, N), if no row is observed in part
    reference: Array  # (D, 1): an observed value of each feature

    @classmethod
    def of(cls, x: Array, used: Array | bool = True) -> "Rows":
        """From `(N, D)` rows, of which only those that are `used` count."""
        x = small.stored(x.T)
        observed = ~jnp.isnan(x) & used
        first = jnp.where(observed, jnp.arange(x.shape[1], dtype=jnp.int32), x.shape[1]).min(1, keepdims=True)
        reference = jnp.take_along_axis(lax.stop_gradient(x), first, 1, mode="fill", fill_value=0)
        return cls(jnp.where(observed, jnp.where(jnp.isinf(x), jnp.nan, x), reference), observed, reference)

    @property
    def used(self) -> Array:
        """`(N,)`: whether a row has an observed entry."""
        return self.observed.any(0)

    def branch(self, whole: Callable[[], Any], with_gaps: Callable[[], Any]) -> Any:
        """Call the first function if each row is observed in full or not at all, and otherwise the second."""
        if len(self.observed) == 1:
            return whole()
        # Under differentiation, the branch that is not taken would otherwise fill its stored values with zeros.
        branches = (jax.checkpoint(f, prevent_cse=False) for f in (whole, with_gaps))
        return lax.cond(batching.everywhere(self.observed == self.observed[:1]), *branches)
