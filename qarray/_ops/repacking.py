"""Moving codes and scales into a new geometry on their own device, without re-rounding."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from types import FrameType

from .. import backends
from .._common import Array, Shape
from .._parts import Parts, axis_last
from .._parts.packing import pack
from ..backends.protocol import Backend

GROWTH_THRESHOLD = 1 << 20  # bytes


def backend_of(parts: Parts) -> Backend:
    return backends.for_array(parts.words)


def along(axis: int, index: object) -> tuple[object, ...]:
    """An index that applies to one axis."""
    return (*[slice(None)] * axis, index)


def rebuilt(
    like: Parts,
    shape: Shape,
    axis: int,
    block_shape: Shape,
    words: Array,
    grid: Callable[[Array], Array],
) -> Parts:
    """`Parts.rearranged`, copying any array whose items are not adjacent along the packed axis."""
    backend = backend_of(like)

    def adjacent(array: Array) -> Array:
        if not array.ndim or array.strides[axis] == array.itemsize:
            return array
        lines = array.transpose(axis_last(array.ndim, axis))
        copy = backend.empty(lines.shape, array.dtype)
        copy[...] = lines
        return backend.xp.moveaxis(copy, -1, axis)

    with backend.active():
        return like.rearranged(
            shape, axis, block_shape, adjacent(words), lambda old: adjacent(grid(old))
        )


def codes_of(parts: Parts) -> Array:
    """One code per byte, in the array's own shape."""
    backend = backend_of(parts)
    if not parts.size:
        return backend.empty(parts.shape, parts.element.code_dtype)
    codes = backend.codes(parts.lines())
    return backend.xp.moveaxis(codes, -1, parts.axis) if parts.ndim else codes.reshape(())


def words_of(like: Parts, codes: Array, axis: int) -> Array:
    """The inverse of `codes_of`, packed along `axis`."""
    backend = backend_of(like)
    with backend.active():
        lines = backend.xp.moveaxis(codes, axis, -1) if codes.ndim else codes.reshape(1)
        return backend.xp.moveaxis(pack(lines, like.element.bits, backend.xp), -1, axis)


def packed_along(parts: Parts, axis: int) -> Parts:
    if axis == parts.axis:
        return parts
    words = words_of(parts, codes_of(parts), axis)
    return rebuilt(parts, parts.shape, axis, parts.block_shape, words, lambda grid: grid)


def warn_if_grown(result: Parts, *sources: Parts) -> None:
    """Warn if repeating scales made a large result more than twice as big per value."""
    if result.nbytes <= GROWTH_THRESHOLD or not result.size:
        return
    before = 8 * sum(parts.nbytes for parts in sources) / sum(parts.size for parts in sources)
    after = 8 * result.nbytes / result.size
    if after > 2 * before:
        warnings.warn(
            f"this cuts blocks of {sources[0].block_shape} down to {result.block_shape}, so the "
            f"result takes {after:.3g} bits per value instead of {before:.3g}; keep to block "
            "edges, or dequantize() and quantize again",
            RuntimeWarning,
            stacklevel=_depth_of_caller(),
        )


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_globals.get("__name__", "").startswith("qarray."):
        frame, depth = frame.f_back, depth + 1
    return depth
