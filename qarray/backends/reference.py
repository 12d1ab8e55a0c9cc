"""The reference back end: NumPy and ml_dtypes, slow and obvious. It defines the right bits.

All arithmetic is float32, one rounding per operation, unless a line says otherwise.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._common import Array
from .._parts import Parts, axis_last
from .._parts.packing import pack, unpack
from .._scheme import Scheme, element_of, rules, scale_type_of
from .._scheme.blocks import spread
from .._scheme.candidates import MARGIN, refits
from .._scheme.elements import SMALL_FLOATS, Element
from .._scheme.rules import Rule
from .host_arrays import HostArrays
from .protocol import Backend, Shuffled

F32 = np.float32
ZERO, ONE, HALF = F32(0), F32(1), F32(0.5)


class Scaling(NamedTuple):
    """The float32 terms that decode a block."""

    scale: Array  # the inner scale times the global scale
    zero_point: Array | None
    offset: Array | None


def scaling_of(
    scheme: Scheme, scale_bits: Array, affine: Array | None, global_scale: Array | None
) -> Scaling:
    scale = scale_type_of(scheme).to_float(scale_bits)
    if global_scale is not None:
        scale = scale * global_scale
    if affine is None:
        return Scaling(scale, None, None)
    if scheme.affine == "zero_point":
        return Scaling(scale, affine.astype(F32), None)
    return Scaling(scale, None, scale_type_of(scheme).to_float(affine))


def _quotient(x: Array, scale: Array) -> Array:
    return np.where(np.abs(scale) > 0, x / scale, ZERO)  # zero under a zero or NaN scale


def encode(x: Array, element: Element, scaling: Scaling) -> Array:
    """The bit patterns of the codes nearest to `x`."""
    quotient = _quotient(x if scaling.offset is None else x - scaling.offset, scaling.scale)
    if element.kind == "codebook":
        thresholds, codes = element.ladder
        return codes[np.searchsorted(thresholds, quotient, side="left")]
    if element.kind == "float":
        clipped = np.clip(quotient, element.bottom, element.top)
        return clipped.astype(SMALL_FLOATS[element.name]).view(np.uint8)
    nearest = np.rint(quotient)
    if scaling.zero_point is not None:
        nearest = nearest + scaling.zero_point
    integers = np.clip(nearest, element.bottom, element.top).astype(np.int32)
    return (integers & (len(element.table) - 1)).astype(np.uint8)


def decode(fields: Array, element: Element, scaling: Scaling) -> Array:
    values = element.table[fields]
    if scaling.zero_point is not None:
        values = values - scaling.zero_point
    values = values * scaling.scale
    return values if scaling.offset is None else values + scaling.offset


def _demand(low: Array, high: Array, scheme: Scheme, rule: Rule) -> tuple[Array, Array, Array]:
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


def _bounds(least: Array, most: Array, scheme: Scheme) -> tuple[Array, Array]:
    """The range that a scale has to cover. Adding zero turns -0.0 into 0.0."""
    if scheme.affine == "offset":
        return least + ZERO, most + ZERO
    return np.minimum(least, ZERO) + ZERO, np.maximum(most, ZERO) + ZERO


def global_scale_for(least: float, most: float, scheme: Scheme, rule: Rule) -> np.float32:
    """The global scale of a tensor whose finite values run from `least` to `most`."""
    with np.errstate(all="ignore"):
        span, reach, _ = _demand(*_bounds(F32(least), F32(most), scheme), scheme, rule)
        if not span > 0:
            return ONE
        wanted = span / (reach * F32(rule.global_top))
    return F32(min(max(wanted, rules.SMALLEST_GLOBAL_SCALE), rules.FLOAT32_MAX))


def _round_scale(span: Array, reach: Array, outer: Array, scheme: Scheme, rule: Rule) -> Array:
    """The bits of the stored scale's magnitude, as int64. `outer` is the global scale or 1."""
    stored = scale_type_of(scheme)
    wanted = np.minimum(span / reach / outer, F32(stored.largest))
    if stored.name != "e8m0":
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


def _fit_affine(
    low: Array, high: Array, scale: Array, scheme: Scheme, rule: Rule
) -> tuple[Array, Array]:
    """Zero points or offset bits that put the block's end on the table's, and which overflow."""
    element = element_of(scheme)
    end: Array = np.where(scale < 0, high, low)
    if scheme.affine == "zero_point":
        points = F32(element.bottom) - np.rint(_quotient(end, scale))
        points = np.clip(points, element.bottom, element.top)
        return points.astype(element.code_dtype), np.zeros(end.shape, bool)
    wanted = np.fmax(end - F32(element.bottom) * scale, -rules.FLOAT32_MAX)
    wanted = np.fmin(wanted, rules.FLOAT32_MAX)
    capped = np.clip(wanted, -rule.offset_cap, rule.offset_cap)
    return scale_type_of(scheme).to_bits(capped), np.abs(wanted) > rule.offset_limit


def _choose_scales(least: Array, most: Array, out: Parts, rule: Rule) -> int:
    """Fill `out`'s grids from each block's least and greatest value, and return the flags."""
    scheme, element, stored = out.scheme, out.element, out.scale_type
    outer = ONE if out.global_scale is None else out.global_scale
    non_finite: Array = ~(np.isfinite(least) & np.isfinite(most))
    negative: Array = (least < 0) & ~non_finite & (element.kind == "uint" and not scheme.affine)
    refused = non_finite | negative
    low, high = _bounds(np.where(refused, ZERO, least), np.where(refused, ZERO, most), scheme)
    span, reach, flip = _demand(low, high, scheme, rule)

    def attempt(bits: Array) -> tuple[Array | None, Array, Array]:
        """With these scales: the affine terms, which overflow, and which blocks decode to inf."""
        affine, overflow = out.affine, np.zeros(bits.shape, bool)
        if scheme.affine and not rule.affine_given:
            affine, overflow = _fit_affine(low, high, stored.to_float(bits) * outer, scheme, rule)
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
        magnitude, step = _round_scale(span, reach, outer, scheme, rule), 0
        while True:
            # Steps of 1, 1, 2, 4, ...: single ones could number millions for float32 scales.
            bits = (magnitude | np.where(flip & (magnitude > 0), stored.sign_bit, 0)).astype(
                stored.storage
            )
            affine, overflow, infinite = attempt(bits)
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


