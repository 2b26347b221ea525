"""Parameters come back whole, and bad files are refused. `saved/1` holds files of format 1: never rewrite them."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib import format as npy

import jaxinfer as ji
from jaxinfer import _storage
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian, Mixture, Poisson
from tests.support import cast

SAVED = Path(__file__).parent / "saved" / "1"


def numbers(*shape, dtype=np.float32):
    """Constructors check no values, and these tell any two entries apart."""
    return (np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape) * 7 / 3 + len(shape)).astype(dtype)


GAUSSIANS = Gaussian(numbers(2, 3), numbers(2, 3, 3))
LOGISTIC = ji.logistic_regression.Params(numbers(3), numbers(), -numbers(3), link="probit")
SPARSE = ji.markov.SparseTransitions(*(numbers(n, dtype=np.int32) for n in (4, 5, 6)), numbers(6), numbers(4), order=3)
EXAMPLES = {
    "ar.Params": ji.ar.Params(numbers(2, 1, 1), numbers(1), numbers(1, 1), numbers(2, 1), numbers(2, 2)),
    "bayesian_regression.Params": ji.bayesian_regression.Params(numbers(2), numbers(), numbers(3, 3), 2.0, 0.1, None),
    "distributions.Categorical": Categorical([0.1, 0.9]),
    "distributions.DiagonalGaussian": DiagonalGaussian(numbers(2), np.float32([np.nan, np.inf])),
    "distributions.Gaussian": GAUSSIANS,
    "distributions.Mixture": Mixture(numbers(2), GAUSSIANS),
    "distributions.Poisson": Poisson(numbers(2, 1, dtype=np.float16)),
    "factor_analysis.Params": ji.factor_analysis.Params(numbers(3), numbers(3, 2), -numbers(3), noise="isotropic"),
    "gmm.Params": ji.gmm.Params(numbers(2), GAUSSIANS, covariance="tied"),
    "hmm.Belief": ji.hmm.Belief(numbers(2), -numbers(2), 2 * numbers(2)),
    "hmm.Params": ji.hmm.Params(numbers(2), numbers(2, 2), GAUSSIANS),
    "hmm.Precomputed": ji.hmm.Precomputed(),
    "ica.Params": ji.ica.Params(numbers(3), numbers(3, 2), -numbers(3), numbers(2)),
    "kmeans.Params": ji.kmeans.Params(numbers(5, 2, 3)),
    "lgssm.Belief": ji.lgssm.Belief(numbers(2), numbers(2, 2), -numbers(2, 2)),
    "lgssm.Params": ji.lgssm.Params(*(numbers(n) for n in range(1, 7)), emission_offset=numbers(1)),
    "linear_regression.Params": ji.linear_regression.Params(numbers(3, 2), numbers(2), -numbers(2), numbers(3)),
    "logistic_regression.Params": LOGISTIC,
    "logistic_regression.Posterior": ji.logistic_regression.Posterior(LOGISTIC, numbers(4, 4)),
    "markov.Params": ji.markov.Params(numbers(3), SPARSE),
    "markov.SparseTransitions": SPARSE,
    "pca.Params": ji.pca.Params(numbers(3), numbers(2, 3), numbers(2)),
}


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def test_every_parameter_type_is_covered():
    modules = [getattr(ji, name) for name in ji.__all__ if name.islower() and hasattr(getattr(ji, name), "__all__")]
    exported = [getattr(module, name) for module in modules if module is not ji.constraints for name in module.__all__]
    kinds = {kind for kind in exported if isinstance(kind, type) and dataclasses.is_dataclass(kind)}
    assert kinds == set(_storage.TYPES.values()) == {type(example) for example in EXAMPLES.values()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_comes_back_whole_from_a_new_file_and_from_one_of_format_1(name, path):
    ji.save(path, EXAMPLES[name])
    assert_same(ji.load(path), EXAMPLES[name])
    assert_same(ji.load(SAVED / f"{name}.npz"), EXAMPLES[name])


def test_float64_comes_back_with_x64_and_is_refused_without(path):
    ji.save(path, params := cast(GAUSSIANS, np.float64))
    with jax.enable_x64(True):
        assert_same(ji.load(path), params)
    with pytest.raises(ValueError, match=r"float64 values in params\.mean.*jax_enable_x64"):
        ji.load(path)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
def test_a_save_that_fails_midway_leaves_the_old_file_and_nothing_else(path, fault, monkeypatch):
    ji.save(path, GAUSSIANS)

    def fail(file, **_):
        file.write(b"PK")
        raise fault

    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(fault):
        ji.save(path, LOGISTIC)
    assert_same(ji.load(path), GAUSSIANS)
    assert list(path.parent.iterdir()) == [path]


def test_a_save_keeps_a_link_and_the_permissions(path):
    ji.save(path, GAUSSIANS)
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    ji.save(link, LOGISTIC)
    assert_same(ji.load(path), LOGISTIC)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


@given(share=st.floats(0, 1, exclude_max=True), cut=st.booleans())
def test_a_truncated_or_damaged_file_is_refused_or_unharmed(tmp_path_factory, share, cut):
    data, path = bytearray((SAVED / "gmm.Params.npz").read_bytes()), tmp_path_factory.mktemp("bad") / "model"
    data[place := int(share * len(data))] ^= 0x55
    path.write_bytes(data[:place] if cut else data)
    try:
        loaded = ji.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:  # the byte was one that no reader uses, such as a date
        assert not cut
        assert_same(loaded, EXAMPLES["gmm.Params"])


def with_header(path, header, **arrays):
    with path.open("wb") as file:
        np.savez(file, jaxinfer=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def claiming_terabytes(path):
    ji.save(path, GAUSSIANS)
    npy.write_array_header_1_0(member := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("params.more.npy", member.getvalue())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("a,b\n1,2\n"), "truncated, damaged or no jaxinfer file"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "is no jaxinfer file"),
        (lambda path: with_header(path, {"version": 2}), "format version 2.*upgrade"),
        (lambda path: with_header(path, {"version": 1, "params": {"type": "os.system"}}), "unknown type 'os.system'"),
        (lambda path: with_header(path, {"version": 1}, code=np.array([print])), "code.npy is no array of numbers"),
        (claiming_terabytes, "claims 4,398,.* over max_bytes"),
    ],
)
def test_a_foreign_file_is_refused_with_the_cause(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        ji.load(path)


def test_the_limit_on_size_is_the_callers():
    with pytest.raises(ValueError, match="over max_bytes=100;"):
        ji.load(SAVED / "gmm.Params.npz", max_bytes=100)


@ji.parameters
class Own:
    rate: float


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: ji.save(path, ji.Fit(GAUSSIANS, 0, 0, 0, 0)), r"pass its \.params"),
        (lambda path: ji.save(GAUSSIANS, path), r"save\(path, params\)"),
        (lambda path: ji.save(path, EXAMPLES["hmm.Params"].replace(emission=Own(1.0))), "params.emission is a Own"),
        (lambda path: ji.save(path, Poisson(jax.numpy.ones(1, "bfloat16"))), "cast it to float32"),
        (lambda path: jax.jit(lambda g: ji.save(path, g))(GAUSSIANS), "outside jit"),
    ],
)
def test_what_would_not_come_back_is_not_saved(path, call, message):
    with pytest.raises(ValueError, match=message):
        call(path)
    assert not path.exists()
