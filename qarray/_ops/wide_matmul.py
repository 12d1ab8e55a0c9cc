"""The products that no kernel takes: those in float64, and those of two dense arrays."""

from __future__ import annotations

from typing import Any

from .._common import FLOAT32, FLOAT64, Array
from .._parts import Parts
from .._parts.spans import WINDOW_VALUES, windows
from ..backends.protocol import Backend
from .dequantize import decode


def multiply_dense(backend: Backend, wide: bool, a: Array, b: Array, out: Array) -> None:
    """`out = a @ b.T`."""
    with backend.active():
        xp, total = backend.xp, FLOAT64 if wide else FLOAT32
        out[...] = xp.asarray(a, total) @ xp.asarray(b, total).T


def multiply_in_float64(backend: Backend, a: Array | Parts, b: Any, out: Array) -> None:
    """`out = a @ b.T`, a decoded window at a time."""
    with backend.active():
        total = out if out.dtype == FLOAT64 else backend.empty(out.shape, FLOAT64)
        total.fill(0)
        if isinstance(a, Parts):
            for rows, depth, window in windows(a):
                _add_product(backend, decode(backend, window, FLOAT64), depth, b, total[rows])
        else:
            _add_product(backend, a, slice(0, a.shape[1]), b, total)
        if total is not out:
            out[...] = total


def _add_product(backend: Backend, a: Array, depth: slice, b: Parts, total: Array) -> None:
    """`total += a @ b[:, depth].T`."""
    for columns, span, window in windows(b):
        start, stop = max(span.start, depth.start), min(span.stop, depth.stop)
        if start >= stop:
            continue
        weights = decode(backend, window, FLOAT64)[:, start - span.start : stop - span.start]
        height = max(WINDOW_VALUES // max(weights.shape), 1)
        for row in range(0, len(a), height):
            x = a[row : row + height, start - depth.start : stop - depth.start]
            total[row : row + height, columns] += x.astype(FLOAT64, copy=False) @ weights.T
