"""Gradients and Hessians in float32, against autodiff of the dense Gaussian in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import lgssm
from tests.lgssm import models, oracles
from tests.lgssm.oracles import in_float64
from tests.lgssm.test_inference import long_problems
from tests.support import assert_close, item, stack

VAGUE = ("vague", "vague_trend", "late_start")


@functools.cache
def gradient_of(function, **options):
    return jax.jit(jax.grad(functools.partial(function, **options), (0, 1)))


def probe(outputs):
    """A scalar that depends on every entry."""
    return sum(jnp.vdot(x, jnp.cos(jnp.arange(x.size, dtype=x.dtype))) for x in jax.tree.leaves(outputs))


@functools.cache
def probed(function):
    return gradient_of(lambda params, y: probe(function(params, y)))


@functools.cache
def hessian_of(function):
    def blocks(params, y):
        by_params, (mixed, by_data) = jax.hessian(function, (0, 1))(params, y)
        own = {name: getattr(getattr(by_params, name)[0], name) for name in models.FIELDS}
        across = by_params.transition_matrix[0].transition_cov
        return own | {"across": across, "mixed": mixed.emission_cov, "y": by_data}

    return jax.jit(blocks)


@pytest.mark.parametrize("name", models.HARD)
@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_likelihood_gradient(name, method):
    params, y = models.HARD[name]
    result = gradient_of(lgssm.log_likelihood, method=method)(params, y)
    assert_close(result, in_float64(gradient_of(oracles.log_likelihood))(params, y), 1e-4)
    for field in ("initial_cov", "transition_cov", "emission_cov"):
        np.testing.assert_array_equal(getattr(result[0], field), getattr(result[0], field).T)


@pytest.mark.parametrize("name", models.HARD)
def test_likelihood_hessian(name):
    result, expected = (
        f(*models.HARD[name])
        for f in (hessian_of(lgssm.log_likelihood), in_float64(hessian_of(oracles.log_likelihood)))
    )
    assert_close(result.pop("emission_matrix"), expected.pop("emission_matrix"), 1e-2 if name in VAGUE else 1e-4)
    assert_close(result, expected, 5e-4 if name in VAGUE else 1e-4)


@pytest.mark.parametrize("name", [name for name in models.HARD if name not in VAGUE])
@pytest.mark.parametrize("task", ["filter", "smooth"])
def test_gradient_of_every_output(name, task):
    params, y = models.HARD[name]
    assert_close(probed(getattr(lgssm, task))(params, y), in_float64(probed(getattr(oracles, task)))(params, y), 1e-4)


def test_smoother_gradient_survives_a_vague_prior():
    params, y = models.HARD["vague"]
    (result, by_data), (expected, expected_by_data) = (
        probed(lgssm.smooth)(params, y),
        in_float64(probed(oracles.smooth))(params, y),
    )
    for name in models.FIELDS[2:]:
        assert_close(getattr(result, name), getattr(expected, name), 1e-3)
    assert_close(by_data, expected_by_data, 1e-4)


@pytest.mark.parametrize("task", ["log_likelihood", "smooth"])
def test_gradient_with_inputs_time_variation_and_padding(task):
    params, y, inputs = models.everything()
    end = 31
    past = np.arange(len(y)) >= end

    def reference(params, y, inputs):
        result = getattr(oracles, task)(params, jnp.where(past[:, None], jnp.nan, y), inputs)
        return probe(result if task == "log_likelihood" else (result[0][:end], result[1][:end]))

    def ours(params, y, inputs):
        result = getattr(lgssm, task)(params, y, inputs=inputs, lengths=end)
        return probe(result if task == "log_likelihood" else (result[0][:end], result[1][:end]))

    def spoil(x, first):
        return np.concatenate([x[:first], np.full_like(x[first:], np.nan)])

    spoilt = params.replace(
        transition_matrix=spoil(params.transition_matrix, end - 1),
        transition_cov=spoil(params.transition_cov, end - 1),
        transition_input_matrix=spoil(params.transition_input_matrix, end - 1),
        emission_cov=spoil(params.emission_cov, end),
        emission_offset=spoil(params.emission_offset, end),
    )
    expected = in_float64(jax.jit(jax.grad(reference, (0, 1, 2))))(params, y, inputs)
    assert_close(jax.jit(jax.grad(ours, (0, 1, 2)))(spoilt, spoil(y, end), spoil(inputs, end)), expected, 1e-4)


def test_batched_gradients_in_either_order():
    params, y = stack([models.ordinary(seed) for seed in range(10)])
    expected = stack([in_float64(gradient_of(oracles.log_likelihood))(item(params, i), y[i])[0] for i in range(10)])
    assert_close(jax.jit(jax.vmap(jax.grad(lgssm.log_likelihood)))(params, y), expected, 1e-4)
    assert_close(jax.jit(jax.grad(lambda p: jax.vmap(lgssm.log_prob)(p, y).sum()))(params), expected, 1e-4)


def test_gradient_over_a_batch_is_the_sum():
    params, _ = models.ordinary()
    y = np.stack([models.ordinary(seed, missing=0)[1] for seed in range(10)])
    each = stack([in_float64(gradient_of(oracles.log_likelihood))(params, x)[0] for x in y])
    assert_close(gradient_of(lgssm.log_likelihood)(params, y)[0], jax.tree.map(lambda x: x.sum(0), each), 1e-4)


@pytest.mark.parametrize("name", ["settles", "stretches"])
def test_long_gradient_matches_finite_differences_of_statsmodels(name):
    params, y = long_problems()[name]
    params = params.replace(transition_cov=2 * params.transition_cov, emission_cov=params.emission_cov / 2)
    gradient = gradient_of(lgssm.log_likelihood)(params, y)[0]
    for field in models.FIELDS[2:]:
        value = getattr(params, field).astype(float)
        up, down = (oracles.statsmodels(params.replace(**{field: value * (1 + h)}), y).llf for h in (1e-5, -1e-5))
        np.testing.assert_allclose(np.vdot(getattr(gradient, field), value), (up - down) / 2e-5, rtol=1e-4)


def test_second_derivative_inside_a_scan():
    params, y = models.HARD["known_start_rank_one_noise"]

    def curvature(likelihood):
        def total(scale, params, y):
            scaled = params.replace(transition_cov=scale * params.transition_cov)
            return jax.lax.scan(lambda _, x: (None, likelihood(scaled, x)), None, y[None])[1].sum()

        return jax.jit(jax.grad(jax.grad(total)))

    expected = in_float64(curvature(oracles.log_likelihood))(1.0, params, y)
    assert_close(curvature(lgssm.log_likelihood)(1.0, params, y), expected, 1e-4)
