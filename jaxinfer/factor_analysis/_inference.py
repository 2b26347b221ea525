"""Densities, posteriors and draws."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs, _tables
from jaxinfer._numerics import batching, draws, small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer.distributions import Gaussian
from jaxinfer.factor_analysis import _posterior
from jaxinfer.factor_analysis._params import Params, accept
from jaxinfer.factor_analysis._posterior import Posterior, Shared

# Up to this many features, many rows get their factors from one product with those of the unit rows.
WIDEST = 1024


def _for_each(read: Callable[[Posterior, Array], Any], params: Params, x: Array, errors: bool = False) -> Any:
    """Join `read(posterior, rows)` over blocks of rows. Only with `errors` may it use those of the posterior."""
    loadings, noise = params.loadings, jnp.where(params.noise_variance > 0, params.noise_variance, jnp.nan)

    def whole() -> Any:
        shared, blocks = Shared.of(loadings, noise), Blocks.of(len(x), _posterior.entries(loadings, False))
        if errors or len(loadings) > min(len(x) // 2, WIDEST):
            return blocks.each(lambda x: read(shared.posterior((x - params.mean).T), x), x)
        unit = shared.posterior(jnp.eye(len(loadings), dtype=x.dtype))
        return read(unit._replace(means=_tables.project(x, params.mean, unit.means.T).T), x)

    def with_gaps() -> Any:
        blocks = Blocks.of(len(x), _posterior.entries(loadings, True))
        return blocks.each(
            lambda x: read(_posterior.with_gaps(loadings, noise, *_posterior.differences(x, params.mean)), x), x
        )

    return batching.branch(None, jnp.isnan(x), whole, with_gaps)


@compiled()
def _log_prob(params: Params, x: Array) -> Array:
    return _for_each(lambda found, _: -jnp.add(*found.terms(params.noise_variance)) / 2, params, x, errors=True)


@on_any_mesh
def log_prob(params: Params, x: Any) -> Array:
    """The log density of the observed entries of each row, `(N,)`."""
    params, table = accept(params, x)
    return _tables.explained(_log_prob(params, table.x), table, missing=True)


@pooling
def log_likelihood(params: Params, x: Any, *, sample_weight: Any = None) -> Array:
    """The sum of `log_prob`, with any `(N,)` weights."""
    params, table = accept(params, x, sample_weight)
    return _tables.explained(_tables.weighted_sum(_log_prob(params, table.x), table.weights), table, missing=True)


@compiled()
def _law(params: Params, x: Array) -> Gaussian:
    def read(found: Posterior, x: Array) -> Gaussian:
        cov = small.from_lanes(small.symmetrize(found.cov))
        return Gaussian(found.means.T, jnp.broadcast_to(cov, (len(x), *cov.shape[1:])))

    return _for_each(read, params, x)


@on_any_mesh
def posterior(params: Params, x: Any) -> Gaussian:
    """The law of the factors given each row, with `.mean` of shape `(N, M)` and `.cov` of shape `(N, M, M)`.

    Example:
        >>> law = posterior(Params([0.0, 0.0], [[1.0], [1.0]], [1.0, 1.0]), [[3.0, 3.0], [3.0, float("nan")]])
        >>> print(law.mean[:, 0].round(2), (1 / law.variance[:, 0]).round(2))
        [2.  1.5] [3. 2.]
    """
    params, table = accept(params, x)
    law = _law(params, table.x)
    _tables.explain(law.mean, table, missing=True)
    return law


@compiled()
def factors(params: Params, x: Array) -> Array:
    return _for_each(lambda found, _: found.means.T, params, x)


@on_any_mesh
def transform(params: Params, x: Any) -> Array:
    """The posterior means of the factors, `(N, M)`."""
    params, table = accept(params, x)
    return _tables.explained(factors(params, table.x), table, missing=True)


@compiled()
def _impute(params: Params, x: Array) -> Array:
    def read(found: Posterior, x: Array) -> Array:
        return jnp.where(jnp.isfinite(x), x, params.mean + small.rows_times(found.means.T, params.loadings.T))

    return _for_each(read, params, x)


@on_any_mesh
def impute(params: Params, x: Any) -> Array:
    """The `(N, D)` rows, with each missing entry replaced by its mean given the rest of its row."""
    params, table = accept(params, x)
    return _tables.explained(_impute(params, table.x), table, missing=True)


@on_any_mesh
def sample(key: Array, params: Params, num_samples: int) -> tuple[Array, Array]:
    """Draw the `(num_samples, M)` factors and the `(num_samples, D)` rows."""
    return _sample(key, accept(params)[0], _inputs.as_count("num_samples", num_samples, 0))


@compiled("count")
def _sample(key: Array, params: Params, count: int) -> tuple[Array, Array]:
    keys, dtype = jax.random.split(key), params.mean.dtype
    drawn, noise = (
        draws.normal(k, (count, size), dtype) for k, size in zip(keys, params.loadings.T.shape, strict=True)
    )
    return drawn, params.mean + (small.rows_times(drawn, params.loadings.T) + jnp.sqrt(params.noise_variance) * noise)
