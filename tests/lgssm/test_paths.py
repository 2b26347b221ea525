"""Simulation, posterior draws, the joint density and online steps."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxinfer import distributions, lgssm
from tests.lgssm import models, oracles
from tests.lgssm.oracles import in_float64
from tests.support import KEY, assert_close, cast, item, stack

pytestmark = pytest.mark.usefixtures("optimised")

DRAWS = 20_000


def assert_drawn_from(draws, mean, cov):
    """The sample's mean and covariance are within five or six standard errors."""
    draws, scale = np.asarray(draws, float), np.sqrt(np.diag(cov).clip(0)) + 1e-4
    assert (np.abs(draws.mean(0) - mean) < 5 * scale / np.sqrt(len(draws)) + 1e-4).all()
    assert (np.abs(np.cov(draws.T) - cov) < 8 * np.outer(scale, scale) / np.sqrt(len(draws))).all()


@in_float64
def posterior(params, y, inputs=None):
    mean, cov, _ = oracles.condition(*oracles.joint(params, len(y), inputs), y)
    return mean[: -y.size], cov[: -y.size, : -y.size]


def test_simulation_has_the_joint_law():
    params, _, inputs = models.everything(length=6)
    states, y = lgssm.sample(KEY, params, 6, num_sequences=DRAWS, inputs=inputs)
    law = in_float64(lambda p, u: oracles.joint(p, 6, u))(params, inputs)
    assert_drawn_from(np.concatenate([states.reshape(DRAWS, -1), y.reshape(DRAWS, -1)], 1), *law)


@pytest.mark.parametrize("name", ["gaps", "vague_trend", "known_start_rank_one_noise", "no_sensor_noise"])
def test_posterior_draws_have_the_joint_posterior(name):
    params, y = models.HARD[name]
    draws = jax.vmap(lgssm.sample_posterior, (0, None, None))(jax.random.split(KEY, DRAWS), params, y[:8])
    assert_drawn_from(draws.reshape(DRAWS, -1), *posterior(params, y[:8]))


def test_log_joint_less_log_prob_is_the_posterior_density():
    params, y, inputs = models.everything()
    params = params.replace(transition_cov=params.transition_cov + np.eye(3, dtype=np.float32))
    states = np.random.default_rng(0).normal(size=(len(y), 3)).astype(np.float32)
    for end in (len(y), 9):
        past = np.arange(len(y))[:, None] >= end
        mean, cov = posterior(params, np.where(past, np.nan, y), inputs)
        expected = stats.multivariate_normal(mean[: 3 * end], cov[: 3 * end, : 3 * end]).logpdf(states[:end].ravel())
        expected += in_float64(oracles.log_likelihood)(params, np.where(past, np.nan, y), inputs)
        result = lgssm.log_joint(params, np.where(past, np.nan, states), y, inputs=inputs, lengths=end)
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_log_joint_with_singular_noise_is_finite_only_on_possible_paths():
    params, _ = models.HARD["known_start_rank_one_noise"]
    states, y = lgssm.sample(KEY, params, models.LENGTH)
    moves = np.asarray(states[1:]) - np.asarray(states[:-1]) @ params.transition_matrix.T
    along = moves @ np.linalg.eigh(params.transition_cov)[1][:, -1]
    expected = stats.norm(0, np.sqrt(np.trace(params.transition_cov))).logpdf(along).sum()
    errors = np.asarray(y) - np.asarray(states) @ params.emission_matrix.T
    expected += stats.multivariate_normal(cov=params.emission_cov).logpdf(errors).sum()
    np.testing.assert_allclose(lgssm.log_joint(params, states, y), expected, rtol=1e-5)
    assert lgssm.log_joint(params, states.at[5, 0].add(0.1), y) == -np.inf


@pytest.mark.parametrize("name", models.HARD)
def test_online_steps_equal_the_filter(name):
    params, y = models.HARD[name]
    belief, results = lgssm.initial_belief(params), []
    for row in y:
        updated, log_prob = lgssm.update(params, belief, row)
        results.append((updated.mean, updated.cov, belief.mean, belief.cov, log_prob))
        belief = lgssm.advance(params, updated)
    expected = in_float64(oracles.filter)(params, y)[:5]
    assert_close(stack(results), expected, 1e-5)
    assert_close(item(stack(results), -1), item(expected, -1), 1e-4)


def test_online_steps_scan_and_differentiate_with_time_variation():
    params, y, inputs = models.everything()

    def likelihood(params):
        def step(belief, t):
            belief, log_prob = lgssm.update(params, belief, jax.numpy.asarray(y)[t], inputs=driven[t], step=t)
            return lgssm.advance(params, belief, inputs=driven[t], step=t), log_prob

        driven = jax.numpy.asarray(inputs)
        return jax.lax.scan(step, lgssm.initial_belief(params), np.arange(len(y) - 1))[1].sum()

    shortened = np.concatenate([y[:-1], np.full_like(y[-1:], np.nan)])
    expected = in_float64(jax.jit(jax.value_and_grad(oracles.log_likelihood)))(params, shortened, inputs)
    assert_close(jax.jit(jax.value_and_grad(likelihood))(params), expected, 1e-4)


def test_a_gaussian_serves_as_a_belief():
    params, y = models.HARD["complete"]
    belief, _ = lgssm.update(params, distributions.Gaussian(params.initial_mean, params.initial_cov), y[0])
    assert_close((belief.mean, belief.cov), item(in_float64(oracles.filter)(params, y)[:2], 0), 1e-5)


def test_online_steps_need_the_step_of_a_time_varying_field():
    params, y, inputs = cast(models.everything(), np.float32)
    with pytest.raises(ValueError, match="emission_cov varies in time, so step="):
        lgssm.update(params, lgssm.initial_belief(params), y[0], inputs=inputs[0])
    with pytest.raises(ValueError, match="under the 39 entries of transition_matrix"):
        lgssm.advance(params, lgssm.initial_belief(params), inputs=inputs[0], step=39)
