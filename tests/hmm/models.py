"""Random float32 models, and data for them."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxinfer as ji
from jaxinfer import distributions as d
from jaxinfer import hmm
from tests.support import cast, random_cov

FAMILIES = ("gaussian", "diagonal_gaussian", "categorical", "poisson")


@ji.parameters
class Laplace:
    """A user's own emission, whose scale alone is fitted."""

    center: jnp.ndarray
    scale: jnp.ndarray = ji.field(constraint=ji.constraints.positive)

    def log_prob(self, y):
        return stats.laplace.logpdf(y[0], self.center, self.scale)

    def fit_weighted(self, y, weights):
        return self.replace(scale=(weights * jnp.abs(y - self.center)).sum(0) / weights.sum(0))


def emission(rng, family, states, size=2):
    if family == "categorical":
        return d.Categorical(rng.dirichlet(np.ones(size + 2), states))
    if family == "poisson":
        return d.Poisson(rng.uniform(0.5, 12, (states, size)))
    if family == "own":
        return Laplace(2 * rng.normal(size=states), rng.uniform(0.5, 2, states))
    means = 1.5 * rng.normal(size=(states, size))
    if family == "diagonal_gaussian":
        return d.DiagonalGaussian(means, rng.uniform(0.5, 2, (states, size)))
    return d.Gaussian(means, random_cov(rng, size, batch=(states,)) + 0.3 * np.eye(size))


def chain(rng, states, shape="dense"):
    """The first law and the transitions. A ring forgets its start, and a line does not."""
    eye, initial = np.eye(states), rng.dirichlet(np.ones(states))
    if shape == "dense":
        return initial, 0.6 * eye + 0.4 * rng.dirichlet(np.ones(states), states)
    matrix = 0.875 * eye + 0.125 * np.roll(eye, 1, 1)
    if shape == "line":
        initial, matrix[-1] = eye[0], eye[-1]
    return initial, matrix


def simulate(rng, params, length):
    """Observations from states that stay for five steps, whatever the chain says."""
    e = params.emission
    states = np.repeat(rng.integers(len(params.initial_probs), size=length), 5)[:length]
    if isinstance(e, d.Categorical):
        return (rng.random((length, 1)) > np.cumsum(e.probs, 1)[states, :-1]).sum(1)
    if isinstance(e, d.Poisson):
        return rng.poisson(e.rate[states]).astype(np.float32)
    mean = e.center[:, None] if isinstance(e, Laplace) else e.mean
    return (mean[states] + rng.normal(size=(length, mean.shape[1]))).astype(np.float32)


def ordinary(seed, family="gaussian", states=3, length=6, size=2, shape="dense"):
    rng = np.random.default_rng(seed)
    params = cast(hmm.Params(*chain(rng, states, shape), emission(rng, family, states, size)), np.float32)
    return params, simulate(rng, params, length)


def precomputed(seed, states=3, length=6, shape="dense", spread=1.0):
    rng = np.random.default_rng(seed)
    params = hmm.Params(*chain(rng, states, shape), hmm.Precomputed())
    return cast((params, spread * rng.normal(size=(length, states))), np.float32)


def with_gaps(seed, y, share=0.25):
    return np.where(np.random.default_rng(seed).random(y.shape) < share, -1 if y.ndim == 1 else np.float32("nan"), y)


def varying(seed, params, steps):
    states = len(params.initial_probs)
    matrices = np.random.default_rng(seed).dirichlet(np.ones(states), (steps, states))
    return params.replace(transition_matrix=matrices.astype(np.float32))
