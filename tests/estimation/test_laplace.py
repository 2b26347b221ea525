import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxinfer as ji
from jaxinfer.distributions import Categorical, Gaussian
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)


def squares(w, x, y):
    return ((x @ w - y) ** 2).sum() / 2


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_linear_model_is_exact_in_mixed_units_and_far_from_zero(offset):
    x = (np.c_[np.ones(100), RNG.normal(size=(100, 2)) + offset] * [1, 1e-4, 1e4]).astype(np.float32).astype(float)
    y, units = RNG.normal(size=100), np.abs(x).max(0)
    inverse = np.linalg.pinv(x / units) / units[:, None]
    w, cov = inverse @ y, inverse @ inverse.T
    found, errors = ji.laplace(squares, w, x, y), np.sqrt(np.diag(cov))
    np.testing.assert_allclose(found.standard_errors, errors, rtol=2e-3)
    assert_close(found.cov / np.outer(errors, errors), cov / np.outer(errors, errors), 4e-3)
    np.testing.assert_allclose(
        found.log_evidence, -squares(w, x, y) + np.linalg.slogdet(2 * np.pi * cov)[1] / 2, atol=0.01
    )
    np.testing.assert_allclose(found.sample(KEY, 4000).std(0), errors, rtol=0.05)


def test_a_gaussian_has_the_textbook_errors_in_natural_units():
    x = RNG.normal(size=(400, 2)) @ [[2, 1], [0, 0.01]]
    cov = np.cov(x.T, bias=True)
    found = ji.laplace(lambda g, x: -g.log_prob(x).sum(), Gaussian(x.mean(0), cov), x)
    variances = np.diag(cov)
    expected = Gaussian(np.sqrt(variances / 400), np.sqrt((cov**2 + np.outer(variances, variances)) / 400))
    assert_close(found.standard_errors, expected, 5e-3)
    assert (np.linalg.eigvalsh(found.sample(KEY, 200).cov) > 0).all()


def counted(c, counts):
    return -(counts * jnp.log(c.probs + 1e-30)).sum()


def test_probabilities_have_binomial_errors_and_dirichlets_evidence_under_vmap():
    counts = np.float32([[300, 0, 100, 600], [500, 0, 300, 200]])
    found = jax.vmap(lambda n: ji.laplace(counted, Categorical(n / 1000), n))(counts)
    assert_close(found.standard_errors.probs, np.sqrt(counts * (1000 - counts) / 1000**3), 1e-4)
    exact = special.gammaln(counts + 1).sum(1) - special.gammaln(1003)
    np.testing.assert_allclose(found.log_evidence, exact, atol=0.01)
    assert_close(found.cov[0], stats.multinomial(1000, counts[0].astype(float) / 1000).cov() / 1000**2, 1e-4)


def test_a_value_on_its_boundary_counts_as_known_in_errors_and_draws():
    found = ji.laplace(counted, Categorical([0.75, 1e-12, 0.25]), np.float32([300, 0, 100]))
    assert_close(found.standard_errors.probs, np.sqrt([3 / 16 / 400, 0, 3 / 16 / 400]), 1e-4)
    assert found.sample(KEY, 500).probs[:, 1].max() < 1e-3


@pytest.mark.parametrize("b", [0.66666, 0.66667])
def test_what_is_not_identified_has_infinite_errors_and_the_rest_the_right_ones(b):
    def loss(p):
        return 50 * (p["a"] * p["b"] - 2) ** 2 + 2 * (p["c"] - p["a"] * p["b"]) ** 2

    params = {"a": 3.0, "b": b, "c": 2.0}
    with pytest.warns(UserWarning, match="flat along a, b,"):
        found = ji.laplace(loss, params)
    assert np.isinf([found.standard_errors["a"], found.standard_errors["b"], found.log_evidence]).all()
    np.testing.assert_allclose(found.standard_errors["c"], np.sqrt(1 / 100 + 1 / 4), rtol=1e-3)
    errors = ji.laplace(loss, params, frozen="a").standard_errors
    assert_close(errors, {"a": 0, "b": 0.1 / 3, "c": np.sqrt(0.26)}, 1e-3)


def test_the_evidence_and_the_errors_are_differentiable_where_curvatures_tie():
    def summary(precision):
        found = ji.laplace(lambda w: precision * (w**2).sum() / 2, [0.0, 0.0, 0.0])
        return jnp.stack([found.log_evidence, found.standard_errors[0]])

    assert_close(jax.jacrev(summary)(4.0), np.array([-3 / 8, -1 / 16]), 1e-5)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="must be a minimum"):
        ji.laplace(jnp.cos, 0.0)
    with pytest.raises(ValueError, match="must be finite at params"):
        ji.laplace(jnp.log, -1.0)
    assert np.isnan(jax.jit(lambda x: ji.laplace(jnp.cos, x))(0.0).standard_errors)
