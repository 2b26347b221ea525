"""Pictures of results, with matplotlib: install the `plot` extra.

Each function draws on the axes `ax`, by default the current ones, and returns them.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.scipy.special import ndtri

from jaxinfer import _inputs, _tables, pca
from jaxinfer._fitting import Fit
from jaxinfer.distributions import DiagonalGaussian, Gaussian

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["band", "decision_regions", "ellipses", "loss_history", "scree", "state_probs"]

# Decision regions are found on a grid with so many points on a side.
GRID = 200


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot  # imported late, because it is an extra

    return pyplot.gca()


def _series(name: str, value: Any, length: int | None = None) -> np.ndarray:
    """`(N,)` from that with any more axes of length one."""
    x = np.asarray(_inputs.as_array(name, value), float)
    if x.ndim == 0 or x.size != len(x) or length not in (None, len(x)):
        raise ValueError(f"{name} must have shape ({length or 'N'},), but got {x.shape}; pick one feature")
    return x.ravel()


def _positions(x: Any, length: int) -> Any:
    """They may be dates."""
    x = np.arange(length) if x is None else np.asarray(x)
    _inputs.check_shape("x", x, (length,), (length, 1))
    return x.ravel()


def _check_probability(probability: float) -> None:
    if not 0 < probability < 1:
        raise ValueError(f"probability must be between 0 and 1, but got {probability}")


def band(
    mean: Any, variance: Any, *, x: Any = None, probability: float = 0.95, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """An estimate as a line, within the band that holds a Gaussian with that `probability`.

    Args:
        mean: `(N,)`, or with more axes of length one, such as the `means` of a smoother with one state.
        variance: Likewise.
        x: `(N,)` positions, which may be dates; by default 0, 1, ...
        probability: Of the band.
        ax: Where to draw.
        style: For the line, such as `label` and `color`.
    """
    _check_probability(probability)
    mean = _series("mean", mean)
    half = -float(ndtri((1 - probability) / 2)) * np.sqrt(_series("variance", variance, len(mean)))
    ax, x = _axes(ax), _positions(x, len(mean))
    order = np.argsort(x, kind="stable")
    (line,) = ax.plot(x[order], mean[order], **style)
    ax.fill_between(x[order], (mean - half)[order], (mean + half)[order], color=line.get_color(), alpha=0.25, lw=0)
    return ax


def state_probs(
    probs: Any, y: Any = None, *, x: Any = None, labels: Sequence[str] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The `(T, K)` probabilities of states, stacked to the height of the axes, behind any `(T,)` series `y`.

    `x` holds the positions of the steps, and `labels` names the states.
    """
    probs = np.asarray(_tables.as_matrix("probs", probs))
    labels = [f"state {k}" for k in range(probs.shape[1])] if labels is None else labels
    if len(labels) != probs.shape[1]:
        raise ValueError(f"labels must name each of the {probs.shape[1]} states, but got {len(labels)}")
    ax, x = _axes(ax), _positions(x, len(probs))
    edges = np.cumsum(np.pad(probs, [(0, 0), (1, 0)]), 1).T
    for k, label in enumerate(labels):
        style: dict[str, Any] = {"color": f"C{k}", "alpha": 0.35, "lw": 0, "step": "mid", "label": label}
        ax.fill_between(x, edges[k], edges[k + 1], transform=ax.get_xaxis_transform(), **style)
    if y is None:
        ax.set(ylim=(0, 1), ylabel="probability")
    else:
        ax.plot(x, _series("y", y, len(probs)), color="black", lw=1)
    ax.margins(x=0)
    ax.legend(loc="upper right")
    return ax


def ellipses(
    gaussian: Gaussian | DiagonalGaussian,
    *,
    features: tuple[int, int] = (0, 1),
    probability: float = 0.95,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """For a Gaussian or a batch of them, the outline that holds that `probability` of two `features`.

    `style` is for the lines. Without a `color`, each has the next one.
    """
    _check_probability(probability)
    if not isinstance(gaussian, Gaussian | DiagonalGaussian):
        raise ValueError(
            f"gaussian must be a Gaussian, such as a mixture's components, but got {type(gaussian).__name__}"
        )
    mean, cov, pair = np.asarray(gaussian.mean, float), np.asarray(gaussian.cov, float), list(features)
    if len(pair) != 2 or not all(0 <= i < mean.shape[-1] for i in pair):
        raise ValueError(f"features must be two of the {mean.shape[-1]} features, but got {features}")
    values, vectors = np.linalg.eigh(cov[..., pair, :][..., pair])
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.sqrt(-2 * np.log1p(-probability)) * np.stack([np.cos(angles), np.sin(angles)])
    outlines = mean[..., pair, None] + vectors * np.sqrt(np.maximum(values, 0))[..., None, :] @ circle
    ax = _axes(ax)
    for outline in outlines.reshape(-1, 2, len(angles)):
        ax.plot(*outline, **style)
        style.pop("label", None)
    return ax


def decision_regions(predict: Callable[[Any], Any], x: Any, y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The plane around `(N, 2)` rows, coloured by the classes that `predict(rows)` gives; and the rows themselves.

    They have the colours of their labels `y`, by default the predicted ones.
    """
    x = np.asarray(_tables.as_matrix("x", x, 2))
    _tables.check_finite(x=x)
    y = np.maximum(_series("y", predict(x) if y is None else y, len(x)), 0).astype(int)
    margin = 0.08 * np.where(np.ptp(x, 0) > 0, np.ptp(x, 0), 1)
    grid = np.stack(np.meshgrid(*np.linspace(x.min(0) - margin, x.max(0) + margin, GRID).T), -1)
    classes = _series("predict(rows)", predict(grid.reshape(-1, 2)), GRID**2).reshape(GRID, GRID)
    ax, count = _axes(ax), int(max(classes.max(), y.max())) + 1
    colors = [f"C{k}" for k in range(count)]
    ax.contourf(grid[..., 0], grid[..., 1], classes, np.arange(count + 1) - 0.5, colors=colors, alpha=0.25)
    ax.scatter(x[:, 0], x[:, 1], s=14, c=[colors[k] for k in y], edgecolors="white", linewidths=0.4)
    return ax


def scree(params: pca.Params, *, ax: "Axes | None" = None) -> "Axes":
    """The share of the variance that each principal component explains, and their running total."""
    _inputs.check_type(params, pca.Params)
    ax, shares = _axes(ax), _series("explained_variance", params.explained_variance_ratio)
    numbers = np.arange(1, len(shares) + 1)
    ax.bar(numbers, shares, label="each")
    ax.plot(numbers, shares.cumsum(), "o-", color="C1", markersize=4, label="total")
    ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.02))
    ax.locator_params("x", integer=True)
    ax.legend()
    return ax


def loss_history(fit: Fit, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The loss after each step that a fit took. `style` is for the line."""
    if not isinstance(fit, Fit) or np.ndim(fit.num_iters):
        raise ValueError(f"fit must be one Fit, but got {'a batch' if isinstance(fit, Fit) else type(fit).__name__}")
    ax, losses = _axes(ax), np.asarray(fit.loss_history)[: int(fit.num_iters)]
    style.setdefault("marker", "." if len(losses) < 50 else None)
    ax.plot(np.arange(1, len(losses) + 1), losses, **style)
    ax.set(xlabel="step", ylabel="loss")
    ax.locator_params("x", integer=True)
    return ax
