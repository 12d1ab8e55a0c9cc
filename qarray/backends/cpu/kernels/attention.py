"""Attention in one launch.

The queries of all the heads that share a matrix of keys are its rows, by query and then by head. A
unit is some of those rows by a piece of the positions. It decodes a chunk of keys and values at a
time, and keeps a running softmax. Whichever unit finishes last joins the pieces, in their order.

Each query is first shrunk by a power of two, so that no score can overflow. Only differences of
scores are stretched back.
"""

from __future__ import annotations

import math
import sys
from typing import Generic, NamedTuple

from ...._scheme.rules import FLOAT32_MAX
from ..codec import floats
from ..jit.emitter import Bundle, Emitter, Matrix, Tensor, aligned, data_of
from ..jit.vectors import F32, F64, I8, I32, I64, Integer, Pointer, Value, Variable, gather_lanes
from . import attention_tiles as tiles
from .attention_tiles import Sizes, Terms
from .places import MOST_AXES, ROW_AXIS, item_edges, matrix_at, start_of, stored_at, unravel
from .results import clear

MOST_ROWS, MOST_FLOATS = 256, 1 << 17  # of a unit; and of its queries, or its sums
HEAD_AXIS = ROW_AXIS + 1
_DECODER_SCRATCH = 1 << 17


class Variant(NamedTuple):
    """What changes the kernel's code."""

    sizes: Sizes
    dtype: str  # the queries'
    mask: str | None
    # For the keys and for the values: `places.varying_items`, or None if they are dense.
    varying: tuple[tuple[int, ...] | None, ...]


class Cut(NamedTuple, Generic[Integer]):
    """All that is known of a call before its length."""

    group: Integer  # heads that share keys
    unit_rows: Integer
    row_blocks: Integer
    causal: Integer
    key_decoder: Integer
    value_decoder: Integer


class Call(Bundle):
    """The rest. `shared` is int64: the length, the pieces, the scale's bits, and then zeros.

    The zeros count each row block's finished pieces, whose records are in `partials`.
    """

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self.query, self.mask, self.out = (Tensor(self.items[i]) for i in range(3))
        self.stacks = [self.items[3], self.items[4]]
        shared = data_of(self.items[5]).view(I64)
        self.length, self.pieces, self.scale = shared[0], shared[1], shared.view(F64)[2]
        self.finished, self.partials = shared + 3, aligned(data_of(self.items[6])).view(F32)


def _step(array: Tensor, axis: int) -> Value:
    return (array.extent(axis) > 1).select(array.stride(axis), 0)


