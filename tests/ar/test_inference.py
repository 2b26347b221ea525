"""Likelihoods and forecasts, against one dense Gaussian."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from jaxinfer import ar, lgssm
from tests.ar import oracles
from tests.ar.oracles import ordinary, with_gaps
from tests.support import assert_close, cast

seeds = st.integers(0, 2**16)


def ragged(seed, shortest, share):
    """A batch with infinite padding. Each feature is observed somewhere in each sequence."""
    rng = np.random.default_rng(seed)
    whole, lengths = rng.normal(size=(3, 12, 2)).astype(np.float32), np.array([12, rng.integers(4, 12), shortest])
    y = with_gaps(seed, whole, share)
    y[:2, 2], y[2] = whole[:2, 2], whole[2]
    return np.where(np.arange(12)[:, None] < lengths[:, None, None], y, np.inf), lengths


@pytest.mark.parametrize(("order", "joint"), [(2, True), (2, False), (0, False)])
@given(seed=seeds, share=st.sampled_from([0, 0.4]))
def test_log_prob_is_that_of_the_dense_gaussian(order, joint, seed, share):
    params, (y, lengths) = (
        ordinary(seed, 2, order, joint=joint)[0],
        ragged(seed, 1 + joint * seed % 3 + (not joint), share),
    )
    expected = [oracles.log_prob(params, row[:length]) for row, length in zip(y, lengths, strict=True)]
    assert_close(ar.log_prob(params, y, lengths=lengths), np.array(expected), 2e-5)


@given(seed=seeds, share=st.sampled_from([0, 0.4]))
def test_forecasts_start_from_each_sequences_end(seed, share):
    params, (y, lengths) = ordinary(seed, joint=False)[0], ragged(seed, 2, share)
    result = ar.forecast(params, y, 4, lengths=lengths)
    for i, length in enumerate(lengths):
        assert_close((result.mean[i], result.cov[i]), oracles.forecast(params, y[i, :length], 4), 2e-5)


def test_a_traced_gradient_takes_gaps_and_invalid_values_give_nan():
    (params, y), direction = ordinary(0, order=1, joint=False), cast(ordinary(1, order=1, joint=False)[0], float)
    traced = jax.jit(jax.value_and_grad(lambda p, y, length: ar.log_prob(p, y, lengths=length)))
    for data in (y.copy(), with_gaps(0, y, 0.3)):
        data[9:] = np.nan
        value, gradient = traced(params, data, 9)
        up, down = (
            oracles.log_prob(jax.tree.map(lambda x, d, t=t: x + t * d, params, direction), data[:9])
            for t in (1e-6, -1e-6)
        )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
        np.testing.assert_allclose([value, slope], [up, (up - down) / 2e-6], rtol=1e-4)
        assert np.isnan(traced(params, data, 13)[0])
        data[0, 0] = np.inf
        assert np.isnan(traced(params, data, 9)[0])


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_level_far_from_zero_costs_no_digits(share):
    params, (y, _) = ordinary(0, joint=False)[0], ragged(0, 12, share)
    y, lengths = np.stack([y[0] + 1e6] * 3), np.full(3, 12)
    params = params.replace(offset=(1e6 * (1 - params.coefficients.sum((0, 2), dtype=float))).astype(np.float32))
    np.testing.assert_allclose(
        ar.log_prob(params, y, lengths=lengths), oracles.log_prob(params, y[0]), rtol=2e-3 if share else 2e-5
    )


def test_a_feature_that_is_never_observed_starts_at_its_own_level():
    params = ar.Params(np.array([0.5 * np.eye(2), [[0, 0.1], [0, 0]]]), np.array([0.0, 500.0]), np.eye(2))
    y = np.full((3, 12, 2), [200.0, 1000.0])
    y[1, :, 1], start = np.nan, (y[0, :2], np.diag([0, 1 / (1 - 0.5) ** 2] * 2))
    expected = multivariate_normal(*(x[(slice(4, None, 2),) * x.ndim] for x in oracles.dense(params, 12, start)))
    np.testing.assert_allclose(ar.log_prob(params, y, lengths=[12] * 3)[1], expected.logpdf(y[1, 2:, 0]), rtol=1e-5)


def test_the_state_space_form_has_the_same_likelihood():
    params, y = ordinary(0)
    y = with_gaps(0, y, 0.3)
    np.testing.assert_allclose(lgssm.log_prob(ar.to_lgssm(params), y), oracles.log_prob(params, y), rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"coefficients": np.eye(2)}, r"coefficients must have shape \(order, D, D\), but got \(2, 2\)"),
        ({"coefficients": np.full((2, 2, 2), np.nan)}, "coefficients must be finite"),
        ({"offset": np.zeros(3)}, r"offset must have shape \(2,\), but got \(3,\)"),
        ({"offset": None}, "offset must be an array"),
        ({"noise_cov": -np.eye(2)}, "noise_cov must be symmetric positive semi-definite"),
        ({"noise_cov": np.ones((2, 2))}, "has no density"),
        ({"initial_mean": np.zeros(2)}, r"initial_mean must have shape \(2, 2\) or \(4,\)"),
        ({"initial_cov": None}, "must be given together"),
    ],
)
def test_bad_parameters_are_named(fields, message):
    params, (y, lengths) = ordinary(0)[0], ragged(0, 2, 0)
    with pytest.raises(ValueError, match=message):
        ar.log_prob(params.replace(**fields), y, lengths=lengths)


def test_a_conditional_forecast_needs_a_whole_window():
    params, y = ordinary(0, joint=False)
    with pytest.raises(ValueError, match="at least order=2 steps in each sequence, but one has 1"):
        ar.forecast(params, y, 3, lengths=1)
    with pytest.raises(ValueError, match="num_steps must be an integer of at least 1"):
        ar.forecast(params, y, 0)
