import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import decomposition

from jaxinfer import ica
from tests.latent import oracles
from tests.support import KEY, assert_close


@given(seed=st.integers(0, 10**6), heavy=st.lists(st.booleans(), min_size=3, max_size=3))
def test_sources_of_either_tail_are_found_in_any_units(seed, heavy):
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.normal(size=(3, 3)))[0] * [1, 2, 4] * np.array([[1e-3], [1], [1e3]])
    x = np.float32(oracles.sources(rng, 15_000, heavy) @ mixing.T + 5)
    fit = ica.fit(jax.random.key(seed), x, 3)
    assert oracles.amari(fit.params.mixing, mixing) < 0.03
    order = np.abs(np.linalg.solve(fit.params.mixing, mixing)).argmax(0)
    assert list(fit.params.tails[order] > 0) == heavy
    sources = ica.transform(fit.params, x)
    assert_close((np.var(sources, 0), -fit.loss), (np.ones(3), ica.log_likelihood(fit.params, x)), 1e-4)
    assert_close(ica.reconstruct(fit.params, sources) / x.std(0), x / x.std(0), 1e-5)


def test_the_sources_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    x = oracles.sources(rng, 15_000, [True, False, True]) @ rng.normal(size=(3, 3))
    peer = decomposition.FastICA(3, random_state=0, tol=1e-8).fit(x)
    assert oracles.amari(ica.fit(KEY, x, 3).params.mixing, peer.mixing_) < 0.02


def test_the_density_integrates_to_one_and_is_that_of_the_draws():
    params = ica.Params([1.0, -1.0], [[1.0, 0.5], [0.0, 2.0]], tails=[1.0, -1.0])
    grid = np.mgrid[-15:15:0.1, -15:15:0.1].reshape(2, -1).T
    masses, (sources, x) = np.exp(np.float64(ica.log_prob(params, grid))) / 100, ica.sample(KEY, params, 100_000)
    assert_close(masses.sum(), 1, 1e-5)
    for term in (np.abs, np.square, np.cos):
        np.testing.assert_allclose(term(x).mean(0), masses @ term(grid), atol=0.05)
    np.testing.assert_allclose(sources.var(0), 1, atol=0.02)


def test_a_model_without_a_density_says_why():
    for params, message in [
        (ica.Params([0, 0], [[1], [1]]), "must be square"),
        (ica.Params([0, 0], np.eye(2), [1, 1]), "noise_variance must be zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            ica.log_prob(params, np.eye(2))
