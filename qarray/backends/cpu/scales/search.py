"""Searching each block's scale, as the reference's `search_scales` defines it.

Each candidate is stored as if it were final, and scored by encoding and decoding the patch, which
is still in the cache. So what is scored is exactly what would be kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ...._scheme.candidates import LEAST_VARIANCE, MARGIN, Anchor, Candidate
from ...._scheme.rules import FLOAT32_MAX
from ..codec.decode import Scaling
from ..codec.formats import Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter
from ..jit.vectors import F32, I32, Pointer, Value, Variable
from .choose import Chooser
from .outer import OuterTerms
from .ranges import Ranges
from .reduction import UNIT_BLOCKS, Combine
from .scoring import (
    MOMENTS,
    Patch,
    SumsByLane,
    SumsByRow,
    moments,
    normalizer,
    sign_moments,
    squared_error,
)


def _beats(error: Value, best: Value) -> Value:
    """An error that overflowed says nothing of how good its scale is."""
    return (error < best * MARGIN) & (best < math.inf)


class Search:
    def __init__(
        self,
        g: Emitter,
        format: Format,
        chooser: Chooser,
        out: Stored,
        ranges: Ranges,
        patch: Patch,
        outer: OuterTerms,
    ) -> None:
        self._g, self._format, self._chooser, self._ranges = g, format, chooser, ranges
        self._patch, self._blocks, self._outer = patch, patch.blocks, outer
        self._siblings = chooser.choice.siblings
        summing = partial(SumsByLane, outer=outer) if chooser.choice.flat else SumsByRow
        self._sum = summing(g, format, chooser, out, patch).of
        terms = [(out.scales, format.scale_item), (out.affine, format.affine_item)]
        self._stored = [
            grid.row(patch.grid_row, item) + patch.first_block
            for grid, item in terms[: 2 if format.affine else 1]
        ]
        self._best = [g.buffer(stored.item, UNIT_BLOCKS) for stored in self._stored]
        # The best error so far, and the normalizer of the peak rule's scale that it is counted in.
        self._best_error, self._unit = g.buffer(F32, UNIT_BLOCKS), g.buffer(F32, UNIT_BLOCKS)
        self._anchor = [g.buffer(F32, UNIT_BLOCKS) for _ in range(5)]  # the reference's `Range`
        self._searched, self._better = g.buffer(F32, UNIT_BLOCKS), g.buffer(F32, UNIT_BLOCKS)
        self._best_outer = [g.buffer(F32, UNIT_BLOCKS) for _ in outer.buffers if self._siblings]

    def _at(self, buffer: Pointer, at: Value) -> Value:
        return (buffer + at).load(self._g.lanes)

    def run(self) -> None:
        """Improve on the stored scales. The first round scores them."""
        g, chooser = self._g, self._chooser
        with g.loop(0, self._blocks, g.lanes) as at:
            low, high = chooser.bounds(*self._ranges.at(at))
            self._set_anchor(at, *chooser.demand(low, high), low, high)
        with g.loop(-1, chooser.candidate_count) as index:
            fields = chooser.candidates + index.max(0) * len(Candidate._fields)
            candidate = {name: fields[i] for i, name in enumerate(Candidate._fields)}
            regrids = (index >= 0) & (candidate["headroom"] > 0)
            with g.when(index >= 0):
                moves = candidate["anchor"].to(I32)
                with g.when(moves > Anchor.STAYS):
                    self._move_anchor(moves)
                if self._siblings:
                    with g.when(regrids):
                        self._regrid(candidate["headroom"])
                self._propose({name: each.splat(g.lanes) for name, each in candidate.items()})
            (errors,) = self._sum(1, squared_error)
            with g.loop(0, self._blocks, g.lanes) as at:
                self._judge(at, errors, index < 0)
            if self._siblings:
                with g.when(regrids):
                    self._judge_together(errors)
            self._keep_better(errors)
        self._restore_best()
        if self._siblings:
            self._outer.store(self._patch.line_blocks)

    def _set_anchor(self, at: Value, *anchor: Value) -> None:
        for buffer, field in zip(self._anchor, anchor, strict=True):
            (buffer + at).store(field if field.item == F32 else field.to(F32))

    def _anchor_at(self, at: Value) -> list[Value]:
        span, reach, flip, low, high = ((each + at).load(self._g.lanes) for each in self._anchor)
        return [span, reach, flip > 0, low, high]

    def _scaling(self, terms: list[Value], at: Value) -> Scaling:
        return self._chooser.scaling_of(terms[0], terms[-1], self._outer.at(at))

    def _move_anchor(self, to: Value) -> None:
        g, affine, rule = self._g, self._format.affine, self._chooser.rule
        sums: list[Pointer] = []
        if affine or self._format.scale_type.fine or self._format.scale_type.integers:
            with g.when(to > Anchor.BEST):
                self._restore_best()
                sums = self._sum(MOMENTS if affine else 2, moments)
        magnitudes: list[Pointer] = []
        if self._format.kind == "codebook" and self._format.bits == 2 and not affine:
            with g.when(to.equals(Anchor.ABSMEAN)):
                self._restore_best()
                magnitudes = self._sum(2, sign_moments)
        with g.loop(0, self._blocks, g.lanes) as at:
            scale, term = self._scaling([self._at(best, at) for best in self._best], at)
            absmean = magnitudes and self._fit([self._at(m, at) for m in magnitudes], scale, scale)
            point = term if term is not None and affine == "zero_point" else g.vector(0)
            offset = term if term is not None and affine == "offset" else g.vector(0)
            if sums:  # stale unless the move needs them
                found = [(total + at).load(g.lanes) for total in sums]
                slope, shift, mean = self._fit(found, scale, offset)
                fitted = scale + slope if affine else slope
                fitted = (abs(fitted) <= FLOAT32_MAX).select(fitted, 0)
                scale = to.equals(Anchor.FIT).select(fitted, scale)
                offset = to.equals(Anchor.FIT).select(offset + shift, offset)
            if absmean:
                finite = (absmean[0] <= FLOAT32_MAX).select(absmean[0], 0)
                scale = to.equals(Anchor.ABSMEAN).select(finite, scale)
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

    def _of_siblings(self, first: Value, term: Callable[[Value], Value], combine: Combine) -> Value:
        """Each lane's global block's reduction, from zero, for whole ones from block `first` on."""
        g = self._g
        total = Variable(g.vector(0))
        with g.loop(first, (first + self._siblings).min(self._blocks), g.lanes) as at:
            present = g.vector(range(g.lanes), I32) < (self._blocks - at).to(I32)
            total.value = combine(present.select(term(at), 0), total.value)
        found = total.value
        for level in range(min(self._siblings, g.lanes).bit_length() - 1):
            found = combine(found, found.shuffle(lane ^ 1 << level for lane in range(g.lanes)))
        return found

    def _regrid(self, headroom: Value) -> None:
        """The reference's `_regridded`."""
        g, chooser = self._g, self._chooser

        def extreme(which: int, at: Value) -> Value:
            span, reach, flip, low, _ = self._anchor_at(at)
            scale = span / reach
            depth = chooser.rule.bottom * scale - low
            return [flip.select(0, scale), flip.select(scale, 0), depth][which]

        with g.loop(0, self._blocks, max(self._siblings, g.lanes)) as first:
            up, down, depth = (
                self._of_siblings(first, partial(extreme, which), Value.max) * headroom
                for which in range(3)
            )
            terms = chooser.globals_for(up.max(down), up.like(1), down > up, 0.0 - depth)
            with g.loop(first, first + self._siblings, g.lanes) as at:
                for buffer, term in zip(self._outer.buffers, terms, strict=True):
                    (buffer + at).store(term)

    def _propose(self, candidate: dict[str, Value]) -> None:
        g, format, chooser, stored = self._g, self._format, self._chooser, self._format.scale_type
        with g.loop(0, self._blocks, g.lanes) as at:
            (span, reach, flip, low, high), outer = self._anchor_at(at), self._outer.at(at)
            span *= candidate["factor"]
            magnitude = chooser.round_scale(span, reach, outer) + candidate["nudge"].to(I32)
            magnitude = magnitude.max(stored.smallest_bits).min(stored.largest_bits)
            magnitude = (self._at(self._searched, at) > 0).select(magnitude, 0)
            bits = chooser.with_sign(magnitude, flip ^ (candidate["negate"] > 0), outer)
            g.store_first(self._stored[0] + at, bits.to(format.scale_item), self._blocks - at)
            scale, rule = chooser.scale_of(bits, outer), chooser.rule
            low += candidate["inset"] * high - candidate["inset"] * low
            if len(outer) > 1:
                wanted = low + (span / reach - scale) * (rule.reach * 0.5) - rule.bottom * scale
                terms, _ = chooser.round_offset(wanted, outer[1], candidate["slide"])
            elif format.affine:
                terms, _ = chooser.fit_affine(low, high, scale, outer)
            if format.affine:
                g.store_first(self._stored[1] + at, terms, self._blocks - at)

    def _tried(self, at: Value) -> list[Value]:
        return [self._g.load_first(stored + at, self._blocks - at) for stored in self._stored]

    def _judge(self, at: Value, errors: Pointer, first_round: Value) -> None:
        """Put the errors in the peak rule's unit, and note which blocks have improved."""
        g, chooser, scaling = self._g, self._chooser, self._scaling(self._tried(at), at)
        with g.branch(first_round) as (peak, candidate):
            with peak:  # a block whose scale is zero or NaN keeps it
                (self._unit + at).store(normalizer(scaling.scale))
                (self._searched + at).store((abs(scaling.scale) > 0).to(F32))
                (self._better + at).store(g.vector(1))
            with candidate:
                ratio = self._at(self._unit, at) / normalizer(scaling.scale)
                infinite = chooser.decodes_to_infinity(
                    *chooser.bounds(*self._ranges.at(at)), scaling
                )
                error = infinite.select(math.inf, self._at(errors, at) * ratio * ratio)
                better = _beats(error, self._at(self._best_error, at))
                (errors + at).store(error)
                (self._better + at).store(better.select(self._at(self._searched, at), 0))

    def _judge_together(self, errors: Pointer) -> None:
        """The blocks of a global block change together or not at all."""
        g = self._g

        def in_global_steps(buffer: Pointer, at: Value) -> Value:
            unit = self._at(self._unit, at) * self._at(self._best_outer[0], at)
            return self._at(buffer, at) / unit / unit

        with g.loop(0, self._blocks, max(self._siblings, g.lanes)) as first:
            new, old = (
                self._of_siblings(first, partial(in_global_steps, buffer), Value.__add__)
                for buffer in (errors, self._best_error)
            )
            with g.loop(first, first + self._siblings, g.lanes) as at:
                (self._better + at).store(_beats(new, old).to(F32))

    def _keep_better(self, errors: Pointer) -> None:
        g, outer = self._g, self._outer.buffers[: len(self._best_outer)]
        with g.loop(0, self._blocks, g.lanes) as at:
            better = self._at(self._better, at) > 0
            tried = [*self._tried(at), *(self._at(each, at) for each in (errors, *outer))]
            for kept, new in zip(
                [*self._best, self._best_error, *self._best_outer], tried, strict=True
            ):
                (kept + at).store(better.select(new, self._at(kept, at)))
            for current, kept in zip(outer, self._best_outer, strict=True):
                (current + at).store(self._at(kept, at))

    def _restore_best(self) -> None:
        g = self._g
        with g.loop(0, self._blocks, g.lanes) as at:
            for stored, kept in zip(self._stored, self._best, strict=True):
                g.store_first(stored + at, (kept + at).load(g.lanes), self._blocks - at)
