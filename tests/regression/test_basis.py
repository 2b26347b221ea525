import jax
import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

from jaxinfer import basis
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def test_polynomials_hold_powers_or_all_products():
    assert_close(basis.polynomial(X, 3), np.c_[X, X**2, X**3], 1e-6)
    expected = PolynomialFeatures(3, include_bias=False).fit_transform(X)
    assert_close(basis.polynomial(X, 3, interactions=True), expected, 1e-6)


def test_powers_of_integers_do_not_wrap_around():
    assert_close(basis.polynomial(np.int32([2020]), 4)[0, -1], 2020.0**4, 1e-6)


@pytest.mark.parametrize("width", [0.7, np.float32([1, 2]), np.float32([[1, 2, 3]])])
def test_bumps_keep_their_digits_far_from_zero(width):
    x, centers = X + 10_000, X[:2] + 10_000
    scaled = (x[:, None].astype(float) - centers) / (width[:, None] if np.ndim(width) == 1 else width)
    assert_close(basis.rbf(x, centers, width), np.exp(-(scaled**2).sum(-1) / 2), 1e-6)


def test_a_bump_is_differentiable_at_its_centre():
    squares = ((X[:, None] - X) ** 2).sum(-1)
    slopes = jax.grad(lambda c, w: basis.rbf(X, c, w).sum(), (0, 1))(X, 2.0)
    assert_close(
        slopes,
        (np.einsum("nm,nmd->md", np.exp(-squares / 8), X[:, None] - X) / 4, (np.exp(-squares / 8) * squares).sum() / 8),
        1e-5,
    )


def test_frequencies_count_cycles():
    angles = 2 * np.pi * np.outer(np.arange(9) + 2**16, [1 / 8, 1 / 4])
    assert_close(basis.fourier(np.arange(9) + 2**16, [1 / 8, 1 / 4]), np.c_[np.sin(angles), np.cos(angles)], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: basis.polynomial(X, 0), "degree must be an integer of at least 1"),
        (lambda: basis.polynomial([1.0, np.nan], 2), "x is NaN at row 1"),
        (lambda: basis.polynomial([1.0, 1e30], 2), "overflow float32"),
        (lambda: basis.rbf([1.0, np.inf], [0.0], 1.0), "x must be finite"),
        (lambda: basis.rbf(X, X[:, :2], 1.0), r"centers must have shape \(N, 3\)"),
        (lambda: basis.rbf(X, X, 0.0), "width must be positive"),
        (lambda: basis.fourier(X, [1.0]), "frequencies must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
