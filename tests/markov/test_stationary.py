"""Long-run laws, against exact arithmetic and plain iteration."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer import markov
from tests.markov.oracles import iterated, long_run
from tests.markov.support import quick_jit
from tests.support import assert_close


def normalized(x):
    return np.float32(x / x.sum(-1, keepdims=True))


@given(seed=st.integers(0, 9999), density=st.sampled_from([0.1, 0.25, 0.6]), decades=st.sampled_from([0, 9]))
def test_reducible_and_nearly_reducible_chains_keep_their_relative_accuracy(seed, density, decades):
    rng = np.random.default_rng(seed)
    weights = (rng.random((6, 6)) < density) * 10 ** rng.uniform(-decades, 0, (6, 6))
    weights[np.arange(6), rng.integers(6, size=6)] = 1
    start, matrix = normalized(rng.random(6)), normalized(weights)
    law = markov.stationary_distribution(markov.Params(start, matrix))
    np.testing.assert_allclose(law, long_run(start, matrix), rtol=3e-6, atol=1e-30)


def test_a_periodic_chain_gives_the_average_over_its_cycle():
    cycle = markov.Params(np.eye(6)[0], np.roll(np.eye(6), 1, 1))
    np.testing.assert_allclose(markov.stationary_distribution(cycle), 1 / 6, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_law_that_spans_more_than_float32_does_not_overflow(seed):
    matrix = np.diag(np.full(69, 2.0**-6), 1) + np.diag(np.full(69, 0.5), -1)
    matrix += np.diag(1 - matrix.sum(1))
    order = [np.arange(70), np.arange(70)[::-1], np.random.default_rng(seed).permutation(70)][seed]
    law = markov.stationary_distribution(markov.Params(np.full(70, 1 / 70), matrix[order][:, order]))
    np.testing.assert_allclose(law, 31 / 32 * 32.0**-order, rtol=1e-5, atol=1e-33)


def test_higher_orders_give_the_law_of_a_symbol_or_of_a_context():
    matrix = normalized(np.random.default_rng(0).random((3, 3, 3)))
    law = quick_jit(lambda p: markov.stationary_distribution(p, joint=True))(markov.Params(matrix[0, 0], matrix))
    assert_close(law, iterated(matrix.astype(float)), 1e-6)
    y = [0, 0, 1, 2, 0, 0, 1, 2]
    law = quick_jit(lambda: markov.stationary_distribution(markov.fit(y, 3, order=2, sparse=True).params))()
    np.testing.assert_allclose(law, [0.5, 0.25, 0.25], rtol=1e-6)
    np.testing.assert_array_equal(markov.stationary_distribution(markov.Params([1, 0], [0.25, 0.75])), [0.25, 0.75])


def test_the_derivative_is_that_of_the_closed_form():
    def first(rates):
        a, b = rates
        return markov.stationary_distribution(markov.Params([1.0, 0.0], [[1 - a, a], [b, 1 - b]]))[0]

    slope = quick_jit(jax.grad(first))
    for a, b in ((0.1, 0.3), (1e-9, 3e-9), (0.0, 0.5)):
        assert_close(slope(np.float32([a, b])), np.array([-b, a]) / (a + b) ** 2, 1e-5)


def test_a_large_sparse_chain_is_iterated_and_differentiated():
    y = np.random.default_rng(0).zipf(1.5, 3000) % 17

    def fit(pseudocount, sparse):
        return markov.fit(y, 17, order=3, pseudocount=pseudocount, sparse=sparse).params

    def expected(pseudocount):
        return iterated(np.asarray(fit(pseudocount, False).transition_matrix, float), 100).sum((0, 1))

    def first(pseudocount):
        law = markov.stationary_distribution(fit(pseudocount, True))
        return law[1], law

    slope, law = quick_jit(jax.grad(first, has_aux=True))(0.1)
    assert_close(law, expected(0.1), 1e-5)
    np.testing.assert_allclose(slope, (expected(0.101) - expected(0.099))[1] / 0.002, rtol=1e-3)


def test_a_large_dense_chain_is_iterated_unless_it_does_not_mix():
    matrix = normalized(np.random.default_rng(0).random((18,) * 4) ** 4)
    law = markov.stationary_distribution(markov.Params(np.full(18, 1 / 18), matrix))
    assert_close(law, iterated(matrix.astype(float), 100).sum((0, 1)), 1e-6)
    halves = np.arange(18) // 9
    weights = np.broadcast_to(np.where(halves[:, None] == halves, 1, 1e-9), (18,) * 4)
    with pytest.raises(ValueError, match="reducible or mixes too slowly"):
        markov.stationary_distribution(markov.Params(np.full(18, 1 / 18), normalized(weights)))


def test_a_large_vocabulary_keeps_the_accuracy_of_its_sums():
    size, y = 9000, np.random.default_rng(0).zipf(1.2, 500) % 9000
    expected, rows = np.full(size, 1 / size), np.bincount(y[:-1], minlength=size) + size * 1e-3
    for _ in range(200):
        shares = expected / rows
        expected = np.bincount(y[1:], shares[y[:-1]], size) + 1e-3 * shares.sum()
    law = quick_jit(lambda: markov.stationary_distribution(markov.fit(y, size, pseudocount=1e-3).params))()
    assert np.abs(law - expected).sum() < 1e-6
