"""Preshuffled weights on the CPU: their words and scales in panels. See `kernels/shuffle.py`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._common import UINT32, Array, Shape, ceil_div
from ..._parts import Layout, Parts
from ..._parts.packing import pack, unpack, word_count
from ..protocol import Backend, Shuffled
from .codec.formats import STEP, panel_format_of
from .jit.compiler import compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import shuffle
from .memory import empty
from .sheets import STAGED_VALUES


def _to_panels(isa: Isa, matrix: Array, columns: int) -> Array:
    """`[panels][columns * panel width]`, where `columns` may add padding."""
    width = isa.panel_width
    panels = empty((ceil_div(len(matrix), width), columns * width), matrix.dtype)
    if panels.size:
        kernel = compiled(shuffle.to_panels, isa, width=8 * matrix.itemsize)
        Launch(kernel, len(panels), 4 * panels.size)(matrix, panels)
    return panels


def _from_panels(isa: Isa, panels: Array, rows: int, columns: int) -> Array:
    width, (count, size) = isa.panel_width, panels.shape
    lines = panels.reshape(count, size // width, width)[:, :columns].swapaxes(1, 2)
    return np.ascontiguousarray(lines.reshape(count * width, columns)[:rows])


def _regroup(isa: Isa, lines: Layout, panels: Array, inverse: bool) -> None:
    format = panel_format_of(lines)
    if format.regrouped and panels.size:
        kernel = compiled(shuffle.regroup, isa, bits=format.bits, flip=format.flip, inverse=inverse)
        Launch(kernel, len(panels), 8 * panels.size)(panels)


def _repacked(parts: Parts) -> Parts:
    """A matrix with the same codes, packed along its other axis."""
    lines, bits = parts.lines(), parts.element.bits
    rows, length = lines.shape
    words = np.empty((length, word_count(rows, bits)), UINT32)
    step = STEP * ceil_div(STAGED_VALUES, STEP * max(length, 1))
    for row in range(0, rows, step):
        codes = unpack(lines.words[row : row + step], bits, length)
        words[:, word_count(row, bits) : word_count(row + step, bits)] = pack(codes.T, bits)
    turned = lines.rearranged(
        (length, rows), 1, words, lambda edges: (edges[::-1], lambda grid: grid.T.copy())
    )
    return turned.swapped if parts.axis == 1 else turned


def is_shuffled(block: Shape) -> bool:
    """Blocks that span several lines keep their plain grids, which shuffling would repeat."""
    return block[0] == 1


class Panels(Shuffled):
    """`parts` describes the weights packed along K, but its arrays are the panels."""

    def __init__(self, backend: Backend, isa: Isa, source: Parts) -> None:
        self.isa = isa
        plain = source if source.axis == 1 else _repacked(source)
        steps = ceil_div(plain.shape[1], STEP)
        words = _to_panels(isa, plain.words, steps * plain.element.bits)
        _regroup(isa, plain.layout, words, inverse=False)

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            if is_shuffled(block):
                return block, lambda grid: _to_panels(isa, grid, grid.shape[1])
            return block, np.copy

        self.parts = plain.rearranged(plain.shape, 1, words, regrid)
        super().__init__(backend, source.layout, self.parts.nbytes)

    def plain(self) -> Parts:
        parts, (rows, length) = self.parts, self.shape
        words = parts.words
        if panel_format_of(parts.layout).regrouped:
            words = words.copy()
            _regroup(self.isa, parts.layout, words, inverse=True)
        words = _from_panels(self.isa, words, rows, word_count(length, parts.element.bits))

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            if is_shuffled(block):
                return block, lambda grid: _from_panels(
                    self.isa, grid, rows, ceil_div(length, block[1])
                )
            return block, np.asarray

        plain = parts.rearranged(parts.shape, 1, words, regrid)
        return plain if self.layout.axis == 1 else _repacked(plain)
