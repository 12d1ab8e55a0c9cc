"""Planning quantize."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np

from ..._common import Array, DType, Shape, ceil_div, round_up
from ..._parts import Layout, Parts
from ..._scheme.noise import Noise
from ..._scheme.rules import SPOILED, Rule
from ..protocol import Quantize, QuantizeProblem
from ..reference.search import search_scales
from .codec.formats import SEGMENT, STEP, format_of
from .codec.neighbours import Draws
from .codec.stored import ABSENT, stored_argument
from .jit.compiler import compiled
from .jit.emitter import CACHE_LINE
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import shuffle
from .kernels.quantize import (
    CHOOSE,
    ENCODE,
    FIND_GLOBAL,
    FUSED,
    MEASURE,
    MEASURE_GLOBAL,
    Cells,
    Tiling,
    finite_ranges,
    quantize,
)
from .kernels.quantize_across import BAND_BYTES, Bands, quantize_across
from .large_blocks import StackScorer, pieces
from .scales import outer
from .scales.choose import choice_of, constants_of
from .scales.ranges import EMPTY_RANGE, ends_of
from .sheets import (
    DTYPE_NAMES,
    STAGED_VALUES,
    Sheet,
    in_place,
    joins_rows,
    runs_across,
    stacks,
    tiles,
)
from .staging import kernel_dtype, readable

LONG_RUN = 16 * SEGMENT  # values in a unit that needs no scratch per value
TALL_UNIT = 1 << 17  # values
BAND_VALUES, BAND_LENGTH = 1 << 16, 512  # the length holds any global block that is searched whole
_EMPTY_RANGE = np.array(EMPTY_RANGE, np.int32)


def plan_quantize(isa: Isa, problem: QuantizeProblem) -> Quantize:
    x, out, rule, importance, _ = problem
    dtype, weighted = kernel_dtype(x), importance is not None
    in_lines = all(min(pair) == 1 for pair in zip(out.levels[0][:-1], out.shape, strict=False))
    quantizer = cache(lambda matrix: _Quantizer(isa, matrix, rule, dtype, weighted, in_lines))
    plain = in_place(x) and not weighted and rule.rounding != "stochastic"
    matrix = _as_one_matrix(problem) if plain else None
    if matrix and quantizer(matrix).unit:
        return quantizer(matrix).plan_whole(reshapes=out.ndim != 2)
    finds_global = out.scheme.two_level and not rule.global_given

    def run(x: Array, out: Parts, importance: Array | None, noise: Noise | None = None) -> int:
        whole = Sheet(out, x, importance, noise and Draws.of(noise, out))
        records = outer.blank_records(out.layout.global_grid)
        for stack, views in _with_records(whole, records) if finds_global else ():
            for parts, dense, *_ in (
                () if quantizer(stack[0].parts.layout).measures_globals else stack
            ):
                if parts.layout.global_shape is None and runs_across(dense):  # any order will do
                    parts, dense = parts.swapped, dense.T
                for row, column, piece in pieces(isa, dense):
                    _plan_ranges(isa, dtype, parts.layout, piece.shape, (row, column))(piece, views)
        found = _with_records(whole, records)
        flags = (quantizer(stack[0].parts.layout).stack(stack, views) for stack, views in found)
        return _spoil(out, records, reduce(operator.or_, flags))

    return run


def _with_records(whole: Sheet, records: Array) -> Iterator[tuple[list[Sheet], Array]]:
    """Each stack, and the matrix of records that lies as its global scales do."""
    if whole.parts.layout.global_shape is None:
        yield from ((stack, records) for stack in stacks(whole))
        return
    # As one item each, records can stand in for the global scales and be cut up in the same way.
    items = records.view(f"V{outer.RECORD * records.itemsize}").reshape(
        whole.parts.layout.global_grid
    )
    shadow = whole._replace(parts=replace(whole.parts, global_scale=items))
    for stack, (first, *_) in zip(stacks(whole), stacks(shadow), strict=True):
        assert first.parts.global_scale is not None
        yield stack, first.parts.global_scale


def _from(draws: Draws | None, row: int, column: int) -> tuple[Array, ...]:
    """The noise of a piece that starts here, if there is any."""
    return (draws.places[row:, column:], draws.table) if draws else ()


def _spoil(out: Parts, records: Array, flags: int) -> int:
    """Integer scales have no NaN, so a bad block's global scale takes it. Returns `flags`."""
    if flags & SPOILED and out.global_scale is not None and out.scale_type.integers:
        marks = records[:, outer.SPOILED :: outer.RECORD].reshape(out.global_scale.shape)
        out.global_scale[marks != 0] = np.nan
    return flags


