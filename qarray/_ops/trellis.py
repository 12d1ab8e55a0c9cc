"""Encoding trellis formats, on the host: a scale for each line, then each block's best path."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import backends
from .._common import FLOAT32, FLOAT64, Array, ceil_div
from .._parts import Layout, Parts
from .._parts.packing import pack, word_count
from .._scheme import rules
from .._scheme.trellises import BLOCK, START_BITS, Trellis
from ..backends.protocol import Backend, Wanted

LARGEST_SCALE = 15
HEADROOM = 1.15  # above the scale that a line's largest block seems to need
TRIES = (0, -1, 1, -2, 2)  # scales, around that guess; feedback takes the first three
SLAB_VALUES = 1 << 18


def check_options(layout: Layout, method: str, given: frozenset[str], rounding: str) -> None:
    name = layout.element.name
    for option, asked in (
        (f"method={method!r}", method not in ("auto", "search")),
        (f"rounding={rounding!r}", rounding != "nearest"),
        (" and ".join(sorted(given)), bool(given)),
    ):
        if asked:
            raise ValueError(
                f"{name} searches for a block's scale and all its codes together, so {option} "
                "cannot apply; leave it out, or use a format that rounds each value, such as cb4"
            )
    lines = layout.lines()
    wanted = [(*[1] * (lines.ndim - 1), edge) for edge in (lines.shape[-1], BLOCK)]
    if layout.size and lines.levels != wanted:
        raise ValueError(
            f"{name} is encoded in blocks of {BLOCK} under a global scale for each line, not in "
            f"{layout.block_shape} under {layout.global_shape}; use the preset as it is"
        )


def _sizes(trellis: Trellis, values: Array) -> Array:
    """The scale that each block of `[columns, blocks]` seems to need."""
    spread = np.sqrt(np.einsum("ij,ij->j", values, values) / len(values))
    return np.maximum(spread, np.maximum(values.max(0), -values.min(0)) / 3) / trellis.sigma


def best_paths(trellis: Trellis, wanted: Wanted) -> tuple[Array, Array, Array]:
    """Codes and values like `wanted.values`, and each block's header."""
    values, roots, shares = wanted
    search, guess = backends.host().search_trellis, np.rint(_sizes(trellis, values))
    unrounded = values if shares is None else values + np.triu(shares, 1).T @ values
    least = np.square(unrounded * roots).sum(0)  # under a scale of zero
    path, scales = np.zeros(values.shape, np.uint16), np.zeros(least.shape, np.uint8)
    for step in TRIES if shares is None else TRIES[:3]:
        tried = np.fmin(np.fmax(guess + step, 1), LARGEST_SCALE).astype(FLOAT32)
        windows, costs = search(trellis, wanted, tried)
        better, least = costs < least, np.fmin(costs, least)
        np.copyto(path, windows, where=better)
        np.copyto(scales, tried, "unsafe", where=better)
    headers = scales << START_BITS | (path[0] >> trellis.bits).astype(np.uint8)
    codes = path.astype(np.uint8) & 2**trellis.bits - 1
    return codes, trellis.window_levels.take(path) * scales, headers


def finite_scales(scales: Array, peaks: Array, limit: float) -> Array:
    """Lines' scales, made smaller where their greatest level times scale would reach `limit`."""
    most = min(limit, rules.FLOAT32_MAX) * (1 - 2.0**-20) / np.maximum(peaks, 1).astype(FLOAT64)
    return np.minimum(scales, most).astype(FLOAT32)


def _blocks(lines: Array) -> list[Array]:
    """As `[columns, blocks]`: the whole blocks, and then any short last ones."""
    whole = lines.shape[1] // BLOCK * BLOCK
    pieces = lines[:, :whole].reshape(-1, BLOCK), lines[:, whole:]
    return [np.ascontiguousarray(piece.T) for piece in pieces if piece.size]


def _rows(array: Array, index: tuple[Array, ...], span: slice) -> Array:
    return array[(*index, span)].astype(FLOAT32).reshape(-1, span.stop - span.start)


@np.errstate(all="ignore")
def fill(backend: Backend, limit: float, x: Array, out: Parts, importance: Any) -> int:
    """A `Quantize`, for any back end's arrays."""
    trellis, (*lead, length) = out.element.trellis, out.shape
    assert trellis
    x, count = backend.to_host(x), math.prod(lead)
    if importance is not None:
        stored = tuple(slice(None if stride else 1) for stride in importance.strides)
        importance = np.broadcast_to(backend.to_host(importance[stored]), x.shape)
    words = np.empty((count, word_count(length, trellis.bits)), np.uint32)
    headers, scales = np.empty((count, ceil_div(length, BLOCK)), np.uint8), np.empty(count, FLOAT32)
    spans = [slice(at, min(at + SLAB_VALUES, length)) for at in range(0, length, SLAB_VALUES)]
    for top in range(0, count, height := max(SLAB_VALUES // length, 1)):
        rows = slice(top, min(top + height, count))
        index = np.unravel_index(np.arange(top, rows.stop), lead) if lead else ()
        lines, largest, peaks = rows.stop - top, 0.0, 0.0
        for span in spans:
            for block in _blocks(_rows(x, index, span).astype(FLOAT64)):
                largest = np.maximum(largest, _sizes(trellis, block).reshape(lines, -1).max(1))
        scale = np.maximum(largest * (HEADROOM / LARGEST_SCALE), 2.0**-149).astype(FLOAT32)
        scale = np.where(np.isfinite(largest), np.where(largest > 0, scale, 1), np.nan)
        for span in spans:
            values = _blocks(np.nan_to_num(_rows(x, index, span) / scale[:, None], copy=False))
            roots = [np.ones((len(block), 1), FLOAT32) for block in values]
            if importance is not None:
                roots = _blocks(np.sqrt(_rows(importance, index, span)))
            found = [
                best_paths(trellis, Wanted(*pair, None)) for pair in zip(values, roots, strict=True)
            ]
            codes, rounded, marks = (
                np.hstack([each.T.reshape(lines, -1) for each in kind])
                for kind in zip(*found, strict=True)
            )
            ends = (word_count(end, trellis.bits) for end in (span.start, span.stop))
            words[rows, slice(*ends)] = pack(codes, trellis.bits)
            headers[rows, span.start // BLOCK : ceil_div(span.stop, BLOCK)] = marks
            peaks = np.maximum(peaks, np.abs(rounded).max(1))
        scales[rows] = finite_scales(scale, peaks, limit)
    with backend.active():
        arrays: list[Array] = [words, headers, scales]
        for target, array in zip(out.arrays().values(), arrays, strict=True):
            target[...] = backend.from_host(array.reshape(target.shape))
    return rules.NON_FINITE if np.isnan(scales).any() else rules.HELD
