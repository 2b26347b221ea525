"""Filtering a stream chunk by chunk equals filtering it whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import hmm, lgssm
from tests.calls import GAPPY, HMM, LENGTHS, LGSSM, SERIES
from tests.support import assert_close

MODELS = pytest.mark.parametrize(("model", "params"), [(lgssm, LGSSM), (hmm, HMM)], ids=["lgssm", "hmm"])


def streamed(model, params, y, size):
    belief, results = model.initial_belief(params), []
    for start in range(0, len(y), size):
        belief, result = model.filter_chunk(params, belief, y[start : start + size])
        results.append(result)
    *steps, totals = zip(*results, strict=True)
    return type(result)(*map(jnp.concatenate, steps), sum(totals))


@MODELS
def test_values_and_gradients_equal_those_of_the_whole(model, params):
    y = GAPPY[0, :36]
    assert_close(streamed(model, params, y, 12), model.filter(params, y), 1e-5)
    gradient = jax.grad(lambda p: streamed(model, p, y, 12).log_likelihood)(params)
    assert_close(gradient, jax.grad(model.log_likelihood)(params, y), 1e-4)


@MODELS
def test_each_sequence_of_a_batch_goes_on_from_its_own_end(model, params):
    lengths = np.append([0], LENGTHS[1:] - 10)
    belief, first = model.filter_chunk(params, model.initial_belief(params), GAPPY, lengths=lengths)
    assert_close(first, model.filter(params, GAPPY, lengths=lengths), 1e-5)
    rest = np.stack([y[n : n + 10] for y, n in zip(GAPPY, lengths, strict=True)])
    total = first.log_likelihood + model.filter_chunk(params, belief, rest)[1].log_likelihood
    assert_close(total, model.filter(params, GAPPY, lengths=lengths + 10).log_likelihood, 1e-5)


def test_the_last_input_and_transition_of_a_chunk_lead_into_the_next():
    scales = np.linspace(0.5, 1, 8, dtype=np.float32)[:, None, None]
    y, inputs = SERIES[0, :8], SERIES[1, :8]

    def during(steps):
        return LGSSM.replace(
            transition_matrix=scales[steps] * LGSSM.transition_matrix, transition_input_matrix=np.eye(2)
        )

    belief = lgssm.initial_belief(LGSSM)
    for steps in (slice(4), slice(4, 8)):
        belief, result = lgssm.filter_chunk(during(steps), belief, y[steps], inputs=inputs[steps])
    assert_close(result.means, lgssm.filter(during(slice(8)), y, inputs=inputs).means[4:], 1e-5)
    with pytest.raises(ValueError, match="the last entry leads to the next chunk"):
        lgssm.filter_chunk(during(slice(3)), belief, y[:4], inputs=inputs[:4])


def test_a_precise_direction_survives_beside_a_vague_one():
    params = lgssm.structural(observation_variance=1e-6, level_variance=1e-8, slope_variance=1e-8)
    params = params.replace(initial_cov=np.float32(1e8 * np.eye(2)))
    y = np.float32(0.5 + 1e-3 * SERIES[0, :6, 0])
    np.testing.assert_allclose(streamed(lgssm, params, y, 1).covs[2:], lgssm.filter(params, y).covs[2:], rtol=1e-3)


def test_a_state_far_below_the_range_of_floats_comes_back():
    params = hmm.Params([0.5, 0.5], np.eye(2), hmm.Precomputed())
    y = np.float32([[0, -3000.25]] * 20 + [[-3000.25, 0]] * 20)
    np.testing.assert_allclose(streamed(hmm, params, y, 10).probs[-1], [0.5, 0.5], atol=1e-4)
