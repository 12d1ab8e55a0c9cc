"""From values to words."""

from __future__ import annotations

from ..jit.emitter import Emitter
from ..jit.isa import Lookup
from ..jit.vectors import F32, I8, I16, I32, I64, Pointer, Value, join
from . import floats
from .decode import Scaling
from .formats import (
    CELL_COUNT,
    CELLS,
    ROUNDER,
    SORTED_CODES,
    STEP,
    THRESHOLDS,
    Format,
    search_levels,
)


def quotient(values: Value, scale: Value) -> Value:
    """Zero under a zero or NaN scale."""
    return (abs(scale) > 0).select(values / scale, 0)


def _rank_by_tree(g: Emitter, table: Pointer, bits: int) -> Lookup:
    (_, fan), *deeper = search_levels(bits)
    root = [table[THRESHOLDS + branch] for branch in range(1, fan)]
    levels = [
        [g.isa.lookup(table + THRESHOLDS + branch * nodes, nodes) for branch in range(1, fan)]
        for nodes, fan in deeper
    ]

    def rank_of(values: Value) -> Value:
        rank = sum(((values > threshold).to(I32) for threshold in root), g.vector(0, I32))
        for level in levels:
            passed = [(values > thresholds(rank)).to(I32) for thresholds in level]
            rank = sum(passed, rank * (len(level) + 1))
        return rank

    return rank_of


def _rank_by_cell(g: Emitter, table: Pointer) -> Lookup:
    thresholds, ranks = (g.isa.lookup(table + CELLS + at, CELL_COUNT) for at in (0, CELL_COUNT))
    stretch, shift, first, last = (table[CELLS + 2 * CELL_COUNT + i] for i in range(4))

    def rank_of(values: Value) -> Value:
        cell = (values.max(first).min(last) * stretch + shift).view(I32)
        return ranks(cell).view(I32) + (values > thresholds(cell)).to(I32)

    return rank_of


class Encoder:
    """The nearest code to each value."""

    def __init__(
        self, g: Emitter, format: Format, table: Pointer, bottom: Value, top: Value
    ) -> None:
        self._format, self._bottom, self._top = format, bottom, top
        if format.kind == "codebook":
            table, by_cell = table.view(F32), format.celled and g.isa.permute_size >= CELL_COUNT
            self.rank = _rank_by_cell(g, table) if by_cell else _rank_by_tree(g, table, format.bits)
            self._code_of_rank = g.isa.lookup(table + SORTED_CODES, 2**format.bits)

    def fields(self, values: Value, scaling: Scaling) -> Value:
        """Codes in the low bits of int32 lanes, with junk above them."""
        if scaling.affine is None:
            return self.nearest(quotient(values, scaling.scale))
        if self._format.affine == "offset":
            return self.nearest(quotient(values - scaling.affine, scaling.scale))
        point = scaling.affine
        return self.of_clipped(self.clipped(quotient(values, scaling.scale), point), point)

    def clipped(self, quotients: Value, point: Value | None = None) -> Value:
        """To the table's range, less any zero point."""
        if point is None:
            return quotients.max(self._bottom).min(self._top)
        return quotients.max(self._bottom - point).min(self._top - point)

    @staticmethod
    def of_clipped(quotients: Value, point: Value | None = None) -> Value:
        """The nearest integer codes."""
        return (quotients + ROUNDER if point is None else quotients + ROUNDER + point).view(I32)

    def surely_within(self, scaling: Scaling, limit: Value) -> Value:
        """Where every code decodes below `limit`, with room to spare."""
        bound = abs(scaling.scale) * (abs(self._top) + abs(self._bottom))
        if self._format.affine == "offset":
            assert scaling.affine is not None
            bound += abs(scaling.affine)
        return bound * 2.0 < limit

    def nearest(self, quotients: Value) -> Value:
        kind = self._format.kind
        if kind in ("int", "uint"):
            return self.of_clipped(self.clipped(quotients))
        if kind != "codebook":
            return floats.encode_saturating(quotients, kind)
        return self.of_rank(self.rank(quotients))

    def of_rank(self, rank: Value) -> Value:
        return rank if self._format.ordered else self._code_of_rank(rank).view(I32)


def pack_step(fields: list[Value], bits: int) -> Value:
    """The `4 * bits` bytes of a step's codes, by merging neighbours until they fill bytes."""
    packed, used = join(fields).to(I8), bits
    if bits == 8:
        return packed
    packed &= 2**bits - 1
    for item in I16, I32, I64:
        pairs, half = packed.view(item), item.width // 2
        packed = (pairs & (2**half - 1)) | (pairs >> half << used)
        used *= 2
        if used % 8 == 0:
            break
    size = item.width // 8
    return packed.view(I8).shuffle(at + i for at in range(0, STEP, size) for i in range(used // 8))
