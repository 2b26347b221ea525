"""Input as people have it, through every public function that takes data."""

import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxinfer as ji
from tests.calls import CALLS, X, Y
from tests.support import KEY, assert_close

NAMES = [name for name, call in CALLS.items() if call.data and name not in ("minimize", "laplace")]


def one_table(name):
    """The call, with one sequence in place of a batch, so that pandas can hold the data."""
    function, params, data = CALLS[name]
    is_batch = name.split(".")[0] in ("lgssm", "hmm", "ar", "markov")
    return lambda *data: function(params, *data), [x[0] for x in data] if is_batch else list(data)


def program(function, data):
    """The shapes of the results, and the converted data that the compiled code gets."""
    traced, shapes = jax.make_jaxpr(lambda: function(*data), return_shape=True)()
    return shapes, [np.ravel(x) for x in traced.consts if np.size(x) > 30]


def frame(x):
    return x if x.ndim == 0 else pd.Series(x) if x.ndim == 1 else pd.DataFrame(x)


def nullable(x):
    return x if x.ndim == 0 else frame(x).convert_dtypes()


def is_explained(error):
    """Raised by the library itself, with the name of an argument or a word for the data."""
    origin = Path(str(error.traceback[-1].path))
    return origin.is_relative_to(Path(ji.__file__).parent) and re.search(r"must|need", str(error.value))


@pytest.mark.parametrize("name", NAMES)
def test_any_container_or_dtype_gives_the_same_program(name):
    function, data = one_table(name)
    shapes, arrays = program(function, data)
    for convert in (lambda x: x.tolist(), frame, nullable):
        got = program(function, [convert(x) for x in data])
        assert got[0] == shapes
        assert_close(got[1], arrays, 1e-6)
    for dtype in (np.int64, bool):
        whole = [x if x.ndim == 0 else frame((x > 0).astype(dtype)) for x in data]
        assert program(function, whole)[0] == shapes


@pytest.mark.parametrize("name", NAMES)
def test_an_odd_shape_is_taken_or_explained(name):
    function, data = one_table(name)

    def changed(change):
        return [np.minimum(x, 1) if x.ndim == 0 else change(x) for x in data]

    for odd, is_wrong in (
        (changed(lambda x: x[:0]), True),
        (changed(lambda x: x[:1]), False),
        (changed(lambda x: x[:, :1] if x.ndim == 2 else x), False),
        (changed(lambda x: x[:, None] if x.ndim == 1 else x), False),
        ([data[0][:30].T, *data[1:]], len(data) > 1 and data[1].ndim > 0),
        ([KEY, *data[1:]], True),
    ):
        try:
            program(function, odd)
        except ValueError:
            with pytest.raises(ValueError) as error:
                program(function, odd)
            assert is_explained(error), error.value
        else:
            assert not is_wrong or name.startswith("distributions")


@pytest.mark.parametrize("name", NAMES)
def test_an_infinity_is_named(name):
    function, (x, *others) = one_table(name)
    x = np.array(x, np.float32)
    x[3] = np.inf
    with pytest.raises(ValueError, match="infinite"):
        function(x, *others)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ji.kmeans.fit(X, 3), "the key is the first argument"),
        (lambda: ji.gmm.fit(X, KEY, 3), "the key is the first argument"),
        (lambda: ji.hmm.fit(0, X, 2), r"such as jax\.random\.key\(0\), but got int"),
        (lambda: ji.pca.fit(KEY, X, 2), "pass it as key="),
        (lambda: ji.linear_regression.fit(KEY, X, Y), "draws nothing, so leave it out"),
        (lambda: ji.linear_regression.fit(X, KEY), "y must hold real numbers, but got a random key"),
    ],
)
def test_a_key_in_the_wrong_place_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
