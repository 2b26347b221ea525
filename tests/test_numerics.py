"""The paths that only an accelerator takes, forced on whatever device is here."""

import numpy as np
import pytest

from jaxinfer._numerics import device, factor
from jaxinfer._numerics.factor import Factor
from tests.support import assert_close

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
