"""Fits that have a closed form for complete data, and iterate where there are gaps."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxinfer._fitting.driver import Fit, Schedule
from jaxinfer._numerics.batching import branch
from jaxinfer._numerics.implicit import zero_without_derivative
from jaxinfer._numerics.loops import select


def without_history(result: Fit) -> Fit:
    """Give a result the shape of a closed form's, since a trace must have one shape for both."""
    return result._replace(loss_history=result.loss[None])


def closed_unless(missing: Array, closed: Fit, run: Callable[[Any], Fit], arguments: Any, plan: Schedule) -> Fit:
    """`closed`, or if something is `missing` then `run(arguments)`, whose derivatives are NaN unless `tol` is zero."""

    def incomplete() -> Fit:
        # The driver would refuse a derivative while tracing, even for data that turn out complete.
        result = without_history(run(arguments if plan.tol == 0 else lax.stop_gradient(arguments)))
        zero = zero_without_derivative(closed.loss, missing & (plan.tol != 0))
        return select(missing, jax.tree.map(lambda x: x + zero if x.dtype == zero.dtype else x, result), closed)

    return branch(None, missing, lambda: closed, incomplete)
