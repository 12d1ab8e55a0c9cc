"""Packing the left operand for the float kernels. A unit is a row; padding is all zeros.

Rows are cut along K into chunks, so that a tile's rows are close together in memory:

    [ceil(K / CHUNK)][padded rows][CHUNK]
"""

from __future__ import annotations

from ..codec import floats
from ..codec.decode import Lines
from ..codec.formats import SEGMENT, STEP, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter, Matrix, PaddedSource, aligned
from ..jit.vectors import F32, I32, Index, Pointer, Value

CHUNK = 128


def float_address(packed: Pointer, padded_rows: Index, row: Index, position: Value) -> Pointer:
    return (
        aligned(packed.view(F32))
        + (position // CHUNK * padded_rows + row) * CHUNK
        + position % CHUNK
    )


def padding_of(lanes: int, fields: int) -> int:
    """What a packed row's length is a multiple of."""
    return max(CHUNK, fields * lanes)


def _finish_row(
    g: Emitter,
    packed: Pointer,
    padded_rows: Value,
    row: Value,
    filled: Value,
    depth: Value,
    fields: int,
) -> None:
    """Zero a row from `filled` on. If words have several `fields`, order it as they come out."""
    lanes, whole = g.lanes, padding_of(g.lanes, fields)
    end = depth.ceil_div(whole) * whole
    with g.loop(filled // lanes * lanes, end, lanes) as at:
        values = float_address(packed, padded_rows, row, at)
        kept = g.vector(range(lanes), I32) < (filled - at).max(0).to(I32)
        values.store(kept.select(values.load(lanes), 0))
    if fields > 1:
        with g.loop(0, end, fields * lanes) as at:
            places = [
                float_address(packed, padded_rows, row, at + i * lanes) for i in range(fields)
            ]
            vectors = [place.load(lanes) for place in places]
            for _ in range(fields.bit_length() - 1):
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [
                    a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs
                ]
            for place, vector in zip(places, vectors, strict=True):
                place.store(vector)


def pack_dense(
    g: Emitter, packed: Pointer, x: Matrix, padded_rows: Value, *, dtype: str, fields: int
) -> None:
    with g.units() as row:
        filled = (row < x.rows).select(x.columns, 0)
        source = PaddedSource(g, x.row(row, floats.STORAGE[dtype]), filled, STEP)
        with g.loop(0, filled, STEP) as at:
            for i in range(0, STEP, g.lanes):
                values = floats.widen(g.isa, (source.at(at) + i).load(g.lanes), dtype)
                (float_address(packed, padded_rows, row, at) + i).store(values)
        _finish_row(g, packed, padded_rows, row, filled, x.columns, fields)


def pack_decoded(
    g: Emitter,
    packed: Pointer,
    stored: Stored,
    padded_rows: Value,
    *,
    format: Format,
    fields: int,
) -> None:
    lines = Lines(g, format, stored)
    with g.units() as row:
        filled = (row < stored.words.rows).select(stored.length, 0)
        with g.pieces(0, filled, SEGMENT) as (start, count):
            with lines.steps(row, start, count) as (at, vectors):
                for i, vector in enumerate(vectors):
                    (float_address(packed, padded_rows, row, start + at) + i * g.lanes).store(
                        vector
                    )
        _finish_row(g, packed, padded_rows, row, filled, stored.length, fields)
