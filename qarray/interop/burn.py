"""burn's flat int8 buffer: the whole tensor's codes, four to a word, then one float32 scale."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._array import QuantizedArray, from_codes, from_words
from .._array.constructors import check_shape
from .._common import Array, Shape
from .._ops.inputs import host_array
from .._parts.packing import pack, word_count

__all__ = ["from_buffer", "to_buffer"]


def to_buffer(q: QuantizedArray) -> Array:
    """The uint32 buffer of an array with signed 8-bit codes and one scale, such as `int8_tensor`.

    Unlike `q.words`, the codes run on from row to row, and only the last word is padded.

    Examples
    --------
    >>> [hex(word) for word in to_buffer(from_codes([1, -1, 2, 3, 4], 0.5, "int8_tensor"))]
    ['0x302ff01', '0x4', '0x3f000000']
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}; see quantize()")
    scheme = q.scheme
    one_scale = q.scale_bits.size <= 1 and not scheme.two_level and not scheme.affine
    if scheme.element not in ("int8", "int8s") or not one_scale:
        raise ValueError(
            f"burn's buffer holds int8 codes under one scale, but q is {scheme}; "
            "quantize with 'int8_tensor'"
        )
    q = q.to_device("cpu")
    scale = q.scales.reshape(1) if q.size else np.ones(1, np.float32)
    return np.concatenate([pack(q.codes().reshape(-1), 8), scale.view(np.uint32)])


def from_buffer(buffer: Any, shape: int | Shape) -> QuantizedArray:
    """The `int8_tensor` array of `shape` that a uint32 buffer holds."""
    words, shape = host_array(buffer, "buffer"), check_shape(shape)
    size = math.prod(shape)
    if words.dtype.kind not in "iu" or words.itemsize < 4:
        raise TypeError(f"buffer must be uint32, not {words.dtype}; view bytes as '<u4'")
    if words.shape != (expected := (word_count(size, 8) + 1,)):
        raise ValueError(
            f"buffer has shape {words.shape}, but expected {expected}: "
            f"the codes of shape {shape} and one scale"
        )
    scale = words[-1:].astype(np.uint32).view(np.float32)[0]
    flat = from_words(words[:-1], scale, "int8_tensor", shape=size)
    return from_codes(flat.codes().reshape(shape), scale, "int8_tensor")
