"""The rows for models of sequences."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, stats

import jaxinfer as ji
from bench import hmm_peers, lgssm_peers
from bench.hmm import random_model as random_hmm
from bench.lgssm import random_model as random_lgssm
from bench.sweep.cases import KEY, Case, Jax, Size, covariances, drawn, fitted, single, with_attributes, with_gaps

AHEAD = 25


def _normal_scores(errors: np.ndarray, cov: np.ndarray) -> float:
    return stats.multivariate_normal(cov=np.float64(cov)).logpdf(errors).sum()


def lgssm(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from dynamax import linear_gaussian_ssm as dynamax
    from filterpy.kalman import KalmanFilter
    from statsmodels.tsa import api as tsa

    m, length, states, features = ji.lgssm, size.rows, size.components, size.features // 4 + 1
    p = random_lgssm(rng, states, features)
    x, y = jax.device_get(m.sample(KEY, p, length))
    bind, theirs, belief = lgssm_peers.bind, lgssm_peers.to_dynamax, m.initial_belief(p)
    model, wide = bind(p, y), jax.tree.map(np.float64, p)

    def means(model: Any) -> Any:
        return lambda: model.filter(conserve_memory=lgssm_peers.unused_outputs()).filtered_state.T

    def by_dynamax(p: Any, y: Any) -> Any:
        result = dynamax.lgssm_filter(theirs(p), y)
        return result.filtered_means, result

    def filtered(p: Any, y: Any) -> Any:
        result = m.filter(p, y)
        return result.means, result.covs, result.log_likelihood

    peers = {"statsmodels": means(model), "dynamax": Jax(by_dynamax)}
    yield Case("filter", filtered, (p, y), peers)
    yield Case(
        "filter_chunk", lambda p, b, y: m.filter_chunk(p, b, y)[::-1], (p, belief, y), {"statsmodels": means(model)}
    )
    yield Case("filter, float64", filtered, (wide, np.float64(y)), peers)
    varying = p.replace(transition_matrix=single(p.transition_matrix * rng.uniform(0.8, 1, (length, 1, 1))))
    entering = Jax(lambda p, y: by_dynamax(p.replace(transition_matrix=jnp.roll(p.transition_matrix, 1, 0)), y))
    peers = {"statsmodels": means(bind(varying, y)), "dynamax": entering}
    yield Case("filter, varying in time", filtered, (varying, y), peers)
    gappy = with_gaps(rng, y)
    yield Case("filter, 10% missing", filtered, (p, gappy), {"statsmodels": means(bind(p, gappy))})
    yield Case("smooth", m.smooth, (p, y), {"statsmodels": lambda: model.smooth(smoother_output=3).smoothed_state.T})
    yield Case("log_prob", m.log_prob, (p, y), {"statsmodels": model.loglike})
    yield Case("log_likelihood, 10% missing", m.log_likelihood, (p, gappy), {"statsmodels": bind(p, gappy).loglike})
    yield Case("residuals", m.residuals, (p, y), {"statsmodels": lambda: model.filter().standardized_forecasts_error.T})
    ahead = means(bind(p, np.pad(y, [(0, AHEAD), (0, 0)], constant_values=np.nan)))
    yield Case("forecast", lambda p, y: m.forecast(p, y, AHEAD), (p, y), {"statsmodels": lambda: ahead()[length:]})
    peers = {
        "dynamax": Jax(lambda p: dynamax.lgssm_joint_sample(theirs(p), KEY, length)),
        "statsmodels": lambda: model.simulate(length),
    }
    yield drawn("sample", lambda key, p: m.sample(key, p, length), (p,), peers)
    peers = {
        "dynamax": Jax(lambda p, y: dynamax.lgssm_posterior_sample(KEY, theirs(p), y)),
        "statsmodels": model.simulation_smoother(simulation_output=1).simulate,
    }
    yield drawn("sample_posterior", m.sample_posterior, (p, y), peers)

    def log_joint() -> float:
        moves = _normal_scores(x[1:] - x[:-1] @ p.transition_matrix.T, p.transition_cov)
        return (
            _normal_scores(x[:1], p.initial_cov) + moves + _normal_scores(y - x @ p.emission_matrix.T, p.emission_cov)
        )

    yield Case("log_joint", m.log_joint, (p, x, y), {"SciPy": log_joint})
    drift, steps = p.transition_matrix - np.eye(states, dtype=np.float32), single(rng.uniform(0.1, 2, length // 10))

    def van_loan() -> Any:
        blocks = linalg.expm(np.block([[-drift, p.transition_cov], [0 * drift, drift.T]]) * steps[:, None, None])
        return blocks[:, states:, states:].mT, blocks[:, states:, states:].mT @ blocks[:, :states, states:]

    yield Case("discretize", m.discretize, (drift, p.transition_cov, steps), {"SciPy": van_loan})
    online = with_attributes(
        KalmanFilter(states, features), **dict(zip("FQHR", jax.tree.leaves(wide)[2:], strict=True))
    )

    def by_filterpy() -> Any:
        online.x, online.P = wide.initial_mean, wide.initial_cov
        online.update(y[0])
        score = online.log_likelihood
        online.predict()
        return online.x, score

    def step(p: Any, belief: Any, y_t: Any) -> Any:
        belief, score = m.update(p, belief, y_t)
        return m.advance(p, belief), score

    yield Case("update and advance", step, (p, belief, y[0]), {"filterpy": by_filterpy})
    factors = {"SciPy LDL": lambda: (p.initial_mean + 1, linalg.ldl(p.initial_cov))}
    yield Case("initial_belief", m.initial_belief, (p.replace(initial_mean=p.initial_mean + 1),), factors)
    components = tsa.UnobservedComponents(np.float64(y[:, 0]), "llevel", seasonal=states + 1)

    def structural(v: Any) -> Any:
        return m.structural(observation_variance=v, level_variance=v, seasonal_variance=v, period=states + 1)

    yield Case("structural", structural, (np.float32(1),), {"statsmodels": lambda: components.update([1.0] * 3)}, False)
    few = y[:1000]

    def dynamic_factors() -> Any:
        options = {"factor_multiplicities": 2, "idiosyncratic_ar1": False}
        return tsa.DynamicFactorMQ(np.float64(few), **options).fit(disp=False).params

    peers = {"statsmodels, one start": dynamic_factors} if features > 1 else {}
    yield fitted("fit, 2 states, at most 1,000 steps", lambda y: m.fit(KEY, y, 2), (few,), peers)


def hmm(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from dynamax import hidden_markov_model as dynamax
    from hmmlearn.hmm import GaussianHMM

    m, length, states = ji.hmm, size.rows, size.components
    p = random_hmm(rng, states, ("Gaussian", size.features // 4 + 1))
    z, y = jax.device_get(m.sample(KEY, p, length))
    model, belief = hmm_peers.to_hmmlearn(p), m.initial_belief(p)

    def by_dynamax(function: Any, read: Any = lambda result: result) -> dict[str, Jax]:
        return {"dynamax": Jax(lambda p, *data: read(function(*hmm_peers.to_dynamax(p, data[-1]))))}

    filtered = by_dynamax(dynamax.hmm_filter, lambda result: (result.filtered_probs, result))
    smoothed = by_dynamax(dynamax.hmm_smoother, lambda result: (result.smoothed_probs, result.trans_probs))
    by_hmmlearn = {"hmmlearn": lambda: model.predict_proba(y)}
    yield Case("filter", m.filter, (p, y), filtered)
    yield Case("filter_chunk", lambda p, b, y: m.filter_chunk(p, b, y)[::-1], (p, belief, y), filtered)
    yield Case("smooth", m.smooth, (p, y), smoothed | by_hmmlearn)
    yield Case("smooth, float64", m.smooth, jax.tree.map(np.float64, (p, y)), smoothed | by_hmmlearn)
    varying = p.replace(
        transition_matrix=single(0.9 * np.eye(states) + 0.1 * rng.dirichlet([1] * states, (length, states)))
    )
    yield Case("filter, varying in time", m.filter, (varying, y), filtered)
    ring = p.replace(transition_matrix=single(0.9 * np.eye(states) + 0.1 * np.roll(np.eye(states), 1, 1)))
    yield Case("smooth, zero transitions", m.smooth, (ring, np.asarray(m.sample(KEY, ring, length)[1])), smoothed)
    yield Case(
        "smooth, 10% missing", m.smooth, (p, with_gaps(rng, y)), {"hmmlearn, no gaps": by_hmmlearn["hmmlearn"]}, False
    )
    peers = by_dynamax(dynamax.hmm_filter, lambda result: result.marginal_loglik) | {"hmmlearn": lambda: model.score(y)}
    yield Case("log_prob", m.log_prob, (p, y), peers)
    yield Case(
        "viterbi", m.viterbi, (p, y), by_dynamax(dynamax.hmm_posterior_mode) | {"hmmlearn": lambda: model.predict(y)}
    )
    modes = by_dynamax(dynamax.hmm_smoother, lambda result: result.smoothed_probs.argmax(1))
    yield Case("marginal_modes", m.marginal_modes, (p, y), modes)

    def forecast(initial: Any, matrix: Any, table: Any) -> Any:
        last = dynamax.hmm_filter(initial, matrix, table).filtered_probs[-1]
        return jax.lax.scan(lambda probs, _: (probs @ matrix,) * 2, last, length=AHEAD)[1]

    yield Case("forecast", lambda p, y: m.forecast(p, y, AHEAD), (p, y), by_dynamax(forecast))
    theirs = dynamax.GaussianHMM(*p.emission.mean.shape)

    def sample(p: Any) -> Any:
        names = "initial_probs", "transition_matrix", "emission_means", "emission_covariances"
        return theirs.sample(theirs.initialize(**dict(zip(names, jax.tree.leaves(p), strict=True)))[0], KEY, length)

    yield drawn("sample", lambda key, p: m.sample(key, p, length), (p,), {"dynamax": Jax(sample)})
    peers = by_dynamax(functools.partial(dynamax.hmm_posterior_sample, KEY))
    yield drawn("sample_posterior", m.sample_posterior, (p, y), peers)

    def log_joint(p: Any, z: Any, y: Any) -> Any:
        initial, matrix, table = hmm_peers.to_dynamax(p, y)
        return jnp.log(initial[z[0]]) + jnp.log(matrix)[z[:-1], z[1:]].sum() + table[jnp.arange(len(z)), z].sum()

    yield Case("log_joint", m.log_joint, (p, z, y), {"textbook JAX": Jax(log_joint)})

    def step(p: Any, belief: Any, y_t: Any) -> Any:
        belief, score = m.update(p, belief, y_t)
        return score, m.advance(p, belief)

    def by_hand() -> Any:
        joint = p.initial_probs * np.exp(model._compute_log_likelihood(y[:1])[0])
        return np.log(joint.sum()), joint / joint.sum() @ p.transition_matrix

    yield Case("update and advance", step, (p, belief, y[0]), {"NumPy and hmmlearn": by_hand})
    yield Case(
        "initial_belief", m.initial_belief, (p,), {"textbook JAX": Jax(lambda p: jnp.frexp(p.initial_probs))}, False
    )
    few = y[:2000]

    def restarts() -> Any:
        options = {"covariance_type": "full", "n_iter": 200, "implementation": "scaling"}
        return min(-GaussianHMM(states, random_state=i, **options).fit(few).monitor_.history[-1] for i in range(10))

    fit = functools.partial(m.fit, KEY, num_states=states, num_restarts=10)
    yield fitted("fit, 10 starts, at most 2,000 steps", fit, (few,), {"hmmlearn": restarts})


def markov(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    m, length, count = ji.markov, size.rows, size.features * size.components
    p = single(m.Params(rng.dirichlet([1] * count), rng.dirichlet([1] * count, count)))
    y, matrix = np.asarray(m.sample(KEY, p, length)), p.transition_matrix

    def log_prob() -> Any:
        return np.log(p.initial_probs[y[0]]) + np.log(matrix[y[:-1], y[1:]]).sum()

    def counted() -> Any:
        counts = np.bincount(y[:-1] * count + y[1:], minlength=count**2).reshape(count, count) + 0.5
        return counts / counts.sum(1, keepdims=True)

    def walk(p: Any) -> Any:
        def step(state: Any, key: Any) -> Any:
            return jax.random.categorical(key, jnp.log(p.transition_matrix)[state]), state

        return jax.lax.scan(step, 0, jax.random.split(KEY, length))[1]

    yield Case("log_prob", m.log_prob, (p, y), {"NumPy": log_prob})
    yield Case("perplexity", m.perplexity, (p, y), {"NumPy": lambda: np.exp(-log_prob() / length)})
    fit = Case("fit", lambda a, y: m.fit(y, count, pseudocount=a).params.transition_matrix, (np.float32(0.5), y), {})
    yield fit._replace(peers={"NumPy": counted})
    yield Case("next_probs", m.next_probs, (p, y[:, None]), {"NumPy": lambda: matrix[y]})
    yield drawn("sample", lambda key, p: m.sample(key, p, length), (p,), {"textbook JAX": Jax(walk)})
    system = np.eye(count) - matrix.T + 1
    yield Case(
        "stationary_distribution",
        m.stationary_distribution,
        (p,),
        {"NumPy": lambda: np.linalg.solve(system, np.ones(count))},
    )


def ar(rng: np.random.Generator, size: Size) -> Iterator[Case]:
    from statsmodels.tsa.vector_ar import util
    from statsmodels.tsa.vector_ar.var_model import VARProcess

    m, length, features, order = ji.ar, size.rows, size.features // 3 + 1, size.components // 2
    turns = np.linalg.qr(rng.normal(size=(order, features, features)))[0]
    p = single(m.Params(0.8 / order * turns, rng.normal(size=features), covariances(rng, features)))
    y, wide = np.asarray(m.sample(KEY, p, length)), jax.tree.map(np.float64, p)
    model = VARProcess(wide.coefficients, wide.offset[:, None], wide.noise_cov, _params_info={"k_trend": 1})
    model.exog, model.trend, model.n_totobs = None, "c", length

    def log_prob() -> float:
        lags = sum(y[order - 1 - i : length - 1 - i] @ matrix.T for i, matrix in enumerate(p.coefficients))
        return _normal_scores(y[order:] - lags - p.offset, p.noise_cov)

    yield Case("log_prob", m.log_prob, (p, y), {"SciPy": log_prob})
    gappy, space = with_gaps(rng, y[:5000]), jax.device_get(m.to_lgssm(p))
    yield Case(
        "log_likelihood, 10% missing, at most 5,000 steps",
        m.log_likelihood,
        (p, gappy),
        {"statsmodels": lgssm_peers.bind(space, gappy).loglike},
        False,
    )
    forecast = {"statsmodels": lambda: (model.forecast(y[-order:], AHEAD), model.mse(AHEAD))}
    yield Case("forecast", lambda p, y: m.forecast(p, y, AHEAD), (p, y), forecast)
    yield drawn(
        "sample",
        lambda key, p: m.sample(key, p, length),
        (p,),
        {"statsmodels": lambda: util.varsim(wide.coefficients, wide.offset, wide.noise_cov, length)},
    )
    yield Case("is_stable", m.is_stable, (p,), {"statsmodels": model.is_stable})
    law = {"statsmodels": lambda: (model.mean(), model.acf())}
    yield Case("stationary_distribution", m.stationary_distribution, (p,), law)
    yield Case("to_lgssm", m.to_lgssm, (p,), law, False)

    def steps() -> Any:
        return [lgssm_peers.bind(space, gappy).smooth(smoother_output=3 | 16).smoothed_state for _ in range(5)]

    fit = functools.partial(m.fit_em, max_iters=5, tol=0)
    yield fitted(
        "fit_em, 5 iterations, 10% missing, at most 5,000 steps", fit, (p, gappy), {"statsmodels, E steps only": steps}
    )


MODELS = (lgssm, hmm, markov, ar)
