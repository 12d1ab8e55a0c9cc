"""Decoding parts into dense arrays."""

from __future__ import annotations

from .._common import Array, DType
from .._parts import Parts, as_lines
from ..backends.protocol import Backend, Dense, Dequantize, DequantizeProblem
from .plans import planned


def _plan(backend: Backend, lines: Parts, out: Array) -> Dequantize:
    return backend.plan_dequantize(DequantizeProblem(lines.layout, Dense.of(out)))


def decode_into(backend: Backend, parts: Parts, out: Array) -> None:
    if 0 in parts.shape:
        return
    lines, out = parts.lines(), as_lines(out, parts.axis)
    key = ("dequantize", backend, lines.layout, out.strides, out.dtype)
    planned(key, _plan, backend, lines, out)(lines, out)


def decode(backend: Backend, parts: Parts, dtype: DType) -> Array:
    """A new dense array, whose memory runs along the packed axis as the words do."""
    if parts.axis >= parts.ndim - 1:
        out = backend.empty(parts.shape, dtype)
    else:
        out = backend.xp.moveaxis(backend.empty(parts.lines().shape, dtype), -1, parts.axis)
    decode_into(backend, parts, out)
    return out
