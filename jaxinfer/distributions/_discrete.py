"""Distributions over symbols and counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer import _inputs, _sequences
from jaxinfer._numerics import draws, small
from jaxinfer._numerics.arithmetic import log
from jaxinfer._numerics.compile import compiled
from jaxinfer._public import on_any_mesh
from jaxinfer.constraints import Replaceable, field, nonnegative, parameters, simplex


@parameters
class Categorical(Replaceable):
    """A distribution over the symbols `0, ..., V - 1`.

    Attributes:
        probs: `(..., V)`, summing to one along the last axis.

    Example:
        >>> print(jnp.exp(Categorical([0.25, 0.75]).log_prob([1, 0])).round(2))
        [0.75 0.25]
    """

    probs: Array = field(constraint=simplex)

    @on_any_mesh
    def log_prob(self, x: Any) -> Array:
        """The log probability of the symbols `x`, which broadcast against the batch. A negative one is missing."""
        (probs,) = accept_probs(probs=self.probs)
        x = _sequences.as_symbols("x", x, probs.shape[-1], missing=True)
        _inputs.check_broadcast(x=x.shape, probs=probs.shape[:-1])
        return _log_probability(probs, x)

    @on_any_mesh
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Symbols of shape `(*shape, *batch)`."""
        _inputs.check_key(key)
        return _draw_symbols(key, accept_probs(probs=self.probs)[0], _inputs.as_shape(shape))


def accept_probs(**named: Any) -> list[Array]:
    """Bring named probability vectors to one dtype, and check them."""
    arrays = _inputs.as_floats({name: _inputs.as_array(name, x) if x is None else x for name, x in named.items()})
    for name, probs in arrays.items():
        if probs.ndim == 0 or probs.shape[-1] == 0:
            raise ValueError(f"{name} must have shape (..., V), but got {probs.shape}")
        simplex.check(name, probs)
    return list(arrays.values())


def as_pseudocount(value: Any) -> Any:
    """A checked float scalar, to add to counts."""
    _inputs.check_shape("pseudocount", _inputs.as_array("pseudocount", value), ())
    value = _inputs.as_floats({"pseudocount": float(value) if isinstance(value, int) else value})["pseudocount"]
    nonnegative.check("pseudocount", value)
    return value


def look_up(probs: Array, rows: Array, symbols: Array, logs: bool = False) -> Array:
    """`probs[rows, symbols]`; one for a missing symbol, and NaN for one out of range or a negative probability."""
    edged = jnp.pad(jnp.where(probs < 0, jnp.nan, probs), [(0, 0), (1, 1)], constant_values=(1, jnp.nan))
    return (
        (log(edged) if logs else edged).at[rows, jnp.minimum(symbols, probs.shape[1]) + 1].get(mode="promise_in_bounds")
    )


def _numbered(probs: Array) -> tuple[Array, Array]:
    """A batch of vectors as the rows of a matrix, and the row of each."""
    flat = probs.reshape(-1, probs.shape[-1])
    return flat, jnp.arange(len(flat)).reshape(probs.shape[:-1])


@compiled()
def _log_probability(probs: Array, x: Array) -> Array:
    return look_up(*_numbered(probs), x, logs=True)


def pick(probs: Array, uniform: Array) -> Array:
    """The symbols that `uniform` draws from [0, 1) select under `(..., V)` weights; never one of weight zero."""
    flat, rows = _numbered(probs)
    return search(thresholds(flat), rows, uniform)


def thresholds(probs: Array) -> Array:
    """The draw below which each symbol or an earlier one is chosen. A symbol of weight zero gets no room."""
    cumulative = jax.lax.cummax(jnp.where(probs > 0, jnp.cumsum(probs, -1), 0), probs.ndim - 1)
    return jnp.where(cumulative < cumulative[..., -1:], cumulative / cumulative[..., -1:], 1)


def search(thresholds: Array, rows: Array, uniform: Array) -> Array:
    """The symbols that `uniform` selects in the given `rows` of a matrix of `thresholds`, by bisection."""
    size = thresholds.shape[1]
    found = jnp.zeros(jnp.broadcast_shapes(rows.shape, uniform.shape), jnp.int32)
    for bit in reversed(range((size - 1).bit_length())):
        passed = thresholds.at[rows, jnp.minimum(found + (2**bit - 1), size - 1)].get(mode="clip") <= uniform
        found = jnp.where(passed, found + 2**bit, found)
    return found


@compiled("shape")
def _draw_symbols(key: Array, probs: Array, shape: tuple[int, ...]) -> Array:
    return pick(probs, draws.uniform(key, shape + probs.shape[:-1], probs.dtype))


