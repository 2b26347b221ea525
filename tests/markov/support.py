"""Helpers for the tests of chains."""

import functools

import jax

# For programs that run once on tiny data, where optimising the machine code would take most of the time.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
