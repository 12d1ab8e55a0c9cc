"""Weighted sums over each block of a tile, under the scales that are stored for it now."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..codec import floats
from ..codec.decode import Grids, LineScales, Scaling, widen_affine, widen_scale
from ..codec.formats import SEGMENT, Format
from ..jit.emitter import Emitter, Matrix, PaddedSource
from ..jit.vectors import F32, I32, Pointer, Value, Variable, transpose
from .choose import Chooser
from .reduction import PerBlock

# From values, the table values that they encode to, and their scaling, to what is summed.
Terms = Callable[[Value, Value, Scaling], list[Value]]


class Tile(NamedTuple):
    """A unit: its values and their weights, its edges among them, and its blocks in the grid."""

    x: Matrix
    dtype: str
    importance: Matrix | None
    top: Value
    bottom: Value
    left: Value
    right: Value
    column_origin: Value
    grid_row: Value
    first_block: Value
    blocks: Value


class SumsByRow:
    """For any block: walk the tile's rows, and fold each vector into its block."""

    def __init__(
        self, g: Emitter, format: Format, chooser: Chooser, grids: Grids, tile: Tile
    ) -> None:
        self._g, self._format, self._chooser = g, format, chooser
        self._grids, self._tile = grids, tile

    def _reader(
        self, row: Value, start: Value, count: Value, step: int
    ) -> Callable[[Value, int], tuple[Value, Value]]:
        """A function from an offset in whole steps, and one more, to values and their weights."""
        g, tile = self._g, self._tile
        row_values = tile.x.row(row, floats.STORAGE[tile.dtype]) + start
        values = PaddedSource(g, row_values, count, step, repeat_last=True)
        weights = tile.importance and PaddedSource(
            g, tile.importance.row(row, F32) + start, count, step
        )

        def read(at: Value, extra: int) -> tuple[Value, Value]:
            x = floats.widen(g.isa, (values.at(at) + extra).load(g.lanes), tile.dtype)
            if weights:
                return x, (weights.at(at) + extra).load(g.lanes)
            present = g.vector(range(extra, extra + g.lanes), I32) < (count - at).to(I32)
            return x, present.select(g.vector(1), 0)

        return read

    def _terms(self, terms: Terms, x: Value, scaling: Scaling) -> list[Value]:
        return terms(
            x, self._chooser.elements.of_fields(self._chooser.encoder.fields(x, scaling)), scaling
        )

    def of(self, count: int, terms: Terms) -> list[Pointer]:
        """`count` buffers, with a sum for each block."""
        g, format, tile = self._g, self._format, self._tile
        sums = PerBlock(
            g, format, self._grids.block_columns, [(Value.__add__, g.vector(0))] * count
        )
        scales = LineScales(g, format, self._grids)
        sums.clear(tile.blocks)
        with g.loop(tile.top, tile.bottom) as row:
            with g.pieces(tile.left, tile.right, SEGMENT) as (start, length):
                scales.load(tile.grid_row, tile.column_origin + start, length)
                read = self._reader(row, start, length, sums.run)

                def weighted(at: Value, extra: int) -> list[Value]:
                    x, weights = read(at, extra)
                    return [term * weights for term in self._terms(terms, x, scales.at(at, extra))]

                sums.take(weighted, tile.column_origin + start, length, tile.first_block)
        return sums.results


class SumsByLane(SumsByRow):
    """For short blocks of one row: transpose the tile once, so that each lane sums one block."""

    def __init__(
        self, g: Emitter, format: Format, chooser: Chooser, grids: Grids, tile: Tile
    ) -> None:
        super().__init__(g, format, chooser, grids, tile)
        lanes, grain = g.lanes, format.grain
        plain, self._columns = g.buffer(F32, 2 * SEGMENT), g.buffer(F32, 2 * SEGMENT)
        read = self._reader(tile.top, tile.left, tile.right - tile.left, grain)
        with g.loop(0, tile.blocks * grain, grain) as at:
            for extra in range(0, grain, lanes):
                for half, vector in enumerate(read(at, extra)):
                    (plain + half * SEGMENT + at + extra).store(vector)
        with g.loop(0, 2 * SEGMENT, SEGMENT) as base, g.loop(0, tile.blocks, lanes) as block:
            with g.loop(0, grain, lanes) as at:
                rows = [(block + i).min(tile.blocks - 1) * grain for i in range(lanes)]
                square = transpose([(plain + base + row + at).load(lanes) for row in rows])
                for i, vector in enumerate(square):
                    (self._columns + base + block * grain + (at + i) * lanes).store(vector)

    def of(self, count: int, terms: Terms) -> list[Pointer]:
        g, format, tile, grids = self._g, self._format, self._tile, self._grids
        results, lanes = [g.buffer(F32, SEGMENT // format.grain) for _ in range(count)], g.lanes
        with g.loop(0, tile.blocks, lanes) as block:
            first, present = tile.first_block + block, tile.blocks - block
            bits = g.load_first(grids.scales.row(tile.grid_row, format.scale_item) + first, present)
            scaling = Scaling(widen_scale(g, bits, format, grids.global_scale), None)
            if format.affine:
                bits = g.load_first(
                    grids.affine.row(tile.grid_row, format.affine_item) + first, present
                )
                scaling = Scaling(scaling.scale, widen_affine(g, bits, format))
            sums = [Variable(g.vector(0)) for _ in results]
            with g.loop(block * format.grain, (block + lanes) * format.grain, 2 * lanes) as at:
                for values in self._columns + at, self._columns + at + lanes:
                    weights = (values + SEGMENT).load(lanes)
                    for total, term in zip(
                        sums, self._terms(terms, values.load(lanes), scaling), strict=True
                    ):
                        total.value = term.multiply_add(weights, total.value)
            for result, total in zip(results, sums, strict=True):
                (result + block).store(total.value)
        return results
