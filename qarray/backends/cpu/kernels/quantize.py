"""Quantize: measure each block's range, choose its scale, and encode.

A unit is a tile of the input. When it holds whole blocks, the three stages run back to back and
the input is read from memory once. Blocks too large for that take a launch per stage, and their
ranges meet in a shared grid.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import floats
from ..choose import Choice, Chooser
from ..decode import Grids, LineScales, grain_blocks
from ..emitter import CACHE_LINE, Emitter, Matrix, PaddedSink, PaddedSource
from ..encode import pack_step
from ..floats import EXPONENT_MASK, STORAGE, order_key
from ..formats import GRAINS, SEGMENT, STEP, Format
from ..vectors import F32, I8, I32, Pointer, Value, Variable, interleave, width_of

MEASURE, CHOOSE, ENCODE, FIND_GLOBAL = 1, 2, 4, 8
FUSED = MEASURE | CHOOSE | ENCODE
EMPTY_RANGE = (2**31 - 1, -(2**31))  # order keys that any value replaces
UNIT_BLOCKS = SEGMENT + GRAINS[0]  # the most blocks in a unit, with room for whole vectors
READ_AHEAD = 4096

_EXTREMES = (Value.min, Value.max)


def _load(g: Emitter, source: Pointer, dtype: str) -> Value:
    return floats.widen(g.isa, source.load(g.lanes), dtype)


def _prefetch(source: Pointer, values: int, ahead: Value | int) -> None:
    for offset in range(0, values * width_of(source.item) // 8, CACHE_LINE):
        (source.view(I8) + ahead + offset).prefetch(level=2)


def _fold(vectors: list[Value], extreme: Callable[[Value, Value], Value]) -> Value:
    """Reduce each of a square's rows to one lane, in order, with a few shuffles per row."""
    lanes = len(vectors)
    for run in 1, 2:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [extreme(interleave(a, b, 0, run), interleave(a, b, 1, run)) for a, b in pairs]
    even, odd = ([8 * (i // 4) + skip + i % 4 for i in range(lanes)] for skip in (0, 4))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [extreme(a.shuffle(even, b), a.shuffle(odd, b)) for a, b in pairs]
    return vectors[0]


def _merge_shared(g: Emitter, targets: list[Pointer], least: Value, most: Value) -> None:
    with g.when(least < targets[0].load_atomic()):
        targets[0].atomic("min", least)
    with g.when(most > targets[1].load_atomic()):
        targets[1].atomic("max", most)


class Ranges:
    """The order keys of the least and greatest value of each block in a unit."""

    def __init__(self, g: Emitter, format: Format, dtype: str, block: Value) -> None:
        self._g, self._format, self._dtype, self._block = g, format, dtype, block
        self.keys = [g.buffer(I32, UNIT_BLOCKS) for _ in _EXTREMES]

    def clear(self, blocks: Value) -> None:
        with self._g.loop(0, blocks, self._g.lanes) as at:
            for keys, empty in zip(self.keys, EMPTY_RANGE, strict=True):
                (keys + at).store(self._g.vector(empty, I32))

    def _merge(self, at: Value | int, found: list[Value]) -> None:
        for keys, extreme, new in zip(self.keys, _EXTREMES, found, strict=True):
            (keys + at).store(extreme((keys + at).load(new.lanes), new))

    def _of_run(self, source: Pointer, count: int) -> list[Value]:
        """Lane-wise extremes of `count` values."""
        g = self._g
        loaded = (_load(g, source + at, self._dtype) for at in range(0, count, g.lanes))
        keys = [order_key(vector.view(I32)) for vector in loaded]
        least = most = keys[0]
        for key in keys[1:]:
            least, most = least.min(key), most.max(key)
        return [least, most]

    def measure(self, values: Pointer, start: Value, count: Value, first_block: Value) -> None:
        """Take in at most a segment of a row, which starts at position `start` of its line."""
        g, format, grain = self._g, self._format, self._format.grain
        run = STEP if format.block == "line" else max(grain, g.lanes)
        source = PaddedSource(g, values, count, run, repeat_last=True)
        if format.block == "line":
            found = [Variable(g.vector(empty, I32)) for empty in EMPTY_RANGE]
            with g.loop(0, count, run) as at:
                _prefetch(values + at, run, READ_AHEAD)
                least, most = self._of_run(source.at(at), run)
                found[0].value, found[1].value = found[0].value.min(least), found[1].value.max(most)
            self._merge(0, [v.value.reduce(e) for v, e in zip(found, _EXTREMES, strict=True)])
            return

        per_grain = [g.buffer(I32, UNIT_BLOCKS) for _ in _EXTREMES]
        squares = [g.buffer(I32, g.lanes**2) for _ in _EXTREMES]
        grains = count.ceil_div(grain)
        with g.pieces(0, grains, g.lanes) as (first, present):
            if grain == 1:
                folded = self._of_run(source.at(first), run)
            else:
                with g.loop(0, present) as i:
                    at = (first + i) * grain
                    _prefetch(values + at, run, READ_AHEAD)
                    for square, keys in zip(squares, self._of_run(source.at(at), run), strict=True):
                        (square + i * g.lanes).store(keys)
                folded = [
                    _fold([(square + i * g.lanes).load(g.lanes) for i in range(g.lanes)], extreme)
                    for square, extreme in zip(squares, _EXTREMES, strict=True)
                ]
            if format.block == "grain":
                self._merge(start // grain - first_block + first, folded)
            else:
                for buffer, keys in zip(per_grain, folded, strict=True):
                    (buffer + first).store(keys)
        if format.block == "other":
            with grain_blocks(g, grain, self._block, start, grains) as (at, block):
                self._merge(block - first_block, [buffer[at] for buffer in per_grain])

    def at(self, block: Value) -> list[Value]:
        return [order_key((keys + block).load(self._g.lanes)).view(F32) for keys in self.keys]


def quantize(
    g: Emitter,
    x: Matrix,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    constants: Pointer,
    shared_ranges: Matrix,
    tensor_range: Pointer,
    stages: Value,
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

    A unit lies inside one row of blocks. `shared_ranges` has a pair of keys for each block.
    """
    chooser = Chooser(g, format, choice, constants, table)
    with g.when(stages & FIND_GLOBAL > 0):  # every thread stores the same value
        ends = [order_key(tensor_range.view(I32)[i]).view(F32).splat(g.lanes) for i in (0, 1)]
        global_scale.view(F32).store(chooser.global_scale(*ends).lane(0))
    outer = global_scale.view(F32).load()
    ranges = Ranges(g, format, dtype, block_columns)
    line_scales = LineScales(g, format, Grids(scales, affine, outer, block_rows, block_columns))
    flags, across, item = (
        Variable(g.vector(0, I32)),
        x.columns.ceil_div(unit_columns),
        STORAGE[dtype],
    )
    block = {"grain": g.index(format.grain), "line": g.index(2**62)}.get(
        format.block, block_columns
    )

    with g.units() as unit:
        top, left = unit // across * unit_rows, unit % across * unit_columns
        bottom, right = (top + unit_rows).min(x.rows), (left + unit_columns).min(x.columns)
        grid_row, first = (row_origin + top) // block_rows, (column_origin + left) // block
        blocks = (column_origin + right - 1) // block - first + 1
        shared = shared_ranges.row(grid_row, I32) + 2 * first

        with g.when(stages & MEASURE > 0):
            ranges.clear(blocks)
            with g.loop(top, bottom) as row, g.pieces(left, right, SEGMENT) as (start, count):
                ranges.measure(x.row(row, item) + start, column_origin + start, count, first)
            with g.when(stages & CHOOSE < 1), g.loop(0, blocks) as at:
                targets = [shared + 2 * at, shared + 2 * at + 1]
                _merge_shared(g, targets, ranges.keys[0][at], ranges.keys[1][at])

        with g.when(stages & CHOOSE > 0):
            with g.when(stages & MEASURE < 1), g.loop(0, blocks) as at:
                for end, keys in enumerate(ranges.keys):
                    (keys + at).store(shared[2 * at + end])
            with g.loop(0, blocks, g.lanes) as at:
                least, most = ranges.at(at)
                flags.value |= chooser.choose(
                    least, most, outer,
                    scales.row(grid_row, format.scale_item) + first + at,
                    affine.row(grid_row, format.affine_item) + first + at,
                    blocks - at,
                )  # fmt: skip

        with g.when(stages & ENCODE > 0):
            # Measuring waits for memory and encoding for the divider, so fetch the next unit now.
            ahead = ((right - left) * (width_of(item) // 8)).min(16 * READ_AHEAD)
            ahead = (stages & MEASURE > 0).select(ahead + READ_AHEAD, READ_AHEAD)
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
                    _prefetch(values + at, STEP, ahead)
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
    g: Emitter, x: Matrix, tensor_range: Pointer, unit_columns: Value, *, dtype: str
) -> None:
    """Merge the order keys of the least and greatest finite value. A unit is part of a row."""
    found = [Variable(g.vector(empty, I32)) for empty in EMPTY_RANGE]
    across = x.columns.ceil_div(unit_columns)
    with g.units() as unit:
        left = unit % across * unit_columns
        values, count = (
            x.row(unit // across, STORAGE[dtype]) + left,
            (x.columns - left).min(unit_columns),
        )
        source = PaddedSource(g, values, count, STEP, repeat_last=True)
        with g.loop(0, count, STEP) as at:
            _prefetch(values + at, STEP, READ_AHEAD)
            for i in range(0, STEP, g.lanes):
                bits = _load(g, source.at(at) + i, dtype).view(I32)
                finite = bits & EXPONENT_MASK < EXPONENT_MASK
                for keys, extreme in zip(found, _EXTREMES, strict=True):
                    keys.value = finite.select(extreme(keys.value, order_key(bits)), keys.value)
    least, most = (v.value.reduce(e) for v, e in zip(found, _EXTREMES, strict=True))
    _merge_shared(g, [tensor_range.view(I32), tensor_range.view(I32) + 1], least, most)
