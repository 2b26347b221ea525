"""Maximum likelihood: by least squares on complete data, and by EM where there are gaps."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _sequences
from jaxinfer._fitting import Fit, Schedule, closed_form, closed_unless, iterate, schedule, without_history
from jaxinfer._numerics import least_squares
from jaxinfer._numerics.batching import branch
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import sum_outer
from jaxinfer._public import pooling
from jaxinfer.ar import _em, _recursion
from jaxinfer.ar._params import Data, Params, accept, accept_data, check_density
from jaxinfer.constraints import declared, frozen_fields


@pooling
def fit(
    y: Any,
    order: int,
    *,
    lengths: Any = None,
    intercept: bool = True,
    allow_missing: bool = True,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood conditional on the first `order` steps. The loss is its negative logarithm.

    Complete data have a closed form, least squares, which is differentiable. Data with gaps take EM, which is so only
    with `tol=0`; under `jit` its derivatives are otherwise NaN. Either way the history has one entry.

    Redundant series are allowed: a constant one gets no coefficients, duplicates share theirs, and `noise_cov` is kept
    just above singular.

    Args:
        y: `(T, D)`, `(T,)` for one feature, or a batch `(B, T, D)` for one shared model. NaN marks a missing entry.
        order: The number of lags, from 0.
        lengths: `(B,)`, the length of each sequence in a padded batch; a scalar for one sequence.
        intercept: Whether to fit the offset; otherwise it is zero.
        allow_missing: Whether `y` may have gaps. A trace cannot tell and so compiles EM too, which `False` spares; a
            gap is then an error, or gives NaN under a trace.
        max_iters: As in `fit_em`, like `tol` and `progress`. They apply only where there are gaps.
        tol: See `fit_em`.
        progress: See `fit_em`.

    Example:
        >>> from jaxinfer import ar, datasets
        >>> print(ar.fit(datasets.nile(), 1).params.coefficients.round(2))
        [[[0.5]]]
    """
    order, plan = _inputs.as_count("order", order, 0), schedule("ar.fit", max_iters, tol, progress)
    intercept, allow_missing = _inputs.as_flag("intercept", intercept), _inputs.as_flag("allow_missing", allow_missing)
    y = _inputs.as_floats({"y": _inputs.as_array("y", y) if y is None else y}, ("y",))["y"]
    data, gaps = accept_data(y, lengths)
    if gaps is not False and not allow_missing:
        _sequences.check_sequence_values("y", y, data.lengths, missing=False)
        gaps = False
    _check_enough(data, order, gaps)
    step = _em.Step(frozenset({"coefficients", "noise_cov", *(["offset"] if intercept else [])}))
    if gaps is None:
        return _fit_either_way(data, order, step, plan)
    result = _least_squares(data, order, intercept, gaps)
    if gaps:
        result = without_history(iterate(step, [result.params], data, _count_observations(data), plan))
    if _inputs.gave_nan(result.loss, data):
        raise ValueError(f"y is too large: its squares overflow {y.dtype}. Give it in larger units")
    return result


def _check_enough(data: Data, order: int, gaps: bool | None) -> None:
    longest = _sequences.sequence_shape("y", data.sequences)[1]
    if data.lengths is not None and not _inputs.is_traced(data.lengths):
        longest = int(np.max(data.lengths))
    if longest <= order:
        raise ValueError(f"y must have a sequence of more than order={order} steps, but its longest has {longest}")
    if gaps and not _inputs.is_traced(count := _count_scored(data, order)) and not count.all():
        raise ValueError(
            f"y must have an observation of each feature after the first order={order} steps of a sequence, but "
            f"feature {int(count.argmin())} has none"
        )


def _observed(data: Data) -> Array:
    return ~jnp.isnan(data.y) & data.active


@compiled("order")
def _count_scored(data: Data, order: int) -> Array:
    """How many observations of each feature the conditional likelihood scores."""
    observed = _observed(data)
    start = jnp.argmax(observed.any(-1), 1)
    return (observed & (jnp.arange(observed.shape[1])[:, None] >= start[:, None, None] + order)).sum((0, 1))


