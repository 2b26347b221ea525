"""Any pytree of parameters, in coordinates that are free of its constraints."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _charts, _inputs
from jaxinfer._charts import Chart
from jaxinfer._fitting.driver import Fit
from jaxinfer._numerics.compile import compiled
from jaxinfer.constraints import Constraint, Replaceable, covered_by, field, parameters, real


def is_listed(node: Any, kinds: Any = list) -> bool:
    """Whether `node` is an array that is written as a list of Python's numbers."""
    if not isinstance(node, kinds) or not node or hasattr(node, "_fields"):
        return False
    return all(isinstance(x, numbers.Real) or is_listed(x, kinds) for x in node)


class _Leaf(NamedTuple):
    name: str
    value: Any
    constraint: Constraint
    chart: Chart | str | None  # a string says why there is none


def _walk(node: Any, name: str, constraint: Constraint | None, structure: dict[str, Any]) -> Iterator[_Leaf]:
    """The leaves in order, `None` included. `constraint` is that of the enclosing field, if there is one."""
    children, shape = jax.tree.flatten_with_path(node, lambda child: child is not node)
    is_leaf = node is None or (jax.tree_util.treedef_is_leaf(shape) and children)
    if is_leaf or is_listed(node, list | tuple if constraint else list):
        constraint = constraint or real
        yield _Leaf(name, node, constraint, structure.get(name, constraint.chart))
        return
    prefix = name and f"{name}."
    if isinstance(node, Replaceable):
        structure = structure | {prefix + inner: chart for inner, chart in node._structure().items()}
    specs = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    declared = {spec.name: spec.metadata.get("constraint", real) for spec in specs}
    for path, child in children:
        key = jax.tree_util.keystr(path, simple=True)
        yield from _walk(child, prefix + key, declared.get(key, constraint), structure)


@parameters
class Constrain(Replaceable):
    """The map from free coordinates to parameters, which `unconstrain` returns. It is a pytree, so it passes `jit`."""

    anchors: list[Any] = field()  # the leaves around which the charts are laid out
    charts: tuple[Chart | None, ...] = field(static=True)  # `None` for a frozen leaf
    names: tuple[str, ...] = field(static=True)
    structure: Any = field(static=True)

    def __call__(self, free: Any) -> Any:
        """The parameters at `free`."""
        return _apply(self, "value", self._accept(free))

    def log_jacobian(self, free: Any) -> Array:
        """The term that turns a log density of the parameters into one of `free`.

        That density is over the entries that can vary alone: the lower triangle of a covariance, and all but one of
        the probabilities that are not zero. A coordinate that belongs to a zero adds a standard normal log density.
        """
        return _log_jacobian(self, self._accept(free))

    def _accept(self, free: Any) -> Any:
        expected = _free.eval_shape(self)  # type: ignore[attr-defined]
        got: Any = jax.tree.structure(free)
        if got != jax.tree.structure(expected):
            raise ValueError(f"free must have the structure {jax.tree.structure(expected)}, but got {got}")
        names = [name for name, chart in zip(self.names, self.charts, strict=True) if chart]
        for name, x, like in zip(names, jax.tree.leaves(free), jax.tree.leaves(expected), strict=True):
            hint = "; map draws with jax.vmap(constrain)"
            _inputs.check_shape(f"free {name}", _inputs.as_array(name, x), like.shape, hint=hint)
        return free

    def _each(self, method: str, free: Any = None) -> Any:
        """A method of each leaf's chart. A frozen leaf has its own value, and `None` for all else."""
        coordinates, results = iter(jax.tree.leaves(free)), []
        for chart, anchor in zip(self.charts, self.anchors, strict=True):
            if chart is None:
                results.append(anchor if method == "value" else None)
            elif free is None:
                results.append(getattr(chart, method)(anchor))
            else:
                results.append(getattr(chart, method)(next(coordinates), lax.stop_gradient(anchor)))
        return jax.tree.unflatten(self.structure, results)

    def _coordinates(self) -> Any:
        return _free(self)

    def _closed(self) -> "Constrain":
        return self.replace(charts=tuple(chart and chart.closed() for chart in self.charts))

    def _around(self, params: Any) -> "Constrain":
        """The same charts around other values; the frozen leaves stay."""
        leaves = zip(self.charts, self.structure.flatten_up_to(params), self.anchors, strict=True)
        return self.replace(anchors=[new if chart else old for chart, new, old in leaves])


