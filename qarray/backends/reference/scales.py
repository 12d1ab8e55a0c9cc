"""Choosing each block's scale from its least and greatest value."""

from __future__ import annotations

import numpy as np

from ..._common import Array
from ..._parts import Parts
from ..._scheme import Scheme, element_of, rules, scale_type_of
from ..._scheme.rules import Rule
from .codec import F32, HALF, ONE, ZERO, decode, divided, encode, scaling_of


def demand_of(low: Array, high: Array, scheme: Scheme, rule: Rule) -> tuple[Array, Array, Array]:
    """`(span, reach, flip)`: a block wants the scale `span / reach`, negated where `flip`."""
    element, reach = element_of(scheme), F32(rule.reach)
    if scheme.affine:
        fits = np.isfinite(high - low)
        span = np.where(fits, high - low, high * HALF - low * HALF)
        return span, np.where(fits, reach, reach * HALF), np.zeros(span.shape, bool)
    flip = rule.flips & ((-low >= high) != (-element.bottom > element.top))
    if not rule.rounds_up:
        return np.maximum(high, ZERO - low), reach, flip
    # To clip nothing, serve the end of the table that needs the larger scale.
    up, down = np.where(flip, ZERO - low, high), np.where(flip, high, ZERO - low)
    top, depth = F32(element.top), F32(-element.bottom)
    if top <= 0 or depth <= 0:
        return (up, top, flip) if top > 0 else (down, depth, flip)
    upward = up.astype(np.float64) * depth >= down.astype(np.float64) * top  # exact
    return np.where(upward, up, down), np.where(upward, top, depth), flip


def bounds_of(least: Array, most: Array, scheme: Scheme) -> tuple[Array, Array]:
    """The range that a scale has to cover. Adding zero turns -0.0 into 0.0."""
    if scheme.affine == "offset":
        return least + ZERO, most + ZERO
    return np.minimum(least, ZERO) + ZERO, np.maximum(most, ZERO) + ZERO


def global_scale_for(least: float, most: float, scheme: Scheme, rule: Rule) -> np.float32:
    """The global scale of a tensor whose finite values run from `least` to `most`."""
    with np.errstate(all="ignore"):
        span, reach, _ = demand_of(*bounds_of(F32(least), F32(most), scheme), scheme, rule)
        if not span > 0:
            return ONE
        wanted = span / (reach * F32(rule.global_top))
    return F32(min(max(wanted, rules.SMALLEST_GLOBAL_SCALE), rules.FLOAT32_MAX))


def round_scale(span: Array, reach: Array, outer: Array, scheme: Scheme, rule: Rule) -> Array:
    """The bits of the stored scale's magnitude, as int64. `outer` is the global scale or 1."""
    stored = scale_type_of(scheme)
    wanted = np.minimum(span / reach / outer, F32(stored.largest))
    if not stored.exponent_only:
        bits = stored.to_bits(wanted).astype(np.int64)
    elif rule.rounds_up:
        bits = (wanted.view(np.uint32) >> 23).astype(np.int64)
    else:
        exponent = ((span / outer).view(np.uint32) >> 23).astype(np.int64)
        bits = np.clip(exponent - rule.exponent, 0, stored.largest_bits)
    if rule.rounds_up:
        scale = stored.to_float(bits.astype(stored.storage)) * outer
        clips = scale.astype(np.float64) * reach < span  # exact in float64
        bits = np.minimum(bits + clips, stored.largest_bits)
    return bits


def fit_affine(
    low: Array, high: Array, scale: Array, scheme: Scheme, rule: Rule
) -> tuple[Array, Array]:
    """Zero points or offset bits that put the block's end on the table's, and which overflow."""
    element = element_of(scheme)
    end: Array = np.where(scale < 0, high, low)
    if scheme.affine == "zero_point":
        points = F32(element.bottom) - np.rint(divided(end, scale))
        points = np.clip(points, element.bottom, element.top)
        return points.astype(element.code_dtype), np.zeros(end.shape, bool)
    wanted = np.fmax(end - F32(element.bottom) * scale, -rules.FLOAT32_MAX)
    wanted = np.fmin(wanted, rules.FLOAT32_MAX)
    capped = np.clip(wanted, -rule.offset_cap, rule.offset_cap)
    return scale_type_of(scheme).to_bits(capped), np.abs(wanted) > rule.offset_limit


def choose_scales(least: Array, most: Array, out: Parts, rule: Rule) -> int:
    """Fill `out`'s grids from each block's least and greatest value, and return the flags."""
    scheme, element, stored = out.scheme, out.element, out.scale_type
    outer = ONE if out.global_scale is None else out.global_scale
    non_finite: Array = ~(np.isfinite(least) & np.isfinite(most))
    negative: Array = (least < 0) & ~non_finite & (element.kind == "uint" and not scheme.affine)
    refused = non_finite | negative
    low, high = bounds_of(np.where(refused, ZERO, least), np.where(refused, ZERO, most), scheme)
    span, reach, flip = demand_of(low, high, scheme, rule)

    def attempt(bits: Array) -> tuple[Array | None, Array, Array]:
        """With these scales: the affine terms, which overflow, and which blocks decode to inf."""
        affine, overflow = out.affine, np.zeros(bits.shape, bool)
        if scheme.affine and not rule.affine_given:
            affine, overflow = fit_affine(low, high, stored.to_float(bits) * outer, scheme, rule)
        scaling = scaling_of(scheme, bits, affine, outer)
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
            bits = (magnitude | np.where(flip & (magnitude > 0), stored.sign_bit, 0)).astype(
                stored.storage
            )
            affine, overflow, infinite = attempt(bits)
            overflow = overflow | (infinite & (magnitude == 0))  # even the least scale is too large
            infinite &= magnitude > 0
            if not infinite.any():
                break
            magnitude = np.maximum(magnitude - infinite * max(step, 1), 0)
            step = max(2 * step, 1)
        wanted = span / reach / outer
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
    return sum(flag for flag, blocks in found.items() if blocks.any())
