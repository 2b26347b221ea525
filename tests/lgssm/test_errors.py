"""Errors that are particular to state-space models; `test_contract` has the common ones."""

import jax
import numpy as np
import pytest

from jaxinfer import lgssm
from tests.lgssm import models
from tests.support import KEY

PARAMS, Y = models.HARD["complete"]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"transition_matrix": np.eye(2)}, {}, r"transition_matrix must have shape \(3, 3\), but got \(2, 2\)"),
        ({"emission_matrix": np.ones((3, 2))}, {}, r"emission_matrix must have shape \(3, 3\), but got \(3, 2\)"),
        ({"emission_cov": 1.0}, {}, r"emission_cov must have shape \(2, 2\), but got \(\)"),
        ({"emission_cov": None}, {}, "emission_cov must be an array"),
        ({"initial_mean": np.zeros((5, 3))}, {}, "batch parameters with jax.vmap"),
        (
            {"transition_offset": np.zeros((7, 3))},
            {},
            r"\(39, 3\) or \(40, 3\), but got \(7, 3\); its first axis is time",
        ),
        ({"emission_offset": np.zeros((39, 2))}, {}, r"emission_offset must have shape \(40, 2\)"),
        ({"transition_matrix": np.full((3, 3), np.nan)}, {}, "transition_matrix must be finite"),
        ({"emission_cov": np.array([[1.0, 0], [0.9, 1]])}, {}, "not a Cholesky factor"),
        ({"emission_input_matrix": np.ones((2, 1))}, {}, "inputs with 1 per step are needed"),
        ({"emission_input_matrix": np.ones((2, 1))}, {"inputs": np.ones(39)}, r"inputs must have shape \(40, 1\)"),
        ({"emission_input_matrix": np.ones((2, 1))}, {"inputs": np.full(40, np.nan)}, "inputs must be finite"),
        ({}, {"inputs": np.ones(40)}, "params has no transition_input_matrix"),
        ({}, {"method": "fast"}, "method must be one of 'auto', 'sequential', 'parallel', but got 'fast'"),
        ({}, {"lengths": 41}, "lengths must be from 0 to the 40 steps"),
        ({}, {"lengths": 4.0}, "lengths must be integers"),
        ({}, {"lengths": [4, 5]}, r"lengths must have shape \(\)"),
    ],
)
def test_bad_arguments_are_named(fields, options, message):
    with pytest.raises(ValueError, match=message):
        lgssm.filter(PARAMS.replace(**fields), Y, **options)


def test_transposed_data_get_a_hint():
    with pytest.raises(ValueError, match="time is the first axis"):
        lgssm.smooth(PARAMS, Y.T)
    with pytest.raises(ValueError, match=r"a batch of scalar series is \(B, T, 1\)"):
        lgssm.smooth(lgssm.structural(observation_variance=1, level_variance=1), Y.T)


def test_an_observation_without_a_density_is_an_error():
    twins = PARAMS.replace(
        emission_matrix=PARAMS.emission_matrix[[0, 0]] * np.float32([[1], [0.3]]), emission_cov=0 * PARAMS.emission_cov
    )
    with pytest.raises(ValueError, match="has no density"):
        lgssm.filter(twins, Y, method="sequential")
    with pytest.raises(ValueError, match="has no density"):
        lgssm.fit_em(twins, Y, max_iters=30)


def test_traced_lengths_out_of_range_give_nan():
    assert np.isnan(jax.jit(lambda n: lgssm.log_prob(PARAMS, Y, lengths=n))(41))


def test_sizes_and_keys_are_checked():
    with pytest.raises(ValueError, match="num_steps must be an integer of at least 1, but got 0"):
        lgssm.forecast(PARAMS, Y, 0)
    with pytest.raises(ValueError, match="it is static"):
        jax.jit(lgssm.sample)(KEY, PARAMS, 5)
    with pytest.raises(ValueError, match="key must be one random key"):
        lgssm.sample(PARAMS, KEY, 5)
    with pytest.raises(ValueError, match="observations at two steps"):
        lgssm.fit(KEY, np.full(5, np.nan), 1)
