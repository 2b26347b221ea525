"""Fits: by descent for any density, and in closed form for an exponential family."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _tables
from jaxinfer._fitting import Fit, closed_form, curvature, gradient, minimize, schedule, warn_unless_converged
from jaxinfer._fitting.objective import Data, Objective, as_static, prepare
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.implicit import at_root
from jaxinfer._numerics.row_sums import sum_rows
from jaxinfer._public import pooling
from jaxinfer._tables import Table
from jaxinfer.score_matching._density import Density, accept
from jaxinfer.score_matching._losses import LogDensity, Loss, as_noise_std, shares

Method = Literal["exact", "sliced", "denoising"]

# The default noise, as a share of each feature's standard deviation. It adds 1% to the variance that is learnt.
NOISE = 0.1
# A loss has run away if it is this many times that of independent Gaussians, and in effect from so few rows.
DEEP, HANDFUL = 20, 8
# An objective has no minimum if this share of its slope lies along directions in which it is straight.
UNBOUNDED = 0.01


@dataclasses.dataclass(frozen=True)
class _Training:
    """A `Loss` with the arguments that `minimize` can cut into batches."""

    loss: Loss
    num_rows: int

    def __call__(self, params: Any, x: Array, weights: Array, places: Array, key: Any, stds: list[Array]) -> Array:
        if key is not None and len(x) < self.num_rows:  # each batch, being a random choice, gets fresh noise
            key = jax.random.fold_in(jax.random.fold_in(key, places[0]), places[-1])
        return self.loss(params, x, weights, key, jnp.stack(stds) if stds else None)


def _variances(table: Table) -> Array:
    weights = shares(table)[:, None]
    return (weights * (table.x - (weights * table.x).mean(0)) ** 2).mean(0)


@compiled("loss")
def _is_spiked(loss: Loss, params: Any, table: Table, key: Any) -> Array:
    """Whether the objective is far below a Gaussian's only because of sharp peaks at a handful of rows."""
    params, table = lax.stop_gradient((params, table))
    terms = shares(table) * loss.terms(params, table.x, key)
    gains = jnp.minimum(terms, 0) / terms.min()
    rows = gains.sum() ** 2 / (gains**2).sum()
    return (terms.mean() < -DEEP * (0.5 / _variances(table)).sum()) & (rows < min(HANDFUL, len(terms) / 2))


@compiled()
def _default_noise(table: Table) -> Array:
    spread = jnp.sqrt(_variances(table))
    return lax.stop_gradient(NOISE * jnp.where(spread > 0, spread, spread.max()))


