"""One step of EM: regress the posterior noise of the current model on the posterior windows.

The noise is as small as the answer, and the regression gives a correction whose errors the next step removes.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import least_squares
from jaxinfer._numerics.loops import select
from jaxinfer._numerics.small import sum_outer
from jaxinfer._numerics.squares import DATA_ROUNDINGS
from jaxinfer.ar import _gaps, _recursion
from jaxinfer.ar._params import Data, Params, is_joint
from jaxinfer.lgssm import _em, _jobs


def floor_noise(cov: Array, data: Data) -> Array:
    """Keep a fitted covariance above what the data, and the matrix itself, can resolve.

    That gives a density to a constant series and to one that others determine, and leaves any other as it is.
    """
    y, info = lax.stop_gradient(data.y), jnp.finfo(cov.dtype)
    size = jnp.nansum(jnp.abs(y), (0, 1)) / data.ends.sum().astype(y.dtype)
    # A feature that is always zero has no units.
    floors = (DATA_ROUNDINGS * info.eps * jnp.where(size > 0, size, 1)) ** 2
    cov += jnp.diag(lax.stop_gradient(jnp.maximum(jnp.maximum(floors, 1024 * info.tiny) - jnp.diag(cov), 0)))
    return cov if len(cov) == 1 else _em.lift(cov, jnp.diag(cov), 8 + len(cov))


def _posterior_cov(moments: _em.Moments, size: int) -> Array:
    """The covariance of a window and the noise of the step after it, summed over the steps."""
    basis = moments.basis[0, 0, -size:]
    noise = basis @ (moments.counts.sum() * moments.prior[0, 0] - moments.explained.sum((0, 1))) @ basis.T
    cross = -basis @ moments.cross.sum((0, 1))
    return jnp.block([[moments.state_covs.sum((0, 1)), cross.T], [cross, noise]])


@dataclasses.dataclass(frozen=True)
class Step:
    """The step function for the iteration driver."""

    free: frozenset[str]

    def __call__(self, params: Params, data: Data) -> Update:
        problem = _gaps.build(params, data)
        outputs = problem.infer(_jobs.moments)
        size, width, windows = len(params.offset), outputs["means"].shape[2], outputs["means"][..., 0]
        # The last windows of a sequence reach past its end. No data bear on the noise after them, which is left out.
        # Their covariance stays in, which only damps the step.
        used = jnp.arange(windows.shape[1])[:, None] < (problem.ends - width // size)[:, None, None]
        counts = used.astype(windows.dtype)
        moments = _em.Moments(*(outputs[f"transition_{part}"] for part in _em.Moments._fields))._replace(counts=counts)
        noise = counts * (moments.noise[..., 0] @ moments.basis[0, 0, -size:].T)
        cov, count = _posterior_cov(moments, size), jnp.maximum(counts.sum(), 1)
        center = jnp.tile(problem.center, width // size)

        lags = width if "coefficients" in self.free and params.order else 0
        rows = least_squares.centered(
            (windows + center[:, None]).reshape(-1, width)[:, :lags],
            noise.reshape(-1, size),
            counts.ravel(),
            intercept="offset" in self.free,
        )
        change = least_squares.solve(rows, penalty=cov[width - lags :, width - lags :], scaled=True)
        new = params
        if lags:
            new = new.replace(coefficients=params.coefficients + _recursion.from_window_matrix(change.coefficients.T))
        # From here on the change is the rounded one, which the offset makes up for.
        moved = _recursion.window_matrix(_recursion.with_order(new, 1).coefficients)
        moved -= _recursion.window_matrix(_recursion.with_order(params, 1).coefficients)
        shifts = counts * (windows @ moved.T + (center @ moved.T)[:, None])
        if "offset" in self.free:
            new = new.replace(offset=params.offset + (noise - shifts).sum((0, 1)) / count)
            shifts += counts * (new.offset - params.offset)

        # The new noise is `errors` on average, and `to_errors` maps a window and the old noise to it.
        errors, to_errors = noise - shifts, jnp.concatenate([-moved, jnp.eye(size, dtype=cov.dtype)], 1)
        # The fall of the sum of squares, as `(old - new) * (old + new)`, which does not cancel.
        fall = sum_outer(shifts, noise + errors) + moved @ (cov[:width] @ to_errors.T + cov[:width, width:])
        whitener = _recursion.whitener(params.noise_cov)
        gain = jnp.vdot(whitener @ fall, whitener) / 2
        if "noise_cov" in self.free:
            best = (sum_outer(errors, errors) + to_errors @ cov @ to_errors.T) / count
            new = new.replace(noise_cov=floor_noise(best, data))
            gain += count * _em.cov_gain(jnp.ones_like(params.offset), whitener @ new.noise_cov @ whitener.T)
        new, gain = select(counts.sum() > 0, (new, gain), (params, jnp.zeros_like(gain)))
        if is_joint(params):
            assert params.initial_mean is not None and params.initial_cov is not None
            started = (problem.ends > 0).astype(cov.dtype)[:, None]
            fields, more = _em.maximize_initial(
                _gaps.state_space(params, params.initial_mean, params.initial_cov),
                self.free,
                _em.as_rows(started[:, None], windows[:, :1] + (center - params.initial_mean.ravel())[:, None]),
                (started[:, None] * outputs["first_cov"][:, 0]).sum(0),
            )
            new = new.replace(**{name: x.reshape(getattr(params, name).shape) for name, x in fields.items()})
            gain += more
        return Update(-outputs["log_likelihood"].sum(), new, lax.stop_gradient(gain), jnp.bool_(False))
