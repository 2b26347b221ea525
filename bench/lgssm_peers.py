"""The peers' ways of doing the state-space jobs. Each yields its variants, or nothing for a job that it cannot do."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Contender
from bench.sequences import EM_STEPS, Problem, Variants, jitted
from jaxinfer.lgssm import Params

FIELDS = ("transition_matrix", "transition_cov", "emission_matrix", "emission_cov")


def _differentiated(task: str, infer: Callable[[Params, Any, bool], dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """A task of a JAX peer, from its `infer(params, y, smooth)`."""

    def gradient(params: Params, y: Any) -> dict[str, Any]:
        value, slopes = jax.value_and_grad(lambda p: infer(p, y, False)["log_likelihood"])(params)
        slopes = {name: getattr(slopes, name) for name in FIELDS}
        return {"log_likelihood": value} | {n: (g + g.T) / 2 if n.endswith("cov") else g for n, g in slopes.items()}

    return {
        "filter": lambda params, y: infer(params, y, False),
        "smoother": lambda params, y: infer(params, y, True),
        "likelihood": lambda params, y: {"log_likelihood": infer(params, y, False)["log_likelihood"]},
        "gradient": gradient,
        "gradient of the smoother": lambda params, y: {
            "transition_matrix": jax.grad(lambda p: (infer(p, y, True)["means"] ** 2).sum())(params).transition_matrix
        },
    }[task]


def to_dynamax(p: Params) -> Any:
    from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

    return make_lgssm_params(p.initial_mean, p.initial_cov, *(getattr(p, name) for name in FIELDS))


def dynamax(task: str, problem: Problem) -> Variants:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, inference, parallel_inference

    if problem.has_gaps:
        return
    module = parallel_inference if problem.is_long_on_gpu else inference

    def infer(params: Params, y: Any, smooth: bool) -> dict[str, Any]:
        result = (module.lgssm_smoother if smooth else module.lgssm_filter)(to_dynamax(params), y)
        kind = "smoothed" if smooth else "filtered"
        means, covs = getattr(result, f"{kind}_means"), getattr(result, f"{kind}_covariances")
        return {"means": means, "covs": covs, "log_likelihood": result.marginal_loglik}

    def em(params: Params, y: Any) -> dict[str, Any]:
        # Its own fit_em compiles anew on every call, so the steps are put under one jit here.
        model = LinearGaussianSSM(
            len(params.initial_mean), y.shape[1], has_dynamics_bias=False, has_emissions_bias=False
        )
        start, properties = model.initialize(jax.random.key(0))
        given = to_dynamax(params)

        def fill(part: Any, source: Any) -> Any:
            return part._replace(weights=source.weights, cov=source.cov)

        def step(current: Any, _: None) -> tuple[Any, None]:
            statistics = jax.tree.map(lambda x: jnp.asarray(x)[None], model.e_step(current, y)[0])
            return model.m_step(current, properties, statistics, None)[0], None

        start = type(start)(given.initial, fill(start.dynamics, given.dynamics), fill(start.emissions, given.emissions))
        end, _ = jax.lax.scan(step, start, length=EM_STEPS)
        return dict(
            zip(FIELDS, (end.dynamics.weights, end.dynamics.cov, end.emissions.weights, end.emissions.cov), strict=True)
        )

    name = "dynamax parallel" if problem.is_long_on_gpu else "dynamax"
    yield name, jitted(em if task == "EM" else _differentiated(task, infer), problem)


def cuthbert(task: str, problem: Problem) -> Variants:
    import cuthbert
    from cuthbert.gaussian import kalman

    parallel = problem.is_long_on_gpu

    def infer(p: Params, y: Any, smooth: bool) -> dict[str, Any]:
        initial, moves, errors = map(jnp.linalg.cholesky, (p.initial_cov, p.transition_cov, p.emission_cov))

        def dynamics(now: tuple[Any, Any]) -> tuple[Any, Any, Any]:
            # It moves before it observes, so the first move forgets the state and draws from the initial law.
            first = (0 * p.transition_matrix, p.initial_mean, initial)
            return jax.tree.map(lambda a, b: jnp.where(now[0], a, b), first, (p.transition_matrix, 0, moves))

        def observation(now: tuple[Any, Any]) -> tuple[Any, Any, Any, Any]:
            return p.emission_matrix, jnp.zeros_like(now[1]), errors, now[1]

        model = kalman.build_filter(p.initial_mean, initial, dynamics, observation)
        states = cuthbert.filter(model, (jnp.arange(len(y)) == 0, y), model.init_prepare(), parallel=parallel)
        likelihood = states.log_normalizing_constant[-1]
        if smooth:
            states = cuthbert.smoother(kalman.build_smoother(dynamics), states, parallel=parallel)
        return {
            "means": states.mean[1:],
            "covs": (states.chol_cov @ states.chol_cov.mT)[1:],
            "log_likelihood": likelihood,
        }

    if task != "EM":
        yield "cuthbert parallel" if parallel else "cuthbert", jitted(_differentiated(task, infer), problem)


def bind(p: Params, y: np.ndarray, univariate: bool = False) -> Any:
    """The model and the data in statsmodels."""
    from statsmodels.tsa.statespace.simulation_smoother import SimulationSmoother

    size, states = p.emission_matrix.shape
    model = SimulationSmoother(size, states, filter_univariate=univariate)
    model.bind(y.astype(float))
    for theirs, ours in zip(("transition", "state_cov", "design", "obs_cov"), FIELDS, strict=True):
        model[theirs] = getattr(p, ours).astype(float).mT.T
    model["selection"] = np.eye(states)
    model.initialize_known(p.initial_mean.astype(float), p.initial_cov.astype(float))
    return model


def unused_outputs() -> int:
    """What statsmodels' filter need not keep."""
    from statsmodels.tsa.statespace import kalman_filter

    names = ("FORECAST", "STD_FORECAST", "GAIN", "SMOOTHING", "PREDICTED")
    return functools.reduce(operator.or_, (getattr(kalman_filter, f"MEMORY_NO_{name}") for name in names))


