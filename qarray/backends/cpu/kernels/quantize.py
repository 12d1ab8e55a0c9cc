"""Quantize: measure each block's range, choose its scale, and encode.

A unit is a tile of the input. When it holds whole blocks, the three stages run back to back and
the input is read from memory once. Blocks too large for that take a launch per stage, and their
ranges meet in a shared grid.
"""

from __future__ import annotations

from typing import Any

from ..codec import floats
from ..codec.decode import Grids, LineScales
from ..codec.encode import pack_step
from ..codec.floats import EXPONENT_MASK, STORAGE, order_key
from ..codec.formats import SEGMENT, STEP, Format
from ..jit.emitter import Emitter, Matrix, PaddedSink, PaddedSource
from ..jit.vectors import F32, I32, Pointer, Value, Variable, width_of
from ..scales.choose import Choice, Chooser
from ..scales.ranges import EMPTY_RANGE, EXTREMES, Ranges, merge_shared
from ..scales.scoring import Tile
from ..scales.search import Search

MEASURE, CHOOSE, ENCODE, FIND_GLOBAL = 1, 2, 4, 8
FUSED = MEASURE | CHOOSE | ENCODE
READ_AHEAD, ROWS_AHEAD = 4096, 3


def _load(g: Emitter, source: Pointer, dtype: str) -> Value:
    return floats.widen(g.isa, source.load(g.lanes), dtype)


def quantize(
    g: Emitter,
    x: Matrix,
    tensor_range: Pointer,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    constants: Pointer,
    shared_ranges: Matrix,
    candidates: Matrix,
    importance: Matrix,
    stages: Value,
    rows: Value,
    columns: Value,
    row_origin: Value,
    column_origin: Value,
    block_rows: Value,
    block_columns: Value,
    unit_rows: Value,
    unit_columns: Value,
    *,
    format: Format,
    choice: Choice,
    dtype: str,
) -> Value:
    """`x` is the piece at the given origin of the matrix that the other arrays describe.

    `rows` and `columns` are its shape, or see a contiguous matrix as one long row.

    A unit lies inside one row of blocks. `shared_ranges` has a pair of keys for each block.
    A search needs whole blocks in each unit, and `importance` has the shape of `x`.
    """
    chooser = Chooser(g, format, choice, constants, table)
    with g.when(stages & FIND_GLOBAL > 0):  # every thread stores the same value
        ends = [order_key(tensor_range.view(I32)[i]).view(F32).splat(g.lanes) for i in (0, 1)]
        global_scale.view(F32).store(chooser.global_scale(*ends).lane(0))
    outer = global_scale.view(F32).load()
    ranges = Ranges(g, format, block_columns, dtype, choice.peak_only)
    grids = Grids(scales, affine, outer, block_rows, block_columns)
    line_scales = LineScales(g, format, grids)
    flags, item = Variable(g.vector(0, I32)), STORAGE[dtype]
    across = columns.ceil_div(unit_columns)
    # Dividing by a constant is a shift.
    block: Any = {"grain": format.grain, "line": 2**62, "other": block_columns}[format.block]

    with g.units() as unit:
        top, left = unit // across * unit_rows, unit % across * unit_columns
        bottom, right = (top + unit_rows).min(rows), (left + unit_columns).min(columns)
        grid_row, first = (row_origin + top) // block_rows, (column_origin + left) // block
        blocks = (column_origin + right - 1) // block - first + 1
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

        with g.when(stages & CHOOSE > 0):
            with g.when(stages & MEASURE < 1):
                ranges.fetch(shared, blocks)
            with g.loop(0, blocks, g.lanes) as at:
                least, most = ranges.at(at)
                flags.value |= chooser.choose(
                    least, most, outer,
                    scales.row(grid_row, format.scale_item) + first + at,
                    affine.row(grid_row, format.affine_item) + first + at,
                    blocks - at,
                )  # fmt: skip

        if choice.searches:
            weights, edges = importance if choice.weighted else None, (top, bottom, left, right)
            tile = Tile(x, dtype, weights, *edges, column_origin, grid_row, first, blocks)
            Search(g, format, chooser, grids, ranges, tile, choice.flat).run(candidates)

        with g.when(stages & ENCODE > 0):
            # Measuring waits for memory and encoding for the divider, so fetch the next unit now.
            ahead = ((right - left) * (width_of(item) // 8)).min(16 * READ_AHEAD)
            ahead = (stages & MEASURE > 0).select(ahead + READ_AHEAD, READ_AHEAD)
            ahead = tall.select(x.row_stride * ROWS_AHEAD, ahead)
            with g.loop(top, bottom) as row, g.pieces(left, right, SEGMENT) as (start, count):
                position, bits = column_origin + start, format.bits
                line_scales.load(grid_row, position, count)
                values = x.row(row, item) + start
                line = words.row(row_origin + row, I32) + position // STEP * bits
                length = (count * bits).ceil_div(32)
                source, sink = (
                    PaddedSource(g, values, count, STEP),
                    PaddedSink(g, line, length, bits),
                )
                with g.loop(0, count.ceil_div(STEP)) as step:
                    at = step * STEP
                    g.prefetch(values + at, STEP, ahead)
                    fields = [
                        chooser.encoder.fields(
                            _load(g, source.at(at) + i, dtype), line_scales.at(at, i)
                        )
                        for i in range(0, STEP, g.lanes)
                    ]
                    sink.at(step * bits).store(pack_step(fields, bits))
                sink.finish()
                used = (count * bits % 32).to(I32)
                with g.when(used > 0):
                    (line + (length - 1)).store(line[length - 1] & ((used.like(1) << used) - 1))
    return flags.value.reduce(Value.__or__)


def finite_range(
    g: Emitter, x: Matrix, tensor_range: Pointer, columns: Value, unit_columns: Value, *, dtype: str
) -> None:
    """Merge the order keys of the least and greatest finite value. A unit is part of a row."""
    found = [Variable(g.vector(empty, I32)) for empty in EMPTY_RANGE]
    across = columns.ceil_div(unit_columns)
    with g.units() as unit:
        left = unit % across * unit_columns
        values = x.row(unit // across, STORAGE[dtype]) + left
        count = (columns - left).min(unit_columns)
        source = PaddedSource(g, values, count, STEP, repeat_last=True)
        with g.loop(0, count, STEP) as at:
            g.prefetch(values + at, STEP, READ_AHEAD)
            for i in range(0, STEP, g.lanes):
                bits = _load(g, source.at(at) + i, dtype).view(I32)
                finite = bits & EXPONENT_MASK < EXPONENT_MASK
                for keys, extreme in zip(found, EXTREMES, strict=True):
                    keys.value = finite.select(extreme(keys.value, order_key(bits)), keys.value)
    least, most = (v.value.reduce(e) for v, e in zip(found, EXTREMES, strict=True))
    merge_shared(g, tensor_range.view(I32), [least, most])
