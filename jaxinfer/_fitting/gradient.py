"""Steps of any optax optimizer for the iteration driver, on all the data or in mini-batches."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxinfer import _inputs
from jaxinfer._fitting.driver import Fit, Schedule, Update, iterate


class Descent(NamedTuple):
    params: Any
    state: Any  # the optimizer's
    passes: Array


def check_options(optimizer: Any, batch_size: Any, key: Any) -> int | None:
    """The checked batch size."""
    if optimizer is not None and not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ValueError(f"optimizer must be an optax optimizer, such as optax.adam(0.01), but got {optimizer!r}")
    if batch_size is None:
        return None
    if optimizer is None:
        raise ValueError("batch_size needs an optimizer, such as optax.adam(0.01); the default method uses all rows")
    _inputs.check_key(key)
    return _inputs.as_count("batch_size", batch_size)


def batch_rows(num_rows: int, batch_size: int) -> int:
    """The size of the fewest equal batches that hold all rows."""
    return -(-num_rows // -(-num_rows // batch_size))


@dataclasses.dataclass(frozen=True)
class GradientStep:
    """One update on all rows; or with a batch size, one pass over them in a fresh random order.

    Attributes:
        loss: `(params, data, batch)` to the summed loss. `batch` is `None`, or the indices of some rows and a factor
            for each that makes their sum an estimate of that over all rows.
    """

    loss: Callable[[Any, Any, tuple[Array, Array] | None], Array]
    optimizer: Any
    num_rows: int
    batch_size: int | None

    def begin(self, params: Any, data: Any, key: Array | None) -> tuple[Descent, Any]:
        """The start and the data for the driver."""
        # A state that changes its type in the first update could not be carried through a loop.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), self.optimizer.init(params))
        start = Descent(params, state, jnp.int32(0))
        # The optimizer may hold a traced rate, which the driver must see to know that it runs under a trace.
        held = jax.make_jaxpr(lambda now: self._update(now, lambda p: jax.tree.leaves(p)[0].sum()))(start).consts
        return start, (data, key, [x for x in held if _inputs.is_traced(x)])

    def run(self, params: Any, data: Any, key: Array | None, num_observations: Any, plan: Schedule) -> Fit:
        start, arguments = self.begin(params, data, key)
        result = iterate(self, [start], arguments, num_observations, plan)
        return result._replace(params=result.params.params)

    def _update(self, now: Descent, function: Callable[[Any], Array]) -> tuple[Descent, Array, Array]:
        import optax  # imported late, because that takes longer than the rest of the library

        value, gradient = jax.value_and_grad(function)(now.params)
        optimizer = optax.with_extra_args_support(self.optimizer)
        change, state = optimizer.update(gradient, now.state, now.params, value=value, grad=gradient, value_fn=function)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, now.state)
        gain = jnp.abs(optax.tree.vdot(gradient, change)).astype(value.dtype)
        # A schedule that warms up from a rate of zero has not converged.
        gain = jnp.where((gain == 0) & (now.passes == 0), jnp.inf, gain)
        return Descent(optax.apply_updates(now.params, change), state, now.passes), value, gain

    def __call__(self, now: Descent, arguments: tuple[Any, Array | None, list[Array]]) -> Update:
        data, key, _ = arguments
        if self.batch_size is None or key is None:
            new, loss, gain = self._update(now, lambda params: self.loss(params, data, None))
            return Update(loss, new._replace(passes=now.passes + 1), gain, jnp.bool_(False))
        loss, count = self.loss(now.params, data, None), -(-self.num_rows // self.batch_size)
        # Rows are dealt out in turn, so batches differ by at most one row, which is padding of no weight.
        places = jnp.arange(batch_rows(self.num_rows, self.batch_size) * count).reshape(-1, count).T
        order = jax.random.permutation(jax.random.fold_in(key, now.passes), self.num_rows)
        batches = order[places % self.num_rows], (places < self.num_rows).astype(loss.dtype) * count

        def update(now: Descent, batch: tuple[Array, Array]) -> tuple[Descent, Array]:
            return self._update(now, lambda params: self.loss(params, data, batch))[::2]

        new, gains = lax.scan(update, now, batches)
        return Update(loss, new._replace(passes=now.passes + 1), gains.mean(), jnp.bool_(False))