@pooling
def fit(
    log_density: LogDensity,
    params: Any,
    x: Any,
    *,
    method: Method = "exact",
    key: Array | None = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    validation_data: Any = None,
    num_slices: int = 1,
    noise_std: Any = None,
    sample_weight: Any = None,
    frozen: str | Iterable[str] = (),
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimise an objective from `params`, which keep any constraints that they declare.

    A flexible density can lower the objective without end, by a spike at each row. Give such a one `validation_data`.

    Args:
        log_density: `(params, point)` to a scalar.
        params: Any pytree.
        x: `(N, D)`.
        method: Whether the objective is `loss`, `sliced_loss` or `denoising_loss`.
        key: For the last two, and for mini-batches. Steps on all rows share one draw; each mini-batch has its own.
        optimizer: Any optax optimizer; by default that of `jaxinfer.minimize`.
        batch_size: With an `optimizer`, a step is one pass over the rows in shuffled batches.
        validation_data: `(M, D)`. The result is the parameters with the lowest objective on these rows, and the fit has
            also converged once 10 steps, or 50 of an `optimizer`, bring no new low. `loss` is still that on `x`.
        num_slices: For `"sliced"`.
        noise_std: For `"denoising"`; by default a tenth of each feature's standard deviation.
        sample_weight: `(N,)`.
        frozen: As in `jaxinfer.minimize`, like the other options.
    """
    plan = schedule("score_matching.fit", max_iters, tol, progress)
    _inputs.check_option("method", method, get_args(Method))
    batch_size = gradient.check_options(optimizer, batch_size, key)
    if noise_std is not None and method != "denoising":
        raise ValueError(f"noise_std is for method='denoising', but got method={method!r}")
    density, params, table = accept(log_density, params, x, sample_weight)
    _tables.check_finite(x=table.x)
    noise_key, stds = None, []
    if method != "exact":
        _inputs.check_key(key)
        noise_key = key if np.ndim(key) == 0 else jax.random.wrap_key_data(key)  # type: ignore[arg-type]
    if method == "denoising":
        noise_std = as_noise_std(_default_noise(table) if noise_std is None else noise_std, table)
        stds = list(noise_std.reshape(-1))  # as scalars, which no batch cuts
    loss = Loss(density, method, _inputs.as_count("num_slices", num_slices))

    def on(rows: Table, batch_size: int | None) -> tuple[Objective, Data]:
        args = rows.x, shares(rows), np.arange(len(rows.x), dtype=np.int32), noise_key, stds
        return prepare(_Training(loss, len(rows.x)), params, args, frozen, batch_size=batch_size)

    held_out = None
    if validation_data is not None:
        rows = _inputs.cast(_tables.as_matrix("validation_data", validation_data, table.x.shape[1]), table.x.dtype)
        _tables.check_finite(validation_data=rows)
        held_out = on(Table(rows, None, None, None), None)
    objective, data = on(table, batch_size)
    if plan.tol == 0 and optimizer is None and held_out is None:
        result, reason = minimize.search_implicitly(objective, data, plan, None, None, None)
    else:
        result, reason = minimize.search(objective, data, plan, optimizer, batch_size, key, held_out)
    minimize.check_start("the objective of log_density", objective, data, result)
    spiked = method != "denoising" and _is_spiked(loss, result.params, table, noise_key)
    result = result._replace(converged=result.converged & ~jnp.asarray(spiked))
    if not _inputs.is_traced((result, data)):
        reason = "its loss has run away, into sharp peaks at a few rows" if spiked else reason
        advice = "the loss of a flexible density can fall without end, which validation_data stops"
        warn_unless_converged(plan, result, f"{reason or 'raise max_iters, or tol'}; {advice}")
    return result


@dataclasses.dataclass(frozen=True)
class _Linear:
    statistics: Callable[[Array], Any]

    def vector(self, point: Array) -> Array:
        values = jnp.asarray(self.statistics(point))
        if values.ndim != 1 or values.size == 0:
            raise ValueError(f"statistics must return a vector for one point, but returned shape {values.shape}")
        return values

    def __call__(self, params: Array, point: Array) -> Array:
        return (params * self.vector(point)).sum()


@compiled("family")
def _fit_family(family: _Linear, table: Table) -> tuple[Fit, Array]:
    """The fit, and whether there is none because the objective, a quadratic, falls along a line."""
    zero = jnp.zeros(jax.eval_shape(family.vector, table.x[0]).shape, table.x.dtype)

    def objective(params: Array) -> Array:
        return Loss(Density(family))(params, table.x, shares(table))

    def squares(params: Array, table: Table = table) -> Array:
        def term(params: Array, point: Array) -> Array:
            return (jax.grad(family, 1)(params, point) ** 2).sum() / 2

        return sum_rows(term, params, shares(table), table.x) / len(table.x)

    found = curvature.measure(
        functools.partial(squares, table=lax.stop_gradient(table)), zero, jnp.zeros(len(zero), int)
    )
    found = lax.stop_gradient(found)  # the statistics may capture traced values
    slope = jax.grad(objective)(zero)

    def solve(b: Array) -> Array:
        return found.root @ (b @ found.root)

    params = at_root(lambda params: jax.grad(squares)(params) + slope, -solve(slope), solve)
    unbounded = jnp.abs(slope @ found.flat).max() > UNBOUNDED * jnp.abs(slope * found.units).max()
    params = jnp.where(unbounded, jnp.nan, params)
    return closed_form(params, objective(params)), unbounded


@pooling
def fit_exponential_family(statistics: Callable[[Array], Any], x: Any, *, sample_weight: Any = None) -> Fit[Array]:
    """The closed form for `log_density = params @ statistics(point)`, differentiable in the data.

    Args:
        statistics: One `(D,)` point to `(P,)`. Statistics that repeat one another share their weight.
        x: `(N, D)`.
        sample_weight: `(N,)`.

    Example:
        >>> fit = fit_exponential_family(lambda point: jnp.concatenate([point, -(point**2) / 2]), [1.0, 3.0, 5.0, 7.0])
        >>> print(f"mean {fit.params[0] / fit.params[1]:.2f}, variance {1 / fit.params[1]:.2f}")
        mean 4.00, variance 5.00
    """
    table, _ = _tables.accept(x, None, sample_weight)
    result, unbounded = _fit_family(_Linear(as_static("statistics", statistics)), table)
    if _inputs.gave_nan(result.loss, table):
        _tables.check_finite(x=table.x)
        if unbounded:
            raise ValueError(
                "the objective has no minimum: some combination of the statistics has no slope at any row of x, yet "
                "curves there. A feature may be constant or far from zero, or the rows too few for so many statistics"
            )
        raise ValueError("statistics must have finite first and second derivatives at every row of x, but has not")
    return result