class _Rows:
    """A unit's rows. Those that pad the last tile repeat the last real one."""

    def __init__(
        self,
        g: Emitter,
        variant: Variant,
        call: Call,
        cut: Cut[Value],
        place: Pointer,
        block: Value,
    ) -> None:
        self._g, self._variant, self._call, self._cut, self._place = g, variant, call, cut, place
        self._queries, self._first = call.out.extent(ROW_AXIS), block * cut.unit_rows
        self.count = (self._queries * cut.group - self._first).min(cut.unit_rows)
        self.padded = self.count.ceil_div(variant.sizes.rows) * variant.sizes.rows
        self.packed = g.buffer(F32, MOST_FLOATS)
        self._terms = Terms(*(g.buffer(item, 4 * MOST_ROWS) for item in (F32, I32, F32, F32)))
        self._masks, self._shrinks = g.buffer(I64, MOST_ROWS), g.buffer(F32, MOST_ROWS)

    def _query_of(self, row: Value) -> Value:
        return (self._first + row.min(self.count - 1)) // self._cut.group

    def in_array(self, array: Tensor, row: Value) -> Pointer:
        query, group = self._query_of(row), self._cut.group
        head = (self._place[HEAD_AXIS] - query) * group + self._first + row.min(self.count - 1)
        start = start_of(self._g, array, self._place, HEAD_AXIS + 1, None)
        return start + head * _step(array, HEAD_AXIS) + query * _step(array, ROW_AXIS)

    def limit(self, row: Value) -> Value:
        """How many positions a row sees."""
        hidden = (self._queries - 1 - self._query_of(row)) * self._cut.causal
        return (self._call.length - hidden).max(0)

    def terms(self, row: Value) -> Terms:
        """Of one row, or of the tile that starts there."""
        sizes = self._variant.sizes
        at = row // sizes.rows * sizes.period + row % sizes.rows
        return Terms(*(term + at for term in self._terms))

    def begin(self, row: Value, stop: Value) -> None:
        g, sizes = self._g, self._variant.sizes
        exponent = self._pack(row).min(126).to(I32)
        (self._shrinks + row).store((127 - exponent << 23).view(F32))
        stretch = (127 + exponent << 23).view(F32) * math.log2(math.e)
        starts = stretch, self.limit(row).min(stop).to(I32), stretch.like(-FLOAT32_MAX)
        for term, start in zip(self.terms(row), (*starts, stretch.like(0)), strict=True):
            with g.loop(0, sizes.period, sizes.rows) as at:
                (term + at).store(start)
        if self._variant.mask:
            (self._masks + row).store(self.in_array(self._call.mask, row).address)

    def _pack(self, row: Value) -> Value:
        """Store a query times the scale, over a power of two. Returns that power."""
        g, (sizes, dtype, *_) = self._g, self._variant
        source = self.in_array(self._call.query, row).view(floats.STORAGE[dtype])
        line = (
            g.buffer(F32, sizes.key_stride) if sizes.tall else self.packed + row * sizes.key_stride
        )
        size = Variable(g.vector(0, F64))
        with g.loop(0, sizes.key_stride, g.lanes) as at:
            values = floats.widen(g.isa, g.load_first(source + at, sizes.depth - at), dtype)
            (line + at).store(values)
            size.value += abs(values).to(F64)
        bound = (size.value.reduce(Value.__add__) * self._call.scale).view(I64) >> 52 & 0x7FF
        exponent = (bound - 1020).max(2).min(1000)  # which leaves magnitudes that sum to under 1/4
        factor = (1023 - exponent << 52).view(F64) * self._call.scale
        with g.loop(0, sizes.key_stride, g.lanes) as at:
            (line + at).store(((line + at).load(g.lanes).to(F64) * factor).to(F32))
        if sizes.tall:
            column = (
                self.packed + row // sizes.rows * sizes.rows * sizes.key_stride + row % sizes.rows
            )
            with g.loop(0, sizes.key_stride) as at:
                (column + at * sizes.rows).store(line[at])
        return exponent

    def add_mask(self, top: Value, start: Value, count: Value, scores: Pointer) -> None:
        g, kind, rows = self._g, self._variant.mask, self._variant.sizes.rows
        assert kind
        step, together = _step(self._call.mask, 1), min(rows, 4)
        with g.loop(0, rows, together) as first:
            lines = [Pointer.at((self._masks + top + first)[i]) for i in range(together)]
            shrinks = (self._shrinks + top + first).load(together)
            with g.loop(0, count) as at:
                items = [
                    (line + (start + at) * step).view(_MASK_ITEMS[kind]).load() for line in lines
                ]
                given, target = gather_lanes(items), scores + at * rows + first
                if kind == "bool":
                    target.store(given.equals(0).select(-math.inf, target.load(together)))
                else:
                    added = _mask_values(g, given, kind)
                    hidden = added.equals(-math.inf)
                    target.store(hidden.select(added, target.load(together) + added * shrinks))


_MASK_ITEMS = {**floats.STORAGE, "bool": I8, "float64": F64}


def _mask_values(g: Emitter, given: Value, kind: str) -> Value:
    if kind != "float64":
        return floats.widen(g.isa, given, kind)
    # A finite entry stays finite, as it would in the sum.
    finite = (given >= -sys.float_info.max) & (given <= sys.float_info.max)
    return finite.select(given.max(-FLOAT32_MAX).min(FLOAT32_MAX), given).to(F32)


def _join(
    g: Emitter,
    sizes: Sizes,
    records: Pointer,
    pieces: Value,
    stride: Value,
    stretch: Value,
    out: Pointer,
) -> None:
    """Write one row from its record in each piece."""
    peak, total = Variable(stretch.like(-FLOAT32_MAX)), Variable(stretch.like(0))
    ends = records + sizes.value_stride
    with g.loop(0, pieces * stride, stride) as piece:
        peak.value = ends[piece].max(peak.value)
    with g.loop(0, pieces * stride, stride) as piece:
        share = tiles.power_of_two((ends[piece] - peak.value) * stretch)
        (ends + piece).store(share)
        total.value += share * ends[piece + 1]
    with g.loop(0, sizes.width, g.lanes) as at:
        sums = Variable(g.vector(0))
        with g.loop(0, pieces * stride, stride) as piece:
            sums.value += (records + piece + at).load(g.lanes) * ends[piece]
        result = total.value.equals(0).select(0, sums.value / total.value)
        g.store_first(out.view(F32) + at, result, sizes.width - at)


