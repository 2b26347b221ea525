import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer._fitting import curvature
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian
from tests.support import KEY, assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)).astype(np.float32)
Y = (X @ [1, -2, 0.5] + RNG.normal(size=60)).astype(np.float32)
ZERO = np.zeros(3, np.float32)


def ridge(w, x, y, penalty):
    return ((x @ w - y) ** 2).mean() + penalty * (w**2).sum()


def ridge_solution(x, y, penalty):
    return jnp.linalg.solve(x.T @ x / len(x) + penalty * np.eye(x.shape[1], dtype=x.dtype), x.T @ y / len(x))


def valley(x, units, size, offset):
    u = x / units
    return size * (100 * (u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2).sum() + size * offset


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@given(st.lists(st.floats(-7, 7), min_size=2, max_size=2), st.floats(-12, 12), st.sampled_from([0.0, -3.0, 1e3]))
def test_the_minimum_is_found_in_any_units(powers, size, offset):
    units = np.float32(10) ** np.float32(powers)
    fit = ji.minimize(valley, np.zeros(2, np.float32), units, 10**size, offset)
    assert fit.converged
    np.testing.assert_allclose(fit.params / units, 1, rtol=2e-3)


def test_many_coordinates_in_mixed_units_reach_least_squares():
    rng = np.random.default_rng(1)
    x = ((rng.normal(size=(200, 12)) + 5) * np.logspace(-5, 5, 12)).astype(np.float32)
    y = (x / x.std(0) @ rng.normal(size=12) + rng.normal(size=200)).astype(np.float32)
    fit = ji.minimize(ridge, np.zeros(12), pd.DataFrame(x), y.tolist(), 0)
    assert_close(fit.params * x.std(0), np.linalg.lstsq((x / x.std(0)).astype(float), y)[0], 1e-3)
    assert (np.diff(fit.loss_history) <= 1e-4 * fit.loss).all() and fit.loss_history[-1] == fit.loss
    np.testing.assert_allclose(fit.loss, ridge(fit.params, x, y, 0), rtol=1e-4)


def gaussian_loss(g, x):
    return -g.log_prob(x).sum()


def test_a_covariance_is_found_from_a_start_in_the_wrong_units():
    for unit in (1e-5, 1e5):
        x = (X @ np.triu(np.ones((3, 3))) + 20) * unit
        fit = ji.minimize(gaussian_loss, Gaussian(ZERO, np.eye(3)), x)
        assert_close(fit.params, Gaussian(x.mean(0), np.cov(x.T, bias=True)), 2e-3)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)])
def test_zero_probabilities_stay_zero_and_others_may_reach_it(optimizer):
    def loss(c, counts):
        return -(counts * jnp.log(c.probs + 1e-30)).sum()

    fit = ji.minimize(
        loss, Categorical([0.0, 0.8, 0.1, 0.1]), np.float32([0, 0, 30, 10]), optimizer=optimizer, tol=1e-4
    )
    assert fit.params.probs[0] == 0 and fit.params.probs[1] > 0
    np.testing.assert_allclose(fit.params.probs, [0, 0, 0.75, 0.25], atol=5e-3)


def one_of_many(x, which):
    x = x[0]
    losses = [
        x - 1e-3 * jnp.log(jnp.where(which == 0, x, 1)),
        jnp.where(x > 7, jnp.nan, -x),
        -x,
        -(x**2),
        -jnp.log(x**2),
    ]
    return jnp.stack(losses)[which]


def test_a_trial_outside_the_domain_is_not_taken():
    np.testing.assert_allclose(ji.minimize(one_of_many, np.array([5.0]), np.int32(0)).params, 1e-3, rtol=1e-4)


@pytest.mark.parametrize("which", [1, 2, 3, 4])
def test_a_loss_without_a_minimum_is_finite_and_has_not_converged(which):
    with pytest.warns(ji.ConvergenceWarning, match="no lower bound"):
        fit = ji.minimize(one_of_many, np.array([5.0]), np.int32(which))
    assert not fit.converged and np.isfinite(fit.params).all() and np.isfinite(fit.loss_history).all()


def test_a_variance_that_collapses_has_not_converged():
    with pytest.warns(ji.ConvergenceWarning):
        fit = ji.minimize(gaussian_loss, DiagonalGaussian([0.0], [1.0]), np.full((10, 1), 3.0))
    assert fit.params.variance > 0 and np.isfinite(fit.loss)


@pytest.mark.parametrize("rate", [0.9, 30.0])
def test_an_optimizer_that_diverges_says_so(rate):
    with pytest.warns(ji.ConvergenceWarning):
        fit = ji.minimize(ridge, ZERO, X, Y, 0.1, optimizer=optax.sgd(rate))
    assert not fit.converged and np.isfinite(fit.params).all()