@compiled()
def _count_observations(data: Data) -> Array:
    return _observed(data).any(-1).sum()


def _fill(data: Data) -> Array:
    """The last observed value in each gap, for a start. The mean there can be a saddle point, which EM never leaves."""
    y, observed = data.y, _observed(data)
    latest = lax.cummax(jnp.where(observed, jnp.arange(y.shape[1])[:, None], 0), 1)
    y = jnp.take_along_axis(y, jnp.maximum(latest, jnp.argmax(observed, 1, keepdims=True)), 1)
    return jnp.where(jnp.isnan(y), jnp.nanmean(jnp.where(observed, y, jnp.nan), (0, 1)), y)


@compiled("order", "intercept", "gaps")
def _least_squares(data: Data, order: int, intercept: bool, gaps: bool | None) -> Fit[Params]:
    """The closed form, with any gaps filled in."""
    y = branch(gaps, jnp.isnan(data.y), lambda: data.y, lambda: _fill(data))
    batch, length, size = y.shape
    # The sequences are read as one, in which a step whose window starts in another sequence has no weight.
    joined, scored = y.reshape(-1, size), data.active & (jnp.arange(length)[:, None] >= order)
    weights = None if batch == 1 and data.lengths is None else scored.ravel()[order:].astype(y.dtype)
    rows = least_squares.centered(joined, joined[order:], weights, window=order, intercept=intercept)
    solution = least_squares.solve(rows, scaled=True)
    unknown: Any = None
    params = Params(_recursion.from_window_matrix(solution.coefficients.T), solution.intercept, unknown)
    errors, counts = _recursion.residuals(params, y, data.ends), jnp.maximum(data.ends - order, 0)
    cov = _em.floor_noise(sum_outer(errors, errors) / counts.sum().astype(y.dtype), data)
    loss = -_recursion.noise_log_density(cov, errors, counts).sum()
    return closed_form(params.replace(noise_cov=cov), loss)


@compiled("order", "step", "plan")
def _fit_either_way(data: Data, order: int, step: _em.Step, plan: Schedule) -> Fit[Params]:
    """`fit` when only the compiled program can tell whether there are gaps."""
    closed, missing = _least_squares(data, order, "offset" in step.free, None), jnp.isnan(data.y).any()

    def run(arguments: tuple[Params, Data]) -> Fit[Params]:
        return iterate(step, [arguments[0]], arguments[1], _count_observations(data), plan)

    return closed_unless(missing, closed, run, (closed.params, data), plan)


@pooling
def fit_em(
    params: Params,
    y: Any,
    *,
    lengths: Any = None,
    frozen: Iterable[str] = (),
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood by EM, starting from `params`. The loss is the negative of `log_likelihood`.

    An initial law is fitted if `params` has one. Its covariance is learned only from more than `order * D` sequences,
    because with fewer it would collapse and the likelihood would grow without bound.

    Args:
        params: The start.
        y: As in `log_prob`, like `lengths`.
        lengths: See `log_prob`.
        frozen: The names of the fields to leave as they are.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per observed time step. By default it starts
            at 1e-9 and grows tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can
            be differentiated.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> from jaxinfer import ar
        >>> walk = ar.Params(coefficients=[[[1.0]]], offset=[0.0], noise_cov=[[1.0]])
        >>> result = ar.fit_em(walk, [0.0, 1.0, float("nan"), 2.0, 6.0], frozen=("coefficients",))
        >>> print(result.params.offset.round(2))  # a drift of 6 in 4 steps
        [1.5]
    """
    plan = schedule("ar.fit_em", max_iters, tol, progress)
    params, data, _ = accept(params, y, lengths)
    free = frozenset(name for name, _, _ in declared(params)) - frozen_fields(params, frozen)
    if _sequences.sequence_shape("y", data.sequences)[0] <= params.order * len(params.offset):
        free -= {"initial_cov"}
    result = iterate(_em.Step(free), [params], data, _count_observations(data), plan)
    check_density(result.loss, (params, data))
    return result
