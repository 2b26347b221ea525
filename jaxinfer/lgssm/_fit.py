"""Maximum likelihood, from given parameters or from the data alone."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer import _inputs, _sequences
from jaxinfer._fitting import Fit, Schedule, iterate, schedule
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import sum_outer
from jaxinfer._public import pooling_in_python
from jaxinfer._sequences import Method
from jaxinfer._streams import Chunks, Stream, fold, sequences
from jaxinfer.constraints import declared, frozen_fields
from jaxinfer.lgssm import _em, _model
from jaxinfer.lgssm._inference import check_density
from jaxinfer.lgssm._params import Data, Params, accept, varies


@pooling_in_python
def fit_em(
    params: Params,
    y: Any,
    *,
    inputs: Any = None,
    lengths: Any = None,
    frozen: Iterable[str] = (),
    max_iters: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood by EM, starting from `params`. The loss is the negative log-likelihood.

    Fields that are `None` stay so, and directions without noise stay without it.

    Args:
        params: The start.
        y: As in `filter`, like `inputs`, `lengths` and `method`; or `Chunks` of batches `y` or `(y, lengths, inputs)`.
        inputs: See `filter`.
        lengths: See `filter`.
        frozen: The names of the fields to leave as they are, which must include all that vary in time.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per observed time step. By default it starts
            at 1e-9 and grows tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can
            be differentiated.
        method: See `filter`.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> from jaxinfer import datasets, lgssm
        >>> start = lgssm.structural(observation_variance=1e4, level_variance=1e4)
        >>> fixed = ("initial_mean", "initial_cov", "transition_matrix", "emission_matrix")
        >>> result = lgssm.fit_em(start, datasets.nile(), frozen=fixed)
        >>> round(float(result.params.emission_cov[0, 0]), -2)
        15100.0
    """
    _sequences.check_method(method)
    return _run(params, y, inputs, lengths, frozen, method, schedule("lgssm.fit_em", max_iters, tol, progress))


def _run(params: Params, y: Any, inputs: Any, lengths: Any, frozen: Any, method: Method, plan: Schedule) -> Fit[Params]:
    data: Data | Stream
    if isinstance(y, Chunks):
        given = {"y": y, "lengths": lengths, "inputs": inputs}
        params, data = Stream(y, functools.partial(accept, params, inputs=None), given, (3,)).unpair()
    else:
        params, data = accept(params, y, inputs, lengths)
    fixed = frozen_fields(params, frozen)
    free = {name: value for name, value, _ in declared(params) if name not in fixed}
    if varying := [name for name, value in free.items() if varies(name, value)]:
        raise ValueError(f"fields that vary in time must be frozen, but frozen lacks {', '.join(varying)}")
    step = _em.Step(frozenset(free), method)
    for side in step.sides if isinstance(data, Stream) else ():
        if varies(f"{side}_cov", getattr(params, f"{side}_cov")):
            raise ValueError(f"{side}_cov varies in time, so with Chunks every {side}_* field must be frozen")
    result = iterate(step, [params], data, fold(_count_observations, data), plan)
    check_density(result.loss, (params, data))
    return result


@pooling_in_python
def fit(
    key: Array,
    y: Any,
    num_states: int,
    *,
    inputs: Any = None,
    lengths: Any = None,
    num_restarts: int = 4,
    max_iters: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    progress: bool | None = None,
) -> Fit[Params]:
    """Fit a model with `num_states` states to the data alone, by EM from several subspace estimates.

    The model has an `emission_offset`, and both input matrices if there are `inputs`. The basis of its state is
    arbitrary. `initial_cov` is learned only from more sequences than states, and is otherwise the identity: with fewer
    it would collapse, and the likelihood could grow without bound. `num_restarts` counts all starts, and the other
    arguments are those of `fit_em`.

    Example:
        >>> from jaxinfer import datasets, lgssm
        >>> result = lgssm.fit(jax.random.key(0), datasets.nile(), 1)
        >>> round(float(result.loss))
        635
    """
    _sequences.check_method(method)
    plan = schedule("lgssm.fit", max_iters, tol, progress)
    num_states, num_restarts = (
        _inputs.as_count("num_states", num_states),
        _inputs.as_count("num_restarts", num_restarts),
    )
    search = functools.partial(_search, key, num_states, num_restarts, method)
    if not isinstance(y, Chunks):
        return search(plan, y, inputs, lengths)
    few = sequences.sample(key, y, {"y": y, "lengths": lengths, "inputs": inputs}, 3)
    result = search(plan._replace(warn=few.whole), **few.arrays)
    frozen = ("initial_cov",) * (few.total <= num_states)
    return result if few.whole else _run(result.params, y, None, None, frozen, method, plan)


