"""Parameter classes, and the constraints that their fields declare.

Example:
    >>> import jaxinfer as ji
    >>> @ji.parameters
    ... class Noise:
    ...     variance: float = ji.field(constraint=ji.constraints.positive)
    ...     name: str = ji.field(static=True, default="sensor")
    >>> Noise(1.0).replace(variance=2.0)
    Noise(variance=2.0, name='sensor')
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import _charts, _printing
from jaxinfer._numerics.factor import INDEFINITE
from jaxinfer._numerics.values import assume, is_hidden

__all__ = [
    "Constraint",
    "field",
    "fixed",
    "interval",
    "nonnegative",
    "parameters",
    "positive",
    "positive_definite",
    "positive_semidefinite",
    "real",
    "simplex",
]


# Probabilities may miss a sum of one by this much, which lets a finite difference move one entry.
SIMPLEX_SLACK = 2e-3
# So may the two halves of a correlation matrix differ. Only the symmetric part is ever used.
ASYMMETRY = 0.05


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A set of valid values.

    Attributes:
        description: Completes the sentence "x must be ...".
        fault: Says what is wrong with a finite array, or returns `None`. Leading axes are a batch.
        chart: The coordinates in which `minimize` and `unconstrain` move the values; `None` if they do not.
        screen: Of a finite traced array, true only where there is no fault. Plain calls then check in compiled code.
    """

    description: str
    fault: Callable[[np.ndarray], str | None] = dataclasses.field(repr=False)
    chart: _charts.Chart | None = dataclasses.field(default=_charts.Chart(), repr=False)
    screen: Callable[[jax.Array], Any] | None = dataclasses.field(default=None, repr=False)

    def check(self, name: str, value: Any) -> None:
        """Raise `ValueError` if `value` is concrete and invalid."""
        screen = self.screen
        if (screen and assume(lambda x: jnp.isfinite(x) & screen(x), value)) or is_hidden(value):
            return
        value = np.asarray(value)
        if not np.isfinite(value).all():
            raise ValueError(f"{name} must be finite, but it holds {value[~np.isfinite(value)][0]}")
        if value.size and (fault := self.fault(value)):
            raise ValueError(f"{name} must be {self.description}, but {fault}")


def _covariance_fault(cov: np.ndarray) -> str | None:
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2]:
        return f"it has shape {cov.shape}, which is not that of square matrices"
    variances = np.diagonal(cov, axis1=-2, axis2=-1).astype(float)
    if variances.min() < 0:
        return f"it has the variance {variances.min():.6g} on its diagonal"
    # Judged on the correlation scale, so that the units of the coordinates do not matter.
    scale = np.sqrt(variances[..., None] * variances[..., None, :])
    if ((scale == 0) & (cov != 0)).any():
        return "it has a covariance with a coordinate of zero variance"
    correlation = cov / np.where(scale > 0, scale, 1)
    if np.abs(correlation - correlation.mT).max() > ASYMMETRY:
        return "it is not symmetric (pass the covariance itself, not a Cholesky factor)"
    lowest = np.linalg.eigvalsh(correlation + correlation.mT).min() / 2
    return f"its correlation matrix has the eigenvalue {lowest:.3g}" if lowest < -INDEFINITE / 4 else None


def _covariance_screen(cov: jax.Array) -> jax.Array:
    spread, eye = jnp.sqrt(jnp.diagonal(cov, axis1=-2, axis2=-1)), np.eye(cov.shape[-1], dtype=cov.dtype)
    scale = spread[..., None] * spread[..., None, :]
    correlation = cov / jnp.where(cov == 0, 1, scale)
    lower = jax.lax.linalg.cholesky(correlation + INDEFINITE / 8 * eye)
    return (jnp.abs(correlation - correlation.mT) < ASYMMETRY / 2) & jnp.isfinite(lower)


def _definite_fault(cov: np.ndarray) -> str | None:
    if fault := _covariance_fault(cov):
        return fault
    with jax.ensure_compile_time_eval():
        return "it is singular" if _charts.is_singular(cov.astype(np.result_type(cov, np.float32))) else None


def _simplex_fault(probs: np.ndarray) -> str | None:
    if probs.ndim == 0:
        return "it is a scalar; one probability is interval(0, 1)"
    if probs.min() < 0:
        return f"it holds {probs.min():.6g}"
    sums = probs.sum(-1, dtype=float)
    worst = np.unravel_index(np.abs(sums - 1).argmax(), sums.shape)
    if abs(sums[worst] - 1) <= SIMPLEX_SLACK:
        return None
    fault = f"{'row ' + ', '.join(map(str, worst)) if worst else 'it'} sums to {sums[worst]:.6g}"
    if probs.ndim > 1 and np.abs(probs.sum(-2, dtype=float) - 1).max() <= SIMPLEX_SLACK:
        return f"{fault}. Its columns sum to one, so it is given by columns: transpose it"
    return fault


