"""Dequantize. A unit is one segment of one row."""

from __future__ import annotations

from ..codec import floats
from ..codec.decode import Lines
from ..codec.floats import STORAGE
from ..codec.formats import SEGMENT, STEP, Format
from ..codec.stored import Stored
from ..jit.emitter import CACHE_LINE, Emitter, Matrix, PaddedSink
from ..jit.vectors import I8, Value, width_of

WRITE_AHEAD = 2048


def dequantize(
    g: Emitter,
    out: Matrix,
    stored: Stored,
    row_origin: Value,
    column_origin: Value,
    *,
    format: Format,
    dtype: str,
) -> None:
    """`out` is the piece at the given origin of the matrix that is `stored`."""
    lines, item = Lines(g, format, stored), STORAGE[dtype]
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