def test_a_warm_up_is_not_convergence_and_batches_reach_the_minimum():
    rate = optax.warmup_cosine_decay_schedule(0, 0.1, 20, 1500)
    for options in ({}, {"batch_size": 16, "key": KEY}):
        fit = ji.minimize(ridge, ZERO, X, Y, 0.1, optimizer=optax.adam(rate), **options)
        assert_close(fit.params, ridge_solution(X, Y, 0.1), 0.02)


def test_without_a_tolerance_derivatives_are_those_of_an_optimizers_steps():
    def one_step(rate):
        return ji.minimize(ridge, ZERO, X, Y, 0.1, optimizer=optax.sgd(rate), tol=0, max_iters=1).params

    assert_close(jax.jacrev(one_step)(0.1), -jax.grad(ridge)(ZERO, X, Y, 0.1), 1e-5)


def test_derivatives_at_the_minimum_of_any_order_under_vmap():
    def outer(solve, penalty):
        return (solve(penalty) ** 3).sum()

    def derivatives(solve):
        f = functools.partial(outer, solve)
        return jax.jit(jax.vmap(lambda p: (jax.value_and_grad(f)(p), jax.hessian(f)(p))))(np.float32([0.1, 2.0]))

    found = derivatives(lambda penalty: ji.minimize(ridge, ZERO, X, Y, penalty).params)
    assert_close(found, derivatives(functools.partial(ridge_solution, X, Y)), 1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": optax.adam(optax.cosine_decay_schedule(0.1, 900)), "batch_size": 20, "key": KEY}]
)
def test_derivatives_reach_captured_values_and_frozen_fields(options):
    def fitted(scale, mean):
        start = DiagonalGaussian(mean, np.ones(3))
        fit = ji.minimize(lambda g, x: -g.log_prob(scale * x).mean(), start, X, frozen="mean", **options)
        return fit.params.variance.sum() + fit.loss

    def exact(scale, mean):
        variance = ((scale * X - mean) ** 2).mean(0)
        return variance.sum() + jnp.log(2 * np.pi * np.e * variance).sum() / 2

    point = 2.0, np.float32([1, 0, -1])
    assert_close(jax.grad(fitted, (0, 1))(*point), jax.grad(exact, (0, 1))(*point), 2e-2 if options else 1e-3)


def test_derivatives_without_forming_the_hessian():
    size = curvature.DENSE + 1
    x, y = RNG.normal(size=(600, size)).astype(np.float32), RNG.normal(size=600).astype(np.float32)
    found = jax.grad(lambda y: ji.minimize(ridge, np.zeros(size), x, y, 0.1).params.sum())(y)
    assert_close(found, jax.grad(lambda y: ridge_solution(x, y, 0.1).sum())(y), 1e-3)


def test_float64_gets_its_digits_and_tol_zero_takes_every_step(x64):
    x, y = X.astype(float), Y.astype(float)
    fit = ji.minimize(ridge, np.zeros(3), x, y, 0.1, tol=0, max_iters=40)
    assert fit.num_iters == 40 and not fit.converged
    assert_close(fit.params, ridge_solution(x, y, 0.1), 1e-9)
    assert jax.eval_shape(lambda: ji.minimize(ridge, ZERO, X, Y, 0.1)).params.dtype == np.float32


def test_a_second_fit_traces_nothing_and_static_arguments_stay_so():
    calls = []

    def loss(params, x, kind, size):
        calls.append(kind)
        return ((params["w"] - x[:size].mean(0)) ** 2).sum()

    ji.minimize(loss, {"w": ZERO}, X, "mean", 5)
    calls.clear()
    assert_close(ji.minimize(loss, {"w": ZERO + 1}, X + 1, "mean", 5).params["w"], X[:5].mean(0) + 1, 1e-5)
    assert not calls


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ji.minimize(lambda w: w**2, ZERO), r"must return a scalar, but returned shape \(3,\)"),
        (lambda: ji.minimize(lambda w: (w.sum(), w), ZERO), "returned a tuple"),
        (
            lambda: ji.minimize(one_of_many, np.array([-1.0]), np.int32(0)),
            "finite at the starting params, but it is nan",
        ),
        (lambda: ji.minimize(jnp.linalg.norm, ZERO), "the gradient of loss_fn must be finite"),
        (lambda: ji.minimize(gaussian_loss, Gaussian(ZERO, np.eye(3)), X, frozen=("men",)), "'men'.*mean, cov"),
        (lambda: ji.minimize(ZERO, ridge), "loss_fn must be a function"),
        (lambda: ji.minimize(ridge, ZERO, X, Y, 0.1, batch_size=5), "needs an optimizer"),
        (lambda: ji.minimize(ridge, ZERO, X, Y, ZERO, optimizer=optax.sgd(1), batch_size=5, key=KEY), "first axis"),
        (lambda: ji.minimize(ridge, ZERO, X.astype(float) + 1e9, Y, 0.1), "float32 would erase"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
