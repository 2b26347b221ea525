"""A plain call is compiled once, with its checks inside."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import _inputs, constraints
from tests.calls import AR, CALLS, CHAIN, HMM, LGSSM, SERIES, X, Y
from tests.support import KEY, assert_close
from tests.test_input_contract import one_table

# These take a function or sequences, return to Python between steps, or meet gaps for which they are not compiled.
IN_PYTHON = r"fit|score_matching|minimize|laplace|unconstrain|pad|next_probs|marginal$|condition|^ar.(log|forecast)"


@pytest.fixture
def work(caplog, monkeypatch):
    """Runs a function, and gives what it traced or compiled, and how many arguments it checked in Python."""

    def of(function, *args):
        checked, as_array = [], _inputs.as_array
        monkeypatch.setattr(_inputs, "as_array", lambda *args: checked.extend({args[0]} - {"data"}) or as_array(*args))
        caplog.clear()
        with jax.log_compiles():
            function(*args)
        return [record.getMessage() for record in caplog.records], len(checked)

    return of


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_with_other_values_traces_nothing(name, work):
    function, data = one_table(name)
    function(*data)
    traces, checks = work(function, *(x[::-1].copy() if x.ndim else x for x in data))
    if name in ("minimize", "laplace", "score_matching.fit"):  # these look up what the user's functions capture
        traces = [message for message in traces if not message.startswith("Finished tracing")]
    assert not traces
    assert not checks or re.search(IN_PYTHON, name)


def test_closed_forms_and_numpy_defaults_are_checked_in_the_program(work):
    for call in (
        lambda: ji.linear_regression.fit(np.float64(X), np.float64(Y)),
        lambda: ji.linear_regression.fit(X * np.float32([1, 0, 1]), Y),
        lambda: ji.pca.fit(X.tolist(), 2),
        lambda: ji.ar.forecast(AR, SERIES, 2, lengths=np.full(len(SERIES), 9)),
        lambda: ji.markov.log_prob(CHAIN, np.array([0, 2, 1])),
        lambda: ji.distributions.marginal(HMM.emission, (1,)),
    ):
        call()
        assert work(call) == ([], 0)


def test_whole_numbers_that_are_data_share_a_program(work):
    varying = HMM.replace(transition_matrix=np.stack([HMM.transition_matrix, np.eye(2, dtype=np.float32)]))
    belief = ji.hmm.advance(varying, ji.hmm.initial_belief(varying), step=0)
    assert work(lambda: ji.hmm.advance(varying, belief, step=1)) == ([], 0)
    with pytest.raises(ValueError, match="step must be under the 2 entries"):
        ji.hmm.advance(varying, belief, step=2)
    with pytest.raises(ValueError, match="step must be an integer"):
        ji.hmm.advance(varying, belief, step=True)


def test_a_compiled_call_still_refuses_what_only_looks_like_its_arguments():
    ji.markov.sample(KEY, CHAIN, 1)
    for equal in (1.0, True):
        with pytest.raises(ValueError, match="num_steps must be an integer"):
            ji.markov.sample(KEY, CHAIN, equal)
    ji.markov.log_prob(CHAIN, np.array([0, 2, 1]))
    with pytest.raises(ValueError, match="holds 4294967297"):
        ji.markov.log_prob(CHAIN, np.array([0, 2, 2**32 + 1]))


def test_parameters_that_change_in_place_are_checked_again():
    params = LGSSM.replace(emission_cov=LGSSM.emission_cov.copy())
    ji.lgssm.log_prob(params, SERIES[0])
    params.emission_cov[0, 1] = 0.5
    with pytest.raises(ValueError, match="emission_cov must be symmetric"):
        ji.lgssm.log_prob(params, SERIES[0])


def test_wide_features_far_from_zero_keep_their_digits():
    x = np.float64(X)
    near, far = (ji.linear_regression.fit(x + shift, np.float64(Y)).params for shift in (0, 1e6))
    assert_close(far.weights, near.weights, 1e-5)
    law = ji.bayesian_regression.fit(x + np.array([1e6, 0, 0]), np.float64(Y)).params
    row = x[0] + np.array([1e6, 0, 0])
    assert_close(
        ji.bayesian_regression.update(law, row, 90.0), ji.bayesian_regression.update(law, row[None], [90.0]), 0
    )
    assert_close(ji.linear_regression.predict(far, x + 1e6), ji.linear_regression.predict(near, x), 1e-5)


@given(st.integers(0, 2**16), st.integers(0, 4), st.sampled_from([0, 1e-6, 1e-5, 1e-4, 1e-2, 0.1]))
def test_a_screen_passes_valid_values_and_none_with_a_fault(seed, rank, noise):
    rng = np.random.default_rng(seed)
    root, units = rng.normal(size=(4, rank)), 10 ** rng.uniform(-6, 6, 4)
    cov = (root @ root.T + noise * rng.normal(size=(4, 4))) * units * units[:, None]
    probs = rng.dirichlet([1] * 4) + noise * rng.normal(size=4)
    for constraint, value in ((constraints.positive_semidefinite, cov), (constraints.simplex, probs)):
        passes = bool(jax.jit(constraint.screen)(np.float32(value)).all())
        assert passes or noise > 0
        assert not passes or constraint.fault(np.float32(value)) is None
