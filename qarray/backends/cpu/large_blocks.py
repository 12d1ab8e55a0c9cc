"""Blocks that no one unit holds: their values a piece at a time, and the sums for their search.

Such blocks are few, so the reference's search proposes the scales, and only the sums are kernels.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._common import FLOAT32, Array, ceil_div
from ..._parts import Parts
from ..reference.codec import per_block_scaling
from ..reference.search import Moments
from .codec.formats import SEGMENT, format_of
from .codec.stored import ABSENT, stored_argument
from .jit.compiler import compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels.quantize import Tiling, block_sums
from .scales.choose import Choice
from .scales.scoring import SUMS
from .sheets import Sheet, in_place, tiles
from .staging import readable, staged


def pieces(isa: Isa, x: Array) -> Iterable[tuple[int, int, Array]]:
    """`(row, column, values)` that cover a matrix, staged if a kernel cannot read it as it is."""
    if in_place(x):
        return [(0, 0, x)]
    return ((row, column, staged(isa, tile)) for row, column, tile in tiles(x, 1, SEGMENT))


class StackScorer(NamedTuple):
    """The reference's `Scorer`, for matrices that share one grid."""

    isa: Isa
    stack: list[Sheet]
    choice: Choice
    constants: Array

    def errors(self, parts: Parts) -> Array:
        return self._sums(parts, "errors")[0] / _normalizer(parts) ** 2

    def moments(self, parts: Parts, signs: bool) -> Moments:
        sums = Moments(*self._sums(parts, "signs" if signs else "moments"))
        unit = _normalizer(parts)
        return sums._replace(products=sums.products / unit, targets=sums.targets / unit)

    def _sums(self, parts: Parts, summed: str) -> Array:
        """Each unit's float32 sums, added in float64 and in an order that threads do not change."""
        isa, (height, width) = self.isa, map(min, parts.block_shape, parts.shape)
        kernel = compiled(
            block_sums, isa, format=format_of(parts.layout), choice=self.choice, summed=summed
        )
        terms, _ = SUMS[summed]
        stored, (grid_rows, across) = stored_argument(parts.layout)(parts), parts.scale_bits.shape
        touched = min(ceil_div(SEGMENT, width) + 1, across)  # the most blocks that a unit meets
        total = np.zeros((terms, grid_rows, across + touched))
        for _, x, importance, _ in self.stack:
            for row, column, tile in tiles(x, 1, SEGMENT):
                (rows, columns), weights = tile.shape, ABSENT
                if importance is not None:
                    weights = readable(isa, importance[row:, column:][:rows, :columns])
                firsts = np.arange(column, column + columns, SEGMENT) // width
                sums = np.zeros((rows * len(firsts), terms * touched), FLOAT32)
                tiling = Tiling(rows, columns, row, column, 1, SEGMENT, 0)
                launch = Launch(kernel, len(sums), 3 * tile.size, sums, self.constants, tiling)
                launch((readable(isa, tile), weights), stored)
                bands = np.arange(row, row + rows) // height
                edges = np.flatnonzero(np.diff(bands, prepend=-1))
                sums = np.add.reduceat(sums.reshape(rows, -1), edges, dtype=np.float64)
                sums = sums.reshape(len(edges), len(firsts), terms, touched).transpose(2, 0, 1, 3)
                cells: Any = (
                    slice(None),
                    bands[edges, None, None],
                    firsts[:, None] + np.arange(touched),
                )
                np.add.at(total, cells, sums)
        return total[..., :across]


def _normalizer(parts: Parts) -> Array:
    """`scoring.normalizer` of each block's scale."""
    scales = per_block_scaling(parts).scale
    exponents = np.minimum(scales.view(np.uint32) >> 23 & 0xFF, 253)
    return np.where(scales == 0, 1, 2.0 ** (127 - exponents.astype(np.float64)))
