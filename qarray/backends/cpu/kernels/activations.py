"""Packing the left operand for the matmul kernels. A unit is a row; padding is all zeros.

Floats are cut along K into chunks, so that a tile's rows are close together in memory:

    [ceil(K / CHUNK)][padded rows][CHUNK]

Integers are cut into runs that share both operands' scales. Each run of each row is a record of
its int8 values, the correction for the weights' bias, its scale, and for affine weights its sum:

    [ceil(K / INTEGER_CHUNK)][tiles][runs][tile rows][record]
"""

from __future__ import annotations

from typing import NamedTuple

from .. import floats
from ..decode import Grids, Lines, LineScales
from ..emitter import Emitter, Matrix, PaddedSource, aligned
from ..formats import SEGMENT, STEP, Format
from ..vectors import F32, I8, I16, I32, Index, Pointer, Value, join

CHUNK = 128
INTEGER_CHUNK = 512


def float_address(packed: Pointer, padded_rows: Index, row: Index, position: Value) -> Pointer:
    return (
        aligned(packed.view(F32))
        + (position // CHUNK * padded_rows + row) * CHUNK
        + position % CHUNK
    )


def _finish_row(
    g: Emitter,
    packed: Pointer,
    padded_rows: Value,
    row: Value,
    filled: Value,
    depth: Value,
    by_field: bool,
) -> None:
    """Zero a row from `filled` on. With `by_field`, order it as 4-bit fields come out of words."""
    lanes, end = g.lanes, depth.ceil_div(CHUNK) * CHUNK
    with g.loop(filled // lanes * lanes, end, lanes) as at:
        values = float_address(packed, padded_rows, row, at)
        kept = g.vector(range(lanes), I32) < (filled - at).max(0).to(I32)
        values.store(kept.select(values.load(lanes), 0))
    if by_field:
        with g.loop(0, end, 8 * lanes) as at:
            values = float_address(packed, padded_rows, row, at)
            vectors = [(values + i * lanes).load(lanes) for i in range(8)]
            for _ in range(3):
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [
                    a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs
                ]
            for i, vector in enumerate(vectors):
                (values + i * lanes).store(vector)


def pack_dense(
    g: Emitter, packed: Pointer, x: Matrix, padded_rows: Value, *, dtype: str, by_field: bool
) -> None:
    with g.units() as row:
        filled = (row < x.rows).select(x.columns, 0)
        source = PaddedSource(g, x.row(row, floats.STORAGE[dtype]), filled, STEP)
        with g.loop(0, filled, STEP) as at:
            for i in range(0, STEP, g.lanes):
                values = floats.widen(g.isa, (source.at(at) + i).load(g.lanes), dtype)
                (float_address(packed, padded_rows, row, at) + i).store(values)
        _finish_row(g, packed, padded_rows, row, filled, x.columns, by_field)


def pack_decoded(
    g: Emitter,
    packed: Pointer,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    block_rows: Value,
    block_columns: Value,
    depth: Value,
    padded_rows: Value,
    *,
    format: Format,
    by_field: bool,
) -> None:
    grids = Grids(scales, affine, global_scale.view(F32).load(), block_rows, block_columns)
    lines = Lines(g, format, words, grids, table)
    with g.units() as row:
        filled = (row < words.rows).select(depth, 0)
        with g.pieces(0, filled, SEGMENT) as (start, count):
            with lines.steps(row, start, count) as (at, vectors):
                for i, vector in enumerate(vectors):
                    (float_address(packed, padded_rows, row, start + at) + i * g.lanes).store(
                        vector
                    )
        _finish_row(g, packed, padded_rows, row, filled, depth, by_field)


class Records(NamedTuple):
    """The shape of packed integer activations."""

    run: int  # values in a record
    rows: int  # in a tile
    with_sum: bool

    @property
    def size(self) -> int:
        return self.run + (12 if self.with_sum else 8)

    @property
    def tile_size(self) -> int:
        """The bytes of one tile's chunk."""
        return INTEGER_CHUNK // self.run * self.rows * self.size

    def tile(self, packed: Pointer, padded_rows: Value, row: Value, position: Value) -> Pointer:
        """The records of the tile that holds `row`, from the run at `position` on."""
        tile = position // INTEGER_CHUNK * (padded_rows // self.rows) + row // self.rows
        run = position % INTEGER_CHUNK // self.run
        return aligned(packed) + tile * self.tile_size + run * (self.rows * self.size)

    def correction(self, record: Pointer) -> Pointer:
        return (record + self.run).view(I32)

    def scale(self, record: Pointer) -> Pointer:
        return (record + self.run + 4).view(F32)

    def sum(self, record: Pointer) -> Pointer:
        return (record + self.run + 8).view(F32)


def _int8_step(g: Emitter, words: Pointer, bits: int, table: Pointer) -> Value:
    if bits == 8:
        return words.view(I8).load(STEP)
    pairs = words.view(I8).load(STEP // 2).to(I16)
    codes = ((pairs | pairs << 4) & 0x0F0F).view(I8)
    size = 4 * g.lanes
    vectors = codes.split(size) if size <= STEP else [join([codes] * (size // STEP))]
    return join([g.isa.lookup_bytes(table.load(16), v) for v in vectors]).shuffle(range(STEP))


def _store_record(
    g: Emitter, records: Records, record: Pointer, values: Value, scale: Value, bias: Value
) -> None:
    record.store(values)
    pairs = values.view(I16)
    halves = (pairs << 8).shift_signed(8) + pairs.shift_signed(8)
    while halves.lanes > 2:  # what each 16-bit half of a lane will have summed
        low, high = halves.split(halves.lanes // 2)
        halves = low + high
    total = (halves.lane(0) + halves.lane(1)).to(I32, signed=True)
    if g.isa.narrow_sums:
        records.correction(record).store(halves * (0 - bias).to(I16))
    else:
        records.correction(record).store(total * (0 - bias).to(I32))
    records.scale(record).store(scale)
    if records.with_sum:
        records.sum(record).store(total.to(F32))


def pack_integers(
    g: Emitter,
    packed: Pointer,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    block_rows: Value,
    block_columns: Value,
    depth: Value,
    padded_rows: Value,
    bias: Value,
    *,
    format: Format,
    records: Records,
    weight_bits: int,
    unit: float,
) -> None:
    """`table` holds a 4-bit element's int8 values. `unit` is folded into the scales."""
    grids = Grids(scales, affine, global_scale.view(F32).load(), block_rows, block_columns)
    line_scales, bits = LineScales(g, format, grids), format.bits
    # A word of 4-bit weights gives its even values, then its odd ones.
    order = [at + i for at in range(0, STEP, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    with g.units() as row, g.pieces(0, depth, SEGMENT) as (start, count):
        source_row = row.min(words.rows - 1)  # padding rows are computed, and never written out
        line_scales.load(source_row // block_rows, start, count)
        line = words.row(source_row, I32) + start // STEP * bits
        source = PaddedSource(g, line, (count * bits).ceil_div(32), bits)
        with g.pieces(0, count, STEP) as (at, present):
            values = _int8_step(g, source.at(at // STEP * bits), bits, table)
            values = (values.like(range(STEP)) < present.to(I8)).select(values, 0)
            if weight_bits == 4:
                values = values.shuffle(order)
            first = (
                records.tile(packed, padded_rows, row, start + at)
                + row % records.rows * records.size
            )
            for i, run in enumerate(values.split(records.run)):
                scale = line_scales.at(at, i * records.run).scale.lane(0) * unit
                _store_record(g, records, first + i * records.rows * records.size, run, scale, bias)
