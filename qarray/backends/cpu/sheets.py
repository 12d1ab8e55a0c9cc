"""Reducing arrays of any rank and layout to the matrices with contiguous rows that kernels take."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._common import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from ..._parts import Parts
from .formats import SEGMENT, table_of

STAGED_VALUES = 1 << 19  # the most that is converted or gathered at once; it stays in cache
DTYPE_NAMES: dict[DType, str] = {dtype: dtype.name for dtype in (FLOAT32, FLOAT16, BFLOAT16)}
ABSENT = np.zeros((1, 2), np.int32)  # stands in for an array that a kernel will not read
_ONE = np.ones((), np.float32)


def stored_arrays(parts: Parts) -> tuple[Array, ...]:
    """Words, scales, affine terms, the global scale and the table, as kernels take them."""
    return (
        parts.words,
        parts.scale_bits,
        ABSENT if parts.affine is None else parts.affine,
        _ONE if parts.global_scale is None else parts.global_scale,
        table_of(parts.scheme._element),
    )


def block_of(parts: Parts) -> tuple[int, int]:
    """A matrix's block, cut to its shape so that no index can overflow."""
    (rows, columns), (height, width) = parts.shape, parts.block_shape
    return min(height, rows), min(width, columns)


def in_place(dense: Array) -> bool:
    """Whether a kernel can use this array's memory as it is."""
    return dense.dtype in DTYPE_NAMES and (
        dense.strides[-1] == dense.itemsize or dense.shape[-1] == 1
    )


class Sheet(NamedTuple):
    """Parts, and the dense values that they stand for."""

    parts: Parts
    dense: Array


def _merged(sheet: Sheet, axis: int) -> Sheet | None:
    """Views with `axis` and the next as one, if blocks stay rectangles and nothing is copied."""
    parts, dense = sheet
    (outer, inner), (tall, wide) = parts.shape[axis : axis + 2], parts.block_shape[axis : axis + 2]
    if axis + 1 == parts.axis and inner * parts.scheme._element.bits % 32:
        return None
    if outer == 1 or (tall == 1 and inner % wide == 0):
        edge = wide
    elif wide >= inner:
        edge = min(tall, outer) * inner
    else:
        return None
    arrays = [dense, parts.words, parts.scale_bits, parts.affine]
    for array in arrays:
        if array is not None and not array.flags.c_contiguous and array.shape[axis] > 1:
            steps, extent = array.strides[axis : axis + 2], array.shape[axis + 1]
            if steps[0] != steps[1] * extent and (extent > 1 or axis + 1 == parts.axis):
                return None

    def merge(array: Array) -> Array:
        return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])

    dense, block = merge(dense), (*parts.block_shape[:axis], edge, *parts.block_shape[axis + 2 :])
    return Sheet(
        parts.rearranged(dense.shape, parts.axis - 1, block, merge(parts.words), merge), dense
    )


def _as_row(sheet: Sheet) -> Sheet:
    return Sheet(sheet.parts.insert_axis(0), sheet.dense[None])


def _joined_rows(sheet: Sheet) -> Sheet:
    """Short rows as one long line where they can be, so that no vector runs part empty."""
    (rows, columns), (height, width) = sheet.parts.shape, sheet.parts.block_shape
    short = rows > 1 and columns < SEGMENT and columns != width
    if short and height == 1 and columns % width == 0 and (line := _merged(sheet, 0)):
        return _as_row(line)
    return sheet


def stacks(parts: Parts, dense: Array) -> Iterator[list[Sheet]]:
    """Cover an array with matrices, in lists that each share one matrix of scales.

    A list is longer than one only if blocks span two axes besides the packed one.
    """
    sheet = Sheet(parts, dense)
    if len(parts.shape) == 1:
        sheet = _as_row(sheet)
    for axis in reversed(range(len(parts.shape) - 2)):
        sheet = _merged(sheet, axis) or sheet
    parts, dense = sheet
    if len(parts.shape) == 2:
        yield [_joined_rows(sheet)]
        return
    # Kernels take the rows of one axis. Give them one that blocks span, and a long one.
    lead = range(parts.ndim - 1)
    rows = max(lead, key=lambda i: (min(parts.block_shape[i], parts.shape[i]) > 1, parts.shape[i]))
    order = [*(axis for axis in lead if axis != rows), rows, parts.ndim - 1]
    parts, dense = parts.transpose(order), dense.transpose(order)
    outer = list(zip(parts.shape[:-2], parts.block_shape[:-2], strict=True))
    for corner in itertools.product(*(range(0, extent, edge) for extent, edge in outer)):
        spans = (range(at, min(at + edge, n)) for at, (n, edge) in zip(corner, outer, strict=True))
        yield [_select(parts, dense, index) for index in itertools.product(*spans)]


def _select(parts: Parts, dense: Array, index: tuple[int, ...]) -> Sheet:
    for position in index:
        parts = parts.select(0, position)
    return Sheet(parts, dense[index])


def tiles(dense: Array, height: int, width: int) -> Iterator[tuple[int, int, Array]]:
    """`(row, column, view)` pieces of about `STAGED_VALUES`, in multiples of a given size."""
    rows, columns = dense.shape
    across = max(STAGED_VALUES // (min(height, rows) * width), 1) * width
    if abs(dense.strides[0]) < abs(dense.strides[1]) and rows > 1:
        across = width  # transposed memory is gathered faster in tall tiles
    down = max(STAGED_VALUES // (height * min(across, columns)), 1) * height
    for row, column in itertools.product(range(0, rows, down), range(0, columns, across)):
        yield row, column, dense[row : row + down, column : column + across]
