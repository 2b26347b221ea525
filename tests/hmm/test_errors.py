"""Bad input is named."""

import jax
import numpy as np
import pytest

from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.hmm.models import Laplace, ordinary, precomputed, varying
from tests.support import KEY

PARAMS, Y = ordinary(0)
COINS, SYMBOLS = ordinary(0, "categorical")
RATES, COUNTS = ordinary(0, "poisson")
GIVEN, TABLE = precomputed(0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"transition_matrix": PARAMS.transition_matrix.T}, "transition_matrix.*given by columns"),
        (
            {"transition_matrix": 2 * PARAMS.transition_matrix},
            "transition_matrix .* sum to one",
        ),
        ({"transition_matrix": np.eye(2)}, r"transition_matrix must have shape \(3, 3\)"),
        ({"transition_matrix": np.tile(np.eye(3), (3, 1, 1))}, "first axis is time"),
        ({"initial_probs": [1.5, -0.5, 0]}, "initial_probs"),
        ({"initial_probs": np.eye(3)}, "jax.vmap"),
        ({"emission": d.Gaussian(np.zeros((2, 2)), np.eye(2))}, "a row per state"),
        ({"emission": d.Gaussian(np.zeros((3, 2)), np.eye(2))}, r"emission.cov must have shape \(3, 2, 2\)"),
        ({"emission": d.DiagonalGaussian(np.zeros((3, 2)), -np.ones((3, 2)))}, "emission.variance"),
        ({"emission": np.ones((3, 2))}, "emission must be a distribution"),
        ({"emission": Laplace(np.zeros(2), np.ones(2))}, "must give 3 values"),
        ({"emission": Laplace(np.zeros(3), -np.ones(3))}, "emission.scale"),
    ],
)
def test_bad_parameters(fields, message):
    with pytest.raises(ValueError, match=message):
        hmm.filter(PARAMS.replace(**fields), Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hmm.filter(Y, PARAMS), "hmm.Params"),
        (lambda: hmm.filter(PARAMS, Y, method="fast"), "method"),
        (lambda: hmm.filter(PARAMS, Y, lengths=7), "lengths"),
        (lambda: hmm.filter(COINS, [0, 4]), "y.*4"),
        (lambda: hmm.filter(COINS, [0, 0.5]), "y.*0.5"),
        (lambda: hmm.filter(RATES, COUNTS + 0.5), "counts"),
        (lambda: hmm.filter(RATES, -1 - COUNTS), "counts"),
        (lambda: hmm.filter(GIVEN, np.where(TABLE > 1, np.nan, TABLE)), "NaN for all states"),
        (lambda: hmm.filter(GIVEN, TABLE[:, :2]), "must have shape"),
        (lambda: hmm.log_joint(PARAMS, [0, 1], Y), "states must have shape"),
        (lambda: hmm.log_joint(PARAMS, [3] * 6, Y), "states"),
        (lambda: hmm.sample(KEY, GIVEN, 3), "sample method"),
        (lambda: hmm.sample(PARAMS, KEY, 3), "key"),
        (lambda: hmm.forecast(varying(0, PARAMS, 6), Y, 4), "10 steps"),
        (lambda: hmm.advance(varying(0, PARAMS, 6), hmm.initial_belief(PARAMS)), "step"),
        (lambda: hmm.update(PARAMS, PARAMS.initial_probs, Y[0]), "belief"),
        (lambda: hmm.update(PARAMS, hmm.initial_belief(PARAMS), Y), "y_t must have shape"),
        (lambda: hmm.fit_em(varying(0, PARAMS, 6), Y), "must be frozen"),
        (lambda: hmm.fit_em(PARAMS, Y, pseudocount=-1), "pseudocount"),
        (lambda: hmm.fit_em(GIVEN, np.full((6, 3), -np.inf)), "impossible"),
        (lambda: hmm.fit(KEY, Y, 0), "num_states"),
        (lambda: hmm.fit(KEY, Y, 7), "at least one observed step"),
        (lambda: hmm.fit(KEY, Y, 2, emission="normal"), "diagonal_gaussian"),
        (lambda: hmm.fit(KEY, Y, 2, num_symbols=3), "num_symbols is for"),
        (lambda: jax.jit(lambda y: hmm.fit(KEY, y, 2, emission="categorical"))(SYMBOLS), "num_symbols must be given"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("function", [hmm.log_prob, lambda *args, **kw: hmm.viterbi(*args, **kw).log_joint])
def test_under_a_trace_bad_values_give_nan(function):
    traced = jax.jit(lambda params, y, n: function(params, y, lengths=n))
    assert np.isfinite(traced(COINS, SYMBOLS, 6))
    assert np.isnan(traced(COINS, np.where(np.arange(6) == 2, 4, SYMBOLS), 6))
    assert np.isnan(traced(COINS, SYMBOLS, 7))
    assert np.isnan(traced(COINS.replace(initial_probs=np.float32([1.1, -0.1, 0])), SYMBOLS, 6))
    assert np.isnan(traced(RATES, COUNTS + np.float32(0.5), 6))
