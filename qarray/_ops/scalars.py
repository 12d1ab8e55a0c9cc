"""One value of a host array, decoded in Python: setting up a kernel would take far longer."""

from __future__ import annotations

import math
from ctypes import c_float
from operator import floordiv
from typing import Any

import numpy as np

from .._common import FLOAT16
from .._float_mode import keeps_subnormals
from .._parts import Parts
from .._scheme import element_of, scale_type_of
from .._scheme.trellises import TRELLISES

_FLOAT16_OVERFLOWS = 65520.0


def scalar_index(parts: Parts, key: Any) -> list[int] | None:
    """`key` counted from the front, if it is an integer within bounds for each axis."""
    shape, index = parts.layout.shape, []
    if type(key) is not tuple:
        key = (key,)
    if len(key) != len(shape) or not shape or parts.layout.scheme.element in TRELLISES:
        return None
    for item, extent in zip(key, shape, strict=True):
        if type(item) is not int:
            if not isinstance(item, np.integer) or item.dtype.kind == "m":
                return None
            item = int(item)
        if not -extent <= item < extent:
            return None
        index.append(item % extent)
    return index


@keeps_subnormals
def value_at(parts: Parts, index: list[int]) -> Any:
    """Each step is taken in float64 and rounded by `c_float`, which gives float32's own bits."""
    scheme, _, axis, block, dtype, outer = parts.layout
    element, stored = element_of(scheme), scale_type_of(scheme)
    cell = tuple(map(floordiv, index, block))
    outer_cell = () if outer is None else tuple(map(floordiv, index, outer))

    bits, place = element.bits, list(index)
    place[axis], shift = divmod(index[axis] * bits, 32)
    field = parts.words.item(*place) >> shift
    if shift + bits > 32:
        place[axis] += 1
        field |= parts.words.item(*place) << (32 - shift)
    value = element.table.item(field & ((1 << bits) - 1))

    scale, affine = stored.item(parts.scale_bits, cell), parts.affine
    if parts.global_scale is not None:
        scale = c_float(scale * parts.global_scale.item(outer_cell)).value
    if affine is not None and scheme.affine == "zero_point":
        value -= affine.item(cell)
    value = c_float(value * scale).value
    if affine is not None and scheme.affine == "offset":
        offset = stored.item(affine, cell)
        if parts.global_offset is not None:
            offset = c_float(offset * parts.global_offset.item(outer_cell)).value
        value = c_float(value + offset).value
    if abs(value) >= _FLOAT16_OVERFLOWS and dtype == FLOAT16:  # where NumPy would warn
        value *= math.inf
    return dtype.type(value)
