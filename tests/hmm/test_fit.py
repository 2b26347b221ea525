"""Baum-Welch, against hmmlearn and the conditions for an optimum."""

import jax
import numpy as np
import pytest
from hmmlearn import hmm as peer
from statsmodels.datasets import macrodata

from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.hmm import oracles
from tests.hmm.models import FAMILIES, ordinary, precomputed, varying, with_gaps
from tests.support import KEY, assert_close, cast, item


def fitted_by_peer(family, params, y, lengths, steps):
    params, options = cast(params, float), {"init_params": "", "n_iter": steps, "tol": -np.inf}
    e = params.emission
    if family == "categorical":
        model, names = peer.CategoricalHMM(3, **options), {"emissionprob_": e.probs / e.probs.sum(1, keepdims=True)}
    elif family == "poisson":
        model, names = peer.PoissonHMM(3, **options), {"lambdas_": e.rate}
    else:
        model = peer.GaussianHMM(3, "full" if family == "gaussian" else "diag", covars_prior=0, **options)
        names = dict(zip(("means_", "_covars_"), jax.tree.leaves(e), strict=True))
    names = {"startprob_": params.initial_probs, "transmat_": params.transition_matrix} | names
    vars(model).update(names)
    model.fit(y.reshape(len(y), -1).astype(float if "gaussian" in family else int), lengths)
    return [getattr(model, name) for name in names]


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_on_a_ragged_batch_equal_hmmlearns(family):
    params, y = ordinary(0, family, length=300)
    batch, lengths = y.reshape(3, 100, *y.shape[1:]), [100, 100, 37]
    result = hmm.fit_em(params, batch, lengths=lengths, max_iters=4, tol=0)
    assert_close(result.params, fitted_by_peer(family, params, y[:237], lengths, 4), 5e-5)


@pytest.mark.parametrize(
    ("family", "size"),
    [("gaussian", 1), ("gaussian", 6), ("gaussian", 9), ("diagonal_gaussian", 30), ("categorical", 9)],
)
def test_sums_over_a_long_series_give_hmmlearns_step(family, size):
    params, y = ordinary(0, family, length=70_001, size=size)
    expected = fitted_by_peer(family, params, y, None, 1)
    assert_close(hmm.fit_em(params, y, max_iters=1, tol=0).params, expected, 1e-5)


def test_many_copies_of_a_series_with_gaps_give_its_gradient_and_its_step():
    params, y = ordinary(1, length=50, size=3)
    y = with_gaps(0, y)

    @jax.jit
    def both(batch):
        slopes = jax.grad(lambda p: hmm.log_prob(p, batch).mean())(params)
        return slopes, hmm.fit_em(params, batch, max_iters=1, tol=0).params

    assert_close(both(np.tile(y, (120, 1, 1))), both(y[None]), 1e-5)


@pytest.mark.parametrize(
    ("family", "frozen"),
    [("gaussian", ()), ("gaussian", ("emission.mean", "initial_probs")), ("diagonal_gaussian", ("emission.variance",))],
)
def test_with_gaps_em_climbs_to_a_stationary_point_of_the_free_fields(family, frozen):
    params, y = ordinary(1, family, states=2, length=400)
    y = with_gaps(0, y)
    result = hmm.fit_em(params, y, frozen=frozen)
    assert result.converged and np.diff(result.loss_history).max() < 1e-3
    fitted, slopes = result.params, jax.jit(jax.grad(hmm.log_likelihood))(result.params, y)
    for name, value in vars(fitted.emission).items():
        if f"emission.{name}" in frozen:
            np.testing.assert_array_equal(value, getattr(params.emission, name))
        else:
            assert np.abs(getattr(slopes.emission, name)).max() < 0.1
    assert_close(slopes.transition_matrix[:, 0], slopes.transition_matrix[:, 1], 2e-3)
    assert ("initial_probs" in frozen) == np.array_equal(fitted.initial_probs, params.initial_probs)


def test_pseudocounts_are_added_to_all_but_zeros():
    params, y = ordinary(2, "categorical", length=20, shape="ring")
    probs, counts, _ = oracles.smooth(params, y)
    counts = [probs[0] + 0.5, np.where(params.transition_matrix > 0, counts + 0.5, 0), probs.T @ np.eye(4)[y] + 0.5]
    result = hmm.fit_em(params, y, pseudocount=0.5, max_iters=1, tol=0)
    expected = [x / x.sum(-1, keepdims=True) for x in counts]
    assert_close(result.params, expected, 1e-5)
    penalty = -0.5 * sum(np.log(p[p > 0] * p.shape[-1]).sum() for p in expected)
    assert_close(result.loss, penalty - oracles.filter(result.params, y).log_likelihood, 1e-5)


