import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxinfer import basis
from jaxinfer import linear_regression as model
from tests.regression import oracles
from tests.support import KEY, assert_close

ONES = np.ones(80, np.float32)


def check(x, y, penalty, weights, tolerance):
    prior = {} if penalty is None else {"prior_precision": penalty / 2, "noise_variance": 2.0}
    params = model.fit(x, y, sample_weight=weights, **prior).params
    expected, predict = oracles.ridge(x, y, 0.0 if penalty is None else penalty, weights)
    spread = x.std(0, dtype=float)
    assert_close(params.weights * spread, expected * spread, tolerance)
    assert_close(model.predict(params, x), predict(x), tolerance)


@given(kind=st.sampled_from(oracles.KINDS), seed=st.integers(0, 999), penalty=st.sampled_from([None, 0.01, 10.0]))
def test_weights_and_predictions_match_float64(kind, seed, penalty):
    x, score = oracles.features(kind, seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(x))
    tolerance = (0.05 if penalty is None else 1e-3) if kind == "powers" else 2e-6
    check(x, oracles.targets(score, seed), penalty, weights, tolerance)


@pytest.mark.parametrize("penalty", [None, 1.0])
@pytest.mark.parametrize("kind", ["ordinary", "mixed units", "repeated rows", "far from zero"])
def test_more_features_than_rows_give_the_least_norm(kind, penalty):
    x, y = np.split(np.random.default_rng(0).normal(size=(12, 31)), [30], 1)
    x = {
        "mixed units": x * np.geomspace(1e-3, 1e4, 30),
        "repeated rows": np.r_[x[:6], x[:6]],
        "far from zero": x + 1e3,
    }.get(kind, x)
    check(np.float32(x), np.float32(y[:, 0]), penalty, np.arange(12) % 5 + (kind != "ordinary"), 1e-4)


def test_each_weight_may_have_its_own_prior_or_none():
    x, score = oracles.features("mixed units")
    check(x, oracles.targets(score), np.float32([1e13, 0, 1e-11, 0, 1]), None, 2e-6)


@pytest.mark.parametrize("rows", [500, 100_000])
@pytest.mark.parametrize("order", [np.array, np.sort])
def test_indicators_that_sum_to_one_lack_rank_in_any_number_of_rows(rows, order):
    rng = np.random.default_rng(0)
    x = np.float32(np.c_[np.eye(12)[order(rng.integers(0, 12, rows))], np.eye(3)[rng.integers(0, 3, rows)]])
    check(x, oracles.targets(x @ np.arange(15)), None, None, 1e-5)


@pytest.mark.parametrize(("rows", "levels"), [(120, (30, 20)), (200, (150, 100))])
def test_indicators_of_many_levels_get_the_least_norm(rows, levels):
    rng = np.random.default_rng(0)
    for _ in range(10):
        x = np.concatenate([np.eye(count, dtype=np.float32)[rng.integers(0, count, rows)] for count in levels], 1)
        y = np.float32(rng.normal(size=rows))
        assert_close(model.fit(x, y).params.weights, np.linalg.lstsq(oracles.centered(x)[0], y, 1e-9)[0], 1e-4)


def test_many_blocks_of_many_features_add_up():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(20_001, 20)) + np.linspace(0, 50, 20_001)[:, None])
    check(x, np.float32(x[:, 0] + rng.normal(size=len(x))), None, None, 5e-6)


@pytest.mark.parametrize("intercept", [True, False])
def test_the_fit_and_its_standard_errors_match_statsmodels(intercept):
    data = sm.datasets.stackloss.load()
    x, y, counts = np.float32(data.exog), np.float32(data.endog), np.arange(21) % 3
    design = np.c_[np.ones(21), x][:, 1 - intercept :].repeat(counts, 0)
    expected = sm.OLS(y.repeat(counts).astype(float), design).fit()
    options = {"sample_weight": counts, "intercept": intercept}
    fit = model.fit(x, y, **options)
    for got, want in (
        (fit.params, expected.params),
        (model.standard_errors(fit.params, x, y, **options), expected.bse),
    ):
        np.testing.assert_allclose(np.r_[got.intercept, got.weights], np.r_[[0.0][intercept:], want], rtol=2e-5)
    assert_close((fit.loss, fit.params.noise_variance), (-expected.llf, expected.ssr / expected.nobs), 1e-5)
    assert model.num_params(fit.params) == len(expected.params) + 1


def test_float64_keeps_twelve_digits_of_longley(x64):
    data = sm.datasets.longley.load()
    params = model.fit(data.exog, data.endog).params
    errors = model.standard_errors(params, data.exog, data.endog)
    got = [params.intercept, params.weights[0], errors.intercept, errors.weights[0]]
    certified = [-3482258.63459582, 15.0618722713733, 890420.383607373, 84.9149257747669]  # by NIST
    np.testing.assert_allclose(got, certified, rtol=1e-12)


