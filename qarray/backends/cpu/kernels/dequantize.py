"""Dequantize. A unit is one segment of one row."""

from __future__ import annotations

from ..codec import floats
from ..codec.decode import Grids, Lines
from ..codec.floats import STORAGE
from ..codec.formats import SEGMENT, STEP, Format
from ..jit.emitter import CACHE_LINE, Emitter, Matrix, PaddedSink
from ..jit.vectors import F32, I8, Pointer, Value, width_of

WRITE_AHEAD = 2048


def dequantize(
    g: Emitter,
    out: Matrix,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    block_rows: Value,
    block_columns: Value,
    row_origin: Value,
    column_origin: Value,
    *,
    format: Format,
    dtype: str,
) -> None:
    """`out` is the piece at the given origin of the matrix that the other arrays describe."""
    grids = Grids(scales, affine, global_scale.view(F32).load(), block_rows, block_columns)
    lines, item = Lines(g, format, words, grids, table), STORAGE[dtype]
    across = out.columns.ceil_div(SEGMENT)
    with g.units() as unit:
        row, start = unit // across, unit % across * SEGMENT
        count, target = (out.columns - start).min(SEGMENT), out.row(row, item) + start
        sink = PaddedSink(g, target, count, STEP)
        with lines.steps(row_origin + row, column_origin + start, count) as (at, vectors):
            for offset in range(0, STEP * width_of(item) // 8, CACHE_LINE):
                ((target + at).view(I8) + WRITE_AHEAD + offset).prefetch(write=True)
            for i, vector in enumerate(vectors):
                (sink.at(at) + i * g.lanes).store(floats.narrow(g.isa, vector, dtype))
        sink.finish()
