"""One step of EM.

The transition and the emission are the same problem: regress a noise term on the state, the inputs and a constant.
Working with the noise of the current model, not with raw moments, keeps every quantity as small as the answer, and
the regression gives a correction whose errors the next step removes.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._fitting import Update
from jaxinfer._inputs import Method
from jaxinfer._numerics import factor
from jaxinfer._numerics.small import sum_outer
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


def _maximize_side(
    params: Params, name: str, free: frozenset[str], moments: Moments, means: Array, inputs: Array | None
) -> tuple[dict[str, Array], Array]:
    """New values for the free fields of the `"transition"` or the `"emission"`, and the gain."""
    counts, noise = moments.counts[..., 0], moments.noise[..., 0]
    count = jnp.maximum(counts.sum(), 1)
    matrix, offset, cov = (f"{name}_{part}" for part in ("matrix", "offset", "cov"))
    candidates = {matrix: means, f"{name}_input_matrix": inputs, offset: jnp.ones_like(counts)}
    columns = {f: jnp.where(counts > 0, x, 0) for f, x in candidates.items() if f in free and x is not None}
    centers = {f: x.sum((0, 1)) / count for f, x in columns.items() if offset in free and f != offset}
    parts = [x - counts * centers.get(f, 0) for f, x in columns.items()]
    regressors = jnp.concatenate([means[..., :0], *parts], axis=-1)
    width, varying = regressors.shape[-1], moments.basis.shape[1] > 1
    covs = _pad_state(moments.state_covs, width, matrix in free, (2, 3))
    cross = _pad_state(moments.cross, width, matrix in free, (3,))
    fields, gain = {}, jnp.zeros((), means.dtype)

    if varying:
        if width:
            change, gain = _regress_varying(moments, regressors, covs, cross)
    else:
        basis, prior, covs, cross = moments.basis[0, 0], moments.prior[0, 0], covs.sum((0, 1)), cross.sum((0, 1))
        variances = jnp.diag(prior)
        right = sum_outer(noise, regressors) - cross
        shift = _solve(sum_outer(regressors, regressors) + covs, right) if width else right
        change, gain = basis @ shift, (shift * right).sum(1) @ factor.reciprocal(variances, variances > 0) / 2
        if cov in free:
            residuals = counts * noise - regressors @ shift.T
            squares = (sum_outer(residuals, residuals) + shift @ covs @ shift.T) / count
            best = squares + prior + (2 * shift @ cross.T - moments.explained.sum((0, 1))) / count
            best = lift(best, jnp.diag(squares) + variances)
            fields[cov] = factor.tidy(basis @ best @ basis.T)
            gain += count * cov_gain(variances, best)

    start = 0
    for f, x in columns.items():
        part, start = change[:, start : start + x.shape[-1]], start + x.shape[-1]
        if f != offset:
            fields[f] = getattr(params, f) + part
    if offset in free:
        # From the rounded matrices, so that the offset makes up for their rounding.
        moved = sum((fields[f] - getattr(params, f)) @ center for f, center in centers.items())
        fields[offset] = getattr(params, offset) + (change[:, -1] - moved)
    return fields, gain


def maximize_initial(
    params: Params, free: frozenset[str], means: Array, covs: Array, counts: Array
) -> tuple[dict[str, Array], Array]:
    """The same for the law of the first state, from its posterior in each sequence."""
    count = jnp.maximum(counts.sum(), 1)
    (_, variances), inverse = factor.factorize(params.initial_cov)
    fields, gain, mean = {}, jnp.zeros((), means.dtype), params.initial_mean
    if "initial_mean" in free:
        first = means[jnp.argmax(counts)]
        mean = jnp.where(counts.any(), first + (counts * (means - first)).sum(0) / count, mean)
        shift = inverse @ (mean - params.initial_mean)
        fields["initial_mean"] = mean
        gain += count * (shift * factor.reciprocal(variances, variances > 0)) @ shift / 2
    if "initial_cov" in free:
        errors = counts * (means - mean)
        best = jnp.where(counts.any(), (covs.sum(0) + sum_outer(errors, errors)) / count, params.initial_cov)
        best = lift(best, jnp.diag(best) + jnp.finfo(best.dtype).eps * jnp.diag(params.initial_cov), 1)
        fields["initial_cov"] = best
        gain += count * cov_gain(variances, inverse @ best @ inverse.T)
    return fields, gain


def _floor_emission(cov: Array, old: Array, y: Array, observed: Array) -> tuple[Array, Array]:
    """Keep noise that was not singular above what the data and the matrix can resolve; and say if that changed it."""
    power = (jnp.where(observed, y, 0) ** 2).sum((0, 1)) / jnp.maximum(observed.sum((0, 1)), 1).astype(y.dtype)
    (basis, variances), _ = factor.factorize(lax.stop_gradient(cov), roundings=1)
    resolved = factor.noise_floor(power) + 2 * factor.ROUNDINGS * jnp.finfo(y.dtype).eps * jnp.diag(cov)
    # A feature that is always zero has no scale of its own.
    floors = jnp.where(power > 0, resolved, jnp.diag(old))
    shortfall = jnp.where(factor.factorize(old)[0].weights > 0, jnp.maximum(floors - variances, 0), 0)
    lifted = cov + lax.stop_gradient((basis * shortfall) @ basis.T)
    return (lifted + lifted.T) / 2, ((shortfall > 0) & (power > 0)).any()


@dataclasses.dataclass(frozen=True)
class Step:
    """The step function for the iteration driver."""

    free: frozenset[str]
    method: Method

    def __call__(self, params: Params, data: Data) -> Update:
        model, masks = _model.build(params, data)
        outputs = infer(_jobs.moments, self.method, model, masks)
        means = outputs["means"][..., 0]
        started = jnp.ones_like(means[:, 0, :1]) if masks.active is None else masks.active[:, 0, 0].astype(means.dtype)
        fields, gain = maximize_initial(params, self.free, means[:, 0], outputs["first_cov"][:, 0], started)
        for name in ("transition", "emission"):
            moments = Moments(*(outputs[f"{name}_{part}"] for part in Moments._fields))
            changed, more = _maximize_side(params, name, self.free, moments, means, data.inputs)
            fields, gain = fields | changed, gain + more
        collapsed = jnp.bool_(False)
        if "emission_cov" in fields:
            fields["emission_cov"], collapsed = _floor_emission(
                fields["emission_cov"], params.emission_cov, data.y, masks.observed[..., 0]
            )
        return Update(-outputs["log_likelihood"].sum(), params.replace(**fields), lax.stop_gradient(gain), collapsed)
