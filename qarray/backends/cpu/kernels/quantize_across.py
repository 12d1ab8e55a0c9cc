"""Quantizing lines that run across memory, as those along axis 0 do.

A unit is a band of lines. It is transposed into the thread's second cache, and the ordinary kernel
quantizes it from there.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from ..codec.stored import Stored
from ..jit.emitter import CACHE_LINE, Emitter, Matrix, Tensor, array_at, bundle_of
from ..jit.vectors import I8, Integer, Value
from .quantize import Tiling

BAND_BYTES = 2 << 20  # the most, with padding


class Bands(NamedTuple, Generic[Integer]):
    lines: Integer
    length: Integer
    itemsize: Integer
    stages: Integer
    transpose: Integer  # the kernels' addresses
    quantize: Integer


def quantize_across(
    g: Emitter, x: Matrix, out: Stored, records: Matrix, constants: Tensor, bands: Bands[Value]
) -> None:
    staged, scratch = g.buffer(I8, BAND_BYTES), g.buffer(I8, 3 << 19)
    size, down = bands.itemsize, x.rows.ceil_div(bands.lines)
    stride = bands.length * size + CACHE_LINE  # not a power of two, or lines would share cache sets
    with g.units() as unit:
        row, column = unit % down * bands.lines, unit // down * bands.length
        rows, columns = (x.rows - row).min(bands.lines), (x.columns - column).min(bands.length)
        start = x.data + row * size + column * x.column_stride
        source = array_at(g, start, columns, rows, x.column_stride, size)
        band, zero = array_at(g, staged, rows, columns, stride, size), g.index(0)
        g.call_kernel(bands.transpose, [source, band], zero, columns.ceil_div(g.lanes), scratch)
        tiling = Tiling(rows, columns, row, column, g.index(1), bands.length, bands.stages)
        arrays = [bundle_of(g, [band, band]), out.handle, records.handle, records.handle]
        g.report(
            g.call_kernel(bands.quantize, [*arrays, constants.handle, *tiling], zero, rows, scratch)
        )