@parameters
class Poisson(Replaceable):
    """`D` independent counts.

    Attributes:
        rate: `(..., D)`, their means.

    Example:
        >>> print(Poisson([2.0, 1.0]).log_prob([0, 1]).round(2))
        -3.0
    """

    rate: Array = field(constraint=nonnegative)

    @property
    def mean(self) -> Array:
        """The mean of each count, `(..., D)`."""
        return jnp.asarray(self.rate)

    @property
    def variance(self) -> Array:
        """The variance of each count, `(..., D)`."""
        return self.mean

    @on_any_mesh
    def log_prob(self, x: Any) -> Array:
        """The log probability of the counts `x`, `(..., D)`, whose leading axes broadcast. NaN entries are missing."""
        arrays = _inputs.as_floats({"rate": self.rate, "x": x})
        x = _inputs.as_points(arrays["x"], *_check_rate(arrays["rate"]))
        check_counts("x", x)
        return _count_log_probability(arrays["rate"], x)

    @on_any_mesh
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Integer counts of shape `(*shape, *batch, D)`."""
        _inputs.check_key(key)
        rate = _inputs.as_floats({"rate": self.rate})["rate"]
        _check_rate(rate)
        return draw_counts(key, rate, _inputs.as_shape(shape))


def _check_rate(rate: Array) -> tuple[tuple[int, ...], int]:
    if rate.ndim == 0:
        raise ValueError("rate must have shape (..., D), but got (); one count is (1,)")
    nonnegative.check("rate", rate)
    return rate.shape[:-1], rate.shape[-1]


def check_counts(name: str, x: Any, lengths: Any = None) -> None:
    """Refuse what is neither a count nor NaN. With `lengths`, `x` holds sequences, whose padding is not looked at."""
    x = x if lengths is not None or x.ndim < 4 else x.reshape(-1, x.shape[-1])
    if place := _sequences.in_sequences(lambda xp, x: (x < 0) | (x > xp.floor(x)), x, lengths):
        value = _sequences.as_batch(np.asarray(x))[place]
        raise ValueError(f"{name} must hold counts, whole numbers from 0, but holds {value:.6g}; NaN is missing")


def count_terms(rate: Array, x: Array) -> Array:
    """The log probability of each count less `count_constants(x)`.

    Unlike the textbook's three terms, which cancel for large counts, each of the two parts is as small as the result.
    """
    ratio = rate / jnp.where(x > 0, x, 1)
    return jnp.where(x > 0, x * (log(jnp.where(x > 0, ratio, 1)) - (ratio - 1)), jnp.where(rate < 0, jnp.nan, -rate))


def count_constants(x: Array) -> Array:
    """`x log(x) - x - log(x!)`, by Stirling's series where those cancel; NaN for what is no count."""
    tabulated = 8 if x.dtype == np.float32 else 128
    few = np.arange(tabulated, dtype=float)
    table = few * np.log(np.maximum(few, 1)) - few - np.cumsum(np.log(np.maximum(few, 1)))
    many = jnp.maximum(x, tabulated)
    series = -0.5 * jnp.log(2 * jnp.pi * many) - (1 / 12 - (1 / 360 - 1 / (1260 * many**2)) / many**2) / many
    value = jnp.where(x < tabulated, jnp.asarray(table, x.dtype).at[x.astype(jnp.int32)].get(mode="clip"), series)
    return jnp.where((x >= 0) & (x == jnp.floor(x)) & jnp.isfinite(x), value, jnp.nan)


@compiled()
def _count_log_probability(rate: Array, x: Array) -> Array:
    rank = max(rate.ndim, x.ndim)
    rate, x = (small.stored(jnp.moveaxis(jnp.array(a, ndmin=rank), -1, 0)) for a in (rate, x))  # for long last axes
    counts = jnp.where(jnp.isnan(x), 0, x)
    return jnp.where(jnp.isnan(x), 0, count_terms(rate, counts) + count_constants(counts)).sum(0)


@compiled("shape")
def draw_counts(key: Array, rate: Array, shape: tuple[int, ...] = ()) -> Array:
    """`Poisson(rate).sample(key, shape)` without checks."""
    # JAX's sampler tests candidates with the textbook density in float32, which distorts large counts. For those, the
    # expansion of a quantile around the normal one is good to a hundredth of a count.
    large, keys = rate > 1000, jax.random.split(key)
    z = draws.normal(keys[0], shape + rate.shape, rate.dtype)
    excess = jnp.sqrt(rate) * z + (z**2 + 2) / 6 - z * (z**2 + 2) / (72 * jnp.sqrt(rate)) + rate % 1
    expanded = rate.astype(jnp.int32) + jnp.floor(excess).astype(jnp.int32)
    return jnp.where(large, expanded, jax.random.poisson(keys[1], jnp.where(large, 0, rate), z.shape, jnp.int32))
