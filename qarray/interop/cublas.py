"""Block scales in the order that cuBLAS's and CUTLASS's block-scaled products read them.

The grid is padded with zeros to tiles of 128 rows by 4 columns, each 512 consecutive scales.

Examples
--------
>>> import numpy as np
>>> grid = np.arange(6, dtype=np.uint8).reshape(2, 3)
>>> flat = swizzle(grid)
>>> flat.shape, flat[:4], flat[16:20]
((512,), array([0, 1, 2, 0], dtype=uint8), array([3, 4, 5, 0], dtype=uint8))
>>> bool((unswizzle(flat, (2, 3)) == grid).all())
True
"""

from __future__ import annotations

import math

import numpy as np

from .._array import QuantizedArray
from .._common import Array
from .._files.bits import swizzle as tiles
from .._files.bits.swizzle import unswizzle

__all__ = ["swizzle", "unswizzle"]


def swizzle(grid: QuantizedArray | Array) -> Array:
    """The scale bits of a quantized matrix, or a NumPy or CuPy matrix of scales, as flat tiles.

    A quantized matrix gives the same for either axis, with a scale for each line along its packed
    axis: that of a taller block is repeated. A stack gives a row of tiles for each matrix.
    """
    if not isinstance(grid, QuantizedArray):
        return tiles.swizzle(grid)
    tiles.check_matrices(grid.shape, grid.axis)
    lines, backend = grid._operand.lines(), grid._backend
    *lead, rows, _ = lines.shape
    size = math.prod(tiles.swizzled_shape((rows, lines.layout.grid[-1])))
    with backend.active():
        flat = backend.empty((*lead, size), lines.scale_bits.dtype)
        for index in np.ndindex(*lead):
            cell = tuple(i // edge for i, edge in zip(index, lines.block_shape, strict=False))
            height = min(lines.block_shape[-2], rows)
            flat[index] = tiles.swizzle(lines.scale_bits[cell].repeat(height, 0)[:rows])
    return flat
