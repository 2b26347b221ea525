"""Each picture holds the numbers that it should."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxinfer as ji
from jaxinfer import plot
from jaxinfer.distributions import DiagonalGaussian, Gaussian


@pytest.fixture
def ax():
    return Figure().subplots()


def heights(collection, x):
    vertices = collection.get_paths()[0].vertices
    return np.unique(vertices[vertices[:, 0] == x, 1])


def test_a_band_is_sorted_and_holds_its_probability(ax):
    assert plot.band([[5.0], [1.0]], [[[4.0]], [[1.0]]], x=[3, 2], ax=ax, label="level") is ax
    assert ax.lines[0].get_xydata().tolist() == [[2, 1], [3, 5]]
    np.testing.assert_allclose(heights(ax.collections[0], 3), [5 - 3.92, 5 + 3.92], rtol=1e-3)


def test_the_current_axes_are_the_default_and_positions_may_be_dates():
    pyplot.switch_backend("agg")
    assert plot.band(pd.Series([1, 2]), [1, 1], x=pd.date_range("2020", periods=2)) is pyplot.gca()
    pyplot.close()


def test_state_probabilities_stack_behind_the_series(ax):
    plot.state_probs([[0.25, 0.75], [1.0, 0.0]], [10.0, 20.0], labels=["low", "high"], ax=ax)
    assert [heights(part, 0).tolist() for part in ax.collections] == [[0, 0.25], [0.25, 1]]
    assert ax.get_ylim()[0] > 5 and [text.get_text() for text in ax.get_legend().texts] == ["low", "high"]


def test_an_ellipse_is_at_the_distance_that_holds_its_probability(ax):
    cov = np.array([[4.0, 0, 1], [0, 9, 0], [1, 0, 2]])
    plot.ellipses(Gaussian([[1, 2, 3], [0, 0, 0]], cov), features=(2, 0), ax=ax)
    errors = ax.lines[0].get_xydata() - [3, 1]
    np.testing.assert_allclose((errors @ np.linalg.inv([[2, 1], [1, 4]]) * errors).sum(1), 5.9915, rtol=1e-4)
    assert len(ax.lines) == 2


def test_decision_regions_end_at_the_boundary(ax):
    plot.decision_regions(lambda rows: rows[:, 0] > 0.25, [[0, 0], [1, 5]], [-1, 1], ax=ax)
    first, second = (path.vertices[:, 0] for path in ax.collections[0].get_paths())
    np.testing.assert_allclose([first.max(), second.min()], 0.25, atol=0.01)


def test_a_scree_plot_counts_the_variance_that_is_left_out(ax):
    plot.scree(ji.pca.Params(np.zeros(3), np.eye(2, 3), [5.0, 3.0], 2.0), ax=ax)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [0.5, 0.3])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0.5, 0.8], rtol=1e-6)


def test_a_history_leaves_out_its_padding(ax):
    plot.loss_history(ji.Fit(None, 1.0, np.array([3.0, 1, 1, 1]), 2, True), ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 3], [2, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.band(np.ones((3, 2)), np.ones(3)), "pick one feature"),
        (lambda: plot.band([1], [1], probability=95), "between 0 and 1"),
        (lambda: plot.ellipses(DiagonalGaussian([0.0], [1.0])), "two of the 1 features"),
        (lambda: plot.decision_regions(len, np.ones((4, 3))), r"shape \(N, 2\)"),
        (lambda: plot.scree(ji.Fit(None, 0, 0, 0, 0)), r"pass its \.params"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
