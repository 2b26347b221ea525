"""The peers' ways of doing the hidden Markov jobs. Each yields its variants, or nothing for a job that it cannot do."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Contender
from bench.sequences import EM_STEPS, Problem, Variants, jitted


def _family(params: Any) -> str:
    return type(params.emission).__name__


def to_dynamax(params: Any, y: Any) -> tuple[Any, ...]:
    """Its models score each step with these distributions; one call for all steps is the faster way."""
    from tensorflow_probability.substrates.jax import distributions as tfd

    e, family = params.emission, _family(params)
    if family == "Categorical":
        table = jnp.log(e.probs).T[y]
    elif family == "Poisson":
        table = tfd.Poisson(e.rate).log_prob(y[:, None]).sum(-1)
    elif family == "Gaussian":
        table = tfd.MultivariateNormalTriL(e.mean, jnp.linalg.cholesky(e.cov)).log_prob(y[:, None])
    else:
        table = tfd.MultivariateNormalDiag(e.mean, jnp.sqrt(e.variance)).log_prob(y[:, None])
    return params.initial_probs, params.transition_matrix, table


def dynamax(task: str, problem: Problem) -> Variants:
    from dynamax import hidden_markov_model as models

    family = _family(problem.params)

    def filter(params: Any, y: Any) -> dict[str, Any]:
        result = models.hmm_filter(*to_dynamax(params, y))
        return {"probs": result.filtered_probs, "log_likelihood": result.marginal_loglik}

    def smoother(params: Any, y: Any, function: Any = models.hmm_smoother) -> dict[str, Any]:
        result = function(*to_dynamax(params, y))
        return {"probs": result.smoothed_probs, "counts": result.trans_probs, "log_likelihood": result.marginal_loglik}

    def parallel(params: Any, y: Any) -> dict[str, Any]:
        result = models.parallel_hmm_smoother(*to_dynamax(params, y))
        return {"probs": result.smoothed_probs, "log_likelihood": result.marginal_loglik}

    def gradient(params: Any, y: Any) -> dict[str, Any]:
        value, slopes = jax.value_and_grad(lambda p: filter(p, y)["log_likelihood"])(params)
        return {
            "log_likelihood": value,
            "transition_matrix": slopes.transition_matrix,
            "emission": jax.tree.leaves(slopes.emission)[0],
        }

    def em(params: Any, y: Any) -> dict[str, Any]:
        e = params.emission
        flat = {"initial_probs_concentration": 1.0 + 1e-6, "transition_matrix_concentration": 1.0 + 1e-6}
        model = models.GaussianHMM(*e.mean.shape, **flat)
        start, properties = model.initialize(
            initial_probs=params.initial_probs,
            transition_matrix=params.transition_matrix,
            emission_means=e.mean,
            emission_covariances=e.cov,
        )

        def step(carry: Any, _: None) -> tuple[Any, None]:
            statistics, _ = jax.vmap(lambda y: model.e_step(carry[0], y, None))(y.reshape(-1, *y.shape[-2:]))
            return model.m_step(carry[0], properties, statistics, carry[1]), None

        (fitted, _), _ = jax.lax.scan(step, (start, model.initialize_m_step_state(start, properties)), length=EM_STEPS)
        return {"transition_matrix": fitted.transitions.transition_matrix, "means": fitted.emissions.means}

    functions = {
        "filter": filter,
        "smoother": smoother,
        "likelihood": lambda params, y: {"total": filter(params, y)["log_likelihood"]},
        "Viterbi": lambda params, y: {"states": models.hmm_posterior_mode(*to_dynamax(params, y))},
        "gradient": gradient,
        "gradient of the smoother": lambda params, y: {
            "transition_matrix": jax.grad(lambda p: (smoother(p, y)["probs"] ** 2).sum())(params).transition_matrix
        },
    }
    if task == "EM":
        if family == "Gaussian":
            yield "dynamax", jitted(em, problem, vmap=False)
    elif task in functions and not (task == "smoother" and problem.is_long_on_gpu):
        yield "dynamax", jitted(functions[task], problem)
    if task == "smoother" and problem.is_long_on_gpu:
        yield "dynamax parallel", jitted(parallel, problem)
    elif task == "smoother":
        yield "dynamax two-filter", jitted(lambda p, y: smoother(p, y, models.hmm_two_filter_smoother), problem)


def to_hmmlearn(params: Any) -> Any:
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    params = jax.tree.map(lambda x: x.astype(float), params)
    e, family = params.emission, _family(params)
    options = {"implementation": "scaling", "init_params": "", "n_iter": EM_STEPS, "tol": -np.inf}
    size = len(params.initial_probs)
    if family == "Categorical":
        model = hmm.CategoricalHMM(size, **options)
        model.emissionprob_ = e.probs / e.probs.sum(1, keepdims=True)
    elif family == "Poisson":
        model = hmm.PoissonHMM(size, **options)
        model.lambdas_ = e.rate
    else:
        model = hmm.GaussianHMM(size, "full" if family == "Gaussian" else "diag", covars_prior=0, **options)
        model.means_, model.covars_ = e.mean, e.cov if family == "Gaussian" else e.variance
    model.startprob_ = params.initial_probs / params.initial_probs.sum()
    model.transmat_ = params.transition_matrix / params.transition_matrix.sum(1, keepdims=True)
    return model


def hmmlearn(task: str, problem: Problem) -> Variants:
    if task not in ("smoother", "likelihood", "Viterbi", "EM") or problem.own or jax.default_backend() != "cpu":
        return
    params, family = problem.params, _family(problem.params)
    steps = problem.y.shape[: None if family == "Categorical" else -1]
    y = problem.y.reshape(np.prod(steps), -1).astype(float if "Gaussian" in family else int)
    lengths = [steps[1]] * steps[0] if len(steps) == 2 else None

    model = to_hmmlearn(params)
    yield (
        "hmmlearn",
        {
            "smoother": Contender(lambda: model.predict_proba(y, lengths), lambda p: {"probs": p.reshape(*steps, -1)}),
            "likelihood": Contender(lambda: model.score(y, lengths), lambda value: {"total": np.float64(value)}),
            "Viterbi": Contender(lambda: model.predict(y, lengths), lambda path: {"states": path.reshape(steps)}),
            "EM": Contender(lambda: to_hmmlearn(params).fit(y, lengths), lambda m: {"transition_matrix": m.transmat_}),
        }[task],
    )


PEERS = (dynamax, hmmlearn)
