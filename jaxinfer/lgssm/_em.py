"""One step of EM.

The transition and the emission are the same problem: regress a noise term on the state, the inputs and a constant.
Working with the noise of the current model, not with raw moments, keeps every quantity as small as the answer, and
the regression gives a correction whose errors the next step removes.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._numerics import factor, small
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import sum_outer
from jaxinfer._sequences import Method
from jaxinfer._streams import Same, Stream, fold
from jaxinfer._streams.scatter import scatter
from jaxinfer.lgssm import _jobs, _model
from jaxinfer.lgssm._engine import infer
from jaxinfer.lgssm._params import Data, Params

# How many rounding errors of its terms a computed sum of squares is trusted to.
TRUSTED = 32


class Moments(NamedTuple):
    """The posterior of one side's noise, `basis @ n`. Each field is `(B, T or 1, rows, columns)`.

    The last three are summed over the steps that count, unless the noise varies in time.
    """

    basis: Array
    inverse: Array  # of the basis
    prior: Array  # the prior covariance of n, which is diagonal
    counts: Array  # one at the steps that count, and zero at the others
    noise: Array  # the mean of n
    explained: Array  # the prior less the covariance of n
    cross: Array  # minus the covariance of n with the state
    state_covs: Array


def _solve(gram: Array, right: Array) -> Array:
    """`right @ inv(gram)`, leaving at zero the unknowns that rounding hides."""
    ridge = jnp.finfo(gram.dtype).eps * jnp.diag(jnp.diag(gram))
    (_, weights), inverse = factor.factorize(lift(gram, jnp.diag(gram), 0) + ridge, roundings=TRUSTED)
    return (right @ inverse.T * factor.reciprocal(weights, weights != 0)) @ inverse


def lift(cov: Array, magnitudes: Array, roundings: int = TRUSTED) -> Array:
    """Raise the eigenvalues of `cov` above the rounding error of terms whose diagonal has the given magnitudes."""
    cov, magnitudes = (cov + cov.T) / 2, lax.stop_gradient(magnitudes)
    scale = factor.reciprocal(jnp.sqrt(magnitudes), magnitudes > 0)
    scaled = lax.stop_gradient(cov) * scale[:, None] * scale + jnp.diag(magnitudes == 0)
    shortfall = roundings * jnp.finfo(cov.dtype).eps - jnp.linalg.eigvalsh(scaled)[0]
    return cov + jnp.diag(jnp.maximum(shortfall, 0) * magnitudes)


def cov_gain(variances: Array, cov: Array) -> Array:
    """A lower bound on what one draw's expected log density gains when `diag(variances)` moves to the best, `cov`."""
    scale = factor.reciprocal(jnp.sqrt(variances), variances > 0)
    distance = jnp.linalg.norm((cov - jnp.diag(variances)) * scale[:, None] * scale)
    return distance / (1 + distance) * distance / 4


def _pad_state(x: Array, width: int, has_state: bool, axes: tuple[int, ...]) -> Array:
    """Extend the state's `axes` to all regressors. The state comes first, and only it is uncertain."""
    for axis in axes:
        x = jnp.moveaxis(x, axis, 0)[: None if has_state else 0]
        x = jnp.moveaxis(jnp.pad(x, [(0, width - len(x))] + [(0, 0)] * (x.ndim - 1)), 0, axis)
    return x


def _regress_varying(moments: Moments, regressors: Array, covs: Array, cross: Array) -> tuple[Array, Array]:
    """The change of the coefficients when each step has its own noise, by generalised least squares; and its gain."""
    size, width = cross.shape[-2:]
    variances = jnp.diagonal(moments.prior, axis1=-2, axis2=-1)
    # A direction without noise is a constraint, and a stiff precision holds it.
    largest = lax.stop_gradient(variances.max((0, 1)))
    stiff = jnp.where(largest > 0, jnp.finfo(covs.dtype).eps * largest, 1)
    stiff = jnp.eye(size, dtype=covs.dtype) * jnp.where(variances > 0, 0, stiff)[..., None]
    weighted = moments.counts * jnp.linalg.solve(moments.prior + stiff, moments.inverse).mT
    right = (weighted @ (moments.noise * regressors[:, :, None] - cross)).sum((0, 1)).reshape(-1)
    second = covs + regressors[..., None] * regressors[:, :, None]
    gram = jnp.einsum("btij,btkl->ikjl", weighted @ moments.inverse, second).reshape(size * width, -1)
    change = _solve(gram, right)
    return change.reshape(size, width), change @ right / 2


