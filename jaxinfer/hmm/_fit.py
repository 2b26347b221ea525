"""Maximum likelihood by Baum-Welch, from given parameters or from the data alone."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._fitting import Fit, Race, Schedule, iterate, schedule, seeding
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import pooling_in_python
from jaxinfer._sequences import Method
from jaxinfer._streams import Chunks, Stream, fold, sequences
from jaxinfer.constraints import declared, frozen_fields
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian, Poisson
from jaxinfer.distributions._components import Components
from jaxinfer.distributions._discrete import as_pseudocount
from jaxinfer.hmm import _emissions, _params, _starts
from jaxinfer.hmm._em import Step
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._params import Batch, Params

EMISSIONS = ("gaussian", "diagonal_gaussian", "categorical", "poisson")
# The steps that every start takes before the poor ones are dropped.
HEAT = 30
# By default, starts times steps times states stay within the budget, which is about a second's work.
STARTS_BUDGET, FEWEST_STARTS, MOST_STARTS = 2_000_000, 12, 400


_prepare = compiled()(_params.prepare)


@compiled()
def _count(emission: Any, batch: Batch) -> Array:
    """The number of observed steps."""
    return _emissions.used(emission, batch.observations).sum()


def _accept(params: Params, y: Any, lengths: Any) -> tuple[Params, Batch | Stream]:
    if not isinstance(y, Chunks):
        params, data = _params.accept(params, y, lengths)
        return params, _prepare(params, data)
    rank = 2 if isinstance(getattr(params, "emission", None), Categorical) else 3
    stream = Stream(y, functools.partial(_accept, params), {"y": y, "lengths": lengths}, (rank,))
    return stream.unpair()


def _run(params: Params, y: Any, lengths: Any, frozen: Any, pseudocount: Any, method: Method, plan: Schedule) -> Fit:
    params, data = _accept(params, y, lengths)
    fixed = frozen_fields(params, frozen)
    if params.transition_matrix.ndim == 3 and "transition_matrix" not in fixed:
        raise ValueError("fields that vary in time must be frozen, but frozen lacks transition_matrix")
    if all(name in fixed for name, _, _ in declared(params) if name.startswith("emission")):
        fixed |= {"emission"}
    if isinstance(data, Stream) and "emission" not in fixed and not isinstance(params.emission, Components):
        raise ValueError('an emission of your own has no statistics to sum over Chunks, so pass frozen=("emission",)')
    count = fold(functools.partial(_count, params.emission), data)
    result = iterate(Step(fixed, method), [params], (data, as_pseudocount(pseudocount)), count, plan)
    if _inputs.gave_nan(result.loss, (params, data)):
        scores = fold(
            lambda batch: infer(frozenset(), method, _params.build(params, batch))["log_likelihood"].sum(), data
        )
        _params.check_likelihood(scores, ())
        raise ValueError("y is impossible under params, so EM cannot start; it never raises a probability from zero")
    return result


@pooling_in_python
def fit_em(
    params: Params,
    y: Any,
    *,
    lengths: Any = None,
    frozen: Iterable[str] = (),
    pseudocount: Any = 0.0,
    max_iters: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    progress: bool | None = None,
) -> Fit[Params]:
    """Maximise the likelihood by Baum-Welch, starting from `params`.

    Probabilities of zero stay zero, and a state without weight keeps its values.

    Args:
        params: The start.
        y: As in `filter`, like `lengths` and `method`; or `Chunks` of batches `y` or `(y, lengths)`.
        lengths: See `filter`.
        frozen: The names of the fields to leave as they are, such as `"emission"` or `"emission.cov"`. They must
            include a `transition_matrix` that varies in time.
        pseudocount: Added to the expected count of each free first state, transition and symbol. The loss is the
            negative log-likelihood plus `-pseudocount * log(n p)` for each such probability `p` of `n` outcomes.
        max_iters: The most steps to take.
        tol: Stop when a step changes the loss by less than this per observed time step. By default it starts
            at 1e-9 and grows tenfold every 500 steps, up to 1e-5. With 0, take exactly `max_iters` steps, which can
            be differentiated.
        method: See `filter`.
        progress: Whether to show a bar; by default, in a terminal or notebook after two seconds.

    Example:
        >>> from jaxinfer import datasets, hmm
        >>> regimes = DiagonalGaussian([[1000.0], [900.0]], [[2e4], [2e4]])
        >>> start = hmm.Params([1.0, 0.0], [[0.9, 0.1], [0.0, 1.0]], regimes)
        >>> print(hmm.fit_em(start, datasets.nile()).params.emission.mean[:, 0].round())
        [1097.  851.]
    """
    _sequences.check_method(method)
    return _run(params, y, lengths, frozen, pseudocount, method, schedule("hmm.fit_em", max_iters, tol, progress))


@pooling_in_python
def fit(
    key: Array,
    y: Any,
    num_states: int,
    *,
    emission: str = "gaussian",
    num_symbols: int | None = None,
    pseudocount: Any = 0.0,
    lengths: Any = None,
    num_restarts: int | None = None,
    max_iters: int = 2000,
    tol: float | None = None,
    method: Method = "auto",
    progress: bool | None = None,
) -> Fit[Params]:
    """Fit a model with `num_states` states to the data alone.

    Many starts each take a few steps of EM, and the best of them go on. The states come back in the order of their
    means, by the first feature; for symbols, of their mean symbol.

    Args:
        key: The random key.
        y: As in `fit_em`.
        num_states: `K`.
        emission: `"gaussian"`, `"diagonal_gaussian"`, `"categorical"` or `"poisson"`.
        num_symbols: For `"categorical"`; by default, one more than the largest symbol, which takes a concrete array.
        pseudocount: As in `fit_em`, like the arguments that follow `num_restarts`.
        lengths: See `filter`.
        num_restarts: The number of starts. By default `20 K^2`, up to 400, falling to 12 as the data grow.
        max_iters: See `fit_em`.
        tol: See `fit_em`.
        method: See `filter`.
        progress: See `fit_em`.

    Example:
        >>> from jaxinfer import datasets, hmm
        >>> result = hmm.fit(jax.random.key(0), datasets.nile(), 2)
        >>> print(result.params.emission.mean[:, 0].round())
        [ 851. 1097.]
    """
    _sequences.check_method(method)
    plan = schedule("hmm.fit", max_iters, tol, progress)
    states = _inputs.as_count("num_states", num_states)

    def search(y: Any, lengths: Any, plan: Schedule) -> Fit[Params]:
        blank, batch = _accept(_blank(y, states, emission, num_symbols, lengths), y, lengths)
        return _search(key, blank, batch, num_restarts, as_pseudocount(pseudocount), method, plan)

    if not isinstance(y, Chunks):
        result = search(y, lengths, plan)
    elif emission == "categorical" and num_symbols is None:
        raise ValueError("num_symbols must be given for Chunks, because it sets a shape")
    else:
        few = sequences.sample(key, y, {"y": y, "lengths": lengths}, 2 if emission == "categorical" else 3)
        result = search(**few.arrays, plan=plan._replace(warn=few.whole))
        if not few.whole:
            result = _run(_starts.loosened(result.params), y, None, (), pseudocount, method, plan)
    return result._replace(params=_in_order(result.params))


def _search(
    key: Array, blank: Params, batch: Any, num_restarts: int | None, pseudocount: Any, method: Method, plan: Schedule
) -> Fit[Params]:
    states, count = len(blank.initial_probs), _count(blank.emission, batch)
    if not _inputs.is_traced(count) and count < states:
        raise ValueError(f"y must have at least one observed step for each of {states} states, but has {count}")
    if num_restarts is None:
        wanted = min(20 * states**2, MOST_STARTS)  # local optima multiply with the states
        num_restarts = max(min(wanted, STARTS_BUDGET // (batch.active.size * states)), FEWEST_STARTS)
    runs = _inputs.as_count("num_restarts", num_restarts) if states > 1 else 1
    starts, race = _starts.starts(key, blank, batch, runs), Race(heat=HEAT, finalists=max(runs // 6, 2))
    result = iterate(Step(frozenset(), method), starts, (batch, pseudocount), count, plan, race)
    if _inputs.gave_nan(result.loss, (key, batch)):
        raise ValueError("y has no finite likelihood: its squares overflow, so rescale it")
    return result


def _blank(y: Any, states: int, emission: str, num_symbols: int | None, lengths: Any) -> Params:
    """A valid model with the shapes and the precision that `fit` gives."""
    _inputs.check_option("emission", emission, EMISSIONS)
    y = _inputs.as_array("y", y)
    dtype = _inputs.common_float({"y": y}, {"y": y})
    family: Any

    def uniform(size: int) -> Any:
        return np.full((states, size), 1 / size, dtype)

    if emission == "categorical":
        if num_symbols is None:
            if _inputs.is_traced((y, lengths)):
                raise ValueError("num_symbols must be given when the data are traced, because it sets a shape")
            symbols, ends = _sequences.as_symbol_sequences("y", y, None, lengths, missing=True)
            inside = True if ends is None else np.arange(y.shape[-1]) < ends.reshape(*y.shape[:-1], 1)
            num_symbols = int(np.asarray(symbols).max(initial=0, where=inside)) + 1
        family = Categorical(uniform(_inputs.as_count("num_symbols", num_symbols)))
    elif num_symbols is not None:
        raise ValueError(f'num_symbols is for emission="categorical", but emission is {emission!r}')
    else:
        ones: Any = np.ones((states, _sequences.sequence_shape("y", y)[-1]), dtype)
        if emission == "gaussian":
            family = Gaussian(0 * ones, ones[..., None] * np.eye(ones.shape[1], dtype=dtype))
        else:
            family = Poisson(ones) if emission == "poisson" else DiagonalGaussian(0 * ones, ones)
    return Params(uniform(states)[0], uniform(states), family)


@compiled()
def _in_order(params: Params) -> Params:
    emission = params.emission
    if isinstance(emission, Categorical):
        order = jnp.argsort(emission.probs @ jnp.arange(emission.probs.shape[1], dtype=emission.probs.dtype))
    else:
        order = seeding.order(emission.mean)
    params = jax.tree.map(lambda x: x[order], params)
    return params.replace(transition_matrix=params.transition_matrix[:, order])
