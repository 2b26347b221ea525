import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, decomposition
from statsmodels.multivariate.factor_rotation import rotate_factors

from jaxinfer import factor_analysis as fa
from tests.latent import oracles
from tests.support import KEY, assert_close, cast

X = oracles.factors(6, 120, 5, 2, noise=1.0)
GAPPY = oracles.with_gaps(X)


def model(seed=0, least=1.0):
    rng = np.random.default_rng(seed)
    noise = rng.uniform(0.2, 1, 5) * [least, 1, 1, 1, 1]
    return cast(fa.Params(rng.normal(size=5), rng.normal(size=(5, 2)), noise), np.float32)


def log_likelihood(params, x):
    return oracles.marginal_log_densities(params.mean, oracles.factor_cov(params), x).sum()


@given(seed=st.integers(0, 10**6), least=st.sampled_from([1, 1e-4, 1e-9]), gaps=st.booleans())
def test_inference_is_that_of_the_dense_gaussian(seed, least, gaps):
    params, x = model(seed, least), GAPPY if gaps else X
    means, covs = oracles.factor_posteriors(params, x)
    assert_close(
        fa.log_prob(params, x), oracles.marginal_log_densities(params.mean, oracles.factor_cov(params), x), 2e-5
    )
    assert_close((fa.posterior(params, x), fa.transform(params, x)), (means, covs, means), 1e-4)
    assert_close(fa.impute(params, x), np.where(np.isnan(x), params.mean + means @ params.loadings.T, x), 1e-4)


@pytest.mark.filterwarnings("ignore:FactorAnalysis did not converge")
def test_the_fit_is_as_likely_as_scikit_learns_in_any_units():
    x = datasets.load_wine().data
    scale = x.std(0)
    peer = decomposition.FactorAnalysis(3, tol=1e-9, max_iter=3000, svd_method="lapack").fit(x / scale)
    fit, standard = fa.fit(x, 3), fa.fit(x / scale, 3).params
    assert_close(-fit.loss, log_likelihood(fit.params, x), 1e-6)
    assert_close(oracles.factor_cov(standard), peer.get_covariance(), 1e-3)
    assert_close(fit.params.loadings / scale[:, None], standard.loadings, 1e-3)


@pytest.mark.parametrize("noise", ["diagonal", "isotropic"])
@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e12])
def test_a_fit_on_the_boundary_is_the_same_in_extreme_units(noise, unit):
    x = oracles.factors(0, 120, 5, 2)
    assert abs(fa.fit(x * unit, 2, noise=noise).loss - x.size * np.log(unit) - fa.fit(x, 2, noise=noise).loss) < 0.05


@pytest.mark.parametrize("noise", ["diagonal", "isotropic"])
@pytest.mark.parametrize("x", [X, GAPPY], ids=["whole", "gaps"])
def test_em_climbs_to_the_same_stationary_point(noise, x):
    fit = fa.fit(x, 2, noise=noise)
    start = fit.params.replace(mean=fit.params.mean + 1, noise_variance=2 * fit.params.noise_variance)
    climbed = fa.fit_em(start, x, tol=0, max_iters=1000)
    assert (np.diff(climbed.loss_history) < 1e-3).all() and climbed.params.noise == noise
    assert_close((-fit.loss, -climbed.loss), (log_likelihood(fit.params, x),) * 2, 1e-4)
    assert np.ptp(climbed.params.noise_variance) == 0 or noise == "diagonal"


def test_the_derivative_of_a_fit_is_right_inside_and_nan_on_the_boundary(x64):
    direction = np.random.default_rng(0).normal(size=X.shape)

    def along(t, x):
        params = fa.fit(x + t * direction, 2, allow_missing=False, num_restarts=1, max_iters=100, tol=0).params
        return (params.loadings**3).sum() + params.noise_variance.sum()

    both, h = jax.jit(lambda t, x: jax.jvp(lambda t: along(t, x), (t,), (1.0,))), 1e-4
    np.testing.assert_allclose(both(0.0, X)[1], (both(h, X)[0] - both(-h, X)[0]) / (2 * h), rtol=1e-4)
    assert np.isnan(both(0.0, oracles.factors(0, 120, 5, 2))).tolist() == [False, True]


def test_frozen_loadings_stay_and_the_rest_is_best_given_them():
    start = model().replace(loadings=0.8 * fa.fit(X, 2).params.loadings)
    fit = fa.fit_em(start, X, frozen=("loadings",))
    gradient = jax.jit(jax.grad(fa.log_likelihood))(fit.params, X)
    assert_close(fit.params.loadings, start.loadings, 0)
    assert np.abs([gradient.mean, gradient.noise_variance * fit.params.noise_variance]).max() < 0.05


def test_varimax_agrees_with_statsmodels():
    loadings = np.random.default_rng(0).normal(size=(9, 3))
    found = fa.varimax(fa.Params(np.zeros(9), loadings, np.ones(9))).loadings
    expected = rotate_factors(loadings, "varimax")[0]
    assert_close(np.sort(np.abs(found), 1), np.sort(np.abs(expected), 1), 1e-3)
    assert_close(found @ found.T, loadings @ loadings.T, 1e-5)


def test_draws_have_the_moments_of_the_model():
    params = model()
    factors, x = fa.sample(KEY, params, 50_000)
    errors = x - params.mean - factors @ params.loadings.T
    assert_close(np.mean(np.c_[factors, errors] ** 2, 0), np.r_[1, 1, params.noise_variance], 0.02)


def test_a_fit_to_many_features_forms_no_square_of_them():
    text = jax.jit(lambda x: fa.fit(x, 2)).lower(jax.ShapeDtypeStruct((50, 7001), np.float32)).as_text()
    assert "50x7001" in text and "7001x7001" not in text
