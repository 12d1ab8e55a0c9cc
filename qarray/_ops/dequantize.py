"""Decoding parts into dense arrays."""

from __future__ import annotations

from .._common import Array, DType
from .._parts import Parts, axis_last
from ..backends.protocol import Backend


def decode_into(backend: Backend, parts: Parts, out: Array) -> None:
    if 0 in parts.shape:
        return
    if not parts.shape:
        out = out.reshape(1)
    elif parts.axis != len(parts.shape) - 1:
        out = out.transpose(axis_last(parts.ndim, parts.axis))
    backend.dequantize(parts.lines(), out)


def decode(backend: Backend, parts: Parts, dtype: DType) -> Array:
    """A new dense array, whose memory runs along the packed axis as the words do."""
    if parts.axis >= parts.ndim - 1:
        out = backend.empty(parts.shape, dtype)
    else:
        out = backend.xp.moveaxis(backend.empty(parts.lines().shape, dtype), -1, parts.axis)
    decode_into(backend, parts, out)
    return out
