"""The jobs for score matching and `minimize`."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxinfer as ji
from bench.harness import Contender, Job, installed, unchecked
from jaxinfer import lgssm, score_matching

WEEKS = 365.25 / 7


def _network(params: list[Any], point: Any) -> Any:
    for matrix, bias in params[:-1]:
        point = jnp.tanh(point @ matrix + bias)
    return point @ params[-1]


def _experts(params: list[Any], point: Any) -> Any:
    return -(params[1] * jnp.log1p((point @ params[0][0]) ** 2)).sum()


def _gaussian(params: list[Any], point: Any) -> Any:
    precision, mean = params[0]
    return -(point - mean) @ precision @ (point - mean) / 2


DENSITIES = {"network": _network, "experts": _experts, "Gaussian": _gaussian}


@jax.default_matmul_precision("highest")
def _by_hessian(density: Callable[..., Any], params: Any, x: Any) -> Any:
    def term(point: Any) -> Any:
        return jnp.trace(jax.hessian(density, 1)(params, point)) + (jax.grad(density, 1)(params, point) ** 2).sum() / 2

    return jax.vmap(term)(x).mean()


def _score_job(seed: int, peers: str, name: str, rows: int, *widths: int) -> Job:
    def build() -> tuple[Contender, dict[str, Contender]]:
        rng = np.random.default_rng(seed)

        def draw(*shape: int) -> Any:
            return jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, np.float32)

        params = [*((draw(a, b), draw(b)) for a, b in itertools.pairwise(widths)), draw(widths[-1])]
        x = draw(rows, widths[0]) * rows**0.5

        def contender(loss: Callable[..., Any]) -> Contender:
            run = jax.jit(jax.value_and_grad(functools.partial(loss, DENSITIES[name])))
            return Contender(lambda: run(params, x), lambda out: {"loss": out[0], "slope": ravel_pytree(out[1])[0]})

        others = {"Hessian trace": contender(_by_hessian)} if re.search(peers, "Hessian trace") else {}
        return contender(score_matching.loss), others

    return Job(f"score matching gradient, {name} {'-'.join(map(str, widths))}, N={rows:,}", 2, build)


@ji.parameters
class Variances:
    values: Any = ji.field(constraint=ji.constraints.positive)


def _co2_loss(variances: Variances, y: Any, harmonics: int) -> Any:
    observation, level, seasonal = variances.values
    model = lgssm.structural(
        observation_variance=observation,
        level_variance=level,
        slope_variance=0.0,
        seasonal_variance=seasonal,
        period=WEEKS,
        num_harmonics=harmonics,
    )
    return -lgssm.log_likelihood(model, y)


def _co2_job(peers: str, harmonics: int) -> Job:
    def build() -> tuple[Contender, dict[str, Contender]]:
        import statsmodels.api as sm

        y, start = sm.datasets.co2.load_pandas().data["co2"].to_numpy(), np.full(3, 0.1)
        season = [{"period": WEEKS, "harmonics": harmonics}]
        model = sm.tsa.UnobservedComponents(y, "local linear deterministic trend", freq_seasonal=season)
        others = {
            f"statsmodels, {name}": Contender(
                functools.partial(model.fit, disp=False, return_params=True, maxiter=500, **options),
                lambda params: {"logs": np.log(params)},
                unchecked(1),
                compiles=False,
            )
            for name, options in {"own start": {}, "same start": {"start_params": start}}.items()
            if re.search(peers, "statsmodels")
        }
        run = functools.partial(ji.minimize, _co2_loss, Variances(start), y, harmonics)
        return Contender(run, lambda fit: {"logs": np.log(fit.params.values)}), others

    return Job(f"minimize, weekly CO2, {harmonics} harmonics", 5, build)


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""
    for name, *sizes in (
        ("network", 500, 2, 32, 32),
        ("network", 20_000, 2, 64, 64),
        ("network", 5_000, 10, 100, 100),
        ("network", 3_000, 50, 128),
        ("experts", 5_000, 64, 64),
        ("Gaussian", 20_000, 30, 30),
    ):
        yield _score_job(seed, peers, name, *sizes)
    if installed("statsmodels", ""):
        yield from (_co2_job(peers, harmonics) for harmonics in (1, 2, 3, 4))
