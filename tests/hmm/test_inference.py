"""Filtering, smoothing and likelihoods, against enumeration, float64 recursions and hmmlearn."""

import jax
import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.hmm import oracles
from tests.hmm.models import FAMILIES, ordinary, precomputed, varying, with_gaps
from tests.support import assert_close, cast, item, stack

pytestmark = pytest.mark.usefixtures("optimised")

seeds = st.integers(0, 2**32 - 1)
METHODS = ("auto", "sequential", "parallel")


@pytest.mark.parametrize("family", [*FAMILIES, "own"])
@given(seed=seeds, share=st.sampled_from([0, 0.3]), shape=st.sampled_from(["dense", "ring", "line"]))
def test_smoothing_agrees_with_enumeration(family, seed, share, shape):
    params, y = ordinary(seed, family, shape=shape)
    y = with_gaps(seed, y, share)
    expected = oracles.smooth_by_enumeration(params, y)
    assert_close(oracles.smooth(params, y), expected, 1e-10)
    assert_close(hmm.smooth(params, y), expected, 1e-5)


@given(seed=seeds)
def test_filtering_is_smoothing_of_each_prefix(seed):
    params, y = precomputed(seed, spread=3)
    result = hmm.filter(params, y)
    prefixes = [oracles.smooth_by_enumeration(params, y[: t + 1]) for t in range(len(y))]
    assert_close(result.probs, np.array([p.probs[-1] for p in prefixes]), 1e-5)
    assert_close(np.cumsum(result.step_log_probs), np.array([p.log_likelihood for p in prefixes]), 1e-5)
    assert_close(result, oracles.filter(params, y), 1e-5)


def test_a_long_series_agrees_with_hmmlearn():
    params, y = ordinary(0, states=4, length=5000)
    exact, peer = cast(params, float), GaussianHMM(4, "full")
    peer.startprob_, peer.transmat_ = (
        p / p.sum(-1, keepdims=True) for p in (exact.initial_probs, exact.transition_matrix)
    )
    peer.means_, peer.covars_ = exact.emission.mean, exact.emission.cov
    result = hmm.smooth(params, y)
    assert_close((result.log_likelihood, result.probs), peer.score_samples(y), 1e-5)
    assert_close(hmm.viterbi(params, y)[::-1], peer.decode(y), 1e-6)


# At this length "auto" guesses the starts of chunks: with floats for a dense chain, with wide numbers for a ring and
# extreme likelihoods, and in vain for a line.
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("shape", "spread"), [("dense", 1), ("dense", 300), ("ring", 1), ("ring", 60), ("line", 60)])
def test_zeros_and_huge_ranges_are_exact(method, shape, spread):
    params, y = precomputed(1, 4, 2111, shape, spread)
    y[100:130] = np.nan
    assert_close(hmm.filter(params, y, method=method), oracles.filter(params, y), 1e-4)
    assert_close(hmm.smooth(params, y, method=method), oracles.smooth(params, y), 2e-5)


def test_a_chain_that_is_slow_to_forget_is_exact():
    params, y = precomputed(2, 4, 2111, spread=0.02)
    for leak in (1e-2, 1e-4, 1e-9):
        sticky = params.replace(transition_matrix=np.float32((1 - 4 * leak) * np.eye(4) + leak))
        assert_close(hmm.smooth(sticky, y), oracles.smooth(sticky, y), 1e-4)


@pytest.mark.parametrize(("states", "length"), [(1, 5), (2, 1), (20, 700), (70, 40)])
def test_any_size_works(states, length):
    params, y = precomputed(3, states, length)
    assert_close(hmm.smooth(params, y), oracles.smooth(params, y), 1e-5)


@pytest.mark.parametrize(("family", "size"), [("gaussian", 9), ("diagonal_gaussian", 20), ("poisson", 20)])
def test_many_features_with_and_without_gaps(family, size):
    params, y = ordinary(4, family, length=60, size=size)
    for data in (y, with_gaps(0, y)):
        assert_close(hmm.smooth(params, data), oracles.smooth(params, data), 2e-5)


def test_units_and_offsets_change_nothing():
    params, y = ordinary(5)
    e, y = params.emission.replace(mean=np.round(params.emission.mean * 8) / 8), np.round(y * 8) / 8
    expected = oracles.smooth(params.replace(emission=e), y).probs
    for scale, offset in ((2.0**-40, 0), (2.0**40, 0), (1, 2.0**20)):
        moved = params.replace(emission=d.Gaussian(e.mean * scale + offset, e.cov * scale**2))
        assert_close(hmm.smooth(moved, y * scale + offset).probs, expected, 1e-5)


