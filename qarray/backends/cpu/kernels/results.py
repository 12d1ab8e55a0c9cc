"""Writing float32 sums to a result of any strides and float type."""

from __future__ import annotations

from ...._scheme.rules import FLOAT32_MAX
from ..codec import floats
from ..jit.emitter import Bundle, Emitter, Matrix
from ..jit.vectors import I32, I64, Pointer, Value, width_of

RESULT_TYPES = ("float32", "float16", "bfloat16")


class Output(Bundle):
    """A matrix of results. If its rows lie anywhere, a second array, of stride 0, says where."""

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self._matrix, self._offsets = Matrix(self.items[0]), Matrix(self.items[1])
        self.rows, self.columns = self._matrix.rows, self._matrix.columns
        self.column_stride = self._matrix.column_stride

    def row(self, index: Value) -> Pointer:
        listed = self._offsets.row_stride.equals(0)
        offset = self._offsets.data.view(I64)[listed.select(index, 0)]
        return self._matrix.data + listed.select(offset, index * self._matrix.row_stride)


def write_results(
    g: Emitter, out: Output, out_type: Value, row: Value, column: Value, sums: Pointer, count: Value
) -> None:
    """Round up to `count` sums into one row. `out_type` indexes `RESULT_TYPES`.

    The kernel's flags say whether a sum was not finite.
    """
    count = count.min(out.columns - column)
    start = out.row(row) + column * out.column_stride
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