def _as_one_matrix(problem: QuantizeProblem) -> Layout | None:
    """The layout of a matrix, or of contiguous lines that have blocks of their own, as one."""
    (shape, strides, dtype), out = problem.x, problem.out
    steps = zip(shape, strides, (math.prod(shape[i + 1 :]) for i in range(out.ndim)), strict=True)
    contiguous = all(size == 1 or stride == step * dtype.itemsize for size, stride, step in steps)
    if out.ndim != 2:
        if not contiguous or any(set(map(min, block[:-1], shape)) - {1} for block in out.levels):
            return None
        rows = math.prod(shape[:-1])
        out = out.rearranged((rows, shape[-1]), 1, lambda edges: (1, edges[-1]))
    return out._replace(shape=(1, out.size)) if contiguous and joins_rows(out) else out


def _plan_ranges(
    isa: Isa, dtype: DType, matrix: Layout, shape: Shape, origin: Shape = (0, 0)
) -> Launch:
    """Takes values of `shape` from `origin` on, and the records to merge their ranges into."""
    kernel = compiled(finite_ranges, isa, dtype=DTYPE_NAMES[dtype])
    height, width = map(min, matrix.global_shape or matrix.shape, matrix.shape)
    cells = Cells(shape[1], LONG_RUN, origin[0], origin[1], height, width)
    return Launch(kernel, shape[0] * ceil_div(shape[1], LONG_RUN), shape[0] * shape[1] // 2, cells)


class _Quantizer:
    """The launches for matrices of one layout. `in_lines` if no global block spans two lines."""

    def __init__(
        self, isa: Isa, matrix: Layout, rule: Rule, dtype: DType, weighted: bool, in_lines: bool
    ) -> None:
        self._isa, self._matrix, self._rule, self._dtype = isa, matrix, rule, dtype
        self._format, self._stored = format_of(matrix), stored_argument(matrix)
        self._choice = choice_of(matrix, rule, DTYPE_NAMES[dtype], weighted)
        self._constants = constants_of(matrix.scheme, rule)
        self._finds_global = matrix.scheme.two_level and not rule.global_given
        self._cost = 3 * (1 if rule.candidates is None else len(rule.candidates))  # of a value
        height, width = self._block = tuple(map(min, matrix.block_shape, matrix.shape))
        period = math.lcm(width, STEP)
        length = min(max(SEGMENT // period, 1) * period, matrix.shape[1])
        if height > 1:  # tall blocks should still fit the cache, and leave work for every thread
            length = min(max(TALL_UNIT // (height * period), 1) * period, length)
        # A patch of whole blocks and words, if one is small enough for the stages to run fused.
        self.unit = (height, length) if height * length <= STAGED_VALUES else None
        # Units that hold whole global blocks measure them too, and the input is read only once.
        self.measures_globals = False
        if self._finds_global and in_lines and self.unit and matrix.global_shape:
            self.measures_globals = (
                length == matrix.shape[1] or length % matrix.global_shape[1] == 0
            )
        self._global_stages = (
            FIND_GLOBAL * self._finds_global | MEASURE_GLOBAL * self.measures_globals
        )

    def _plan(
        self, stages: int, shape: Shape, unit: Any, origin: Shape = (0, 0), ranges: Array = ABSENT
    ) -> Launch:
        """Takes the source, the stored matrix and the global blocks' records."""
        searches = self._choice.searches and stages == FUSED
        choice = self._choice
        if choice.searches and not searches:
            choice = choice._replace(searches=False, weighted=False, flat=False, siblings=0)
        kernel = compiled(quantize, self._isa, format=self._format, choice=choice)
        units = ceil_div(shape[0], unit[0]) * ceil_div(shape[1], unit[1])
        cost = self._cost if searches else 3
        work = ranges.size if stages == CHOOSE else cost * shape[0] * shape[1]
        stages |= self._global_stages
        tiling = Tiling(shape[0], shape[1], origin[0], origin[1], unit[0], unit[1], stages)
        return Launch(kernel, units, work, ranges, self._constants, tiling)

    def plan_whole(self, reshapes: bool) -> Quantize:
        """For a matrix that is read in place, or a contiguous array that `reshapes` to one."""
        shape, stored = self._matrix.shape, self._stored
        launch = self._plan(FUSED, shape, self.unit)
        find_ranges = None
        if self._finds_global and not self.measures_globals:
            find_ranges = _plan_ranges(self._isa, self._dtype, self._matrix, shape)
        has_records = self._finds_global or self._matrix.scale_type.integers
        grid = self._matrix.global_grid

        def rows(array: Array) -> Array:
            return array.reshape(-1, array.shape[-1]) if array.ndim else array

        def run(x: Array, out: Parts, importance: None) -> int:
            arrays = stored(out)
            if reshapes:
                x, arrays = rows(x), (*map(rows, arrays[:5]), *arrays[5:])
            if not has_records:
                return launch((x, ABSENT), arrays, ABSENT)
            records = outer.blank_records(grid)
            if find_ranges:
                find_ranges(x, records)
            return _spoil(out, records, launch((x, ABSENT), arrays, records))

        return run

    @cached_property
    def _across(self) -> Launch | None:
        """Takes transposed memory, the stored matrix and the records, if bands can hold units."""
        assert self.unit
        isa, (height, length), size = self._isa, self.unit, self._dtype.itemsize
        whole = self._matrix.levels[0] if self.measures_globals else self._block
        if BAND_LENGTH % whole[1] == 0:
            length = min(length, BAND_LENGTH)
        lines = round_up(ceil_div(BAND_VALUES, length), isa.lanes)
        if height > 1 or lines * (length * size + CACHE_LINE) > BAND_BYTES:
            return None
        kernels = (
            compiled(shuffle.transpose, isa, width=8 * size, streams="source"),
            compiled(quantize, isa, format=self._format, choice=self._choice),
        )
        stages = FUSED | self._global_stages
        bands = Bands(lines, length, size, stages, kernels[0].address, kernels[1].address)
        rows, columns = self._matrix.shape
        units, work = ceil_div(rows, lines) * ceil_div(columns, length), self._cost * rows * columns
        return Launch(compiled(quantize_across, isa), units, work, self._constants, bands)

    def stack(self, stack: list[Sheet], records: Array) -> int:
        if self.unit is None or len(stack) > 1:
            return self._stage_by_stage(stack, records)
        (parts, x, importance, draws), flags = stack[0], 0
        if importance is None and not draws and runs_across(x) and (launch := self._across):
            return launch(x, self._stored(parts), records)
        whole = in_place(x) and (importance is None or in_place(importance))
        for row, column, tile in [(0, 0, x)] if whole else tiles(x, *self.unit):
            weights = ABSENT
            if importance is not None:
                weights = readable(
                    self._isa, importance[row:, column:][: len(tile), : tile.shape[1]]
                )
            launch = self._plan(FUSED, tile.shape, self.unit, (row, column))
            source = readable(self._isa, tile), weights, *_from(draws, row, column)
            flags |= launch(source, self._stored(parts), records)
        return flags

    def _stage_by_stage(self, stack: list[Sheet], records: Array) -> int:
        first, (height, width) = stack[0].parts, self._block
        ranges = np.tile(_EMPTY_RANGE, first.scale_bits.shape)
        run = (1, LONG_RUN if self._format.block == "line" else SEGMENT)

        def over_values(stage: int) -> None:
            for parts, dense, _, draws in stack:
                for row, column, piece in pieces(self._isa, dense):
                    launch = self._plan(stage, piece.shape, run, (row, column), ranges)
                    launch(
                        (piece, ABSENT, *_from(draws, row, column)), self._stored(parts), records
                    )

        over_values(MEASURE)
        unit = (height, min(width * SEGMENT, first.shape[1]))
        choose = self._plan(CHOOSE, first.shape, unit, ranges=ranges)
        flags = choose((ABSENT, ABSENT), self._stored(first), records)
        if self._choice.searches:
            scorer = StackScorer(
                self._isa,
                stack,
                self._choice._replace(flat=False, rounding="nearest"),
                self._constants,
            )
            with np.errstate(all="ignore"):
                search_scales(*ends_of(ranges), first, self._rule, scorer)
        over_values(ENCODE)
        return flags
