"""From values to codes and back, under known scales."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._common import Array
from ..._parts import Parts, per_inner_block
from ..._scheme import Scheme, scale_type_of
from ..._scheme.blocks import spread
from ..._scheme.elements import SMALL_FLOATS, Element
from ..._scheme.noise import NOISE_BITS
from ..._scheme.rules import Rule

F32 = np.float32
ZERO, ONE, HALF = F32(0), F32(1), F32(0.5)


class Scaling(NamedTuple):
    """The float32 terms that decode a block."""

    scale: Array  # the inner scale times the global scale
    zero_point: Array | None
    offset: Array | None


def scaling_of(
    scheme: Scheme,
    scale_bits: Array,
    affine: Array | None,
    global_scale: Array | None,
    global_offset: Array | None = None,
) -> Scaling:
    """The global terms are float32, and broadcast against the inner ones."""
    scale = scale_type_of(scheme).to_float(scale_bits)
    if global_scale is not None:
        scale = scale * global_scale
    if affine is None:
        return Scaling(scale, None, None)
    if scheme.affine == "zero_point":
        return Scaling(scale, affine.astype(F32), None)
    offset = scale_type_of(scheme).to_float(affine)
    return Scaling(scale, None, offset if global_offset is None else offset * global_offset)


def outer_terms(parts: Parts) -> tuple[Array, Array | None]:
    """The float32 global scale over each block, or 1, and its global offset."""
    scale, offset = (
        term if term is None else per_inner_block(term, parts.layout)
        for term in (parts.global_scale, parts.global_offset)
    )
    return np.asarray(ONE) if scale is None else scale, offset


def per_block_scaling(parts: Parts) -> Scaling:
    return scaling_of(parts.scheme, parts.scale_bits, parts.affine, *outer_terms(parts))


def divided(x: Array, scale: Array) -> Array:
    return np.where(np.abs(scale) > 0, x / scale, ZERO)  # zero under a zero or NaN scale


def _quotient(x: Array, scaling: Scaling) -> Array:
    return divided(x if scaling.offset is None else x - scaling.offset, scaling.scale)


def encode(x: Array, element: Element, scaling: Scaling) -> Array:
    """The bit patterns of the codes nearest to `x`."""
    return _nearest(_quotient(x, scaling), element, scaling)


def encode_by_neighbours(
    x: Array, element: Element, scaling: Scaling, rule: Rule, noise: Array | None
) -> Array:
    """The level below or above, as the rule says. The nearest if that one decodes to infinity."""
    point = ZERO if scaling.zero_point is None else scaling.zero_point
    wanted = np.clip(_quotient(x, scaling), F32(element.bottom) - point, F32(element.top) - point)
    if noise is None:
        level = _directed(wanted, element, away=rule.rounding == "away")
    else:
        level = _drawn(wanted, element, noise)
    fields = _nearest(level, element, scaling)
    finite = np.abs(decode(fields, element, scaling)) < rule.value_limit
    return np.where(finite, fields, encode(x, element, scaling))


def _neighbours(wanted: Array, element: Element) -> tuple[Array, Array]:
    """The level that is at most `wanted`, and the next one if there is one."""
    if element.is_integer:
        return np.floor(wanted), np.floor(wanted) + ONE
    levels = element.levels.astype(F32)
    rank = np.searchsorted(levels, wanted, side="right") - 1
    return levels[rank], levels[np.minimum(rank + 1, len(levels) - 1)]


def _directed(wanted: Array, element: Element, away: bool) -> Array:
    below, above = _neighbours(wanted, element)
    middle = (below.astype(np.float64) + above) / 2  # positive if `above` is farther from zero
    if away:
        rises = (wanted > middle) | ((wanted == middle) & (middle > 0))
    else:
        rises = (middle < 0) | ((middle == 0) & (wanted > 0))
    level = np.where(rises & (wanted > below), above, below)
    return np.copysign(level, wanted) if element.kind == "float" else level


def _drawn(wanted: Array, element: Element, noise: Array) -> Array:
    """Either neighbour, the nearer the likelier."""
    if element.is_integer:
        return ((_fixed_point(wanted) + noise) >> NOISE_BITS).astype(F32)
    size = np.abs(wanted) if element.kind == "float" else wanted
    below, above = _neighbours(size, element)
    if element.kind == "float":  # whose gaps are powers of two
        rises = (_fixed_point(divided(size - below, above - below)) + noise) >> NOISE_BITS > 0
        return np.copysign(np.where(rises, above, below), wanted)
    rises = noise.astype(F32) * ((above - below) * F32(2**-NOISE_BITS)) < size - below
    return np.where(rises, above, below)


def _fixed_point(steps: Array) -> Array:
    return (steps * F32(2**NOISE_BITS)).astype(np.int32)


def _nearest(quotient: Array, element: Element, scaling: Scaling) -> Array:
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


def per_block(reduce: np.ufunc, x: Array, parts: Parts) -> Array:
    for axis, edge in enumerate(parts.block_shape):
        x = reduce.reduceat(x, list(range(0, x.shape[axis], edge)), axis)
    return x


def per_global_block(reduce: np.ufunc, grid: Array, parts: Parts) -> Array:
    """From a grid with an entry for each block."""
    outer = parts.layout.global_shape
    if outer is None:
        return np.asarray(reduce.reduce(grid, axis=None))
    for axis, (extent, edge) in enumerate(zip(parts.shape, parts.block_shape, strict=True)):
        grid = reduce.reduceat(grid, [at // edge for at in range(0, extent, outer[axis])], axis)
    return grid


def per_value(parts: Parts) -> Scaling:
    grids = per_block_scaling(parts)
    return Scaling(*(g if g is None else spread(g, parts.shape, parts.block_shape) for g in grids))
