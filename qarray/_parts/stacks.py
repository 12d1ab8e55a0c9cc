"""One matrix of a stack."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._common import Shape
from .layout import Layout
from .packing import pack
from .parts import Parts
from .trellis import expanded, ordinary_scheme


def matrix_layout(stack: Layout) -> Layout:
    """The layout of what `matrix_at` returns."""
    if stack.axis < stack.ndim - 2:
        stack = stack._replace(scheme=ordinary_scheme(stack.scheme))
    return stack.rearranged(stack.shape[-2:], int(stack.axis != stack.ndim - 2), lambda e: e[-2:])


def matrix_at(backend: Any, stack: Parts, index: Shape) -> Parts:
    """A view, unless the stack is packed along a leading axis."""
    packed_position = None
    for position in index:
        if stack.axis == 0 and packed_position is None:
            packed_position = position
        else:
            stack = stack.select(int(packed_position is not None), position)
    return stack if packed_position is None else _cross_section(backend, stack, packed_position)


def _cross_section(backend: Any, stack: Parts, position: int) -> Parts:
    """One matrix of a stack that is packed along the stacking axis, repacked along its rows."""
    if stack.element.trellis:
        first = position - position % stack.block_shape[0]
        block = stack.window(0, first, first + stack.block_shape[0])
        return _cross_section(backend, expanded(backend, block), position - first)
    bits, (_, rows, length) = stack.element.bits, stack.shape
    xp, (word, shift) = backend.xp, divmod(position * bits, 32)
    with backend.active():
        fields = stack.words[word] >> shift
        if shift + bits > 32:
            fields |= stack.words[word + 1] << (32 - shift)
        words = pack(fields.astype(np.uint8), bits, xp)
        return stack.rearranged(
            (rows, length),
            1,
            words,
            lambda edges: (
                edges[1:],
                lambda grid: xp.ascontiguousarray(grid[position // edges[0]]),
            ),
        )
