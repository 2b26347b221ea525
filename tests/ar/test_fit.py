"""Fits, against statsmodels and float64 least squares."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter
from statsmodels.tsa.api import VAR, AutoReg

from jaxinfer import ar
from tests.ar import oracles
from tests.ar.oracles import ordinary, with_gaps
from tests.support import KEY, assert_close, cast, item

# The shape of the macroeconomic data, so that one compiled fit serves most tests.
LENGTH, ORDER = 203, 4
NOISE = np.random.default_rng(0).normal(size=(LENGTH, 3))
BASE, TIME = lfilter([1], [1, -0.5, 0.2], NOISE, axis=0), np.arange(LENGTH)[:, None]
HARD = {
    "far from zero": BASE + 1e6,
    "mixed units": BASE * [1e-9, 1, 1e9],
    "random walk": BASE.cumsum(0) + 1e4,
    "twice integrated": BASE.cumsum(0).cumsum(0),
    "trend": BASE + TIME * [1, 100, 0.1],
    "smooth": lfilter([1], np.poly([0.97] * 3), NOISE, axis=0),
    "nearly periodic": np.sin(TIME * [0.03, 0.05, 0.1]) + 1e-4 * NOISE,
    "explosive": lfilter([1], [1, -1.03], NOISE, axis=0),
    "distant start": BASE + 1e5 * 0.5**TIME,
}
REDUNDANT = {
    "constant": np.c_[BASE[:, :2], np.full(LENGTH, 1234.567)],
    "zero": BASE * [1, 1, 0],
    "duplicate": BASE[:, [0, 1, 0]],
    "all constant": np.ones((LENGTH, 1)) * [1, 0.1, 0],
    "lines": TIME * [1, 0.125, 3],
}


def test_a_scalar_fit_and_its_bands_agree_with_statsmodels():
    y = sm.datasets.sunspots.load_pandas().data["SUNACTIVITY"]
    fit, expected = ar.fit(y, 9), AutoReg(y.to_numpy(), 9).fit()
    got = fit.params.offset[0], fit.params.coefficients.ravel(), fit.params.noise_cov[0, 0], -fit.loss
    assert_close(got, (expected.params[0], expected.params[1:], expected.sigma2, expected.llf), 1e-5)
    band = expected.get_prediction(len(y), len(y) + 19).conf_int()
    assert_close(np.hstack(ar.forecast(fit.params, y, 20).interval(0.95)), band, 1e-5)
    assert fit.loss_history.tolist() == [fit.loss] and fit.num_iters == 1 and fit.converged


@pytest.mark.parametrize("trend", ["c", "n"])
def test_a_vector_fit_of_trending_data_agrees_with_statsmodels(trend):
    y = sm.datasets.macrodata.load_pandas().data[["realgdp", "realcons", "unemp"]].to_numpy(np.float32)
    fit, expected = ar.fit(y, ORDER, intercept=trend == "c"), VAR(y.astype(float)).fit(ORDER, trend=trend)
    units = np.sqrt(np.diag(expected.sigma_u_mle))
    assert_close(fit.params.coefficients * units / units[:, None], expected.coefs * units / units[:, None], 1e-4)
    assert_close(fit.params.offset / units, expected.intercept / units if trend == "c" else np.zeros(3), 1e-4)
    assert_close(fit.params.noise_cov / np.outer(units, units), expected.sigma_u_mle / np.outer(units, units), 1e-4)
    np.testing.assert_allclose(-fit.loss, expected.llf, rtol=1e-5)


@pytest.mark.parametrize("name", HARD | REDUNDANT)
def test_hard_and_redundant_series_get_the_best_predictions_and_a_usable_model(name):
    y = (HARD | REDUNDANT)[name].astype(np.float32)
    fit, expected = ar.fit(y, ORDER), oracles.least_squares_residuals(y, ORDER)
    allowed = 10 * np.finfo(np.float32).eps * (np.eye(3) + np.abs(fit.params.coefficients).sum(0)) @ np.abs(y).max(0)
    assert (np.abs(oracles.residuals(fit.params, y) - expected) <= allowed).all()
    if name in HARD:
        np.testing.assert_allclose(np.diag(fit.params.noise_cov), expected.var(0), rtol=5e-3)
    np.testing.assert_allclose(fit.loss, -ar.log_likelihood(fit.params, y), rtol=1e-6, equal_nan=False)
    later = ar.forecast(fit.params, y, 5).interval(), ar.sample(KEY, fit.params, 9)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((fit, later)))


def test_order_zero_is_the_mean_and_covariance():
    fit = ar.fit(BASE, 0)
    assert fit.params.coefficients.shape == (0, 3, 3)
    assert_close((fit.params.offset, fit.params.noise_cov), (BASE.mean(0), np.cov(BASE.T, bias=True)), 1e-5)


def test_a_ragged_batch_pools_its_windows():
    y, lengths = BASE[:200, :2].reshape(4, 50, 2).astype(np.float32), np.array([50, 2, 0, 31])
    padded = np.where(np.arange(50)[:, None] < lengths[:, None, None], y, np.nan)
    x, target = (
        np.vstack(parts) for parts in zip(*((oracles.lags(s, 2), s[2:]) for s in (y[0], y[3, :31])), strict=True)
    )
    solution = np.linalg.lstsq(np.c_[np.ones(len(x)), x], target)[0]
    params = ar.fit(padded, 2, lengths=lengths).params
    assert_close(np.c_[params.offset, *params.coefficients], solution.T, 1e-5)


def slopes(objective, params):
    """Central differences in each entry."""
    flat, restore = np.concatenate([x.ravel() for x in jax.tree.leaves(params)]).astype(float), jax.tree.flatten(params)
    splits = np.cumsum([x.size for x in restore[0]])[:-1]

    def at(values):
        leaves = [part.reshape(x.shape) for part, x in zip(np.split(values, splits), restore[0], strict=True)]
        moved = jax.tree.unflatten(restore[1], leaves)
        covs = {name: (x + x.T) / 2 for name, x in vars(moved).items() if name.endswith("cov") and x is not None}
        return objective(moved.replace(**covs))

    values = np.array([(at(flat + step) - at(flat - step)) / 2e-6 for step in 1e-6 * np.eye(len(flat))])
    return jax.tree.unflatten(restore[1], np.split(values, splits))


def gappy():
    y = with_gaps(1, BASE[:60, :2].astype(np.float32))
    y[0], y[1, 0], y[-1] = np.nan, np.nan, np.nan
    return y


def test_a_fit_with_gaps_maximises_the_likelihood():
    y = gappy()
    fit = ar.fit(y, 2)
    assert fit.converged and fit.loss_history.tolist() == [fit.loss]
    np.testing.assert_allclose(-fit.loss, oracles.log_prob(fit.params, y), rtol=1e-5)
    assert np.abs(np.concatenate(jax.tree.leaves(slopes(lambda p: oracles.log_prob(p, y), fit.params)))).max() < 0.02
    moved = ar.fit(y * np.float32([1e-6, 1]) + np.float32([0, 1e3]), 2)
    np.testing.assert_allclose(moved.loss - np.log(1e-6) * np.isfinite(y[3:, 0]).sum(), fit.loss, rtol=1e-4)


@pytest.mark.parametrize("other", [lambda x: 0 * x + 0.1, lambda x: 0 * x, lambda x: x])
def test_redundant_series_with_gaps_get_a_finite_fit(other):
    y = with_gaps(2, np.c_[BASE[:60, 0], other(BASE[:60, 0])].astype(np.float32))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ar.fit(y, 2)))


def test_a_traced_fit_finds_gaps_at_run_time_and_differentiates_the_closed_form():
    whole, direction = BASE[:60, :2].astype(np.float32), NOISE[-60:, :2].astype(np.float32)
    traced = jax.jit(jax.vmap(lambda y: jax.jvp(lambda y: ar.fit(y, 2), (y,), (direction,))))
    for other in (np.where(whole == whole.max(), np.inf, whole), gappy()):
        fits, changes = traced(np.stack([whole, other]))
        up, down = (VAR(whole + t * direction.astype(float)).fit(2) for t in (1e-6, -1e-6))
        assert_close(fits.params.coefficients[0], up.coefs, 1e-4)
        assert_close(changes.params.coefficients[0], (up.coefs - down.coefs) / 2e-6, 1e-4)
        assert_close(changes.loss[0], (down.llf - up.llf) / 2e-6, 1e-4)
        assert np.isnan(changes.loss[1]) and np.isnan(fits.loss[1]) == np.isinf(other).any()
    assert_close(item(fits.params, 1), ar.fit(gappy(), 2).params, 2e-3)


def test_em_learns_an_initial_law_and_leaves_frozen_fields():
    params, y = ordinary(0, 2, 1)[0], with_gaps(0, BASE[:120, :2].reshape(20, 6, 2).astype(np.float32), 0.1)
    fit = ar.fit_em(params, y, frozen=("offset",))
    np.testing.assert_array_equal(fit.params.offset, params.offset)
    assert (np.diff(fit.loss_history) < 1e-3).all()
    gradient = slopes(lambda p: sum(oracles.log_prob(p, row) for row in y), cast(fit.params, float))
    assert np.abs(np.concatenate(jax.tree.leaves(gradient.replace(offset=None)))).max() < 0.05


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (BASE, {"order": -1}, "order must be an integer of at least 0"),
        (BASE, {"order": 1.5}, "order must be an integer"),
        (BASE, {"intercept": "no"}, "intercept must be True or False"),
        (BASE[:4], {}, "more than order=4 steps, but its longest has 4"),
        (BASE, {"lengths": 3}, "its longest has 3"),
        (BASE, {"lengths": 204}, "lengths must be from 0 to the 203 steps"),
        (BASE[None, None], {}, r"y must have shape \(T, D\)"),
        (BASE * [1, np.inf, 1], {}, "infinite at step 0, feature 1"),
        (BASE * [1, np.nan, 1], {}, "feature 1 has none"),
        (with_gaps(0, BASE), {"allow_missing": False}, "NaN at step 0"),
        (BASE + 1e10, {}, "float32 would erase"),
        (BASE * 1e25, {}, "squares overflow"),
        (None, {}, "real numbers"),
    ],
)
def test_bad_arguments_are_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        ar.fit(y, **{"order": ORDER} | options)
