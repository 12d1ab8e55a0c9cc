"""Choosing each block's scale from its least and greatest value."""

from __future__ import annotations

import numpy as np

from ..._common import Array
from ..._parts import Parts
from ..._scheme import Scheme, element_of, rules, scale_type_of
from ..._scheme.rules import Rule
from .codec import F32, HALF, ONE, ZERO, decode, divided, encode, outer_terms, scaling_of


def _needier_end(up: Array, top: Array, down: Array, depth: Array) -> tuple[Array, Array]:
    """To clip nothing, serve the end of the table that needs the larger scale."""
    needier = up.astype(np.float64) * depth >= down.astype(np.float64) * top  # exact
    upward = (top > 0) & ((depth <= 0) | needier)
    return np.where(upward, up, down), np.where(upward, top, depth)


def _steps_below_zero(up: Array, down: Array, reach: Array) -> Array:
    """Where the zero point that needs the least scale lies, among `reach` steps."""
    steps = np.floor(divided(down * HALF, down * HALF + up * HALF) * reach)
    steps += down.astype(np.float64) * (reach - steps - ONE) > up.astype(np.float64) * steps
    return np.clip(steps, (down > 0).astype(F32), reach - (up > 0))


def demand_of(low: Array, high: Array, scheme: Scheme, rule: Rule) -> tuple[Array, Array, Array]:
    """`(span, reach, flip)`: a block wants the scale `span / reach`, negated where `flip`."""
    element, reach = element_of(scheme), F32(rule.reach)
    if scheme.affine == "zero_point" and rule.covers:
        below = _steps_below_zero(high, ZERO - low, reach)
        return *_needier_end(high, reach - below, ZERO - low, below), np.zeros(low.shape, bool)
    if scheme.affine:
        fits = np.isfinite(high - low)
        span = np.where(fits, high - low, high * HALF - low * HALF)
        return span, np.where(fits, reach, reach * HALF), np.zeros(span.shape, bool)
    flip = rule.flips & ((-low >= high) != (-element.bottom > element.top))
    if not rule.rounds_up:
        return np.maximum(high, ZERO - low), reach, flip
    up, down = np.where(flip, ZERO - low, high), np.where(flip, high, ZERO - low)
    return *_needier_end(up, F32(element.top), down, F32(-element.bottom)), flip


def bounds_of(least: Array, most: Array, scheme: Scheme) -> tuple[Array, Array]:
    """The range that a scale has to cover. Adding zero turns -0.0 into 0.0."""
    if scheme.affine != "offset":
        return np.minimum(least, ZERO) + ZERO, np.maximum(most, ZERO) + ZERO
    if scale_type_of(scheme).integers:  # which are never positive
        least = np.minimum(least, ZERO)
    return least + ZERO, most + ZERO


def widened(
    low: Array, high: Array, outer_offset: Array | None, scheme: Scheme, rule: Rule
) -> tuple[Array, Array]:
    """Under `ceil`, the range that stays covered once its offset is rounded."""
    if scheme.affine != "offset" or not rule.covers:
        return low, high
    stored, bottom = scale_type_of(scheme), F32(element_of(scheme).bottom)
    if outer_offset is not None:
        unit = np.abs(outer_offset)
        steps = np.rint(np.minimum(divided(ZERO - low, unit), F32(256)))
        steps = np.minimum(steps + (steps * unit < ZERO - low), F32(stored.largest))
        return np.minimum(low, np.maximum(ZERO - steps * unit, -rules.FLOAT32_MAX)), high
    if bottom == 0:  # the offset is the low end, rounded down
        held = np.abs(low) <= rule.offset_cap
        bits = stored.to_bits(np.where(held, low, ZERO)).astype(np.int64)
        bits += (stored.to_float(bits.astype(stored.storage)) > low) * np.where(low < 0, 1, -1)
        return np.where(held, stored.to_float(bits.astype(stored.storage)), low), high
    # The offset depends on the scale, so leave room at both ends for any rounding of it.
    size = np.maximum(high, ZERO - low) * F32(rule.offset_step)
    room = size * (ONE + np.abs(bottom) / (F32(rule.reach) * HALF))
    room = np.where(size > 0, np.maximum(room, F32(stored.smallest)), ZERO)
    return np.maximum(low - room, -rules.FLOAT32_MAX), np.minimum(high + room, rules.FLOAT32_MAX)