@pytest.mark.parametrize(("method", "length"), [("auto", 900), ("parallel", 100), ("sequential", 100)])
def test_ragged_batches_with_varying_transitions_equal_their_parts(method, length):
    params, y = ordinary(6, "diagonal_gaussian", length=4 * length)
    params, y = varying(0, params, length), y.reshape(4, length, 2)
    lengths = np.array([length - 1, 1, length // 3, 0])
    params.transition_matrix[length - 2 :] = np.nan
    y[np.arange(length) >= lengths[:, None]] = [np.inf, np.nan]
    filtered, smoothed = (f(params, y, lengths=lengths, method=method) for f in (hmm.filter, hmm.smooth))
    for i, n in enumerate(lengths):
        if n:
            assert_close((*(x[i, :n] for x in filtered[:3]), filtered[3][i]), oracles.filter(params, y[i, :n]), 1e-5)
            assert_close((smoothed.probs[i, :n], *item(smoothed, i)[1:]), oracles.smooth(params, y[i, :n]), 1e-5)
        assert not any(x[i, n:].any() for x in (*filtered[:3], smoothed.probs))
    assert smoothed.log_likelihood[3] == 0


def test_a_large_vmap_of_models_and_lengths_equals_a_loop():
    problems = [(*precomputed(i, shape="line" if i == 140 else "dense", spread=50), 1 + i % 6) for i in range(150)]
    result = jax.vmap(lambda p, y, n: hmm.smooth(p, y, lengths=n)[1:])(*stack(problems))
    assert_close(result, stack([oracles.smooth(p, y[:n])[1:] for p, y, n in problems]), 1e-5)


def test_padded_symbols_are_a_batch():
    params, y = ordinary(7, "categorical")
    batch, lengths = ji.pad([y, y[:2]])
    expected = np.array([oracles.filter(params, part).log_likelihood for part in (y, y[:2])])
    assert_close(hmm.log_prob(params, batch, lengths=lengths), expected, 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_an_impossible_sequence_scores_minus_infinity(method):
    params, y = precomputed(8, 4, 2111, "line")
    y[1000, :3], y[1500, 3] = -np.inf, -np.inf
    filtered, smoothed = hmm.filter(params, y, method=method), hmm.smooth(params, y, method=method)
    assert filtered.log_likelihood == smoothed.log_likelihood == -np.inf
    assert_close(filtered.probs[:1500], oracles.filter(params, y[:1500]).probs, 1e-4)
    assert not (filtered.probs[1500:].any() or smoothed.probs.any() or smoothed.transition_counts.any())
    assert (hmm.viterbi(params, y, method=method).states == -1).all()


def test_marginal_modes_are_each_steps_best_state():
    params, y = precomputed(9, length=30)
    np.testing.assert_array_equal(hmm.marginal_modes(params, y), oracles.smooth(params, y).probs.argmax(1))


def test_float64_keeps_its_digits(x64):
    params, y = cast(precomputed(10, 4, 2111, "ring", 400), np.float64)
    assert_close(hmm.smooth(params, y), oracles.smooth(params, y), 1e-8)


def test_nothing_of_size_time_by_states_squared_is_stored():
    params, y = precomputed(0, 64, 4096)
    through_smoother = jax.grad(lambda p, y: (hmm.smooth(p, y).probs ** 2).sum())
    for function, share in ((hmm.smooth, 1 / 3), (jax.grad(hmm.log_likelihood), 1 / 3), (through_smoother, 1 / 2)):
        assert jax.jit(function).lower(params, y).compile().memory_analysis().temp_size_in_bytes < y.nbytes * 64 * share


def test_online_steps_equal_the_filter_and_recover_a_state_below_the_range_of_floats():
    params, _ = precomputed(0, 2, shape="line")
    y = np.float32([[0, 0], [-200, 0], [np.nan, np.nan], [0, -150], [0, -150]])
    expected, belief = oracles.filter(params, y), hmm.initial_belief(params)
    for t, row in enumerate(y):
        assert_close(belief.probs, expected.predicted_probs[t], 1e-5)
        belief, log_prob = hmm.update(params, belief, row)
        assert_close(belief.probs, expected.probs[t], 1e-5)
        np.testing.assert_allclose(log_prob, expected.step_log_probs[t], atol=1e-4)
        belief = hmm.advance(params, belief)
    assert belief.probs[0] > 0.8


@pytest.mark.parametrize("family", ["gaussian", "categorical"])
def test_online_steps_scan_with_varying_transitions(family):
    params, y = ordinary(11, family)
    params = varying(0, params, len(y))

    def step(belief, now):
        belief, log_prob = hmm.update(params, belief, now[1])
        return hmm.advance(params, belief, step=now[0]), log_prob

    result = jax.lax.scan(step, hmm.initial_belief(params), (np.arange(len(y)), y))[1]
    assert_close(result, oracles.filter(params, y).step_log_probs, 1e-5)


@pytest.mark.parametrize("family", ["poisson", "categorical"])
def test_a_forecast_is_the_filter_over_missing_steps(family):
    params, y = ordinary(12, family)
    params, lengths = varying(0, params, 8), np.array([6, 2])
    result = hmm.forecast(params, np.stack([y, y]), 3, lengths=lengths)
    for i, n in enumerate(lengths):
        probs = oracles.filter(params, np.concatenate([y[:n], with_gaps(0, y[:3], 1)])).probs[n:]
        assert_close(result.states.probs[i], probs, 1e-5)
        assert_close(
            result.observations.mean[i] if family == "poisson" else result.observations.probs[i],
            probs @ jax.tree.leaves(params.emission)[0],
            1e-5,
        )


def test_free_parameters_are_counted():
    counts = [hmm.num_params(ordinary(0, family)[0]) - 8 for family in (*FAMILIES, "own")]
    assert counts == [15, 12, 9, 6, 6]
