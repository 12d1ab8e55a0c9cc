"""Copies for matrices that kernels cannot use in place: other dtypes and other strides."""

from __future__ import annotations

import numpy as np

from ..._common import FLOAT32, Array, DType, ceil_div
from ..protocol import Dense
from .jit.compiler import compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import shuffle
from .sheets import DTYPE_NAMES, in_place

_SMALL = 1 << 16  # NumPy transposes this many values in cache


def kernel_dtype(dense: Array | Dense) -> DType:
    return dense.dtype if dense.dtype in DTYPE_NAMES else FLOAT32


def staged(isa: Isa, dense: Array) -> Array:
    copy = np.empty(dense.shape, kernel_dtype(dense))
    copy_matrix(isa, dense, copy)
    return copy


def readable(isa: Isa, dense: Array) -> Array:
    return dense if in_place(dense) else staged(isa, dense)


def copy_matrix(isa: Isa, source: Array, target: Array) -> None:
    if source.dtype == target.dtype and source.size > _SMALL:
        for rows, columns in (source, target.T), (source.T, target):
            if rows.strides[1] == columns.strides[1] == source.itemsize:
                kernel = compiled(
                    shuffle.transpose, isa, width=8 * source.itemsize, streams="target"
                )
                Launch(kernel, ceil_div(len(rows), isa.lanes), rows.size)(rows, columns)
                return
    with np.errstate(all="ignore"):  # float64 beyond float32 is reported as infinity
        np.copyto(target, source, casting="unsafe")
