"""Operands on the host, decoded by the reference."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._array import PreshuffledMatrix, QuantizedArray
from .._common import Array
from .._ops.inputs import host_array
from .._parts.trellis import places_of
from ..backends.reference.codec import Scaling, decode, per_value


class Decoded(NamedTuple):
    """Each has the array's shape, but that a 0-d array counts as one value."""

    fields: Array  # the codes' bit patterns
    scaling: Scaling
    values: Array  # float32


def on_host(q: QuantizedArray) -> QuantizedArray:
    q = q if isinstance(q._operand.words, np.ndarray) else q.to_device("cpu")
    return q if q.ndim else QuantizedArray(q._operand.lines())


def decoded(q: QuantizedArray) -> Decoded:
    parts = on_host(q)._operand
    lines = parts.lines()
    fields = places_of(lines)
    fields = np.moveaxis(fields, -1, parts.axis)
    with np.errstate(all="ignore"):
        scaling = per_value(parts)
        return Decoded(fields, scaling, decode(fields, parts.element, scaling))


def values_and_sizes(operand: Any, argument: str) -> tuple[Array, Array]:
    """In float64. The sizes are the law's, in which an affine operand's terms count separately."""
    if isinstance(operand, PreshuffledMatrix):
        operand = operand.unshuffle()
    if not isinstance(operand, QuantizedArray):
        values = host_array(operand, argument).astype(np.float64)
        return values, np.abs(values)
    _, (scale, zero_point, offset), values = decoded(operand)
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        shift = offset if zero_point is None else -zero_point.astype(np.float64) * scale
        sizes = np.abs(values) if shift is None else np.abs(values - shift) + np.abs(shift)
    return values.reshape(operand.shape), sizes.reshape(operand.shape)
