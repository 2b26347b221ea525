"""The rules for every model of rows alone."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxinfer as ji
from tests.latent import oracles
from tests.support import KEY, assert_close, cast, item

X, COUNTS = oracles.ROWS, oracles.COUNTS
FITS = {
    "pca": lambda x, count=2, **options: ji.pca.fit(x, count, **options),
    "factor_analysis": lambda x, count=2, **options: ji.factor_analysis.fit(x, count, **options),
    "ica": lambda x, count=2, **options: ji.ica.fit(KEY, x, count, **options),
    "kmeans": lambda x, count=3, **options: ji.kmeans.fit(KEY, x, count, **options),
    "gmm": lambda x, count=3, **options: ji.gmm.fit(KEY, x, count, **options),
}
TAKE_GAPS = ("factor_analysis", "gmm")


@pytest.fixture(params=FITS)
def name(request):
    return request.param


def apply(name, params, x):
    module = getattr(ji, name)
    return module.predict(params, x) if name in ("kmeans", "gmm") else module.transform(params, x)


def without_gaps(name):
    return functools.partial(FITS[name], **{"allow_missing": False} if name in TAKE_GAPS else {})


def spoil(a, value):
    a = a.copy()
    a[3] = value
    return a


def test_weighted_fits_under_vmap_equal_fits_to_repeated_rows_and_bad_values_give_nan(name):
    rows = np.stack([X, spoil(X, np.inf), spoil(X, np.nan), X])
    weights = np.stack([COUNTS, COUNTS + 1, COUNTS + 1, spoil(COUNTS, -1)])
    fits = jax.jit(jax.vmap(lambda x, weights: without_gaps(name)(x, sample_weight=weights)))(rows, weights)
    fit, expected = item(fits, 0), FITS[name](X.repeat(COUNTS.astype(int), 0))
    assert_close((fit.params, fit.loss), (expected.params, expected.loss), 2e-3)
    assert isinstance(fit, ji.Fit) and fit.converged and fit.loss == fit.loss_history[-1]
    assert np.isnan(fits.loss[1:]).all() and not fits.converged[1:].any()
    assert np.isnan(jax.tree.leaves(fits.params)[0][1:]).all()


def test_precision_follows_the_input_and_products_keep_it_on_cuda(name, x64):
    def run(x):
        fit = FITS[name](x)
        return fit[:3], apply(name, fit.params, x)

    for dtype in (np.float64, np.float32):
        traced = jax.jit(run).trace(jax.ShapeDtypeStruct((10**5, 12), dtype))
        assert {x.dtype for x in jax.tree.leaves(traced.out_info)} - {np.dtype(np.int32)} == {np.dtype(dtype)}
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu" not in text and "callback" not in text
    assert all("HIGHEST" in line for line in re.findall("dot_general.*", text))


@pytest.mark.parametrize("convert", [jnp.asarray, np.ndarray.tolist, pd.DataFrame, np.float64])
def test_any_container_gives_the_same_fit_and_compiles_nothing_more(name, convert, caplog):
    expected, x = FITS[name](X), convert(X)
    with jax.log_compiles():
        assert_close(FITS[name](x), expected, 0)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_parameters_may_be_lists(name):
    params = FITS[name](X).params
    assert_close(apply(name, jax.tree.map(lambda x: x.tolist(), params), X), apply(name, params, X), 0)


@pytest.mark.parametrize(
    "x",
    [np.c_[X[:, :3], 0 * X[:, 0], 7 + 0 * X[:, 0]], X[:, [0, 0, 0, 0, 0]], X[np.arange(len(X)) % 2], 0 * X + 3, 0 * X],
    ids=["constant columns", "one column", "two rows", "one row", "zeros"],
)
def test_data_that_cannot_hold_the_model_give_a_valid_one(name, x):
    fit = FITS[name](x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((fit, apply(name, fit.params, x))))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (spoil(X, -np.inf), "x must be finite, but is infinite in float32 at row 3"),
        (spoil(X, np.nan), "x is NaN at row 3, column 0; this model takes no missing values"),
        (X[None], "x must have shape"),
        (X[:0], "must not be empty"),
        (X.astype(str), "real numbers"),
        (cast(X, float) + 1e10, "float32 would erase"),
    ],
)
def test_bad_data_are_named(name, x, message):
    with pytest.raises(ValueError, match=message):
        without_gaps(name)(x)
    if name not in TAKE_GAPS or "NaN" not in message:
        with pytest.raises(ValueError, match=message):
            apply(name, FITS[name](X).params, x)


def test_bad_arguments_are_named(name):
    fit = FITS[name](X)
    for call, message in [
        (lambda: FITS[name](X, 0), "num_c.* must be"),
        (lambda: FITS[name](X * 1e25), "overflow float32"),
        (lambda: FITS[name](X, sample_weight=-COUNTS), "sample_weight must be non-negative"),
        (lambda: apply(name, fit, X), "pass its .params"),
        (lambda: apply(name, fit.params, X.T), "transpose"),
        (lambda: apply(name, jax.tree.map(lambda x: x[None], fit.params), X), "jax.vmap"),
        *[(lambda: FITS[name](X, 1000), "must be at most the number of rows")] * (name != "ica"),
        *[(lambda: FITS[name](spoil(X.T, np.nan).T), "feature 3 has none")] * (name in TAKE_GAPS),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_free_parameters_are_counted():
    counts = {name: getattr(ji, name).num_params(fit(X).params) for name, fit in FITS.items()}
    assert counts == {"pca": 14, "factor_analysis": 19, "ica": 15, "kmeans": 15, "gmm": 62}


@pytest.mark.parametrize("name", ["factor_analysis", "kmeans", "gmm"])
def test_a_fixed_number_of_steps_is_differentiable(name, x64):
    start = jax.tree.map(lambda x: np.float64(x) * (1.1 if x.ndim == 2 else 1), FITS[name](X).params)
    direction, options = (
        np.random.default_rng(0).normal(size=X.shape),
        {"allow_missing": False} if name in TAKE_GAPS else {},
    )

    def along(t, tol=0):
        weights = (COUNTS + 1) * (1 + t * direction[:, 1])
        fit = getattr(ji, name).fit_em(start, X + t * direction, sample_weight=weights, max_iters=2, tol=tol, **options)
        return fit.loss + sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(fit.params))

    both, h = jax.jit(jax.value_and_grad(along)), 1e-5
    np.testing.assert_allclose(both(0.0)[1], (both(h)[0] - both(-h)[0]) / (2 * h), rtol=1e-5)
    with pytest.raises(ValueError, match="Pass tol=0"):
        jax.jit(jax.grad(along), static_argnums=1)(0.0, 1e-3)
