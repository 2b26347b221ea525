"""The rules for every model. A model joins by adding an entry to `MODELS`."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxinfer as ji
from jaxinfer.constraints import declared, positive_semidefinite
from tests.ar import oracles as ar_models
from tests.hmm import models as hmm_models
from tests.lgssm import models as lgssm_models
from tests.support import KEY, assert_close, cast, item, stack


class Model(NamedTuple):
    module: ModuleType
    example: Callable[[int], tuple[Any, np.ndarray]]  # float32 parameters and 2-D data, from a seed
    inference: tuple[str, ...]  # the functions of (params, data), besides the likelihoods


def _ar_with_a_gap(seed):
    """Without a gap, EM would end in one step."""
    params, y = ar_models.ordinary(seed, order=1)
    y[5] = np.nan
    return params, y


MODELS = {
    "lgssm": Model(ji.lgssm, lambda seed: lgssm_models.ordinary(seed, 2, 2, 12, 0), ("filter", "smooth", "residuals")),
    "hmm": Model(ji.hmm, lambda seed: hmm_models.ordinary(seed, states=2, length=40), ("filter", "smooth", "viterbi")),
    "ar": Model(ji.ar, _ar_with_a_gap, ()),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


@pytest.fixture(
    params=[(name, verb) for name, m in MODELS.items() for verb in ("log_prob", *m.inference)], ids="-".join
)
def verb(request):
    """A function of `(params, data)`, and its model."""
    name, function = request.param
    return getattr(MODELS[name].module, function), MODELS[name]


def test_parameters_are_frozen_pytrees_that_check_nothing(model):
    params, _ = model.example(0)
    name = dataclasses.fields(params)[0].name
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(params, name, 0)
    assert getattr(params.replace(**{name: "anything"}), name) == "anything"
    assert type(jax.tree.map(np.negative, params)) is type(params)
    assert 0 < model.module.num_params(params) <= sum(x.size for x in jax.tree.leaves(params))


def test_jit_and_vmap_agree_with_plain_calls(verb):
    function, model = verb
    problems = [model.example(seed) for seed in range(2)]
    assert_close(jax.jit(jax.vmap(function))(*stack(problems)), stack([function(*p) for p in problems]), 1e-5)


def test_precision_follows_the_input(verb, x64):
    function, model = verb
    for dtype in (np.float32, np.float64):
        result = jax.eval_shape(function, *cast(model.example(0), dtype))
        assert {x.dtype for x in jax.tree.leaves(result)} - {np.dtype(np.int32)} == {np.dtype(dtype)}


def test_forward_and_reverse_derivatives_agree_with_finite_differences(model, x64):
    params, data = cast(model.example(0), np.float64)
    direction, _ = cast(model.example(1), np.float64)

    def along(t):
        return model.module.log_likelihood(jax.tree.map(lambda x, d: x + t * d, params, direction), data)

    slope, h = jax.jit(jax.grad(along)), 1e-5
    np.testing.assert_allclose([slope(0.0), jax.jacfwd(along)(0.0)], (along(h) - along(-h)) / (2 * h), rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.hessian(along))(0.0), (slope(h) - slope(-h)) / (2 * h), rtol=1e-6)


def test_log_likelihood_sums_log_prob(model):
    params, data = model.example(0)
    batch = np.stack([data, data[::-1]])
    assert_close(model.module.log_likelihood(params, batch), model.module.log_prob(params, batch).sum(), 1e-6)


@pytest.mark.parametrize(
    "convert",
    [
        jnp.asarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: x.astype(np.int8),
        lambda x: x > 0,
        np.float16,
        np.float64,
    ],
)
def test_any_numeric_container_gives_the_same_result(model, convert):
    params, data = model.example(0)
    data = (data > 0).astype(np.float32)
    result = model.module.log_prob(params, convert(data))
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, model.module.log_prob(params, data))


def test_nullable_and_masked_entries_are_missing(model):
    params, data = model.example(0)
    data[3, 1] = np.nan
    for other in (pd.DataFrame(data).astype("Float32"), np.ma.array(np.nan_to_num(data), mask=np.isnan(data))):
        np.testing.assert_array_equal(model.module.log_prob(params, other), model.module.log_prob(params, data))


def test_parameters_may_be_lists(model):
    params, data = model.example(0)
    as_lists = jax.tree.map(np.ndarray.tolist, params)
    np.testing.assert_array_equal(model.module.log_prob(as_lists, data), model.module.log_prob(params, data))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: np.where(x == np.nanmax(x), np.inf, x), "infinite"),
        (lambda x: jnp.where(x == np.nanmax(x), -jnp.inf, x), "infinite"),
        (lambda x: x[:, :1], r"must have shape .* but got \(\d+, 1\)"),
        (lambda x: x[:0], "empty"),
        (lambda x: x.astype(str), "real numbers"),
        (lambda x: x.astype(complex), "real numbers"),
        (lambda x: None, "real numbers"),
        (lambda x: [[1.0, 2.0], [1.0]], "rectangular"),
        (lambda x: x.astype(float) + 1e10, "float32 would erase"),
    ],
)
def test_bad_data_are_named(verb, spoil, message):
    function, model = verb
    params, data = model.example(0)
    with pytest.raises(ValueError, match=message):
        function(params, spoil(data))


def test_shapes_are_checked_while_tracing(verb):
    function, model = verb
    params, data = model.example(0)
    with pytest.raises(ValueError, match="must have shape"):
        jax.jit(function)(params, data[:, :1])


def test_invalid_values_are_errors_when_concrete_and_nan_when_traced(model):
    params, data = model.example(0)
    traced = jax.jit(model.module.log_likelihood)
    assert np.isnan(traced(params, np.where(data == np.nanmax(data), np.inf, data)))
    for name, value, constraint in declared(params):
        if constraint is positive_semidefinite:
            for indefinite in (-value, (1.01 - 0.01 * np.eye(value.shape[-1]) + 0 * value).astype(np.float32)):
                spoilt = jax.tree.map(lambda x, old=value, new=indefinite: new if x is old else x, params)
                with pytest.raises(ValueError, match=f"{name} must be symmetric positive semi-definite"):
                    model.module.log_likelihood(spoilt, data)
                assert np.isnan(traced(spoilt, data))


def test_sampling_is_determined_by_the_key(model):
    params, _ = model.example(0)
    first, again, other = (model.module.sample(key, params, 5) for key in (KEY, KEY, jax.random.key(1)))
    assert_close(first, again, 0)
    assert not np.allclose(jax.tree.leaves(first)[-1], jax.tree.leaves(other)[-1])


def test_a_fit_reports_its_loss_and_history(model):
    params, data = model.example(0)
    result = model.module.fit_em(params, data, max_iters=3, tol=0)
    assert isinstance(result, ji.Fit) and result.num_iters == 3 and not result.converged
    assert result.loss == result.loss_history[-1] and result.loss_history.shape == (3,)
    assert_close(result.loss, -model.module.log_likelihood(result.params, data), 1e-5)
    assert_close(result.loss_history[0], model.module.fit_em(params, data, max_iters=1, tol=0).loss, 1e-5)
    with pytest.warns(ji.ConvergenceWarning, match="did not converge in 3 steps"):
        model.module.fit_em(params, data, max_iters=3)


def test_fits_compose_with_jit_and_vmap(model):
    problems = [model.example(seed) for seed in range(2)]

    def fit(params, data):
        return model.module.fit_em(params, data, max_iters=3, tol=0.3)

    result = jax.jit(jax.vmap(fit))(*stack(problems))
    for i, problem in enumerate(problems):
        expected = model.module.fit_em(*problem, max_iters=3, tol=0.3)
        assert_close(item(result, i), expected, 1e-3)


def test_a_fixed_number_of_steps_is_differentiable(model, x64):
    params, data = cast(model.example(0), np.float64)

    def loss(t):
        fit = model.module.fit_em(params, data + t * np.nan_to_num(data[::-1]), max_iters=2, tol=0)
        return fit.loss + sum(x.sum() for x in jax.tree.leaves(fit.params))

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(0.0), (loss(1e-5) - loss(-1e-5)) / 2e-5, rtol=1e-5)
    with pytest.raises(ValueError, match="Pass tol=0"):
        jax.grad(lambda x: model.module.fit_em(params, x).loss)(data)


def test_an_unknown_frozen_name_lists_the_valid_ones(model):
    params, data = model.example(0)
    with pytest.raises(ValueError, match=f"unknown field 'nope'; the fields are {next(declared(params))[0]}"):
        model.module.fit_em(params, data, frozen=("nope",))


def test_repeated_calls_compile_nothing(verb, caplog):
    function, model = verb
    function(*model.example(0))
    with jax.log_compiles():
        function(*model.example(1))
    assert not caplog.records
