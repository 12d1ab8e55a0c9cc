"""Packing codes into uint32 words along the last axis, lowest field first, in NumPy."""

from __future__ import annotations

import numpy as np

from ._common import Array, ceil_div


def word_count(length: int, bits: int) -> int:
    """Words in a line of `length` codes."""
    return ceil_div(length * bits, 32)


def _resized(array: Array, length: int) -> Array:
    """A contiguous copy of bytes, with the last axis cut or zero-padded to `length`."""
    resized = np.zeros((*array.shape[:-1], length), np.uint8)
    kept = min(length, array.shape[-1])
    resized[..., :kept] = array[..., :kept]
    return resized


def pack(codes: Array, bits: int) -> Array:
    """Words from one-byte codes, signed or not."""
    *lead, length = codes.shape
    # Eight codes fill exactly `bits` bytes, whatever the width.
    groups = ceil_div(length, 8)
    fields = _resized(codes.view(np.uint8), 8 * groups).reshape(*lead, groups, 8)
    fields &= (1 << bits) - 1
    stream = np.zeros((*lead, groups, bits), np.uint8)
    for field in range(8):
        byte, shift = divmod(field * bits, 8)
        stream[..., byte] |= fields[..., field] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= fields[..., field] >> (8 - shift)
    line = _resized(stream.reshape(*lead, groups * bits), 4 * word_count(length, bits))
    return line.view("<u4")


def unpack(words: Array, bits: int, length: int) -> Array:
    """The first `length` bit patterns of each line, as uint8."""
    lead, groups = words.shape[:-1], ceil_div(length, 8)
    line = np.ascontiguousarray(words, "<u4").view(np.uint8)
    stream = _resized(line, groups * bits).reshape(*lead, groups, bits)
    fields = np.empty((*lead, groups, 8), np.uint8)
    for field in range(8):
        byte, shift = divmod(field * bits, 8)
        fields[..., field] = stream[..., byte] >> shift
        if shift + bits > 8:
            fields[..., field] |= stream[..., byte + 1] << (8 - shift)
    fields &= (1 << bits) - 1
    return fields.reshape(*lead, 8 * groups)[..., :length]


def sign_extend(fields: Array, bits: int) -> Array:
    """Two's complement bit patterns as int8."""
    return (fields << (8 - bits)).view(np.int8) >> (8 - bits)


def clear_padding(words: Array, bits: int, length: int) -> None:
    """Zero the bits after the last code of each line, in place."""
    if used := length * bits % 32:
        words[..., -1] &= (1 << used) - 1
