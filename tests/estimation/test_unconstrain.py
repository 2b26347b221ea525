import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

import jaxinfer as ji
from jaxinfer import constraints
from jaxinfer.distributions import Categorical, Gaussian
from tests.support import assert_close, cast, random_cov


@ji.parameters
class Everything:
    shift: jax.Array
    variance: jax.Array = ji.field(constraint=constraints.positive)
    slope: jax.Array = ji.field(constraint=constraints.interval(-1, 2))
    probs: jax.Array = ji.field(constraint=constraints.simplex)
    cov: jax.Array = ji.field(constraint=constraints.positive_definite)
    name: str = ji.field(static=True, default="all")


def everything(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-4, 4, 3)
    cov = random_cov(rng, 3, batch=(2,)) * units * units[:, None]
    return Everything(rng.normal(size=2), units, rng.uniform(-1, 2), rng.dirichlet(np.ones(4), 2), cov)


@given(st.integers(0, 2**31))
def test_constrain_gives_the_parameters_back(seed):
    params = cast(everything(seed), np.float32)
    free, constrain = ji.unconstrain(params)
    back = constrain(free)
    assert_close(back.replace(cov=None), params.replace(cov=None), 1e-5)
    scale = np.sqrt(np.einsum("kii,kjj->kij", params.cov, params.cov))
    assert_close(back.cov / scale, params.cov / scale, 1e-5)


@given(st.integers(0, 2**31), st.sampled_from([1.0, 5.0, 200.0]))
def test_every_point_is_valid(seed, reach):
    rng = np.random.default_rng(seed)
    free, constrain = ji.unconstrain(everything(0))
    moved = jax.tree.map(lambda x: x + reach * rng.normal(size=x.shape).astype(x.dtype), free)
    params = constrain(moved if reach < 100 else moved.replace(cov=free.cov))
    assert (params.variance > 0).all() and np.isfinite(params.variance).all() and -1 < params.slope < 2
    assert (params.probs > 0).all() and np.allclose(params.probs.sum(-1), 1)
    assert (params.cov == params.cov.mT).all() and np.isfinite(jnp.linalg.cholesky(params.cov)).all()


def test_the_log_jacobian_is_that_of_autodiff(x64):
    free, constrain = ji.unconstrain(everything(1))
    flat, unravel = ravel_pytree(free)

    def independent_entries(flat):
        params = constrain(unravel(flat))
        return ravel_pytree(params.replace(probs=params.probs[:, 1:], cov=params.cov[:, *np.tril_indices(3)]))[0]

    flat += np.random.default_rng(0).normal(size=flat.shape) * np.minimum(abs(flat), 1)
    expected = np.linalg.slogdet(jax.jit(jax.jacfwd(independent_entries))(flat))[1]
    np.testing.assert_allclose(constrain.log_jacobian(unravel(flat)), expected, rtol=1e-9)


def test_zeros_stay_and_their_coordinates_have_a_proper_law():
    free, constrain = ji.unconstrain(Categorical([0.0, 0.25, 0.75]))
    moved = free.replace(probs=free.probs + np.float32([2.0, np.log(3)]))
    np.testing.assert_allclose(constrain(moved).probs, [0, 0.5, 0.5], rtol=1e-6)
    np.testing.assert_allclose(constrain.log_jacobian(moved), np.log(0.25) - 2 - np.log(2 * np.pi) / 2, rtol=1e-6)
    assert np.isfinite(jax.grad(lambda free: constrain(free).probs[1] + constrain.log_jacobian(free))(free).probs).all()


def test_under_a_trace_an_indefinite_covariance_gives_nan():
    for cov in (-np.eye(2), np.array([[1.0, 2], [2, 1]])):
        free, constrain = jax.jit(ji.unconstrain)(Gaussian(np.zeros(2), cov))
        assert np.isnan(constrain(free).cov).all()


def test_frozen_names_reach_into_any_pytree_and_constrain_passes_jit():
    params = {"noise": Gaussian([1.0, 2.0], np.zeros((2, 2))), "layers": [(np.ones(2), 3.0)], "ids": np.arange(2)}
    free, constrain = ji.unconstrain(params, frozen=("noise.cov", "layers.0.1", "ids"))
    assert free["noise"].cov is None and free["layers"][0][1] is None
    moved = jax.jit(lambda constrain, free: constrain(free))(constrain, jax.tree.map(lambda x: x + 1, free))
    assert moved["noise"].mean.tolist() == [2, 3] and moved["layers"][0][1] == 3 and moved["ids"].dtype == np.int32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ji.unconstrain(Gaussian(np.zeros(2), np.ones((2, 2)))), "cov is a singular covariance.*frozen"),
        (lambda: ji.unconstrain({"a": 1.0, "b": 2.0}, frozen=("c",)), "unknown field 'c'; the fields are a, b"),
        (lambda: ji.unconstrain({"a": 1.0}, frozen="a"), "all are frozen"),
        (lambda: ji.unconstrain({"a": np.nan}), "a must be finite"),
        (lambda: ji.unconstrain({"a": "one"}), "a must hold real numbers"),
        (lambda: ji.unconstrain(everything(0).replace(variance=0.0)), "variance must be positive"),
        (lambda: ji.unconstrain(everything(0).replace(slope=2.0)), "slope must be strictly between -1 and 2"),
        (lambda: ji.unconstrain(everything(0).replace(cov=np.ones(2))), "not that of square matrices"),
        (lambda: ji.unconstrain(everything(0).replace(cov=np.ones((2, 2)))), "positive definite, but it is singular"),
        (lambda: ji.unconstrain(ji.Fit(1.0, *np.ones(4))), "pass its .params"),
        (lambda: ji.unconstrain(np.ones(2))[1](np.ones((5, 2))), "jax.vmap"),
        (lambda: constraints.interval(1, 0), "low the smaller"),
        (lambda: ji.bic(-1.0, 2, 0), "num_observations must be positive"),
        (lambda: ji.aic(-1.0, -2), "num_params must be non-negative"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_information_criteria_equal_those_of_statsmodels():
    from statsmodels.tools import eval_measures

    ll, k = np.array([-120.5, -99.0]), np.array([2, 7])
    assert_close((ji.aic(ll, k), ji.bic(ll, k, 80)), (eval_measures.aic(ll, 80, k), eval_measures.bic(ll, 80, k)), 1e-6)
