"""The main job, as a user runs it."""

import re
import subprocess
import sys

import numpy as np
import statsmodels.api as sm

import jaxinfer as ji


def test_the_main_job_prints_the_published_estimates_and_a_speed():
    command = [sys.executable, "-m", "jaxinfer", "--batch", "4", "--steps", "50"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose([float(x) for x in re.findall(r"variance +([\d.]+)", text)], [15099, 1469.1], rtol=0.01)
    assert "Forecast flow" in text and "million steps per second" in text


def test_the_nile_flows_are_those_of_statsmodels():
    np.testing.assert_array_equal(ji.datasets.nile(), sm.datasets.nile.load_pandas().data["volume"])