def _global_term(span: Array, reach: Array, negative: Array, out: Parts, rule: Rule) -> Array:
    """The factor under which `span / reach` takes the end of the inner type. It is rounded up."""
    dtype = np.dtype(out.scheme.global_type)
    wanted = np.clip(span / (reach * F32(rule.global_top)), *rules.GLOBAL_RANGES[dtype.name])
    term = wanted.astype(dtype)
    term = np.where(term < wanted, np.nextafter(term, dtype.type(np.inf)), term)
    return np.where(negative ^ rule.global_flips, -term, term)


def _global_offset(low: Array, out: Parts, rule: Rule) -> Array:
    return np.where(low < 0, _global_term(-low, ONE, low < 0, out, rule), 0)


def set_globals(demand: tuple[Array, Array, Array], low: Array, out: Parts, rule: Rule) -> None:
    """Fill `out`'s global terms from each global block's greatest demand and lowest offset."""
    span, reach, flip = demand
    assert out.global_scale is not None
    scale = _global_term(span, reach, flip & rule.global_flips, out, rule)
    out.global_scale[...] = np.where(span > 0, scale, ONE)
    if out.global_offset is not None:
        out.global_offset[...] = _global_offset(low, out, rule)


def choose_globals(least: Array, most: Array, out: Parts, rule: Rule) -> None:
    """From each global block's least and greatest finite value, as if it were one block."""
    scheme, (low, high) = out.scheme, bounds_of(least, most, out.scheme)
    offset = None if out.global_offset is None else _global_offset(low, out, rule).astype(F32)
    demand = demand_of(*widened(low, high, offset, scheme, rule), scheme, rule)
    set_globals(demand, low, out, rule)


def round_scale(span: Array, reach: Array, outer: Array, scheme: Scheme, rule: Rule) -> Array:
    """The bits of the stored scale's magnitude, as int64. `outer` is the global scale or 1."""
    stored, outer = scale_type_of(scheme), np.abs(outer)
    wanted = np.fmin(span / reach / outer, F32(stored.farthest))
    if stored.integers:
        bits = np.maximum(np.rint(wanted), wanted > rules.LEAST_INTEGER_SCALE).astype(np.int64)
    elif not stored.exponent_only:
        bits = stored.to_bits(wanted).astype(np.int64)
    elif rule.rounds_up:
        bits = (wanted.view(np.uint32) >> 23).astype(np.int64)
    else:
        near, far = ((each / outer).view(np.uint32) >> 23 for each in (span, span * F32(2**-100)))
        exponent = np.where(near < 255, near, far + 100).astype(np.int64)  # a quotient may overflow
        bits = np.clip(exponent - rule.exponent, 0, stored.largest_bits)
    if rule.rounds_up:
        scale = np.abs(stored.to_float(bits.astype(stored.storage))) * outer
        clips = scale.astype(np.float64) * reach < span  # exact in float64
        bits = np.minimum(bits + clips, stored.largest_bits)
    return bits


def with_sign(magnitude: Array, flip: Array, outer: Array, scheme: Scheme) -> Array:
    """The stored bits of a scale whose product with `outer` is negative where `flip`."""
    stored = scale_type_of(scheme)
    if stored.integers:
        signed = np.where(flip ^ (outer < 0), -magnitude, magnitude)
        return signed.clip(stored.integers[0], stored.integers[-1]).astype(stored.storage)
    return (magnitude | np.where(flip & (magnitude > 0), stored.sign_bit, 0)).astype(stored.storage)


def round_offset(
    wanted: Array, outer: Array, scheme: Scheme, rule: Rule, slide: float = 0
) -> tuple[Array, Array]:
    """The bits of integer offsets under the global offset `outer`, and which overflow."""
    stored = scale_type_of(scheme)
    assert stored.integers
    first, last = F32(stored.integers[0]), F32(stored.integers[-1])
    room = np.floor(np.minimum(divided(F32(rule.offset_cap), np.abs(outer)), F32(256)))
    steps = divided(wanted, outer) + F32(slide)
    bits = stored.to_bits(np.clip(steps, np.maximum(first, -room), np.minimum(last, room)))
    beyond = wanted < np.minimum((first - HALF) * outer, (last + HALF) * outer)
    return bits, beyond & (rule.offset_limit < np.inf)


