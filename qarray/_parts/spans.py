"""Cutting parts into views of a bounded size."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .parts import Parts

WINDOW_VALUES = 1 << 20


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


def windows(parts: Parts, values: int = WINDOW_VALUES) -> Iterator[tuple[slice, slice, Parts]]:
    """Cut a matrix into views of about `values` each: `(rows, columns, view)`."""
    length = parts.shape[parts.axis]
    other = 1 - parts.axis
    for start, stop in spans(parts, parts.axis, min(length + 31, values // 32)):
        strip = parts.window(parts.axis, start, stop)
        for first, last in spans(strip, other, max(values // (stop - start), 1)):
            index = [slice(first, last), slice(start, stop)]
            yield index[other], index[parts.axis], strip.window(other, first, last)
