"""A `Layout` as JSON's types: the one form in which files, pickles and torch's graphs hold it."""

from __future__ import annotations

import reprlib
from typing import Any

from .._common import KERNEL_DTYPES, Shape, is_shape
from .._scheme.blocks import nests
from .._scheme.scheme import scheme_from, scheme_record
from .layout import Layout

_DECODED_TYPES = {dtype.name: dtype for dtype in KERNEL_DTYPES}


def layout_record(layout: Layout) -> dict[str, Any]:
    record = {
        "scheme": scheme_record(layout.with_true_block().scheme),
        "shape": layout.shape,
        "axis": layout.axis,
        "block_shape": layout.block_shape,
        "dtype": layout.dtype.name,
    }
    if layout.global_shape is not None:
        record["global_block_shape"] = layout.global_shape
    return record


def layout_from(record: Any) -> Layout:
    """The inverse of `layout_record`. Anything amiss is a ValueError or a TypeError."""
    match record:
        case {
            "scheme": fields,
            "shape": shape,
            "axis": axis,
            "block_shape": block,
            "dtype": str(dtype),
        } if is_shape(shape):
            if type(axis) is not int or not 0 <= axis < max(len(shape), 1):
                raise ValueError(f"axis {axis!r} is not an axis of shape {shape}")
            if dtype not in _DECODED_TYPES:
                raise ValueError(f"dtype {dtype!r} is not one that an array decodes to")
            scheme, inner = scheme_from(fields), _edges("block_shape", block, shape)
            outer = None
            if scheme.global_block is not None or "global_block_shape" in record:
                outer = _edges("global_block_shape", record.get("global_block_shape"), shape)
                if scheme.global_block is None or not nests(shape, inner, outer):
                    raise ValueError(f"global_block_shape {outer} does not suit its blocks")
            layout = Layout(scheme, tuple(shape), axis, inner, _DECODED_TYPES[dtype], outer)
            layout.check_trellis()
            return layout
    raise ValueError(f"a field is missing or of the wrong type in {reprlib.repr(record)}")


def _edges(key: str, block: Any, shape: Shape) -> Shape:
    fits = isinstance(block, list | tuple) and len(block) == len(shape)
    if not fits or not all(type(n) is int and 0 < n < 2**63 for n in block):
        raise ValueError(f"{key} {reprlib.repr(block)} does not suit shape {shape}")
    return tuple(block)
