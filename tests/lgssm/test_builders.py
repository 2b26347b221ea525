import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from jaxinfer import lgssm
from tests.lgssm import oracles
from tests.support import assert_close, random_cov


@pytest.mark.parametrize(
    ("ours", "theirs", "variances"),
    [
        ({}, {"level": "local level"}, [1.0, 0.5]),
        (
            {"slope_variance": 0.1, "seasonal_variance": 0.2, "period": 4},
            {"level": "lltrend", "seasonal": 4},
            [1.0, 0.5, 0.1, 0.2],
        ),
        (
            {"seasonal_variance": 0.2, "period": 7.5, "num_harmonics": 2},
            {"level": "local level", "freq_seasonal": [{"period": 7.5, "harmonics": 2}]},
            [1.0, 0.5, 0.2],
        ),
    ],
)
def test_structural_matches_statsmodels(ours, theirs, variances):
    y = np.random.default_rng(0).normal(size=(50, 1)).cumsum(0)
    params = lgssm.structural(observation_variance=1.0, level_variance=0.5, **ours)
    expected = sm.tsa.UnobservedComponents(y, **theirs).loglikeobs(variances)
    burnt = len(params.initial_mean)
    assert_close(oracles.statsmodels(params, y).llf_obs[burnt:], expected[burnt:], 1e-5)


def test_the_harmonic_at_half_the_sampling_rate_has_one_state():
    params = lgssm.structural(observation_variance=1, level_variance=1, seasonal_variance=1, period=4, num_harmonics=2)
    assert_close(np.linalg.matrix_power(params.transition_matrix, 4), np.eye(4), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slope_variance": -1.0}, "slope_variance must be non-negative"),
        ({"slope_variance": [1.0, 2.0]}, r"slope_variance must have shape \(\)"),
        ({"period": 4}, "both seasonal_variance and period"),
        ({"seasonal_variance": 1.0, "period": 52.18}, "without num_harmonics"),
        ({"seasonal_variance": 1.0, "period": 4, "num_harmonics": 3}, "twice num_harmonics"),
    ],
)
def test_structural_names_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        lgssm.structural(observation_variance=1.0, level_variance=1.0, **options)


STEPS = np.array([0.0, 1e-4, 0.3, 7.0, 500.0], np.float32)


@given(seed=st.integers(0, 2**32 - 1))
def test_discretize_matches_the_lyapunov_solution(seed):
    rng = np.random.default_rng(seed)
    turn = rng.normal(size=(3, 3))
    drift, diffusion = (turn - turn.T - 3 * random_cov(rng, 3)).astype(np.float32), random_cov(rng, 3, rank=1)
    stationary = linalg.solve_continuous_lyapunov(drift.astype(float), -diffusion)
    for dt, matrix, cov in zip(STEPS, *lgssm.discretize(drift, diffusion, STEPS), strict=True):
        expected = linalg.expm(drift.astype(float) * dt)
        np.testing.assert_allclose(matrix, expected, atol=1e-5)
        assert_close(cov, stationary - expected @ stationary @ expected.T, 2e-5)


def test_discretize_keeps_every_entry_of_an_integrator_chain():
    _, cov = lgssm.discretize(np.eye(3, k=1), np.diag([0.0, 0, 1]), STEPS)
    powers = 5 - np.add.outer(np.arange(3), np.arange(3))
    expected = STEPS.astype(float)[:, None, None] ** powers / powers / np.outer([2, 1, 1], [2, 1, 1])
    np.testing.assert_allclose(cov, expected, rtol=1e-5)


def test_discretize_has_the_derivatives_of_the_closed_form():
    def ours(rate, diffusion, dt):
        return sum(x.sum() for x in lgssm.discretize(-rate.reshape(1, 1), diffusion.reshape(1, 1), dt))

    def closed_form(rate, diffusion, dt):
        return (jax.numpy.exp(-rate * dt) - diffusion * jax.numpy.expm1(-2 * rate * dt) / (2 * rate)).sum()

    args = (np.float32(1.5), np.float32(2.0), STEPS)
    assert_close(jax.grad(ours, (0, 1, 2))(*args), jax.grad(closed_form, (0, 1, 2))(*args), 1e-5)


def test_discretize_refuses_a_negative_step():
    with pytest.raises(ValueError, match="dt must be non-negative"):
        lgssm.discretize([[0.0]], [[1.0]], [1.0, -1.0])
