"""Hard inputs whose answers were computed in high precision."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxinfer import bayesian_regression, linear_regression, logistic_regression


def linear(x, y, x_test, sample_weight=None, **_):
    params = linear_regression.fit(x, y, sample_weight=sample_weight).params
    return {"weights": params.weights, "predictions": linear_regression.predict(params, x_test)}


def bayesian(x, y, x_test, prior_precision, noise_precision, **_):
    params = bayesian_regression.fit(x, y, prior_precision=prior_precision, noise_variance=1 / noise_precision).params
    law = bayesian_regression.predict(params, x_test)
    return {"weights": params.weights, "predictions": law.mean, "predictive_variance": law.variance}


def logistic(x, y, prior_precision, **_):
    params = logistic_regression.fit(x, y, prior_precision=prior_precision).params
    score = logistic_regression.log_likelihood(params, x, y)
    return {"weights": params.weights, "intercept": params.intercept, "log_likelihood": score}


def probit(x, weights, intercept, **_):
    def row(z):
        params = logistic_regression.Params(weights, intercept, link="probit")
        return logistic_regression.log_likelihood(params, z[None], [1])

    derivatives = {"row_log_likelihood": row, "row_slope": jax.grad(row), "row_curvature": jax.hessian(row)}
    return {name: jax.jit(jax.vmap(f))(np.float32(x)[:, 0]) for name, f in derivatives.items()}


@pytest.mark.parametrize("path", sorted((Path(__file__).parent / "cases").glob("*.json")), ids=lambda path: path.stem)
def test_the_known_answer_comes_out(path):
    case = json.loads(path.read_text())
    run = {"linreg": linear, "bayes": bayesian, "logistic": logistic, "probit": probit}[path.stem.split("_")[0]]
    got = run(**case["inputs"])
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(got[name], expected, **case["tolerance"][name], err_msg=name)