def _per_block(reduce: np.ufunc, x: Array, parts: Parts) -> Array:
    for axis, edge in enumerate(parts.block_shape):
        x = reduce.reduceat(x, list(range(0, x.shape[axis], edge)), axis)
    return x


def _per_value(parts: Parts) -> Scaling:
    grids = scaling_of(parts.scheme, parts.scale_bits, parts.affine, parts.global_scale)
    return Scaling(*(g if g is None else spread(g, parts.shape, parts.block_shape) for g in grids))


def _search_scales(
    x: Array, importance: Array, least: Array, most: Array, out: Parts, rule: Rule
) -> None:
    """Replace the peak rule's scales in `out` wherever a candidate has less weighted error."""
    scheme, element, stored = out.scheme, out.element, out.scale_type
    outer = ONE if out.global_scale is None else out.global_scale
    low, high = _bounds(least, most, scheme)
    span, reach, flip = _demand(low, high, scheme, rule)
    exact, weights = x.astype(np.float64), importance.astype(np.float64)

    def error_of(parts: Parts) -> Array:
        scaling = _per_value(parts)
        decoded = decode(encode(x, element, scaling), element, scaling)
        finite = np.where(np.abs(decoded) < rule.value_limit, decoded, np.inf)
        return _per_block(np.add, weights * (exact - finite) ** 2, out)

    scale = stored.to_float(out.scale_bits) * outer
    # A block whose scale is zero or NaN keeps it, since nothing is less than NaN.
    best = np.where(np.abs(scale) > 0, error_of(out), np.nan)

    def consider(magnitude: Array, negative: Array, low: Array) -> None:
        magnitude = np.clip(magnitude, int(stored.name != "e8m0"), stored.largest_bits)
        bits = (magnitude | np.where(negative, stored.sign_bit, 0)).astype(stored.storage)
        trial = replace(out, scale_bits=bits)
        if scheme.affine:
            trial.affine, _ = _fit_affine(low, high, stored.to_float(bits) * outer, scheme, rule)
        error = error_of(trial)
        better = error < best * MARGIN
        for kept, new in (best, error), (out.scale_bits, bits), (out.affine, trial.affine):
            if kept is not None and new is not None:
                np.copyto(kept, new, where=better)

    assert rule.candidates is not None
    for factor, nudge, negate, inset in rule.candidates:
        magnitude = _round_scale(span * factor, reach, outer, scheme, rule) + int(nudge)
        consider(magnitude, flip ^ bool(negate), low + (inset * high - inset * low))
    if refits(scheme):
        values = element.table[encode(x, element, _per_value(out))].astype(np.float64)
        sums = [_per_block(np.add, weights * values * term, out) for term in (exact, values)]
        fitted = (sums[0] / sums[1]).astype(F32)
        fitted = np.where(np.isfinite(fitted), fitted, ZERO)
        consider(_round_scale(np.abs(fitted), ONE, outer, scheme, rule), fitted < 0, low)


class Unshuffled(Shuffled):
    """The reference has no layout of its own."""

    def __init__(self, backend: Backend, parts: Parts) -> None:
        self.backend, self.parts = backend, parts
        self.shape, self.dtype, self.nbytes = parts.shape, parts.dtype, parts.nbytes


class ReferenceBackend(HostArrays):
    def quantize(
        self, x: Array, out: Parts, rule: Rule, check: bool, importance: Array | None
    ) -> int:
        element = out.element
        with np.errstate(all="ignore"):
            x = x.astype(F32)
            if out.global_scale is not None and not rule.global_given:
                finite = x[np.isfinite(x)]
                low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
                out.global_scale[...] = global_scale_for(low, high, out.scheme, rule)
            least, most = _per_block(np.minimum, x, out), _per_block(np.maximum, x, out)
            flags = _choose_scales(least, most, out, rule)
            if rule.method == "search":
                _search_scales(x, ONE if importance is None else importance, least, most, out, rule)
            out.words[...] = pack(encode(x, element, _per_value(out)), element.bits)
        return flags

    def dequantize(self, parts: Parts, out: Array) -> None:
        element = parts.element
        with np.errstate(all="ignore"):
            fields = unpack(parts.words, element.bits, parts.shape[-1])
            out[...] = decode(fields, element, _per_value(parts))

    def matmul(self, a: Array | Parts, b: Parts | Shuffled, out: Array) -> None:
        weights = self.unshuffle(b) if isinstance(b, Shuffled) else b
        with np.errstate(all="ignore"):
            out[...] = self._dense(a) @ self._dense(weights).T

    def _dense(self, operand: Array | Parts) -> Array:
        """In float64, so that the product is as good as exact before its one rounding."""
        if not isinstance(operand, Parts):
            return operand.astype(np.float64)
        dense = np.empty(operand.shape, np.float64)
        self.dequantize(operand.lines(), dense.transpose(axis_last(2, operand.axis)))
        return dense

    def preshuffle(self, parts: Parts) -> Shuffled:
        return Unshuffled(self, parts)

    def unshuffle(self, shuffled: Shuffled) -> Parts:
        assert isinstance(shuffled, Unshuffled)
        return shuffled.parts
