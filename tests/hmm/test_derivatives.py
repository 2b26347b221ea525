"""Derivatives, against closed forms in float64 and autodiff of a plain product of matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.hmm import oracles
from tests.hmm.models import FAMILIES, ordinary, precomputed, varying, with_gaps
from tests.support import assert_close, cast


@pytest.mark.parametrize("method", ["auto", "parallel"])
def test_the_gradient_is_exact_at_zeros_and_over_huge_ranges(method):
    gradient = jax.jit(jax.grad(lambda p, y: hmm.log_likelihood(p, y, method=method), (0, 1)))
    for shape, spread in (("dense", 1), ("dense", 300), ("ring", 2), ("ring", 100), ("line", 0.3), ("line", 100)):
        params, y = precomputed(0, 4, 2111, shape, spread)
        (slopes, table), (initial, pairs, probs, _) = gradient(params, y), oracles.gradient(params, y)
        assert_close(table, probs, 5e-5)
        for got, want in ((slopes.initial_probs, initial), (slopes.transition_matrix, pairs.sum(0))):
            fits = want < 1e30  # the others saturate
            np.testing.assert_allclose(got[fits], want[fits], rtol=2e-4, atol=1e-30)
            assert np.isfinite(got).all() and (got[~fits] > 1e30).all()


def test_padding_reaches_no_gradient():
    params, y = precomputed(1, length=8)
    params = varying(0, params, 8)
    params.transition_matrix[4:], y[5:] = np.nan, np.nan
    slopes, table = jax.grad(lambda p, y: hmm.log_likelihood(p, y, lengths=5), (0, 1))(params, y)
    got = slopes.initial_probs, slopes.transition_matrix[:4], table[:5]
    assert_close(got, oracles.gradient(params, y[:5])[:3], 1e-5)
    assert not (slopes.transition_matrix[4:].any() or table[5:].any())


@pytest.mark.parametrize(("family", "size"), [*((family, 2) for family in (*FAMILIES, "own")), ("gaussian", 8)])
def test_emission_gradients_agree_with_finite_differences(family, size):
    (params, y), direction = ordinary(2, family, length=20, size=size), ordinary(3, family, size=size)[0].emission
    gradient = jax.jit(jax.grad(hmm.log_likelihood))
    for data in (y, with_gaps(0, y)):

        def along(t, data=data):
            moved = jax.tree.map(lambda x, step: x + t * step, *cast((params.emission, direction), float))
            return oracles.filter(params.replace(emission=moved), data).log_likelihood

        slopes = gradient(params, data).emission
        terms = jax.tree.leaves(jax.tree.map(np.vdot, slopes, direction))
        np.testing.assert_allclose(sum(terms), (along(1e-6) - along(-1e-6)) / 2e-6, atol=2e-5 * np.abs(terms).sum())
        if family == "gaussian":
            assert_close(slopes.cov, slopes.cov.mT, 1e-6)


def plain(params, y):
    """The log-likelihood and the smoothed probabilities, as polynomials in the probabilities."""
    seen = params.emission.probs.T[y]
    ahead, behind = [params.initial_probs * seen[0]], [jnp.ones(3)]
    for t in range(1, len(y)):
        ahead.append(ahead[-1] @ params.transition_matrix * seen[t])
        behind.append(params.transition_matrix @ (seen[-t] * behind[-1]))
    return jnp.log(ahead[-1].sum()), jnp.stack(ahead) * jnp.stack(behind[::-1]) / ahead[-1].sum()


@pytest.mark.parametrize(("transform", "output"), [(jax.grad, 0), (jax.hessian, 0), (jax.jacrev, 1), (jax.jacfwd, 1)])
def test_all_derivatives_hold_at_zero_probabilities(transform, output):
    params, y = ordinary(4, "categorical", shape="line")[0], np.array([0, 1, 1, 2, 0, 2])
    params = params.replace(emission=d.Categorical(np.float32([[0.5, 0.5, 0], [0, 0.75, 0.25], [0.25, 0.25, 0.5]])))
    ours = hmm.log_likelihood if output == 0 else lambda p, y: hmm.smooth(p, y).probs
    with jax.enable_x64(True):
        expected = jax.jit(transform(lambda p: plain(p, y)[output]))(cast(params, float))
    assert_close(jax.jit(transform(ours))(params, y), expected, 2e-5)


def test_the_filter_is_differentiable_through_a_state_that_floats_would_lose():
    params, _ = precomputed(0, 2, shape="line")
    y = np.float32([[0, 0], [-200, 0], [0, -100], [0, -99]])
    step = 1e-5 * np.eye(8).reshape(8, 4, 2)
    expected = [(oracles.filter(params, y + h).probs - oracles.filter(params, y - h).probs)[-1, 0] / 2e-5 for h in step]
    assert_close(jax.grad(lambda y: hmm.filter(params, y).probs[-1, 0])(y).ravel(), np.array(expected), 1e-4)


def test_the_smoother_of_a_long_ragged_batch_is_differentiable():
    (params, y), lengths = precomputed(7, length=202), [101, 70]
    params, y = varying(0, params, 100), y.reshape(2, 101, 3)
    direction = varying(1, params, 100), np.random.default_rng(0).normal(size=y.shape)

    def along(t):
        moved, table = jax.tree.map(lambda x, step: x + t * step, *cast(((params, y), direction), float))
        results = [oracles.smooth(moved, part[:length]) for part, length in zip(table, lengths, strict=True)]
        return sum((r.probs**2).sum() + np.trace(r.transition_counts) for r in results)

    def ours(params, y):
        result = hmm.smooth(params, y, lengths=lengths)
        return (result.probs**2).sum() + jnp.trace(result.transition_counts.sum(0))

    terms = jax.tree.leaves(jax.tree.map(np.vdot, jax.jit(jax.grad(ours, (0, 1)))(params, y), direction))
    np.testing.assert_allclose(sum(terms), (along(1e-6) - along(-1e-6)) / 2e-6, atol=1e-4 * np.abs(terms).sum())


def test_a_second_derivative_holds_inside_a_scan():
    params, y = ordinary(4, "categorical")

    def curvature(likelihood):
        def total(power):
            tempered = params.replace(transition_matrix=params.transition_matrix**power)
            return jax.lax.scan(lambda _, x: (None, likelihood(tempered, x)), None, y[None])[1].sum()

        return jax.jit(jax.grad(jax.grad(total)))(1.0)

    params = jax.tree.map(jnp.asarray, params)
    assert_close(curvature(hmm.log_likelihood), curvature(lambda p, x: plain(p, x)[0]), 1e-4)


def test_per_sequence_gradients_under_vmap():
    params, y = precomputed(5, length=18)
    slopes = jax.vmap(jax.grad(hmm.log_prob), (None, 0))(params, y.reshape(3, 6, 3))
    expected = [oracles.gradient(params, part)[1].sum(0) for part in y.reshape(3, 6, 3)]
    assert_close(slopes.transition_matrix, np.array(expected), 1e-5)


def test_the_gradient_of_the_best_score_marks_the_best_path():
    params, y = precomputed(6)
    slopes = jax.grad(lambda y: hmm.viterbi(params, y).log_joint)(y)
    paths, scores = oracles.all_paths(params, y)
    np.testing.assert_array_equal(slopes, np.eye(3)[paths[scores.argmax()]])
