"""Stability, the stationary law and simulation."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from statsmodels.tsa.arima_process import arma_acovf
from statsmodels.tsa.vector_ar.var_model import VARProcess

from jaxinfer import ar
from tests.ar import oracles
from tests.ar.oracles import ordinary
from tests.support import KEY, assert_close, cast


def scalar(roots):
    """The model of order 4 whose companion matrix has these eigenvalues, and zeros."""
    coefficients = np.pad(-np.poly(roots).real[1:], (0, 4 - len(roots)))
    return cast(ar.Params(coefficients[:, None, None], np.ones(1), np.eye(1)), np.float32)


@given(seed=st.integers(0, 2**16), growth=st.floats(0.8, 2), unit=st.sampled_from([1, 1e-8, 1e8]))
def test_stability_and_the_stationary_law_agree_with_statsmodels_in_any_units(seed, growth, unit):
    params, units = cast(ordinary(seed, joint=False)[0], float), np.array([1, unit])
    params = params.replace(coefficients=growth * params.coefficients)
    radius = np.abs(np.linalg.eigvals(oracles.companion(params.coefficients))).max()
    assume(abs(radius - 1) > 1e-2)
    other = ar.Params(
        params.coefficients * units[:, None] / units, params.offset * units, params.noise_cov * np.outer(units, units)
    )
    assert ar.is_stable(other) == (radius < 1)
    if radius < 1:
        law, process = (
            ar.stationary_distribution(other),
            VARProcess(params.coefficients, params.offset[:, None], params.noise_cov),
        )
        mean = np.linalg.solve(np.eye(2) - params.coefficients.sum(0), params.offset)
        assert_close((law.mean / units, law.cov / np.outer(units, units)), (mean, process.acf(2)[0]), 5e-5)


@pytest.mark.parametrize(
    "roots",
    [[1], [-1], [1, 1], [1, 0.5], [1, 0.99], [1, -0.3, 0.6], [1, 1j, -1, -1j], [1.00001], [40, 0.1]]
    + [np.exp([1j * angle, -1j * angle]) for angle in (0.1, 0.5, 2, 3)],
)
def test_roots_on_or_outside_the_circle_are_unstable(roots):
    assert not ar.is_stable(scalar(roots))
    with pytest.raises(ValueError, match="not stable"):
        ar.stationary_distribution(scalar(roots))


@pytest.mark.parametrize(
    ("roots", "tolerance"),
    [
        ([0.999], 2e-4),
        ([-0.99999], 2e-2),
        ([0.99, 0.99], 2e-3),
        ([0.9] * 4, 1e-2),
        ([0.99j, -0.99j], 2e-5),
        ([0], 1e-6),
    ],
)
def test_roots_near_the_circle_and_each_other_keep_their_variance(roots, tolerance):
    params = scalar(roots)
    variance = arma_acovf(np.r_[1, -params.coefficients.ravel().astype(float)], [1], 1)
    law = ar.stationary_distribution(params)
    np.testing.assert_allclose(law.variance, variance, rtol=tolerance)
    np.testing.assert_allclose(law.mean, 1 / (1 - params.coefficients.sum(dtype=float)), rtol=1e-5)


def test_the_law_of_several_steps_is_the_limit_of_any_start_and_has_its_derivative():
    params, direction = ordinary(0)[0], cast(ordinary(1)[0], float)

    def limit(t):
        mean, cov = oracles.dense(jax.tree.map(lambda x, d: x + t * d, params, direction), 150)
        return mean[-6:], cov[-6:, -6:]

    law, change = jax.jvp(lambda p: ar.stationary_distribution(p, num_steps=3), (params,), (ordinary(1)[0],))
    assert_close(law, limit(0), 1e-5)
    assert_close(change, jax.tree.map(lambda a, b: (a - b) / 2e-6, limit(1e-6), limit(-1e-6)), 1e-4)


@pytest.mark.parametrize("start", ["given", "stationary", "unstable"])
def test_samples_have_the_law_of_their_start(start):
    params, initial = ordinary(0, joint=start == "given")[0], None
    if start == "stationary":
        mean, cov = oracles.dense(params, 150, (np.zeros(4), np.eye(4)))
        initial = mean[-4:], cov[-4:, -4:]
    elif start == "unstable":
        params = params.replace(coefficients=4 * params.coefficients)
        initial = np.tile(params.offset, 2), np.kron(np.eye(2), params.noise_cov)
    mean, cov = oracles.dense(params, 4, initial)
    draws = np.asarray(ar.sample(KEY, params, 4, num_sequences=20_000), float).reshape(-1, 8)
    white = np.linalg.solve(np.linalg.cholesky(cov), (draws - mean).T)
    np.testing.assert_allclose(np.c_[white.mean(1), np.cov(white)], np.eye(8, 9, 1), atol=0.04)


def test_the_number_of_parameters_leaves_out_symmetries():
    assert [ar.num_params(ordinary(0, joint=joint)[0]) for joint in (False, True)] == [8 + 2 + 3, 13 + 4 + 10]
