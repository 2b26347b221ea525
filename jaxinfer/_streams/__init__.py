"""Data that come in chunks.

A fit asks for a summary of its data through `fold`, which is one call for data in memory, and one pass for a stream. A
summary is a pytree of sums, in which a node that has a `merge` method is joined by that.
"""

from jaxinfer._streams.source import Chunks, Stream
from jaxinfer._streams.summaries import Same, example, fold, repeat, when

__all__ = ["Chunks", "Same", "Stream", "example", "fold", "repeat", "when"]
