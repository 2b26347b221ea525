"""Data on four CPU devices give the results of one, and stay where they are."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxinfer as ji
from tests.calls import CALLS, FEW, GMM, HMM, LGSSM, SERIES, SYMBOLS, X
from tests.support import assert_close, stack

MESHES = {
    "explicit": ((4,), ("items",), (AxisType.Explicit,)),
    "automatic": ((4,), ("items",), (AxisType.Auto,)),
    "grid": ((2, 2), ("other", "items"), (AxisType.Explicit,) * 2),
}
# One of each way in which a function passes over its data, on the three meshes in turn.
NAMES = """
lgssm.smooth lgssm.fit_em lgssm.forecast hmm.fit_em hmm.viterbi hmm.fit_em-symbols ar.fit markov.fit markov.log_prob
linear_regression.fit bayesian_regression.update logistic_regression.fit pca.fit factor_analysis.fit_em ica.transform
kmeans.fit_em gmm.fit_em gmm.predict score_matching.loss minimize
""".split()  # noqa: SIM905


def mesh_of(kind):
    shape, names, types = MESHES[kind]
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu"))


def spread(mesh, data):
    return jax.device_put(data, NamedSharding(mesh, PartitionSpec("items")))


def check(function, shared, data, mesh, tolerance=2e-4):
    sharded, items = spread(mesh, data), len(jax.tree.leaves(data)[0])
    compiled = jax.jit(function).lower(shared, *sharded).compile()
    text, results = compiled.as_text(), compiled(shared, *sharded)
    assert_close(results, function(shared, *data), tolerance)
    assert not re.search("all-gather|all-to-all", text)
    for shapes in re.findall(r"= (.*?) (?:all-reduce|collective-permute)\(", text):
        sizes = [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", shapes)]
        assert max(sizes, default=1) < max(np.size(x) for x in jax.tree.leaves(data)) / 2
    for result in jax.tree.leaves(results):
        assert result.sharding.is_fully_replicated == (result.shape[:1] != (items,))


@pytest.mark.parametrize(("name", "kind"), [(name, list(MESHES)[i % 3]) for i, name in enumerate(NAMES)])
def test_results_equal_those_of_one_device_and_no_collective_moves_the_data(name, kind):
    check(*CALLS[name], mesh_of(kind))


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_gradients_of_shared_and_of_own_parameters(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        gradient = jax.grad(ji.gmm.log_likelihood)(GMM, spread(mesh, X))
        stepped = jax.tree.map(lambda x, slope: x + slope, jax.device_put(GMM), gradient)
    assert_close(stepped, jax.tree.map(np.add, GMM, jax.grad(ji.gmm.log_likelihood)(GMM, X)), 1e-4)
    own = jax.vmap(jax.grad(ji.lgssm.log_likelihood))
    check(lambda _, *args: own(*args), None, (stack([LGSSM] * len(SERIES)), SERIES), mesh)


@pytest.mark.parametrize("kind", ["explicit", "automatic"])
def test_a_plain_call_keeps_the_mesh_and_checks_values(kind):
    mesh, chain = mesh_of(kind), CALLS["markov.log_prob"].params
    symbols = spread(mesh, SYMBOLS)
    assert ji.markov.log_prob(chain, symbols).sharding.is_equivalent_to(symbols.sharding, 1)
    with pytest.raises(ValueError, match=r"holds 3 at \[0, "):
        ji.markov.log_prob(chain, spread(mesh, SYMBOLS + 1))
    with pytest.raises(ValueError, match="is infinite at step 0"):
        ji.hmm.filter(HMM, spread(mesh, SERIES * np.inf))


def test_chunks_may_be_sharded():
    chunks = ji.Chunks(spread(mesh_of("explicit"), np.split(X, 2)))
    assert_close(ji.gmm.fit_em(GMM, chunks, **FEW), ji.gmm.fit_em(GMM, X, **FEW), 2e-5)