def statsmodels(task: str, problem: Problem) -> Variants:
    from statsmodels.tsa.statespace import kalman_smoother

    # Its gradient is one filter per parameter, and it has no EM for a general model.
    if task not in ("filter", "smoother", "likelihood") or jax.default_backend() != "cpu":
        return
    warnings.filterwarnings("ignore", "The univariate filtering approach")
    unused = unused_outputs()
    wanted = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV

    def run(model: Any) -> dict[str, Any]:
        if task == "likelihood":
            return {"log_likelihood": model.loglike()}
        if task == "filter":
            result = model.filter(conserve_memory=unused)
            means, covs = result.filtered_state, result.filtered_state_cov
        else:
            result = model.smooth(smoother_output=wanted, update_representation=False, update_filter=False)
            return {"means": result.smoothed_state.T, "covs": result.smoothed_state_cov.T}
        return {"means": means.T, "covs": covs.T, "log_likelihood": result.llf_obs.sum()}

    def stack(results: list[dict[str, Any]]) -> dict[str, Any]:
        return jax.tree.map(lambda *x: np.stack(x).reshape(problem.y.shape[:-2] + np.shape(x[0])), *results)

    for univariate in (False, True):
        models = [
            bind(jax.tree.map(lambda x, i=i: x[i], problem.params) if problem.own else problem.params, y, univariate)
            for i, y in enumerate(problem.y.reshape(-1, *problem.y.shape[-2:]))
        ]
        name = "statsmodels univariate" if univariate else "statsmodels"
        yield name, Contender(lambda models=models: [run(model) for model in models], stack)


def simdkalman(task: str, problem: Problem) -> Variants:
    import simdkalman

    # It loops over time in Python, takes one transition matrix, and drops a whole row when one entry is missing.
    suits = problem.y.ndim == 3 and not problem.own and (problem.y.shape[-1] == 1 or not problem.has_gaps)
    if task not in ("filter", "smoother") or not suits or jax.default_backend() != "cpu":
        return
    p, smooth = problem.params, task == "smoother"
    model = simdkalman.KalmanFilter(*(getattr(p, name) for name in FIELDS))

    def run() -> dict[str, Any]:
        result = model.compute(
            problem.y,
            0,
            p.initial_mean[..., None],
            p.initial_cov,
            smoothed=smooth,
            filtered=not smooth,
            observations=False,
        )
        states = (result.smoothed if smooth else result.filtered).states
        return {"means": states.mean, "covs": states.cov}

    yield "simdkalman", Contender(run)


PEERS = (dynamax, cuthbert, statsmodels, simdkalman)
