"""Maximum likelihood by Baum-Welch, from given parameters or from the data alone."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs
from jaxinfer._fitting import Fit, Race, Update, iterate, schedule, seeding
from jaxinfer._inputs import Method
from jaxinfer._numerics.compile import compiled
from jaxinfer._numerics.small import stored
from jaxinfer.constraints import declared, frozen_fields
from jaxinfer.distributions import Categorical, DiagonalGaussian, Gaussian, Poisson, _components
from jaxinfer.distributions._discrete import as_pseudocount
from jaxinfer.hmm import _emissions, _params, _starts
from jaxinfer.hmm._engine import infer
from jaxinfer.hmm._params import Batch, Data, Params

EMISSIONS = ("gaussian", "diagonal_gaussian", "categorical", "poisson")
# The steps that every start takes before the poor ones are dropped.
HEAT = 30
# By default, starts times steps times states stay within the budget, which is about a second's work.
STARTS_BUDGET, FEWEST_STARTS, MOST_STARTS = 2_000_000, 12, 400


@dataclasses.dataclass(frozen=True)
class _Step:
    """One step of EM, for the iteration driver."""

    frozen: frozenset[str]
    method: Method

    def __call__(self, params: Params, data: tuple[Batch, Array]) -> Update:
        batch, pseudocount = data[0], data[1].astype(params.initial_probs.dtype)
        chain = _params.build(params, batch)
        outputs = infer(frozenset({"weights", "counts"}), self.method, chain)
        weights = jnp.swapaxes(outputs["weights"], 0, 1)
        within = frozenset(name[len("emission.") :] for name in self.frozen if name.startswith("emission"))
        flat = stored(weights).reshape(len(weights), -1)
        refits = {"emission": _emissions.refit(params.emission, batch.observations, flat, within, pseudocount)}
        counts = {"initial_probs": weights[..., 0].sum(1), "transition_matrix": outputs["counts"].sum(0)}
        for name in sorted(counts.keys() - self.frozen):
            refits[name] = _components.refit_probs(getattr(params, name), counts[name], pseudocount)
        smoothed = [getattr(params, name) for name in refits if name in counts]
        smoothed += [params.emission.probs] if isinstance(params.emission, Categorical) and not within else []
        penalty = -pseudocount * sum(jnp.log(jnp.where(p > 0, p * p.shape[-1], 1)).sum() for p in smoothed)
        return Update(
            loss=penalty - outputs["log_likelihood"].sum(),
            params=params.replace(**{name: refit.value for name, refit in refits.items()}),
            gain=jnp.stack([refit.gain for refit in refits.values()]).sum(),
            collapsed=refits["emission"].collapsed,
        )


@compiled()
def _prepare(params: Params, data: Data) -> tuple[Batch, Array]:
    """The batch, and its number of observed steps."""
    batch = _params.prepare(params, data)
    return batch, _emissions.used(params.emission, batch.observations).sum()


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
        y: As in `filter`, like `lengths` and `method`.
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
    _inputs.check_method(method)
    plan = schedule("hmm.fit_em", max_iters, tol, progress)
    params, data = _params.accept(params, y, lengths)
    fixed = frozen_fields(params, frozen)
    if params.transition_matrix.ndim == 3 and "transition_matrix" not in fixed:
        raise ValueError("fields that vary in time must be frozen, but frozen lacks transition_matrix")
    if all(name in fixed for name, _, _ in declared(params) if name.startswith("emission")):
        fixed |= {"emission"}
    batch, count = _prepare(params, data)
    result = iterate(_Step(fixed, method), [params], (batch, as_pseudocount(pseudocount)), count, plan)
    if _inputs.gave_nan(result.loss, (params, data)):
        _params.check_likelihood(infer(frozenset(), method, _params.build(params, batch))["log_likelihood"], ())
        raise ValueError("y is impossible under params, so EM cannot start; it never raises a probability from zero")
    return result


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
        y: As in `filter`.
        num_states: `K`.
        emission: `"gaussian"`, `"diagonal_gaussian"`, `"categorical"` or `"poisson"`.
        num_symbols: For `"categorical"`; by default, one more than the largest symbol, which cannot then be traced.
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
    _inputs.check_key(key)
    _inputs.check_method(method)
    plan = schedule("hmm.fit", max_iters, tol, progress)
    states = _inputs.as_count("num_states", num_states)
    blank, data = _params.accept(_blank(y, states, emission, num_symbols, lengths), y, lengths)
    batch, count = _prepare(blank, data)
    if not _inputs.is_traced(count) and count < states:
        raise ValueError(f"y must have at least one observed step for each of {states} states, but has {count}")
    if num_restarts is None:
        wanted = min(20 * states**2, MOST_STARTS)  # local optima multiply with the states
        num_restarts = max(min(wanted, STARTS_BUDGET // (batch.active.size * states)), FEWEST_STARTS)
    runs = _inputs.as_count("num_restarts", num_restarts) if states > 1 else 1
    starts, race = _starts.starts(key, blank, batch, runs), Race(heat=HEAT, finalists=max(runs // 6, 2))
    result = iterate(_Step(frozenset(), method), starts, (batch, as_pseudocount(pseudocount)), count, plan, race)
    if _inputs.gave_nan(result.loss, (key, data)):
        raise ValueError("y has no finite likelihood: its squares overflow, so rescale it")
    return result._replace(params=_in_order(result.params))


def _blank(y: Any, states: int, emission: str, num_symbols: int | None, lengths: Any) -> Params:
    """A valid model with the shapes and the precision that `fit` gives."""
    _inputs.check_option("emission", emission, EMISSIONS)
    y = _inputs.as_array("y", y)
    dtype = _inputs.as_floats({"y": y[:0] if y.ndim else y})["y"].dtype
    family: Any

    def uniform(size: int) -> Any:
        return np.full((states, size), 1 / size, dtype)

    if emission == "categorical":
        if num_symbols is None:
            if _inputs.is_traced((y, lengths)):
                raise ValueError("num_symbols must be given when the data are traced, because it sets a shape")
            symbols, ends = _inputs.as_symbol_sequences("y", y, None, lengths, missing=True)
            inside = True if ends is None else np.arange(y.shape[-1]) < ends.reshape(*y.shape[:-1], 1)
            num_symbols = int(symbols.max(initial=0, where=inside)) + 1
        family = Categorical(uniform(_inputs.as_count("num_symbols", num_symbols)))
    elif num_symbols is not None:
        raise ValueError(f'num_symbols is for emission="categorical", but emission is {emission!r}')
    else:
        ones: Any = np.ones((states, _inputs.sequence_shape("y", y)[-1]), dtype)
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
