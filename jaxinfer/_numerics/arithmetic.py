"""Ways to hold arrays of probabilities, so that a recursion over them is written once.

Vectors are `(..., K, lanes)` and matrices `(K, K, lanes)`; lanes hold independent problems, and broadcast. Division by
zero gives zero.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxinfer._numerics import small

# Two runs of a recursion agree when they are within this many rounding errors.
ROUNDINGS = 16


def is_tiny(states: int, lanes: int) -> bool:
    """Whether a product takes less time than to start a few kernels."""
    return lanes * states**2 <= 4096


def suits_library(states: int, lanes: int) -> bool:
    """Whether a product with one matrix for all lanes is faster as a library call."""
    return states > 28 and not is_tiny(states, lanes)


class Numbers:
    """What the arithmetics share."""

    def __getitem__(self, index: Any) -> Self:
        return jax.tree.map(lambda x: x[index], self)

    def __mul__(self, other: Self) -> Self:
        raise NotImplementedError

    def __truediv__(self, other: Self) -> Self:
        raise NotImplementedError

    def sum(self, axis: int) -> Self:
        """The sum along an axis, which is kept."""
        raise NotImplementedError

    def times(self, matrix: Self) -> Self:
        """`self @ matrix` in each lane."""
        return (self[..., None, :] * matrix).sum(-3)[..., 0, :, :]

    def shifted(self, exponent: Array) -> Self:
        """Times two to the power of whole numbers."""
        raise NotImplementedError

    def stored(self) -> Self:
        """The same, computed once. XLA would otherwise repeat the work for each entry of an outer product."""
        return jax.tree.map(small.stored, self)

    def split(self) -> tuple[Self, Self]:
        """The numbers scaled so that each lane sums to one over all its axes, and the `(1, lanes)` sums."""
        total = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), self).sum(0)
        return self / total, total

    def normalized(self) -> Self:
        return self.split()[0]


def _entries(x: Array) -> Array:
    """Vectors with their entries on the first axis, each shaped to broadcast against a row of a matrix."""
    return jnp.moveaxis(x, -2, 0)[..., None, :]


def _close(a: Array, b: Array, scale: Array) -> Array:
    return ((a == b) | (jnp.abs(a - b) <= ROUNDINGS * jnp.finfo(a.dtype).eps * scale)).all()


def log(x: Array) -> Array:
    """The logarithm, with a derivative of zero where it is `-inf`."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plain(Numbers):
    """Ordinary floats: the fastest, and exact while nothing that matters underflows."""

    value: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        return cls(x)

    @classmethod
    def exp(cls, x: Array) -> Self:
        return cls(jnp.exp(x))

    def log(self) -> Array:
        return log(self.value)

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.value * other.value)

    def __truediv__(self, other: Self) -> Self:
        return type(self)(self.value * (1 / jnp.where(other.value == 0, jnp.inf, other.value)))

    def sum(self, axis: int) -> Self:
        return type(self)(small.sum_along(self.value, axis))

    def times(self, matrix: Self) -> Self:
        if matrix.value.shape[-1] == 1 and suits_library(*self.value.shape[-2:]):
            return type(self)(jnp.matmul(matrix.value[..., 0].T, self.value, precision="highest"))
        return type(self)(small.reduce_terms(jnp.add, jnp.multiply, _entries(self.value), matrix.value))

    def shifted(self, exponent: Array) -> Self:
        return type(self)(self.value * _power_of_two(exponent, _bits(exponent.dtype)[2]))

    def agrees(self, other: Self) -> Array:
        return _close(self.value, other.value, self.value + self.floor(self.value.dtype) / ROUNDINGS)

    @staticmethod
    def floor(dtype: Any) -> float:
        """The least number that dwarfs what underflow can lose, even after a division by another such number."""
        return 4 * math.sqrt(float(jnp.finfo(dtype).tiny) / float(jnp.finfo(dtype).eps))


def _bits(dtype: Any) -> tuple[Any, int, int]:
    """The integer type of a float's size, the length of its mantissa, and the bias of its exponent."""
    info = jnp.finfo(dtype)
    return np.dtype(f"int{info.bits}"), info.nmant, info.maxexp - 1