def _regressors(params: Params, name: str, free: frozenset[str]) -> dict[str, int]:
    """The free matrices of the `"transition"` or the `"emission"`, with their numbers of columns."""
    matrices = [f for f in (f"{name}_matrix", f"{name}_input_matrix") if f in free]
    return {f: getattr(params, f).shape[-1] for f in matrices}


def _maximize_side(
    params: Params, name: str, free: frozenset[str], rows: Array, moments: Moments
) -> tuple[dict[str, Array], Array]:
    """New values for the free fields of a side, and the gain. `rows` hold a one, the regressors and the noise."""
    widths, (matrix, offset, cov) = (
        _regressors(params, name, free),
        (f"{name}_{x}" for x in ("matrix", "offset", "cov")),
    )
    ones, regressors, noise = jnp.split(rows, [1, 1 + sum(widths.values())], -1)
    count = jnp.maximum((ones * ones).sum(), 1)
    center = (ones * regressors).sum((0, 1)) / count
    if offset in free:
        regressors = jnp.concatenate([regressors - ones * center, ones], -1)
    width, varying = regressors.shape[-1], moments.basis.shape[1] > 1
    covs = _pad_state(moments.state_covs, width, matrix in free, (2, 3))
    cross = _pad_state(moments.cross, width, matrix in free, (3,))
    fields = {}

    if varying:
        change, gain = _regress_varying(moments, regressors, covs, cross)
    else:
        basis, prior, covs, cross = moments.basis[0, 0], moments.prior[0, 0], covs.sum((0, 1)), cross.sum((0, 1))
        variances = jnp.diag(prior)
        right = sum_outer(noise, regressors) - cross
        shift = _solve(sum_outer(regressors, regressors) + covs, right) if width else right
        change, gain = basis @ shift, (shift * right).sum(1) @ factor.reciprocal(variances, variances > 0) / 2
        if cov in free:
            residuals = noise - regressors @ shift.T
            squares = (sum_outer(residuals, residuals) + shift @ covs @ shift.T) / count
            best = squares + prior + (2 * shift @ cross.T - moments.explained.sum((0, 1))) / count
            best = lift(best, jnp.diag(squares) + variances)
            fields[cov] = factor.tidy(basis @ best @ basis.T)
            gain += count * cov_gain(variances, best)

    start, moved = 0, 0.0
    for f, size in widths.items():
        fields[f] = getattr(params, f) + change[:, start : start + size]
        # From the rounded matrix, so that the offset makes up for its rounding.
        moved, start = moved + (fields[f] - getattr(params, f)) @ center[start : start + size], start + size
    if offset in free:
        fields[offset] = getattr(params, offset) + (change[:, -1] - moved)
    return fields, gain


def as_rows(counts: Array, *columns: Array) -> Array:
    """A one and the columns at the steps that count, and zeros at the others. The M step needs only their products."""
    return jnp.where(counts > 0, small.concatenate([jnp.ones_like(counts), *columns], 2), 0)


def maximize_initial(params: Params, free: frozenset[str], rows: Array, covs: Array) -> tuple[dict[str, Array], Array]:
    """The same for the law of the first state, from `as_rows` of its posterior means less `initial_mean`."""
    ones, offsets = rows[..., :1], rows[..., 1:]
    count = (ones * ones).sum()
    share, ((_, variances), inverse) = 1 / jnp.maximum(count, 1), factor.factorize(params.initial_cov)
    fields, gain, moved = {}, jnp.zeros((), rows.dtype), jnp.zeros_like(params.initial_mean)
    if "initial_mean" in free:
        for _ in range(2):  # the second pass corrects the rounding of the first
            moved += (ones * (offsets - ones * moved)).sum((0, 1)) * share
        fields["initial_mean"] = params.initial_mean + moved
        moved = fields["initial_mean"] - params.initial_mean
        shift = inverse @ moved
        gain += count * (shift * factor.reciprocal(variances, variances > 0)) @ shift / 2
    if "initial_cov" in free:
        errors = offsets - ones * moved
        best = jnp.where(count > 0, (covs + sum_outer(errors, errors)) * share, params.initial_cov)
        best = lift(best, jnp.diag(best) + jnp.finfo(best.dtype).eps * jnp.diag(params.initial_cov), 1)
        fields["initial_cov"] = best
        gain += count * cov_gain(variances, inverse @ best @ inverse.T)
    return fields, gain


