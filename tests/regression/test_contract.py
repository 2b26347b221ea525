"""The rules for every model of `y` given `x`."""

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxinfer as ji
from tests.regression import oracles
from tests.support import assert_close, cast, item

X, SCORE = oracles.features("ordinary")
COUNTS = np.float32(np.arange(80) % 3)


class Model(NamedTuple):
    module: ModuleType
    fit: Callable
    y: np.ndarray


def _model(module, y, **options):
    return Model(module, functools.partial(module.fit, **options), y)


MODELS = {
    "linear": _model(ji.linear_regression, oracles.targets(SCORE), prior_precision=2.0, noise_variance=0.5),
    "bayesian": _model(ji.bayesian_regression, oracles.targets(SCORE)),
    "logistic": _model(ji.logistic_regression, oracles.labels(SCORE), prior_precision=2.0),
}
VARIANTS = {
    "relevance": _model(ji.bayesian_regression, oracles.targets(SCORE), per_feature=True, tol=1e-15),
    "probit": _model(ji.logistic_regression, oracles.labels(SCORE), link="probit", prior_precision=2.0),
    "softmax": _model(ji.logistic_regression, oracles.labels(SCORE, 3), num_classes=3, prior_precision=2.0),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


def test_bootstrap_fits_under_vmap_equal_fits_to_repeated_rows(model):
    counts = np.random.default_rng(0).multinomial(80, np.full(80, 1 / 80), 3)
    fits = jax.jit(jax.vmap(lambda weights: model.fit(X, model.y, sample_weight=weights)))(counts)
    for i, count in enumerate(counts):
        expected, fit = model.fit(X.repeat(count, 0), model.y.repeat(count)), item(fits, i)
        assert_close(
            (fit.params, fit.loss, fits.params.intercept[i]),
            (expected.params, expected.loss, expected.params.intercept),
            1e-4,
        )
        assert isinstance(fit, ji.Fit) and fit.converged and fit.loss == fit.loss_history[-1]


@pytest.mark.parametrize("name", MODELS | VARIANTS)
def test_fits_are_differentiable_in_the_data_the_weights_and_the_prior(name, x64):
    model, direction = (MODELS | VARIANTS)[name], np.random.default_rng(0).normal(size=X.shape)

    def along(t):
        y = model.y + t * direction[:, 0] if model.y.dtype.kind == "f" else model.y
        prior = {"prior_precision": 2 + 9 * t} if "prior_precision" in model.fit.keywords else {}
        fit = model.fit(X + t * direction, y, sample_weight=(COUNTS + 1) * (1 + t * direction[:, 1]), **prior)
        return fit.loss + sum(jnp.sin(leaf / 2).sum() for leaf in jax.tree.leaves(fit.params))

    both, h = jax.jit(jax.value_and_grad(along)), 1e-4
    (up, slope_up), (down, slope_down) = both(h), both(-h)
    np.testing.assert_allclose(both(0.0)[1], (up - down) / (2 * h), rtol=1e-4)
    if name in ("linear", "logistic"):
        np.testing.assert_allclose(jax.jit(jax.hessian(along))(0.0), (slope_up - slope_down) / (2 * h), rtol=1e-4)


def test_precision_follows_the_input(model, x64):
    for dtype in (np.float32, np.float64):
        y = model.y.astype(dtype if model.y.dtype.kind == "f" else float)
        result = jax.eval_shape(model.fit, cast(X, dtype), y)
        scores = jax.eval_shape(model.module.log_prob, result.params, cast(X, dtype), y)
        assert {x.dtype for x in jax.tree.leaves((result[:3], scores))} == {np.dtype(dtype)}


def test_products_lower_for_cuda_at_full_precision(model):
    def score(x):
        return model.module.log_likelihood(model.fit(x, model.y).params, x, model.y)

    text = jax.jit(jax.value_and_grad(score)).trace(np.tile(X, 4)).lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu" not in text and "callback" not in text
    assert all("HIGHEST" in line for line in re.findall("dot_general.*", text))


def test_a_large_fit_makes_no_copy_of_the_data(model):
    x, y = jax.ShapeDtypeStruct((10**6, 40), np.float32), jax.ShapeDtypeStruct((10**6,), model.y.dtype)
    assert jax.jit(model.fit).lower(x, y).compile().memory_analysis().temp_size_in_bytes < 0.25 * 4 * 40 * 10**6


@pytest.mark.parametrize("convert", [jnp.asarray, np.ndarray.tolist, pd.DataFrame, np.float64])
def test_any_container_gives_the_same_fit_and_compiles_nothing_more(model, convert, caplog):
    expected = model.fit(X, model.y)
    x, y = convert(X), pd.Series(model.y)
    with jax.log_compiles():
        assert_close(model.fit(x, y), expected, 0)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_log_likelihood_is_the_weighted_sum_of_log_prob(model):
    params = model.fit(X, model.y).params
    total = model.module.log_likelihood(
        jax.tree.map(lambda x: x.tolist(), params), X, model.y[:, None], sample_weight=COUNTS
    )
    assert_close(total, COUNTS @ model.module.log_prob(params, X, model.y), 1e-5)


def spoil(a, value):
    a = a.astype(np.float32)
    a[3] = value
    return a


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (spoil(x, np.nan), y), "x is NaN at row 3, column 0; this model takes no missing values"),
        (lambda x, y: (x, spoil(y, np.nan)), "y is NaN at row 3"),
        (lambda x, y: (spoil(x, -np.inf), y), "x must be finite, but is infinite"),
        (lambda x, y: (x, spoil(y, np.inf)), "y must be finite, but is infinite"),
        (lambda x, y: (x, y[1:]), r"y must have one entry for each of the 80 rows of x, but got shape \(79,\)"),
        (lambda x, y: (x, None), "y must hold real numbers"),
        (lambda x, y: (x[None], y), "x must have shape"),
        (lambda x, y: (x[:0], y[:0]), "must not be empty"),
        (lambda x, y: (x.astype(str), y), "real numbers"),
    ],
)
def test_bad_data_are_named(model, change, message):
    for function in (model.fit, functools.partial(model.module.log_prob, model.fit(X, model.y).params)):
        with pytest.raises(ValueError, match=message):
            function(*change(X, model.y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": -COUNTS}, "sample_weight must be non-negative"),
        ({"sample_weight": 0 * COUNTS}, "all are zero"),
        ({"sample_weight": COUNTS[1:]}, "sample_weight must have one entry for each"),
        ({"prior_precision": -1.0}, "prior_precision must be (non-negative|positive)"),
        ({"prior_precision": [1.0, 2.0]}, r"prior_precision must have shape \(\) or \(5,\)"),
        ({"intercept": "yes"}, "intercept must be True or False"),
        ({"x": X.astype(float) + 1e10}, "float32 would erase"),
        ({"x": X * 1e30}, "overflow float32"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": X, "y": model.y} | options)


def test_misplaced_arguments_get_a_hint(model):
    fit = model.fit(X, model.y)
    for params, x, hint in (
        (fit, X, "pass its .params"),
        (fit.params, X.T, "transpose"),
        (fit.params, X[0], "one row"),
    ):
        with pytest.raises(ValueError, match=hint):
            model.module.predict(params, x)


def test_traced_bad_values_give_nan(model):
    fit = jax.jit(lambda x, weights: model.fit(x, model.y, sample_weight=weights))
    for result in (fit(spoil(X, np.inf), COUNTS), fit(spoil(X, np.nan), COUNTS), fit(X, spoil(COUNTS, -1))):
        assert np.isnan(result.loss) and np.isnan(result.params.weights).all() and not result.converged