def test_float64_resolves_a_polynomial_of_degree_ten(x64):
    x = basis.polynomial(np.arange(-36, -11) / 4, 10)  # these powers, and their sums, are exact
    np.testing.assert_allclose(model.fit(x, 1 + x.sum(1)).params.weights, 1, rtol=1e-2)


@pytest.mark.parametrize("options", [{}, {"prior_precision": 3.0, "noise_variance": np.float32([0.5, 4])}])
def test_outputs_are_fitted_apart(options):
    x, score = oracles.features("ordinary")
    y = np.c_[oracles.targets(score), 100 * oracles.targets(-score, 1)]
    fit = model.fit(x, y, **options)
    ridges = [oracles.ridge(x, y[:, i], 3 * options["noise_variance"][i] if options else 0.0) for i in range(2)]
    means = np.stack([predict(x) for _, predict in ridges], 1)
    densities = stats.norm.logpdf(y, means, np.sqrt(options.get("noise_variance", (y - means).var(0)))).sum(1)
    assert_close((model.predict(fit.params, x), model.log_prob(fit.params, x, y)), (means, densities), 1e-5)
    assert_close(fit.loss, -densities.sum() + bool(options) * 1.5 * sum(w @ w for w, _ in ridges), 1e-5)
    assert_close(fit.params.intercept, np.stack([predict(np.zeros(5)) for _, predict in ridges]), 1e-5)
    assert model.standard_errors(fit.params, x, y).weights.shape == (5, 2)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_wide_timestamps_keep_the_digits_that_float32_lacks(dtype):
    seconds = np.arange(80) * 61
    y = np.float32(seconds / 100)
    params = model.fit((1_700_000_003 + seconds).astype(dtype), y).params
    assert_close(model.predict(params, np.array([1_700_000_004, 1_700_000_033], dtype)), np.array([0.01, 0.3]), 1e-4)


@pytest.mark.parametrize("y", [0 * ONES, ONES, np.arange(80, dtype=np.float32)])
def test_an_exact_fit_has_a_finite_loss(y):
    x = np.c_[np.arange(80, dtype=np.float32), np.full((80, 4), 0.1, np.float32)]
    fit = model.fit(x, y, sample_weight=ONES)
    assert np.isfinite(fit.loss) and 0 < fit.params.noise_variance < 1e-10
    np.testing.assert_allclose(fit.params.weights, [y[1] - y[0], 0, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("penalty", [None, 0.5])
def test_derivatives_of_a_wide_fit_follow_the_turning_rows(penalty, x64):
    x, direction, (y, probe, *_) = np.random.default_rng(0).normal(size=(3, 4, 7))
    prior = {} if penalty is None else {"prior_precision": penalty, "noise_variance": 1.0}
    got = jax.jit(jax.grad(lambda t: model.fit(x + t * direction, y[:4], **prior).params.weights @ probe))(0.0)
    up, down = (oracles.ridge(x + t * direction, y[:4], penalty or 0.0)[0] @ probe for t in (1e-5, -1e-5))
    np.testing.assert_allclose(got, (up - down) / 2e-5, rtol=1e-6)


def test_a_validation_loss_is_differentiable_in_the_width_of_a_basis():
    x, centers = np.float32(np.random.default_rng(0).uniform(size=80)), np.linspace(0, 1, 12, dtype=np.float32)
    y = oracles.targets(np.sin(6 * x), noise=0.1)

    def loss(width):
        features = basis.rbf(x, centers, width)
        params = model.fit(features[:40], y[:40], prior_precision=0.1, noise_variance=0.01).params
        return ((model.predict(params, features[40:]) - y[40:]) ** 2).sum()

    def exact(width):
        features = np.exp(-((x[:, None].astype(float) - centers) ** 2) / 2 / width**2)
        return ((oracles.ridge(features[:40], y[:40], 1e-3)[1](features[40:]) - y[40:]) ** 2).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(0.3), (exact(0.30001) - exact(0.29999)) / 2e-5, rtol=2e-3)


def test_draws_have_the_mean_and_the_noise_of_the_model():
    draws = model.sample(KEY, model.Params([2.0], 1.0, 9.0), np.ones(20_000))
    np.testing.assert_allclose([draws.mean(), draws.std()], [3, 3], rtol=0.02)


def test_requests_without_an_answer_are_named():
    x, score = oracles.features("ordinary")
    with pytest.raises(ValueError, match="prior_precision needs noise_variance"):
        model.fit(x, score, prior_precision=1.0)
    with pytest.raises(ValueError, match="feature 1, whose square underflows"):
        model.fit(x * np.float32([1, 1e-22, 1, 1, 1]), score)
    with pytest.raises(ValueError, match="more rows than independent weights"):
        model.standard_errors(model.Params([1.0], 0.0, 1.0), [0.0, 1.0], [0.0, 1.0])
