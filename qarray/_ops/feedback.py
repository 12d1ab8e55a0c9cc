"""Quantizing with error feedback: each column is rounded against the errors already made.

The ordinary quantizer goes first. It checks the input, chooses the global terms, and gives each
block terms to start from. Then the columns go by in groups, as `hessian` orders them. A short
block of one row is a group, which tries other terms too; any other block keeps the first ones.
At the end, the rounded values are encoded under the terms that were kept.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from .. import backends
from .._common import FLOAT32, Array, Shape, ceil_div
from .._parts import Layout, Parts, as_lines
from .._parts.packing import pack
from .._scheme import Scheme
from .._scheme.blocks import check_axis
from .._scheme.candidates import trials
from .._scheme.rules import Rounding, Rule, make_rule
from ..backends.protocol import Backend, Dense, QuantizeProblem, Trials, Wanted
from . import quantize as ordinary
from . import trellis
from .hessian import Factors, Hessian, Hessians
from .plans import planned
from .supplied import Supplied

LONGEST_TRIED = 256  # the longest block that tries other terms
GROUP = 32  # columns that are rounded at once under fixed terms
PANEL = 128  # columns that take all earlier errors in one product
SLAB_VALUES, SLAB_ROWS = 1 << 23, (1024, 8192)  # worked on at once, and the least and most rows
BAND = 64  # rows that are transposed at once


def quantize(
    x: Array,
    hessian: Any,
    scheme: Scheme | str,
    axis: Any,
    method: Any,
    importance: Any,
    supplied: Supplied | None,
    checked: bool,
    rounding: Rounding,
) -> Parts:
    if importance is not None:
        raise ValueError("hessian's diagonal is the importance already; drop importance")
    if (mode := rounding.mode) != "nearest":
        raise ValueError(f"hessian chooses every code, so rounding={mode!r} cannot; drop one")
    backend, axis = backends.for_array(x), check_axis(axis, x.ndim)
    values = as_lines(x, axis)
    if not isinstance(hessian, Hessian | Hessians):
        hessian = Hessian(hessian, backend, values.shape[-1])
    hessians = hessian if isinstance(hessian, Hessians) else [hessian]
    searches = isinstance(method, str) and method in ("auto", "search")
    searches = searches and not (supplied and supplied.scales is not None)
    if searches:
        shape = [x.shape[i] if i == axis else 1 if i else len(hessians) for i in range(x.ndim)]
        importance = np.reshape([each.importance for each in hessians], shape)
    first = ordinary.quantize(x, scheme, axis, method, importance, supplied, checked, rounding)
    if x.size:
        with backend.active(), np.errstate(all="ignore"):
            _improve(backend, values, first.lines(), hessians, searches)
    return first


def _improve(
    backend: Backend, x: Array, out: Parts, hessians: list[Hessian], searches: bool
) -> None:
    """Each of `hessians` serves an equal run of the lines."""
    *others, length = out.shape
    *height, width = map(min, out.block_shape, out.shape)
    tries = searches and math.prod(height) == 1 and width <= LONGEST_TRIED
    x = x.reshape(math.prod(others), length)
    rounded, rows = backend.empty(x.shape, FLOAT32), len(x) // len(hessians)
    given = make_rule(out.scheme, "given", out.dtype, True, out.affine is not None)
    count = ceil_div(rows, ceil_div(rows, int(np.clip(SLAB_VALUES // length, *SLAB_ROWS))))
    for start, hessian in zip(range(0, len(x), rows), hessians, strict=True):
        factors = hessian.factors(width if tries else None, GROUP, sorts=not out.element.trellis)
        for top in range(start, start + rows, count):
            stop = min(top + count, start + rows)
            kind = _Paths if out.element.trellis else _Tried if tries else _Terms
            terms = kind(backend, out, range(top, stop), given.value_limit)
            _round_slab(backend, x[top:stop], rounded[top:stop], factors, terms)
    if not out.element.trellis:
        _fill(backend, rounded.reshape(out.shape), out, given)


def _round_slab(
    backend: Backend, x: Array, rounded: Array, factors: Factors, terms: _Terms
) -> None:
    order, inverse = map(backend.from_host, (factors.order, np.argsort(factors.order)))
    columns = backend.empty(x.shape[::-1], FLOAT32)
    bands = [slice(at, at + BAND) for at in range(0, len(x), BAND)]
    for band in bands:
        columns[:, band] = x[band].take(order, axis=1).T
    terms.prepare(columns)
    _round_in_turn(backend, columns, factors, terms)
    terms.keep()
    for band in bands:
        rounded[band] = columns[:, band].take(inverse, axis=0).T


def _round_in_turn(backend: Backend, columns: Array, factors: Factors, terms: _Terms) -> None:
    """Replace `columns`, which is `[K, rows]` in the factors' order, with their rounded values."""
    xp, (order, edges, weights, pivots) = backend.xp, factors
    errors = xp.empty_like(columns)
    first = last = 0
    for start, stop in pairwise(edges):
        if stop > last:
            first, last = (
                start,
                next(edge for edge in edges if edge >= min(start + PANEL, edges[-1])),
            )
            panel = columns[first:last] + (
                weights[first:last, :first] @ errors[:first] if first else 0
            )
        here, wanted = slice(start, stop), panel[start - first : stop - first]
        if start > first:
            wanted += weights[here, first:start] @ errors[first:start]
        rounded = terms.round(order[here], columns[here], wanted, weights[here, here], pivots[here])
        xp.subtract(columns[here], rounded, out=errors[here])
        columns[here] = rounded


