"""Writing float32 sums to a result of any strides and float type."""

from __future__ import annotations

from ...._scheme.rules import FLOAT32_MAX
from ..codec import floats
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import I8, I32, Pointer, Value, width_of

RESULT_TYPES = ("float32", "float16", "bfloat16")


def write_results(
    g: Emitter, out: Matrix, out_type: Value, row: Value, column: Value, sums: Pointer, count: Value
) -> None:
    """Round up to `count` sums into one row. `out_type` indexes `RESULT_TYPES`.

    The kernel's flags say whether a sum was not finite.
    """
    count = count.min(out.columns - column)
    start = out.row(row, I8) + column * out.column_stride
    for index, name in enumerate(RESULT_TYPES):
        item = floats.STORAGE[name]
        with g.when(out_type.equals(index)), g.pieces(0, count, g.lanes) as (at, present):
            values = (sums + at).load(g.lanes)
            counted = g.vector(range(g.lanes), I32) < present.to(I32)
            g.report((counted & ~(abs(values) <= FLOAT32_MAX)).any())
            rounded = floats.narrow(g.isa, values, name)
            adjacent = out.column_stride.equals(width_of(item) // 8) & present.equals(g.lanes)
            with g.branch(adjacent) as (whole, apart):
                with whole:
                    (start.view(item) + at).store(rounded)
                with apart:
                    held = g.buffer(item, g.lanes)
                    held.store(rounded)
                    with g.loop(0, present) as i:
                        (start + (at + i) * out.column_stride).store(held[i])


def clear(g: Emitter, sums: Pointer, count: Value | int) -> None:
    with g.loop(0, count, g.lanes) as at:
        (sums + at).store(g.vector(0))
