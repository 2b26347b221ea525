"""Keeps the parameters that do best on held-out data, for any step of the iteration driver."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer._fitting.driver import Step, Update
from jaxinfer._fitting.objective import Data, Objective, anchor_of, loss_at
from jaxinfer._numerics.loops import select


class State(NamedTuple):
    inner: Any
    best: Any  # the parameters, among those up to `inner`
    score: Array  # their held-out loss
    since: Array


@dataclasses.dataclass(frozen=True)
class Watched:
    """`step`, until the held-out loss has had no new low for `patience` steps."""

    step: Step
    params_of: Callable[[Any, Data], Any]
    held_out: Objective
    patience: int

    def begin(self, inner: Any, held_out: Data) -> State:
        return State(inner, anchor_of(held_out), loss_at(self.held_out, anchor_of(held_out), held_out), jnp.int32(0))

    def __call__(self, state: State, arguments: tuple[Any, Data, Data]) -> Update:
        inner, data, held_out = arguments
        update = self.step(state.inner, inner)
        params = self.params_of(update.params, data)
        score = self.held_out.at(params, held_out)
        better = jnp.isfinite(score) & (score < state.score)
        kept = select(better, (params, score, jnp.int32(0)), (state.best, state.score, state.since + 1))
        return update._replace(params=State(update.params, *kept), final=update.final | (state.since >= self.patience))
