import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge

from jaxinfer import bayesian_regression as model
from tests.regression import oracles
from tests.support import KEY, assert_close

FIXED = {"prior_precision": 2.0, "noise_variance": 0.25}


def problem(kind="ordinary", seed=0):
    x, score = oracles.features(kind, seed)
    return x, oracles.targets(score, seed)


@given(kind=st.sampled_from(oracles.KINDS), seed=st.integers(0, 999), intercept=st.booleans())
def test_the_posterior_and_the_evidence_match_one_dense_gaussian(kind, seed, intercept):
    x, y = problem(kind, seed)
    fit = model.fit(x, y, intercept=intercept, **FIXED)
    design = np.c_[np.ones(80), oracles.centered(x)[0]] if intercept else x.astype(float)
    q, upper = np.linalg.qr(np.r_[design / 0.5, np.sqrt(2) * np.eye(len(design.T))[intercept:]])
    root, law = np.linalg.inv(upper)[-5:], model.predict(fit.params, x)
    mean, variance = q[:80] @ q[:80].T @ y, 0.25 * (1 + (q[:80] ** 2).sum(1))
    tolerance = (
        1e-2 if kind == "collinear" else 3e-4
    )  # a rounding error of those features is not small beside the noise
    assert_close((law.mean, law.variance, fit.params.cov), (mean, variance, root @ root.T), tolerance)
    assert_close(model.log_prob(fit.params, x, y), stats.norm.logpdf(y, mean, variance**0.5), tolerance)
    assert_close(fit.loss, -oracles.log_evidence(x, y, 2.0, 0.25, intercept), 1e-4)


def best_loss(x, y, free):
    """By a local search from many starts."""

    def loss(logs):
        return -oracles.log_evidence(x, y, *np.where(free, np.exp(logs), list(FIXED.values())))

    return min(optimize.minimize(loss, [start, 0], bounds=[(-60, 60)] * 2).fun for start in (-25, 0, 25))


@pytest.mark.parametrize("free", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("kind", [*oracles.KINDS[1:], "noise"])
def test_the_search_finds_the_greatest_evidence(kind, free):
    x, y = problem(kind)
    y = oracles.targets(0 * y, 5) if kind == "noise" else y
    fit = model.fit(x, y, **{name: value for (name, value), f in zip(FIXED.items(), free, strict=True) if not f})
    found = -oracles.log_evidence(x, y, float(fit.params.prior_precision), float(fit.params.noise_variance))
    np.testing.assert_allclose([fit.loss, found], best_loss(x, y, free), atol=1e-3)


@pytest.mark.parametrize("rows", [20, 60])
def test_the_search_holds_for_many_features_in_mixed_units(rows):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(rows, 40))
    x, y = np.float32(z * rng.permutation(np.geomspace(1e-3, 1e5, 40))), oracles.targets(z @ rng.normal(size=40))
    np.testing.assert_allclose(model.fit(x, y).loss, best_loss(x, y, (True, True)), atol=2e-3)


def test_hyperparameters_match_scikit_learn_on_real_data():
    x, y = load_diabetes(return_X_y=True)
    y = y - y.mean()
    flat = dict.fromkeys(("alpha_1", "alpha_2", "lambda_1", "lambda_2"), 0)
    peer, params = (
        BayesianRidge(fit_intercept=False, tol=1e-9, **flat).fit(x, y),
        model.fit(x, y, intercept=False).params,
    )
    got = params.weights, params.cov, params.prior_precision, params.noise_variance
    assert_close(got, (peer.coef_, peer.sigma_, peer.lambda_, 1 / peer.alpha_), 1e-4)


@pytest.mark.parametrize("per_feature", [False, True])
def test_exact_and_constant_data_give_a_valid_posterior(per_feature):
    x, y = problem()
    for features, targets in ((x, 2 * x[:, 0] + 1), (x, 0 * y + 1), (0 * x + 0.1, y)):
        params = model.fit(features, targets, per_feature=per_feature).params
        assert_close(
            model.predict(params, features).mean,
            oracles.ridge(x if features is x else x * 1e-9, targets, 1e-9)[1](x * (features is x)),
            1e-5,
        )


def test_relevance_prunes_noise_whatever_the_units():
    x, _ = problem()
    y, units = oracles.targets(x[:, 0] - x[:, 3]), np.float32(2.0 ** np.array([20, -20, 0, -10, 10]))
    fit, scaled = (model.fit(features, y, per_feature=True) for features in (x, x * units))
    assert_close(scaled.params.weights * units, fit.params.weights, 1e-4)
    logs = np.log(np.r_[fit.params.prior_precision, fit.params.noise_variance].astype(float))
    assert logs[[1, 2, 4]].min() > logs[[0, 3]].max() + 4
    polished = optimize.minimize(lambda t: -oracles.log_evidence(x, y, np.exp(t[:5]), np.exp(t[5])), logs)
    np.testing.assert_allclose(fit.loss, polished.fun, atol=1e-3)


@pytest.mark.parametrize(("kind", "intercept"), [("timestamps", True), ("mixed units", True), ("powers", False)])
def test_updates_row_by_row_or_in_a_batch_equal_one_fit(kind, intercept):
    x, y = problem(kind)
    counts, options = np.float32(np.arange(80) % 3), FIXED | {"intercept": intercept}
    first = model.fit(x[1:2], y[1:2], **options).params
    stepwise, _ = jax.lax.scan(
        lambda p, row: (model.update(p, *row[:2], sample_weight=row[2]), None), first, (x[2:], y[2:], counts[2:])
    )
    expected = model.predict(model.fit(x, y, sample_weight=counts, **options).params, x)
    for params in (stepwise, model.update(first, x[2:], y[2:], sample_weight=counts[2:])):
        assert_close(model.predict(params, x), expected, 1e-4)


def test_draws_have_the_posterior_law():
    x, y = problem("powers")
    params = model.fit(x, y, **FIXED).params
    weights = np.asarray(model.sample_weights(KEY, params, 40_000))
    assert_close((weights.mean(0), np.cov(weights.T)), (params.weights, params.cov), 0.03)
    at_zero = model.predict(params, np.zeros((1, 5)), include_noise=False)
    intercepts = model.sample_params(KEY, params, 40_000).intercept
    assert_close((intercepts.mean(), intercepts.var()), (at_zero.mean[0], at_zero.variance[0]), 0.03)


def test_the_evidence_has_the_right_gradient_for_nearly_collinear_features():
    x, y = problem("powers")
    logs = np.log([1e-3, 0.1])

    def evidence(logs):
        precision, variance = jax.numpy.exp(logs)
        return model.log_evidence(x, y, prior_precision=precision, noise_variance=variance)

    expected = optimize.approx_fprime(logs, lambda t: oracles.log_evidence(x, y, *np.exp(t)), 1e-6)
    np.testing.assert_allclose(jax.jit(jax.grad(evidence))(np.float32(logs)), expected, rtol=2e-3)


def test_data_from_which_nothing_can_be_learned_are_named():
    x, y = problem()
    with pytest.raises(ValueError, match="sample_weight counts rows"):
        model.fit(x, y, sample_weight=np.full(80, 1 / 80))
    with pytest.raises(ValueError, match="underflows"):
        model.fit(x * 1e-22, y)