def _floor_emission(cov: Array, old: Array, power: Array) -> tuple[Array, Array]:
    """Keep noise that was not singular above what the data and the matrix can resolve; and say if that changed it."""
    (basis, variances), _ = factor.factorize(lax.stop_gradient(cov), roundings=1)
    resolved = factor.noise_floor(power) + 2 * factor.ROUNDINGS * jnp.finfo(cov.dtype).eps * jnp.diag(cov)
    # A feature that is always zero has no scale of its own.
    floors = jnp.where(power > 0, resolved, jnp.diag(old))
    shortfall = jnp.where(factor.factorize(old)[0].weights > 0, jnp.maximum(floors - variances, 0), 0)
    lifted = cov + lax.stop_gradient((basis * shortfall) @ basis.T)
    return (lifted + lifted.T) / 2, ((shortfall > 0) & (power > 0)).any()


class _Expected(NamedTuple):
    log_likelihood: Array
    rows: dict[str, Any]  # from `as_rows`, for the first state and each side that has a free field
    moments: dict[str, Any]  # of those sides
    first_covs: Array  # their sum
    squares: Array  # (D,), of the observations
    seen: Array  # (D,), their number


@dataclasses.dataclass(frozen=True)
class Step:
    """The step function for the iteration driver."""

    free: frozenset[str]
    method: Method

    @property
    def sides(self) -> list[str]:
        return [side for side in _jobs.SIDES if any(name.startswith(side) for name in self.free)]

    def __call__(self, params: Params, data: Data | Stream) -> Update:
        summarize = _expect_briefly if isinstance(data, Stream) else _expect
        return _maximize(self, params, fold(functools.partial(summarize, self, params), data, _expand))


@compiled("step")
def _expect(step: Step, params: Params, data: Data) -> _Expected:
    model, masks = _model.build(params, data)
    outputs = infer(_jobs.moments, step.method, model, masks)
    means, observed = outputs["means"][..., 0], masks.observed[..., 0]
    started = jnp.ones_like(means[:, :1, :1]) if masks.active is None else masks.active[:, :1, 0].astype(means.dtype)
    rows, moments = {"initial": as_rows(started, means[:, :1] - params.initial_mean)}, {}
    for name in step.sides:
        moments[name] = side = Moments(*(outputs[f"{name}_{part}"] for part in Moments._fields))
        columns: list[Any] = [data.inputs if "input" in f else means for f in _regressors(params, name, step.free)]
        rows[name] = as_rows(side.counts[..., 0], *columns, side.noise[..., 0])
    squares, seen = (jnp.where(observed, data.y, 0) ** 2).sum((0, 1)), observed.sum((0, 1), dtype=means.dtype)
    return _Expected(outputs["log_likelihood"].sum(), rows, moments, outputs["first_cov"].sum((0, 1)), squares, seen)


@compiled("step")
def _expect_briefly(step: Step, params: Params, data: Data) -> _Expected:
    """The same as a summary, whose size does not depend on the data. The noise must not vary in time."""
    found = _expect(step, params, data)

    def summed(side: Moments) -> Moments:
        sums = jax.tree.map(lambda x: x.sum((0, 1), keepdims=True), side)
        shared: dict[str, Any] = {name: Same(getattr(side, name).max(0, keepdims=True)) for name in ("basis", "prior")}
        return sums._replace(**shared)

    flat = {name: x.reshape(-1, x.shape[-1]) for name, x in found.rows.items()}
    rows = {name: scatter(x[:, 1:], x[:, 0]) for name, x in flat.items()}
    return found._replace(rows=rows, moments={name: summed(side) for name, side in found.moments.items()})


def _expand(found: _Expected) -> _Expected:
    """Such a summary, in the form of a batch of a few steps."""
    moments = {name: x._replace(basis=x.basis.value, prior=x.prior.value) for name, x in found.moments.items()}
    return found._replace(rows={name: x.rows()[None] for name, x in found.rows.items()}, moments=moments)


@compiled("step")
def _maximize(step: Step, params: Params, found: _Expected) -> Update:
    fields, gain = maximize_initial(params, step.free, found.rows["initial"], found.first_covs)
    for name in step.sides:
        changed, more = _maximize_side(params, name, step.free, found.rows[name], found.moments[name])
        fields, gain = fields | changed, gain + more
    collapsed = jnp.bool_(False)
    if "emission_cov" in fields:
        power = found.squares / jnp.maximum(found.seen, 1)
        fields["emission_cov"], collapsed = _floor_emission(fields["emission_cov"], params.emission_cov, power)
    return Update(-found.log_likelihood, params.replace(**fields), lax.stop_gradient(gain), collapsed)
