"""Planning and launching dequantize."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ..._common import Array, DType, ceil_div
from ..._parts import Parts
from ..._scheme import Scheme
from .codec.formats import SEGMENT, format_of, table_of
from .jit.compiler import Kernel, compiled
from .jit.isa import Isa
from .jit.threads import launch
from .kernels import dequantize as dequantize_kernel
from .sheets import DTYPE_NAMES, Sheet, block_of, in_place, stacks, stored_arrays, tiles
from .staging import copy_matrix, kernel_dtype

FEW_ROWS = 256  # too few for merging them into one line to repay its planning


@lru_cache(maxsize=1024)
def _dequantize_kernel(isa: Isa, scheme: Scheme, block: int, length: int, dtype: DType) -> Kernel:
    format = format_of(scheme, block, length)
    return compiled(dequantize_kernel.dequantize, isa, format=format, dtype=DTYPE_NAMES[dtype])


def dequantize(isa: Isa, parts: Parts, out: Array) -> None:
    if parts.ndim == 2 and len(out) <= FEW_ROWS and in_place(out):
        _dequantize_piece(isa, parts, 0, 0, out)
        return
    for stack in stacks(Sheet(parts, out)):
        for sheet, dense, _ in stack:
            if in_place(dense):
                _dequantize_piece(isa, sheet, 0, 0, dense)
                continue
            for row, column, tile in tiles(dense, 1, SEGMENT):
                piece = np.empty(tile.shape, kernel_dtype(tile))
                _dequantize_piece(isa, sheet, row, column, piece)
                copy_matrix(isa, piece, tile)


def _dequantize_piece(isa: Isa, parts: Parts, row: int, column: int, out: Array) -> None:
    kernel = _dequantize_kernel(isa, parts.scheme, parts.block_shape[1], parts.shape[1], out.dtype)
    units = out.shape[0] * ceil_div(out.shape[1], SEGMENT)
    launch(
        kernel,
        units,
        out.size,
        (out, *stored_arrays(parts), table_of(parts.element)),
        *block_of(parts),
        row,
        column,
    )
