"""From values to words."""

from __future__ import annotations

from . import floats
from .decode import Scaling
from .emitter import Emitter
from .formats import SORTED_CODES, STEP, THRESHOLDS, Format
from .vectors import F32, I8, I16, I32, I64, Pointer, Value, join

ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is left in the low bits


def quotient(values: Value, scale: Value) -> Value:
    """Zero under a zero or NaN scale."""
    return (abs(scale) > 0).select(values / scale, 0)


class Encoder:
    """The nearest code to each value."""

    def __init__(
        self, g: Emitter, format: Format, table: Pointer, bottom: Value, top: Value
    ) -> None:
        self._format, self._bottom, self._top = format, bottom, top
        if format.kind == "codebook":
            table, lookup = table.view(F32), g.isa.lookup
            self._middle = table[THRESHOLDS + 1]
            sizes = [2**level for level in range(1, format.bits)]
            self._levels = [lookup(table + THRESHOLDS + size, size) for size in sizes]
            self._code_of_rank = lookup(table + SORTED_CODES, 2**format.bits)

    def fields(self, values: Value, scaling: Scaling) -> Value:
        """Codes in the low bits of int32 lanes, with junk above them."""
        if scaling.affine is None:
            return self.nearest(quotient(values, scaling.scale))
        if self._format.affine == "offset":
            return self.nearest(quotient(values - scaling.affine, scaling.scale))
        point = scaling.affine
        clipped = quotient(values, scaling.scale).max(self._bottom - point).min(self._top - point)
        return (clipped + ROUNDER + point).view(I32)

    def nearest(self, quotients: Value) -> Value:
        kind = self._format.kind
        if kind in ("int", "uint"):
            return (quotients.max(self._bottom).min(self._top) + ROUNDER).view(I32)
        if kind != "codebook":
            return floats.encode_saturating(quotients, kind)
        rank = (quotients > self._middle).to(I32)
        for thresholds in self._levels:
            rank = rank + rank + (quotients > thresholds(rank)).to(I32)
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
