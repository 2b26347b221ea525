"""EM, and fitting from the data alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import lgssm
from tests.lgssm import models, oracles
from tests.lgssm.oracles import in_float64
from tests.support import KEY, assert_close, cast, random_cov

STRUCTURE = ("initial_mean", "initial_cov", "transition_matrix", "emission_matrix")


def textbook_step(params, sequences, inputs):
    """One EM step for all fields from dense raw moments. Missing entries of partly seen rows are latent."""
    states, size = len(params.initial_mean), len(params.emission_offset)
    sums, firsts = {"transition": 0, "emission": 0}, []
    for y, u in zip(sequences, inputs, strict=True):
        length = len(y)
        mean, cov, _ = in_float64(jax.jit(lambda p, y, u: oracles.condition(*oracles.joint(p, len(y), u), y)))(
            params, y, u
        )
        x = np.arange(length * states).reshape(length, states)
        observation = length * states + np.arange(length * size).reshape(length, size)
        firsts.append((mean[x[0]], cov[np.ix_(x[0], x[0])]))
        targets = [("transition", t, x[t + 1]) for t in range(length - 1)]
        targets += [("emission", t, observation[t]) for t in range(length) if not np.isnan(y[t]).all()]
        for side, t, target in targets:
            index = np.concatenate([target, x[t]])
            v = np.concatenate([mean[index], u[t], [1]])
            sums[side] += np.outer(v, v) + np.pad(cov[np.ix_(index, index)], (0, len(v) - len(index)))
    mean = np.mean([m for m, _ in firsts], 0)
    fields = {"initial_mean": mean, "initial_cov": np.mean([v + np.outer(m - mean, m - mean) for m, v in firsts], 0)}
    for side, n in (("transition", states), ("emission", size)):
        s = sums[side]
        w = np.linalg.solve(s[n:, n:], s[n:, :n]).T
        fields |= {f"{side}_matrix": w[:, :states], f"{side}_input_matrix": w[:, states:-1], f"{side}_offset": w[:, -1]}
        fields[f"{side}_cov"] = (s[:n, :n] - w @ s[n:, :n]) / s[-1, -1]
    return lgssm.Params(**fields)


@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_one_step_equals_the_textbook_step(method):
    rng = np.random.default_rng(0)
    params, y = models.ordinary()
    params = params.replace(
        transition_offset=rng.normal(size=3),
        emission_offset=rng.normal(size=2),
        transition_input_matrix=rng.normal(size=(3, 1)),
        emission_input_matrix=rng.normal(size=(2, 1)),
    )
    params, sequences, inputs = cast(
        (params, [y[:22], y[22:]], [rng.normal(size=(n, 1)) for n in (22, 18)]), np.float32
    )
    batch, lengths = ji.pad(sequences)
    result = lgssm.fit_em(params, batch, inputs=ji.pad(inputs)[0], lengths=lengths, max_iters=1, tol=0, method=method)
    assert_close(result.params, textbook_step(params, sequences, inputs), 1e-4)


def tiny_products():
    """At these sizes XLA would add a product's terms one by one, and lose digits."""
    return models.ordinary(4, states=2, size=1)[0], np.float32(np.random.default_rng(0).normal(size=(500_000, 1)))


@pytest.mark.parametrize("problem", [lambda: models.ordinary(4, length=20_000, missing=0), tiny_products])
def test_a_step_on_a_long_series_equals_the_step_from_statsmodels_moments(problem):
    params, y = problem()
    params = params.replace(transition_matrix=params.transition_matrix / 2)
    means, covs, cross_covs, _ = oracles.statsmodels_smooth(params, y)
    second = covs + means[:, :, None] * means[:, None]
    across = cross_covs.sum(0) + means[:-1].T @ means[1:]
    matrix = np.linalg.solve(second[:-1].sum(0), across).T
    result = lgssm.fit_em(params, y, max_iters=1, tol=0).params
    assert_close(result.transition_matrix, matrix, 1e-5)
    assert_close(result.transition_cov, (second[1:].sum(0) - matrix @ across) / (len(y) - 1), 1e-5)
    assert_close(result.emission_matrix, np.linalg.solve(second.sum(0), means.T @ y).T, 1e-5)


def assert_descends(result, start_loss):
    losses = np.concatenate([[start_loss], result.loss_history])
    assert np.isfinite(losses).all()
    assert (np.diff(losses) <= 2e-5 * np.abs(losses[1:]).max() + 1e-3).all()
    assert losses[-1] < losses[0]


