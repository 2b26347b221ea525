"""Every model's parameters through `minimize` and `laplace`, against the model's own fit."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.distributions import DiagonalGaussian, Gaussian
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(200, 1)) * [1, 2, -1, 1] + RNG.normal(size=(200, 4)) * [1, 0.5, 1, 2]).astype(np.float32)
BLOBS = np.r_[X[:100, :2], X[100:, 2:] + np.float32([8, -6])]
CLASSES = (X[:, :3] + RNG.gumbel(size=(200, 3)) * 3).argmax(1)


def check(model, start, reference, *data, frozen=(), errors=True, better=0.02):
    """`minimize` reaches the reference's loss, and `laplace` gives finite errors there."""

    def loss(params, *data):
        return -model.log_likelihood(params, *data)

    fit = ji.minimize(loss, start, *data, frozen=frozen)
    assert -better < fit.loss - reference.loss < 0.02
    if not errors:
        return fit.params, None
    found = ji.laplace(loss, fit.params, *data, frozen=frozen).standard_errors
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    return fit.params, found


@pytest.mark.parametrize("covariance", ["tied", "spherical"])
def test_a_mixture_keeps_its_structure(covariance):
    means = BLOBS[[0, -1]]
    components = (
        Gaussian(means, [np.eye(2)] * np.ones((2, 1, 1)))
        if covariance == "tied"
        else DiagonalGaussian(means, np.ones((2, 2)))
    )
    start = ji.gmm.Params([0.3, 0.7], components, covariance)
    reference = ji.gmm.fit_em(start, BLOBS)
    params, errors = check(ji.gmm, start, reference, BLOBS, errors=covariance == "spherical")
    assert_close(params, reference.params, 2e-3)
    assert errors is None or abs(errors.weights[0] / np.sqrt(0.25 / 200) - 1) < 0.02


def test_probabilistic_pca_keeps_one_noise():
    start = ji.factor_analysis.Params(np.zeros(4), np.ones((4, 1)), np.ones(4), "isotropic")
    params, _ = check(ji.factor_analysis, start, ji.factor_analysis.fit(X, 1, noise="isotropic"), X)
    assert np.ptp(params.noise_variance) == 0


def test_a_hidden_markov_model():
    y = X[:, :1] + 5 * (np.arange(200) // 25 % 2)[:, None]
    start = ji.hmm.Params([0.5, 0.5], [[0.6, 0.4], [0.4, 0.6]], DiagonalGaussian([[1.0], [2.0]], [[4.0], [4.0]]))
    reference = ji.hmm.fit_em(start, y)
    assert_close(check(ji.hmm, start, reference, y)[0], reference.params, 2e-3)


def test_a_state_space_model_with_frozen_fields():
    start = ji.lgssm.Params([0.0], [[1.0]], [[0.5]], [[1.0]], [[1.0], [1.0]], np.eye(2))
    y = ji.lgssm.sample(KEY, start.replace(transition_matrix=[[0.9]], emission_matrix=[[2.0], [-1.0]]), 150)[1]
    frozen = ("initial_mean", "initial_cov", "transition_cov")
    params, _ = check(ji.lgssm, start, ji.lgssm.fit_em(start, y, frozen=frozen), y, frozen=frozen, errors=False)
    assert params.transition_cov[0, 0] == 1


def test_an_autoregression():
    y = X[:, :1].cumsum(0)
    check(ji.ar, ji.ar.Params(np.zeros((1, 1, 1)), [0.0], [[1.0]]), ji.ar.fit(y, 1), y)


def test_a_markov_chain_unless_it_is_sparse():
    reference = ji.markov.fit(CLASSES, 3)
    start = reference.params.replace(transition_matrix=np.ones((3, 3)) / 3)
    assert_close(check(ji.markov, start, reference, CLASSES, frozen="initial_probs")[0], reference.params, 1e-3)
    with pytest.raises(ValueError, match="must be frozen, because it is a part of sparse transitions"):
        ji.unconstrain(ji.markov.fit(CLASSES, 5000, order=2).params)


def test_linear_regression_keeps_its_center():
    x, y = X[:, 1:] + 1000, X[:, 0]
    reference = ji.linear_regression.fit(x, y)
    start = reference.params.replace(weights=np.zeros(3), offset=0.0, noise_variance=100.0)
    params, errors = check(ji.linear_regression, start, reference, x, y)
    assert (params.center == reference.params.center).all()
    assert_close(errors.weights, ji.linear_regression.standard_errors(params, x, y).weights * np.sqrt(196 / 200), 1e-3)


def test_softmax_weights_sum_to_zero():
    reference = ji.logistic_regression.fit(X, CLASSES, num_classes=3)
    start = reference.params.replace(weights=np.zeros((4, 3)), offset=np.zeros(3))
    params, errors = check(ji.logistic_regression, start, reference, X, CLASSES)
    assert_close(params.weights, reference.params.weights, 1e-3)
    assert_close(errors.weights, ji.logistic_regression.standard_errors(params, X, CLASSES).weights, 1e-3)


def test_independent_components():
    x = (RNG.laplace(size=(300, 2)) @ [[1, 0.5], [-0.3, 2]]).astype(np.float32)
    reference = ji.ica.fit(KEY, x, 2)
    start = reference.params.replace(mixing=reference.params.mixing + 0.2)
    check(ji.ica, start, reference, x, frozen="mean", better=1)  # `fit` holds the sources to unit variance


def test_principal_axes_stay_orthonormal():
    def loss(params, x):
        return ((x - ji.pca.reconstruct(params, ji.pca.transform(params, x))) ** 2).sum(1).mean()

    reference = ji.pca.fit(X, 2)
    fit = ji.minimize(loss, reference.params.replace(components=np.eye(2, 4)), X, frozen="mean")
    np.testing.assert_allclose(fit.loss, reference.loss, rtol=1e-5)
    assert_close(np.inner(*[np.asarray(fit.params.components)] * 2), np.eye(2), 1e-5)


def test_k_means():
    start = ji.kmeans.Params(BLOBS[[0, -1]])
    assert_close(ji.minimize(ji.kmeans.cost, start, BLOBS).params, ji.kmeans.fit_em(start, BLOBS).params, 1e-3)
