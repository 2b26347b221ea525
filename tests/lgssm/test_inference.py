"""The filter, the smoother and what follows directly from them, against independent references."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

import jaxinfer as ji
from jaxinfer import lgssm
from tests.lgssm import models, oracles
from tests.lgssm.oracles import in_float64
from tests.support import assert_close, cast, item, stack

pytestmark = pytest.mark.usefixtures("optimised")

METHODS = ("sequential", "parallel")
CASES = sorted((Path(__file__).parent / "cases").glob("*.json"))
seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("name", models.HARD)
@pytest.mark.parametrize("method", METHODS)
def test_float32_matches_the_dense_gaussian(name, method):
    params, y = models.HARD[name]
    assert_close(lgssm.filter(params, y, method=method), in_float64(oracles.filter)(params, y), 1e-5)
    assert_close(lgssm.smooth(params, y, method=method), in_float64(oracles.smooth)(params, y), 5e-5)


@pytest.mark.parametrize("name", models.HARD)
def test_hard_models_stay_right_beside_many_other_states(name):
    (params, y), (others, more) = models.HARD[name], models.ordinary(1, states=12, size=2)
    both = jax.tree.map(lambda a, b: block_diag(a, b) if a.ndim == 2 else np.append(a, b), params, others)
    found, expected = lgssm.smooth(both, np.hstack([y, more])), in_float64(oracles.smooth)(params, y)
    states = len(params.initial_mean)
    assert_close((found.means[:, :states], found.covs[:, :states, :states]), expected[:2], 5e-5)
    assert_close(found.log_likelihood, expected[3] + in_float64(oracles.log_likelihood)(others, more), 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_inputs_offsets_and_time_variation_match_the_dense_gaussian(method, x64):
    params, y, inputs = cast(models.everything(), np.float64)
    # Rounding to float32 left the singular covariances slightly indefinite.
    params = params.replace(transition_cov=params.transition_cov + 1e-6 * np.eye(models.STATES))
    assert_close(lgssm.filter(params, y, inputs=inputs, method=method), oracles.filter(params, y, inputs), 1e-10)
    assert_close(lgssm.smooth(params, y, inputs=inputs, method=method), oracles.smooth(params, y, inputs), 1e-10)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_hard_case(path):
    case = json.loads(path.read_text())
    inputs = case["inputs"]
    params = lgssm.Params(*(np.array(inputs[name], np.float32) for name in models.FIELDS))
    y = np.array(inputs["observations"], np.float32)
    if "learn" in inputs:
        frozen = set(models.FIELDS) - set(inputs["learn"])
        result = lgssm.fit_em(params, y, frozen=frozen, max_iters=inputs["num_iters"], tol=0)
        assert -result.loss >= case["expected"]["min_log_likelihood"]
        return
    smoothed = lgssm.smooth(params, y)
    for name in ("smoothed_means", "smoothed_covs", "log_likelihood"):
        got = getattr(smoothed, name.removeprefix("smoothed_"))
        np.testing.assert_allclose(got, case["expected"][name], rtol=0, atol=case["tolerance"][name])


@given(seed=seeds, missing=st.sampled_from([0.0, 0.3, 0.9, 1.0]))
def test_random_models_match_the_dense_gaussian(seed, missing):
    params, y = models.ordinary(seed, missing=missing)
    assert_close(lgssm.smooth(params, y, method="sequential"), in_float64(oracles.smooth)(params, y), 5e-5)


@given(seed=seeds, powers=st.lists(st.integers(-6, 6), min_size=5, max_size=5))
def test_units_do_not_matter(seed, powers):
    params, y = models.ordinary(seed)
    state_units, y_units = np.split(10.0 ** np.array(powers), [models.STATES])
    expected = lgssm.smooth(params, y, method="sequential")
    result = lgssm.smooth(*cast(models.rescale(params, y, state_units, y_units), np.float32), method="sequential")
    assert_close(result.means / state_units, expected.means, 5e-5)
    assert_close(result.covs / np.outer(state_units, state_units), expected.covs, 5e-5)
    jacobian = (~np.isnan(y) * np.log(y_units)).sum()
    np.testing.assert_allclose(result.log_likelihood + jacobian, expected.log_likelihood, atol=1e-3)


@pytest.mark.parametrize(("states", "size", "length"), [(1, 1, 1), (1, 3, 2), (2, 1, 17), (3, 30, 5), (26, 2, 9)])
def test_edge_sizes_match_the_dense_gaussian(states, size, length):
    params, y = models.ordinary(3, states, size, length)
    assert_close(lgssm.smooth(params, y), in_float64(oracles.smooth)(params, y), 5e-5)


def co2():
    y = sm.datasets.co2.load_pandas().data.to_numpy()
    assert np.isnan(y).any()
    params = lgssm.structural(
        observation_variance=0.08,
        level_variance=0.02,
        slope_variance=1e-7,
        seasonal_variance=1e-5,
        period=365.25 / 7,
        num_harmonics=3,
    )
    return params, y


def test_co2_matches_statsmodels_in_float64(x64):
    params, y = co2()
    result, expected = lgssm.smooth(params, y), oracles.statsmodels_smooth(params, y)
    np.testing.assert_allclose(result.log_likelihood, expected[3], rtol=1e-7)
    # Its covariance form loses digits while the prior is still vague.
    assert_close(item(result[:3], slice(200, None)), item(expected[:3], slice(200, None)), 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_co2_is_right_in_float32(method):
    params, y = cast(co2(), np.float32)
    result = lgssm.smooth(params, y, method=method)
    expected = in_float64(lgssm.smooth)(params, y)
    np.testing.assert_allclose(result.log_likelihood, expected.log_likelihood, atol=0.05)
    np.testing.assert_allclose(result.means, expected.means, atol=2e-3)
    assert_close(result.covs, expected.covs, 5e-3)


def long_problems(length=20_000):
    rng = np.random.default_rng(4)
    params, y = models.ordinary(4, length=length, missing=0)
    stretches = y.copy()
    stretches[5000:5003], stretches[9000:16000, 0], stretches[-1, 1] = np.nan, np.nan, np.nan
    slow = params.replace(transition_matrix=np.eye(3), transition_cov=1e-6 * np.eye(3), emission_matrix=np.eye(2, 3))
    # The unobserved pair turns by a quarter at each step, so its covariance repeats but never settles.
    turning = slow.replace(
        initial_cov=np.diag([1.0, 1, 9]),
        transition_matrix=np.array([[0.5, 0, 0], [0, 0, 1], [0, -1, 0]]),
        transition_cov=np.diag([1.0, 0, 0]),
        emission_matrix=np.array([[1.0, 0, 0], [2, 0, 0]]),
    )
    problems = {"settles": (params, y), "stretches": (params, stretches)}
    problems |= {name: (p, models.simulate(rng, p, length)) for name, p in (("slow", slow), ("turning", turning))}
    return cast(problems, np.float32)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("settles", 1e-5), ("stretches", 1e-5), ("slow", 2e-3), ("turning", 1e-5)]
)
def test_long_series_match_statsmodels(name, tolerance):
    params, y = long_problems()[name]
    assert_close(lgssm.smooth(params, y), oracles.statsmodels_smooth(params, y), tolerance)
    filtered, expected = lgssm.filter(params, y), oracles.statsmodels(params, y)
    assert_close(filtered[:2], (expected.filtered_state.T, expected.filtered_state_cov.T), tolerance)
    np.testing.assert_allclose(filtered.covs[-2, 0, 0], expected.filtered_state_cov[0, 0, -2], rtol=tolerance)


def test_a_long_ragged_batch_matches_statsmodels_in_float64(x64):
    params, y = cast(long_problems()["stretches"], np.float64)
    lengths = np.array([12_000] * 8 + [7_000])
    result = lgssm.smooth(params, np.stack([y[:12_000]] * 9), lengths=lengths)
    for i in (0, 8):
        *moments, total = item(result, i)
        moments = [x[: lengths[i] - skip] for x, skip in zip(moments, (0, 0, 1), strict=True)]
        assert_close((*moments, total), oracles.statsmodels_smooth(params, y[: lengths[i]]), 1e-10)


@pytest.mark.parametrize(("own", "missing"), [(False, 0.0), (False, 0.2), (True, 0.2)])
def test_large_batches_match_single_sequences(own, missing):
    problems = [models.ordinary(seed, missing=missing) for seed in range(150)]
    params, y = stack(problems)
    result = jax.vmap(lgssm.smooth)(params, y) if own else lgssm.smooth(item(params, 0), y)
    expected = [lgssm.smooth(item(params, i * own), y[i], method="sequential") for i in range(len(y))]
    assert_close(result, stack(expected), 2e-5)


def test_nested_vmaps_cross_parameters_with_batches():
    params, y = stack([models.ordinary(seed) for seed in range(3)])
    result = jax.vmap(jax.vmap(lgssm.log_prob, (0, None)), (None, 0))(params, np.stack([y, y[::-1]]))
    expected = np.array([[lgssm.filter(item(params, i), x, method="sequential")[-1] for x in y] for i in range(3)])
    assert_close(result, np.stack([expected, expected[:, ::-1]]), 1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_ragged_batches_ignore_everything_past_each_end(method):
    params, y, inputs = models.everything()
    lengths = np.array([30, 1, 0, 16, 17, 5, 29, 12])
    past = np.arange(models.LENGTH) >= lengths[:, None]
    batch, driven = (np.where(past[..., None], bad, x).astype(np.float32) for bad, x in ((np.inf, y), (np.nan, inputs)))
    spoilt = params.replace(transition_matrix=params.transition_matrix.copy(), emission_cov=params.emission_cov.copy())
    spoilt.transition_matrix[29:], spoilt.emission_cov[30:] = np.nan, np.nan
    result = lgssm.smooth(spoilt, batch, inputs=driven, lengths=lengths, method=method)
    for i, length in enumerate(lengths):
        means, covs, cross_covs, total = in_float64(oracles.smooth)(
            params, np.where(past[i, :, None], np.nan, y), inputs
        )
        means[length:], covs[length:], cross_covs[max(length - 1, 0) :] = 0, 0, 0
        assert_close(item(result, i), (means, covs, cross_covs, total), 5e-5)


def test_padding_cannot_overflow_an_explosive_model():
    params, y = models.ordinary(missing=0)
    params = params.replace(transition_matrix=30 * params.transition_matrix)
    gradient = jax.jit(jax.value_and_grad(lambda y, n: lgssm.log_likelihood(params, y, lengths=n)))
    value, slopes = gradient(y, 2)
    expected = in_float64(oracles.log_likelihood)(params, np.where(np.arange(len(y))[:, None] < 2, y, np.nan)[:2])
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    assert np.isfinite(slopes).all() and not slopes[2:].any()


def test_forecasts_start_from_each_end():
    params, y, inputs = models.everything()
    steps, lengths = 5, [35, 20]
    batch, _ = ji.pad([y[:n] for n in lengths])
    result = lgssm.forecast(params, batch, steps, inputs=inputs, lengths=lengths)

    @in_float64
    def law(params, y, inputs):
        return oracles.condition(*oracles.joint(params, len(y), inputs), y)[:2]

    for i, end in enumerate(lengths):
        mean, cov = law(params, np.where(np.arange(len(y))[:, None] < end, y, np.nan), inputs)
        for got, offset, size in ((result.states, 0, 3), (result.observations, 3 * len(y), 2)):
            index = offset + size * np.arange(end, end + steps)[:, None] + np.arange(size)
            assert_close(item(got, i), (mean[index], cov[index[:, :, None], index[:, None]]), 2e-5)


def test_residuals_are_the_whitened_observations():
    params, y = models.ordinary()
    mean, cov = in_float64(lambda p: oracles.joint(p, len(y)))(params)
    seen = np.flatnonzero(~np.isnan(y.ravel()))
    index = len(mean) - y.size + seen
    expected = np.full(y.size, np.nan)
    expected[seen] = np.linalg.solve(np.linalg.cholesky(cov[np.ix_(index, index)]), y.ravel()[seen] - mean[index])
    assert_close(lgssm.residuals(params, y), expected.reshape(y.shape), 1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator keeps a summary for each chunk")
def test_a_likelihood_keeps_no_covariance_per_step():
    states, length = 12, 50_000
    params, _ = models.ordinary(0, states, 1, 2)
    compiled = jax.jit(lgssm.log_likelihood).lower(params, jnp.zeros((length, 1))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * states
