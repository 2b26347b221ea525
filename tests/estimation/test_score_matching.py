import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import score_matching as sm
from jaxinfer.distributions import DiagonalGaussian
from tests.support import KEY, assert_close, cast, random_cov

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(3000, 3)) @ [[1, 0.5, 0], [0, 1, -1], [0, 0, 0.7]] + [5, -2, 0]).astype(np.float32)
PRECISION = np.linalg.inv(np.cov(X.T, bias=True))
START = (np.float32([4, -1, 0]), np.eye(3, dtype=np.float32))


def gaussian(params, point):
    return -(point - params[0]) @ (params[1] + params[1].T) @ (point - params[0]) / 4


def network(params, point):
    return jnp.tanh(jnp.tanh(point @ params[0] + params[1]) @ params[2]) @ params[3] - (point**2).sum() / 8


def weights(size, width, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (size, width), width, (width, width), width
    return tuple(
        (rng.normal(size=s) * k).astype(np.float32) for s, k in zip(shapes, (1, 1, width**-0.5, 0.1), strict=True)
    )


@jax.default_matmul_precision("highest")
def plain(params, x):
    def term(point):
        return jnp.trace(jax.hessian(network, 1)(params, point)) + (jax.grad(network, 1)(params, point) ** 2).sum() / 2

    return jax.vmap(term)(x).mean()


def test_the_loss_and_its_derivatives_are_those_of_the_hessians_trace():
    params, x = weights(3, 64), X[:1001] / 3

    def derivatives(loss):
        def scaled(t):
            return loss((*params[:3], t * params[3]), x)

        return jax.jit(
            lambda: (jax.value_and_grad(loss)(params, x), jax.grad(loss, 1)(params, x), jax.hessian(scaled)(1.0))
        )()

    assert_close(derivatives(lambda params, x: sm.loss(network, params, x)), derivatives(plain), 1e-4)


def test_a_density_may_capture_traced_values():
    def loss(precision):
        return sm.loss(lambda _, point: -precision * (point**2).sum() / 2, None, X)

    expected = np.float32([1, 2]) * (X**2).sum(1).mean() - 3
    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(np.float32([1, 2])), expected, 1e-5)


def test_memory_does_not_grow_with_the_rows():
    def scratch(rows):
        gradient = jax.jit(jax.grad(lambda params, x: sm.loss(network, params, x)))
        x = jax.ShapeDtypeStruct((rows, 64), np.float32)
        return gradient.lower(weights(64, 64), x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(400_000) < 400_000 * 64 * 64 * 4 / 4


@given(st.integers(0, 2**31))
def test_the_loss_is_the_fisher_divergence_plus_a_constant(seed):
    """For Gaussians both are quadratic in the point, so rows with the exact moments give the exact means."""
    rng = np.random.default_rng(seed)
    mean, precision = rng.normal(size=3), random_cov(rng, 3)
    divergence = (((X - X.mean(0)) @ PRECISION - (X - mean) @ precision) ** 2).sum(1).mean() / 2
    found = sm.loss(gaussian, (mean, precision), X) + np.trace(PRECISION) / 2
    np.testing.assert_allclose(found, divergence, rtol=1e-4)
    assert_close(sm.score(gaussian, (mean, precision), X), (mean - X) @ precision, 1e-5)


def test_the_random_losses_have_the_right_means():
    params = X.mean(0), PRECISION
    exact = -np.trace(PRECISION) / 2
    np.testing.assert_allclose(sm.sliced_loss(KEY, gaussian, params, X, num_slices=20), exact, rtol=0.02)
    std = np.float32([0.5, 1, 0.3])
    expected = exact + ((PRECISION * std) ** 2).sum() / 2 + (0.5 / std**2).sum()
    np.testing.assert_allclose(sm.denoising_loss(KEY, gaussian, params, X, noise_std=std), expected, rtol=0.08)


def test_the_hard_case():
    case = json.loads(Path(__file__).with_name("score_matching_correlated_gaussian.json").read_text())
    inputs, expected = case["inputs"], case["expected"]
    probe = np.float32(inputs["probe_mean"]), np.float32(inputs["probe_precision"])
    fit = sm.fit(gaussian, probe, inputs["x"])
    np.testing.assert_allclose(fit.params[0], expected["mean"], atol=1e-3)
    np.testing.assert_allclose(fit.params[1], expected["precision"], rtol=1e-3)
    np.testing.assert_allclose(fit.loss, expected["optimal_objective"], rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"method": "sliced"}, 0.05),
        ({"method": "denoising"}, 0.12),
        (
            {"method": "sliced", "optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 2000)), "batch_size": 128},
            0.03,
        ),
    ],
)
def test_a_gaussian_gives_its_maximum_likelihood_estimate(options, tolerance):
    assert_close(sm.fit(gaussian, START, X, key=KEY, **options).params, (X.mean(0), PRECISION), tolerance)


def test_weights_constraints_and_frozen_fields_hold():
    counts = RNG.integers(0, 3, 3000)
    start = DiagonalGaussian([5.0, 0.0, 0.0], [100.0, 1e-3, 1.0])
    fit = sm.fit(DiagonalGaussian.log_prob, start, X, sample_weight=counts, frozen="mean")
    np.testing.assert_allclose(fit.params.variance, ((X.repeat(counts, 0) - start.mean) ** 2).mean(0), rtol=1e-3)


