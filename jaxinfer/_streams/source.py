"""A user's chunks, checked and brought to a few shapes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import _inputs, _sequences
from jaxinfer._public import pooling_in_python

_AGAIN = "Pass a function that returns a new iterator each time, or a list"


class Chunks:
    """Data too large for memory, to pass to a fit in place of its first array. See docs/scaling.md.

    The fit is that of the chunks joined along their first axis. It reads one at a time, and may make many passes.

    Args:
        source: A function without arguments that returns a new iterator over the chunks, or an iterable that starts
            afresh each time. A chunk is an array; or the fit's data arguments as a tuple, such as `(x, y)`, or a dict.

    Example:
        >>> import jaxinfer as ji
        >>> def read():
        ...     for start in range(0, 1000, 100):
        ...         x = np.arange(start, start + 100.0)
        ...         yield x, 2 * x + 1
        >>> print(ji.linear_regression.fit(ji.Chunks(read)).params.weights.round(3))
        [2.]
    """

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]) -> None:
        if isinstance(source, Iterator):
            raise ValueError(f"source is a {type(source).__name__}, which cannot be iterated twice. {_AGAIN}")
        if hasattr(source, "shape") or isinstance(source, str | Mapping) or not _is_source(source):
            raise ValueError(
                f"source must be an iterable of chunks or a function that returns one, but got {type(source).__name__}"
            )
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        chunks = self.source if isinstance(self.source, Iterable) or not callable(self.source) else self.source()
        if hasattr(chunks, "shape") or not _is_source(chunks):
            raise ValueError(f"source must return an iterable of chunks, but returned {type(chunks).__name__}")
        return iter(chunks)


def _is_source(source: Any) -> bool:
    return callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _bucket(size: int, first: int) -> int:
    """The least size of the form `first * 2 ** n` that holds so many, so that few shapes are compiled."""
    return math.ceil(first * 2.0 ** math.ceil(math.log2(size / first)))


class Stream:
    """`Chunks` as one fit reads them.

    Args:
        chunks: The user's.
        accept: Converts and checks the arrays of one chunk, by name, as the fit does for data in memory.
        given: The fit's data arguments in order, with the values that were passed beside the chunks. They include
            `sample_weight` for rows or `lengths` for sequences, by which padding is marked.
        ranks: Of a batch of sequences, and 1 if a chunk may be a piece of one; empty for rows.
    """

    def __init__(
        self, chunks: Chunks, accept: Callable[..., Any], given: dict[str, Any], ranks: tuple[int, ...] = ()
    ) -> None:
        self.chunks, self.accept, self.names, self.ranks = chunks, accept, tuple(given), ranks
        for name in self.names[1:]:
            if given[name] is not None:
                raise ValueError(f"{name} must come in the chunks, since {self.names[0]} is Chunks")
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._items: int | None = None
        self.first: Any = None  # the first chunk, as accepted; known once a pass has begun

    def unpair(self) -> tuple[Any, "Stream"]:
        """Where `accept` returns parameters and data: the parameters as the first chunk has them, and the data."""
        params, both = next(self.map(lambda pair: pair[0])), self.accept
        self.accept, self.first = lambda **arrays: both(**arrays)[1], None
        return params, self

    def map[Result](self, function: Callable[[Any], Result]) -> Iterator[Result]:
        """One pass: `function` of each accepted chunk."""
        items, used = 0, False
        for index, chunk in enumerate(self.chunks):
            try:
                arrays = self._named(chunk)
                items += len(arrays[self.names[0]])
                if self._is_void(arrays):
                    continue
                self._check_shapes(arrays)
                result = pooling_in_python(lambda arrays: function(self._accepted(arrays)))(self._padded(arrays))
            except ValueError as error:
                raise ValueError(f"chunk {index}: {error}") from error
            used = True
            yield result
        if self._items not in (None, items) or (self._shapes and not used):
            raise ValueError(
                f"the source of the chunks cannot be iterated twice: it gave {self._items or 'some'} "
                f"{'sequences' if self.ranks else 'rows'} on one pass, and {items} on the next. {_AGAIN}"
            )
        if not used:
            raise ValueError("the source of the chunks is empty, or used up, or gives no row that has weight")
        self._items = items

    def _named(self, chunk: Any) -> dict[str, Any]:
        if not isinstance(chunk, Mapping):
            parts = chunk if isinstance(chunk, tuple) else (chunk,)
            chunk = dict(zip((*self.names, "more"), parts, strict=False))
        if chunk.keys() - self.names or chunk.get(self.names[0]) is None:
            raise ValueError(
                f"a chunk must hold {self.names[0]}, and may hold only ({', '.join(self.names)}), as a tuple or a "
                f"dict, but it holds ({', '.join(map(str, chunk))})"
            )
        arrays = {name: _inputs.as_array(name, x) for name, x in chunk.items() if x is not None}
        lead, main = self.names[0], arrays[self.names[0]]
        if self.ranks and main.ndim not in self.ranks:
            shape = "(B, T, D)" if 3 in self.ranks else "(B, T)"
            raise ValueError(
                f"{lead} must be a batch of whole sequences, {shape}, but got {main.shape}; for one, pass {lead}[None]"
            )
        axes = self._free_axes(main)
        for name, x in arrays.items():
            if name != "lengths" and (x.ndim < axes or x.shape[:axes] != main.shape[:axes]):
                expected = f"{main.shape[:axes]}, like {lead}" if main.ndim else "of rows"
                raise ValueError(f"{name} must have leading axes {expected}, but got shape {x.shape}")
        return arrays

    def _free_axes(self, main: Any) -> int:
        """How many leading axes may vary between chunks."""
        return 2 if self.ranks and main.ndim > 1 else 1

    def _is_void(self, arrays: dict[str, Any]) -> bool:
        main, weights = arrays[self.names[0]], arrays.get("sample_weight")
        unweighted = weights is not None and not _inputs.is_traced(weights) and not weights.any()
        return unweighted or 0 in main.shape[: self._free_axes(main)]

    def _check_shapes(self, arrays: dict[str, Any]) -> None:
        shapes = {name: x.shape for name, x in arrays.items() if name not in ("sample_weight", "lengths")}
        self._shapes = self._shapes or shapes
        if shapes.keys() != self._shapes.keys():
            raise ValueError(f"it holds ({', '.join(shapes)}), but the first chunk held ({', '.join(self._shapes)})")
        free = self._free_axes(arrays[self.names[0]])
        for name, first in self._shapes.items():
            if len(shapes[name]) != len(first) or shapes[name][free:] != first[free:]:
                raise ValueError(
                    f"{name} has shape {shapes[name]}, but had {first} in the first chunk; only the number of "
                    f"{'sequences and of steps' if self.ranks else 'rows'} may differ"
                )

    def _padded(self, arrays: dict[str, Any]) -> dict[str, Any]:
        main, first = arrays[self.names[0]], self._shapes[self.names[0]]
        free = self._free_axes(main)
        if self.ranks:
            mark, lengths = "lengths", _sequences.as_lengths(arrays.get("lengths"), main, symbols=main.ndim < 3)
            batch = main.shape[: free - 1]
            arrays = arrays | {
                mark: np.full(batch, main.shape[free - 1]) if lengths is None else lengths.reshape(batch)
            }
        else:
            mark, arrays = "sample_weight", {"sample_weight": np.ones(len(main), np.float32)} | arrays
        extra = [_bucket(n, size) - n for n, size in zip(main.shape[:free], first, strict=False)]
        is_sharded = any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in arrays.values())
        if is_sharded or not any(extra):
            return arrays

        def pad(name: str, x: Any) -> Any:
            widths = [(0, more) for more in (extra + [0] * x.ndim)[: x.ndim]]
            xp: Any = jnp if isinstance(x, jax.Array) else np
            return xp.pad(x, widths, "constant" if name == mark else "edge") if x.ndim else x

        return {name: pad(name, x) for name, x in arrays.items()}

    def _accepted(self, arrays: dict[str, Any]) -> Any:
        data = self.accept(**arrays)
        if self.first is None:
            self.first = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), data)

        def like_first(x: Any, first: Any) -> Any:
            return _inputs.cast(x, first.dtype) if x.dtype.kind == first.dtype.kind == "f" else x

        return jax.tree.map(like_first, data, self.first)