def test_an_emission_of_ones_own_is_fitted_beside_varying_transitions():
    params, y = ordinary(3, "own", length=30)
    params, y = varying(0, params, 29), with_gaps(0, y)
    weights, seen = oracles.smooth(params, y).probs, ~np.isnan(y[:, 0])
    fitted = hmm.fit_em(params, y, frozen=("transition_matrix",), max_iters=1, tol=0).params
    assert_close(fitted.emission, params.emission.fit_weighted(y[seen], weights[seen]), 1e-5)


def test_given_log_likelihoods_fit_the_chain_alone():
    params, y = precomputed(4, length=30)
    counts = oracles.smooth(params, y).transition_counts
    fitted = hmm.fit_em(params, y, max_iters=1, tol=0).params
    assert_close(fitted.transition_matrix, counts / counts.sum(1, keepdims=True), 1e-5)


def test_a_state_without_weight_keeps_its_values():
    params, y = ordinary(1, states=2, length=400)
    params.emission.mean[1] = 500
    fitted = hmm.fit_em(params, y).params
    assert_close(item(fitted.emission, 1), item(params.emission, 1), 0)
    assert_close(item(fitted.emission, 0), (y.mean(0), np.cov(y.T, bias=True)), 1e-5)
    np.testing.assert_allclose(fitted.transition_matrix.sum(1), 1, rtol=1e-6)


def regimes():
    rng = np.random.default_rng(0)
    states = np.arange(400) // 25 % 2
    return states, np.float32(np.round(16 * (rng.normal(size=(400, 2)) + 4 * states[:, None])) / 16)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2.0**-30, 0), (2.0**30, 0), (1, 2.0**16)])
def test_fit_finds_the_regimes_in_order_in_any_units(scale, offset):
    states, y = regimes()
    e = hmm.fit(KEY, y * scale + offset, 2).params.emission
    assert_close((e.mean - offset) / scale, np.array([y[states == k].mean(0) for k in range(2)]), 2e-3)
    assert_close(e.cov / scale**2, np.array([np.cov(y[states == k].T, bias=True) for k in range(2)]), 2e-3)


@pytest.mark.parametrize("fault", ["constant", "zero", "duplicate", "stuck in one regime", "stuck for a while", "dead"])
def test_fit_survives_a_faulty_sensor(fault):
    states, y = regimes()
    y[:, 1] = {
        "constant": 1234.5,
        "zero": 0,
        "duplicate": 2 * y[:, 0],
        "stuck in one regime": np.where(states, 7.25, y[:, 1]),
        "stuck for a while": np.where(np.arange(400) < 20, y[0, 1], y[:, 1]),
        "dead": np.nan,
    }[fault]
    result = hmm.fit(KEY, y, 2)
    assert_close(hmm.log_likelihood(result.params, y), -result.loss, 1e-4)
    assert np.isfinite(result.loss) and (hmm.viterbi(result.params, y).states == states).mean() > 0.98


@pytest.mark.parametrize("family", ["categorical", "poisson", "diagonal_gaussian"])
def test_fit_does_as_well_as_em_from_the_truth(family):
    params, y = ordinary(5, family, length=600)
    y = with_gaps(0, y, 0.1)
    assert hmm.fit(KEY, y, 3, emission=family).loss < hmm.fit_em(params, y).loss + 0.05


def test_fit_under_jit_equals_a_plain_call():
    y = regimes()[1]
    assert_close(jax.jit(lambda y: hmm.fit(KEY, y, 2).loss)(y), hmm.fit(KEY, y, 2).loss, 1e-5)


def test_one_state_is_the_sample_mean():
    y = np.float32([0, 3, 1, 7])
    assert_close(hmm.fit(KEY, y, 1, emission="poisson").params.emission, d.Poisson(np.array([[2.75]])), 1e-6)


def test_bic_finds_two_regimes_in_us_growth():
    y = 400 * np.diff(np.log(macrodata.load_pandas().data.realgdp))
    fits = [hmm.fit(KEY, y, states) for states in (1, 2, 3)]
    assert np.argmin([2 * fit.loss + hmm.num_params(fit.params) * np.log(len(y)) for fit in fits]) == 1
