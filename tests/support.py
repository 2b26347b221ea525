"""Helpers for all tests."""

import jax
import numpy as np

KEY = jax.random.key(0)


def cast(tree, dtype):
    return jax.tree.map(lambda x: np.array(x, dtype), tree)


def assert_close(actual, expected, tolerance):
    """Each array is within `tolerance` times the largest expected entry."""
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True):
        got, want = np.asarray(got, float), np.asarray(want, float)
        assert got.shape == want.shape, jax.tree_util.keystr(path)
        allowed = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=jax.tree_util.keystr(path))


def random_cov(rng, size, rank=None, batch=()):
    root = rng.normal(size=(*batch, size, size + 2 if rank is None else rank))
    return root @ root.mT / size


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def item(tree, index):
    return jax.tree.map(lambda x: x[index], tree)
