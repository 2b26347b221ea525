import jax
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

from jaxinfer import ConvergenceWarning
from jaxinfer import logistic_regression as model
from jaxinfer.logistic_regression._curvature import plan_for
from tests.regression import oracles
from tests.support import KEY, assert_close

FAMILIES = [("logistic", 2), ("probit", 2), ("logistic", 3)]
SAMPLED = 13_000  # rows enough for a Hessian from a sample


def check(x, y, link="logistic", classes=2, precision=0.0, weights=None, tolerance=2e-5, slack=1):
    fit = model.fit(x, y, link=link, num_classes=classes, prior_precision=precision, sample_weight=weights)
    expected, scores, loss = oracles.classifier(x, y, link, classes, precision, weights)
    spread = x.std(0, dtype=float)
    assert_close(fit.params.weights.T * spread, expected.T * spread, tolerance * slack)
    assert_close((model.decision_function(fit.params, x), fit.loss), (scores, loss), tolerance)
    assert fit.converged and (np.diff(fit.loss_history) <= tolerance * loss).all()


def check_separable(x, y, **options):
    with pytest.warns(ConvergenceWarning, match="separable.*prior_precision"):
        fit = model.fit(x, y, **options)
    assert not fit.converged and all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit))
    return fit.params


@pytest.mark.parametrize(("link", "classes"), FAMILIES)
@given(kind=st.sampled_from(oracles.KINDS), seed=st.integers(0, 999), precision=st.sampled_from([0.01, 10.0]))
def test_the_optimum_matches_float64(link, classes, kind, seed, precision):
    x, score = oracles.features(kind, seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(x))
    check(
        x, oracles.labels(score, classes, seed), link, classes, precision, weights, 1e-3 if kind == "powers" else 3e-5
    )


@pytest.mark.parametrize("rows", [80, SAMPLED])
@pytest.mark.parametrize("kind", [*oracles.KINDS[1:], "rare feature", "rare class", "outlier", "sharp", "sorted"])
def test_hard_data_without_a_prior_reach_the_optimum(kind, rows):
    assert plan_for(rows, 5, 1, False).exact == (rows == 80)
    x, score = oracles.features(kind, rows=rows)
    y = oracles.labels({"sharp": score * rows**0.5 / 2, "rare class": score - np.log(rows) / 2}.get(kind, score))
    if kind == "rare feature":
        x[:, 4] = np.arange(rows) < 7
    if kind == "outlier":
        x[y.argmax(), 0] = 99_999
    order = np.argsort(y) if kind == "sorted" else slice(None)
    # Powers have a condition of 24,000, so rounding moves their weights, by about a hundredth of a standard error.
    tolerance, slack = {"powers": (3e-3, 10), "outlier": (1e-3, 1)}.get(kind, (5e-5, 1))
    check(x[order], y[order], tolerance=tolerance, slack=slack)


@pytest.mark.parametrize("link", ["logistic", "probit"])
@pytest.mark.parametrize("precision", [1e-3, 1e-10])
def test_any_prior_gives_separable_classes_an_optimum(link, precision):
    x, score = oracles.features("ordinary")
    check(x, (score > 0.2) * 1, link, 2, precision, np.ones(80))