@given(seed=st.integers(0, 2**32 - 1))
def test_em_never_lowers_the_likelihood(seed):
    start, y = models.ordinary(seed)[0], models.ordinary(seed + 1)[1]
    result = lgssm.fit_em(start, y, max_iters=30, tol=0)
    assert_descends(result, -in_float64(oracles.log_likelihood)(start, y))
    np.testing.assert_allclose(result.loss, -in_float64(oracles.log_likelihood)(result.params, y), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("name", models.HARD)
def test_em_descends_from_singular_and_vague_starts(name):
    start, y = models.HARD[name]
    # Without noise the first observation would be fitted exactly, and the likelihood has no maximum.
    result = lgssm.fit_em(start, y, max_iters=30, tol=0, frozen=("initial_mean", "initial_cov"))
    assert_descends(result, -in_float64(oracles.log_likelihood)(start, y))
    for field in ("transition_cov", "emission_cov"):
        fixed = np.diag(getattr(start, field)) == 0
        assert not np.asarray(getattr(result.params, field))[fixed].any()


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_em_is_the_same_in_other_units(unit):
    start, y = models.ordinary(5)[0], models.ordinary(6)[1]
    units = np.array([unit, 1, 1 / unit]), np.array([1 / unit, unit])
    expected = lgssm.fit_em(start, y, max_iters=30, tol=0).params
    result = lgssm.fit_em(*cast(models.rescale(start, y, *units), np.float32), max_iters=30, tol=0).params
    assert_close(models.rescale(result, y, *(1 / u for u in units))[0], expected, 5e-3)


@pytest.mark.parametrize("column", ["constant", "zero", "copy", "never_seen"])
def test_em_survives_a_degenerate_feature(column):
    start, y = models.ordinary(missing=0)
    y[:, 1] = {"constant": 3.0, "zero": 0.0, "copy": y[:, 0], "never_seen": np.nan}[column]
    result = lgssm.fit_em(start, y, max_iters=30, tol=0)
    assert result.num_iters == 30
    assert result.loss < -in_float64(oracles.log_likelihood)(start, y)
    assert np.isfinite(lgssm.smooth(result.params, y, method="sequential").means).all()


@pytest.mark.parametrize("start", [1e1, 1e4, 1e9])
def test_nile_gives_the_published_variances(start):
    params = lgssm.structural(observation_variance=start, level_variance=start)
    result = lgssm.fit_em(params, ji.datasets.nile(), frozen=STRUCTURE)
    assert result.converged
    np.testing.assert_allclose(result.params.emission_cov, 15099, rtol=0.01)
    np.testing.assert_allclose(result.params.transition_cov, 1469.1, rtol=0.01)
    for name in STRUCTURE:
        np.testing.assert_array_equal(getattr(result.params, name), getattr(params, name))


@pytest.mark.parametrize("free", [("transition_matrix",), ("emission_matrix", "emission_offset")])
def test_free_fields_reach_their_optimum_beside_time_varying_ones(free):
    rng = np.random.default_rng(7)
    params, y = models.ordinary(7)
    varying = {"transition_cov": 0.3 * random_cov(rng, 3, batch=(39,)), "emission_cov": random_cov(rng, 2, batch=(40,))}
    params = cast(params.replace(**varying, emission_offset=np.zeros(2)), np.float32)
    result = lgssm.fit_em(params, y, frozen={*models.FIELDS, "emission_offset"} - {*free})
    assert_descends(result, -in_float64(oracles.log_likelihood)(params, y))
    before, after = (in_float64(jax.jit(jax.grad(oracles.log_likelihood)))(p, y) for p in (params, result.params))
    for name in free:
        assert np.abs(getattr(after, name)).max() < 1e-2 * np.abs(getattr(before, name)).max()


def test_time_varying_fields_must_be_frozen():
    params, y, inputs = models.everything()
    with pytest.raises(ValueError, match=r"vary in time must be frozen.*transition_matrix"):
        lgssm.fit_em(params, y, inputs=inputs)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (3000, 1), (0, 1e-6)])
def test_fit_from_data_beats_the_true_model(shift, unit):
    truth, y = models.ordinary(8, states=2, size=3, length=400, missing=0.1)
    result = lgssm.fit(KEY, unit * y + np.float32(shift), 2)
    assert result.converged
    gain = -result.loss + np.log(unit) * (~np.isnan(y)).sum() - oracles.statsmodels(truth, y).llf
    assert 0 < gain < 2 * lgssm.num_params(result.params)


def test_fit_finds_the_effect_of_inputs():
    rng = np.random.default_rng(9)
    _, y = models.ordinary(9, states=1, size=1, length=300, missing=0)
    inputs = rng.normal(size=300).astype(np.float32)
    result = lgssm.fit(KEY, y[:, 0] + 5 * inputs, 1, inputs=inputs, num_restarts=1)
    np.testing.assert_allclose(result.params.emission_input_matrix, 5, atol=0.2)


def test_num_params_discounts_the_basis_of_the_state():
    params, _ = models.ordinary()
    assert lgssm.num_params(params) == 3 + 6 + 9 + 6 + 6 + 3 - 9
    assert lgssm.num_params(params.replace(emission_offset=np.zeros(2), transition_offset=np.zeros(3))) == 24 + 5 - 3
