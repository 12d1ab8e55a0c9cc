"""Quantize: measure each block's range, choose its scale, and encode.

A unit is a patch of the input. When it holds whole blocks, the three stages run back to back and
the input is read from memory once. Blocks too large for that take a launch per stage, and their
ranges meet in a shared grid. Likewise, global blocks that no unit holds are measured beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from ..codec import floats
from ..codec.decode import LineScales, Scaling
from ..codec.encode import pack_step
from ..codec.floats import EXPONENT_MASK, STORAGE, order_key
from ..codec.formats import SEGMENT, STEP, Format
from ..codec.neighbours import Directed, Stochastic, kept_finite
from ..codec.stored import Stored
from ..jit.emitter import Bundle, Emitter, Matrix, PaddedSink, PaddedSource, data_of
from ..jit.vectors import F32, I32, Integer, Pointer, Value, Variable, width_of
from ..scales.choose import Choice, Chooser
from ..scales.outer import RECORD, OuterTerms
from ..scales.ranges import EMPTY_RANGE, EXTREMES, Ranges, merge_shared
from ..scales.scoring import SUMS, Patch, SumsByRow
from ..scales.search import Search

MEASURE, CHOOSE, ENCODE, FIND_GLOBAL, MEASURE_GLOBAL = 1, 2, 4, 8, 16
FUSED = MEASURE | CHOOSE | ENCODE
READ_AHEAD, ROWS_AHEAD = 4096, 3


def _load(g: Emitter, source: Pointer, dtype: str) -> Value:
    return floats.widen(g.isa, source.load(g.lanes), dtype)


class Source(Bundle):
    """The values, and their importance in the same shape if the search is weighted.

    Stochastic encoding also has the two arrays of `Draws`.
    """

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self.x, self.importance = Matrix(self.items[0]), Matrix(self.items[1])


class Tiling(NamedTuple, Generic[Integer]):
    """Where the source lies in the stored matrix, and its units. Each is in one row of blocks."""

    rows: Integer  # the source's shape, or a contiguous one's seen as one long row
    columns: Integer
    row_origin: Integer
    column_origin: Integer
    unit_rows: Integer
    unit_columns: Integer
    stages: Integer


def _patch(
    unit: Value, source: Source, out: Stored, tiling: Tiling[Value], format: Format, choice: Choice
) -> Patch:
    across = tiling.columns.ceil_div(tiling.unit_columns)
    top, left = unit // across * tiling.unit_rows, unit % across * tiling.unit_columns
    bottom = (top + tiling.unit_rows).min(tiling.rows)
    right = (left + tiling.unit_columns).min(tiling.columns)
    # Dividing by a constant is a shift.
    block: Any = {"grain": format.grain, "line": 2**62, "other": out.block_columns}[format.block]
    first = (tiling.column_origin + left) // block
    return Patch(
        source.x, choice.dtype, source.importance if choice.weighted else None,
        top, bottom, left, right, tiling.row_origin, tiling.column_origin,
        grid_row=(tiling.row_origin + top) // out.block_rows,
        first_block=first,
        blocks=(tiling.column_origin + right - 1) // block - first + 1,
    )  # fmt: skip


def quantize(
    g: Emitter,
    source: Source,
    out: Stored,
    records: Matrix,
    shared_ranges: Matrix,
    constants: Pointer,
    tiling: Tiling[Value],
    *,
    format: Format,
    choice: Choice,
) -> None:
    """`shared_ranges` has a pair of keys for each block. A search needs whole ones in each unit.

    `records` are those of the global blocks, filled here or by `finite_ranges`.
    """
    chooser, stages = Chooser(g, format, choice, constants, out.table), tiling.stages
    outer, chooses_globals = OuterTerms(g, format, out), stages & FIND_GLOBAL > 0
    outer.load_uniform(chooser, records, chooses_globals)
    ranges = Ranges(g, format, out.block_columns, choice.dtype, choice.peak_only)
    flags, x, item = Variable(g.vector(0, I32)), source.x, STORAGE[choice.dtype]

    with g.units() as unit:
        patch = _patch(unit, source, out, tiling, format, choice)
        *_, top, bottom, left, right, _, column_origin, grid_row, first, blocks = patch
        shared = shared_ranges.row(grid_row, I32) + 2 * first

        # A tall unit's rows are far apart, and too many for the second cache to keep.
        tall = bottom - top > 1

        with g.when(stages & MEASURE > 0):
            ranges.clear(blocks)
            ahead = tall.select(x.row_stride * ROWS_AHEAD, READ_AHEAD)
            with g.loop(top, bottom) as row, g.pieces(left, right, SEGMENT) as (start, count):
                ranges.measure(x.row(row, item) + start, column_origin + start, count, first, ahead)
            with g.when(stages & CHOOSE < 1):
                ranges.share(shared, blocks)

        if format.has_global_grid:
            with g.when(stages & MEASURE_GLOBAL > 0):
                _measure_globals(g, outer, records, patch, out.global_columns)

        with g.when(stages & CHOOSE > 0):
            with g.when(stages & MEASURE < 1):
                ranges.fetch(shared, blocks)
            outer.load(chooser, records, chooses_globals, patch.line_blocks)
            with g.loop(0, blocks, g.lanes) as at:
                least, most = ranges.at(at)
                found = chooser.choose(
                    least, most, outer.at(at),
                    out.scales.row(grid_row, format.scale_item) + first + at,
                    out.affine.row(grid_row, format.affine_item) + first + at,
                    blocks - at,
                )  # fmt: skip
                flags.value |= found
                if format.scale_type.integers:
                    outer.mark_spoiled(records, patch.line_blocks.row, first + at, found)

        if choice.searches:
            Search(g, format, chooser, out, ranges, patch, outer).run()

        with g.when(stages & ENCODE > 0):
            # Measuring waits for memory and encoding for the divider, so fetch the next unit now.
            ahead = ((right - left) * (width_of(item) // 8)).min(16 * READ_AHEAD)
            ahead = (stages & MEASURE > 0).select(ahead + READ_AHEAD, READ_AHEAD)
            ahead = tall.select(x.row_stride * ROWS_AHEAD, ahead)
            _encode(g, format, _fields_of(g, format, chooser, source), out, patch, ahead)
    g.report(flags.value.reduce(Value.__or__))


def _measure_globals(
    g: Emitter, outer: OuterTerms, records: Matrix, patch: Patch, width: Value
) -> None:
    """Fill the records of a unit that is whole global blocks of one row."""
    values, row = patch.x.row(patch.top, STORAGE[patch.dtype]), patch.line_blocks.row
    with g.pieces(patch.left, patch.right, width) as (start, count):
        found = [Variable(g.vector(empty, I32)) for empty in EMPTY_RANGE]
        _include_finite(g, found, values + start, count, patch.dtype)
        record = outer.record(records, row, (patch.column_origin + start) // width)
        for end, (keys, extreme) in enumerate(zip(found, EXTREMES, strict=True)):
            (record + end).store(keys.value.reduce(extreme))


Fields = Callable[[Value, Scaling, Value, Value], Value]  # (values, scaling, row, column)


def _fields_of(g: Emitter, format: Format, chooser: Chooser, source: Source) -> Fields:
    nearest, mode = chooser.encoder, chooser.choice.rounding
    if mode == "nearest":
        return lambda values, scaling, *_: nearest.fields(values, scaling)
    rounder: Directed | Stochastic
    if mode == "stochastic":
        rounder = Stochastic(g, format, nearest, Matrix(source.items[2]), data_of(source.items[3]))
    else:
        rounder = Directed(format, nearest, chooser.elements, away=mode == "away")

    def fields(values: Value, scaling: Scaling, *at: Value) -> Value:
        taken, limit = rounder.fields(values, scaling, *at), chooser.rule.value_limit
        return kept_finite(g, format, nearest, chooser.elements, taken, values, scaling, limit)

    return fields


def _encode(
    g: Emitter, format: Format, fields_of: Fields, out: Stored, patch: Patch, ahead: Value
) -> None:
    scales, bits = LineScales(g, format, out), format.bits
    with g.loop(patch.top, patch.bottom) as row:
        with g.pieces(patch.left, patch.right, SEGMENT) as (start, count):
            position, length = patch.column_origin + start, (count * bits).ceil_div(32)
            scales.load(patch.row_origin + row, position, count)
            values = patch.x.row(row, STORAGE[patch.dtype]) + start
            line = out.words.row(patch.row_origin + row, I32) + position // STEP * bits
            source, sink = PaddedSource(g, values, count, STEP), PaddedSink(g, line, length, bits)
            with g.loop(0, count.ceil_div(STEP)) as step:
                at = step * STEP
                g.prefetch(values + at, STEP, ahead)
                fields = [
                    fields_of(
                        _load(g, source.at(at) + i, patch.dtype),
                        scales.at(at, i),
                        row,
                        start + at + i,
                    )
                    for i in range(0, STEP, g.lanes)
                ]
                sink.at(step * bits).store(pack_step(fields, bits))
            sink.finish()
            used = (count * bits % 32).to(I32)
            with g.when(used > 0):
                (line + (length - 1)).store(line[length - 1] & ((used.like(1) << used) - 1))


def block_sums(
    g: Emitter,
    source: Source,
    out: Stored,
    sums: Matrix,
    constants: Pointer,
    tiling: Tiling[Value],
    *,
    format: Format,
    choice: Choice,
    summed: str,
) -> None:
    """A unit's share of its blocks' errors, or moments, as its row of `sums`: `[term][block]`."""
    chooser = Chooser(g, format, choice, constants, out.table)
    count, terms = SUMS[summed]
    with g.units() as unit:
        patch = _patch(unit, source, out, tiling, format, choice)
        for term, found in enumerate(SumsByRow(g, format, chooser, out, patch).of(count, terms)):
            with g.loop(0, patch.blocks) as at:
                (sums.row(unit, F32) + sums.columns // count * term + at).store(found[at])


class Cells(NamedTuple, Generic[Integer]):
    """The source's length and its units', where it lies in the matrix, and a global block."""

    columns: Integer
    unit_columns: Integer
    row_origin: Integer
    column_origin: Integer
    height: Integer
    width: Integer


def finite_ranges(
    g: Emitter, x: Matrix, records: Matrix, cells: Cells[Value], *, dtype: str
) -> None:
    """Merge each global block's least and greatest finite value. A unit is part of a row."""
    found = [Variable(g.vector(empty, I32)) for empty in EMPTY_RANGE]
    held = Variable(records.data.address)  # the record that `found` belongs to

    def flush() -> None:
        ends = [keys.value.reduce(extreme) for keys, extreme in zip(found, EXTREMES, strict=True)]
        merge_shared(g, Pointer.at(held.value, I32), ends)
        for keys, empty in zip(found, EMPTY_RANGE, strict=True):
            keys.value = g.vector(empty, I32)

    across = cells.columns.ceil_div(cells.unit_columns)
    with g.units() as unit:
        row, left = unit // across, cells.column_origin + unit % across * cells.unit_columns
        right = (left + cells.unit_columns).min(cells.column_origin + cells.columns)
        line = records.row(_divided(g, cells.row_origin + row, cells.height), I32)
        start, cell = Variable(left), Variable(_divided(g, left, cells.width))
        with g.repeat(lambda: start.value < right):
            record = (line + cell.value * RECORD).address
            with g.when(~record.equals(held.value)):
                flush()
                held.value = record
            cell.value += 1
            count = (cell.value * cells.width).min(right) - start.value
            values = x.row(row, STORAGE[dtype]) + (start.value - cells.column_origin)
            _include_finite(g, found, values, count, dtype)
            start.value += count
    flush()


def _divided(g: Emitter, position: Value, edge: Value) -> Value:
    """Without the slow instruction where one block is the whole axis."""
    cell = Variable(g.index(0))
    with g.when(position >= edge):
        cell.value = position // edge
    return cell.value


def _include_finite(
    g: Emitter, found: list[Variable], values: Pointer, count: Value, dtype: str
) -> None:
    source = PaddedSource(g, values, count, STEP, repeat_last=True)
    with g.loop(0, count, STEP) as at:
        g.prefetch(values + at, STEP, READ_AHEAD)
        for i in range(0, STEP, g.lanes):
            bits = _load(g, source.at(at) + i, dtype).view(I32)
            finite = bits & EXPONENT_MASK < EXPONENT_MASK
            for keys, extreme in zip(found, EXTREMES, strict=True):
                keys.value = finite.select(extreme(keys.value, order_key(bits)), keys.value)
