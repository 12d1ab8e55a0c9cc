"""Type aliases and small helpers that every layer uses."""

from __future__ import annotations

import difflib
import math
import operator
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # a NumPy or CuPy array; CuPy ships no type stubs
Floats: TypeAlias = NDArray[np.floating[Any]]  # what users get; CuPy's arrays pass for NumPy's
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
UINT32: DType = np.dtype(np.uint32)
KERNEL_DTYPES = frozenset({FLOAT32, FLOAT16, BFLOAT16})
MAX_RANK = 32


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return -(-count // size) * size


def as_integer(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an integer, not {value!r}")
    return operator.index(value)


def is_shape(value: Any) -> bool:
    """Whether a value from a header is a shape that NumPy can allocate, even when empty."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_RANK
        and all(type(size) is int and 0 <= size < 2**56 for size in value)
        and math.prod(size or 1 for size in value) < 2**56
    )


def unknown_name(argument: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not in `known`, with the closest ones that are."""
    known = list(known)
    closest = difflib.get_close_matches(str(name).lower(), known, n=3, cutoff=0.5)
    closest.sort(key=lambda each: not each.startswith(str(name).lower()))
    advice = f"did you mean {' or '.join(map(repr, closest))}? " if closest else ""
    return ValueError(f"unknown {argument} {name!r}: {advice}Choose from {', '.join(known)}")


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the nearest caller outside this package."""
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame and frame.f_globals.get("__name__", "").startswith("qarray."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)