@pytest.mark.parametrize("rows", [80, SAMPLED])
def test_separable_classes_warn(rows):
    x, score = oracles.features("mixed units", rows=rows)
    assert (model.predict(check_separable(x, score > 0.2), x) == (score > 0.2)).all()
    check_separable(x, np.zeros(rows))
    y = oracles.labels(score)
    for count in (2, rows // 5):  # a feature that only some rows of one class have
        x[:, 4] = y * (y.cumsum() <= count)
        check_separable(x, y)


def test_softmax_warns_of_one_separable_or_empty_class():
    x, y = datasets.load_iris(return_X_y=True)
    assert (model.predict(check_separable(x, y, num_classes=3), x) == y).mean() > 0.98
    x, score = oracles.features("ordinary")
    check_separable(x, oracles.labels(score), num_classes=3, prior_precision=1.0, sample_weight=np.ones(80))


def test_softmax_without_a_hessian_matches_scikit_learn():
    x, y = (a[:600] for a in datasets.load_digits(return_X_y=True))
    assert not plan_for(*x.shape, 10, True).dense
    params = model.fit(x, y, num_classes=10, prior_precision=10.0).params
    peer = LogisticRegression(alpha=10, solver="newton-cg", tol=1e-10).fit(x, y)
    assert_close((params.weights, model.predict_probs(params, x)), (peer.coef_.T, peer.predict_proba(x)), 1e-4)
    assert model.num_params(params) == 65 * 9


@pytest.mark.parametrize("shape", [(30, 100), (270, 300)])
def test_more_features_than_rows_have_the_right_optimum_and_derivative(shape):
    assert plan_for(*shape, 1, True).whiten == (shape[0] == 30)
    x, direction = np.float32(np.random.default_rng(0).normal(size=(2, *shape)) * np.geomspace(0.1, 10, shape[1]))
    y = oracles.labels(x[:, -1] / 10)
    got = jax.jit(
        jax.value_and_grad(lambda t: model.fit(x + t * direction, y, prior_precision=2.0).params.weights @ x[0])
    )(0.0)
    up, down = (oracles.classifier(x + t * direction.astype(float), y, precision=2.0)[0] @ x[0] for t in (1e-4, -1e-4))
    assert_close(got, ((up + down) / 2, (up - down) / 2e-4), 1e-3)


@pytest.mark.parametrize("peer", [sm.Logit, sm.Probit])
def test_estimates_and_standard_errors_match_statsmodels(peer):
    data = sm.datasets.spector.load()
    x, y, expected = data.exog, data.endog, peer(data.endog, sm.add_constant(data.exog)).fit(disp=False)
    fit = model.fit(x, 2 * y - 1, link="probit" if peer is sm.Probit else "logistic")
    errors = model.standard_errors(fit.params, x, y > 0)
    for got, want in ((fit.params, expected.params), (errors, expected.bse)):
        np.testing.assert_allclose(np.r_[got.intercept, got.weights], want, rtol=2e-5)
    assert_close((-fit.loss, model.predict_probs(fit.params, x)[:, 1]), (expected.llf, expected.predict()), 1e-5)


def test_the_softmax_posterior_matches_statsmodels():
    x, score = oracles.features("ordinary")
    y = oracles.labels(score, 3)
    expected = sm.MNLogit(y, sm.add_constant(x.astype(float))).fit(disp=False).bse[1:]
    root = model.posterior(model.fit(x, y, num_classes=3).params, x, y).cov_root[1:]
    assert_close(np.linalg.norm(root[:, 1:] - root[:, :1], axis=-1), expected, 1e-4)


@pytest.mark.parametrize(("link", "classes"), FAMILIES)
def test_posterior_probabilities_average_over_the_weights(link, classes):
    x, score = oracles.features("ordinary")
    y, options = oracles.labels(score, classes), {"prior_precision": 3.0, "sample_weight": np.ones(80)}
    params = model.fit(x, y, link=link, num_classes=classes, **options).params
    posterior, new = model.posterior(params, x, y, **options), 4 * x[:4]
    draws = np.float64(posterior.cov_root) @ np.random.default_rng(0).normal(size=(posterior.cov_root.shape[-1], 10**5))
    scores = np.tensordot(np.c_[np.ones(4), new - posterior.mean.center], draws, 1)
    scores = (scores + np.asarray(model.decision_function(params, new))[..., None]).reshape(4, -1, 10**5)
    expected = np.stack([np.exp(oracles.log_probs(s.T, link)).mean(0) for s in scores])
    assert_close(model.predict_probs(posterior, new), expected, 0.005 if classes == 2 else 0.04)
    if (link, classes) == FAMILIES[0]:
        design, probs = np.c_[np.ones(80), x], np.float64(model.predict_probs(params, x))
        hessian = design.T * probs.prod(1) @ design + np.diag([0, 3, 3, 3, 3, 3])
        assert_close(posterior.cov, np.linalg.inv(hessian)[1:, 1:], 1e-5)


@pytest.mark.parametrize(("link", "classes"), FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_log_probabilities_keep_their_digits_in_both_tails(link, classes, dtype, tolerance, x64):
    z = np.r_[-np.geomspace(1e4, 0.01, 60), np.linspace(0, 10 if link == "probit" else 60, 30)].astype(dtype)
    weights = np.array([[-1, 0, 0]] if classes > 2 else [1], dtype)
    got = model.log_prob(model.Params(weights, 0.0, link=link), z, np.full(len(z), classes == 2))
    margins = z.astype(float) if classes == 2 else -z.astype(float) - np.log(2)
    np.testing.assert_allclose(
        got, (special.log_ndtr if link == "probit" else special.log_expit)(margins), tolerance, 1e-37
    )


def test_a_score_of_zero_is_class_one_and_draws_follow_the_probabilities():
    params = model.Params([1.0], 0.0)
    assert model.predict(params, [-1.0, 0.0, 1.0]).tolist() == [0, 1, 1]
    np.testing.assert_allclose(model.sample(KEY, params, np.ones(20_000)).mean(), special.expit(1), atol=0.01)


@pytest.mark.parametrize("classes", [2, 3])
def test_one_sgd_step_is_the_textbook_update(classes):
    x, score = oracles.features("powers")
    y = oracles.labels(score, classes)
    params = model.fit(x, y, num_classes=classes, optimizer=optax.sgd(1e-3), max_iters=1, tol=0).params
    errors = y - 0.5 if classes == 2 else np.eye(3)[y] - 1 / 3
    assert_close((params.weights, params.intercept), (1e-3 * x.T @ errors, 1e-3 * errors.sum(0)), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optax.sgd(0.02)},
        {"optimizer": optax.lbfgs()},
        {"optimizer": optax.adam(optax.exponential_decay(0.1, 60, 0.5)), "batch_size": 30, "key": KEY},
    ],
    ids=["sgd", "lbfgs", "mini-batches"],
)
def test_optimizers_reach_the_optimum(options):
    x, score = oracles.features("ordinary")
    y = oracles.labels(score)
    fit = model.fit(x, y, prior_precision=5.0, **options)
    assert_close(
        (fit.params.weights, model.decision_function(fit.params, x), fit.loss),
        oracles.classifier(x, y, precision=5.0),
        5e-3,
    )


