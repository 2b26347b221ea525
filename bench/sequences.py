"""What the suites for models with hidden states share."""

import functools
import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bench.harness import Contender

EM_STEPS = 10
Variants = Iterator[tuple[str, Contender]]


class Problem(NamedTuple):
    params: Any  # of NumPy arrays
    y: np.ndarray  # (T, D) or (B, T, D), without D for symbols
    own: bool  # the parameters have a batch axis too

    @property
    def is_batch(self) -> bool:
        return self.y.ndim == (2 if self.y.dtype.kind == "i" else 3)

    @property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.y).any())

    @property
    def is_long_on_gpu(self) -> bool:
        """Whether a parallel scan is the peers' better choice."""
        return jax.default_backend() != "cpu" and not self.is_batch


def jitted(function: Callable[[Any, Any], dict[str, Any]], problem: Problem, *, vmap: bool = True) -> Contender:
    """A function of one sequence, vmapped over a batch and compiled, with its arguments on the device."""
    if problem.is_batch and vmap:
        function = jax.vmap(function, in_axes=(0 if problem.own else None, 0))
    with_precision = jax.default_matmul_precision("highest")(function)
    compiled, args = jax.jit(with_precision), jax.device_put((problem.params, problem.y))
    return Contender(functools.partial(compiled, *args))


def contenders(
    peers: Sequence[Callable[[str, Problem], Variants]], task: str, problem: Problem, pattern: str
) -> dict[str, Contender]:
    """The variants of the installed peers whose name matches `pattern`."""
    chosen = [peer for peer in peers if re.search(pattern, peer.__name__) and importlib.util.find_spec(peer.__name__)]
    return dict(variant for peer in chosen for variant in peer(task, problem))
