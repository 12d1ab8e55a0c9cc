"""Decoding parts whole, or a bounded panel at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ._common import Array, DType
from ._parts import Parts, axis_last
from .backends.protocol import Backend

PANEL_VALUES = 1 << 20


def decode_into(backend: Backend, parts: Parts, out: Array) -> None:
    if 0 in parts.shape:
        return
    if not parts.shape:
        out = out.reshape(1)
    elif parts.axis != len(parts.shape) - 1:
        out = out.transpose(axis_last(parts.ndim, parts.axis))
    backend.dequantize(parts.lines(), out)


def decode(backend: Backend, parts: Parts, dtype: DType) -> Array:
    """A new dense array, whose memory runs along the packed axis as the words do."""
    if parts.axis >= parts.ndim - 1:
        out = backend.empty(parts.shape, dtype)
    else:
        out = backend.xp.moveaxis(backend.empty(parts.lines().shape, dtype), -1, parts.axis)
    decode_into(backend, parts, out)
    return out


def spans(parts: Parts, axis: int, size: int) -> Iterator[tuple[int, int]]:
    """`(start, stop)` pairs that cover an axis and suit `Parts.window`, of about `size` each."""
    extent, edge = parts.shape[axis], parts.block_shape[axis]
    grain = 32 if axis == parts.axis else 1  # 32 codes of any width fill whole words
    unit = math.lcm(edge, grain)
    if unit <= size or (edge < extent and edge % grain):
        step, outer = max(size // unit, 1) * unit, extent
    else:  # cut inside each block
        step, outer = max(size // grain, 1) * grain, edge
    for first in range(0, extent, outer):
        last = min(first + outer, extent)
        for start in range(first, last, step):
            yield start, min(start + step, last)


def panels(parts: Parts, values: int = PANEL_VALUES) -> Iterator[tuple[slice, slice, Parts]]:
    """Cut a matrix into views of about `values` each: `(rows, columns, view)`."""
    length = parts.shape[parts.axis]
    other = 1 - parts.axis
    for start, stop in spans(parts, parts.axis, min(length + 31, values // 32)):
        strip = parts.window(parts.axis, start, stop)
        for first, last in spans(strip, other, max(values // (stop - start), 1)):
            index = [slice(first, last), slice(start, stop)]
            yield index[other], index[parts.axis], strip.window(other, first, last)