def test_an_optimizer_that_stops_short_has_not_converged():
    x, score = oracles.features("ordinary")
    optimizer = optax.sgd(1.0)
    with pytest.warns(ConvergenceWarning, match="learning rate"):
        assert not model.fit(x, oracles.labels(score), optimizer=optimizer).converged
    check_separable(x, score > 0, optimizer=optimizer)


def test_steps_of_an_optimizer_are_differentiable_in_its_rate():
    x, score = oracles.features("ordinary")
    y = oracles.labels(score)
    slope = jax.grad(lambda rate: model.fit(x, y, optimizer=optax.sgd(rate), max_iters=1, tol=0).params.weights[0])(
        0.01
    )
    assert_close(slope, x[:, 0] @ (y - 0.5), 1e-5)


def test_too_few_steps_warn_and_a_bar_changes_nothing(capsys):
    x, score = oracles.features("ordinary")
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 steps; raise max_iters"):
        brief, watched = (model.fit(x, oracles.labels(score), max_iters=2, progress=bar) for bar in (None, True))
    assert_close(watched, brief, 1e-5)
    assert "logistic_regression.fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2], {}, "labels 0 and 1, or -1 and 1, but holds 2 at row 2; for more classes, fit with num_classes="),
        ([-1, 0, 1], {}, "holds 0 at row 1"),
        ([0, 0.5, 1], {}, "holds 0.5 at row 1"),
        ([0, 3, 1], {"num_classes": 3}, "labels from 0 to 2, but holds 3 at row 1"),
        ([-1, 1, 1], {"num_classes": 3}, "holds -1 at row 0"),
        ([0, 1, 2], {"num_classes": 3, "link": "probit"}, "'probit' is for two"),
        ([0, 1, 0], {"link": "logit"}, "link must be one of 'logistic', 'probit'"),
        ([0, 1, 0], {"optimizer": "adam"}, "must be an optax optimizer"),
        ([0, 1, 0], {"batch_size": 2}, "batch_size needs an optimizer"),
        ([0, 1, 0], {"batch_size": 2, "optimizer": optax.sgd(1.0)}, "key must be one random key"),
    ],
)
def test_bad_labels_and_options_are_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit([1.0, 2.0, 3.0], y, **options)


@pytest.mark.parametrize("weights", [[1.0], [[1.0, 0.0, -1.0]]])
def test_traced_labels_out_of_range_give_nan(weights):
    scores = jax.jit(lambda y: model.log_prob(model.Params(weights, 0.0), [1.0, 2.0, 3.0], y))(np.array([1, 3, -2]))
    assert np.isnan(scores).tolist() == [False, True, True]
