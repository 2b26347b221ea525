"""A fit to chunks is the fit to the same data in memory, which the other suites hold to independent oracles."""

import json
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxinfer as ji
from jaxinfer import Chunks, bayesian_regression, gmm, hmm, kmeans, lgssm, linear_regression, markov, pca
from jaxinfer._streams import sequences
from jaxinfer.distributions import Categorical, DiagonalGaussian, Poisson
from tests import calls
from tests.calls import FEW, GAPPY, GMM, HMM, LENGTHS, LGSSM, SERIES, SYMBOLS, WEIGHTS, X, Y, floats
from tests.support import KEY, assert_close

ROW_CUTS, SEQUENCE_CUTS = [300, 300, 570, 800], [5, 9]


def cut(places, *arrays):
    return Chunks(list(zip(*(np.split(x, places) for x in arrays), strict=True)))


@pytest.mark.parametrize(
    ("fit", "y", "options"),
    [
        (linear_regression.fit, Y, {}),
        (linear_regression.fit, Y, {"intercept": False}),
        (linear_regression.fit, np.stack([Y, -Y], 1), {"prior_precision": 50.0, "noise_variance": [1.0, 9.0]}),
        (bayesian_regression.fit, Y, {}),
    ],
)
def test_a_regression_equals_that_in_memory(fit, y, options):
    def outcome(result):
        return result.params.weights, result.params.intercept + 1, result.params.noise_variance, result.loss

    expected = outcome(fit(X, y, sample_weight=WEIGHTS, **options))
    assert_close(outcome(fit(cut(ROW_CUTS, X, y, WEIGHTS), **options)), expected, 5e-5)


