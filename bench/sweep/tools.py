"""The rows for the distributions, score matching and the top level, beside SciPy or the textbook's formula in JAX."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

import jaxinfer as ji
from bench.sweep.cases import KEY, Case, Jax, Size, covariances, drawn, fitted, single
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian, Poisson


def _textbook(function: Any) -> dict[str, Jax]:
    return {"textbook JAX": Jax(function)}


def _conditioned(g: Gaussian, size: int, noise: Any, y: Any) -> tuple[Any, ...]:
    """On the first `size` coordinates, plus noise."""
    spread = g.cov[..., :size, :size] + noise
    gain = jnp.linalg.solve(spread, g.cov[..., :size, :]).mT
    score = jax.scipy.stats.multivariate_normal.logpdf(y, g.mean[..., :size], spread)
    return g.mean + (gain @ (y - g.mean[..., :size])[..., None])[..., 0], g.cov - gain @ g.cov[..., :size, :], score


def distributions(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    m, (rows, features, _) = ji.distributions, size
    g = single(Gaussian(rng.normal(size=features), covariances(rng, features)))
    x, variances = np.asarray(g.sample(KEY, rows)), np.diag(g.cov).copy()
    probs, rates = single((rng.dirichlet([1] * features), rng.uniform(1, 50, features)))
    symbols, counts = rng.choice(features, rows).astype(np.int32), single(rng.poisson(rates, x.shape))
    for law, points, density, draw in (
        (
            g,
            x,
            lambda g, x: jax.scipy.stats.multivariate_normal.logpdf(x, g.mean, g.cov),
            lambda g: jax.random.multivariate_normal(KEY, g.mean, g.cov, (rows,)),
        ),
        (
            DiagonalGaussian(g.mean, variances),
            x,
            lambda g, x: jax.scipy.stats.norm.logpdf(x, g.mean, g.stddev).sum(1),
            lambda g: g.mean + g.stddev * jax.random.normal(KEY, x.shape),
        ),
        (
            Categorical(probs),
            symbols,
            lambda c, x: jnp.log(c.probs)[x],
            lambda c: jax.random.choice(KEY, features, (rows,), p=c.probs),
        ),
        (
            Poisson(rates),
            counts,
            lambda p, x: jax.scipy.stats.poisson.logpmf(x, p.rate).sum(1),
            lambda p: jax.random.poisson(KEY, p.rate, x.shape),
        ),
    ):
        name = type(law).__name__
        yield Case(f"{name}.log_prob", type(law).log_prob, (law, points), _textbook(density))
        yield drawn(f"{name}.sample", lambda key, law: law.sample(key, rows), (law,), _textbook(draw))
    batch = max(rows // 100, 1)
    p, q = (single(Gaussian(rng.normal(size=(batch, features)), covariances(rng, features, batch))) for _ in range(2))
    matrix = single(rng.normal(size=(2, features)))

    def divergence(p: Gaussian, q: Gaussian) -> Any:
        shift = (p.mean - q.mean)[..., None]
        volumes = jnp.linalg.slogdet(q.cov)[1] - jnp.linalg.slogdet(p.cov)[1]
        return (jnp.linalg.trace(jnp.linalg.solve(q.cov, p.cov + shift * shift.mT)) - features + volumes) / 2

    yield Case("affine", m.affine, (p, matrix), _textbook(lambda g, w: (g.mean @ w.T, w @ g.cov @ w.T)))
    yield Case("product", m.product, (p, q), _textbook(lambda p, q: _conditioned(p, features, q.cov, q.mean)))
    yield Case(
        "marginal", lambda g: m.marginal(g, (0, 1)), (p,), _textbook(lambda g: (g.mean[:, :2], g.cov[:, :2, :2]))
    )

    def condition(g: Gaussian, y: Any) -> Any:
        mean, cov, _ = _conditioned(g, 2, 0, y)
        return mean[:, 2:], cov[:, 2:, 2:]

    yield Case("condition", lambda g, y: m.condition(g, (0, 1), y), (p, q.mean[:, :2]), _textbook(condition))
    yield Case("entropy", m.entropy, (p,), _textbook(lambda g: jnp.linalg.slogdet(2 * np.pi * np.e * g.cov)[1] / 2))
    yield Case("kl_divergence", m.kl_divergence, (p, q), _textbook(divergence))
    yield Case(
        "interval",
        Gaussian.interval,
        (p,),
        {"SciPy": lambda: stats.norm.interval(0.95, p.mean, np.sqrt(np.diagonal(p.cov, 0, 1, 2)))},
    )


def _network(params: list[Any], point: Any) -> Any:
    return jnp.tanh(point @ params[0]) @ params[1] - point @ point / 2


def _squares(point: Any) -> Any:
    return jnp.concatenate([point, point**2])


def score_matching(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    m, rows, features = ji.score_matching, size.rows // 10, size.features
    x = rng.standard_normal((rows + 30, features), np.float32)
    p, slope = single([rng.normal(size=(features, 32)) / features**0.5, rng.normal(size=32) / 6]), jax.grad(_network, 1)
    score = jax.vmap(slope, (None, 0))

    def exact(p: Any, x: Any) -> Any:
        return jax.vmap(lambda x: jnp.trace(jax.jacfwd(slope, 1)(p, x)) + slope(p, x) @ slope(p, x) / 2)(x).mean()

    def sliced(p: Any, x: Any) -> Any:
        signs = jax.random.rademacher(KEY, x.shape, x.dtype)
        scores, bends = jax.jvp(lambda x: score(p, x), (x,), (signs,))
        return (bends * signs + scores**2 / 2).sum(1).mean()

    def denoising(p: Any, x: Any) -> Any:
        noise = 0.5 * jax.random.normal(KEY, x.shape)
        return sum(((score(p, x + e) + 4 * e) ** 2).sum(1).mean() for e in (noise, -noise)) / 4

    def langevin(p: Any, x: Any) -> Any:
        import blackjax

        chain = blackjax.mala(lambda point: _network(p, point), 0.2)

        def step(states: Any, key: Any) -> Any:
            return jax.vmap(chain.step)(jax.random.split(key, len(x)), states)[0], None

        return jax.lax.scan(step, jax.vmap(chain.init)(x), jax.random.split(KEY, 50))[0].position

    def normal_equations(x: Any) -> Any:
        slopes = jax.vmap(jax.jacfwd(_squares))(x)
        bends = jax.vmap(lambda point: jnp.linalg.trace(jax.hessian(_squares)(point)))(x)
        return jnp.linalg.solve(jnp.einsum("nid,njd->ij", slopes, slopes), -bends.sum(0))

    yield Case("score", lambda p, x: m.score(_network, p, x), (p, x), _textbook(score))
    yield Case("loss", lambda p, x: m.loss(_network, p, x), (p, x), _textbook(exact))
    yield drawn("sliced_loss", lambda key, p, x: m.sliced_loss(key, _network, p, x), (p, x), _textbook(sliced))
    yield drawn(
        "denoising_loss", lambda key, p, x: m.denoising_loss(key, _network, p, x, 0.5), (p, x), _textbook(denoising)
    )
    sample = drawn(
        "sample, 50 steps",
        lambda key, p, x: m.sample(key, _network, p, x, num_steps=50),
        (p, x),
        {"blackjax": Jax(langevin)},
    )
    yield sample._replace(differentiable=False)
    yield Case(
        "fit_exponential_family", lambda x: m.fit_exponential_family(_squares, x), (x,), _textbook(normal_equations)
    )
    flat, unravel = ravel_pytree(p)
    objective = jax.jit(jax.value_and_grad(lambda v: exact(unravel(v), x)))
    peers = {
        "SciPy L-BFGS": lambda: (
            optimize.minimize(objective, flat, jac=True, method="L-BFGS-B", tol=0, options={"maxiter": 20}).x
        )
    }
    yield fitted("fit, 20 steps", lambda p, x: m.fit(_network, p, x, max_iters=20, tol=0), (p, x), peers)


def _misfit(weights: Any, x: Any, signs: Any) -> Any:
    return jax.nn.softplus(-signs * (x @ weights)).sum() + weights @ weights / 2


def jaxinfer(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    x, start = rng.standard_normal(size[:2], np.float32), np.zeros(size.features, np.float32)
    signs = single(np.sign(x[:, 0] + rng.logistic(size=size.rows)))
    objective, data = jax.jit(jax.value_and_grad(_misfit)), jax.device_put((x, signs))
    peers = {"SciPy L-BFGS": lambda: optimize.minimize(objective, start, data, "L-BFGS-B", True, tol=1e-9).x}
    yield Case("minimize", lambda x, signs: ji.minimize(_misfit, start, x, signs), (x, signs), peers)
    best = np.asarray(ji.minimize(_misfit, start, x, signs).params)
    peers = _textbook(lambda *args: jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(_misfit)(*args)))))
    yield Case("laplace", lambda *args: ji.laplace(_misfit, *args).standard_errors, (best, x, signs), peers)
    g = single(Gaussian(rng.normal(size=size.features), covariances(rng, size.features)))

    def round_trip(g: Gaussian) -> Any:
        free, constrain = ji.unconstrain(g)
        return constrain(free).cov

    yield Case(
        "unconstrain and back",
        round_trip,
        (g,),
        _textbook(lambda g: jnp.linalg.cholesky(g.cov) @ jnp.linalg.cholesky(g.cov).T),
    )
    scores = np.float32(-10 - x[:, 0])
    yield Case("aic", lambda scores: ji.aic(scores, 3), (scores,), _textbook(lambda scores: 6 - 2 * scores))
    yield Case(
        "bic", lambda scores: ji.bic(scores, 3, 50), (scores,), _textbook(lambda scores: 3 * np.log(50) - 2 * scores)
    )
    parts = np.array_split(x, np.sort(rng.choice(np.arange(1, size.rows), 7, replace=False)))
    longest = max(map(len, parts))
    yield Case(
        "pad",
        ji.pad,
        (parts,),
        {"NumPy": lambda: np.stack([np.pad(a, [(0, longest - len(a)), (0, 0)]) for a in parts])},
    )


MODELS = (distributions, score_matching, jaxinfer)
