"""Symbols in chunks: batches of sequences, or the successive pieces of one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxinfer import _sequences
from jaxinfer._streams import Chunks, Stream
from jaxinfer._streams.summaries import merge, merge_all, on_host
from jaxinfer.markov._params import Data


class Pieces:
    def __init__(self, chunks: Chunks, lengths: Any, num_symbols: int, order: int) -> None:
        self.num_symbols, self.order = num_symbols, order
        self._stream = Stream(chunks, self._accept, {"symbols": chunks, "lengths": lengths}, (1, 2))

    def _accept(self, symbols: Any, lengths: Any) -> Data:
        return Data(*_sequences.as_symbol_sequences("symbols", symbols, self.num_symbols, lengths, missing=False))

    def size(self) -> int:
        """The number of symbols."""
        return sum(self._stream.map(lambda data: int(on_host(data.lengths).sum())))

    def total[Counts](self, count: Callable[[Data, bool], Counts], negate: Callable[[Any], Any]) -> Counts:
        """The sum over the chunks of `count(data, begins)`, where `begins` says that sequences start with the data.

        A piece is counted after the `order` symbols before it, less what those count for alone.
        """
        before, seen = np.zeros(0, np.int32), 0

        def of_chunk(data: Any) -> Counts:
            nonlocal before, seen
            if data.sequences.ndim == 2:
                return count(data, True)
            joined, lengths = np.append(before, data.sequences), data.lengths + len(before)
            result = count(Data(joined, lengths), seen <= self.order)
            if len(before):
                result = merge(result, negate(count(Data(before, None), seen <= self.order)))
            before, seen = joined[max(lengths[0] - self.order, 0) : lengths[0]], seen + int(data.lengths[0])
            return result

        return merge_all(self._stream.map(of_chunk))
