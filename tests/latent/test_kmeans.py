import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import cluster, datasets

from jaxinfer import kmeans
from tests.latent import oracles
from tests.support import KEY, assert_close

X = oracles.ROWS


@pytest.mark.parametrize("size", [2, 12])
@given(seed=st.integers(0, 10**6), distance=st.sampled_from([0, 1e2, 1e5]), scale=st.sampled_from([1e-6, 1, 1e6]))
def test_labels_and_cost_are_those_of_float64_differences(size, seed, distance, scale):
    rng = np.random.default_rng(seed)
    centers, x = (
        np.float32(scale * (rng.normal(size=(n, size)) + distance * (np.arange(n) % 2)[:, None])) for n in (20, 300)
    )
    squares, params = oracles.squared_distances(centers, x), kmeans.Params(centers)
    np.testing.assert_allclose(squares[np.arange(300), kmeans.predict(params, x)], squares.min(1), rtol=1e-4)
    np.testing.assert_allclose(kmeans.cost(params, x), squares.min(1).sum(), rtol=1e-5)


def test_lloyds_steps_are_those_of_scikit_learn():
    x, weights = datasets.load_digits().data, 1 + np.arange(1797) % 3
    peer = cluster.KMeans(10, init=x[:10] + 0.01 * x[10:20], tol=0).fit(x, sample_weight=weights)
    fit = kmeans.fit_em(kmeans.Params(peer.init), x, sample_weight=weights)
    assert_close((fit.params.centers, fit.loss), (peer.cluster_centers_, peer.inertia_), 1e-5)
    assert fit.converged and (np.diff(fit.loss_history) <= 0).all()


def test_the_default_fit_matches_the_best_of_ten_starts():
    x = datasets.load_wine().data
    best = cluster.KMeans(8, n_init=10, random_state=0).fit(x).inertia_
    fits = [kmeans.fit(key, x, 8) for key in jax.random.split(KEY, 10)]
    assert sum(fit.loss <= best * (1 + 1e-6) for fit in fits) >= 9
    assert all((np.diff(fit.params.centers[:, 0]) > 0).all() for fit in fits)
    assert_close(fits[0].loss, oracles.squared_distances(fits[0].params.centers, x).min(1).sum(), 1e-6)


def test_empty_clusters_are_refilled_and_frozen_centres_stay():
    start = kmeans.Params(np.float32([[0] * 5, [1e3] * 5, [1e3] * 5]))
    assert_close(kmeans.fit_em(start, X).loss, kmeans.fit(KEY, X, 3).loss, 1e-6)
    assert_close(kmeans.fit_em(start, X, frozen=("centers",))[:2], (start, kmeans.cost(start, X)), 1e-6)


def test_the_fit_does_not_depend_on_the_unit():
    x = oracles.factors(0, 120, 5, 2)
    assert_close(kmeans.fit(KEY, x * 2.0**-30, 3).loss * 2.0**60, kmeans.fit(KEY, x, 3).loss, 1e-6)


def test_seeds_are_rows_with_weight_from_different_clusters():
    rows = oracles.squared_distances(kmeans.seed(KEY, X, 3, sample_weight=oracles.COUNTS).centers, X)
    assert not rows.min(0).any() and set(rows.argmin(0) % 3) == {0, 1, 2} and oracles.COUNTS[rows.argmin(0)].all()


def test_a_rare_cluster_among_many_rows_is_found_to_all_digits():
    x = oracles.blobs(0, 100_000, 10, 3) + np.float32(1e4)
    x[[5, 77_777]] += 400
    fit = kmeans.fit(KEY, x, 4, num_restarts=4)
    labels = oracles.squared_distances(fit.params.centers, x).argmin(1)
    assert np.flatnonzero(labels == 3).tolist() == [5, 77_777]
    assert_close(fit.params.centers, np.stack([x[labels == k].mean(0, float) for k in range(4)]), 1e-7)
