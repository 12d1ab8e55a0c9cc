"""Roundings other than to nearest: the reference's `encode_by_neighbours` and `noise.uniform`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._common import UINT32, Array
from ...._parts import Parts, as_lines
from ...._scheme.noise import FIRST_MIX, NOISE_BITS, SECOND_MIX, SPREAD, Noise
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F32, F64, I32, Pointer, Value, Variable
from .decode import Elements, Scaling
from .encode import Encoder, quotient
from .floats import EXPONENT_MASK, FloatFields, sign_of
from .formats import Format

# Offsets in a call's table, in 32-bit words: two keys, each rank's level, and its gap to the
# next for each unit of noise.
LEVELS, GAPS, TABLE_WORDS = 2, 258, 514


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
        with np.errstate(over="ignore"):
            table[GAPS:][: len(levels) - 1] = np.diff(levels.astype(np.float32)) * 2.0**-NOISE_BITS
        return cls(as_lines(places, noise.axis), table)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


class Stochastic:
    def __init__(
        self, g: Emitter, format: Format, nearest: Encoder, places: Matrix, table: Pointer
    ) -> None:
        self._format, self._nearest, self._places = format, nearest, places
        self._keys, table = table.view(I32).load(2), table.view(F32)
        self._step = places.column_stride.to(I32) * _signed(SPREAD)
        self._lanes = g.vector(range(g.lanes), I32) * self._step + self._keys.lane(0)
        if format.kind == "codebook":
            self._levels = g.isa.lookup(table + LEVELS, 2**format.bits)
            self._gaps = g.isa.lookup(table + GAPS, 2**format.bits)

    def _noise(self, row: Value, column: Value) -> Value:
        """For a vector of values from this place on."""
        first = self._places.row(row, I32).address.to(I32) * _signed(SPREAD)
        state = self._lanes + (first + column.to(I32) * self._step)
        state = (state ^ state >> 16) * _signed(FIRST_MIX)
        state = (state ^ state >> 13 ^ self._keys.lane(1)) * _signed(SECOND_MIX)
        return state >> 32 - NOISE_BITS

    def fields(self, values: Value, scaling: Scaling, row: Value, column: Value) -> Value:
        format, nearest, noise = self._format, self._nearest, self._noise(row, column)
        wanted, point = _wanted(format, values, scaling)
        if format.kind != "codebook":
            return _stepped(format, nearest, wanted, point, noise)
        rank = nearest.rank(wanted)
        rank = (wanted < self._levels(rank)).select(rank - 1, rank).max(0)
        past = nearest.clipped(wanted) - self._levels(rank)
        return nearest.of_rank((noise.to(F32) * self._gaps(rank) < past).select(rank + 1, rank))


class Directed(NamedTuple):
    """Ties away from zero if `away`, or else every value toward it."""

    format: Format
    nearest: Encoder
    elements: Elements
    away: bool

    def fields(self, values: Value, scaling: Scaling, *at: Value) -> Value:
        format, nearest = self.format, self.nearest
        wanted, point = _wanted(format, values, scaling)
        if format.kind == "codebook":
            return self._of_codebook(nearest.clipped(wanted))
        bias = wanted.view(I32).like(self.away << NOISE_BITS - 1)
        if format.kind in ("int", "uint"):  # which are not stepped by their magnitudes
            bias = (wanted < 0).select(2**NOISE_BITS - 1 - bias, bias)
        return _stepped(format, nearest, wanted, point, bias)

    def _of_codebook(self, wanted: Value) -> Value:
        def level(rank: Value) -> Value:
            return self.elements.of_fields(self.nearest.of_rank(rank))

        rank = self.nearest.rank(wanted)
        rank = (wanted < level(rank)).select(rank - 1, rank)
        between = wanted > level(rank)
        middle = (level(rank).to(F64) + level(rank + between.to(I32)).to(F64)) * 0.5
        if self.away:
            rises = (middle < wanted.to(F64)) | (middle.equals(wanted.to(F64)) & (middle > 0))
        else:
            rises = (middle < 0) | (middle.equals(0) & (wanted > 0))
        return self.nearest.of_rank(rank + (rises & between).to(I32))


def _wanted(format: Format, values: Value, scaling: Scaling) -> tuple[Value, Value | None]:
    """The quotients, and any zero points."""
    if format.affine == "offset":
        assert scaling.affine is not None
        return quotient(values - scaling.affine, scaling.scale), None
    return quotient(values, scaling.scale), scaling.affine


def _stepped(
    format: Format, nearest: Encoder, wanted: Value, point: Value | None, bias: Value
) -> Value:
    """Add `bias`, in steps of 2^-`NOISE_BITS`, to an integer or a float's magnitude, and floor."""
    if format.kind in ("int", "uint"):
        fixed = (nearest.clipped(wanted, point) * 2.0**NOISE_BITS).to(I32)
        steps = (fixed + bias).shift_signed(NOISE_BITS)
        return steps if point is None else steps + point.to(I32)
    # A code is its exponent's first one, plus the magnitude in steps of that exponent.
    bits, mantissa, least_exponent, largest = FloatFields.of(format.kind)
    size, floor = abs(wanted).min(largest), (127 + least_exponent) << 23
    exponent = (size.view(I32) & EXPONENT_MASK).max(floor) - floor
    per_step = ((254 + mantissa + NOISE_BITS << 23) - floor - exponent).view(F32)
    steps = ((size * per_step).to(I32) + bias) >> NOISE_BITS
    return steps + (exponent >> 23 - mantissa) | sign_of(wanted, bits)


def kept_finite(
    g: Emitter,
    format: Format,
    nearest: Encoder,
    elements: Elements,
    fields: Value,
    values: Value,
    scaling: Scaling,
    limit: Value,
) -> Value:
    """`fields`, but the nearest code wherever one would decode to `limit` or more."""
    kept = Variable(fields)
    # Only scales near the top of the range need the real test.
    with g.when((~nearest.surely_within(scaling, limit)).any()):
        finite = abs(scaling.apply(elements.of_fields(fields), format)) < limit
        kept.value = finite.select(fields, nearest.fields(values, scaling))
    return kept.value
