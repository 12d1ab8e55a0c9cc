"""Planning and launching quantize."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from ..._common import FLOAT32, Array, DType, Shape, ceil_div
from ..._parts import Parts
from ..._scheme import Scheme, element_of
from ..._scheme.rules import Rule
from .codec.formats import SEGMENT, STEP, format_of, table_of
from .jit.compiler import Kernel, compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import quantize as quantize_kernel
from .kernels.quantize import CHOOSE, ENCODE, FIND_GLOBAL, FUSED, MEASURE
from .memory import allocator
from .scales.choose import choice_of, constants_of
from .scales.ranges import EMPTY_RANGE
from .sheets import (
    ABSENT,
    DTYPE_NAMES,
    ONE,
    STAGED_VALUES,
    Sheet,
    in_place,
    joins_rows,
    stacks,
    stored_arrays,
    tiles,
)
from .staging import kernel_dtype, staged

LONG_RUN = 16 * SEGMENT  # values in a unit that needs no scratch per value
TALL_UNIT = 1 << 17  # values
_EMPTY_RANGE = np.array(EMPTY_RANGE, np.int32)


class _Plan(NamedTuple):
    kernel: Kernel
    table: Array
    constants: Array
    candidates: Array
    block: tuple[int, int]
    unit: tuple[int, int] | None  # a tile of whole blocks and words, if one is small enough
    run: int  # a unit's length when the stages run apart
    cost: int  # of a value, in the units of `threads.PARALLEL_WORK`


@lru_cache(maxsize=1024)
def _plan(
    isa: Isa, scheme: Scheme, rule: Rule, dtype: DType, shape: Shape, block: Shape, weighted: bool
) -> _Plan:
    columns, height, width = shape[1], min(block[0], shape[0]), min(block[1], shape[1])
    format, searches = format_of(scheme, block[1], columns), rule.method == "search"
    choice = choice_of(
        scheme, rule, weighted, height == 1 and format.block == "grain" and width > 1
    )
    kernel = compiled(
        quantize_kernel.quantize, isa, format=format, choice=choice, dtype=DTYPE_NAMES[dtype]
    )
    period = math.lcm(width, STEP)
    length = min(max(SEGMENT // period, 1) * period, columns)
    if height > 1:  # tall blocks should still fit the cache, and leave work for every thread
        length = min(max(TALL_UNIT // (height * period), 1) * period, length)
    unit = (height, length) if searches or height * length <= STAGED_VALUES else None
    run = LONG_RUN if format.block == "line" else SEGMENT
    tried = ABSENT if rule.candidates is None else rule.candidates
    table, constants = table_of(element_of(scheme)), constants_of(scheme, rule)
    return _Plan(kernel, table, constants, tried, (height, width), unit, run, 3 * len(tried))


def _readable(isa: Isa, x: Array) -> Array:
    return x if in_place(x) else staged(isa, x)


def _pieces(isa: Isa, x: Array, height: int, width: int) -> Iterable[tuple[int, int, Array]]:
    """`(row, column, values)` that cover a matrix, staged if a kernel cannot read it as it is."""
    if in_place(x):
        return [(0, 0, x)]
    return ((row, column, staged(isa, tile)) for row, column, tile in tiles(x, height, width))


def _finite_range(isa: Isa, dtype: DType, shape: Shape) -> Launch:
    """Takes the values, and the pair of keys to merge their range into."""
    kernel = compiled(quantize_kernel.finite_range, isa, dtype=DTYPE_NAMES[dtype])
    units = shape[0] * ceil_div(shape[1], LONG_RUN)
    return Launch(kernel, units, shape[0] * shape[1] // 2, (), shape[1], LONG_RUN)


def _stages(
    plan: _Plan,
    stages: int,
    shape: Shape,
    unit: Any,
    origin: Shape = (0, 0),
    ranges: Array = ABSENT,
    importance: Array = ABSENT,
) -> Launch:
    """Takes the values, the tensor's range and the stored arrays."""
    units = ceil_div(shape[0], unit[0]) * ceil_div(shape[1], unit[1])
    work = plan.cost * shape[0] * shape[1] if stages & (MEASURE | ENCODE) else ranges.size
    arrays = (plan.table, plan.constants, ranges, plan.candidates, importance)
    return Launch(plan.kernel, units, work, arrays, stages, *shape, *origin, *plan.block, *unit)


