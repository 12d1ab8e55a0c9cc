"""Searching each block's scale, as the reference's `search_scales` defines it.

Each candidate is stored as if it were final, and scored by encoding and decoding the patch, which
is still in the cache. So what is scored is exactly what would be kept.
"""

from __future__ import annotations

import math

from ...._scheme.candidates import LEAST_VARIANCE, MARGIN, Anchor, Candidate
from ...._scheme.rules import FLOAT32_MAX
from ..codec.decode import Scaling, first_globals, widen_affine
from ..codec.formats import Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter
from ..jit.vectors import F32, I32, Pointer, Value, Variable
from .choose import Chooser
from .ranges import Ranges
from .reduction import UNIT_BLOCKS
from .scoring import MOMENTS, Patch, SumsByLane, SumsByRow, moments, normalizer, squared_error


class Search:
    def __init__(
        self,
        g: Emitter,
        format: Format,
        chooser: Chooser,
        out: Stored,
        ranges: Ranges,
        patch: Patch,
        flat: bool,
    ) -> None:
        self._g, self._format, self._chooser, self._ranges = g, format, chooser, ranges
        self._blocks, self._outer = (
            patch.blocks,
            [*first_globals(g, format, out, patch.row_origin + patch.top), g.vector(1)][0],
        )
        self._sum = (SumsByLane if flat else SumsByRow)(g, format, chooser, out, patch).of
        terms = [(out.scales, format.scale_item), (out.affine, format.affine_item)]
        self._stored = [
            grid.row(patch.grid_row, item) + patch.first_block
            for grid, item in terms[: 2 if format.affine else 1]
        ]
        self._best = [g.buffer(stored.item, UNIT_BLOCKS) for stored in self._stored]
        # The best error so far, and the normalizer of the peak rule's scale that it is counted in.
        self._best_error, self._unit = g.buffer(F32, UNIT_BLOCKS), g.buffer(F32, UNIT_BLOCKS)
        self._anchor = [g.buffer(F32, UNIT_BLOCKS) for _ in range(5)]  # the reference's `Range`

    def run(self) -> None:
        """Improve on the stored scales. The first round scores them."""
        g, chooser = self._g, self._chooser
        with g.loop(0, self._blocks, g.lanes) as at:
            low, high = chooser.bounds(*self._ranges.at(at))
            self._set_anchor(at, *chooser.demand(low, high), low, high)
        with g.loop(-1, chooser.candidate_count) as index:
            with g.when(index >= 0):
                candidate = chooser.candidates + index * len(Candidate._fields)
                moves = candidate[Candidate._fields.index("anchor")].to(I32)
                with g.when(moves > Anchor.STAYS):
                    self._move_anchor(moves)
                self._propose(candidate)
            (errors,) = self._sum(1, squared_error)
            with g.loop(0, self._blocks, g.lanes) as at:
                self._keep_better(at, (errors + at).load(g.lanes), index < 0)
        self._restore_best()

    def _set_anchor(self, at: Value, *anchor: Value) -> None:
        for buffer, field in zip(self._anchor, anchor, strict=True):
            (buffer + at).store(field if field.item == F32 else field.to(F32))

    def _anchor_at(self, at: Value) -> list[Value]:
        span, reach, flip, low, high = ((each + at).load(self._g.lanes) for each in self._anchor)
        return [span, reach, flip > 0, low, high]

    def _scaling(self, terms: list[Value]) -> Scaling:
        affine = widen_affine(self._g, terms[1], self._format, []) if self._format.affine else None
        return Scaling(self._chooser.scale_of(terms[0].to(I32), self._outer), affine)

    def _move_anchor(self, to: Value) -> None:
        g, affine, rule = self._g, self._format.affine, self._chooser.rule
        sums: list[Pointer] = []
        if affine or self._format.scale_type.fine:
            with g.when(to > Anchor.BEST):
                self._restore_best()
                sums = self._sum(MOMENTS if affine else 2, moments)
        with g.loop(0, self._blocks, g.lanes) as at:
            scale, term = self._scaling([(best + at).load(g.lanes) for best in self._best])
            point = term if term is not None and affine == "zero_point" else g.vector(0)
            offset = term if term is not None and affine == "offset" else g.vector(0)
            if sums:  # stale unless the move needs them
                found = [(total + at).load(g.lanes) for total in sums]
                slope, shift, mean = self._fit(found, scale, offset)
                fitted = scale + slope if affine else slope
                fitted = (abs(fitted) <= FLOAT32_MAX).select(fitted, 0)
                scale = to.equals(Anchor.FIT).select(fitted, scale)
                offset = to.equals(Anchor.FIT).select(offset + shift, offset)
            low, span = (rule.bottom - point) * scale + offset, abs(scale)
            moved = [span, g.vector(1), (scale < 0) & (not affine), low, low + span * rule.reach]
            if affine:
                *kept, low, high = self._anchor_at(at)
                half = high * 0.5 - low * 0.5
                centred = zip([*kept, mean - half, mean + half], moved, strict=True)
                moved = [to.equals(Anchor.MEAN).select(*pair) for pair in centred]
            self._set_anchor(at, *moved)

    def _fit(self, sums: list[Value], scale: Value, offset: Value) -> tuple[Value, Value, Value]:
        """The least-squares slope and shift of the target, and the block's mean if it is affine."""
        unit, zero = normalizer(scale), self._g.vector(0)
        if not self._format.affine:
            return sums[0] / sums[1] / unit, zero, zero
        products, squares, targets, values, weights = sums
        mean_value, mean_target = values / weights, targets / weights
        mean = mean_target / unit + mean_value * scale + offset
        if self._format.affine == "zero_point":
            return products / squares / unit, zero, mean
        variance = squares - values * mean_value
        slope = (products - values * mean_target) / variance
        slope = (variance > squares * LEAST_VARIANCE).select(slope, 0)
        return slope / unit, (mean_target - slope * mean_value) / unit, mean

    def _propose(self, candidate: Pointer) -> None:
        g, format, chooser, stored = self._g, self._format, self._chooser, self._format.scale_type
        factor, nudge, negate, inset = (candidate[i].splat(g.lanes) for i in range(4))
        with g.loop(0, self._blocks, g.lanes) as at:
            span, reach, flip, low, high = self._anchor_at(at)
            magnitude = chooser.round_scale(span * factor, reach, self._outer) + nudge.to(I32)
            magnitude = magnitude.max(stored.smallest_bits).min(stored.largest_bits)
            bits = (flip ^ (negate > 0)).select(magnitude | stored.sign_bit, magnitude)
            g.store_first(self._stored[0] + at, bits.to(format.scale_item), self._blocks - at)
            if format.affine:
                low += inset * high - inset * low
                terms, _ = chooser.fit_affine(low, high, chooser.scale_of(bits, self._outer))
                g.store_first(self._stored[1] + at, terms, self._blocks - at)

    def _keep_better(self, at: Value, error: Value, first_round: Value) -> None:
        g, chooser = self._g, self._chooser
        terms = [g.load_first(stored + at, self._blocks - at) for stored in self._stored]
        scaling, better = self._scaling(terms), Variable(g.vector(0) < 1)
        with g.branch(first_round) as (peak, candidate):
            with peak:  # a block whose scale is zero or NaN keeps it: nothing is less than NaN
                (self._unit + at).store(normalizer(scaling.scale))
                (self._best_error + at).store((abs(scaling.scale) > 0).select(error, math.nan))
            with candidate:
                ratio = (self._unit + at).load(g.lanes) / normalizer(scaling.scale)
                comparable, best = error * ratio * ratio, (self._best_error + at).load(g.lanes)
                low, high = chooser.bounds(*self._ranges.at(at))
                infinite = chooser.decodes_to_infinity(low, high, scaling)
                better.value = (comparable < best * MARGIN) & ~infinite
                (self._best_error + at).store(better.value.select(comparable, best))
        for kept, new in zip(self._best, terms, strict=True):
            (kept + at).store(better.value.select(new, (kept + at).load(g.lanes)))

    def _restore_best(self) -> None:
        g = self._g
        with g.loop(0, self._blocks, g.lanes) as at:
            for stored, kept in zip(self._stored, self._best, strict=True):
                g.store_first(stored + at, (kept + at).load(g.lanes), self._blocks - at)
