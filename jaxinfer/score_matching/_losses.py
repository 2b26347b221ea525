"""The objectives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer import _inputs
from jaxinfer._numerics import draws
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.laplacian import forward_laplacian
from jaxinfer._numerics.row_sums import map_rows, sum_rows
from jaxinfer._public import on_any_mesh, pooling
from jaxinfer._tables import Table
from jaxinfer.constraints import positive
from jaxinfer.score_matching._density import Density, accept, explained, spoiled

type LogDensity = Callable[[Any, Array], Any]


def _along(density: Density, params: Any, point: Array, directions: Array) -> Array:
    """Half the squared score, plus the sum of the second derivatives along `directions`."""
    psi, change = jax.linearize(jax.grad(functools.partial(density, params)), point)
    return (jax.vmap(change)(directions) * directions).sum() + (psi**2).sum() / 2


def _exact(density: Density, params: Any, point: Array) -> Array:
    function = functools.partial(density, params)
    laplacian = forward_laplacian(function, point)
    if laplacian is None:
        return _along(density, params, point, jnp.eye(len(point), dtype=point.dtype))
    return laplacian + (jax.grad(function)(point) ** 2).sum() / 2


def _denoising(density: Density, held: tuple[Any, Array], point: Array, noise: Array) -> Array:
    """The noise is used with both signs, which cancels a term whose variance grows as the noise shrinks."""
    params, std = held
    noises = jnp.stack([noise, -noise])
    psi = jax.vmap(jax.grad(functools.partial(density, params)))(point + std * noises)
    return ((psi + noises / std) ** 2).sum() / 4


@compiled()
def shares(table: Table) -> Array:
    """The weights, scaled to a mean of one."""
    weights = table.checked_weights
    return jnp.ones(len(table.x), table.x.dtype) if weights is None else weights / weights.mean()


@dataclasses.dataclass(frozen=True)
class Loss:
    """One of the objectives, as the mean over any rows of their terms times their `shares`."""

    density: Density
    method: str = "exact"
    num_slices: int = 1

    def _parts(self, params: Any, x: Array, key: Any, noise_std: Any) -> tuple[Callable[..., Array], Any, list[Array]]:
        """A row's term, what it takes for all rows, and what for each."""
        if self.method == "exact":
            return functools.partial(_exact, self.density), params, [x]
        if self.method == "sliced":
            signs = jnp.where(draws.uniform(key, (len(x), self.num_slices, x.shape[1]), x.dtype) < 0.5, -1, 1).astype(
                x.dtype
            )
            return functools.partial(_along, self.density), params, [x, signs / self.num_slices**0.5]
        held = params, jnp.where(noise_std > 0, noise_std, jnp.nan)
        return functools.partial(_denoising, self.density), held, [x, draws.normal(key, x.shape, x.dtype)]

    def __call__(self, params: Any, x: Array, weights: Array, key: Any = None, noise_std: Any = None) -> Array:
        term, held, rows = self._parts(params, x, key, noise_std)
        return sum_rows(term, held, spoiled(weights, x), *rows) / len(x)

    def terms(self, params: Any, x: Array, key: Any) -> Array:
        term, held, rows = self._parts(params, x, key, None)
        return map_rows(functools.partial(term, held), *rows)


@compiled("objective")
def _evaluate(objective: Loss, params: Any, table: Table, key: Any = None, noise_std: Any = None) -> Array:
    return objective(params, table.x, shares(table), key, noise_std)


@compiled("density")
def _score(density: Density, params: Any, x: Array) -> Array:
    return spoiled(map_rows(jax.grad(functools.partial(density, params)), x), x)


def as_noise_std(noise_std: Any, table: Table) -> Any:
    noise_std = _inputs.cast(_inputs.as_array("noise_std", noise_std), table.x.dtype)
    _inputs.check_shape("noise_std", noise_std, (), table.x.shape[1:])
    positive.check("noise_std", noise_std)
    return noise_std


@on_any_mesh
def score(log_density: LogDensity, params: Any, x: Any) -> Array:
    """The gradient of the log density at each of the rows `x`: `(N, D)`.

    Example:
        >>> print(score(lambda mean, point: -((point - mean) ** 2).sum() / 2, 1.0, [[0.0, 3.0]]))
        [[ 1. -2.]]
    """
    density, params, table = accept(log_density, params, x)
    return explained(_score(density, params, table.x), table)


@pooling
def loss(log_density: LogDensity, params: Any, x: Any, *, sample_weight: Any = None) -> Array:
    """The exact objective: the mean over the rows `x` of `Σ_j (∂_j ψ_j + ψ_j² / 2)`.

    It costs up to `D` gradients of the density for each row, and needs the density to be smooth: a kink, as of `abs` or
    `relu`, has curvature that differentiation does not see. Its memory, and its gradient's, is that of a block of rows.

    Example:
        >>> print(loss(lambda mean, point: -((point - mean) ** 2).sum() / 2, 1.0, [[0.0, 3.0]]))
        0.5
    """
    density, params, table = accept(log_density, params, x, sample_weight)
    return explained(_evaluate(Loss(density), params, table), table)


@pooling
def sliced_loss(
    key: Array, log_density: LogDensity, params: Any, x: Any, *, num_slices: int = 1, sample_weight: Any = None
) -> Array:
    """An unbiased estimate of `loss`, with the curvature along `num_slices` vectors of random signs for each row.

    Its cost does not grow with `D` beyond that of the density.
    """
    density, params, table = accept(log_density, params, x, sample_weight)
    objective = Loss(density, "sliced", _inputs.as_count("num_slices", num_slices))
    return explained(_evaluate(objective, params, table, key), table)


@pooling
def denoising_loss(
    key: Array, log_density: LogDensity, params: Any, x: Any, noise_std: Any, *, sample_weight: Any = None
) -> Array:
    """The mean of `|ψ(x + noise) + noise / noise_std²|² / 2`, with one pair of opposite noises for each row.

    It takes no second derivative, and so suits a density with kinks. Its optimum is the density of the data plus
    Gaussian noise of `noise_std`, a scalar or `(D,)`.
    """
    density, params, table = accept(log_density, params, x, sample_weight)
    return explained(_evaluate(Loss(density, "denoising"), params, table, key, as_noise_std(noise_std, table)), table)
