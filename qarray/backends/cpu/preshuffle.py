"""Preshuffled weights on the CPU: their words and scales in panels. See `kernels/shuffle.py`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..._common import UINT32, Array, Shape, ceil_div, round_up
from ..._parts import Layout, Parts
from ..._parts.packing import pack, unpack, word_count
from ..._parts.stacks import matrix_at, matrix_layout
from ..protocol import Backend, Shuffled
from .codec import tight
from .codec.formats import STEP, panel_format_of
from .jit.compiler import compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import shuffle
from .memory import empty
from .sheets import STAGED_VALUES


def _to_panels(isa: Isa, matrices: Array, columns: int) -> Array:
    """`[...][panels][columns * panel width]`, where `columns` may add padding."""
    (*lead, rows, _), width = matrices.shape, isa.panel_width
    panels = empty((*lead, ceil_div(rows, width), columns * width), matrices.dtype)
    if panels.size:
        kernel = compiled(shuffle.to_panels, isa, width=8 * matrices.itemsize)
        launch = Launch(kernel, panels.shape[-2], 4 * math.prod(panels.shape[-2:]))
        for index in np.ndindex(*lead):
            launch(matrices[index], panels[index])
    return panels


def _from_panels(isa: Isa, panels: Array, rows: int, columns: int) -> Array:
    width, (*lead, count, size) = isa.panel_width, panels.shape
    lines = panels.reshape(*lead, count, size // width, width)[..., :columns, :].swapaxes(-1, -2)
    return np.ascontiguousarray(lines.reshape(*lead, count * width, columns)[..., :rows, :])


def _regroup(isa: Isa, lines: Layout, panels: Array, inverse: bool) -> None:
    format = panel_format_of(lines)
    if format.regrouped and panels.size:
        kernel = compiled(shuffle.regroup, isa, bits=format.bits, flip=format.flip, inverse=inverse)
        panels = panels.reshape(-1, panels.shape[-1])
        Launch(kernel, len(panels), 8 * panels.size)(panels)


def _packed_along(parts: Parts, axis: int) -> Parts:
    """The same codes, repacked a piece of the new axis at a time."""
    if axis == parts.axis:
        return parts
    lines, bits = parts.layout._replace(axis=axis).lines(), parts.element.bits
    words, length = np.moveaxis(np.empty(lines.word_shape, UINT32), -1, axis), lines.shape[-1]
    step = STEP * ceil_div(STAGED_VALUES, STEP * max(math.prod(lines.shape[:-1]), 1))
    before = (slice(None),) * axis
    for start in range(0, length, step):
        piece = np.moveaxis(parts.words[(*before, slice(start, start + step))], parts.axis, -1)
        codes = np.moveaxis(unpack(piece, bits, parts.shape[parts.axis]), -1, parts.axis)
        span = slice(word_count(start, bits), word_count(start + step, bits))
        words[(*before, span)] = np.moveaxis(pack(np.moveaxis(codes, axis, -1), bits), -1, axis)

    def adjacent(grid: Array) -> Array:
        return np.moveaxis(np.moveaxis(grid, axis, -1).copy(), -1, axis)

    return parts.rearranged(parts.shape, axis, words, lambda edges: (edges, adjacent))


def is_shuffled(block: Shape) -> bool:
    """Blocks that span several lines keep their plain grids, which shuffling would repeat."""
    return block[-2] == 1


def _tight_bits(lines: Layout, block: Shape) -> int:
    """For the grids of one level."""
    return tight.tight_bits(lines) if block == lines.block_shape else 0


class Panels(Shuffled):
    """`parts` describes the weights packed along K, but its arrays are the panels."""

    def __init__(self, backend: Backend, isa: Isa, layout: Layout, parts: Parts) -> None:
        super().__init__(backend, layout, parts.nbytes)
        self.isa, self.parts = isa, parts

    @classmethod
    def of(cls, backend: Backend, isa: Isa, source: Parts) -> Panels:
        plain = _packed_along(source, source.ndim - 1)
        words = _to_panels(isa, plain.words, ceil_div(plain.shape[-1], STEP) * plain.element.bits)
        _regroup(isa, plain.layout, words, inverse=False)

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            if bits := _tight_bits(plain.layout, block):
                columns = round_up(plain.layout.grid[-1], tight.BLOCKS)
                return block, lambda grid: tight.tightened(
                    _to_panels(isa, grid, columns), bits, isa.panel_width
                )
            if is_shuffled(block):
                return block, lambda grid: _to_panels(isa, grid, grid.shape[-1])
            return block, lambda grid: grid.copy(order="C")

        panels = plain.rearranged(plain.shape, plain.axis, words, regrid)
        return cls(backend, isa, source.layout, panels)

    def matrix_at(self, index: Shape) -> Panels:
        parts = matrix_at(self.backend, self.parts, index)
        return Panels(self.backend, self.isa, matrix_layout(self.layout), parts)

    @property
    def arrangement(self) -> str:
        return f"Panels of {self.isa.panel_width}"

    def buffers(self) -> list[Array]:
        return list(self.parts.arrays().values())

    def columns(self, start: int, stop: int) -> Panels:
        parts, shape = self.parts, (*self.shape[:-1], stop - start)

        def cut(array: Array, edge: int, items: int) -> Array:
            """Where each `edge` columns take so many `items`."""
            return array[..., start // edge * items : ceil_div(stop, edge) * items]

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            items = self.isa.panel_width if is_shuffled(block) else 1
            if bits := _tight_bits(parts.layout, block):
                return block, lambda grid: cut(grid, tight.BLOCKS * block[-1], bits * items)
            return block, lambda grid: cut(grid, block[-1], items)

        words = cut(parts.words, STEP, parts.element.bits * self.isa.panel_width)
        panels = parts.rearranged(shape, parts.axis, words, regrid)
        return Panels(self.backend, self.isa, self.layout._replace(shape=shape), panels)

    def lines_at(self, rows: Array) -> Parts:
        """Some rows of a matrix, plain and packed along K. No other row is read."""
        isa, parts, (panel, lane) = self.isa, self.parts, np.divmod(rows, self.isa.panel_width)

        blocks = parts.layout.grid[-1]

        def gathered(panels: Array) -> Array:
            lines = panels.reshape(len(panels), -1, isa.panel_width)[panel, :, lane]
            return np.ascontiguousarray(lines)

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            if bits := _tight_bits(parts.layout, block):
                # Only one line's scales share a byte, so a line is a panel of width 1.
                return block, lambda grid: np.ascontiguousarray(
                    tight.loosened(gathered(grid), bits, 1, parts.scale_type)[:, :blocks]
                )
            if is_shuffled(block):
                return block, gathered
            return (1, block[1]), lambda grid: np.ascontiguousarray(grid[rows // block[0]])

        words, count = gathered(parts.words), parts.layout.word_shape[-1]
        if panel_format_of(parts.layout).regrouped:
            words = _to_panels(isa, words, words.shape[-1])
            _regroup(isa, parts.layout, words, inverse=True)
            words = _from_panels(isa, words, len(rows), count)
        return parts.rearranged((len(rows), self.shape[-1]), 1, words[:, :count], regrid)

    def plain(self) -> Parts:
        isa, parts, words, (rows, length) = self.isa, self.parts, self.parts.words, self.shape[-2:]
        if panel_format_of(parts.layout).regrouped:
            words = words.copy()
            _regroup(isa, parts.layout, words, inverse=True)
        words = _from_panels(isa, words, rows, parts.layout.word_shape[-1])

        def regrid(block: Shape) -> tuple[Shape, Callable[[Array], Array]]:
            def plain_grid(grid: Array) -> Array:
                if bits := _tight_bits(parts.layout, block):
                    grid = tight.loosened(grid, bits, isa.panel_width, parts.scale_type)
                return _from_panels(isa, grid, rows, ceil_div(length, block[-1]))

            return block, plain_grid if is_shuffled(block) else np.asarray

        return _packed_along(
            parts.rearranged(self.shape, parts.axis, words, regrid), self.layout.axis
        )
