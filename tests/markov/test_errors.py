"""Bad input is named."""

import jax
import numpy as np
import pytest

from jaxinfer import markov
from tests.support import KEY

CHAIN = markov.Params([0.6, 0.4], [[0.9, 0.1], [0.3, 0.7]])


@pytest.mark.parametrize("verb", [markov.log_prob, markov.perplexity, markov.next_probs, None])
@pytest.mark.parametrize(
    ("symbols", "lengths", "message"),
    [
        ([0, 2], None, r"from 0 to 1, but holds 2 at \[1\]"),
        ([0, 2**32], None, "from 0 to 1, but holds 4294967296"),
        ([0, 0.5], None, "whole numbers"),
        ([0, -1], None, "no missing values"),
        ([0, np.nan], None, "no missing values"),
        ([0, np.inf], None, "infinite"),
        (["a", "b"], None, "real numbers"),
        ([[0, 1], [0]], None, "jaxinfer.pad"),
        ([[[0]]], None, r"shape \(T,\) or \(B, T\)"),
        ([[0, 1]], [3], "lengths must be from 0 to the 2 steps"),
        ([[0, 1]], [1, 1], r"lengths must have shape \(1,\)"),
    ],
)
def test_bad_symbols_are_named(verb, symbols, lengths, message):
    with pytest.raises(ValueError, match=message):
        verb(CHAIN, symbols, lengths=lengths) if verb else markov.fit(symbols, 2, lengths=lengths)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"transition_matrix": [[0.9, 0.3], [0.1, 0.7]]}, "transition_matrix .* given by columns: transpose it"),
        ({"transition_matrix": [[0.9, 0.3], [0.3, 0.7]]}, "row 0 sums to 1.2"),
        ({"transition_matrix": np.full((4, 2), 0.5)}, r"transition_matrix must have shape \(2, 2\), but got \(4, 2\)"),
        ({"transition_matrix": None}, "transition_matrix must hold real numbers"),
        ({"initial_probs": [1.5, -0.5]}, "initial_probs .* holds -0.5"),
        ({"initial_probs": [[0.5, 0.5]]}, "batch parameters with jax.vmap"),
        ({"start_matrix": np.eye(2)}, r"start_matrix must have shape \(0, 2\)"),
    ],
)
def test_bad_parameters_are_named(fields, message):
    for verb in (lambda p: markov.log_prob(p, [0]), lambda p: markov.sample(KEY, p, 2), markov.stationary_distribution):
        with pytest.raises(ValueError, match=message):
            verb(CHAIN.replace(**fields))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: markov.fit([], 2), "symbols must not be empty"),
        (lambda: markov.fit([0], 0), "num_symbols must be an integer of at least 1"),
        (lambda: markov.fit([0], 2**40), "num_symbols must be less than"),
        (lambda: markov.fit([0], 2, order=-1), "order must be an integer of at least 0"),
        (lambda: markov.fit([0], 2, pseudocount=-1), "pseudocount must be non-negative"),
        (lambda: markov.fit([0], 2, pseudocount=np.inf), "pseudocount must be finite"),
        (lambda: markov.fit([0], 2, pseudocount=None), "pseudocount must hold real numbers"),
        (lambda: markov.fit([0], 2, pseudocount=[1, 1]), r"pseudocount must have shape \(\)"),
        (lambda: markov.fit([0], 2, start="last"), "start must be one of 'pooled', 'first'"),
        (lambda: markov.fit([0], 2, sparse="yes"), "sparse must be True, False or None"),
        (lambda: markov.fit([0], 50_000, order=2, sparse=False), r"50000\*\*3 entries"),
        (lambda: jax.jit(lambda order: markov.fit([0], 2, order=order))(1), "it is static"),
        (lambda: jax.jit(markov.log_prob)(CHAIN, np.zeros((1, 1, 1), int)), "symbols must have shape"),
        (lambda: markov.log_prob((CHAIN, 0), [0]), "params must be a markov.Params"),
        (lambda: markov.perplexity(CHAIN, []), "symbols must not be empty"),
        (lambda: markov.sample(0, CHAIN, 2), "key must be one random key"),
        (lambda: markov.sample(KEY, CHAIN, 0), "num_steps must be an integer"),
        (lambda: markov.stationary_distribution(CHAIN, joint="yes"), "joint must be True or False"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