def attend(
    g: Emitter, call: Call, axes: Matrix, edges: Matrix, cut: Cut[Value], *, variant: Variant
) -> None:
    """`axes` numbers the matrices of keys, and `edges` has the blocks of keys and of values."""
    sizes, place, scratch = (
        variant.sizes,
        g.buffer(I64, MOST_AXES + 1),
        g.buffer(I8, _DECODER_SCRATCH),
    )
    keys, values = (g.buffer(F32, sizes.chunk * n) for n in (sizes.key_stride, sizes.value_stride))
    scores, fade = g.buffer(F32, sizes.chunk * sizes.rows), g.buffer(F32, sizes.period)
    own_records, stride = g.buffer(F32, MOST_FLOATS), cut.unit_rows * sizes.record
    piece_length = call.length.ceil_div(call.pieces * sizes.chunk) * sizes.chunk
    # Weights are under 1 / length, so that no sum of values overflows.
    bias = ((call.length.to(F32).view(I32) >> 23) - 126).splat(g.lanes)
    clear(g, keys, sizes.chunk * sizes.key_stride)  # stale subnormals would be slow

    with g.units() as unit:
        task, first = unit // call.pieces, unit % call.pieces * piece_length
        unravel(g, task // cut.row_blocks, axes, g.index(0), axes.rows, place)
        rows = _Rows(g, variant, call, cut, place, task % cut.row_blocks)
        stop = (first + piece_length).min(rows.limit(rows.count))
        matrices = [
            matrix_at(g, Tensor(stack), place)
            if varying is None
            else stored_at(g, stack, place, item_edges(edges, operand), varying)
            for operand, (stack, varying) in enumerate(
                zip(call.stacks, variant.varying, strict=True)
            )
        ]
        joined = (call.partials + task * call.pieces * stride).if_else(call.pieces > 1, own_records)
        records = joined + unit % call.pieces * stride
        clear(g, records, rows.padded * sizes.record)
        with g.loop(0, rows.padded) as row:
            rows.begin(row, stop)

        with g.pieces(first, stop, sizes.chunk) as (start, decoded):
            decoders = cut.key_decoder, cut.value_decoder
            for decoder, buffer, matrix in zip(decoders, (keys, values), matrices, strict=True):
                g.call_kernel(decoder, [buffer.address, matrix], start, start + decoded, scratch)
            with g.loop(0, rows.padded, sizes.rows) as top:
                terms = rows.terms(top)
                count = (terms.limit[sizes.rows - 1].to(I64) - start).min(decoded)
                with g.when(count > 0):
                    tiles.score(g, sizes, rows.packed + top * sizes.key_stride, keys, count, scores)
                    if variant.mask:
                        rows.add_mask(top, start, count, scores)
                    with g.when(terms.limit[0].to(I64) < start + sizes.chunk):
                        tiles.hide_past_limits(g, sizes, terms, start, count, scores)
                    tiles.soften(g, sizes, terms, count, bias, scores, fade)
                    tiles.weigh(g, sizes, scores, fade, values, count, records + top * sizes.record)

        with g.loop(0, rows.padded, sizes.rows) as top:
            tiles.row_totals(g, sizes, rows.terms(top))
        with g.loop(0, rows.count) as row:
            ends, terms = records + row * sizes.record + sizes.value_stride, rows.terms(row)
            ends.store(terms.peak.load())
            (ends + 1).store(terms.total.load())
        last = Variable(call.pieces.equals(1))
        with g.when(call.pieces > 1):
            last.value = (call.finished + task).atomic("add", g.index(1)).equals(call.pieces - 1)
        with g.when(last.value), g.loop(0, rows.count) as row:
            stretch, out = rows.terms(row).stretch.load(), rows.in_array(call.out, row)
            _join(g, sizes, joined + row * sizes.record, call.pieces, stride, stretch, out)