def _power_of_two(exponent: Array, limit: Array | int) -> Array:
    """`2 ** min(exponent, limit)` of whole numbers, exactly; zero below the range of floats."""
    integer, length, bias = _bits(exponent.dtype)
    exponent = jnp.where(exponent > -bias, jnp.where(exponent < limit, exponent, limit), -bias)
    # Adding a large power of two moves a whole number into the lowest bits, faster than a conversion does.
    biased = lax.bitcast_convert_type(exponent + (2.0**length + bias), integer)
    return lax.bitcast_convert_type(biased << length, exponent.dtype)


def _exponent_of(x: Array) -> Array:
    """`floor(log2(x))` of positive numbers."""
    integer, length, bias = _bits(x.dtype)
    return (((lax.bitcast_convert_type(x, integer) >> length) & (2 * bias + 1)) - bias).astype(x.dtype)


def _split_log(x: Array) -> tuple[Array, Array]:
    """The mantissa and exponent of `exp(x)`."""
    constant = jnp.maximum(lax.stop_gradient(x), jnp.finfo(x.dtype).min / 4)
    exponent = jnp.round(constant * math.log2(math.e))
    # The first part of log(2) has so few digits that its product is exact.
    rest = lax.optimization_barrier(x - exponent * 0.693359375) - exponent * (math.log(2) - 0.693359375)
    return jnp.where(x == -jnp.inf, 0, jnp.exp(jnp.clip(rest, -1, 1))), exponent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(Numbers):
    """`mantissa * 2 ** exponent`: a float's digits at any size.

    Logarithms would lose digits in proportion to their size, and need an exponential for each term of a sum.
    """

    mantissa: Array
    exponent: Array  # whole numbers, and -inf for zero

    @classmethod
    def of(cls, x: Array) -> Self:
        exponent = _exponent_of(x)
        return cls(x * _power_of_two(-exponent, _bits(x.dtype)[2]), jnp.where(x == 0, -jnp.inf, exponent))

    @classmethod
    def exp(cls, x: Array) -> Self:
        mantissa, exponent = _split_log(x)
        return cls(mantissa, jnp.where(mantissa == 0, -jnp.inf, exponent))

    @property
    def value(self) -> Array:
        """As floats. These saturate at a millionth of the largest, so that sums of them stay finite."""
        return self.mantissa * _power_of_two(self.exponent, _bits(self.exponent.dtype)[2] - 20)

    def log(self) -> Array:
        return log(self.mantissa) + self.exponent * math.log(2)

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __truediv__(self, other: Self) -> Self:
        zero = other.mantissa == 0
        inverse = 1 / jnp.where(zero, jnp.inf, other.mantissa)
        return type(self)(self.mantissa * inverse, self.exponent - jnp.where(zero, jnp.inf, other.exponent))

    def sum(self, axis: int) -> Self:
        top = jnp.maximum(small.max_along(self.exponent, axis), jnp.finfo(self.exponent.dtype).min)
        terms = small.stored(self.mantissa * _power_of_two(self.exponent - top, 0))
        return self._scaled(small.sum_along(terms, axis), top)

    def times(self, matrix: Self) -> Self:
        exponents = _entries(self.exponent), matrix.exponent
        top = small.reduce_terms(small.larger, jnp.add, *exponents)
        top = small.stored(jnp.maximum(top, jnp.finfo(top.dtype).min))

        def term(a: Array, b: Array, i: Array, j: Array) -> Array:
            return a * b * _power_of_two(i + j - top, 0)

        return self._scaled(
            small.reduce_terms(jnp.add, term, _entries(self.mantissa), matrix.mantissa, *exponents, size=3), top
        )

    def shifted(self, exponent: Array) -> Self:
        return type(self)(self.mantissa, self.exponent + exponent)

    def _scaled(self, x: Array, exponent: Array) -> Self:
        result = self.of(small.stored(x))
        return type(self)(result.mantissa, result.exponent + exponent).stored()

    def agrees(self, other: Self) -> Array:
        shift = jnp.where(self.exponent == other.exponent, 0, other.exponent - self.exponent)
        same = _close(self.mantissa, other.mantissa * _power_of_two(shift, 8), self.mantissa)
        return same & ((self.mantissa == 0) == (other.mantissa == 0)).all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Differentiable(Numbers):
    """`Wide` numbers whose derivatives of any order hold at zero too.

    A zero has no size from which to take its exponent, but its derivative has one. So the same sums and products also
    run on constants, in which a given zero counts as a small number, and those set the exponents.
    """

    mantissa: Array
    exponent: Array  # whole numbers, always finite
    size: Array  # the mantissa's value; for a zero, the scale of its derivatives

    # The exponent of a given zero, and the one at which a zero's derivative saturates, so that its square is finite.
    ZERO, LARGEST = -10, 36

    @classmethod
    def _make(cls, mantissa: Array, exponent: Array) -> Self:
        return cls(mantissa, exponent, jnp.where(mantissa == 0, 1, lax.stop_gradient(mantissa)))

    @classmethod
    def of(cls, x: Array) -> Self:
        exponent = jnp.where(x == 0, cls.ZERO, _exponent_of(lax.stop_gradient(x)))
        return cls._make(x * _power_of_two(-exponent, _bits(x.dtype)[2]), exponent)

    @classmethod
    def exp(cls, x: Array) -> Self:
        mantissa, exponent = _split_log(x)
        return cls._make(mantissa, jnp.where(mantissa == 0, cls.ZERO, exponent))

    def _scale(self, top: Array | int) -> Array:
        largest = _bits(self.size.dtype)[2]
        limit = jnp.where(self.mantissa == 0, self.LARGEST * (largest + 1) // 128, largest - 20)
        return _power_of_two(self.exponent - top, limit)

    @property
    def value(self) -> Array:
        return self.mantissa * self._scale(0)

    def log(self) -> Array:
        return log(self.mantissa) + self.exponent * math.log(2)

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.mantissa * other.mantissa, self.exponent + other.exponent, self.size * other.size)

    def __truediv__(self, other: Self) -> Self:
        inverse = 1 / jnp.where(other.mantissa == 0, jnp.inf, other.mantissa)
        return type(self)(self.mantissa * inverse, self.exponent - other.exponent, self.size / other.size)

    def shifted(self, exponent: Array) -> Self:
        return type(self)(self.mantissa, self.exponent + lax.stop_gradient(exponent), self.size)

    def sum(self, axis: int) -> Self:
        alive = self.mantissa != 0
        counts = alive | ~alive.any(axis, keepdims=True)
        top = small.max_along(jnp.where(counts, self.exponent, -jnp.inf), axis)
        scale = self._scale(top)
        size = small.sum_along(jnp.where(counts, self.size * scale, 0), axis)
        shift = _exponent_of(size)
        rescale = _power_of_two(-shift, _bits(size.dtype)[2])
        parts = top + shift, size * rescale
        return type(self)(small.sum_along(self.mantissa * scale, axis) * rescale, *lax.stop_gradient(parts))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Best(Numbers):
    """Logarithms, with the largest term in place of a sum."""

    score: Array

    @classmethod
    def of(cls, x: Array) -> Self:
        return cls(jnp.log(x))

    @classmethod
    def exp(cls, x: Array) -> Self:
        return cls(x)

    def log(self) -> Array:
        return self.score

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.score + other.score)

    def __truediv__(self, other: Self) -> Self:
        return type(self)(self.score - jnp.maximum(other.score, jnp.finfo(self.score.dtype).min))

    def sum(self, axis: int) -> Self:
        return type(self)(small.max_along(self.score, axis))

    def times(self, matrix: Self) -> Self:
        return type(self)(small.reduce_terms(small.larger, jnp.add, _entries(self.score), matrix.score))

    def agrees(self, other: Self) -> Array:
        return _close(self.score, other.score, 1 + jnp.minimum(jnp.abs(self.score), jnp.abs(other.score)) / 4)


def as_floats(numbers: Plain | Wide | Differentiable) -> tuple[Array, Array]:
    """Floats, and the exponents by which they must be `shifted` to give the numbers back."""
    if isinstance(numbers, Plain):
        return numbers.value, jnp.zeros_like(numbers.value)
    zero = numbers.mantissa == 0
    return jnp.where(zero, numbers.value, numbers.mantissa), jnp.where(zero, 0, numbers.exponent)