@pytest.mark.parametrize("name", ["linreg_collinear_columns", "linreg_timestamp_feature"])
def test_hard_regressions_keep_their_known_answers(name):
    case = json.loads((Path(__file__).parents[1] / "regression" / "cases" / f"{name}.json").read_text())
    x, y, x_test = (np.array(case["inputs"][field]) for field in ("x", "y", "x_test"))
    params = linear_regression.fit(cut([len(x) // 2], x, y)).params
    got = {"weights": params.weights, "predictions": linear_regression.predict(params, x_test)}
    for field, expected in case["expected"].items():
        np.testing.assert_allclose(got[field], expected, **case["tolerance"][field])


def test_many_sorted_chunks_far_from_zero_lose_no_digits():
    order = np.argsort(X[:1000, 0])
    x, y = X[order] + np.float32(1e5), Y[order] + np.float32(1e6)
    centered = np.float64(x) - np.float64(x).mean(0)
    chunks = cut(100, x, y)
    assert_close(linear_regression.fit(chunks).params.weights, np.linalg.lstsq(centered, y - 1e6)[0], 1e-5)
    variances = np.linalg.eigvalsh(centered.T @ centered / len(x))[::-1]
    np.testing.assert_allclose(pca.fit(cut(100, x), 3).params.explained_variance, variances, rtol=1e-4)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_indicators_a_constant_and_a_copy_get_the_weights_of_least_norm(is_sorted):
    rng = np.random.default_rng(0)
    groups, z = rng.integers(0, 4, 50_000), rng.normal(size=50_000)
    groups = np.sort(groups) if is_sorted else groups
    x = np.float32(np.column_stack([np.eye(4)[groups], z, np.full(len(z), 7.3), 3 * z + 1000]))
    weights = linear_regression.fit(cut(50, x, np.float32(groups + z))).params.weights
    np.testing.assert_allclose(weights, [-1.5, -0.5, 0.5, 1.5, 0.1, 0, 0.3], atol=1e-4)


def test_pca_equals_that_in_memory():
    assert_close(pca.fit(cut(ROW_CUTS, X, WEIGHTS), 2), pca.fit(X, 2, sample_weight=WEIGHTS), 2e-5)


def test_lloyds_steps_equal_those_in_memory_and_refill_an_empty_cluster():
    start = kmeans.Params(np.float32([X[0], X[1], [1e3] * 3]))
    expected = kmeans.fit_em(start, X, sample_weight=WEIGHTS, **FEW)
    assert np.abs(expected.params.centers).max() < 100
    assert_close(kmeans.fit_em(start, cut(ROW_CUTS, X, WEIGHTS), **FEW), expected, 1e-5)


def test_mixture_steps_equal_those_in_memory_with_gaps_in_one_chunk():
    x = X.copy()
    x[900::7, 1] = np.nan
    assert_close(gmm.fit_em(GMM, cut(ROW_CUTS, x), **FEW), gmm.fit_em(GMM, x, **FEW), 2e-5)


@pytest.mark.parametrize("model", [kmeans, gmm])
def test_a_search_finds_a_rare_cluster_at_the_end_of_a_long_stream(model):
    rng = np.random.default_rng(0)
    centers = np.array([0.0, 20.0, 2000.0])
    x = np.float32(np.repeat(centers, [30_000, 9_980, 20]) + rng.normal(size=40_000))
    params = model.fit(KEY, cut(8, x), 3, num_restarts=4).params
    means = [part.mean(dtype=float) for part in np.split(x, [30_000, 39_980])]
    np.testing.assert_allclose(jax.tree.leaves(params)[model is gmm][:, 0], means, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("emission", "y"),
    [
        (HMM.emission.replace(mean=HMM.emission.mean + 1000), GAPPY + 1000),
        (floats(DiagonalGaussian, HMM.emission.mean, np.ones((2, 2))), GAPPY),
        (floats(Categorical, calls.CHAIN.transition_matrix[:2]), SYMBOLS),
        (floats(Poisson, [[1], [2]]), SYMBOLS[..., None]),
    ],
    ids=["gaussian", "diagonal", "categorical", "poisson"],
)
def test_baum_welch_equals_that_in_memory(emission, y):
    start, options = HMM.replace(emission=emission), FEW | {"pseudocount": 0.5}
    expected = hmm.fit_em(start, y, lengths=LENGTHS, **options)
    assert_close(hmm.fit_em(start, cut(SEQUENCE_CUTS, y, LENGTHS), **options), expected, 1e-4)


def test_state_space_em_equals_that_in_memory_on_chunks_of_their_own_lengths():
    inputs, column = np.float32(np.cos(SERIES[..., :1] + 2)), np.zeros((2, 1), np.float32)
    start = LGSSM.replace(emission_offset=column[:, 0], transition_input_matrix=column)
    expected = lgssm.fit_em(start, GAPPY, lengths=LENGTHS, inputs=inputs, **FEW)
    parts = cut(SEQUENCE_CUTS, GAPPY, LENGTHS, inputs)
    chunks = Chunks([{"y": y[:, : n.max()], "lengths": n, "inputs": u[:, : n.max()]} for y, n, u in parts])
    assert_close(lgssm.fit_em(start, chunks, **FEW), expected, 1e-4)


@pytest.mark.parametrize("model", [hmm, lgssm])
def test_a_search_on_a_sample_of_the_sequences_reaches_the_same_optimum(model, monkeypatch):
    monkeypatch.setattr(sequences, "STEPS", 6 * SERIES.shape[1])
    size, options = 2 if model is hmm else 1, {"num_restarts": 2, "tol": 1e-5}
    expected = model.fit(KEY, SERIES, size, **options).loss
    assert_close(model.fit(KEY, cut(2, SERIES), size, **options).loss, expected, 1e-3)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("start", ["pooled", "first"])
@given(places=st.lists(st.integers(1, 30), max_size=3).map(sorted))
def test_n_grams_cross_the_pieces_of_one_sequence(sparse, start, places):
    symbols, options = SYMBOLS[0], {"order": 2, "pseudocount": 0.5, "start": start, "sparse": sparse}
    expected = markov.fit(symbols, 3, **options)
    assert_close(markov.fit(cut([1, *places], symbols), 3, **options), expected, 1e-6)


@pytest.mark.parametrize("sparse", [False, True])
def test_n_grams_of_batches_equal_those_in_memory(sparse):
    lengths, options = np.append([0, 1], LENGTHS[2:]), {"order": 2, "start": "first", "sparse": sparse}
    expected = markov.fit(SYMBOLS, 3, lengths=lengths, **options)
    assert_close(markov.fit(cut(SEQUENCE_CUTS, SYMBOLS, lengths), 3, **options), expected, 1e-6)


def test_memory_is_set_by_the_chunk_and_a_source_may_reuse_its_buffer():
    def peak(count):
        def read():
            rng, buffer = np.random.default_rng(0), np.empty((10_000, 3), np.float32)
            for _ in range(count):
                yield rng.standard_normal(out=buffer, dtype=np.float32)

        tracemalloc.start()
        variances = pca.fit(Chunks(read), 3).params.explained_variance
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(variances, 1, atol=6 / np.sqrt(count * 10_000))
        return size

    peak(1)
    assert peak(200) < 2 * peak(10)


def once(chunks):
    iterator = iter(chunks)
    return Chunks(lambda: iterator)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Chunks(x for x in [X]), "generator, which cannot be iterated twice"),
        (lambda: Chunks(X), "must be an iterable of chunks"),
        (lambda: pca.fit(Chunks(lambda: X), 1), "must return an iterable of chunks"),
        (lambda: pca.fit((x for x in [X]), 1), r"pass jaxinfer.Chunks\(function\)"),
        (lambda: pca.fit(Chunks([]), 1), "is empty"),
        (lambda: pca.fit(Chunks([X[:0]]), 1), "is empty"),
        (lambda: kmeans.fit_em(calls.CENTERS, once([X])), "cannot be iterated twice"),
        (lambda: kmeans.fit_em(calls.CENTERS, once([X, X, X])), "cannot be iterated twice"),
        (lambda: pca.fit(Chunks([X, X[:, :2]]), 1), r"chunk 1: x has shape \(1048, 2\), but had \(1048, 3\)"),
        (lambda: gmm.fit_em(GMM, Chunks([X[:, :2]])), r"chunk 0: x must have shape \(N, 3\)"),
        (lambda: linear_regression.fit(Chunks([(X, Y[1:])])), "chunk 0: y must have leading axes"),
        (lambda: linear_regression.fit(Chunks([(X, Y), X])), r"chunk 1: it holds \(x\)"),
        (lambda: linear_regression.fit(Chunks([X])), "have no y"),
        (lambda: linear_regression.fit(Chunks([X]), Y), "y must come in the chunks"),
        (lambda: linear_regression.fit(Chunks([(X, Y), (X, Y * np.nan)])), "chunk 1: y is NaN at row 0"),
        (lambda: kmeans.fit_em(calls.CENTERS, Chunks([X, X * np.inf])), "chunk 1: x must be finite"),
        (lambda: kmeans.fit(KEY, Chunks([X, X * np.nan]), 2), "x is NaN at row 1048"),
        (lambda: pca.fit(Chunks([{"x": X, "weights": Y}]), 1), r"may hold only \(x, sample_weight\)"),
        (lambda: hmm.fit_em(HMM, Chunks([SERIES[0]])), "a batch of whole sequences"),
        (lambda: hmm.fit(KEY, Chunks([SYMBOLS]), 2, emission="categorical"), "num_symbols must be given"),
        (lambda: markov.fit(Chunks([SYMBOLS, SYMBOLS + 1]), 3), "chunk 1: symbols must hold symbols"),
        (lambda: ji.logistic_regression.fit(Chunks([(X, Y)]), Y), "takes no Chunks"),
        (lambda: jax.jit(lambda p: kmeans.fit_em(p, Chunks([X])))(calls.CENTERS), "cannot be under jit"),
    ],
)
def test_a_bad_source_is_an_error_that_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
