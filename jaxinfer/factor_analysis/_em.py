"""EM from given parameters."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._fitting import Fit, Schedule, Update, iterate, schedule
from jaxinfer._numerics import batching
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling_in_python
from jaxinfer._tables import Table
from jaxinfer.constraints import frozen_fields
from jaxinfer.factor_analysis import _data
from jaxinfer.factor_analysis._data import Data
from jaxinfer.factor_analysis._params import Params, accept
from jaxinfer.factor_analysis._posterior import Posterior


@dataclasses.dataclass(frozen=True)
class _Step:
    """Regress each feature's errors on a one and the factors, in expectation. Errors keep the digits that data lose."""

    frozen: frozenset[str]

    def __call__(self, params: Params, data: Data) -> Update:
        (size, count), noise = params.loadings.shape, params.noise_variance

        def expect(found: Posterior, weights: Array, ones: Array) -> tuple[Array, ...]:
            regressors, root = jnp.concatenate([ones[None], found.means]), found.root
            fitted, factors = root[:, :size], jnp.pad(root[:, size:], [(0, 0), (1, 0), (0, 0)])
            products = (found.errors * weights) @ regressors.T
            if data.gaps:
                shares = found.observed * weights
                outer = regressors * regressors[:, None] + (factors[:, None] * factors[:, :, None]).sum(0)
                gram = jnp.einsum("db,ijb->dij", shares, outer)
            else:
                shares = (weights * ones).sum(keepdims=True)
                gram = ((regressors * weights) @ regressors.T + shares * factors[..., 0].T @ factors[..., 0])[None]
            products -= jnp.einsum("mdb,mib->di", fitted * shares, factors)
            squares = (found.errors**2 * weights).sum(1) + (fitted**2 * shares).sum((0, 2))
            return _data.negative_log_likelihood(found, weights, ones, noise), gram, products, squares

        loss, gram, products, squares = data.sum(expect, params.mean - data.center, params.loadings, noise)
        free = np.array(["mean" not in self.frozen] + ["loadings" not in self.frozen] * count)
        gram = jnp.where(free & free[:, None], gram, np.eye(count + 1, dtype=gram.dtype))
        changes = jnp.linalg.solve(gram, jnp.where(free, products, 0)[..., None])[..., 0]
        explained, best = (changes * products).sum(1), noise
        if "noise_variance" not in self.frozen:
            isotropic = params.noise == "isotropic"
            left = jnp.maximum(squares - explained, 8 * jnp.finfo(loss.dtype).eps * squares)
            best = left.sum() / data.counts.sum() if isotropic else left / data.counts
            best = jnp.broadcast_to(jnp.maximum(best, data.floors(isotropic)), noise.shape)
        following = Params(params.mean + changes[:, 0], params.loadings + changes[:, 1:], best, params.noise)
        gain = ((explained + data.counts * (jnp.sqrt(best) - jnp.sqrt(noise)) ** 2) / noise).sum() / 2
        return Update(loss, following, lax.stop_gradient(gain), jnp.int32(0))


@pooling_in_python
def fit_em(
    params: Params,
    x: Any,
    *,
    frozen: Iterable[str] = (),
    sample_weight: Any = None,
    allow_missing: bool = True,
    max_iters: int = 2000,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood by EM, starting from `params`. It needs far more steps than `fit` if any noise is small.

    Args:
        params: The start.
        x: As in `fit`, like `sample_weight` and `allow_missing`.
        frozen: The names of the fields to leave as they are.
        sample_weight: See `fit`.
        allow_missing: See `fit`.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per row. By default it starts at 1e-9 and grows
            tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can be differentiated.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.
    """
    plan = schedule("factor_analysis.fit_em", max_iters, tol, progress)
    params, table = accept(params, x, sample_weight)
    step, gaps = _Step(frozen_fields(params, frozen)), _data.has_gaps(table, allow_missing)
    result = _run_either_way(step, params, table, plan) if gaps is None else _run(step, params, table, plan, gaps)
    _data.explain(result.loss, table, gaps)
    return result


def _run(step: _Step, params: Params, table: Table, plan: Schedule, gaps: bool) -> Fit[Params]:
    data = _data.summarize(table, gaps, plan.tol != 0)
    return iterate(step, [params], data, data.count, plan)


@compiled("step", "plan")
def _run_either_way(step: _Step, params: Params, table: Table, plan: Schedule) -> Fit[Params]:
    ways = (lambda gaps=gaps: _run(step, params, table, plan, gaps) for gaps in (False, True))
    return batching.branch(None, jnp.isnan(table.x), *ways)
