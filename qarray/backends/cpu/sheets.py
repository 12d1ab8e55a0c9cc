"""Reducing arrays of any rank and layout to the matrices with contiguous rows that kernels take."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._common import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape
from ..._parts import Layout, Parts
from ..protocol import Dense
from .codec.formats import GRAINS, SEGMENT
from .codec.neighbours import Draws

STAGED_VALUES = 1 << 19  # the most that is converted or gathered at once; it stays in cache
DTYPE_NAMES: dict[DType, str] = {dtype: dtype.name for dtype in (FLOAT32, FLOAT16, BFLOAT16)}


def in_place(dense: Array | Dense) -> bool:
    """Whether a kernel can use this array's memory as it is."""
    adjacent = dense.strides[-1] == dense.dtype.itemsize or dense.shape[-1] == 1
    return adjacent and dense.dtype in DTYPE_NAMES


def runs_across(matrix: Array) -> bool:
    """Whether only the transpose lies as kernels want it, with lines enough to fill vectors."""
    return not in_place(matrix) and in_place(matrix.T) and len(matrix) >= GRAINS[-1]


class Sheet(NamedTuple):
    """Parts, the dense values that they stand for, and perhaps their importance and noise."""

    parts: Parts
    dense: Array
    importance: Array | None = None
    draws: Draws | None = None

    def viewed(self, parts: Parts, view: Callable[[Array], Array]) -> Sheet:
        importance = None if self.importance is None else view(self.importance)
        draws = self.draws and self.draws._replace(places=view(self.draws.places))
        return Sheet(parts, view(self.dense), importance, draws)


def _merges(array: Array, axis: int) -> bool:
    """Whether `axis` and the next make one without a copy, and without gaps inside a line."""
    (outer, inner), (far, near) = array.shape[axis : axis + 2], array.strides[axis : axis + 2]
    if inner == 1:  # its stride means nothing, and the outer one's becomes the merged axis's
        return outer == 1 or axis + 2 < array.ndim or far == array.itemsize
    return outer == 1 or far == near * inner


def _merged(sheet: Sheet, axis: int) -> Sheet | None:
    """Views with `axis` and the next as one, if blocks stay rectangles and nothing is copied."""
    parts = sheet.parts
    outer, inner = parts.shape[axis : axis + 2]
    if axis + 1 == parts.axis and inner * parts.element.bits % 32:
        return None

    def merged(block: Shape) -> Shape:
        """The block after merging, or () if it would be no rectangle."""
        tall, wide = block[axis : axis + 2]
        if outer == 1 or (tall == 1 and inner % wide == 0):
            return (*block[:axis], wide, *block[axis + 2 :])
        return (*block[:axis], min(tall, outer) * inner, *block[axis + 2 :]) * (wide >= inner)

    arrays = (
        sheet.dense,
        sheet.importance,
        sheet.draws and sheet.draws.places,
        *parts.arrays().values(),
    )
    arrays = tuple(array for array in arrays if array is not None and array.ndim)
    if not (all(map(merged, parts.layout.levels)) and all(_merges(a, axis) for a in arrays)):
        return None

    def merge(array: Array) -> Array:
        return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])

    shape = (*parts.shape[:axis], outer * inner, *parts.shape[axis + 2 :])
    view = parts.rearranged(shape, parts.axis - 1, merge(parts.words), lambda b: (merged(b), merge))
    return sheet.viewed(view, merge)


def _as_row(sheet: Sheet) -> Sheet:
    return sheet.viewed(sheet.parts.insert_axis(0), lambda array: array[None])


def joins_rows(matrix: Layout) -> bool:
    """Whether a matrix's rows are so short that they are best seen, and can be, as one line."""
    (rows, columns), width = matrix.shape, matrix.block_shape[1]
    whole = all(tall == 1 and columns % wide == 0 for tall, wide in matrix.levels)
    whole = whole and columns * matrix.element.bits % 32 == 0
    return rows > 1 and whole and columns < (SEGMENT if width < columns else 2 * GRAINS[0])


def stacks(sheet: Sheet) -> Iterator[list[Sheet]]:
    """Cover an array with matrices, in lists that each share one matrix of scales.

    A list is longer than one only if blocks span two axes besides the packed one.
    """
    if sheet.parts.ndim == 1:
        sheet = _as_row(sheet)
    for axis in reversed(range(sheet.parts.ndim - 2)):
        sheet = _merged(sheet, axis) or sheet
    parts = sheet.parts
    if parts.ndim == 2:
        joins = joins_rows(parts.layout)
        yield [_as_row(line) if joins and (line := _merged(sheet, 0)) else sheet]
        return
    # Kernels take the rows of one axis. Give them one that blocks span, and a long one.
    lead = range(parts.ndim - 1)
    rows = max(lead, key=lambda i: (min(parts.block_shape[i], parts.shape[i]) > 1, parts.shape[i]))
    order = [*(axis for axis in lead if axis != rows), rows, parts.ndim - 1]
    sheet = sheet.viewed(parts.transpose(order), lambda array: array.transpose(order))
    outer = list(zip(sheet.parts.shape[:-2], sheet.parts.block_shape[:-2], strict=True))
    for corner in itertools.product(*(range(0, extent, edge) for extent, edge in outer)):
        spans = (range(at, min(at + edge, n)) for at, (n, edge) in zip(corner, outer, strict=True))
        yield [_select(sheet, index) for index in itertools.product(*spans)]


def _select(sheet: Sheet, index: tuple[int, ...]) -> Sheet:
    parts = sheet.parts
    for position in index:
        parts = parts.select(0, position)
    return sheet.viewed(parts, lambda array: array[index])


def tiles(dense: Array, height: int, width: int) -> Iterator[tuple[int, int, Array]]:
    """`(row, column, view)` pieces of about `STAGED_VALUES`, in multiples of a given size."""
    rows, columns = dense.shape
    across = max(STAGED_VALUES // (min(height, rows) * width), 1) * width
    if abs(dense.strides[0]) < abs(dense.strides[1]) and rows > 1:
        across = width  # transposed memory is gathered faster in tall tiles
    down = max(STAGED_VALUES // (height * min(across, columns)), 1) * height
    for row, column in itertools.product(range(0, rows, down), range(0, columns, across)):
        yield row, column, dense[row : row + down, column : column + across]