def _simplex_screen(probs: jax.Array) -> jax.Array:
    return (probs >= 0) & (jnp.abs(probs.sum(-1, keepdims=True) - 1) < 0.9 * SIMPLEX_SLACK)


def _bounded(description: str, holds: Callable[[Any], Any], chart: _charts.Chart | None) -> Constraint:
    """From a test of each entry."""
    return Constraint(
        description, lambda x: None if holds(x).all() else f"it holds {x[~holds(x)].min():.6g}", chart, holds
    )


real = Constraint("real", lambda _: None, screen=lambda _: True)
positive = _bounded("positive", lambda x: x > 0, _charts.Log())
nonnegative = _bounded("non-negative", lambda x: x >= 0, _charts.Log())
positive_definite = Constraint("symmetric positive definite", _definite_fault, _charts.LogCholesky())
positive_semidefinite = Constraint(
    "symmetric positive semi-definite", _covariance_fault, _charts.LogCholesky(), _covariance_screen
)
simplex = Constraint(
    "probabilities that sum to one along the last axis", _simplex_fault, _charts.LogOdds(), _simplex_screen
)
# For an array that is no parameter, such as the point about which a predictor is written. It is always frozen.
fixed = dataclasses.replace(real, chart=None)


def interval(low: float, high: float) -> Constraint:
    """Values strictly between two finite bounds, such as `interval(-1, 1)` for a stable autoregression."""
    if not -np.inf < low < high < np.inf:
        raise ValueError(f"low and high must be finite, and low the smaller, but got {low} and {high}")
    chart = _charts.Logit(float(low), float(high))
    return _bounded(f"strictly between {low:g} and {high:g}", lambda x: (x > low) & (x < high), chart)


def field(*, constraint: Constraint = real, static: bool = False, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a `parameters` class.

    Args:
        constraint: The field's valid values.
        static: The field is structure, such as a string, and not a leaf of the pytree.
        default: The value when none is given.
    """
    return dataclasses.field(default=default, metadata={"constraint": constraint, "static": static})


class Replaceable:
    """The base of the library's classes. It shows type checkers the `replace` that `parameters` gives every class."""

    def _structure(self) -> dict[str, _charts.Chart | str]:
        """By dotted name, the charts that keep more than the fields declare; or why a field has none."""
        return {}

    def replace(self, **fields: Any) -> Self:
        """A copy with the named fields changed."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def parameters[Class: type](cls: Class) -> Class:
    """Make a class a frozen dataclass and a pytree, with `.replace(**fields)`.

    The constructor checks no values, because gradients and `vmap` axes are instances of the same class.
    """
    cls.replace = Replaceable.replace  # type: ignore[attr-defined]
    if "__repr__" not in vars(cls):
        cls.__repr__ = _printing.describe  # type: ignore[method-assign, assignment]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[return-value]


def declared(params: Any, prefix: str = "") -> Iterator[tuple[str, Any, Constraint]]:
    """The dotted name, value and constraint of each field that holds data, through nested parameter classes."""
    for spec in dataclasses.fields(params):
        value = getattr(params, spec.name)
        if value is None or spec.metadata.get("static"):
            continue
        if dataclasses.is_dataclass(value):
            yield from declared(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, value, spec.metadata.get("constraint", real)


def with_fields(params: Any, values: dict[str, Any]) -> Any:
    """`params` with new values for fields under their dotted names."""
    changes = {name: value for name, value in values.items() if "." not in name}
    for outer in {name.split(".")[0] for name in values} - changes.keys():
        inner = {name.split(".", 1)[1]: value for name, value in values.items() if name.startswith(f"{outer}.")}
        changes[outer] = with_fields(getattr(params, outer), inner)
    return dataclasses.replace(params, **changes)


def frozen_fields(params: Any, frozen: str | Iterable[str]) -> frozenset[str]:
    """The dotted names of the fields that `frozen` covers; naming a nested class covers all its fields."""
    names = [name for name, _, _ in declared(params)]
    absent = [spec.name for spec in dataclasses.fields(params) if getattr(params, spec.name) is None]
    return covered_by(frozen, names, absent)


def covered_by(frozen: str | Iterable[str], names: list[str], absent: list[str]) -> frozenset[str]:
    """Those of the dotted `names`, and of the `absent` ones that hold `None`, that `frozen` covers."""
    covered: set[str] = set()
    for entry in [frozen] if isinstance(frozen, str) else frozen:
        matches = [name for name in names + absent if name == entry or name.startswith(f"{entry}.")]
        if not matches:
            raise ValueError(f"frozen names the unknown field {entry!r}; the fields are {', '.join(names)}")
        covered.update(matches)
    return frozenset(covered)
