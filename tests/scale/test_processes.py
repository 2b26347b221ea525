"""Two processes on this machine, joined by `jax.distributed`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.scale import worker
from tests.support import assert_close


@pytest.fixture
def processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (tmp_path / "errors").open("w") as errors:
        pair = [
            subprocess.Popen(
                [sys.executable, "-m", worker.__name__, str(index), str(port), str(tmp_path)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stderr=errors,
            )
            for index in range(2)
        ]
    yield pair
    for process in pair:
        process.kill()
        process.wait()


def test_both_get_the_fits_of_one_and_when_one_dies_the_other_fails_in_time(processes, tmp_path):
    expected, errors = worker.fits(lambda x: x), tmp_path / "errors"
    assert processes[1].wait(600) == 9, errors.read_text()
    assert processes[0].wait(3 * worker.HEARTBEAT_SECONDS) != 0
    assert "error" in errors.read_text().lower()
    for index in range(2):
        assert_close(list(np.load(tmp_path / f"{index}.npz").values()), expected, 2e-4)
