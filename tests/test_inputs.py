"""`pad` and users' own parameter classes."""

import jax
import numpy as np
import pytest

import jaxinfer as ji
from jaxinfer.constraints import frozen_fields


def test_pad_keeps_each_sequence():
    sequences = [np.arange(6.0).reshape(3, 2), np.ones((1, 2), int), []]
    batch, lengths = ji.pad(sequences)
    assert lengths.tolist() == [3, 1, 0] and batch.dtype == np.float32
    np.testing.assert_array_equal(batch, [sequences[0], [[1, 1], [0, 0], [0, 0]], np.zeros((3, 2))])


def test_pad_keeps_symbols_and_gives_reals_a_feature_axis():
    symbols, _ = ji.pad([[1, 2], [3]])
    assert symbols.tolist() == [[1, 2], [3, 0]] and symbols.dtype == np.int32
    assert ji.pad([[1.0, 2.0], [3.0]])[0].tolist() == [[[1], [2]], [[3], [0]]]


def test_pad_is_differentiable():
    assert jax.grad(lambda x: ji.pad([x, x[:1]])[0].sum())(np.ones(2, np.float32)).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "at least one"),
        ([np.ones((3, 2)), np.ones((2, 3))], r"sequences\[1\] must have shape"),
        ([1.0, 2.0], r"sequences\[0\] must have shape"),
        ([1e10 + np.arange(3.0)], "float32 would erase"),
    ],
)
def test_pad_names_bad_input(sequences, message):
    with pytest.raises(ValueError, match=message):
        ji.pad(sequences)


@ji.parameters
class Sensor:
    gain: float = ji.field(constraint=ji.constraints.positive)
    noise: ji.distributions.Gaussian
    kind: str = ji.field(static=True, default="linear")


SENSOR = Sensor(2.0, ji.distributions.Gaussian(np.zeros(1), np.eye(1)))


def test_static_fields_are_structure():
    gradient = jax.grad(lambda p: p.gain**2 if p.kind == "square" else p.gain)(SENSOR.replace(kind="square"))
    assert gradient.gain == 4 and gradient.kind == "square"


def test_frozen_names_reach_into_nested_classes():
    assert frozen_fields(SENSOR, "noise") == {"noise.mean", "noise.cov"}
    assert frozen_fields(SENSOR, ["gain", "noise.cov"]) == {"gain", "noise.cov"}


def test_a_covariance_is_judged_in_any_units():
    scale = np.outer([1e-8, 1e8], [1e-8, 1e8])
    ji.constraints.positive_semidefinite.check("cov", np.ones((2, 2)) * scale)
    with pytest.raises(ValueError, match=r"eigenvalue -0\.01"):
        ji.constraints.positive_semidefinite.check("cov", np.array([[1, 1.01], [1.01, 1]]) * scale)
