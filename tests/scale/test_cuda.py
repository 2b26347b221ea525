"""What can be known of a GPU program without a GPU: its text, and its paths run on the device at hand."""

import functools
import inspect
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer._numerics import blocks, device
from tests.calls import CALLS, FEW, GAPPY, GMM, HMM, LGSSM, X
from tests.support import assert_close


def for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def with_gradient(function):
    def total(*args):
        results = function(*args)
        return sum((x.sum() for x in jax.tree.leaves(results) if x.dtype == np.float32), jnp.zeros(())), results

    return jax.value_and_grad(total, has_aux=True)


def test_every_public_function_is_listed():
    modules = [ji, *(m for name in ji.__all__ if isinstance(m := getattr(ji, name), types.ModuleType))]
    public = {
        f"{m.__name__}.{name}".removeprefix("jaxinfer.")
        for m in modules
        if m not in (ji.constraints, ji.datasets, ji.plot)
        for name in m.__all__
        if inspect.isfunction(getattr(m, name)) and name not in ("num_params", "field", "parameters", "save", "load")
    }
    assert public <= CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_it_lowers_with_its_gradient_at_full_precision_and_without_the_host(name):
    function, params, data = CALLS[name]
    with device.target("accelerator"):
        text = for_cuda(with_gradient(function), params, *data)
    assert not re.search("xla_cpu|LayoutConstraint|callback|lapack", text)
    assert all("HIGHEST" in line for line in re.findall("dot_general.*", text))


@pytest.mark.parametrize(("model", "params"), [(ji.lgssm, LGSSM), (ji.hmm, HMM)], ids=["lgssm", "hmm"])
def test_a_long_sequence_has_no_loop_over_its_steps_and_no_solver_even_if_lowered_on_a_cpu(model, params):
    def counts_steps(text):
        return bool(re.search(r"constant dense<100000> : tensor<i32>\s+%\w+ = stablehlo.compare\s+LT", text))

    y = jax.ShapeDtypeStruct((100_000, 2), np.float32)
    text = for_cuda(model.filter, params, y)
    assert not re.search("xla_cpu|solver|cholesky|triangular_solve", text)
    assert not counts_steps(text)
    assert counts_steps(for_cuda(functools.partial(model.filter, method="sequential"), params, y))


@pytest.mark.parametrize(
    ("call", "params", "data"),
    [
        (jax.value_and_grad(ji.lgssm.log_likelihood), LGSSM, np.tile(GAPPY[:, :4], (90, 1, 1))),
        (ji.lgssm.filter, LGSSM, GAPPY.reshape(-1, 2)),
        (ji.hmm.smooth, HMM, np.tile(GAPPY.reshape(-1, 2), (8, 1))),
        (functools.partial(ji.gmm.fit_em, allow_missing=False, **FEW), GMM, np.tile(X, (140, 1))),
        (lambda count, x: ji.pca.fit(x, count), 2, np.tile(X, (50, 1))),
    ],
    ids=["lgssm batch", "lgssm long", "hmm long", "gmm", "pca"],
)
def test_the_paths_of_an_accelerator_give_the_results_of_the_default_device(call, params, data, monkeypatch):
    monkeypatch.setattr(blocks, "ACCELERATOR_BLOCKS", 4)
    expected = call(params, data)
    with device.target("accelerator"):
        assert_close(call(params, data), expected, 1e-4)
