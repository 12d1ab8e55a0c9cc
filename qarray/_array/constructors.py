"""Building an array from codes or words that already exist."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import backends
from .._common import FLOAT64, UINT32, Array, Shape, as_integer
from .._ops.inputs import host_array, output_dtype, real_array
from .._ops.supplied import (
    affine_terms,
    check_levels,
    checked_global_scale,
    integers_within,
    refuse,
    stored_bits,
)
from .._parts import Layout, Parts
from .._parts.packing import clear_padding, pack, word_count
from .._scheme import Scheme, as_scheme, element_of, scale_type_of, scheme_name
from .._scheme.blocks import check_axis, grid_shape, resolve_block
from .._scheme.elements import SMALL_FLOATS
from .quantized import QuantizedArray


def from_codes(
    codes: Any,
    scales: Any,
    scheme: Scheme | str,
    *,
    axis: int = -1,
    global_scale: Any = None,
    zero_points: Any = None,
    offsets: Any = None,
    dtype: Any = "float32",
) -> QuantizedArray:
    """An array with exactly these codes and scales: the inverse of `QuantizedArray.codes`.

    Parameters
    ----------
    codes
        One code per value: the integer itself for an integer element, else its bit pattern.
        A small float may also come as an array of its ml_dtypes type. The result is on this
        array's device.
    scales, zero_points, offsets
        A scalar, or one entry per block. The scale type must hold scales and offsets exactly.
    scheme, axis, global_scale
        As for `quantize`.
    dtype
        What `dequantize` returns by default: float32, float16 or bfloat16.

    Examples
    --------
    >>> from_codes([-8, 0, 7], 0.5, "q4_0").dequantize()
    array([-4. ,  0. ,  3.5], dtype=float32)
    """
    scheme, given = as_scheme(scheme), real_array(codes, "codes")
    element, values = element_of(scheme), host_array(given, "codes")
    axis = check_axis(axis, values.ndim)
    if values.dtype.type is SMALL_FLOATS.get(element.name):
        values = values.view(np.uint8)
    elif values.size and not element.is_integer and values.dtype.kind not in "iu":
        raise TypeError(
            f"codes for {element.name} are integer bit patterns, but their dtype is "
            f"{values.dtype}; to encode values, use quantize()"
        )
    values = integers_within(values, *element.code_range, "codes")
    lines = np.moveaxis(np.atleast_1d(values), axis, -1).astype(element.code_dtype, copy=False)
    q = _assemble(
        pack(lines, element.bits), scales, scheme, values.shape,
        axis, global_scale, zero_points, offsets, dtype,
    )  # fmt: skip
    return q.to_device(backends.for_array(given).device)


def from_words(
    words: Any,
    scales: Any,
    scheme: Scheme | str,
    *,
    shape: int | Shape,
    axis: int = -1,
    global_scale: Any = None,
    zero_points: Any = None,
    offsets: Any = None,
    dtype: Any = "float32",
) -> QuantizedArray:
    """An array of `shape` with exactly these packed words: the inverse of `QuantizedArray.words`.

    `words` is uint32 (or int32 with the same bits) and has `shape` with the packed axis counted
    in words, or is that array flattened. Bits after the end of a line are cleared. The other
    parameters are those of `from_codes`.

    Examples
    --------
    >>> from_words([0x0F21], 1.0, "q4_0", shape=(3,)).codes()
    array([ 1,  2, -1], dtype=int8)
    """
    scheme, given = as_scheme(scheme), real_array(words, "words")
    bits, values, shape = element_of(scheme).bits, host_array(given, "words"), check_shape(shape)
    axis = check_axis(axis, len(shape))
    if values.size and (values.dtype.kind not in "iu" or values.itemsize < 4):
        raise TypeError(f"words must be uint32, not {values.dtype}; view packed bytes as '<u4'")
    if values.itemsize > 4:
        integers_within(values, 0, 2**32 - 1, "words")
    extents = shape or (1,)
    expected = (*extents[:axis], word_count(extents[axis], bits), *extents[axis + 1 :])
    if values.shape not in (expected, (math.prod(expected),)):
        raise ValueError(
            f"words has shape {values.shape}, but expected {expected} for {bits}-bit codes "
            f"of shape {shape} packed along axis {axis}"
        )
    lines = np.moveaxis(values.reshape(expected), axis, -1).astype(UINT32, order="C")
    clear_padding(lines, bits, extents[axis])
    q = _assemble(lines, scales, scheme, shape, axis, global_scale, zero_points, offsets, dtype)
    return q.to_device(backends.for_array(given).device)


def check_shape(shape: Any) -> Shape:
    sizes = tuple(as_integer(n, "shape") for n in (shape if np.iterable(shape) else [shape]))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape={shape} has a negative size; give every size")
    return sizes


def _assemble(
    word_lines: Array,
    scales: Any,
    scheme: Scheme,
    shape: Shape,
    axis: int,
    global_scale: Any,
    zero_points: Any,
    offsets: Any,
    dtype: Any,
) -> QuantizedArray:
    """Check the terms, and join them with words that are ours and have the packed axis last."""
    dtype = output_dtype(dtype)
    if dtype == FLOAT64:
        raise ValueError(
            "dtype is float64, but an array decodes in float32; use float32, float16 or bfloat16"
        )
    if scales is None:
        raise TypeError("scales is None; pass one scale per block, or a scalar")
    check_levels(scheme, scales, global_scale, zero_points, offsets)
    block_shape = resolve_block(scheme.block, shape, axis)
    grid = grid_shape(shape, block_shape)
    scale_bits = stored_bits(scales, grid, scheme, "scales", exact=True)
    affine = affine_terms(zero_points, offsets, grid, scheme, exact=True)
    if scheme.affine and affine is None:
        raise ValueError(f"{scheme_name(scheme)} is affine, so pass {scheme.affine}s too")
    if global_scale is not None:
        global_scale = checked_global_scale(global_scale, may_be_zero=True)
        with np.errstate(over="ignore"):
            products = scale_type_of(scheme).to_float(scale_bits) * global_scale
        refuse(np.isinf(products), products, "global_scale * scales", "expected a finite float32")

    def along_lines(array: Array) -> Array:
        if not shape:
            return np.array(array)
        return np.moveaxis(np.moveaxis(array, axis, -1).copy(order="C"), -1, axis)

    parts = Parts(
        Layout(scheme, shape, axis, block_shape, dtype), np.moveaxis(word_lines, -1, axis),
        along_lines(scale_bits), None if affine is None else along_lines(affine), global_scale,
    )  # fmt: skip
    return QuantizedArray(parts)