def _search(
    key: Array,
    num_states: int,
    num_restarts: int,
    method: Method,
    plan: Schedule,
    y: Any,
    inputs: Any = None,
    lengths: Any = None,
) -> Fit[Params]:
    arrays = _inputs.as_floats({"y": _inputs.as_array("y", y), "inputs": inputs}, ("y", "inputs"))
    y, inputs = arrays["y"], arrays["inputs"]
    size = _sequences.sequence_shape("y", y)[-1]
    driven = None if inputs is None else _sequences.sequence_shape("inputs", inputs)[-1]
    blank, data = accept(_blank(num_states, size, driven, y.dtype), y, inputs, lengths)
    count = _count_observations(data)
    if not _inputs.is_traced(count) and count < 2:
        raise ValueError(f"y must have observations at two steps or more, but has them at {count}")
    starts = [_guess(key, restart, blank, data) for restart in range(num_restarts)]
    free = frozenset(name for name, _, _ in declared(blank))
    if y.ndim < 3 or len(y) <= num_states:
        free -= {"initial_cov"}
    result = iterate(_em.Step(free, method), starts, data, count, plan)
    check_density(result.loss, data)
    return result


def _observed(data: Data) -> Array:
    length = data.y.shape[1]
    return ~jnp.isnan(data.y) & _model.steps_before(length if data.lengths is None else data.lengths, length)[..., 0]


@compiled()
def _count_observations(data: Data) -> Array:
    return _observed(data).any(-1).sum()


def _blank(states: int, size: int, driven: int | None, dtype: Any) -> Params:
    """Zero parameters with the fields and shapes that `fit` gives."""

    def zeros(*shape: Any) -> Any:
        return None if None in shape else np.zeros(shape, dtype)

    return Params(
        initial_mean=zeros(states),
        initial_cov=zeros(states, states),
        transition_matrix=zeros(states, states),
        transition_cov=zeros(states, states),
        emission_matrix=zeros(size, states),
        emission_cov=zeros(size, size),
        transition_offset=None if driven is None else zeros(states),
        emission_offset=zeros(size),
        transition_input_matrix=zeros(states, driven),
        emission_input_matrix=zeros(size, driven),
    )


@compiled()
def _guess(key: Array, restart: Array | int, blank: Params, data: Data) -> Params:
    """A start for EM. Its states are the combinations of coming observations that covary most with past ones.

    Later restarts perturb that covariance more, which picks other combinations.
    """
    observed, states, dtype = _observed(data), len(blank.initial_mean), data.y.dtype
    _, length, size = observed.shape
    counts = jnp.maximum(observed.sum((0, 1)), 1).astype(dtype)
    center = jnp.where(observed, data.y, 0).sum((0, 1)) / counts
    center += jnp.where(observed, data.y - center, 0).sum((0, 1)) / counts
    y = jnp.where(observed, data.y - center, 0)
    variance = (y**2).sum((0, 1)) / counts
    variance = jnp.where(variance > 0, variance, jnp.where(center == 0, 1, center**2))
    y = y * lax.rsqrt(variance)

    window = -(-(2 * states + 6) // size)
    padded = jnp.pad(y, [(0, 0), (window, window), (0, 0)])
    past, future = (
        jnp.concatenate([padded[:, first + i : first + i + length] for i in range(window)], -1) for first in (0, window)
    )
    present = observed.any(-1, keepdims=True).astype(dtype)
    count, eye = jnp.maximum(present.sum(), 1), jnp.eye(states, dtype=dtype)

    def moment(a: Array, b: Array) -> Array:
        return sum_outer(a, b) / count

    # The choice of directions is not differentiated: singular vectors have no derivative where values tie.
    hankel = lax.stop_gradient(moment(future, past))
    noise = jax.random.normal(jax.random.fold_in(key, restart), hankel.shape, dtype)
    hankel += noise * jnp.sqrt((hankel**2).mean()) * restart / (1 + restart)
    x = present * (future @ jnp.linalg.svd(hankel)[0][:, :states])
    x = x * lax.rsqrt(jnp.diag(moment(x, x)) + 0.01)

    def regress(target: Array, x: Array) -> tuple[Array, Array]:
        matrix = jnp.linalg.solve(moment(x, x) + 0.01 * eye, moment(x, target)).T
        return matrix, target - x @ matrix.T

    pairs = present[:, 1:] * present[:, :-1]
    transition_matrix, moves = regress(pairs * x[:, 1:], pairs * x[:, :-1])
    emission_matrix, errors = regress(y, x)
    # EM is slow to raise a variance that starts too small.
    return blank.replace(
        initial_cov=eye,
        transition_matrix=transition_matrix,
        transition_cov=moment(moves, moves) + 0.05 * eye,
        emission_matrix=jnp.sqrt(variance)[:, None] * emission_matrix,
        emission_cov=jnp.diag(variance * ((jnp.where(observed, errors, 0) ** 2).sum((0, 1)) / counts + 0.05)),
        emission_offset=center,
    )
