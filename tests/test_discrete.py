"""Symbols, counts and mixtures, against SciPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jaxinfer import distributions as d
from jaxinfer._fitting import seeding
from jaxinfer._numerics import nearest
from jaxinfer.distributions._discrete import pick
from tests.support import KEY, assert_close

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@given(generators)
def test_categorical_probabilities_entropy_and_divergence(rng):
    p, q = rng.dirichlet(np.ones(4), (2, 3))
    p[0], x = [0.5, 0, 0.5, 0], rng.integers(4, size=(5, 3))
    assert_close(np.exp(d.Categorical(p).log_prob(x)), p[np.arange(3), x], 1e-6)
    assert_close(d.entropy(d.Categorical(p)), stats.entropy(p, axis=1), 1e-5)
    assert_close(d.kl_divergence(d.Categorical(p), d.Categorical(q)), special.rel_entr(p, q).sum(1), 1e-5)
    assert d.kl_divergence(d.Categorical(q[0]), d.Categorical(p[0])) == np.inf


def test_symbols_are_drawn_in_proportion_and_never_at_zero():
    probs = np.float32([0, 0.1, 0, 0.6, 0.3, 0])
    counts = np.bincount(d.Categorical(probs).sample(KEY, 50_000), minlength=6)
    assert_close(counts / 50_000, probs, 0.01)
    assert pick(probs, np.float32([0, 1 - 2**-24])).tolist() == [1, 4]


@given(generators, st.sampled_from([0.1, 5, 1e3, 1e6]))
def test_large_counts_keep_their_digits(rng, scale):
    rate = np.float32(scale * rng.uniform(0.5, 2, (3, 2)))
    x = rng.poisson(rate, (4, 3, 2))
    expected = stats.poisson.logpmf(x, rate.astype(float)).sum(-1)
    np.testing.assert_allclose(d.Poisson(rate).log_prob(x), expected, rtol=1e-4)


def test_a_rate_of_zero_and_a_missing_count():
    assert d.Poisson([0.0]).log_prob([[0], [1], [np.nan]]).tolist() == [0, -np.inf, 0]


@pytest.mark.parametrize("rate", [0.3, 40, 2e3, 1e7])
def test_counts_are_drawn_from_their_law(rate):
    draws = np.array(d.Poisson([rate]).sample(KEY, 100_000))[:, 0]
    points = stats.poisson.ppf([0.01, 0.2, 0.5, 0.8, 0.99], rate)
    np.testing.assert_allclose((draws[:, None] <= points).mean(0), stats.poisson.cdf(points, rate), atol=5e-3)


def test_a_mixture_has_its_density_moments_and_quantiles():
    weights, means, scales = np.array([0.2, 0.8]), np.array([-3.0, 1.0]), np.array([0.5, 2.0])
    mixture = d.Mixture(weights, d.DiagonalGaussian(means[:, None], scales[:, None] ** 2))
    x = np.linspace(-5, 5, 7)[:, None]
    assert_close(mixture.log_prob(x), np.log(stats.norm.pdf(x, means, scales) @ weights), 1e-5)
    assert_close(stats.norm.cdf(np.array(mixture.interval(0.9)), means, scales) @ weights, np.array([0.05, 0.95]), 1e-5)
    draws = mixture.sample(KEY, 100_000)
    assert_close((draws.mean(0) + 1, draws.var(0)), (mixture.mean + 1, mixture.variance), 0.02)
    shift = jax.grad(lambda m: mixture.replace(components=mixture.components.replace(mean=m)).interval()[0][0])
    assert_close(shift(np.float32(means[:, None])).sum(), 1.0, 1e-5)


def test_a_mixture_of_counts_has_whole_quantiles():
    cumulative = stats.poisson.cdf(np.arange(60)[:, None], [3, 25]) @ [0.7, 0.3]
    ends = d.Mixture([0.7, 0.3], d.Poisson([[3.0], [25.0]])).interval(0.9)
    np.testing.assert_array_equal(np.ravel(ends), np.searchsorted(cumulative, [0.05, 0.95]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: d.Categorical([0.5, 0.6]).log_prob(0), "sum to one"),
        (lambda: d.Categorical([0.5, 0.5]).log_prob(2), "x.*2"),
        (lambda: d.Poisson(1.0).log_prob([1]), r"one count is \(1,\)"),
        (lambda: d.Poisson([-1.0]).sample(KEY), "non-negative"),
        (lambda: d.Poisson([1.0]).log_prob([0.5]), "counts"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(generators)
def test_seeds_fall_in_each_distant_cluster_and_on_no_row_without_weight(rng):
    labels = rng.permutation(np.arange(60) % 6)
    x, key = np.float32(1000 * labels + rng.normal(size=(2, 60))), jax.random.key(rng.integers(2**31))
    seeds = jax.jit(seeding.seed, static_argnums=3)(key, x, np.float32(labels < 5), 5)
    assert sorted(labels[seeds]) == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(labels[seeds][nearest.closest(x, x[:, seeds])], np.minimum(labels, 4))
