"""The exact objective, through every kind of operation, against the trace of the Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import jaxinfer as ji
from jaxinfer import score_matching as sm
from tests.support import assert_close

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(5, 4)), RNG.normal(size=(4, 4)) / 2


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, x), lambda x, weight: (3 * x**2 * weight,))


def distances(w, x):
    points = (x @ w).reshape(2, 2)
    return jnp.sqrt(jnp.where(np.eye(2), 0, ((points[:, None] - points) ** 2).sum(-1))).sum()


DENSITIES = {
    "activations": lambda w, x: nn.gelu(nn.silu(nn.softplus(x @ w) @ w) @ w) @ nn.elu(x),
    "mixture": lambda w, x: nn.logsumexp(-((x - w) ** 2).sum(1)) + nn.log_softmax(nn.standardize(x @ w))[0],
    "one value spread over many": lambda w, x: (jnp.logaddexp(x[0], w) + jnp.tanh(x[:1] * w[0])).sum(),
    "indices": lambda w, x: jnp.sin(jnp.sort(x @ w)).cumsum()[jnp.argmax(x)] * lax.top_k(x, 2)[0].prod(),
    "complex": lambda w, x: jnp.log1p(jnp.abs(jnp.exp(jnp.fft.fft(x @ w))) ** 2).sum(),
    "factorization": lambda w, x: jnp.log(jnp.linalg.cholesky(jnp.outer(x, x) + w @ w.T + np.eye(4)).diagonal()).sum(),
    "masked roots": lambda w, x: distances(w, x) + (nn.relu(x @ w) ** 1.5).sum(),
    "stopped gradient": lambda w, x: jnp.sin(x @ w) @ lax.stop_gradient(x),
    "inner gradient": lambda w, x: (jax.grad(lambda x: jnp.tanh(x @ w).sum())(x) ** 2).sum(),
    "loop": lambda w, x: lax.scan(lambda h, row: (jnp.tanh(h * row + x), None), x, w)[0].sum(),
    "custom reverse rule": lambda w, x: jax.jit(cube)(x @ w).sum(),
    "constant": lambda w, x: (w**2).sum(),
    "a model of ours": lambda w, x: ji.distributions.Gaussian(w[0], w @ w.T + np.eye(4)).log_prob(jnp.sin(x)),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_the_loss_and_its_gradient(name, x64):
    density = DENSITIES[name]

    def term(w, point):
        return jnp.trace(jax.hessian(density, 1)(w, point)) + (jax.grad(density, 1)(w, point) ** 2).sum() / 2

    expected = jax.jit(jax.value_and_grad(lambda w: jax.vmap(term, (None, 0))(w, X).mean()))(W)
    assert np.isfinite(expected[1]).all()
    assert_close(jax.jit(jax.value_and_grad(lambda w: sm.loss(density, w, X)))(W), expected, 1e-9)
