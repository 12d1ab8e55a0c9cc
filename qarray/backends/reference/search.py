"""The search for scales, over each block's weighted sums, whoever computes them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ..._common import Array
from ..._parts import Parts, per_inner_block
from ..._scheme.candidates import LEAST_VARIANCE, MARGIN, Anchor, Candidate
from ..._scheme.rules import Rule
from .codec import (
    F32,
    HALF,
    ONE,
    ZERO,
    decode,
    encode,
    outer_terms,
    per_block,
    per_block_scaling,
    per_global_block,
    per_value,
)
from .scales import (
    bounds_of,
    demand_of,
    fit_affine,
    round_offset,
    round_scale,
    set_globals,
    with_sign,
)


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

    def moments(self, parts: Parts, signs: bool) -> Moments:
        """With `signs`, each value counts as the sign of `x`, whatever its code."""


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

    def moments(self, parts: Parts, signs: bool) -> Moments:
        values, errors = self._values_and_errors(parts)
        values = np.where(self.x < 0, -1.0, 1.0) if signs else values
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
    scale, point, offset = per_block_scaling(best)
    point, offset = ZERO if point is None else point, ZERO if offset is None else offset
    if to != Anchor.BEST:
        sums = scorer.moments(best, signs=to == Anchor.ABSMEAN)
        mean_value, mean_target = sums.values / sums.weights, sums.targets / sums.weights
    if to == Anchor.MEAN:
        mean = (mean_target + mean_value * scale + offset).astype(F32)
        half = anchor.high * F32(0.5) - anchor.low * F32(0.5)
        return anchor._replace(low=mean - half, high=mean + half)
    if to in (Anchor.FIT, Anchor.ABSMEAN):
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


def _regridded(anchor: Range, headroom: float, best: Parts, rule: Rule) -> Parts:
    """With the global terms under which the anchors' greatest scale and offset take the ends."""
    trial, scale = best.converted(np.ndarray.copy), anchor.span / anchor.reach
    up, down, depth = (
        per_global_block(np.fmax, term, best) * F32(headroom)
        for term in (
            np.where(anchor.flip, ZERO, scale),
            np.where(anchor.flip, scale, ZERO),
            F32(best.element.bottom) * scale - anchor.low,
        )
    )
    set_globals((np.maximum(up, down), ONE, down > up), -depth, trial, rule)
    return trial


def _proposed(
    candidate: Candidate, anchor: Range, searched: Array, under: Parts, rule: Rule
) -> Parts:
    """A candidate's scales, zero points and offsets, under the global terms of `under`."""
    scheme, stored, inset = under.scheme, under.scale_type, candidate.inset
    (outer, outer_offset), span = outer_terms(under), anchor.span * candidate.factor
    magnitude = round_scale(span, anchor.reach, outer, scheme, rule) + int(candidate.nudge)
    magnitude = np.clip(magnitude, stored.smallest_bits, stored.largest_bits) * searched
    bits = with_sign(magnitude, anchor.flip ^ bool(candidate.negate), outer, scheme)
    trial, scale = replace(under, scale_bits=bits), stored.to_float(bits) * outer
    low = anchor.low + (inset * anchor.high - inset * anchor.low)
    if outer_offset is not None:  # a coarse scale misses the range's width, so keep its centre
        low += (span / anchor.reach - scale) * (F32(rule.reach) * HALF)
        wanted = np.nan_to_num(low - F32(under.element.bottom) * scale, nan=-np.inf)
        trial.affine, _ = round_offset(wanted, outer_offset, scheme, rule, candidate.slide)
    elif scheme.affine:
        trial.affine, _ = fit_affine(low, anchor.high, scale, None, scheme, rule)
    return trial


def search_scales(least: Array, most: Array, out: Parts, rule: Rule, scorer: Scorer) -> None:
    """Replace the peak rule's terms in `out` wherever a candidate has less weighted error."""
    scheme, element = out.scheme, out.element
    ends = np.stack(bounds_of(least, most, scheme))
    anchor = Range(*demand_of(ends[0], ends[1], scheme, rule), ends[0], ends[1])
    searched = np.abs(per_block_scaling(out).scale) > 0  # zero and NaN scales stay
    best = scorer.errors(out)

    assert rule.candidates is not None
    for candidate in map(Candidate._make, rule.candidates):
        if candidate.anchor != Anchor.STAYS:
            anchor = _moved(anchor, candidate.anchor, out, scorer, rule)
        under = _regridded(anchor, candidate.headroom, out, rule) if candidate.headroom else out
        trial = _proposed(candidate, anchor, searched, under, rule)
        scaling = per_block_scaling(trial)
        decoded_ends = decode(encode(ends, element, scaling), element, scaling)
        finite = (np.abs(decoded_ends) < rule.value_limit).all(axis=0)
        errors = np.where(finite, scorer.errors(trial), np.inf)
        if candidate.headroom:  # the blocks of a global block change together or not at all
            new, old = (per_global_block(np.add, each, out) for each in (errors, best))
            together = new < old * MARGIN
            _keep(together, (out.global_scale, trial.global_scale))
            _keep(together, (out.global_offset, trial.global_offset))
            better = per_inner_block(together, out.layout) > 0
        else:
            better = searched & (errors < best * MARGIN)
        _keep(
            better, (best, errors), (out.scale_bits, trial.scale_bits), (out.affine, trial.affine)
        )


def _keep(where: Array, *pairs: tuple[Array | None, Array | None]) -> None:
    for kept, new in pairs:
        if kept is not None and new is not None:
            np.copyto(kept, new, where=where)
