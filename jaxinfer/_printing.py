"""How parameters and fits print: small arrays by their values, and large ones by their shape."""

import dataclasses
import textwrap
from typing import Any

import jax
import numpy as np

from jaxinfer._numerics.values import is_hidden

# An array is shown up to this many entries, and a record is on one line up to this many characters.
ENTRIES, WIDTH = 36, 100


def _show(value: Any, indent: int) -> str:
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or is_hidden(value):
        return repr(value)
    if value.size > ENTRIES or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return f"<{value.dtype} array of shape {value.shape}>"
    digits: Any = {"float_kind": lambda x: format(x, ".6g")}
    return np.array2string(np.asarray(value), WIDTH, separator=", ", prefix=" " * indent, formatter=digits)


def record(name: str, fields: dict[str, Any]) -> str:
    parts = [f"{field}={_show(value, len(field) + 1)}" for field, value in fields.items()]
    line = f"{name}({', '.join(parts)})"
    if len(line) <= WIDTH and "\n" not in line:
        return line
    return f"{name}(\n" + textwrap.indent("".join(f"{part},\n" for part in parts), "    ") + ")"


def describe(params: Any) -> str:
    """The `repr` of a parameter class. The library's many `Params` are told apart by their model."""
    package, _, inner = type(params).__module__.partition(".")
    model = inner.split(".")[0] if package == "jaxinfer" and type(params).__name__ in ("Params", "Belief") else ""
    fields = {f.name: getattr(params, f.name) for f in dataclasses.fields(params)}
    shown = {name: value for name, value in fields.items() if value is not None or not model}
    return record(f"{model}.{type(params).__name__}".lstrip("."), shown)
