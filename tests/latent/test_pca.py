import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets, decomposition

from jaxinfer import pca
from tests.latent import oracles
from tests.support import KEY, assert_close


@pytest.mark.parametrize("shape", [(120, 5), (8, 30)])
@given(seed=st.integers(0, 10**6), steepness=st.sampled_from([1, 30, 1000]), offset=st.sampled_from([0, 100]))
def test_the_axes_are_those_of_an_svd_and_the_loss_is_the_discarded_variance(shape, seed, steepness, offset):
    rng = np.random.default_rng(seed)
    turned = np.linalg.qr(rng.normal(size=(shape[1], 5)))[0].T * np.array([steepness * 9, 3, 1, 0.3, 0.1])[:, None]
    x = np.float32(rng.normal(size=(shape[0], 5)) @ turned + offset)
    fit, (values, axes) = pca.fit(x, 2), oracles.principal(x)
    np.testing.assert_allclose([*fit.params.explained_variance, fit.loss], [*values[:2], values[2:].sum()], rtol=2e-3)
    np.testing.assert_allclose(np.abs(fit.params.components @ axes[:2].T), np.eye(2), atol=2e-3)
    errors = pca.reconstruct(fit.params, pca.transform(fit.params, x, whiten=True), whiten=True) - x
    np.testing.assert_allclose((errors**2).sum(1).mean(), fit.loss, rtol=1e-2)


@pytest.mark.parametrize(("key", "tolerance"), [(None, 1e-4), (KEY, 2e-2)])
def test_both_solvers_agree_with_scikit_learn(key, tolerance):
    x = datasets.load_digits().data
    params, peer = pca.fit(x, 6, key=key).params, decomposition.PCA(6, svd_solver="full").fit(x)
    assert_close((params.components, pca.transform(params, x)), (peer.components_, peer.transform(x)), tolerance)
    assert_close(params.explained_variance_ratio, peer.explained_variance_ratio_, tolerance**2 + 1e-5)


def test_first_and_second_derivatives_agree_with_finite_differences(x64):
    x, direction = np.float64(oracles.ROWS[:4]), np.random.default_rng(0).normal(size=(4, 5))

    def along(t):
        fit = pca.fit(x + t * direction, 2, sample_weight=1 + t * direction[:, 0])
        return fit.loss + sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fit.params))

    everything, h = jax.jit(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,))), 1e-6
    np.testing.assert_allclose(everything(0.0)[1], np.subtract(everything(h)[0], everything(-h)[0]) / (2 * h), 1e-5)
    np.testing.assert_allclose(everything(0.0)[0][1], everything(0.0)[1][0], 1e-9)


def test_components_beyond_the_rank_have_no_variance_and_no_whitened_score():
    x = oracles.ROWS[:, :1] * np.float32([1, 3, -7, 0.1, 2])
    params = pca.fit(x, 2).params
    assert params.explained_variance[1] == 0 and not pca.transform(params, x, whiten=True)[:, 1].any()
    np.testing.assert_allclose(params.components @ params.components.T, np.eye(2), atol=1e-6)
