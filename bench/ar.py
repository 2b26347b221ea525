"""The jobs for autoregressions."""

import functools
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench.harness import Contender, Job
from jaxinfer import ar


def _series(seed: int, size: int, order: int, length: int, integrated: bool) -> np.ndarray:
    """A stable series; or its running sum, whose lags are nearly collinear."""
    rng = np.random.default_rng(seed)
    rotations = np.linalg.qr(rng.normal(size=(order, size, size)))[0]
    weights = 0.9 * rng.dirichlet(np.ones(order))[:, None, None]
    params = ar.Params(weights * rotations, np.zeros(size), (np.eye(size) + 1) / 2)
    y = np.asarray(ar.sample(jax.random.key(seed), params, length), float)
    return (10 + (y.cumsum(0) if integrated else y)).astype(np.float32)


def _read(fit: Any) -> dict[str, Any]:
    return {"coefficients": fit.params.coefficients, "noise_cov": fit.params.noise_cov, "loss": fit.loss}


def _statsmodels(y: np.ndarray, order: int) -> dict[str, Contender]:
    """Each builds its model from float64 data, fits it, and evaluates only the lazy results that jaxinfer returns."""
    from statsmodels.tsa.api import VAR, AutoReg

    y = y.astype(float)

    def scalar() -> dict[str, Any]:
        result = AutoReg(y[:, 0], order).fit()
        return {"coefficients": result.params[1:, None, None], "noise_cov": result.sigma2, "loss": -result.llf}

    def vector() -> dict[str, Any]:
        result = VAR(y).fit(order)
        return {"coefficients": result.coefs, "noise_cov": result.sigma_u_mle, "loss": -result.llf}

    return {"statsmodels AutoReg": Contender(scalar)} if y.shape[1] == 1 else {"statsmodels VAR": Contender(vector)}


def jobs(seed: int, peers: str) -> Iterator[Job]:
    """The jobs for the default device."""

    def job(size: int, order: int, length: int, integrated: bool, plain: bool) -> Job:
        def build() -> tuple[Contender, dict[str, Contender]]:
            y, fit = _series(seed, size, order, length, integrated), functools.partial(ar.fit, order=order)
            call = functools.partial(fit, y) if plain else functools.partial(jax.jit(fit), jax.device_put(y))
            others = _statsmodels(y, order) if importlib.util.find_spec("statsmodels") else {}
            return Contender(call, _read), {name: peer for name, peer in others.items() if re.search(peers, name)}

        labels = ["AR fit", f"D={size}", f"order {order}", f"T={length:,}"]
        return Job(", ".join(labels + ["unit roots"] * integrated + ["plain call"] * plain), 3, build)

    for size, order, length, integrated in (
        (1, 2, 200, False),
        (3, 2, 200, False),
        (3, 4, 2_000, True),
        (1, 8, 1_000_000, False),
        (4, 4, 100_000, False),
        (4, 4, 100_000, True),
        (20, 5, 20_000, False),
        (20, 5, 20_000, True),
    ):
        yield from (job(size, order, length, integrated, plain) for plain in (True, False))
