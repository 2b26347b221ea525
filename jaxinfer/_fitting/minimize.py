"""Gradient-based estimation for any loss of any pytree."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxinfer import _inputs
from jaxinfer._fitting import curvature, gradient, lbfgs
from jaxinfer._fitting.driver import PATIENCE, Fit, Schedule, iterate, schedule, warn_unless_converged, with_result
from jaxinfer._fitting.early_stopping import Watched
from jaxinfer._fitting.objective import Data, Objective, anchor_of, count_rows, in_batch, loss_at, prepare
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.implicit import at_root, differentiated_as

# An optimizer that ends above its lowest loss by this share of what it had gained has diverged, not stalled.
RELAPSE = 0.05
# L-BFGS overfits within a few steps, after which a held-out loss has new lows only by chance.
LBFGS_PATIENCE = 10


@dataclasses.dataclass(frozen=True)
class _OnRows:
    """An objective as `GradientStep` calls it."""

    objective: Objective

    def __call__(self, free: Any, data: Data, batch: tuple[Array, Array] | None) -> Array:
        return self.objective(free, data if batch is None else in_batch(data, batch[0]))


def _descended(state: gradient.Descent, data: Data) -> Any:
    return data.constrain._each("value", state.params)


@compiled("params_of")
def _finish(params_of: Callable[[Any, Data], Any], fit: Fit, data: Data) -> Fit:
    return fit._replace(params=params_of(fit.params, data))


@compiled()
def _has_relapsed(fit: Fit, first: Array) -> Array:
    lowest = jnp.minimum(fit.loss_history.min(), first)
    return fit.loss - lowest > RELAPSE * jnp.maximum(first - lowest, RELAPSE * jnp.abs(lowest))


def search(
    objective: Objective,
    data: Data,
    plan: Schedule,
    optimizer: Any,
    batch_size: int | None,
    key: Any,
    held_out: tuple[Objective, Data] | None = None,
) -> tuple[Fit, str | None]:
    """The fit, without a warning; and if it is concrete, what to say should it not have converged."""
    step: Any
    start: Any
    arguments: Any
    count: Any
    params_of: Callable[[Any, Data], Any]
    if optimizer is None:
        data, step = data._replace(constrain=data.constrain._closed()), lbfgs.Step(objective, plan.tol)
        start, arguments, params_of, count = lbfgs.begin(data), data, lbfgs.params_of, 1
    else:
        rows = 0 if batch_size is None else count_rows(data)
        step = gradient.GradientStep(_OnRows(objective), optimizer, rows, batch_size)
        start, arguments = step.begin(data.constrain._coordinates(), data, key)
        first = lax.stop_gradient(loss_at(objective, anchor_of(data), data))
        # The number of observations is not known. The default tolerance follows a loss in small units.
        params_of, count = _descended, jnp.minimum(jnp.abs(first), 1) if plan.tol is None else 1
    if held_out is not None:
        step = Watched(step, params_of, held_out[0], LBFGS_PATIENCE if optimizer is None else PATIENCE)
        start, arguments = step.begin(start, held_out[1]), (arguments, data, held_out[1])
    fit = iterate(step, [start], arguments, count, plan._replace(warn=False))
    state = fit.params if held_out is None else fit.params.inner
    if optimizer is None:
        astray = state.status == lbfgs.STUCK
        reason = "it can take no further step, yet the loss still slopes: it has no lower bound, or is not smooth there"
    else:
        astray, reason = _has_relapsed(fit, first), "the loss has risen; lower the optimizer's learning rate"
    if held_out is None:
        fit = _finish(params_of, fit, data)
    else:
        astray &= fit.params.since == 0
        fit = with_result(fit, fit.params.best, loss_at(objective, fit.params.best, data).astype(fit.loss.dtype))
    return fit._replace(converged=fit.converged & ~astray), None if _inputs.is_traced(astray) or not astray else reason


@dataclasses.dataclass(frozen=True)
class _AtMinimum:
    """The parameters and the loss, as functions of the data that keep the gradient at zero."""

    objective: Objective

    def __call__(self, found: tuple[Any, Array], data: Data) -> tuple[Any, Array]:
        data = data._replace(constrain=data.constrain._around(found[0]))
        x, unravel, function = self.objective.flat(data)
        still = lax.stop_gradient(data)
        solve = curvature.solver(self.objective.flat(still)[2], x, ravel_pytree(still.constrain._each("kinds"))[0])
        x = at_root(jax.grad(function), x, solve)
        return data.constrain._each("value", unravel(x)), function(x)


def search_implicitly(objective: Objective, data: Data, plan: Schedule, *options: Any) -> tuple[Fit, str | None]:
    """`search`, with the derivatives of the minimum that it finds."""
    if not _inputs.is_traced(data):
        return search(objective, data, plan, *options)
    fit, reason = search(objective, lax.stop_gradient(data), plan._replace(progress=False), *options)
    return with_result(fit, *differentiated_as(_AtMinimum(objective), (fit.params, fit.loss), data)), reason


def check_start(name: str, objective: Objective, data: Data, fit: Fit) -> None:
    """Say why a concrete fit has no loss."""
    if _inputs.gave_nan(fit.loss, (fit, data)):
        loss = loss_at(objective, anchor_of(data), data)
        if math.isfinite(loss):
            raise ValueError(f"the gradient of {name} must be finite at the starting params, but it is not")
        raise ValueError(f"{name} must be finite at the starting params, but it is {loss}")


def minimize(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    optimizer: Any = None,
    frozen: str | Iterable[str] = (),
    batch_size: int | None = None,
    key: Array | None = None,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimise `loss_fn(params, *args)`, keeping every constraint that `params` declares.

    The result is differentiable in `args`, in the frozen fields and in what `loss_fn` captures, implicitly at the
    minimum. With an `optimizer` and `tol=0` the derivatives are instead those of the steps taken.

    Args:
        loss_fn: Returns a scalar. It is compiled once for each function object, so pass data through `args`.
        params: The start: any pytree, as for `unconstrain`.
        args: Pytrees. Arrays and floats are traced; integers, strings and functions are static.
        optimizer: Any optax optimizer, which then moves the coordinates of `unconstrain`. The default is L-BFGS with a
            line search, which needs no learning rate and no rescaling.
        frozen: Dotted names of the fields, keys or indices to leave as they are.
        batch_size: With an `optimizer` and a `key`, a step is one pass over the rows of `args` in shuffled batches.
            `loss_fn` is called on each as it stands, so make it a mean over rows, plus any penalty over their total.
        key: For the shuffling.
        max_iters: The most steps.
        tol: Stop once the loss changes by less. By default L-BFGS goes on to the rounding error of the loss.
        progress: Whether to show a bar.

    Example:
        >>> from jaxinfer.distributions import DiagonalGaussian
        >>> y = jnp.array([[1000.0], [1002.0], [1004.0], [1006.0]])
        >>> fit = minimize(lambda g, y: -g.log_prob(y).sum(), DiagonalGaussian([0.0], [1.0]), y)
        >>> print(f"{fit.params.mean[0]:.2f} {fit.params.variance[0]:.2f}")
        1003.00 5.00
    """
    plan, batch_size = (
        schedule("minimize", max_iters, tol, progress),
        gradient.check_options(optimizer, batch_size, key),
    )
    objective, data = prepare(loss_fn, params, args, frozen, batch_size=batch_size)
    method = search if optimizer is not None and plan.tol == 0 else search_implicitly
    fit, reason = method(objective, data, plan, optimizer, batch_size, key)
    check_start("loss_fn", objective, data, fit)
    if not _inputs.is_traced((fit, data)):
        warn_unless_converged(plan, fit, reason)
    return fit
