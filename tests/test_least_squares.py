"""The least-squares routine, against NumPy in float64."""

from collections import namedtuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer._numerics import least_squares
from jaxinfer._numerics.compile import compiled
from tests.support import assert_close, cast, random_cov

pytestmark = pytest.mark.usefixtures("optimised")

EPS = np.finfo(np.float32).eps
Solution = namedtuple("Solution", "coefficients intercept")


@compiled("window")
def solve(x, y, weights=None, window=1, penalty=None):
    solution = least_squares.solve(least_squares.centered(x, y, weights, window=window), penalty=penalty, scaled=True)
    return Solution(solution.coefficients, solution.intercept)


def problem(seed, condition=1.0, rows=60):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4)) * np.geomspace(1, 1 / condition, 4) @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    y = x @ rng.normal(size=(4, 2)) + rng.normal(size=(rows, 2)) / condition + 1
    return cast((x, y, rng.integers(0, 4, rows)), np.float32)


def exact(x, y, weights, penalty=None):
    x, y, weights = cast((x, y, weights), float)
    x_mean, y_mean = (np.average(a, 0, weights) for a in (x, y))
    rows = np.sqrt(weights)[:, None] * np.c_[x - x_mean, y - y_mean]
    rows = rows if penalty is None else np.r_[rows, np.linalg.cholesky(penalty.astype(float)).T]
    scale = np.linalg.norm(rows[:, : x.shape[1]], axis=0)
    coefficients = np.linalg.lstsq(rows[:, : x.shape[1]] / scale, rows[:, x.shape[1] :])[0] / scale[:, None]
    return coefficients, y_mean - x_mean @ coefficients


def predict(solution, x):
    coefficients, intercept = cast(tuple(solution), float)
    return intercept + x @ coefficients


@given(seed=st.integers(0, 2**16), digits=st.floats(0, 5), units=st.sampled_from([1, 1e8]))
def test_the_error_grows_with_the_condition_and_not_its_square(seed, digits, units):
    x, y, weights = problem(seed, 10**digits)
    x *= np.float32([units, 1, 1, 1 / units])
    got, expected = solve(x, y, weights), exact(x, y, weights)
    assert_close(predict(got, x), predict(expected, x), 30 * EPS)
    assert_close(got.coefficients * x.std(0)[:, None], expected[0] * x.std(0)[:, None], 20 * EPS * 10**digits)


def test_regressors_far_from_zero_keep_their_coefficients():
    x, y, weights = problem(0)
    x += np.float32(1e6)
    assert_close(solve(x, y, weights).coefficients, exact(x, y, weights)[0], 1e-6)


def test_duplicates_share_a_coefficient_and_a_constant_gets_none():
    x, y, weights = problem(0)
    coefficients = exact(x[:, :2], y, weights)[0]
    redundant = np.c_[x[:, :2], -4 * x[:, 1], np.full(60, 0.1, np.float32)]
    expected = np.r_[coefficients[:1], coefficients[1:] / 2, -coefficients[1:] / 8, np.zeros((1, 2))]
    assert_close(solve(redundant, y, weights).coefficients, expected, 1e-5)


def test_fewer_rows_than_regressors_are_interpolated():
    x, y, _ = problem(0)
    assert_close(predict(solve(x, y, (np.arange(60) < 3).astype(np.float32)), x[:3]), y[:3], 1e-5)


@pytest.mark.parametrize("condition", [1, 1e4])
def test_a_penalty_adds_to_the_gram_matrix(condition):
    x, y, weights = problem(0, condition)
    penalty = (random_cov(np.random.default_rng(1), 6) * 10 / condition**2).astype(np.float32)
    assert_close(tuple(solve(x, y, weights, penalty=penalty)), exact(x, y, weights, penalty), 20 * EPS * condition)


@pytest.mark.parametrize("integrated", [False, True])
def test_windows_are_read_in_blocks_without_forming_the_regressors(integrated):
    x = np.random.default_rng(0).normal(size=(300_001, 1))
    x = (x.cumsum(0) if integrated else x).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x[:-1, 0], 8)
    got = solve(x, x[8:], window=8)
    assert_close(got.coefficients, exact(windows, x[8:], np.ones(len(windows)))[0], 1e-4)
    assert solve.lower(x, x[8:], window=8).compile().memory_analysis().temp_size_in_bytes < 1.5 * x.nbytes


def test_first_and_second_derivatives_are_those_of_the_exact_solution(x64):
    @jax.jit
    def derivatives(start, direction):
        def along(t):
            return sum(a.sum() for a in solve(*(x + t * d for x, d in zip(start, direction, strict=True))))

        return jax.jvp(jax.grad(along), (0.0,), (1.0,))

    for condition in (1, 1e6):  # one for each path
        start = cast(problem(0, condition), float)
        direction = *(d / condition for d in cast(problem(1), float)[:2]), start[2] ** 2 / 9
        up, here, down = (
            sum(a.sum() for a in exact(*(x + t * d for x, d in zip(start, direction, strict=True))))
            for t in (1e-3, 0, -1e-3)
        )
        assert_close(derivatives(start, direction), ((up - down) / 2e-3, (up - 2 * here + down) / 1e-6), 5e-3)


@given(seed=st.integers(0, 2**16))
def test_a_precise_dot_survives_cancellation(seed):
    a, b = np.random.default_rng(seed).normal(size=(2, 9)).astype(np.float32)
    a[-1], b[-1] = -a[:-1] @ b[:-1], 1
    error = jax.jit(least_squares.precise_dot)(a, b) - a.astype(float) @ b
    assert abs(error) < 2e-3 * EPS * np.abs(a * b).sum()