def quadratics(point):
    return jnp.concatenate([point, -jnp.outer(point, point).ravel() / 2])


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-4, 1000), (1e4, 1000)])
def test_the_closed_form_is_right_in_any_units_with_repeated_statistics(unit, offset):
    x = (X + np.float32(offset)) * np.float32(unit)
    precision = np.linalg.inv(np.cov(x.T, bias=True))
    fit = sm.fit_exponential_family(quadratics, x)
    assert_close((fit.params[:3], fit.params[3:]), (precision @ x.mean(0, float), precision.ravel()), 2e-3)
    np.testing.assert_allclose(fit.loss, -np.trace(precision) / 2, rtol=1e-4)


def test_the_closed_form_is_differentiable(x64):
    x = X[:50].astype(float)
    found = jax.grad(lambda x: sm.fit_exponential_family(quadratics, x).params[4])(x)
    assert_close(found, jax.grad(lambda x: jnp.linalg.inv(jnp.cov(x.T, bias=True))[0, 1])(x), 1e-8)


def wells(point):
    return jnp.stack([(point**2).sum(), (point**4).sum(), point[0] * point[1]])


def double_well(params, point):
    return (params * wells(point)).sum()


def test_a_density_without_a_normaliser_is_recovered_and_sampled():
    truth = np.float32([1, -0.5, 0.6])
    x = RNG.uniform(-3, 3, (300_000, 2))
    density = np.exp(np.c_[(x**2).sum(1), (x**4).sum(1), x.prod(1)] @ truth)
    x = x[RNG.random(len(x)) * density.max() < density][:20_000]
    closed = sm.fit_exponential_family(wells, x)
    assert_close(closed.params, truth, 0.06)
    assert_close(sm.fit(double_well, np.zeros(3), x).params, closed.params, 1e-3)
    draws = sm.sample(KEY, double_well, truth, np.full((4000, 2), 8.0))
    assert_close(np.cov(draws.T), np.cov(x.T), 0.06)


def test_chains_find_a_narrow_ridge_in_mixed_units_from_afar():
    root = np.float32([[1e-3], [1], [1e3]]) * np.linalg.cholesky([[1, 0.999, 0], [0.999, 1, 0], [0, 0, 1]])
    mean = np.array([0.01, 300, 0])
    draws = sm.sample(KEY, gaussian, cast((mean, np.linalg.inv(root @ root.T)), np.float32), np.zeros((2000, 3)))
    white = np.linalg.solve(root, (draws - mean).T)
    assert abs(white.mean(1)).max() < 0.1 and abs(np.cov(white) - np.eye(3)).max() < 0.12


def test_chains_respect_a_boundary():
    draws = sm.sample(KEY, lambda _, x: jnp.where(x > 0, -x, -jnp.inf).sum(), None, np.full((4000, 2), 10.0))
    assert draws.min() > 0 and abs(draws.mean() - 1) < 0.05


def test_denoising_suits_a_kink():
    x = RNG.laplace(scale=2, size=20_000)
    fit = sm.fit(lambda rate, point: -rate * abs(point).sum(), 1.0, x, method="denoising", key=KEY)
    np.testing.assert_allclose(fit.params, 0.5, rtol=0.15)


def test_a_loss_that_runs_away_has_not_converged_and_validation_stops_it():
    for seed in range(4):
        x, held_out = np.random.default_rng(seed).normal(size=(2, 40, 2))
        start = weights(2, 16, seed)
        with pytest.warns(ji.ConvergenceWarning, match="validation_data"):
            wild = sm.fit(network, start, x)
        assert not wild.converged and wild.loss < -100
    held_out = RNG.normal(size=(2000, 2))
    fit = sm.fit(network, start, x, validation_data=held_out, optimizer=optax.adam(0.01))
    assert fit.converged and fit.num_iters < 200
    assert -1.2 < sm.loss(network, fit.params, held_out) < sm.loss(network, start, held_out) - 0.05
    np.testing.assert_allclose(fit.loss, sm.loss(network, fit.params, x), rtol=1e-5)


GAPS = np.where(np.arange(3000)[:, None] == 7, np.nan, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sm.loss(lambda _, point: -(point**2), None, X), r"must return a scalar, but returned shape \(3,\)"),
        (lambda: sm.fit(lambda p, point: -p * point**2, 1.0, X), "log_density must return a scalar"),
        (lambda: sm.loss(gaussian, START, GAPS), "x is NaN at row 7"),
        (lambda: sm.fit(gaussian, START, X, validation_data=GAPS), "validation_data is NaN at row 7"),
        (lambda: sm.fit(gaussian, START, X, validation_data=X[:, :2]), r"validation_data must have shape \(N, 3\)"),
        (lambda: sm.fit(gaussian, START, X, method="sliced"), "key must be"),
        (lambda: sm.fit(gaussian, START, X, method="hutchinson"), "method must be one of"),
        (lambda: sm.fit(gaussian, START, X, noise_std=1.0), "noise_std is for"),
        (lambda: sm.fit(lambda p, point: -(point**2).sum() / p, 0.0, X), "finite at the starting params"),
        (lambda: sm.denoising_loss(KEY, gaussian, START, X, noise_std=0.0), "noise_std must be positive"),
        (lambda: sm.fit_exponential_family(jnp.sum, X), "statistics must return a vector"),
        (lambda: sm.fit_exponential_family(quadratics, X * np.float32([1, 1, 0]) + 1), "no minimum"),
        (lambda: sm.sample(KEY, lambda _, x: jnp.log(x).sum(), None, [1.0, -1.0], num_steps=1), "not at row 1"),
        (lambda: jax.grad(lambda x: sm.fit(gaussian, START, x).loss)(X), "Pass tol=0"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
