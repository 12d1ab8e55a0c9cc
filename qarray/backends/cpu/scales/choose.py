"""Choosing scales, a vector of blocks at a time. It follows the reference step for step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._common import Array
from ...._parts import Layout
from ...._scheme import Scheme, element_of, rules
from ...._scheme.candidates import siblings
from ...._scheme.rules import FLOAT32_MAX, Rule
from ..codec import floats
from ..codec.decode import Elements, Scaling, widen_affine, widen_scale
from ..codec.encode import Encoder, quotient
from ..codec.formats import ROUNDER, Format, format_of
from ..jit.emitter import Emitter
from ..jit.vectors import F32, F64, I8, I32, I64, Operand, Pointer, Value, Variable

_FAR = 2.0**100  # well inside float32's range


def _nearest(values: Value) -> Value:
    return values + ROUNDER - ROUNDER


def _needier_end(up: Value, top: Value, down: Value, depth: Value) -> tuple[Value, Value]:
    needier = up.to(F64) * depth.to(F64) >= down.to(F64) * top.to(F64)
    upward = (top > 0) & ((depth <= 0) | needier)
    return upward.select(up, down), upward.select(top, depth)


def _steps_below_zero(up: Value, down: Value, reach: Value) -> Value:
    steps = (quotient(down * 0.5, down * 0.5 + up * 0.5) * reach).to(I32).to(F32)
    more = down.to(F64) * (reach - steps - 1.0).to(F64) > up.to(F64) * steps.to(F64)
    steps = more.select(steps + 1.0, steps)
    return (down > 0).select(steps.max(1.0), steps).min((up > 0).select(reach - 1.0, reach))


class Constants(NamedTuple):
    """A rule's numbers. They are read at run time, so that schemes can share a kernel."""

    bottom: Value
    top: Value
    reach: Value
    exponent: Value
    flips: Value
    global_top: Value
    global_flips: Value
    offset_step: Value
    scale_limit: Value
    offset_limit: Value
    offset_cap: Value
    value_limit: Value


def constants_of(scheme: Scheme, rule: Rule) -> Array:
    """The `Constants`, then the number of candidates, then those."""
    ends = [element_of(scheme).bottom, element_of(scheme).top]
    tried = np.empty(0) if rule.candidates is None else rule.candidates
    numbers = [getattr(rule, name) for name in Constants._fields[2:]]
    return np.array([*ends, *numbers, len(tried), *tried.ravel()], np.float32)


class Choice(NamedTuple):
    """What changes the code of a kernel, of a rule and of its input."""

    dtype: str
    rounds_up: bool
    covers: bool
    rounding: str
    scales_given: bool
    affine_given: bool
    searches: bool
    weighted: bool
    flat: bool  # a searched block is one grain of one row
    siblings: int  # see `candidates.siblings`
    peak_only: bool  # a block's signed peak decides everything, so its other end is not measured


def choice_of(lines: Layout, rule: Rule, dtype: str, weighted: bool) -> Choice:
    element, given, searches = lines.element, rule.method == "given", rule.method == "search"
    mirrored = element.kind != "codebook" and element.top == -element.bottom
    long_end = element.kind == "int" and rule.flips and rule.method == "peak"
    peak_only = (mirrored or long_end) and not (lines.scheme.affine or searches)
    format, height = format_of(lines), min(lines.block_shape[0], lines.shape[0])
    flat = searches and height == 1 and format.grain > 1 and format.block == "grain"
    joint = siblings(lines.scheme) * searches * (not rule.global_given)
    return Choice(
        dtype, rule.rounds_up, rule.covers, rule.rounding, given, rule.affine_given,
        searches, weighted, flat, joint, peak_only,
    )  # fmt: skip


