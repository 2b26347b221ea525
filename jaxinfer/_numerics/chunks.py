"""Recursions over time that run chunks of each sequence side by side, in SIMD lanes or GPU threads.

A folded array is `(steps of a chunk, ..., lanes)`, with lanes for each chunk of each sequence. The recursions must
restart by themselves at the beginning of a sequence, whatever state they are handed there.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer._numerics import cpu_loops, device, loops
from jaxinfer._numerics.compile import kept
from jaxinfer._numerics.small import stored

# A speculative run gets at least this many steps in which to forget its start.
WARM_UP = 32
# Reverse-mode differentiation holds the intermediate values of at most this many steps at a time.
SEGMENT = 32


class Layout(NamedTuple):
    """How `batch` sequences of `length` steps are each cut into `chunks` of `steps`."""

    batch: int
    length: int
    chunks: int
    steps: int

    @classmethod
    def cut(cls, batch: int, length: int, chunks: int) -> "Layout":
        """Into that many chunks, of which the last few may be padding."""
        chunks = max(1, min(chunks, length))
        return cls(batch, length, chunks, -(-length // chunks))

    def in_segments(self) -> "Layout":
        """Padded to the whole number of segments that `Sweep.run_differentiably` needs."""
        count = -(-self.steps // SEGMENT)
        return self._replace(steps=count * -(-self.steps // count))

    @property
    def lanes(self) -> int:
        return self.batch * self.chunks

    def fold(self, x: Array) -> Array:
        """Fold `(B or 1, ..., T or 1)`, padding time with zeros. What is shared stays so where it can."""
        batch, *middle, length = x.shape
        if length == 1 and self.length > 1:
            x = jnp.moveaxis(x, (0, -1), (-1, 0))
            return x if batch == 1 else jnp.repeat(x, self.chunks, -1)
        x = jnp.concatenate([x, jnp.zeros((batch, *middle, self.chunks * self.steps - length), x.dtype)], -1)
        x = x.reshape(batch, -1, self.chunks, self.steps)
        x = jnp.broadcast_to(x, (self.batch if self.chunks > 1 else batch, *x.shape[1:]))
        return x.transpose(3, 1, 0, 2).reshape(self.steps, *middle, -1)

    def unfold(self, x: Array) -> Array:
        """A folded array as `(B, T, ...)`."""
        # XLA is several times slower at a transpose that it fuses with a slice.
        return stored(x.reshape(-1, self.lanes).T).reshape(self.batch, -1, *x.shape[1:-1])[:, : self.length]

    def unfold_time_last(self, x: Array) -> Array:
        """The inverse of `fold`."""
        moved = stored(x.reshape(self.steps, -1, self.batch, self.chunks).transpose(2, 1, 3, 0))
        return moved.reshape(self.batch, *x.shape[1:-1], -1)[..., : self.length]

    def offsets(self) -> Array:
        """The step of its sequence at which each lane begins."""
        return jnp.arange(self.lanes, dtype=jnp.int32) % self.chunks * self.steps

    def total(self, x: Array) -> Array:
        """The sum of `(..., lanes)` over the chunks of each sequence, `(B, ...)`."""
        return jnp.moveaxis(x.reshape(*x.shape[:-1], self.batch, self.chunks).sum(-1), -1, 0)


class Sweep(NamedTuple):
    """A recursion, which adds to a tally and writes outputs as it goes. Its state is `(..., lanes)`."""

    advance: Callable[[Any, Any], tuple[Any, Any]]  # (state, inputs) -> (state, notes); states may be stacked
    record: Callable[[Any, Any, Any], tuple[Any, Any]]  # (tally, notes, inputs) -> (tally, outputs)
    inputs: Any  # folded, or with one step if the same at all
    guess: Any  # a state that rules nothing out
    tally: Any  # before the first step
    reverse: bool

    def step(self, carry: tuple[Any, Any], now: Any) -> tuple[tuple[Any, Any], Any]:
        state, notes = self.advance(carry[0], now)
        tally, outputs = self.record(carry[1], notes, now)
        return (state, tally), outputs

    def run_differentiably(self) -> tuple[Any, Any]:
        """The tally and the outputs, if lanes hold whole sequences.

        Reverse mode stores the outputs and the state before each segment, from which it runs the segment again.
        """
        steps = max(map(len, jax.tree.leaves(self.inputs)))
        count = -(-steps // SEGMENT)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def segment(carry: Any, inputs: Any) -> tuple[Any, Any]:
            return kept(loops.scan(self.step, kept(carry), inputs, self.reverse))

        inputs = jax.tree.map(lambda x: x.reshape(min(len(x), count), -1, *x.shape[1:]), self.inputs)
        carry, outputs = loops.scan(segment, (self.guess, self.tally), inputs, self.reverse)
        return carry[1], jax.tree.map(lambda x: x.reshape(steps, *x.shape[2:]), outputs)

    def run(self, start: Any, *, fuse: bool) -> tuple[Any, Any]:
        """The same, faster, with each lane beginning from `start`. For `fuse`, see `cpu_loops.scan`."""
        step = jax.jit(self.step)
        if device.is_cpu():
            carry, outputs = cpu_loops.scan(step, (start, self.tally), self.inputs, reverse=self.reverse, fuse=fuse)
        else:
            carry, outputs = loops.scan(step, (start, self.tally), self.inputs, self.reverse)
        return carry[1], outputs

    def speculate(
        self, layout: Layout, agree: Callable[[Any, Any], Array], sound: Callable[[Any], Array]
    ) -> tuple[Any, Any, Array]:
        """`run` for a recursion that forgets its start, and whether it did so soon enough for the result to be right.

        The end of each chunk, run from the guess, gives its neighbour a start. The result stands if every chunk then
        ends in a state that `agree`s with that start; if not, the chunks run again from the new ends. A tally that is
        not `sound` ends the attempt.
        """
        steps, step = layout.steps, jax.jit(self.step)
        # Past this many runs, one lane for each sequence is the cheaper way.
        limit = min(layout.chunks + 1, max(4, math.isqrt(layout.chunks)))

        def run(loop: tuple[Array, Array, Any, Any, Any]) -> tuple[Array, Array, Any, Any, Any]:
            count, _, start, _, outputs = loop
            if device.is_cpu():
                first = jnp.where(count == 0, max(0, steps - max(WARM_UP, steps // 6)), 0)
                (end, tally), outputs = cpu_loops.scan_into(
                    step, jnp.int32(first), (start, self.tally), self.inputs, outputs, reverse=self.reverse
                )
            else:
                (end, tally), outputs = loops.scan(step, (start, self.tally), self.inputs, self.reverse)
            handed = self._hand_on(end)
            return count + 1, (count > 0) & agree(handed, start), handed, tally, outputs

        blank = cpu_loops.unwritten(step, (self.guess, self.tally), self.inputs, self.reverse)
        start = (jnp.int32(0), jnp.bool_(False), self.guess, self.tally, blank)
        _, agreed, _, tally, outputs = lax.while_loop(lambda s: ~s[1] & (s[0] < limit) & sound(s[3]), run, start)
        return tally, outputs, agreed

    def starts(self, layout: Layout, identity: Any, compose: Callable[[Any, Any], Any]) -> Any:
        """The exact state, up to scale, with which each chunk begins; found in logarithmic depth.

        `identity` stacks a basis of states. Running it through a chunk gives that chunk's map from start to end, and
        `compose(earlier, later)` joins two maps.
        """
        maps, _ = loops.scan(lambda x, now: (self.advance(x, now)[0], None), identity, self.inputs, self.reverse)

        def apart(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.reshape(*x.shape[:-1], layout.batch, layout.chunks), tree)

        def joined(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], -1), tree)

        maps = loops.prefixes(lambda a, b: apart(compose(joined(a), joined(b))), apart(maps), -1, self.reverse)
        # Each of these maps includes a restart, so all its rows are alike.
        return self._hand_on(jax.tree.map(lambda x: x[0], joined(maps)))

    def _hand_on(self, ends: Any) -> Any:
        return jax.tree.map(lambda x: jnp.roll(x, -1 if self.reverse else 1, -1), ends)
