"""Whole jobs, as users would write them."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm

import jaxinfer as ji
from jaxinfer import hmm, lgssm
from jaxinfer.constraints import positive
from jaxinfer.distributions import DiagonalGaussian
from tests.support import KEY, assert_close

pytestmark = pytest.mark.usefixtures("optimised")
WEEKS = 365.25 / 7


@ji.parameters
class Variances:
    observation: float = ji.field(constraint=positive)
    level: float = ji.field(constraint=positive)
    seasonal: float | None = ji.field(constraint=positive, default=None)


def test_weekly_co2_agrees_with_statsmodels():
    co2 = sm.datasets.co2.load_pandas().data["co2"].to_numpy()

    def model(v):
        return lgssm.structural(
            observation_variance=v.observation,
            level_variance=v.level,
            slope_variance=0.0,
            seasonal_variance=v.seasonal,
            period=WEEKS,
            num_harmonics=2,
        )

    def loss(v, y):
        return -lgssm.log_likelihood(model(v), y)

    fit = ji.minimize(loss, Variances(1.0, 1.0, 1.0), co2)
    errors = ji.laplace(loss, fit.params, co2).standard_errors
    ahead = lgssm.forecast(model(fit.params), co2, 104).observations

    season = [{"period": WEEKS, "harmonics": 2}]
    peer = sm.tsa.UnobservedComponents(co2, "local linear deterministic trend", freq_seasonal=season)
    expected = peer.fit(disp=False, cov_type="approx", pgtol=1e-9, factr=10)
    np.testing.assert_allclose(jax.tree.leaves(fit.params), expected.params, rtol=0.02)
    np.testing.assert_allclose(jax.tree.leaves(errors), expected.bse, rtol=0.02)
    np.testing.assert_allclose(np.hstack(ahead.interval(0.95)), expected.get_forecast(104).conf_int(), atol=0.02)


def test_two_noise_levels_from_ragged_tracks_with_uneven_steps_and_drop_outs():
    rng = np.random.default_rng(0)
    dt, lengths = rng.uniform(0.1, 2, (500, 39)), rng.integers(10, 41, 500)
    states = [rng.normal(size=(500, 2))]
    for h in dt.T:
        root = np.linalg.cholesky(0.3 * np.array([[h**3 / 3, h**2 / 2], [h**2 / 2, h]]).T)
        states.append(states[-1] + np.c_[h * states[-1][:, 1], 0 * h] + (root @ rng.normal(size=(500, 2, 1)))[..., 0])
    y = np.stack(states, 1)[..., :1] + 2 * rng.normal(size=(500, 40, 1))
    y[(rng.random((500, 40)) < 0.2) | (np.arange(40) >= lengths[:, None])] = np.nan

    def track(v, y, dt, length):
        matrix, cov = lgssm.discretize([[0.0, 1.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 1.0]], dt)
        params = lgssm.Params(np.zeros(2), np.eye(2), matrix, v.level * cov, np.eye(1, 2), v.observation * np.eye(1))
        return lgssm.log_likelihood(params, y, lengths=length)

    fit = ji.minimize(lambda *args: -jax.vmap(track, (None, 0, 0, 0))(*args).sum(), Variances(1.0, 1.0), y, dt, lengths)
    np.testing.assert_allclose(jax.tree.leaves(fit.params), [4, 0.3], rtol=0.08)


def network(outputs):
    rng = np.random.default_rng(0)
    return {"in": rng.normal(size=(1, 8)), "bias": rng.normal(size=8), "out": 0.1 * rng.normal(size=(8, outputs))}


def apply(net, x):
    return jnp.tanh(x @ net["in"] + net["bias"]) @ net["out"]


def test_a_network_learns_a_kalman_filters_noise():
    rng = np.random.default_rng(0)
    quality = rng.uniform(-1, 1, (2000, 1))
    y = 0.1 * rng.normal(size=(2000, 1)).cumsum(0) + np.exp(quality) * rng.normal(size=(2000, 1))

    def loss(net, quality, y):
        noise = jnp.exp(apply(net, quality))[..., None]
        return -lgssm.log_likelihood(lgssm.Params([0.0], [[1.0]], [[1.0]], [[0.01]], [[1.0]], noise), y)

    fit = ji.minimize(loss, network(1), quality, y, optimizer=optax.adam(0.02), max_iters=200, tol=0)
    assert np.abs(apply(fit.params, quality) - 2 * quality).mean() < 0.12


REGIMES = hmm.Params(np.ones(3) / 3, 0.02 + 0.94 * np.eye(3), DiagonalGaussian([[-2.0], [0.0], [2.0]], [[0.7]] * 3))


def test_a_network_learns_an_hmms_log_likelihoods():
    states, y = hmm.sample(KEY, REGIMES, 1500)
    chain, labelled = REGIMES.replace(emission=hmm.Precomputed()), np.arange(0, 1500, 15)

    def loss(net, y, states):
        return -jnp.log(hmm.smooth(chain, apply(net, y)).probs[labelled, states[labelled]]).mean()

    fit = ji.minimize(loss, network(3), y, states, optimizer=optax.adam(0.02), max_iters=40, tol=0)
    assert (hmm.marginal_modes(chain, apply(fit.params, y)) == states).mean() > 0.93


def test_bic_chooses_the_number_of_regimes():
    y = hmm.sample(KEY, REGIMES, 1000)[1]
    fits = {k: hmm.fit(KEY, y, k, emission="diagonal_gaussian") for k in (2, 3, 4)}
    assert min(fits, key=lambda k: ji.bic(-fits[k].loss, hmm.num_params(fits[k].params), len(y))) == 3


def test_blackjax_samples_a_posterior_through_unconstrain():
    y = ji.datasets.nile()

    def log_posterior(v):
        model = lgssm.structural(observation_variance=v.observation, level_variance=v.level, initial_variance=1e7)
        return lgssm.log_likelihood(model, y) - (v.observation + v.level) / 2e4

    free, constrain = ji.unconstrain(Variances(15000.0, 1500.0))
    sampler = blackjax.hmc(
        lambda u: log_posterior(constrain(u)) + constrain.log_jacobian(u), 0.35, np.float32([0.04, 0.5]), 5
    )
    _, (chain, _) = blackjax.util.run_inference_algorithm(KEY, sampler, 4000, initial_position=free)
    draws = jax.vmap(constrain)(chain.position)

    grid = Variances(*(x.ravel() for x in np.meshgrid(np.linspace(3e3, 35e3, 40), np.linspace(50, 15e3, 150))))
    weights = jax.nn.softmax(jax.vmap(log_posterior)(grid))
    assert_close(jax.tree.map(np.mean, draws), jax.tree.map(lambda x: (weights * x).sum(), grid), 0.06)
