import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import datasets, mixture

from jaxinfer import gmm
from jaxinfer.distributions import DiagonalGaussian, Gaussian
from tests.latent import oracles
from tests.support import KEY, assert_close, cast, random_cov

X, GAPPY = oracles.ROWS, oracles.with_gaps(oracles.ROWS)


def model(seed=0, covariance="full", x=X):
    rng, size = np.random.default_rng(seed), x.shape[1]
    weights, mean = rng.dirichlet([4] * 3), x[:3] + rng.normal(size=(3, size))
    if covariance in ("full", "tied"):
        cov = 9 * np.eye(size) + random_cov(rng, size, batch=(3 if covariance == "full" else 1,))
        parts = Gaussian(mean, np.broadcast_to(cov, (3, size, size)))
    else:
        variance = rng.uniform(6, 12, (3, size if covariance == "diagonal" else 1))
        parts = DiagonalGaussian(mean, np.broadcast_to(variance, mean.shape))
    return cast(gmm.Params(weights, parts, covariance), np.float32)


def step(params, x, **options):
    return gmm.fit_em(params, x, max_iters=1, tol=0, **options)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_densities_and_responsibilities_integrate_out_gaps(covariance):
    params = model(0, covariance)
    for x in (X, GAPPY):
        joints = oracles.log_joints(params, x)
        assert_close(gmm.log_prob(params, x), special.logsumexp(joints, 1), 1e-6)
        assert_close(gmm.predict_probs(params, x), special.softmax(joints, 1), 1e-5)
        np.testing.assert_array_equal(gmm.predict(params, x), joints.argmax(1))


@given(seed=st.integers(0, 10**6))
def test_the_free_energy_is_the_likelihood_less_the_divergence_and_each_step_raises_it(seed):
    params, q = model(seed), np.random.default_rng(seed).dirichlet([0.5] * 3, len(X))
    q[0] = [0, 1, 0]
    joints = oracles.log_joints(params, X)
    divergence = special.rel_entr(q, special.softmax(joints, 1)).sum()
    before = gmm.free_energy(params, X, q)
    assert_close(before, special.logsumexp(joints, 1).sum() - divergence, 1e-6)
    q = gmm.predict_probs(params, X)
    assert_close(after := gmm.free_energy(params, X, q), gmm.log_likelihood(params, X), 1e-6)
    assert before < after < gmm.free_energy(step(params, X).params, X, q)


@pytest.mark.parametrize("covariance", ["full", "diagonal", "tied", "spherical"])
def test_a_step_is_that_of_scikit_learn_by_products_and_by_differences(covariance):
    near = oracles.blobs(1, 30_000, 6, 3, 1.0)
    offsets = np.float32(np.arange(len(near)) % 3)[:, None]
    # Products serve the first; the second lies too far apart for them; the third does so only after the step.
    for x, tolerance in ((near, 1e-5), (near + 1e4 * offsets, 1e-5), (near / 1e3 + 12 * offsets, 2e-3)):
        params = model(0, covariance, x)
        cov = np.float64(params.components.cov)
        precisions = {"full": np.linalg.inv(cov), "tied": np.linalg.inv(cov[0]), "spherical": 1 / cov[:, 0, 0]}
        peer = mixture.GaussianMixture(3, covariance_type=covariance.replace("diagonal", "diag"), reg_covar=0, tol=1e9)
        peer.set_params(means_init=np.float64(params.components.mean), weights_init=params.weights, max_iter=1)
        peer.set_params(precisions_init=precisions.get(covariance, 1 / np.diagonal(cov, 0, 1, 2)), init_params="random")
        with pytest.warns(UserWarning):
            peer.fit(np.float64(x))
        fit = step(params, x)
        parts = fit.params.components
        spread = {"full": parts.cov, "tied": parts.cov[1], "spherical": parts.variance[:, 1]}.get(covariance)
        found = fit.params.weights, parts.mean, parts.variance if spread is None else spread, fit.loss
        expected = peer.weights_, peer.means_, peer.covariances_, -peer.score(np.float64(x)) * len(x)
        assert_close(found, expected, tolerance)
        assert fit.params.covariance == covariance
    assert gmm.num_params(params) == peer._n_parameters()