def _fill(backend: Backend, x: Array, out: Parts, rule: Rule) -> None:
    problem = QuantizeProblem(Dense.of(x), out.layout, rule, None, False)
    planned((backend, problem), backend.plan_quantize, problem)(x, out, None)


def _cells(rows: range, shape: Shape, block: Shape) -> Array:
    """For each of these lines of an array, the line of a grid of blocks that stands over it."""
    places = np.unravel_index(np.arange(rows.start, rows.stop), (1, *shape[:-1]))[1:]
    cells = np.zeros(len(rows), np.intp)
    for place, extent, edge in zip(places, shape, block, strict=False):
        cells = cells * ceil_div(extent, edge) + place // edge
    return cells


class _Terms:
    """The stored terms of some lines, as grids with those lines last. They stay as they are."""

    def __init__(self, backend: Backend, parts: Parts, rows: range, limit: float) -> None:
        self._backend, self._parts, self._rows, self.scheme = backend, parts, rows, parts.scheme
        self._limit, self._picks = limit, backend.empty((len(rows),), np.dtype(np.int32))
        outer = parts.layout.global_shape or parts.shape
        self._width, self._global_width = parts.block_shape[-1], outer[-1]
        self._inner = self._transposed(parts.block_shape, parts.scale_bits, parts.affine)
        self._outer = self._transposed(outer, parts.global_scale, parts.global_offset)

    def _transposed(self, block: Shape, *grids: Array | None) -> list[Array]:
        cells = self._backend.from_host(_cells(self._rows, self._parts.shape, block))
        across = ceil_div(self._parts.shape[-1], block[-1])
        return [grid.reshape(-1, across)[cells].T.copy() for grid in grids if grid is not None]

    def _widened(self, inner: list[Array], outer: list[Array]) -> tuple[Array, Array]:
        zero_points = self.scheme.affine == "zero_point"
        terms = [
            bits.astype(FLOAT32)
            if index and zero_points
            else self._backend.widen(bits, self._parts)
            for index, bits in enumerate(inner)
        ]
        for term, factor in zip(terms, outer, strict=False):
            term *= factor.astype(FLOAT32, copy=False)
        return terms[0], terms[-1]

    def prepare(self, columns: Array) -> None:
        """Put `[K, rows]` values in the units that `round` works in."""

    def round(
        self, columns: Array, original: Array, wanted: Array, shares: Array, pivots: Array
    ) -> Array:
        """The decoded values of a group, whose host indices are `columns`."""
        xp, low, high = self._backend.xp, wanted.min(axis=0), wanted.max(axis=0)
        units = 1 / xp.maximum(xp.maximum(high, -low), 2.0**-126)
        tried, rounded = self.tried(columns, low, high), xp.empty_like(wanted)
        block = Trials(original, wanted, shares, pivots, units, *tried, self._limit)
        self._backend.round_with_feedback(self.scheme, block, rounded, self._picks)
        self.pick(self._picks)
        return rounded

    def tried(self, columns: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """`Trials`' scales and shifts, for columns whose best float values have this range."""
        inner, outer = (
            [grid[self._backend.from_host(columns // width)][None] for grid in grids]
            for grids, width in ((self._inner, self._width), (self._outer, self._global_width))
        )
        return self._widened(inner, outer)

    def pick(self, picks: Array) -> None:
        """Each line's choice among the last trials."""

    def keep(self) -> None:
        """Store what was picked."""


class _Tried(_Terms):
    """Terms that may change. The first trial is the stored one; the peak rule makes the others."""

    def __init__(self, backend: Backend, parts: Parts, rows: range, limit: float) -> None:
        super().__init__(backend, parts, rows, limit)
        scheme, saturating = parts.scheme, Rounding(saturates=True)
        self._rule = rule = make_rule(scheme, "peak", parts.dtype, True, False, rounding=saturating)
        changes = trials(scheme, rule.reach, rule.flips, min(self._width, parts.shape[-1]))
        (count, ends), lines = changes.shape, len(rows)
        self._changes, self._lines = backend.from_host(changes), backend.xp.arange(lines)
        # Each trial's range is a block of its own, under its line's global terms.
        outer = (count, ends) if scheme.two_level else None
        layout = Layout(scheme, (count, lines * ends), 1, (1, ends), parts.dtype, outer)
        self._ranges = backend.empty((count, lines, ends), FLOAT32)
        self._bits = [backend.empty((1 + count, lines), grid.dtype) for grid in self._inner]
        words = backend.empty(*layout.stored()["words"])
        self._proposed = Parts(layout, words, *(bits[1:] for bits in self._bits))

    def tried(self, columns: Array, low: Array, high: Array) -> tuple[Array, Array]:
        xp, changes, ranges = self._backend.xp, self._changes, self._ranges
        self._block, cell = int(columns[0]) // self._width, int(columns[0]) // self._global_width
        if self.scheme.affine:
            ranges[..., 0] = low + changes[:, :1] * (high - low)
            ranges[..., 1] = high - changes[:, 1:] * (high - low)
        elif self._parts.element.kind == "uint":
            xp.multiply(changes, xp.maximum(high, 0), out=ranges[..., 0])
        else:
            xp.multiply(changes, xp.where(-low >= high, low, high), out=ranges[..., 0])
        outer = [grid[cell : cell + 1] for grid in self._outer]
        # Copies, since a range that is not finite spoils its global scale.
        copies = {
            name: grid.copy()
            for name, grid in zip(("global_scale", "global_offset"), outer, strict=False)
        }
        proposed = replace(self._proposed, **copies)
        _fill(self._backend, ranges.reshape(proposed.shape), proposed, self._rule)
        for bits, grid in zip(self._bits, self._inner, strict=True):
            bits[0] = grid[self._block]
        return self._widened([bits[:, None] for bits in self._bits], outer)

    def pick(self, picks: Array) -> None:
        for bits, grid in zip(self._bits, self._inner, strict=True):
            grid[self._block] = bits[picks, self._lines]

    def keep(self) -> None:
        rows = slice(self._rows.start, self._rows.stop)
        arrays = self._parts.arrays()
        for name, grid in zip(("scale_bits", "affine"), self._inner, strict=False):
            arrays[name].reshape(-1, len(grid))[rows] = grid.T


class _Paths(_Terms):
    """A trellis's codes and headers, which the host finds a block at a time."""

    def __init__(self, backend: Backend, parts: Parts, rows: range, limit: float) -> None:
        super().__init__(backend, parts, rows, limit)
        self._scales, self._peaks = backend.to_host(self._outer[0][0]), np.zeros(len(rows), FLOAT32)
        self._codes = np.empty((parts.shape[-1], len(rows)), np.uint8)
        self._headers = np.empty(self._inner[0].shape, np.uint8)

    def prepare(self, columns: Array) -> None:
        columns /= self._outer[0]

    def round(
        self, columns: Array, original: Array, wanted: Array, shares: Array, pivots: Array
    ) -> Array:
        backend, element = self._backend, self._parts.element
        assert element.trellis
        wanted, shares, pivots = (backend.to_host(each.copy()) for each in (wanted, shares, pivots))
        values = np.nan_to_num(wanted)  # a line that is not finite still needs some path
        block = Wanted(values, np.sqrt(pivots)[:, None], shares)
        codes, rounded, headers = trellis.best_paths(element.trellis, block)
        self._codes[columns], self._headers[columns[0] // self._width] = codes, headers
        np.maximum(self._peaks, np.abs(rounded).max(0), out=self._peaks)
        return backend.from_host(rounded)

    def keep(self) -> None:
        parts, rows = self._parts, slice(self._rows.start, self._rows.stop)
        scales = trellis.finite_scales(self._scales, self._peaks, self._limit)[:, None]
        found = pack(self._codes.T, parts.element.bits), self._headers.T.copy(), scales
        for target, array in zip(parts.arrays().values(), found, strict=True):
            target.reshape(-1, array.shape[1])[rows] = self._backend.from_host(array)