def quantizer_for(
    isa: Isa, x: Array, like: Parts, rule: Rule
) -> Callable[[Array], tuple[Parts, int]] | None:
    """See `Shortcuts`. There is one for a contiguous matrix whose stages run fused."""
    if not (x.flags.c_contiguous and x.dtype in DTYPE_NAMES):
        return None
    scheme, shape, _, block, _ = layout = like.layout
    seen = (1, x.size) if joins_rows(shape, block, element_of(scheme).bits) else shape
    plan = _plan(isa, scheme, rule, x.dtype, seen, block, False)
    if plan.unit is None:
        return None
    run = _stages(plan, FUSED | FIND_GLOBAL * scheme.two_level, seen, plan.unit)
    find_range = _finite_range(isa, x.dtype, seen) if scheme.two_level else None
    new_words, new_scales = (allocator(a.shape, a.dtype) for a in (like.words, like.scale_bits))
    new_affine = None if like.affine is None else allocator(like.affine.shape, like.affine.dtype)

    def repeat(x: Array) -> tuple[Parts, int]:
        parts = Parts(layout, new_words(), new_scales())
        affine, outer, tensor_range = ABSENT, ONE, ABSENT
        if new_affine:
            affine = parts.affine = new_affine()
        if find_range:
            outer = parts.global_scale = np.empty((), FLOAT32)
            find_range(x, tensor_range := _EMPTY_RANGE.copy())
        return parts, run(x, tensor_range, parts.words, parts.scale_bits, affine, outer)

    return repeat


def quantize(isa: Isa, x: Array, out: Parts, rule: Rule, importance: Array | None) -> int:
    whole, tensor_range = Sheet(out, x, importance), None
    if out.global_scale is not None and not rule.global_given:
        tensor_range = _EMPTY_RANGE.copy()
        for sheet in itertools.chain.from_iterable(stacks(whole)):
            for _, _, piece in _pieces(isa, sheet.dense, 1, SEGMENT):
                _finite_range(isa, piece.dtype, piece.shape)(piece, tensor_range)
    return reduce(operator.or_, map(_Quantizer(isa, rule, tensor_range).stack, stacks(whole)))


class _Quantizer(NamedTuple):
    isa: Isa
    rule: Rule
    tensor_range: Array | None  # if the global scale is still to be found

    def run(
        self, plan: _Plan, stages: int, parts: Parts, x: Array, unit: Any, **options: Any
    ) -> int:
        finds = self.tensor_range is not None
        launch = _stages(plan, stages | FIND_GLOBAL * finds, x.shape, unit, **options)
        return launch(x, self.tensor_range if finds else ABSENT, *stored_arrays(parts))

    def stack(self, stack: list[Sheet]) -> int:
        if len(stack) > 1 and self.rule.method == "search":
            return self.interleaved(stack)
        (parts, x, importance), isa = stack[0], self.isa
        weighted = importance is not None
        plan = _plan(
            isa, parts.scheme, self.rule, kernel_dtype(x), parts.shape, parts.block_shape, weighted
        )
        if plan.unit is None or len(stack) > 1:
            return self.stage_by_stage(plan, stack)
        flags, whole = 0, in_place(x) and (importance is None or in_place(importance))
        for row, column, tile in [(0, 0, x)] if whole else tiles(x, *plan.unit):
            piece, weights = _readable(isa, tile), ABSENT
            if importance is not None:
                weights = _readable(isa, importance[row:, column:][: len(tile), : tile.shape[1]])
            flags |= self.run(
                plan, FUSED, parts, piece, plan.unit, origin=(row, column), importance=weights
            )
        return flags

    def stage_by_stage(self, plan: _Plan, stack: list[Sheet]) -> int:
        first, x, _ = stack[0]
        ranges = np.tile(_EMPTY_RANGE, first.scale_bits.shape)

        def over_values(stage: int) -> None:
            for parts, dense, _ in stack:
                for row, column, piece in _pieces(self.isa, dense, 1, SEGMENT):
                    self.run(
                        plan,
                        stage,
                        parts,
                        piece,
                        (1, plan.run),
                        origin=(row, column),
                        ranges=ranges,
                    )

        over_values(MEASURE)
        unit = (plan.block[0], min(plan.block[1] * SEGMENT, first.shape[1]))
        flags = self.run(plan, CHOOSE, first, x, unit, ranges=ranges)
        over_values(ENCODE)
        return flags

    def interleaved(self, stack: list[Sheet]) -> int:
        """A search needs whole blocks, so copy the stack into one matrix with taller ones."""
        parts, depth = stack[0].parts, len(stack)

        def interleave(arrays: list[Array]) -> Array:
            if arrays[0] is None:
                return None
            return np.stack(arrays, 1).reshape(depth * parts.shape[0], -1)

        x, words = interleave([s.dense for s in stack]), interleave([s.parts.words for s in stack])
        block = (min(parts.block_shape[0], parts.shape[0]) * depth, parts.block_shape[1])
        tall = parts.rearranged(x.shape, 1, block, words, lambda grid: grid)
        flags = self.stack([Sheet(tall, x, interleave([s.importance for s in stack]))])
        for i, sheet in enumerate(stack):
            sheet.parts.words[...] = words[i::depth]
        return flags