@compiled("method")
def _apply(constrain: Constrain, method: str, free: Any) -> Any:
    return constrain._each(method, free)


@compiled()
def _free(constrain: Constrain) -> Any:
    return constrain._each("free")


@compiled()
def _log_jacobian(constrain: Constrain, free: Any) -> Array:
    return jnp.stack(jax.tree.leaves(constrain._each("log_jacobian", free))).sum()


def _leaves(params: Any) -> tuple[list[_Leaf], Any]:
    """The leaves that hold values, and the structure in which a listed array is one leaf."""
    if isinstance(params, Fit):
        raise ValueError("params must be parameters, but got a Fit; pass its .params")
    leaves = list(_walk(params, "", None, {}))
    listed = {id(leaf.value) for leaf in leaves if isinstance(leaf.value, list | tuple)}
    return leaves, jax.tree.structure(params, lambda node: id(node) in listed)


def as_pytree(params: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, but a list of numbers is one leaf."""
    leaves, structure = _leaves(params)
    return [leaf.value for leaf in leaves if leaf.value is not None], structure


def lay_out(params: Any, frozen: str | Iterable[str], beside: Iterable[Any] = (), singular: bool = False) -> Constrain:
    """Check `params`, and bring the free leaves to one dtype, in which the values `beside` them have a say.

    With `singular`, a covariance may be so, and then keeps its rank.
    """
    every, structure = _leaves(params)
    leaves = [leaf for leaf in every if leaf.value is not None]
    absent = [leaf.name for leaf in every if leaf.value is None]
    held = covered_by(frozen, [leaf.name for leaf in leaves], absent)
    values = {str(i): x for i, x in enumerate([*(leaf.value for leaf in leaves), *beside])}
    arrays = [_inputs.as_array(leaf.name or "params", leaf.value) for leaf in leaves]
    dtype = _inputs.common_float(
        values, dict(zip(values, [*arrays, *(_inputs.as_array("args", x) for x in beside)], strict=True))
    )
    anchors, charts = [], []
    for leaf, array in zip(leaves, arrays, strict=True):
        name, chart = leaf.name or "params", None if leaf.name in held else leaf.chart
        if isinstance(chart, str):
            raise ValueError(f"{name} must be frozen, because {chart}")
        anchor = _inputs.cast(array, dtype) if chart or jnp.issubdtype(array.dtype, jnp.floating) else array
        if chart:
            leaf.constraint.check(name, anchor)
        if chart and not singular and leaf.constraint.chart == _charts.LogCholesky() and not _inputs.is_traced(anchor):
            with jax.ensure_compile_time_eval():
                if _charts.is_singular(anchor):
                    raise ValueError(
                        f"{name} is a singular covariance, which has no free coordinates. Name it in frozen, or build "
                        "it inside your loss from the variances that are free"
                    )
        anchors.append(anchor)
        charts.append(chart)
    if not any(chart and x.size for chart, x in zip(charts, anchors, strict=True)):
        raise ValueError("params must have an entry that is free, but all are frozen or it has none")
    return Constrain(anchors, tuple(charts), tuple(leaf.name or "params" for leaf in leaves), structure)


def unconstrain(params: Any, *, frozen: str | Iterable[str] = ()) -> tuple[Any, Constrain]:
    """Coordinates in which every point is valid, for your own training loops and samplers.

    Args:
        params: Any pytree. The fields of `parameters` classes in it keep their constraints; other leaves are real.
            A list of numbers is an array.
        frozen: Dotted names of the fields, keys or indices to leave out. A singular covariance must be among them.

    Returns:
        `free`, a pytree like `params` with `None` for what is frozen; and `constrain`, such that `constrain(free)` is
        `params`. Zeros among probabilities and non-negative values stay zero. Coordinates depend on where the zeros
        and the largest probabilities are, so use each `free` with its own `constrain`.

    Example:
        >>> from jaxinfer.distributions import DiagonalGaussian
        >>> free, constrain = unconstrain(DiagonalGaussian([5.0], [1.0]), frozen="mean")
        >>> print(free.variance, constrain(free.replace(variance=free.variance - 30)).variance > 0)
        [0.] [ True]
    """
    constrain = lay_out(params, frozen)
    return _free(constrain), constrain
