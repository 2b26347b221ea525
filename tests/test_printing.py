import jax
import numpy as np

import jaxinfer as ji


def test_a_fit_prints_small_arrays_by_value_and_large_ones_by_shape():
    parts = ji.distributions.DiagonalGaussian(np.float32([[1 / 3, 2e-9], [0, 1e7]]), np.ones((20, 2), np.float32))
    fit = ji.Fit(ji.gmm.Params([0.5, 0.5], parts), jax.numpy.float32(1.5), np.zeros(2000), np.int32(3), np.True_)
    expected = """Fit(
    params=gmm.Params(
        weights=[0.5, 0.5],
        components=DiagonalGaussian(
            mean=[[0.333333, 2e-09],
                  [0, 1e+07]],
            variance=<float32 array of shape (20, 2)>,
        ),
        covariance='diagonal',
    ),
    loss=1.5,
    loss_history=<float64 array of shape (2000,)>,
    num_iters=3,
    converged=True,
)"""
    assert repr(fit) == expected


def test_parameters_print_under_a_trace_and_with_any_leaves():
    seen = []
    jax.eval_shape(lambda params: seen.append(repr(params)), ji.kmeans.Params(np.ones((2, 3), np.float32)))
    assert "32[2,3]" in seen[0]
    assert repr(ji.kmeans.Params(0)) == "kmeans.Params(centers=0)"
