"""Fits, scores, predictions and draws, against counting in plain Python."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer import Fit, markov
from tests.markov.oracles import Counted, unpad
from tests.markov.support import quick_jit
from tests.support import KEY, assert_close, cast

SIZE, SHAPE = 3, (4, 12)
LENGTHS = np.array([12, 1, 0, 7])
WEATHER = markov.Params(np.float32([0.6, 0.4]), np.float32([[0.9, 0.1], [0.3, 0.7]]))
storage = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


def text(seed, symbols=SIZE):
    return np.random.default_rng(seed).choice(symbols, SHAPE).astype(np.int32)


def fitted(sparse, pseudocount=0.5):
    params = markov.fit(text(0), SIZE, order=2, pseudocount=pseudocount, lengths=LENGTHS, sparse=sparse).params
    return params, Counted(unpad(text(0), LENGTHS), SIZE, 2, pseudocount)


@pytest.mark.parametrize(
    ("order", "sparse", "start"),
    [(0, None, "pooled"), (1, None, "first"), (2, False, "pooled"), (2, True, "pooled"), (2, True, "first")],
)
@given(
    seed=st.integers(0, 999),
    lengths=st.lists(st.integers(0, SHAPE[1]), min_size=SHAPE[0], max_size=SHAPE[0]),
    pseudocount=st.sampled_from([0.0, 1e-3, 1.0, 50.0]),
)
def test_a_fit_agrees_with_plain_counting(order, sparse, start, seed, lengths, pseudocount):
    train, test, lengths = text(seed), text(seed + 1), np.array(lengths)
    padded = np.where(np.arange(SHAPE[1]) < lengths[:, None], train, [[-1], [99], [np.nan], [0.5]])
    fit = markov.fit(padded, SIZE, order=order, pseudocount=pseudocount, lengths=lengths, start=start, sparse=sparse)
    oracle = Counted(unpad(train, lengths), SIZE, order, pseudocount, start)
    loss = oracle.penalty() - sum(map(oracle.log_prob, unpad(train, lengths)))
    np.testing.assert_allclose(fit.loss, loss, rtol=1e-5, atol=1e-5)
    assert isinstance(fit, Fit) and fit.converged and fit.num_iters == 1 and fit.loss_history.tolist() == [fit.loss]
    held_out = unpad(test, lengths)
    assert_close(markov.log_prob(fit.params, test, lengths=lengths), np.array([*map(oracle.log_prob, held_out)]), 1e-6)
    assert_close(
        markov.next_probs(fit.params, test, lengths=lengths), np.array([*map(oracle.next_probs, held_out)]), 1e-6
    )


@pytest.mark.parametrize(("size", "order", "start"), [(50_000, 2, "pooled"), (70_000, 5, "first"), (2, 70, "pooled")])
def test_n_grams_that_fit_no_integer_stay_distinct(size, order, start):
    rng = np.random.default_rng(0)
    phrase = rng.choice([0, size - 1, size // 2, 2**15 % size], 90)
    train, test = (np.where(rng.random((6, 90)) < 0.02, rng.integers(size, size=(6, 90)), phrase) for _ in range(2))
    params = quick_jit(lambda a: markov.fit(train, size, order=order, pseudocount=a, start=start).params)(1e-4)
    oracle = Counted(train.tolist(), size, order, 1e-4, start)
    assert_close(quick_jit(markov.log_prob)(params, test), np.array([*map(oracle.log_prob, test.tolist())]), 1e-6)
    assert sum(x.size for x in jax.tree.leaves(params)) < 8 * (size + order * train.size)
    assert markov.num_params(params) == size ** (order + 1) - 1


def test_an_order_beyond_every_sequence_leaves_only_short_contexts():
    score = quick_jit(lambda: markov.log_prob(markov.fit([1, 0, 1], 2, order=40).params, [1, 0, 1]))()
    np.testing.assert_allclose(score, np.log(2 / 3), rtol=1e-6)


def test_a_long_text_keeps_its_counts_sums_and_gradients():
    y = np.zeros(2**24 + 2**20, np.int32)
    y[::1000] = 1
    counts = np.bincount(2 * y[:-1] + y[1:], minlength=4).reshape(2, 2)
    np.testing.assert_allclose(markov.fit(y, 2).params.transition_matrix, counts / counts.sum(1)[:, None], rtol=3e-7)
    value, gradient = jax.jit(jax.value_and_grad(markov.log_likelihood))(WEATHER, y)
    matrix = WEATHER.transition_matrix.astype(float)
    np.testing.assert_allclose(value, np.log(0.4) + (counts * np.log(matrix)).sum(), rtol=1e-6)
    np.testing.assert_allclose(gradient.transition_matrix, counts / matrix, rtol=1e-6)


@pytest.mark.parametrize("with_starts", [False, True])
def test_a_chain_written_by_hand_is_a_joint_law(with_starts):
    rng = np.random.default_rng(0)
    initial, matrix, starts = (rng.dirichlet([1, 1], shape) for shape in ((), (2, 2, 2), 6))
    params = markov.Params(initial.tolist(), matrix, starts if with_starts else None)
    sequences = np.array([*itertools.product(range(2), repeat=5)])
    a, b, c, d, e = sequences.T
    heads = starts[a, b] * starts[2 + 2 * a + b, c] if with_starts else initial[b] * initial[c]
    expected = initial[a] * heads * matrix[a, b, c, d] * matrix[b, c, d, e]
    np.testing.assert_allclose(np.exp(markov.log_prob(params, sequences)), expected, rtol=1e-5)
    assert (params.order, params.num_symbols, markov.num_params(params)) == (3, 2, 15 if with_starts else 9)


@storage
def test_draws_have_the_probabilities_that_they_score(sparse):
    count, sequences = 10_000, [*itertools.product(range(SIZE), repeat=4)]
    sample = quick_jit(lambda params: markov.sample(KEY, params, 4, num_sequences=count))
    for pseudocount in (0.0, 0.5):
        params, oracle = fitted(sparse, pseudocount)
        draws = np.asarray(sample(params))
        found = np.bincount(draws @ SIZE ** np.arange(3, -1, -1), minlength=SIZE**4)
        expected = count * np.exp([*map(oracle.log_prob, sequences)])
        assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected)).all()


def test_draws_reach_every_entry_of_a_wide_context():
    followers = np.arange(1, 400).repeat(1 + np.arange(1, 400) // 100)
    y = np.stack([0 * followers, followers], 1).ravel()
    draws = np.asarray(quick_jit(lambda: markov.sample(KEY, markov.fit(y, 400, sparse=True).params, 20_000))())
    after = draws[1:][draws[:-1] == 0]
    assert after.min() > 0 and len(after) >= 9_999
    np.testing.assert_allclose(
        np.bincount(after // 50) / len(after), np.bincount(followers // 50) / len(followers), atol=0.015
    )


def test_the_likelihood_and_perplexity_pool_the_sequences():
    params, oracle = fitted(False)
    total = sum(map(oracle.log_prob, unpad(text(1), LENGTHS)))
    np.testing.assert_allclose(markov.log_likelihood(params, text(1), lengths=LENGTHS), total, rtol=1e-6)
    np.testing.assert_allclose(markov.perplexity(params, text(1), lengths=LENGTHS), np.exp(-total / 20), rtol=1e-6)


def test_a_context_may_be_empty_or_one_symbol():
    assert markov.log_likelihood(WEATHER, []) == 0
    np.testing.assert_array_equal(markov.next_probs(WEATHER, []), WEATHER.initial_probs)
    np.testing.assert_array_equal(markov.next_probs(WEATHER, 1), WEATHER.transition_matrix[1])


@pytest.mark.parametrize("convert", [jax.device_put, np.ndarray.tolist, pd.Series, np.uint8, np.bool_, np.float16])
def test_any_numeric_container_gives_the_same_result(convert):
    result = markov.log_prob(WEATHER, convert(np.array([0, 1, 1, 0])))
    assert result.dtype == np.float32 and result.shape == ()
    np.testing.assert_allclose(result, np.log(0.6 * 0.1 * 0.7 * 0.3), rtol=1e-6)


@storage
def test_fits_compose_with_jit_vmap_and_grad_and_give_nan_for_bad_values(sparse):
    def held_out(pseudocount, train, lengths):
        fit = markov.fit(train, SIZE, order=2, pseudocount=pseudocount, lengths=lengths, sparse=sparse)
        return markov.log_likelihood(fit.params, text(1)), fit

    def expected(pseudocount):
        return sum(map(Counted(unpad(text(0), LENGTHS), SIZE, 2, pseudocount).log_prob, text(1).tolist()))

    pseudocounts, train, lengths = np.float32([0.5, -1, 1, 1, 1]), np.stack([text(0)] * 5), np.stack([LENGTHS] * 5)
    train[0, 2], train[2, 0, 5], train[3, 0, 5], lengths[4, 0] = -7, SIZE, -1, 13
    (values, fits), slopes = quick_jit(jax.vmap(jax.value_and_grad(held_out, has_aux=True)))(
        pseudocounts, train, lengths
    )
    np.testing.assert_allclose(values[0], expected(0.5), rtol=1e-6)
    np.testing.assert_allclose(slopes[0], (expected(0.5001) - expected(0.4999)) / 2e-4, rtol=1e-4)
    plain = markov.fit(text(0), SIZE, order=2, pseudocount=0.5, lengths=LENGTHS, sparse=sparse)
    np.testing.assert_allclose(fits.loss[0], plain.loss, rtol=1e-6)
    assert all(np.isnan(x[1:]).all() for x in jax.tree.leaves((values, slopes, fits)) if x.dtype == np.float32)
    assert fits.converged.tolist() == [True, False, False, False, False]


def test_a_traced_symbol_out_of_range_spoils_only_its_sequence():
    y = np.array([[0, 1, 9], [0, 2, 0], [-1, 0, 0]])
    verbs = (markov.log_prob, markov.next_probs)
    scores, probs = quick_jit(lambda y: [verb(WEATHER, y, lengths=[2, 3, 3]) for verb in verbs])(y)
    np.testing.assert_allclose(scores, [np.log(0.06), np.nan, np.nan], rtol=1e-6)
    np.testing.assert_allclose(probs, [[0.3, 0.7], [np.nan] * 2, [np.nan] * 2], rtol=1e-6)


@pytest.mark.parametrize("length", [3, 12], ids=["by step", "by count"])
def test_derivatives_are_counts_over_probabilities(length):
    matrix, y = np.float32([[0.75, 0.25], [1, 0]]), np.array([[0, 1, 0] * 4, [1, 0, 0] * 4])[:, :length]
    counts = np.array([np.bincount(2 * row[:-1] + row[1:], minlength=4) for row in y])

    def scores(entries):
        return markov.log_prob(WEATHER.replace(transition_matrix=entries.reshape(2, 2)), y)

    slopes, curvatures = quick_jit(lambda x: (jax.jacrev(scores)(x), jax.hessian(scores)(x)))(matrix.ravel())
    divisor = np.where(matrix > 0, matrix, 1).ravel()
    assert_close((slopes, curvatures), (counts / divisor, -(counts / divisor**2)[..., None] * np.eye(4)), 1e-6)


@storage
def test_precision_follows_the_input(sparse, x64):
    def everything(y, pseudocount):
        fit = markov.fit(y, SIZE, order=2, pseudocount=pseudocount, sparse=sparse)
        results = [verb(fit.params, y) for verb in (markov.log_prob, markov.perplexity, markov.next_probs)]
        return fit, results, markov.stationary_distribution(fit.params), markov.sample(KEY, fit.params, 3)

    for dtype in (np.float32, np.float64):
        result = jax.eval_shape(everything, cast(text(0), np.int64), dtype(1))
        assert {x.dtype for x in jax.tree.leaves(result)} == {*map(np.dtype, (dtype, np.int32, bool))}


def test_similar_data_compile_nothing(caplog):
    markov.log_prob(fitted(True)[0], text(1), lengths=LENGTHS)
    with jax.log_compiles():
        params = markov.fit(text(2), SIZE, order=2, pseudocount=2, lengths=LENGTHS[::-1], sparse=True).params
        markov.log_prob(params, text(3), lengths=LENGTHS)
    assert not caplog.records
