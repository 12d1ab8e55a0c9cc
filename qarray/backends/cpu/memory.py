"""Allocation. NumPy does it, since it asks for huge pages and Numba does not."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..._common import Array, DType, Shape
from .jit.emitter import CACHE_LINE

_WORTH_ALIGNING = 1 << 17  # bytes; finding an address costs microseconds


def empty(shape: Shape, dtype: DType) -> Array:
    """A C-contiguous array. A large one starts on a cache line, so no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """`empty` with its decision made ahead."""
    small = math.prod(shape) * dtype.itemsize < _WORTH_ALIGNING
    return partial(np.empty, shape, dtype) if small else partial(empty, shape, dtype)
