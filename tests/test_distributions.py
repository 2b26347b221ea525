"""The Gaussians and their algebra, against SciPy and the textbook formulas in float64."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxinfer import distributions as d
from tests.support import KEY, assert_close, random_cov

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def gaussian(rng, size=3, batch=()):
    return d.Gaussian(rng.normal(size=(*batch, size)), random_cov(rng, size, batch=batch) + 0.1 * np.eye(size))


def diagonal(rng, size=3):
    return d.DiagonalGaussian(rng.normal(size=size), rng.uniform(0.1, 3, size))


def scipy_law(g):
    return stats.multivariate_normal(g.mean, np.asarray(g.cov), allow_singular=True)


kinds = st.sampled_from([gaussian, diagonal])


@given(generators, kinds)
def test_density_entropy_and_interval_match_scipy(rng, kind):
    g, x = kind(rng), rng.normal(size=(5, 3))
    assert_close(g.log_prob(x), scipy_law(g).logpdf(x), 1e-5)
    np.testing.assert_allclose(d.entropy(g), scipy_law(g).entropy(), atol=1e-5)
    assert_close(g.interval(0.9), stats.norm(g.mean, np.sqrt(np.diag(g.cov))).interval(0.9), 1e-5)


@given(generators, kinds)
def test_missing_entries_are_integrated_out(rng, kind):
    g, x = kind(rng), rng.normal(size=(2, 3))
    x[0, 1], x[1] = np.nan, np.nan
    assert_close(g.log_prob(x), np.array([scipy_law(d.marginal(g, [0, 2])).logpdf(x[0, [0, 2]]), 0]), 1e-5)


def test_leading_axes_broadcast():
    rng = np.random.default_rng(0)
    g, x = gaussian(rng, batch=(4,)), rng.normal(size=(5, 1, 3))
    expected = [stats.multivariate_normal(mean, cov).logpdf(x[:, 0]) for mean, cov in zip(g.mean, g.cov, strict=True)]
    assert_close(g.log_prob(x), np.transpose(expected), 1e-5)
    assert g.sample(KEY, (7, 2)).shape == (7, 2, 4, 3) and d.entropy(g).shape == (4,)


def test_a_singular_density_lives_on_its_subspace():
    g = d.Gaussian(np.ones(3), np.outer([1.0, 2, 3], [1, 2, 3]) + np.diag([0, 0, 1.0]))
    x = np.asarray(g.sample(KEY, 4), float)
    x[:, 1] = 2 * x[:, 0] - 1
    assert_close(g.log_prob(x), scipy_law(g).logpdf(x), 1e-5)
    assert (g.log_prob(x + np.array([0.01, 0, 0])) == -np.inf).all() and d.entropy(g) == -np.inf


@pytest.mark.parametrize("kind", [gaussian, diagonal])
def test_draws_have_the_moments(kind):
    g = kind(np.random.default_rng(1))
    draws = np.asarray(g.sample(KEY, 100_000))
    np.testing.assert_allclose(draws.mean(0), g.mean, atol=0.03)
    assert_close(np.cov(draws.T), g.cov, 0.03)


@given(generators)
def test_affine_takes_a_law_or_a_covariance_as_noise(rng):
    g, noise, matrix = gaussian(rng), gaussian(rng, 2), rng.normal(size=(2, 3))
    mean, cov = matrix @ g.mean, matrix @ g.cov @ matrix.T
    assert_close(d.affine(g, matrix), (mean, cov), 1e-4)
    assert_close(d.affine(g, matrix, noise.cov), (mean, cov + noise.cov), 1e-4)
    assert_close(d.affine(g, matrix, noise), (mean + noise.mean, cov + noise.cov), 1e-4)


@given(generators, kinds)
def test_a_product_of_densities_is_a_scaled_density(rng, kind):
    a, b, x = gaussian(rng), kind(rng), rng.normal(size=(5, 3))
    result, log_normalizer = d.product(a, b)
    assert_close(result.log_prob(x) + log_normalizer, scipy_law(a).logpdf(x) + scipy_law(b).logpdf(x), 2e-5)


def test_a_product_keeps_a_precise_factor_beside_a_vague_one():
    precise = d.Gaussian(np.ones(2), 1e-4 * np.array([[1, 0.5], [0.5, 1]]))
    assert_close(d.product(d.Gaussian(np.zeros(2), 1e6 * np.eye(2)), precise)[0], precise, 1e-3)


@given(generators)
def test_conditional_times_marginal_is_the_joint(rng):
    g, x = gaussian(rng, 4), rng.normal(size=4)
    parts = d.condition(g, [3, 0], x[[3, 0]]).log_prob(x[1:3]) + d.marginal(g, [3, 0]).log_prob(x[[3, 0]])
    np.testing.assert_allclose(parts, scipy_law(g).logpdf(x), rtol=2e-5)


@given(generators, kinds, kinds)
def test_kl_divergence_matches_the_formula(rng, first, second):
    p, q = first(rng), second(rng)
    expected = -scipy_law(p).entropy() - scipy_law(q).logpdf(p.mean) + np.trace(np.linalg.solve(q.cov, p.cov)) / 2
    np.testing.assert_allclose(d.kl_divergence(p, q), expected, rtol=1e-4)


def test_the_gradient_of_the_density_is_symmetric_and_right():
    rng = np.random.default_rng(2)
    g, x = gaussian(rng), rng.normal(size=3)
    score = np.linalg.solve(g.cov, x - g.mean)
    expected = (score, (np.outer(score, score) - np.linalg.inv(g.cov)) / 2)
    assert_close(jax.grad(lambda g: g.log_prob(x))(g), expected, 1e-5)


G = d.Gaussian(np.zeros(2), np.eye(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: G.log_prob(np.zeros(3)), r"x must have shape \(2,\)"),
        (lambda: G.log_prob([np.inf, 0]), "infinite"),
        (lambda: G.replace(cov=np.ones(2)).sample(KEY), "cov must have shape"),
        (lambda: G.replace(cov=-np.eye(2)).sample(KEY), "positive semi-definite"),
        (lambda: d.DiagonalGaussian([0.0], [-1.0]).log_prob([0.0]), "variance must be non-negative"),
        (lambda: G.interval(95), "between 0 and 1"),
        (lambda: G.sample(0), "random key"),
        (lambda: d.marginal(G, [0, 0]), "distinct"),
        (lambda: d.condition(G.replace(cov=np.diag([0.0, 1])), [0], [1.0]), "singular"),
        (lambda: d.affine(G, np.ones((2, 3))), r"matrix must have shape \(..., M, 2\)"),
        (lambda: d.kl_divergence(G, d.marginal(G, 0)), "same number of coordinates"),
        (lambda: d.entropy(np.eye(2)), "must be a Gaussian"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
