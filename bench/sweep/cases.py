"""What a row of the sweep is made of."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bench.harness import Contender, unchecked

KEY = jax.random.key(0)


class Size(NamedTuple):
    rows: int  # or steps
    features: int
    components: int  # or states, classes or lags

    @classmethod
    def draw(cls, rng: np.random.Generator, large: bool) -> "Size":
        low, high = ((30_000, 5, 3), (120_000, 25, 11)) if large else ((30, 3, 2), (200, 6, 4))
        return cls(*map(int, rng.integers(low, high)))


class Jax(NamedTuple):
    """A peer that takes our arguments, and is compiled as we are."""

    function: Callable[..., Any]


class Case(NamedTuple):
    """`function(*args)` beside its peers, of which those that are not `Jax` take no arguments.

    The first arrays of their results must agree. `vmap` and `grad` are over the first argument.
    """

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    peers: dict[str, Any]
    compared: bool = True  # draws are not, nor fits that may end at different optima
    differentiable: bool = True

    def read(self, result: Any) -> dict[str, Any]:
        if not self.compared:
            return {}
        first = np.squeeze(jax.tree.leaves(result)[0])
        return {"first array": first if first.dtype.kind in "if" else first.astype(int)}

    def compiled(self, function: Callable[..., Any], *first: Any) -> Contender:
        run = jax.jit(jax.default_matmul_precision("highest")(function))
        return Contender(functools.partial(run, *jax.device_put((*first, *self.args[len(first) :]))), self.read)

    def contenders(self, peers: dict[str, Any]) -> dict[str, Contender]:
        return {
            name: self.compiled(peer.function)
            if isinstance(peer, Jax)
            else Contender(peer, self.read, unchecked(None), compiles=False)
            for name, peer in peers.items()
        }


def drawn(name: str, function: Callable[..., Any], args: tuple[Any, ...], peers: dict[str, Any]) -> Case:
    """For a `function(key, *args)`."""
    return Case(name, functools.partial(function, KEY), args, peers, compared=False)


def fitted(name: str, function: Callable[..., Any], args: tuple[Any, ...], peers: dict[str, Any]) -> Case:
    """For a fit that stops at a tolerance."""
    return Case(name, function, args, peers, compared=False, differentiable=False)


def single(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def with_gaps(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    return np.where(rng.random(x.shape) < 0.1, np.nan, x)


def covariances(rng: np.random.Generator, size: int, *batch: int) -> np.ndarray:
    root = rng.normal(size=(*batch, size, size))
    return (root @ root.mT / size + np.eye(size)) / 2


def with_attributes[Model](model: Model, **attributes: Any) -> Model:
    """A peer's model, as if it had been fitted."""
    vars(model).update(attributes)
    return model
