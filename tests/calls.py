"""One call of every public function: `CALLS[name]` is a function of `(params, *data)`, the parameters and the data."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

import jaxinfer as ji
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian, Poisson
from tests.support import KEY, cast

ROWS, SEQUENCES, STEPS = 1048, 12, 37
FEW = {"max_iters": 3, "tol": 0}

rng = np.random.default_rng(0)
X = np.float32(rng.laplace(size=(ROWS, 3)) @ [[2, 1, 0], [0, 1, 1], [0, 0, 0.5]] + 12 * (rng.random((ROWS, 1)) < 0.4))
Y = np.float32(X @ [1, -2, 0.5] + rng.normal(size=ROWS))
LABELS = np.int32(Y + 3 * rng.logistic(size=ROWS) > 0)
WEIGHTS = np.float32(rng.integers(0, 3, ROWS))
SERIES = np.float32(rng.normal(size=(SEQUENCES, STEPS, 2)) + 3 * np.sign(np.sin(np.arange(STEPS) / 2))[:, None])
GAPPY = np.where(rng.random(SERIES.shape) < 0.1, np.nan, SERIES)
SYMBOLS = np.int32(rng.integers(0, 3, (SEQUENCES, STEPS)))
LENGTHS = np.int32(rng.integers(20, STEPS + 1, SEQUENCES))
EYE, STICKY = np.eye(2), np.array([[0.8, 0.2], [0.3, 0.7]])


def floats(kind, *fields):
    return kind(*(cast(np.array(x) if isinstance(x, list) else x, np.float32) for x in fields))


GAUSSIANS = floats(Gaussian, [[-2, -2], [2, 2]], np.stack([EYE, EYE + 0.3]))
LGSSM = floats(ji.lgssm.Params, [0, 0], EYE, 0.9 * STICKY, EYE, EYE + 0.2, EYE)
HMM = floats(ji.hmm.Params, [0.5, 0.5], STICKY, GAUSSIANS)
CHAIN = floats(ji.markov.Params, [0.2, 0.3, 0.5], rng.dirichlet([3] * 3, 3))
AR = floats(ji.ar.Params, np.stack([0.5 * STICKY, 0.1 * EYE]), [0, 1], EYE)
LINEAR = floats(ji.linear_regression.Params, [1, -2, 0.4], 0.1, 1.0)
BAYESIAN = floats(ji.bayesian_regression.Params, [1, -2, 0.4], 0.1, 2 * np.eye(4), 1.0, 1.0, [0, 0, 0])
LOGISTIC = floats(ji.logistic_regression.Params, [0.3, -0.6, 0.1], 0.1)
PCA = floats(ji.pca.Params, [1, 2, 3], np.eye(2, 3), [2, 1], 0.5)
FACTORS = floats(ji.factor_analysis.Params, [1, 2, 3], [[5, 1], [5, 0], [4, -1]], [1, 2, 1])
ICA = floats(ji.ica.Params, [1, 2, 3], np.eye(3) + 0.5, [0, 0, 0], [1, 1, 1])
CENTERS = floats(ji.kmeans.Params, X[:2] + np.array([[0], [12]]))
GMM = floats(ji.gmm.Params, [0.5, 0.5], floats(Gaussian, [[0] * 3, [11] * 3], np.stack([4 * np.eye(3)] * 2)))
NORMAL, ONE = floats(Gaussian, [0, 1], EYE + 0.3), np.float32(1)


class Call(NamedTuple):
    function: Any
    params: Any
    data: tuple


CALLS = {}


def add(module, names, params, *data, call=lambda f, params, *data: f(params, *data), note=""):
    for name in names.split():
        function = functools.partial(call, getattr(module, name))
        CALLS[f"{module.__name__}.{name}{note}".removeprefix("jaxinfer.")] = Call(function, params, data)


def keyed(f, params, *data):
    return f(KEY, params, *data)


def padded(f, params, y, lengths):
    return f(params, y, lengths=lengths)


def weighted(*options, **named):
    return lambda f, params, *data: f(params, *data[:-1], *options, sample_weight=data[-1], **named)


def times(scale, x):
    return x if scale is ONE else scale * x


def scaled(*options, key=(), **named):
    """A function of the data alone, whose first array is scaled by the parameter so that it has a gradient."""
    return lambda f, scale, x, *others: f(*key, times(scale, x), *others, *options, **named)


def density(params, point):
    return -(params * point**2).sum() / 2


def misfit(params, x, y):
    return -ji.linear_regression.log_likelihood(params, x, y)


for module, params in ((ji.lgssm, LGSSM), (ji.hmm, HMM), (ji.ar, AR)):
    add(module, "log_prob log_likelihood", params, GAPPY, LENGTHS, call=padded)
    add(module, "forecast", params, GAPPY, LENGTHS, call=lambda f, p, y, n: f(p, y, 2, lengths=n))
    add(module, "fit_em", params, GAPPY, LENGTHS, call=lambda f, p, y, n: f(p, y, lengths=n, **FEW))
    add(module, "sample", params, call=lambda f, p: f(KEY, p, 5))
for module, params, states in ((ji.lgssm, LGSSM, SERIES / 2), (ji.hmm, HMM, SYMBOLS % 2)):
    add(module, "filter smooth", params, GAPPY, LENGTHS, call=padded)
    add(module, "sample_posterior", params, GAPPY, call=keyed)
    add(module, "log_joint", params, states, GAPPY)
    add(module, "fit", ONE, SERIES, call=scaled(2, key=(KEY,), num_restarts=2, **FEW))
    add(module, "filter_chunk", params, GAPPY, call=lambda f, p, y, m=module: f(p, m.initial_belief(p), y))
    add(module, "initial_belief", params)
    add(module, "update", params, call=lambda f, p, m=module: f(p, m.initial_belief(p), SERIES[0, 0]))
    add(module, "advance", params, call=lambda f, p, m=module: f(p, m.initial_belief(p)))
add(ji.lgssm, "residuals", LGSSM, SERIES)
add(ji.lgssm, "discretize", LGSSM, call=lambda f, p: f(p.transition_matrix, p.transition_cov, 0.1))
add(ji.lgssm, "structural", ONE, call=lambda f, v: f(observation_variance=v, level_variance=v, slope_variance=v))
add(ji.hmm, "viterbi marginal_modes", HMM, GAPPY, LENGTHS, call=padded)
for note, emission, y in (
    ("-symbols", floats(Categorical, CHAIN.transition_matrix[:2]), SYMBOLS),
    ("-counts", floats(Poisson, [[1], [2]]), np.float32(SYMBOLS)[..., None]),
    ("-diagonal", floats(DiagonalGaussian, GAUSSIANS.mean, EYE + 1), GAPPY),
):
    add(ji.hmm, "fit_em", HMM.replace(emission=emission), y, call=lambda f, p, y: f(p, y, **FEW), note=note)
add(ji.ar, "fit", ONE, SERIES, call=scaled(2, allow_missing=False))
add(ji.ar, "fit", ONE, GAPPY, call=scaled(1), note="-gaps")
add(ji.ar, "is_stable stationary_distribution to_lgssm", AR)
add(ji.markov, "fit", ONE, SYMBOLS, LENGTHS, call=lambda f, a, y, n: f(y, 3, order=2, pseudocount=a, lengths=n))
add(ji.markov, "log_prob log_likelihood perplexity", CHAIN, SYMBOLS, LENGTHS, call=padded)
add(ji.markov, "next_probs", CHAIN, call=lambda f, p: f(p, [1]))
add(ji.markov, "sample", CHAIN, call=lambda f, p: f(KEY, p, 5))
add(ji.markov, "stationary_distribution", CHAIN)

add(ji.basis, "polynomial", ONE, X, call=scaled(2))
add(ji.basis, "rbf", ONE, X, call=scaled(X[:2], 3.0))
add(ji.basis, "fourier", ONE, Y, call=scaled([0.1, 0.2]))
for module, params, y in (
    (ji.linear_regression, LINEAR, Y),
    (ji.bayesian_regression, BAYESIAN, Y),
    (ji.logistic_regression, LOGISTIC, LABELS),
):
    add(module, "fit", ONE, X, y, call=scaled())
    add(module, "predict", params, X)
    add(module, "log_prob", params, X, y)
    add(module, "log_likelihood", params, X, y, WEIGHTS, call=weighted())
    if module is not ji.bayesian_regression:
        add(module, "standard_errors", params, X, y)
        add(module, "sample", params, X, call=keyed)
add(ji.bayesian_regression, "log_evidence", ONE, X, Y, call=scaled(prior_precision=1.0, noise_variance=1.0))
add(ji.bayesian_regression, "update", BAYESIAN, X, Y)
add(ji.bayesian_regression, "sample_params sample_weights", BAYESIAN, call=lambda f, p: f(KEY, p, 2))
add(ji.logistic_regression, "decision_function predict_probs", LOGISTIC, X)
add(ji.logistic_regression, "posterior", LOGISTIC, X, LABELS, call=lambda f, *a: f(*a, prior_precision=1.0))

add(ji.pca, "fit", ONE, X, call=scaled(2))
add(ji.pca, "transform", PCA, X)
add(ji.pca, "reconstruct", PCA, X[:, :2])
add(ji.factor_analysis, "fit", ONE, X, call=scaled(1, **FEW))
add(ji.factor_analysis, "impute posterior transform", FACTORS, X)
add(ji.factor_analysis, "varimax", FACTORS)
add(ji.ica, "fit", ONE, X, call=scaled(3, key=(KEY,), **FEW))
add(ji.ica, "transform reconstruct", ICA, X)
add(ji.kmeans, "predict cost", CENTERS, X)
add(ji.kmeans, "seed", ONE, X, call=scaled(2, key=(KEY,)))
add(ji.gmm, "predict predict_probs", GMM, X)
add(ji.gmm, "free_energy", GMM, X, np.float32(np.eye(2)[LABELS]))
for module, params in ((ji.factor_analysis, FACTORS), (ji.ica, ICA), (ji.gmm, GMM)):
    add(module, "log_prob log_likelihood", params, X)
    add(module, "sample", params, call=lambda f, p: f(KEY, p, 5))
for module, params in ((ji.factor_analysis, FACTORS), (ji.kmeans, CENTERS), (ji.gmm, GMM)):
    add(module, "fit_em", params, X, WEIGHTS, call=weighted(**FEW))
for module in (ji.kmeans, ji.gmm):
    add(module, "fit", ONE, X, call=scaled(2, key=(KEY,), num_restarts=2, **FEW))

PRECISIONS, SGD = np.float32([0.1, 0.2, 0.3]), optax.sgd(1e-3)
add(ji.score_matching, "loss score", PRECISIONS, X, call=lambda f, *a: f(density, *a))
add(ji.score_matching, "sliced_loss", PRECISIONS, X, call=lambda f, *a: f(KEY, density, *a))
add(ji.score_matching, "denoising_loss", PRECISIONS, X, call=lambda f, *a: f(KEY, density, *a, 0.5))
add(ji.score_matching, "sample", PRECISIONS, X, call=lambda f, *a: f(KEY, density, *a, num_steps=2))
add(
    ji.score_matching,
    "fit",
    ONE,
    X,
    call=lambda f, s, x: f(density, PRECISIONS, times(s, x), optimizer=SGD, **FEW),
)
add(ji.score_matching, "fit_exponential_family", ONE, X, call=lambda f, s, x: f(jnp.square, times(s, x)))
add(ji, "minimize", ONE, X, Y, call=lambda f, s, x, y: f(misfit, LINEAR, times(s, x), y))
add(ji, "laplace", ONE, X, Y, call=lambda f, s, x, y: f(misfit, LINEAR, times(s, x), y).cov)
add(ji, "unconstrain", NORMAL, call=lambda f, p: f(p)[1](f(p)[0]))
add(ji, "aic", ONE, call=lambda f, x: f(x, 2))
add(ji, "bic", ONE, call=lambda f, x: f(x, 2, 10))
add(ji, "pad", ONE, call=lambda f, s: f([s * X[:2], X[:3]]))

add(ji.distributions, "entropy", NORMAL)
add(ji.distributions, "kl_divergence product", NORMAL, call=lambda f, g: f(g, NORMAL))
add(ji.distributions, "affine", NORMAL, call=lambda f, g: f(g, STICKY))
add(ji.distributions, "marginal", NORMAL, call=lambda f, g: f(g, [0]))
add(ji.distributions, "condition", NORMAL, call=lambda f, g: f(g, [0], [1.0]))
for params, x in (
    (NORMAL, X[:, :2]),
    (floats(DiagonalGaussian, [0, 1], [1, 2]), X[:, :2]),
    (floats(Categorical, [0.3, 0.7]), LABELS),
    (floats(Poisson, [1.5]), WEIGHTS[:, None]),
):
    name = f"distributions.{type(params).__name__}"
    CALLS[f"{name}.log_prob"] = Call(type(params).log_prob, params, (x,))
    CALLS[f"{name}.sample"] = Call(lambda p: p.sample(KEY, (3,)), params, ())
