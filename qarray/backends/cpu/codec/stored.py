"""A quantized matrix as one argument of a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...._common import Array
from ...._parts import Layout, Parts
from ..jit.emitter import Bundle, Matrix, data_of
from ..jit.vectors import F32, I64, Value
from .formats import table_of

ABSENT = np.zeros((1, 2), np.int32)  # stands in for an array that a kernel will not read
_ONE = np.ones((), np.float32)


def stored_argument(layout: Layout, table: Array | None = None) -> Callable[[Parts], Any]:
    """A function from a matrix's parts to its `Stored`. `table` replaces the element's own."""
    table = table_of(layout.element) if table is None else table
    # Blocks are cut to the shape, so that no index can overflow.
    sizes = np.array([layout.shape[1], *map(min, layout.block_shape, layout.shape)], np.int64)
    affine, two_level = layout.scheme.affine, layout.scheme.two_level
    return lambda parts: (
        parts.words,
        parts.scale_bits,
        parts.affine if affine else ABSENT,
        parts.global_scale if two_level else _ONE,
        table,
        sizes,
    )


class Stored(Bundle):
    """Lines of `length` values along rows, or the panels that they were preshuffled into."""

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self.words, self.scales, self.affine = (Matrix(self._items[i]) for i in range(3))
        self._global, self.table, sizes = (data_of(self._items[i]) for i in range(3, 6))
        self.length, self.block_rows, self.block_columns = (sizes.view(I64)[i] for i in range(3))
        self.global_scale = self._global.view(F32).load()

    def set_global_scale(self, value: Value, condition: Value) -> None:
        self.global_scale = condition.select(value, self.global_scale)
        with self.global_scale.builder.if_then(condition.ir):
            self._global.view(F32).store(value)
