"""Moving words and scales between the plain layout and panels.

A panel holds `P = isa.panel_width` lines side by side, so that a vector has one word from each
of several lines, and every lane sums its own output with no shuffling:

    plain:  [N][words]          panels:  [ceil(N / P)][words][P]
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from ..codec.decode import grain_blocks
from ..codec.quads import period_of, regrouped, ungrouped
from ..jit.emitter import Emitter, Matrix, PaddedSink
from ..jit.vectors import I8, I32, I64, Index, Pointer, Type, Value
from ..jit.vectors import transpose as transpose_square

_FILL_SCRATCH = 8192  # bytes; `_fill_panel` holds two squares and their addresses


def _fill_panel(
    g: Emitter,
    panel: Pointer,
    source: Matrix,
    first_line: Value,
    lines_per_row: Index,
    start: Value,
    count: Value,
) -> None:
    """Write `count` columns of a panel, from column `start` of `source` on.

    Line `i` is row `i // lines_per_row`. Lines past the last repeat it, and columns past the
    last are zero.
    """
    width, lanes, item = g.isa.panel_width, g.lanes, panel.item
    rows = g.buffer(I64, width)
    with grain_blocks(g, 1, g.index(lines_per_row), first_line, width) as (line, row):
        (rows + line).store((source.row(row.min(source.rows - 1), item) + start).address)
    sink, present = PaddedSink(g, panel, count * width, lanes * width), source.columns - start
    with g.loop(0, width, lanes) as line, g.loop(0, count, lanes) as column:
        starts = [Pointer.at(rows[line + i], item) + column for i in range(lanes)]
        for pointer in starts:
            (pointer.view(I8) + source.row_stride * lanes).prefetch(level=2)
        square = _load_square(g, starts, present - column)
        for i, vector in enumerate(transpose_square(square)):
            (sink.at(column * width) + line + i * width).store(vector.to(item))
    sink.finish()


def _load_square(g: Emitter, starts: list[Pointer], count: Value) -> list[Value]:
    """A vector from each start, of up to `count` items, as int32."""
    lanes, item = g.lanes, starts[0].item
    if g.isa.masks_cheaply:
        return [start.load_masked(lanes, count).to(I32) for start in starts]
    # Masked loads would be a branch per item, so a ragged square is copied first, in a loop.
    copy, addresses, ragged = g.buffer(item, lanes**2), g.buffer(I64, lanes), count < lanes
    with g.when(ragged):
        for i, start in enumerate(starts):
            (addresses + i).store(start.address)
        with g.loop(0, lanes) as row:
            (copy + row * lanes).store(Pointer.at(addresses[row], item).load_masked(lanes, count))
    sources = [(copy + i * lanes).if_else(ragged, start) for i, start in enumerate(starts)]
    return [source.load(lanes).to(I32) for source in sources]


def fill_panel(
    g: Emitter, source: Matrix, panel: Value, first_line: Value, lines_per_row: Value, *, width: int
) -> None:
    """`_fill_panel` for other kernels to call, so that it compiles once. A unit is a column."""
    target = Pointer.at(panel, ir.IntType(width))
    _fill_panel(g, target, source, first_line, lines_per_row, g.first, g.last - g.first)


def call_fill_panel(
    g: Emitter,
    kernel: Value,
    panel: Pointer,
    source: Matrix,
    first_line: Value,
    lines_per_row: Index,
    start: Value,
    count: Value,
) -> None:
    arguments = [source.handle, panel.address, first_line, g.index(lines_per_row)]
    g.call_kernel(kernel, arguments, start, start + count, g.buffer(I8, _FILL_SCRATCH))


def to_panels(g: Emitter, source: Matrix, panels: Matrix, *, width: int) -> None:
    """Shuffle a matrix of `width`-bit items. A unit is a panel, which is a row of `panels`."""
    lines, item = g.isa.panel_width, ir.IntType(width)
    with g.units() as panel:
        target = panels.row(panel, item)
        _fill_panel(g, target, source, panel * lines, 1, g.index(0), panels.columns // lines)


def transpose(g: Emitter, source: Matrix, target: Matrix, *, width: int, streams: str) -> None:
    """`target = source.T` for `width`-bit items. A unit is a vector's worth of source rows.

    It walks along the rows of the one that `streams` from memory; the other should be in a cache.
    """
    item: Type = ir.IntType(width)
    lanes, top = g.lanes, g.first * g.lanes
    bottom = (g.last * lanes).min(source.rows)
    loops: dict[str, Any] = {"source": (top, bottom, lanes), "target": (0, source.columns, lanes)}
    with g.loop(*loops.pop(streams)) as outer, g.loop(*loops.popitem()[1]) as inner:
        row, column = (outer, inner) if streams == "source" else (inner, outer)
        columns = (source.columns - column).min(lanes)
        starts = [source.row((row + i).min(bottom - 1), item) + column for i in range(lanes)]
        for start in starts:
            ahead = source.row_stride * lanes if streams == "source" else lanes * width // 4
            (start.view(I8) + ahead).prefetch(level=2)
        vectors = [v.to(item) for v in transpose_square(_load_square(g, starts, columns))]
        with g.branch(columns.min(bottom - row) >= lanes) as (whole, ragged):
            with whole:
                for i, vector in enumerate(vectors):
                    (target.row(column + i, item) + row).store(vector)
            with ragged:
                square = g.buffer(item, lanes**2)
                for i, vector in enumerate(vectors):
                    (square + i * lanes).store(vector)
                with g.loop(0, columns) as at:
                    vector = (square + at * lanes).load(lanes)
                    g.store_first(target.row(column + at, item) + row, vector, bottom - row)


def regroup(g: Emitter, panels: Matrix, *, bits: int, flip: int, inverse: bool) -> None:
    """Rearrange panels of words in place, as `quads` describes. A unit is a panel."""
    width, change = g.isa.panel_width, ungrouped if inverse else regrouped
    count = period_of(bits) * bits // 32
    with g.units() as panel, g.loop(0, panels.columns, count * width) as start:
        with g.loop(start, start + width, g.lanes) as at:
            places = [panels.row(panel, I32) + at + i * width for i in range(count)]
            words = [place.load(g.lanes) for place in places]
            for place, word in zip(places, change(words.__getitem__, bits, flip), strict=True):
                place.store(word)
