"""Weighted sums over each block of a patch, under the scales that are stored for it now."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..codec import floats
from ..codec.decode import LineScales, Scaling
from ..codec.encode import quotient
from ..codec.formats import SEGMENT, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter, Matrix, PaddedSource
from ..jit.vectors import F32, I32, Pointer, Value, Variable, transpose
from .choose import Chooser
from .outer import Blocks, OuterTerms
from .reduction import PerBlock

MOMENTS = 5  # the fields of the reference's `Moments`

# From values, the table values that they encode to, and their scaling, to what is summed.
Terms = Callable[[Format, Value, Value, Scaling], list[Value]]


class Patch(NamedTuple):
    """A unit: its values and their weights, its edges among them, and its blocks in the grid."""

    x: Matrix
    dtype: str
    importance: Matrix | None
    top: Value
    bottom: Value
    left: Value
    right: Value
    row_origin: Value
    column_origin: Value
    grid_row: Value
    first_block: Value
    blocks: Value

    @property
    def line_blocks(self) -> Blocks:
        return Blocks(self.row_origin + self.top, self.first_block, self.blocks)


def normalizer(scale: Value) -> Value:
    """A power of two near `1 / scale`, or 1 for zero. It keeps squared errors within float32."""
    exponent = (scale.view(I32) & floats.EXPONENT_MASK).min(0x7E800000)
    return scale.equals(0).select(1, (0x7F000000 - exponent).view(F32))


def squared_error(format: Format, x: Value, value: Value, scaling: Scaling) -> list[Value]:
    """In units of the scale's `normalizer`."""
    error = (x - scaling.apply(value, format)) * normalizer(scaling.scale)
    return [error * error]


def moments(format: Format, x: Value, value: Value, scaling: Scaling) -> list[Value]:
    """The terms of the reference's `Moments`, with the target in units of the `normalizer`."""
    target = x - scaling.apply(value, format) if format.affine else x
    target *= normalizer(scaling.scale)
    if format.affine == "zero_point":
        assert scaling.affine is not None
        value -= scaling.affine
    return [target * value, value * value, target, value, value.like(1)]


def sign_moments(format: Format, x: Value, value: Value, scaling: Scaling) -> list[Value]:
    return moments(format, x, (x < 0).select(x.like(-1), 1), scaling)


# How many terms each kind of sum has, and what they are.
SUMS: dict[str, tuple[int, Terms]] = {
    "errors": (1, squared_error),
    "moments": (MOMENTS, moments),
    "signs": (MOMENTS, sign_moments),
}


class SumsByRow:
    """For any block: walk the patch's rows, and fold each vector into its block."""

    def __init__(
        self, g: Emitter, format: Format, chooser: Chooser, stored: Stored, patch: Patch
    ) -> None:
        self._g, self._format, self._chooser = g, format, chooser
        self._stored, self._patch = stored, patch

    def _reader(
        self, row: Value, start: Value, count: Value, step: int
    ) -> Callable[[Value, int], tuple[Value, Value]]:
        """A function from an offset in whole steps, and one more, to values and their weights."""
        g, patch = self._g, self._patch
        row_values = patch.x.row(row, floats.STORAGE[patch.dtype]) + start
        values = PaddedSource(g, row_values, count, step, repeat_last=True)
        weights = patch.importance and PaddedSource(
            g, patch.importance.row(row, F32) + start, count, step
        )

        def read(at: Value, extra: int) -> tuple[Value, Value]:
            x = floats.widen(g.isa, (values.at(at) + extra).load(g.lanes), patch.dtype)
            if weights:
                return x, (weights.at(at) + extra).load(g.lanes)
            present = g.vector(range(extra, extra + g.lanes), I32) < (count - at).to(I32)
            return x, present.select(g.vector(1), 0)

        return read

    def _terms(self, terms: Terms, x: Value, scaling: Scaling) -> list[Value]:
        value = self._chooser.elements.of_fields(self._chooser.encoder.fields(x, scaling))
        return terms(self._format, x, value, scaling)

    def of(self, count: int, terms: Terms) -> list[Pointer]:
        """A buffer for each of the first `count` terms, with a sum for each block."""
        g, format, patch = self._g, self._format, self._patch
        sums = PerBlock(
            g, format, self._stored.block_columns, [(Value.__add__, g.vector(0))] * count
        )
        scales = LineScales(g, format, self._stored)
        sums.clear(patch.blocks)
        with g.loop(patch.top, patch.bottom) as row:
            with g.pieces(patch.left, patch.right, SEGMENT) as (start, length):
                scales.load(patch.row_origin + row, patch.column_origin + start, length)
                read = self._reader(row, start, length, sums.run)

                def weighted(at: Value, extra: int) -> list[Value]:
                    x, weights = read(at, extra)
                    found = self._terms(terms, x, scales.at(at, extra))
                    return [term * weights for term in found[:count]]

                sums.take(weighted, patch.column_origin + start, length, patch.first_block)
        return sums.results


