"""The three kinds of emission: the library's distributions, a user's own, and log-likelihoods that are given."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer.constraints import Replaceable, declared, parameters
from jaxinfer.distributions import Categorical, Poisson, _components, _discrete
from jaxinfer.distributions._components import Components, Refit
from jaxinfer.distributions._rows import Rows


@parameters
class Precomputed(Replaceable):
    """The emission for which `y` is the `(T, K)` log-likelihoods themselves, such as those of a network.

    `-inf` rules a state out, and a row of NaN is a missing step.
    """


def real_leaves(emission: Any) -> dict[str, Any]:
    """The values that share the precision of the model, by name."""
    if isinstance(emission, Components):
        return {
            f"emission.{name}": _inputs.as_array(f"emission.{name}", x) if x is None else x
            for name, x in vars(emission).items()
        }
    if isinstance(emission, Precomputed):
        return {}
    leaves = jax.tree.leaves(emission)
    if not hasattr(emission, "log_prob") or any(leaf is emission for leaf in leaves):
        raise ValueError(
            "emission must be a distribution, hmm.Precomputed(), or a pytree with a log_prob method (a class under "
            f"@jaxinfer.parameters is one), but got {type(emission).__name__}"
        )
    arrays = {f"emission[{i}]": _inputs.as_array("each leaf of emission", leaf) for i, leaf in enumerate(leaves)}
    return {
        name: leaf
        for (name, x), leaf in zip(arrays.items(), leaves, strict=True)
        if jnp.issubdtype(x.dtype, jnp.floating)
    }


def rebuild(emission: Any, arrays: dict[str, Any], states: int) -> Any:
    """The emission with its `real_leaves` taken from `arrays`, checked."""
    if isinstance(emission, Components):
        emission = type(emission)(*(arrays[f"emission.{name}"] for name in vars(emission)))
        name, first, _ = next(declared(emission, "emission."))
        if first.ndim != 2 or len(first) != states or first.size == 0:
            columns = "V" if isinstance(emission, Categorical) else "D"
            raise ValueError(f"{name} must have shape ({states}, {columns}), a row per state, but got {first.shape}")
        for name, value, _ in declared(emission, "emission."):
            _inputs.check_shape(name, value, first.shape + first.shape[1:] * name.endswith("cov"))
    else:
        leaves, structure = jax.tree.flatten(emission)
        emission = jax.tree.unflatten(structure, [arrays.get(f"emission[{i}]", x) for i, x in enumerate(leaves)])
    if dataclasses.is_dataclass(emission):
        for name, value, constraint in declared(emission, "emission."):
            for leaf in jax.tree.leaves(value):
                constraint.check(name, leaf)
    return emission


def takes_floats(emission: Any, y: Any) -> bool:
    """Whether the data are converted to the model's precision. A user's emission gets its integers as they are."""
    if isinstance(emission, Components | Precomputed):
        return not isinstance(emission, Categorical)
    return bool(jnp.issubdtype(_inputs.as_array("y", y).dtype, jnp.floating))


def features(emission: Any, states: int) -> int | None:
    """The size of one observation, if it is known."""
    if isinstance(emission, Precomputed):
        return states
    return jax.tree.leaves(emission)[0].shape[1] if isinstance(emission, Components) else None


def check_data(name: str, emission: Any, y: Any, lengths: Any, states: int) -> tuple[Any, Any]:
    """Checked sequences and lengths."""
    if isinstance(emission, Categorical):
        return _sequences.as_symbol_sequences(name, y, emission.probs.shape[1], lengths, missing=True)
    y = _inputs.as_array(name, y)
    _sequences.sequence_shape(name, y, features(emission, states))
    lengths = _sequences.as_lengths(lengths, y)
    if isinstance(emission, Precomputed):
        _check_log_likelihoods(name, y, lengths)
    else:
        _sequences.check_sequence_values(name, y, lengths, missing=True)
    if isinstance(emission, Poisson):
        _discrete.check_counts(name, y, lengths)
    return y, lengths


def _check_log_likelihoods(name: str, y: Any, lengths: Any) -> None:
    def faults(xp: Any, y: Any) -> Any:
        return ~((y < np.inf).all(-1, keepdims=True) | xp.isnan(y).all(-1, keepdims=True))

    if place := _sequences.in_sequences(faults, y, lengths):
        (sequence, step, _), y = place, _sequences.as_batch(np.asarray(y))
        raise ValueError(
            f"{name} must hold log-likelihoods that are finite or -inf, or NaN for all states of a missing step, but "
            f"step {step} of sequence {sequence} is {y[sequence, step]}, with an infinite or NaN entry"
        )


def observations(emission: Any, y: Array, active: Array) -> Any:
    """All `N = B * T` steps of a batch, in the form that `table` and `refit` take. Only `(B, T)` active ones count."""
    if isinstance(emission, Categorical):
        return jnp.where(active, y, -1).ravel()
    x, active = y.reshape(active.size, -1), active.ravel()
    if isinstance(emission, Components):
        return Rows.of(x, active)
    used = active & ~jnp.isnan(x).all(1)
    if isinstance(emission, Precomputed):
        return jnp.where(used, jnp.where(jnp.inf == x.T, jnp.nan, x.T), 0), used
    # Steps that do not count repeat the fullest one that does, so that they put no NaN into a gradient.
    fullest = jax.lax.stop_gradient(x[jnp.argmax(used * (~jnp.isnan(x)).sum(1))])
    return jnp.where(used[:, None], x, jnp.where(used.any(), fullest, jnp.ones_like(fullest))), used


def used(emission: Any, data: Any) -> Array:
    """`(N,)`: the steps of `observations` at which something was seen."""
    return data >= 0 if isinstance(emission, Categorical) else data.used if isinstance(data, Rows) else data[1]


def table(emission: Any, data: Any, states: int, dtype: Any) -> tuple[Array | None, Array | None]:
    """The `(K, N)` log-likelihoods of `observations` and `None`; or `None` and the likelihoods themselves."""
    if isinstance(emission, Categorical):
        return None, _components.probabilities(emission, data)
    if isinstance(emission, Components):
        return _components.log_probabilities(emission, data), None
    if isinstance(emission, Precomputed):
        return data[0], None
    x, counts = data
    scores = jax.vmap(emission.log_prob)(x)
    if scores.size != len(x) * states:
        raise ValueError(
            f"emission.log_prob must give {states} values, one per state, for an observation of shape {x.shape[1:]}, "
            f"but gave shape {scores.shape[1:]}"
        )
    scores = jnp.where(jnp.isinf(x).any(1), jnp.nan, scores.reshape(-1, states).T)
    return jnp.where(counts, scores, 0).astype(dtype), None


def summarize(emission: Any, data: Any, weights: Array, frozen: frozenset[str]) -> Any:
    """What `refit` needs of `(K, N)` weights. `frozen` holds dotted names within the emission, or `""` for all of it.

    A user's emission has no sufficient statistics, so its summary is the fitted emission itself.
    """
    if "" in frozen or isinstance(emission, Precomputed):
        return None
    if isinstance(emission, Components):
        return _components.summarize(emission, data, weights, frozen)
    if not hasattr(emission, "fit_weighted"):
        raise ValueError(
            f"EM needs emission.fit_weighted(y, weights), which {type(emission).__name__} lacks; add it, or pass "
            'frozen=("emission",)'
        )
    fitted = emission.fit_weighted(data[0], jnp.where(data[1], weights, 0).T)
    expected, got = (jax.tree.map(jnp.shape, x) for x in (emission, fitted))
    if jax.tree.flatten(expected) != jax.tree.flatten(got):
        raise ValueError(f"emission.fit_weighted must return an emission of the shapes {expected}, but returned {got}")

    def merge(path: Any, old: Array, new: Array) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        fixed = any(name == entry or name.startswith(f"{entry}.") for entry in frozen)
        # A state without weight often gets 0 / 0.
        return old if fixed else jnp.where(jnp.isnan(new), old, new).astype(old.dtype)

    return jax.tree.map_with_path(merge, emission, fitted)


def refit(emission: Any, summary: Any, frozen: frozenset[str], pseudocount: Array) -> Refit:
    """The M step."""
    if isinstance(emission, Components):
        return _components.refit(emission, summary, frozen, pseudocount)
    return Refit(emission if summary is None else summary, jnp.zeros_like(pseudocount), jnp.int32(0))
