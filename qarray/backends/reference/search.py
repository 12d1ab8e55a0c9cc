"""The search for scales, over each block's weighted sums, whoever computes them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ..._common import Array
from ..._parts import Parts
from ..._scheme.candidates import LEAST_VARIANCE, MARGIN, Anchor
from ..._scheme.rules import Rule
from .codec import F32, ONE, ZERO, decode, encode, per_block, per_value, scaling_of
from .scales import bounds_of, demand_of, fit_affine, round_scale


class Moments(NamedTuple):
    """Weighted float64 sums over each block, for fitting its terms to its codes.

    `value` is a code's table value less any zero point. `target` is what a fit should explain:
    `x`, or for an affine block its error, which cancels less.
    """

    products: Array  # target * value
    squares: Array  # value * value
    targets: Array
    values: Array
    weights: Array


class Scorer(Protocol):
    """Sums over each block of the input, when it is encoded under the scales of `parts`."""

    def errors(self, parts: Parts) -> Array:
        """The weighted squared error."""

    def moments(self, parts: Parts) -> Moments: ...


class ExactScorer(NamedTuple):
    x: Array
    importance: Array

    def _values_and_errors(self, parts: Parts) -> tuple[Array, Array]:
        element, scaling = parts.element, per_value(parts)
        fields = encode(self.x, element, scaling)
        values = element.table[fields].astype(np.float64)
        if scaling.zero_point is not None:
            values = values - scaling.zero_point
        return values, self.x.astype(np.float64) - decode(fields, element, scaling)

    def errors(self, parts: Parts) -> Array:
        return per_block(np.add, self.importance * self._values_and_errors(parts)[1] ** 2, parts)

    def moments(self, parts: Parts) -> Moments:
        values, errors = self._values_and_errors(parts)
        targets = errors if parts.scheme.affine else self.x.astype(np.float64)
        terms = targets * values, values**2, targets, values, np.ones(self.x.shape)
        return Moments(*(per_block(np.add, self.importance * term, parts) for term in terms))


class Range(NamedTuple):
    """A block's anchor. It wants the scale `span / reach`, negated where `flip`."""

    span: Array
    reach: Array
    flip: Array
    low: Array
    high: Array


def _moved(anchor: Range, to: Anchor, best: Parts, scorer: Scorer, rule: Rule) -> Range:
    scheme, bottom, reach = best.scheme, F32(best.element.bottom), F32(rule.reach)
    scale, point, offset = scaling_of(scheme, best.scale_bits, best.affine, best.global_scale)
    point, offset = ZERO if point is None else point, ZERO if offset is None else offset
    if to != Anchor.BEST:
        sums = scorer.moments(best)
        mean_value, mean_target = sums.values / sums.weights, sums.targets / sums.weights
    if to == Anchor.MEAN:
        mean = (mean_target + mean_value * scale + offset).astype(F32)
        half = anchor.high * F32(0.5) - anchor.low * F32(0.5)
        return anchor._replace(low=mean - half, high=mean + half)
    if to == Anchor.FIT:
        slope = sums.products / sums.squares
        if scheme.affine == "offset":
            variance = sums.squares - sums.values * mean_value
            slope = (sums.products - sums.values * mean_target) / variance
            slope = np.where(variance > LEAST_VARIANCE * sums.squares, slope, 0)
            offset = (offset + (mean_target - slope * mean_value)).astype(F32)
        scale = ((scale if scheme.affine else 0) + slope).astype(F32)
        scale = np.where(np.isfinite(scale), scale, ZERO)
    low = (bottom - point) * scale + offset
    high = low + np.abs(scale) * reach
    return Range(np.abs(scale), ONE, (scale < 0) & (not scheme.affine), low, high)


def search_scales(least: Array, most: Array, out: Parts, rule: Rule, scorer: Scorer) -> None:
    """Replace the peak rule's scales in `out` wherever a candidate has less weighted error."""
    scheme, element, stored = out.scheme, out.element, out.scale_type
    outer = ONE if out.global_scale is None else out.global_scale
    ends = np.stack(bounds_of(least, most, scheme))
    anchor = Range(*demand_of(ends[0], ends[1], scheme, rule), ends[0], ends[1])
    searched = np.abs(stored.to_float(out.scale_bits) * outer) > 0  # zero and NaN scales stay
    best = scorer.errors(out)

    assert rule.candidates is not None
    for factor, nudge, negate, inset, moves in rule.candidates:
        if moves != Anchor.STAYS:
            anchor = _moved(anchor, moves, out, scorer, rule)
        magnitude = round_scale(anchor.span * factor, anchor.reach, outer, scheme, rule)
        magnitude = np.clip(magnitude + int(nudge), stored.smallest_bits, stored.largest_bits)
        bits = magnitude | np.where(anchor.flip ^ bool(negate), stored.sign_bit, 0)
        trial = replace(out, scale_bits=bits.astype(stored.storage))
        if scheme.affine:
            low = anchor.low + (inset * anchor.high - inset * anchor.low)
            scale = stored.to_float(trial.scale_bits) * outer
            trial.affine, _ = fit_affine(low, anchor.high, scale, scheme, rule)
        scaling = scaling_of(scheme, trial.scale_bits, trial.affine, outer)
        decoded_ends = decode(encode(ends, element, scaling), element, scaling)
        errors = scorer.errors(trial)
        better = searched & (errors < best * MARGIN)
        better &= (np.abs(decoded_ends) < rule.value_limit).all(axis=0)
        for kept, new in (
            (best, errors),
            (out.scale_bits, trial.scale_bits),
            (out.affine, trial.affine),
        ):
            if kept is not None and new is not None:
                np.copyto(kept, new, where=better)