class SumsByLane(SumsByRow):
    """For short blocks of one row: transpose the patch once, so that each lane sums one block."""

    def __init__(
        self,
        g: Emitter,
        format: Format,
        chooser: Chooser,
        stored: Stored,
        patch: Patch,
        outer: OuterTerms,
    ) -> None:
        super().__init__(g, format, chooser, stored, patch)
        self._outer = outer
        lanes, grain = g.lanes, format.grain
        plain, self._columns = g.buffer(F32, 2 * SEGMENT), g.buffer(F32, 2 * SEGMENT)
        read = self._reader(patch.top, patch.left, patch.right - patch.left, grain)
        with g.loop(0, patch.blocks * grain, grain) as at:
            for extra in range(0, grain, lanes):
                for half, vector in enumerate(read(at, extra)):
                    (plain + half * SEGMENT + at + extra).store(vector)
        with g.loop(0, 2 * SEGMENT, SEGMENT) as base, g.loop(0, patch.blocks, lanes) as block:
            with g.loop(0, grain, lanes) as at:
                rows = [(block + i).min(patch.blocks - 1) * grain for i in range(lanes)]
                square = transpose([(plain + base + row + at).load(lanes) for row in rows])
                for i, vector in enumerate(square):
                    (self._columns + base + block * grain + (at + i) * lanes).store(vector)

    def _nearest(self, scaling: Scaling) -> Callable[[Value], Value]:
        """Table values by a reciprocal, which differs from dividing only where codes tie."""
        chooser, unit = self._chooser, normalizer(scaling.scale)
        reciprocal = quotient(unit.like(1), scaling.scale * unit)  # finite even for a subnormal
        offset = scaling.affine if self._format.affine == "offset" else None
        plain = Scaling(unit.like(1), scaling.affine if offset is None else None)

        def nearest(x: Value) -> Value:
            steps = (x if offset is None else x - offset) * unit * reciprocal
            return chooser.elements.of_fields(chooser.encoder.fields(steps, plain))

        return nearest

    def of(self, count: int, terms: Terms) -> list[Pointer]:
        g, format, patch, stored = self._g, self._format, self._patch, self._stored
        results, lanes = [g.buffer(F32, SEGMENT // format.grain) for _ in range(count)], g.lanes
        grids = [(stored.scales, format.scale_item), (stored.affine, format.affine_item)]
        lines = [grid.row(patch.grid_row, item) + patch.first_block for grid, item in grids]
        with g.loop(0, patch.blocks, lanes) as block:
            bits = g.load_first(lines[0] + block, patch.blocks - block)
            affine = g.load_first(lines[1] + block, patch.blocks - block) if format.affine else None
            scaling = self._chooser.scaling_of(bits, affine, self._outer.at(block))
            sums, nearest = [Variable(g.vector(0)) for _ in results], self._nearest(scaling)
            with g.loop(block * format.grain, (block + lanes) * format.grain, 2 * lanes) as at:
                for values in self._columns + at, self._columns + at + lanes:
                    x, weights = values.load(lanes), (values + SEGMENT).load(lanes)
                    for total, term in zip(
                        sums, terms(format, x, nearest(x), scaling), strict=False
                    ):
                        total.value = term.multiply_add(weights, total.value)
            for result, total in zip(results, sums, strict=True):
                (result + block).store(total.value)
        return results
