"""The paths that only some sizes or devices take, forced on whatever device is here."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from jaxinfer._numerics import device, draws, factor, small
from jaxinfer._numerics.blocks import Blocks
from jaxinfer._numerics.factor import Factor
from tests.support import KEY, assert_close

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_orthogonalize_gives_the_ldl_of_the_gram_matrix(backend):
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(4, 6)).astype(np.float32), rng.uniform(1, 2, 6).astype(np.float32)
    root = np.linalg.cholesky((rows * weights).astype(float) @ rows.T)
    with device.target(backend):
        result = factor.orthogonalize(Factor(rows, weights), np.zeros(4, np.float32))
    lower = root / np.diag(root)
    assert_close(result, (np.linalg.solve(lower, rows), lower, np.diag(root) ** 2), 1e-5)


@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_a_written_out_product_has_the_values_and_derivatives_of_a_matrix_product(shape):
    rng = np.random.default_rng(0)
    x, matrix, center = (rng.normal(size=s).astype(np.float32) for s in ((2, 1025, 5), shape, 5))
    x, center = x + 1000, center + 1000
    assert_close(jax.jit(small.rows_times)(x, matrix, center), (np.float64(x) - center) @ matrix, 1e-6)
    slope = jax.jit(jax.grad(lambda matrix: small.rows_times(x, matrix, center).sum()))(matrix)
    assert_close(slope.T, np.broadcast_to((np.float64(x) - center).sum((0, 1)), shape[::-1]), 1e-5)


@given(st.integers(1, 10**7), st.integers(1, 10**5))
def test_blocks_cover_all_rows_and_none_is_idle(total, limit):
    blocks = Blocks.of_about(total, limit)
    assert (blocks.count - 1) * blocks.size < total <= blocks.count * blocks.size
    assert blocks.size <= min(total, limit + 63)


@pytest.mark.parametrize(
    ("draw", "law"), [(draws.normal, stats.norm), (draws.uniform, stats.uniform), (draws.gumbel, stats.gumbel_r)]
)
def test_draws_have_their_law_and_follow_each_key(draw, law):
    keys = jax.random.split(KEY, 2)
    both = jax.vmap(lambda key: draw(key, (3001, 3), np.float32))(keys)
    assert stats.kstest(both.ravel(), law.cdf).pvalue > 0.001
    assert abs(np.corrcoef(np.hstack(both).T) - np.eye(6)).max() < 0.08
    assert_close(both[1], draw(keys[1], (3001, 3), np.float32), 1e-6)
