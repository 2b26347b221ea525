"""A random sample of a stream's sequences, small enough for memory, on which to search for a start."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinfer._streams.source import Chunks, Stream
from jaxinfer._streams.summaries import merge_all, on_host

# The sample has at most so many steps, padding included, unless one sequence has more.
STEPS = 2**16


class Sample(NamedTuple):
    arrays: dict[str, np.ndarray]  # a fit's data arguments
    priorities: np.ndarray  # uniform, of which the lowest stay
    total: int  # of all sequences that have steps

    @property
    def whole(self) -> bool:
        return np.count_nonzero(self.arrays["lengths"]) == self.total

    def merge(self, other: "Sample") -> "Sample":
        length = max(part.arrays["y"].shape[1] for part in (self, other))

        def join(*parts: np.ndarray) -> np.ndarray:
            if parts[0].ndim > 1:
                widths = [[(0, 0), (0, length - x.shape[1])] + [(0, 0)] * (x.ndim - 2) for x in parts]
                parts = tuple(np.pad(x, width, "edge") for x, width in zip(parts, widths, strict=True))
            return np.concatenate(parts)

        arrays, priorities = jax.tree.map(join, self[:2], other[:2])
        return Sample(arrays, priorities, self.total + other.total).thinned()

    def thinned(self) -> "Sample":
        room = max(STEPS // max(int(self.arrays["lengths"].max()), 1), 1)
        kept = np.sort(np.argsort(self.priorities)[:room])
        length = max(self.arrays["lengths"][kept].max(), 1)
        arrays = {name: x[kept] if x.ndim == 1 else x[kept, :length] for name, x in self.arrays.items()}
        return Sample(arrays, self.priorities[kept], self.total)


def sample(key: Array, chunks: Chunks, given: dict[str, Any], rank: int) -> Sample:
    """`given` is as for a `Stream`."""
    random = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), np.uint32)))

    def of_chunk(arrays: dict[str, Any]) -> Sample:
        used = on_host(arrays["lengths"]) > 0
        count = int(used.sum())
        used[0] |= count == 0
        arrays = {name: on_host(x)[used].astype(x.dtype) for name, x in arrays.items()}
        return Sample(arrays, random.random(used.sum()) + (arrays["lengths"] == 0), count).thinned()

    return merge_all(Stream(chunks, dict, given, (rank,)).map(of_chunk))
