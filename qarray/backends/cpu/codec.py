"""Planning and launching quantize and dequantize."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._common import FLOAT32, Array, DType, Shape, ceil_div
from ..._parts import Parts
from ..._rules import Rule
from ..._scheme import Scheme
from .choose import Choice, constants_of
from .compiler import Kernel, compiled
from .formats import SEGMENT, STEP, format_of
from .isa import Isa
from .kernels import dequantize as dequantize_kernel
from .kernels import quantize as quantize_kernel
from .kernels.quantize import CHOOSE, EMPTY_RANGE, ENCODE, FIND_GLOBAL, FUSED, MEASURE
from .sheets import (
    ABSENT,
    DTYPE_NAMES,
    STAGED_VALUES,
    Sheet,
    block_of,
    in_place,
    stacks,
    stored_arrays,
    tiles,
)
from .staging import copy_matrix, kernel_dtype, staged
from .threads import launch

LONG_RUN = 16 * SEGMENT  # values in a unit that needs no scratch per value
_EMPTY_RANGE = np.array(EMPTY_RANGE, np.int32)


class _QuantizePlan(NamedTuple):
    kernel: Kernel
    constants: Array
    block: tuple[int, int]
    unit: tuple[int, int] | None  # a tile of whole blocks and words, if one is small enough
    run: int  # a unit's length when the stages run apart


@lru_cache(maxsize=1024)
def _plan_quantize(
    isa: Isa, scheme: Scheme, rule: Rule, dtype: DType, shape: Shape, block: Shape
) -> _QuantizePlan:
    columns, height, width = shape[1], min(block[0], shape[0]), min(block[1], shape[1])
    format = format_of(scheme, block[1], columns)
    choice = Choice(rule.rounds_up, rule.method == "given", rule.affine_given)
    kernel = compiled(
        quantize_kernel.quantize, isa, format=format, choice=choice, dtype=DTYPE_NAMES[dtype]
    )
    period = math.lcm(width, STEP)
    length = min(max(SEGMENT // period, 1) * period, columns)
    if height > 1:  # tall blocks should still fit the cache, and leave work for every thread
        length = min(max(LONG_RUN // (height * period), 1) * period, length)
    unit = (height, length) if height * length <= STAGED_VALUES else None
    run = LONG_RUN if format.block == "line" else SEGMENT
    return _QuantizePlan(kernel, constants_of(scheme, rule), (height, width), unit, run)


def _pieces(isa: Isa, x: Array, height: int, width: int) -> Iterable[tuple[int, int, Array]]:
    """`(row, column, values)` that cover a matrix, staged if a kernel cannot read it as it is."""
    if in_place(x):
        return [(0, 0, x)]
    return ((row, column, staged(isa, tile)) for row, column, tile in tiles(x, height, width))


def _finite_range(isa: Isa, sheets: Iterator[Sheet]) -> Array:
    found = _EMPTY_RANGE.copy()
    for sheet in sheets:
        for _, _, x in _pieces(isa, sheet.dense, 1, SEGMENT):
            kernel = compiled(quantize_kernel.finite_range, isa, dtype=DTYPE_NAMES[x.dtype])
            units = len(x) * ceil_div(x.shape[1], LONG_RUN)
            launch(kernel, units, x.size // 2, (x, found), LONG_RUN)
    return found


def quantize(isa: Isa, x: Array, out: Parts, rule: Rule) -> int:
    tensor_range, extra = ABSENT, 0
    if out.global_scale is not None and not rule.global_given:
        sheets = (sheet for stack in stacks(out, x) for sheet in stack)
        tensor_range, extra = _finite_range(isa, sheets), FIND_GLOBAL
    flags = 0
    for stack in stacks(out, x):
        flags |= _quantize_stack(isa, stack, rule, tensor_range, extra)
    return flags


def _quantize_stack(
    isa: Isa, stack: list[Sheet], rule: Rule, tensor_range: Array, extra: int
) -> int:
    first, x = stack[0]
    plan = _plan_quantize(isa, first.scheme, rule, kernel_dtype(x), first.shape, first.block_shape)

    def run(
        stages: int, parts: Parts, row: int, column: int, x: Array, unit: Shape, ranges: Array
    ) -> int:
        units = ceil_div(x.shape[0], unit[0]) * ceil_div(x.shape[1], unit[1])
        arrays = (x, *stored_arrays(parts), plan.constants, ranges, tensor_range)
        work = ranges.size if stages == CHOOSE else 3 * x.size
        return launch(
            plan.kernel, units, work, arrays, stages | extra, row, column, *plan.block, *unit
        )

    flags = 0
    if plan.unit and len(stack) == 1:
        for row, column, piece in _pieces(isa, x, *plan.unit):
            flags |= run(FUSED, first, row, column, piece, plan.unit, ABSENT)
        return flags

    ranges = np.tile(_EMPTY_RANGE, first.scale_bits.shape)
    for stage in MEASURE, CHOOSE, ENCODE:
        if stage == CHOOSE:  # reads no values, so the input need not be staged
            blocks = min(plan.block[1] * SEGMENT, first.shape[1])
            flags = run(CHOOSE, first, 0, 0, x, (plan.block[0], blocks), ranges)
            continue
        for parts, dense in stack:
            for row, column, piece in _pieces(isa, dense, 1, SEGMENT):
                run(stage, parts, row, column, piece, (1, plan.run), ranges)
    return flags


@lru_cache(maxsize=1024)
def _dequantize_kernel(isa: Isa, scheme: Scheme, block: int, length: int, dtype: DType) -> Kernel:
    format = format_of(scheme, block, length)
    return compiled(dequantize_kernel.dequantize, isa, format=format, dtype=DTYPE_NAMES[dtype])


def dequantize(isa: Isa, parts: Parts, out: Array) -> None:
    for stack in stacks(parts, out):
        for sheet, dense in stack:
            if in_place(dense):
                _dequantize_piece(isa, sheet, 0, 0, dense)
                continue
            for row, column, tile in tiles(dense, 1, SEGMENT):
                piece = np.empty(tile.shape, tile.dtype if tile.dtype in DTYPE_NAMES else FLOAT32)
                _dequantize_piece(isa, sheet, row, column, piece)
                copy_matrix(isa, piece, tile)


def _dequantize_piece(isa: Isa, parts: Parts, row: int, column: int, out: Array) -> None:
    kernel = _dequantize_kernel(isa, parts.scheme, parts.block_shape[1], parts.shape[1], out.dtype)
    units = out.shape[0] * ceil_div(out.shape[1], SEGMENT)
    launch(kernel, units, out.size, (out, *stored_arrays(parts)), *block_of(parts), row, column)
