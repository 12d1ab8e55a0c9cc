"""Stochastic rounding. It follows the reference's `encode_stochastically` and `noise.uniform`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._common import UINT32, Array
from ...._parts import Parts, as_lines
from ...._scheme.noise import FIRST_MIX, SECOND_MIX, SPREAD, Noise
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F32, I32, Pointer, Value
from .decode import Scaling
from .encode import Encoder, quotient
from .floats import EXPONENT_MASK, FloatFields
from .formats import Format

# Offsets in a call's table, in 32-bit words: two keys, then each rank's level, and the next one's.
LEVELS, NEXT_LEVELS, TABLE_WORDS = 2, 258, 514


class Draws(NamedTuple):
    """A call's noise, as its kernels take it.

    `places` has a byte for each value, in the caller's C order, and is never touched. So however it
    is cut and transposed along with the values, a value's index is its byte's address less a base,
    which is folded into the first key.
    """

    places: Array
    table: Array

    @classmethod
    def of(cls, noise: Noise, out: Parts) -> Draws:
        *others, length = out.shape
        places = np.empty((*others[: noise.axis], length, *others[noise.axis :]), np.uint8)
        table, levels = np.zeros(TABLE_WORDS, np.float32), out.element.levels
        table.view(UINT32)[:2] = (
            (noise.keys[0] - places.ctypes.data * SPREAD) % 2**32,
            noise.keys[1],
        )
        table[LEVELS:][: len(levels)] = levels
        table[NEXT_LEVELS:][: len(levels)] = *levels[1:], levels[-1]
        return cls(as_lines(places, noise.axis), table)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


class StochasticEncoder:
    def __init__(
        self, g: Emitter, format: Format, nearest: Encoder, places: Matrix, table: Pointer
    ) -> None:
        self._g, self._format, self._nearest, self._places = g, format, nearest, places
        self._keys, table = table.view(I32).load(2), table.view(F32)
        self._step = places.column_stride.to(I32) * _signed(SPREAD)
        self._lanes = g.vector(range(g.lanes), I32) * self._step + self._keys.lane(0)
        if format.kind == "codebook":
            self._levels = g.isa.lookup(table + LEVELS, 2**format.bits)
            self._next_levels = g.isa.lookup(table + NEXT_LEVELS, 2**format.bits)

    def noise(self, row: Value, column: Value) -> Value:
        """For a vector of values from this place on."""
        first = self._places.row(row, I32).address.to(I32) * _signed(SPREAD)
        state = self._lanes + (first + column.to(I32) * self._step)
        state = (state ^ state >> 16) * _signed(FIRST_MIX)
        state = (state ^ state >> 13 ^ self._keys.lane(1)) * _signed(SECOND_MIX)
        return (state >> 8).to(F32) * 2.0**-24

    def fields(self, values: Value, scaling: Scaling, noise: Value, limit: Value) -> Value:
        format, nearest = self._format, self._nearest
        point = scaling.affine if format.affine == "zero_point" else None
        if format.affine == "offset":
            assert scaling.affine is not None
            values -= scaling.affine
        wanted = nearest.clipped(quotient(values, scaling.scale), point)

        def finite(level: Value) -> Value:
            return abs(scaling.apply(level if point is None else level + point, format)) < limit

        if format.kind == "codebook":
            closest = nearest.rank(wanted)
            rank = closest - (wanted < self._levels(closest)).to(I32)
            below, above = self._levels(rank), self._next_levels(rank)
            rises = noise * (above - below) < wanted - below
            usable = finite(rises.select(above, below))
            return nearest.of_rank(usable.select(rank + rises.to(I32), closest))
        if format.kind in ("int", "uint"):
            level = _either(wanted, noise)
            return nearest.of_clipped(finite(level).select(level, wanted), point)
        fields, bits = FloatFields.of(format.kind), wanted.view(I32)
        gap = (bits & EXPONENT_MASK).max((127 + fields.least_exponent) << 23) - (
            fields.mantissa << 23
        )
        level = _either(wanted * ((254 << 23) - gap).view(F32), noise) * gap.view(F32)
        level = (level.view(I32) | bits & -(2**31)).view(F32)
        return nearest.nearest(finite(level).select(level, wanted))


def _either(steps: Value, noise: Value) -> Value:
    """The integer below or above."""
    below = steps.floor()
    return (noise < steps - below).select(below + 1.0, below)
