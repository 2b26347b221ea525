"""The most probable path, simulation and posterior draws."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxinfer import hmm
from tests.hmm import oracles
from tests.hmm.models import FAMILIES, ordinary, precomputed, varying, with_gaps
from tests.support import KEY, assert_close


@given(seed=st.integers(0, 2**32 - 1), shape=st.sampled_from(["dense", "ring", "line"]))
def test_viterbi_finds_the_best_of_all_paths(seed, shape):
    params, y = ordinary(seed, "categorical", shape=shape)
    y = with_gaps(seed, y)
    result, best = hmm.viterbi(params, y), oracles.all_paths(params, y)[1].max()
    scores = (
        result.log_joint,
        hmm.log_joint(params, result.states, y),
        oracles.log_joint(params, np.array(result[0]), y),
    )
    np.testing.assert_allclose(scores, best, rtol=1e-5)


@pytest.mark.parametrize(("method", "states"), [("auto", 4), ("sequential", 4), ("parallel", 4), ("auto", 20)])
def test_long_paths_are_the_best(method, states):
    for shape, spread in (("dense", 1), ("ring", 0.05), ("ring", 60), ("line", 1)):
        params, y = precomputed(0, states, 2111, shape, spread)
        result, best = hmm.viterbi(params, y, method=method), oracles.best_score(params, y)
        np.testing.assert_allclose(oracles.log_joint(params, np.array(result.states), y), best, atol=1e-3, rtol=0)
        np.testing.assert_allclose(result.log_joint, best, rtol=1e-5, atol=1e-4)


def test_tied_paths_give_one_that_is_allowed():
    params = hmm.Params(np.float32([0.25] * 4), np.roll(np.eye(4, dtype=np.float32), 1, 1), hmm.Precomputed())
    for method in ("auto", "parallel"):
        assert (np.diff(hmm.viterbi(params, np.zeros((2111, 4), np.float32), method=method).states) % 4 == 1).all()


@pytest.mark.parametrize("method", ["auto", "parallel"])
def test_ragged_paths_end_in_minus_one(method):
    params, y = precomputed(1, length=3 * 900)
    params, y, lengths = varying(0, params, 899), y.reshape(3, 900, 3), np.array([900, 1, 333])
    result = hmm.viterbi(params, y, lengths=lengths, method=method)
    for states, score, data, n in zip(*result, y, lengths, strict=True):
        assert (states[n:] == -1).all()
        np.testing.assert_allclose(score, oracles.best_score(params, data[:n]), rtol=1e-5)
    assert_close(hmm.log_joint(params, result.states, y, lengths=lengths), result.log_joint, 1e-6)


@pytest.mark.parametrize("shape", ["dense", "line"])
def test_posterior_draws_have_the_law_of_whole_paths(shape):
    params, y = precomputed(2, length=4, shape=shape, spread=0.5)
    draws = jax.vmap(lambda key: hmm.sample_posterior(key, params, y))(jax.random.split(KEY, 20_000))
    scores, counts = oracles.all_paths(params, y)[1], np.bincount(draws @ 3 ** np.arange(4)[::-1], minlength=81)
    expected = 20_000 * np.exp(scores - oracles.logsumexp(scores))
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_a_long_draw_does_not_depend_on_the_method():
    params, y = precomputed(3, 4, 2111, "ring")
    first, *others = (hmm.sample_posterior(KEY, params, y, method=m) for m in ("sequential", "auto", "parallel"))
    assert all((first == other).mean() > 0.99 and (np.diff(other) % 4 <= 1).all() for other in others)


@pytest.mark.parametrize("family", FAMILIES)
def test_simulation_has_the_models_frequencies_and_moments(family):
    params, _ = ordinary(4, family)
    params, e = varying(0, params, 2), params.emission
    states, y = map(np.array, hmm.sample(KEY, params, 3, num_sequences=40_000))
    paths, scores = oracles.all_paths(params.replace(emission=hmm.Precomputed()), np.zeros((3, 3)))
    counts = (states[:, None] == paths).all(-1).sum(0)
    assert stats.chisquare(counts, 40_000 * np.exp(scores - oracles.logsumexp(scores))).pvalue > 1e-3
    for k in range(3):
        rows = y[states == k]
        if family == "categorical":
            assert_close(np.bincount(rows, minlength=4) / len(rows), e.probs[k], 0.03)
        else:
            assert np.abs((rows.mean(0) - e.mean[k]) / rows.std(0)).max() < 0.03
            assert_close(np.cov(rows.T), np.diag(e.variance[k]) if family == "poisson" else e.cov[k], 0.05)
