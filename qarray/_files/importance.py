"""Reading the importance of each weight's input columns: our own files, and llama.cpp's imatrix."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np

from .._common import Array, Shape
from .._ops.supplied import checked_importance
from .containers import gguf
from .containers.raw import RawFile
from .reading import load

_SUMS, _COUNTS = ".in_sum2", ".counts"
_OLD_SUFFIXES = (".dat", ".imatrix")  # llama.cpp's first format has no mark of its own


def read_importance(path: Path) -> dict[str, Array]:
    """A vector for each weight's name. That of a stack of experts holds theirs end to end."""
    with closing(RawFile(path, mapped=False)) as file:
        if path.suffix in _OLD_SUFFIXES and not gguf.recognizes(file.bytes_at(0, 4)):
            return _old_imatrix(file)
    with load(path) as tensors:
        if names := [key.removesuffix(_SUMS) for key in tensors if key.endswith(_SUMS)]:
            return {name: _means(path, name, tensors) for name in names}
        for name, entry in tensors._entries.items():
            if len(entry.shape) != 1 or entry.layout:
                raise ValueError(
                    f"--importance {path}: {name!r} has shape {entry.shape}, "
                    "but expected a plain vector with one weight per input column"
                )
        return dict(tensors)


def _means(path: Path, name: str, imatrix: Mapping[str, Array]) -> Array:
    sums, counts = np.ravel(imatrix[name + _SUMS]), np.ravel(imatrix.get(name + _COUNTS, []))
    if not counts.size or sums.size % counts.size or not (counts >= 0).all():
        raise ValueError(
            f"--importance {path}: {name + _COUNTS!r} is missing or does not match its sums; "
            "make the file again with llama-imatrix"
        )
    rows, seen = sums.reshape(counts.size, -1), counts[:, None]
    # An expert that no token reached gets equal weights, as in llama.cpp.
    return np.divide(rows, seen, out=np.ones(rows.shape, np.float32), where=seen > 0).ravel()


def _old_imatrix(file: RawFile) -> dict[str, Array]:
    at, vectors = 0, {}

    def take(count: int) -> bytes:
        nonlocal at
        if (at := at + count) > file.size:
            raise file.error("it is cut, or is not llama.cpp's imatrix; make it again")
        return file.bytes_at(at - count, count)

    def number() -> int:
        return int.from_bytes(take(4), "little")

    for _ in range(number()):
        name, calls = take(number()).decode(errors="backslashreplace"), number()
        vectors[name] = np.frombuffer(take(4 * number()), "<f4") / np.float32(calls or 1)
    return vectors


def fitted(name: str, vector: Array, shape: Shape) -> Array:
    """`vector` as the importance of a weight of `shape`."""
    columns, experts = shape[-1], shape[0] if len(shape) == 3 else 1
    try:
        if len(vector) not in (columns, experts * columns):
            raise ValueError(f"it has {len(vector)} weights for {columns} input columns")
        weights = vector if len(vector) == columns else vector.reshape(experts, 1, columns)
        checked_importance(weights, shape)
    except ValueError as error:
        raise ValueError(f"--importance for {name!r}: {error}") from None
    return weights