def test_a_step_with_gaps_is_that_of_the_dense_formulas():
    params = step(model(), GAPPY).params
    assert_close(jax.tree.leaves(params), list(oracles.mixture_step(model(), GAPPY[1:])), 1e-5)


def test_a_component_without_weight_keeps_its_values_and_has_a_derivative():
    params = model().replace(weights=np.float32([0.5, 0.5, 0]))
    fitted = step(params, X).params
    assert_close(jax.tree.map(lambda x: x[2], fitted), jax.tree.map(lambda x: x[2], params), 0)
    densities = np.exp(oracles.log_joints(params.replace(weights=np.ones(3)), X))
    expected = (densities.T / (densities @ params.weights)).sum(1)
    np.testing.assert_allclose(jax.jit(jax.grad(gmm.log_likelihood))(params, X).weights, expected, rtol=1e-4)


def test_the_free_fields_are_fitted_given_the_frozen_ones():
    params = model(0, "diagonal")
    fitted, q = step(params, X, frozen=("weights", "components.mean")).params, gmm.predict_probs(params, X)
    variance = np.einsum("nk,nkd->kd", q / q.sum(0), (X[:, None] - params.components.mean) ** 2)
    assert_close(fitted, params.replace(components=params.components.replace(variance=variance)), 1e-5)


def test_the_default_fit_matches_the_best_of_ten_starts():
    x = datasets.load_iris().data
    best = mixture.GaussianMixture(4, n_init=10, random_state=0).fit(x).score(x) * len(x)
    fits = [gmm.fit(key, x, 4) for key in jax.random.split(KEY, 10)]
    assert sum(-fit.loss >= best for fit in fits) >= 9
    assert min(np.linalg.eigvalsh(fit.params.components.cov).min() for fit in fits) > 1e-6
    assert_close(-fits[0].loss, special.logsumexp(oracles.log_joints(fits[0].params, x), 1).sum(), 1e-5)


def test_the_fit_does_not_depend_on_the_units():
    units = np.float32([1e-6, 1, 1e6, 1e3, 1e-3])
    scaled, plain = gmm.fit(KEY, X * units, 3).params.components, gmm.fit(KEY, X, 3).params.components
    assert_close(Gaussian(scaled.mean / units, scaled.cov / units / units[:, None]), plain, 1e-4)


def test_many_draws_with_gaps_give_back_the_model():
    truth = gmm.Params([0.3, 0.7], DiagonalGaussian([[0.0, 5.0], [3.0, 4.0]], [[1.0, 4.0], [2.0, 1.0]]))
    labels, x = gmm.sample(KEY, truth, 60_000)
    assert abs(labels.mean() - 0.7) < 0.01
    fit = gmm.fit(KEY, oracles.with_gaps(np.asarray(x)), 2, covariance="diagonal", num_restarts=3)
    assert_close(fit.params, jax.tree.map(jnp.array, truth, is_leaf=lambda x: isinstance(x, list)), 0.03)


def test_a_step_needs_little_memory_beside_the_data():
    x = jax.ShapeDtypeStruct((10**6, 20), np.float32)
    run = jax.jit(lambda params, x: step(params, x, allow_missing=False))
    assert run.lower(model(0, "diagonal", np.zeros((3, 20))), x).compile().memory_analysis().temp_size_in_bytes < x.size


def test_bad_parameters_are_named():
    params = model()
    for call, message in [
        (lambda: gmm.log_prob(params.replace(weights=[0.5, 0.6, 0.1]), X), "weights must .*sum to one"),
        (lambda: gmm.log_prob(params.replace(covariance="spherical"), X), "must be a DiagonalGaussian"),
        (lambda: gmm.log_prob(params.replace(components=Gaussian(X[:3], -params.components.cov)), X), "components.cov"),
        (lambda: gmm.fit(KEY, X, 3, covariance="diag"), "covariance must be"),
        (lambda: gmm.free_energy(params, X, np.ones((120, 2)) / 2), r"q must have shape \(120, 3\)"),
        (lambda: step(params, X, frozen=("means",)), "components.mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
