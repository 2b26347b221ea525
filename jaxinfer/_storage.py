"""Parameters as `.npz` files. docs/storage.md gives the format, which every later release must go on reading."""

import dataclasses
import json
import math
import os
import secrets
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

from jaxinfer import (
    _inputs,
    ar,
    bayesian_regression,
    distributions,
    factor_analysis,
    gmm,
    hmm,
    ica,
    kmeans,
    lgssm,
    linear_regression,
    logistic_regression,
    markov,
    pca,
)

VERSION, HEADER = 1, "jaxinfer"

# The only classes that a file can name. The names are part of the format.
TYPES: dict[str, Any] = {
    "ar.Params": ar.Params,
    "bayesian_regression.Params": bayesian_regression.Params,
    "distributions.Categorical": distributions.Categorical,
    "distributions.DiagonalGaussian": distributions.DiagonalGaussian,
    "distributions.Gaussian": distributions.Gaussian,
    "distributions.Mixture": distributions.Mixture,
    "distributions.Poisson": distributions.Poisson,
    "factor_analysis.Params": factor_analysis.Params,
    "gmm.Params": gmm.Params,
    "hmm.Belief": hmm.Belief,
    "hmm.Params": hmm.Params,
    "hmm.Precomputed": hmm.Precomputed,
    "ica.Params": ica.Params,
    "kmeans.Params": kmeans.Params,
    "lgssm.Belief": lgssm.Belief,
    "lgssm.Params": lgssm.Params,
    "linear_regression.Params": linear_regression.Params,
    "logistic_regression.Params": logistic_regression.Params,
    "logistic_regression.Posterior": logistic_regression.Posterior,
    "markov.Params": markov.Params,
    "markov.SparseTransitions": markov.SparseTransitions,
    "pca.Params": pca.Params,
}
_NAMES = {kind: name for name, kind in TYPES.items()}
# What the libraries raise for a damaged archive, and what a header of the wrong form makes this module raise.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError, TypeError, AttributeError)


class _Refusal(ValueError):
    """A file that can be read, but must not be."""


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if type(value) is list else value is None or type(value) in (bool, int, float, str)
    )


def _encode(value: Any, name: str, arrays: dict[str, Any], static: bool = False) -> dict[str, Any]:
    if type(value) in _NAMES:
        fields = {
            f.name: _encode(getattr(value, f.name), f"{name}.{f.name}", arrays, f.metadata.get("static", False))
            for f in dataclasses.fields(value)
        }
        return {"type": _NAMES[type(value)], "fields": fields}
    if static or _is_plain(value):
        return {"value": value.item() if isinstance(value, np.generic) else value}
    if _inputs.is_traced(value):
        raise ValueError(f"{name} must have concrete values, so save it outside jit, vmap and grad")
    if dataclasses.is_dataclass(value) or hasattr(value, "log_prob"):
        raise ValueError(
            f"{name} is a {type(value).__name__}, but only the library's own types are saved, because a file may not "
            "name code; save its arrays with numpy.savez"
        )
    arrays[name] = np.asarray(_inputs.as_array(name, value))
    if arrays[name].dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {arrays[name].dtype}, which .npz cannot hold; cast it to float32")
    return {"array": name}


def save(path: str | os.PathLike[str], params: Any) -> None:
    """Write any of the library's parameter types, distributions or beliefs to exactly `path`, in `.npz` format.

    If it fails or is interrupted, a file that was there stays as it was.

    Example:
        >>> import tempfile, jaxinfer as ji
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ji.save(f"{folder}/centers.npz", ji.kmeans.Params(np.float32([[0.0], [1.5]])))
        ...     print(ji.load(f"{folder}/centers.npz").centers[:, 0])
        [0.  1.5]
    """
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"the call is save(path, params), but path is a {type(path).__name__}")
    if type(params) not in _NAMES:
        hint = "; pass its .params" if hasattr(params, "params") else ""
        raise ValueError(f"params must be one of the library's parameter types, but got {type(params).__name__}{hint}")
    arrays: dict[str, Any] = {}
    header = json.dumps({"version": VERSION, "params": _encode(params, "params", arrays)})
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            np.savez(file, allow_pickle=False, **{HEADER: np.frombuffer(header.encode(), np.uint8)}, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _claimed_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """The size that an array's header gives it, which NumPy allocates before it reads any data."""
    with archive.open(member) as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(file)
    if dtype.kind not in "biuf" or min(shape, default=0) < 0:
        raise ValueError(f"{member.filename} is no array of numbers")
    return math.prod(shape) * dtype.itemsize


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as file:
        return npy.read_array(file, allow_pickle=False)


def _decode(node: dict[str, Any], name: str, archive: zipfile.ZipFile) -> Any:
    if "value" in node:
        return node["value"]
    if "array" in node:
        array = _read(archive, name)
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if narrow != array.dtype and (array.dtype.kind == "f" or (array.astype(narrow) != array).any()):
            raise _Refusal(f"holds {array.dtype} values in {name}, which JAX would round; turn on jax_enable_x64")
        return jax.device_put(array)
    if node["type"] not in TYPES:
        raise _Refusal(f"holds the unknown type {node['type']!r}; it may be from a newer jaxinfer")
    kind = TYPES[node["type"]]
    return kind(
        **{f.name: _decode(node["fields"][f.name], f"{name}.{f.name}", archive) for f in dataclasses.fields(kind)}
    )


def load(path: str | os.PathLike[str], *, max_bytes: int = 2**31) -> Any:
    """Read what `save` wrote. No code is run or imported on a file's word.

    Args:
        path: The file.
        max_bytes: The most that its arrays may claim together, which is checked before any is read.
    """
    max_bytes = _inputs.as_count("max_bytes", max_bytes)
    with Path(path).open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if f"{HEADER}.npy" not in archive.namelist():
                raise _Refusal(f"is no jaxinfer file: it has no {HEADER!r} entry")
            # The archive's own sizes come first, since even the header of an array may be a compressed giant.
            if (claimed := sum(member.file_size for member in archive.infolist())) <= max_bytes:
                claimed = sum(_claimed_bytes(archive, member) for member in archive.infolist())
            if claimed > max_bytes:
                raise _Refusal(f"claims {claimed:,} bytes, over max_bytes={max_bytes:,}; raise that if you trust it")
            header = json.loads(_read(archive, HEADER).tobytes())
            if header["version"] != VERSION:
                raise _Refusal(
                    f"has format version {header['version']!r}, but this jaxinfer reads {VERSION}; upgrade it"
                )
            if "type" not in header["params"]:
                raise ValueError("it holds no parameters")
            return _decode(header["params"], "params", archive)
        except _Refusal as refusal:
            raise ValueError(f"{path} {refusal}") from None
        except (*_DAMAGE, OSError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or no jaxinfer file ({type(error).__name__}: {error})"
            ) from error