class Chooser:
    """`outer` is what `OuterTerms` gives: the global scale or 1, then any global offset."""

    def __init__(
        self, g: Emitter, format: Format, choice: Choice, constants: Pointer, table: Pointer
    ) -> None:
        self._g, self._format, self.choice = g, format, choice
        self._stored = format.scale_type
        numbers = constants.view(F32)
        self.rule = Constants(*(numbers[i].splat(g.lanes) for i in range(len(Constants._fields))))
        self.candidate_count = numbers[len(Constants._fields)].to(I64)
        self.candidates = numbers + len(Constants._fields) + 1
        self.encoder = Encoder(g, format, table, self.rule.bottom, self.rule.top)
        self.elements = Elements(g, format, table)

    def bounds(self, least: Value, most: Value) -> tuple[Value, Value]:
        if self._format.affine != "offset":
            return least.min(0.0), most.max(0.0)
        if self._stored.integers:
            least = least.min(0.0)
        return least + 0.0, most + 0.0

    def widened(self, low: Value, high: Value, outer: list[Value]) -> tuple[Value, Value]:
        if self._format.affine != "offset" or not self.choice.covers:
            return low, high
        isa, stored, rule = self._g.isa, self._stored, self.rule
        if stored.integers:
            unit = abs(outer[1])
            steps = _nearest(quotient(0.0 - low, unit).min(256.0))
            steps = (steps * unit < 0.0 - low).select(steps + 1.0, steps).min(stored.largest)
            return low.min((0.0 - steps * unit).max(-FLOAT32_MAX)), high
        held = abs(low) <= rule.offset_cap
        bits = floats.narrow(isa, held.select(low, 0.0), stored.name)
        lower = (low < 0).select(bits + 1, bits - 1)
        bits = (floats.widen(isa, bits, stored.name) > low).select(lower, bits)
        rounded_down = held.select(floats.widen(isa, bits, stored.name), low)
        size = high.max(0.0 - low) * rule.offset_step
        room = size * (abs(rule.bottom) / (rule.reach * 0.5) + 1.0)
        room = (size > 0).select(room.max(stored.smallest), 0.0)
        from_zero = rule.bottom.equals(0.0)
        return (
            from_zero.select(rounded_down, (low - room).max(-FLOAT32_MAX)),
            from_zero.select(high, (high + room).min(FLOAT32_MAX)),
        )

    def demand(self, low: Value, high: Value) -> tuple[Value, Value, Value]:
        rule = self.rule
        if self._format.affine == "zero_point" and self.choice.covers:
            below = _steps_below_zero(high, 0.0 - low, rule.reach)
            return *_needier_end(high, rule.reach - below, 0.0 - low, below), (low < 0) & 0
        if self._format.affine:
            fits = high - low <= FLOAT32_MAX
            span = fits.select(high - low, high * 0.5 - low * 0.5)
            return span, fits.select(rule.reach, rule.reach * 0.5), fits & 0
        depth = 0.0 - rule.bottom
        flip = (rule.flips > 0) & ((0.0 - low >= high) ^ (depth > rule.top))
        if not self.choice.rounds_up:
            return high.max(0.0 - low), rule.reach, flip
        up, down = flip.select(0.0 - low, high), flip.select(high, 0.0 - low)
        return *_needier_end(up, rule.top, down, depth), flip

    def _global_term(self, span: Value, reach: Value, negative: Value) -> Value:
        assert self._format.outer
        isa, name = self._g.isa, self._format.outer.type
        least, most = rules.GLOBAL_RANGES[name]
        wanted = (span / (reach * self.rule.global_top)).max(least).min(most)
        bits = floats.narrow(isa, wanted, name)
        term = floats.widen(
            isa, bits + (floats.widen(isa, bits, name) < wanted).to(bits.item), name
        )
        return (negative ^ (self.rule.global_flips > 0)).select(0.0 - term, term)

    def globals_for(self, span: Value, reach: Value, flip: Value, low: Value) -> list[Value]:
        """The reference's `set_globals`."""
        assert self._format.outer
        scale = self._global_term(span, reach, flip & (self.rule.global_flips > 0))
        terms = [(span > 0).select(scale, 1.0)]
        if self._format.outer.offsets:
            terms.append(self._global_offset(low))
        return terms

    def _global_offset(self, low: Value) -> Value:
        return (low < 0).select(self._global_term(0.0 - low, low.like(1), low < 0), 0.0)

    def choose_globals(self, least: Value, most: Value) -> list[Value]:
        """For a global block's finite range, which is NaN if it has no finite value."""
        low, high = self.bounds(*((least <= most).select(end, 0.0) for end in (least, most)))
        outer = [low.like(1), self._global_offset(low)]
        return self.globals_for(*self.demand(*self.widened(low, high, outer)), low)

    def scale_of(self, bits: Value, outer: list[Value]) -> Value:
        """The scale of bit patterns in int32 lanes, times the global scale."""
        format = self._format
        return widen_scale(
            self._g, bits.to(format.scale_item), format, outer if format.outer else []
        )

    def scaling_of(self, bits: Value, affine: Value | None, outer: list[Value]) -> Scaling:
        format = self._format
        if affine is None or not format.affine:
            return Scaling(self.scale_of(bits, outer), None)
        return Scaling(self.scale_of(bits, outer), widen_affine(self._g, affine, format, outer))

    def with_sign(self, magnitude: Value, flip: Value, outer: list[Value]) -> Value:
        if integers := self._stored.integers:
            signed = (flip ^ (outer[0] < 0)).select(0 - magnitude, magnitude)
            return signed.max(integers[0]).min(integers[-1])
        return (flip & (magnitude > 0)).select(magnitude | self._stored.sign_bit, magnitude)

    def round_scale(self, span: Value, reach: Value, outer: list[Value]) -> Value:
        stored, rounds_up = self._stored, self.choice.rounds_up
        wanted = (span / reach / abs(outer[0])).min(stored.farthest)
        if stored.integers:
            bits = _nearest(wanted).to(I32).max((wanted > rules.LEAST_INTEGER_SCALE).to(I32))
        elif not stored.exponent_only:
            bits = floats.narrow_scale(self._g.isa, wanted, stored).to(I32)
        elif rounds_up:
            bits = wanted.view(I32) >> 23
        else:
            exponent = span.view(I32) >> 23
            if self._format.outer:  # under which the quotient may overflow
                near, far = (
                    (each / outer[0]).view(I32) >> 23
                    for each in (span, span.max(2.0**-26) * 2.0**-100)
                )
                exponent = (near < 255).select(near, far + 100)
            exponent -= self.rule.exponent.to(I32)
            bits = exponent.max(0).min(stored.largest_bits)
        if rounds_up:
            clips = abs(self.scale_of(bits, outer)).to(F64) * reach.to(F64) < span.to(F64)
            bits = (bits + clips.to(I32)).min(stored.largest_bits)
        return bits

    def round_offset(self, wanted: Value, outer: Value, slide: Operand = 0) -> tuple[Value, Value]:
        assert self._stored.integers
        first, last = self._stored.integers[0], self._stored.integers[-1]
        room = quotient(self.rule.offset_cap, abs(outer)).min(256.0).to(I32).to(F32)
        steps = (quotient(wanted, outer) + slide).max((0.0 - room).max(first)).min(room.min(last))
        overflow = wanted < (outer * (first - 0.5)).min(outer * (last + 0.5))
        return _nearest(steps).to(I32).to(I8), overflow & (self.rule.offset_limit <= FLOAT32_MAX)

    def fit_affine(
        self, low: Value, high: Value, scale: Value, outer: list[Value]
    ) -> tuple[Value, Value]:
        rule, end = self.rule, (scale < 0).select(high, low)
        if self._format.affine == "zero_point":
            steps = _nearest(quotient(end, scale).max(-512.0).min(512.0))
            if self.choice.covers:
                steps = (steps * scale > end).select(steps - 1.0, steps)
            points = (rule.bottom - steps).max(rule.bottom).min(rule.top)
            return points.to(I32).to(I8), (end < 0) & 0
        wanted = (end - rule.bottom * scale).max(-FLOAT32_MAX).min(FLOAT32_MAX)
        if self._stored.integers:
            return self.round_offset(wanted, outer[1])
        capped = wanted.max(0.0 - rule.offset_cap).min(rule.offset_cap)
        return floats.narrow(self._g.isa, capped, self._format.scale), abs(
            wanted
        ) > rule.offset_limit

    def decodes_to_infinity(self, low: Value, high: Value, scaling: Scaling) -> Value:
        g, rule = self._g, self.rule
        infinite = Variable((low < 0) & 0)
        # Only scales near the top of the range need the real test.
        risky = ~self.encoder.surely_within(scaling, rule.value_limit)
        with g.when(risky.any()), g.loop(0, 2) as upper:
            fields = self.encoder.fields(g.flag(upper).select(high, low), scaling)
            decoded = scaling.apply(self.elements.of_fields(fields), self._format)
            infinite.value |= ~(abs(decoded) < rule.value_limit)
        return infinite.value

    def choose(
        self,
        least: Value,
        most: Value,
        outer: list[Value],
        scales: Pointer,
        affine: Pointer,
        count: Value,
    ) -> Value:
        """Store the first `count` blocks' terms, and return each block's flags."""
        g, format, rule = self._g, self._format, self.rule
        if format.affine or self.choice.scales_given:
            return self._choose_carefully(least, most, outer, scales, affine, count)
        # Nearly always no block is near an end of any range, and rounding the scale is all.
        span, reach, flip = self.demand(*self.bounds(least, most))
        ideal, floor = span / reach, 0.0 if format.kind == "uint" else -FLOAT32_MAX
        usual = (least >= floor) & (most <= FLOAT32_MAX) & (ideal >= 1 / _FAR) & (ideal <= _FAR)
        usual &= ideal * (abs(rule.top) + abs(rule.bottom)) * 8.0 < rule.value_limit
        wanted = ideal / abs(outer[0])
        usual &= (wanted >= max(self._stored.smallest, 1 / _FAR)) & (wanted <= rule.scale_limit)
        flags = Variable(g.vector(rules.HELD, I32))
        with g.branch((~usual).any()) as (carefully, simply):
            with carefully:
                flags.value = self._choose_carefully(least, most, outer, scales, affine, count)
            with simply:
                bits = self.with_sign(self.round_scale(span, reach, outer), flip, outer)
                g.store_first(scales, bits.to(format.scale_item), count)
        return flags.value

    def _choose_carefully(
        self,
        least: Value,
        most: Value,
        outer: list[Value],
        scales: Pointer,
        affine: Pointer,
        count: Value,
    ) -> Value:
        g, format, stored, choice = self._g, self._format, self._stored, self.choice
        present = g.vector(range(g.lanes), I32) < count.min(g.lanes).to(I32)
        non_finite = ~((least >= -FLOAT32_MAX) & (most <= FLOAT32_MAX))
        negative = (least < 0) & ~non_finite & (format.kind == "uint" and not format.affine)
        refused = non_finite | negative
        low, high = self.bounds(refused.select(0.0, least), refused.select(0.0, most))
        low, high = self.widened(low, high, outer)
        span, reach, flip = self.demand(low, high)

        given = choice.scales_given
        magnitude = Variable(
            g.load_first(scales, count).to(I32) if given else self.round_scale(span, reach, outer)
        )
        bits, overflow = Variable(magnitude.value), Variable(flip & 0)
        too_large = Variable(flip & 0)
        terms = Variable(g.vector(0, format.affine_item))
        step, unsettled = Variable(g.vector(0, I32)), Variable(g.flag(g.index(1)))
        with g.repeat(lambda: unsettled.value):
            bits.value = magnitude.value if given else self.with_sign(magnitude.value, flip, outer)
            scale = self.scale_of(bits.value, outer)
            if choice.affine_given:
                terms.value = g.load_first(affine, count)
            elif format.affine:
                terms.value, overflow.value = self.fit_affine(low, high, scale, outer)
            scaling = self.scaling_of(bits.value, terms.value, outer)
            infinite = self.decodes_to_infinity(low, high, scaling)
            if given:
                overflow.value |= infinite
                infinite &= 0
            too_large.value = infinite & magnitude.value.equals(0)  # even at the least scale
            infinite &= magnitude.value > 0
            magnitude.value = (magnitude.value - infinite.select(step.value.max(1), 0)).max(0)
            step.value = (step.value * 2).max(1)
            unsettled.value = infinite.any()

        lost = self.scale_of(bits.value, outer).equals(0.0)
        if not given:
            wanted = span / reach / abs(outer[0])
            overflow.value |= wanted > self.rule.scale_limit
            # Compared as integers, since an x86 is slow with a subnormal operand.
            least_bits = int(np.float32(stored.smallest).view(np.int32))
            lost |= (wanted + wanted).view(I32) <= least_bits
        overflow.value = (overflow.value | too_large.value) & ~refused
        final = (refused | overflow.value).select(stored.nan_bits, bits.value)
        g.store_first(scales, final.to(format.scale_item), count)
        if format.affine and not choice.affine_given:
            g.store_first(affine, terms.value, count)

        flags = g.vector(0, I32)
        for flag, blocks in (
            (rules.NON_FINITE, non_finite),
            (rules.NEGATIVE, negative),
            (rules.OVERFLOW, overflow.value),
            (rules.UNDERFLOW, (span > 0) & lost),
            (rules.HELD, (span > 0) & ~lost),
        ):
            flags = (blocks & present).select(flags | flag, flags)
        return flags