def fit_affine(
    low: Array, high: Array, scale: Array, outer: Array | None, scheme: Scheme, rule: Rule
) -> tuple[Array, Array]:
    """Zero points or offset bits that put the block's end on the table's, and which overflow."""
    element = element_of(scheme)
    end: Array = np.where(scale < 0, high, low)
    if scheme.affine == "zero_point":
        steps = np.rint(divided(end, scale))
        steps -= rule.covers & (steps * scale > end)
        points = np.clip(F32(element.bottom) - steps, element.bottom, element.top)
        return points.astype(element.code_dtype), np.zeros(end.shape, bool)
    wanted = np.fmax(end - F32(element.bottom) * scale, -rules.FLOAT32_MAX)
    wanted = np.fmin(wanted, rules.FLOAT32_MAX)
    if outer is not None:
        return round_offset(wanted, outer, scheme, rule)
    capped = np.clip(wanted, -rule.offset_cap, rule.offset_cap)
    return scale_type_of(scheme).to_bits(capped), np.abs(wanted) > rule.offset_limit


def choose_scales(least: Array, most: Array, out: Parts, rule: Rule) -> Array:
    """Fill `out`'s grids from each block's least and greatest value. Returns each one's flags."""
    scheme, element, stored = out.scheme, out.element, out.scale_type
    outer, outer_offset = outer_terms(out)
    non_finite: Array = ~(np.isfinite(least) & np.isfinite(most))
    negative: Array = (least < 0) & ~non_finite & (element.kind == "uint" and not scheme.affine)
    refused = non_finite | negative
    least, most = np.where(refused, ZERO, least), np.where(refused, ZERO, most)
    low, high = widened(*bounds_of(least, most, scheme), outer_offset, scheme, rule)
    span, reach, flip = demand_of(low, high, scheme, rule)

    def attempt(bits: Array) -> tuple[Array | None, Array, Array]:
        """With these scales: the affine terms, which overflow, and which blocks decode to inf."""
        affine, overflow = out.affine, np.zeros(bits.shape, bool)
        if scheme.affine and not rule.affine_given:
            scale = stored.to_float(bits) * outer
            affine, overflow = fit_affine(low, high, scale, outer_offset, scheme, rule)
        scaling = scaling_of(scheme, bits, affine, outer, outer_offset)
        ends = decode(encode(np.stack([low, high]), element, scaling), element, scaling)
        return affine, overflow, ~(np.abs(ends) < rule.value_limit).all(axis=0)

    bits: Array
    if rule.method == "given":
        bits = out.scale_bits
        affine, overflow, infinite = attempt(bits)
        overflow = overflow | infinite
        lost = stored.to_float(bits) * outer == 0
    else:
        magnitude, step = round_scale(span, reach, outer, scheme, rule), 0
        while True:
            # Steps of 1, 1, 2, 4, ...: single ones could number millions for float32 scales.
            bits = with_sign(magnitude, flip, outer, scheme)
            affine, overflow, infinite = attempt(bits)
            overflow = overflow | (infinite & (magnitude == 0))  # even the least scale is too large
            infinite &= magnitude > 0
            if not infinite.any():
                break
            magnitude = np.maximum(magnitude - infinite * max(step, 1), 0)
            step = max(2 * step, 1)
        wanted = span / reach / np.abs(outer)
        overflow = overflow | (wanted > rule.scale_limit)
        lost = (wanted + wanted <= stored.smallest) | (stored.to_float(bits) * outer == 0)

    overflow &= ~refused
    out.scale_bits[...] = np.where(refused | overflow, stored.nan_bits, bits)
    if out.affine is not None:
        out.affine[...] = affine
    found = {
        rules.NON_FINITE: non_finite,
        rules.NEGATIVE: negative,
        rules.OVERFLOW: overflow,
        rules.UNDERFLOW: (span > 0) & lost,
        rules.HELD: (span > 0) & ~lost,
    }
    return np.sum([flag * blocks for flag, blocks in found.items()], axis=0)
