"""Moving bit fields about, a whole machine word at a time and within the cache."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._common import UINT32, Array
from ..._parts.packing import word_count

CHUNK_BYTES = 1 << 17


def joined(codes: Array, bits: int) -> Array:
    """The flat bytes of contiguous uint8 `codes` below 2^bits, which come in eights."""
    lanes, size, width = codes.reshape(-1), 1, bits
    while width % 8:  # close the gap between neighbours until each lane is whole bytes
        pairs = lanes.view(f"<u{2 * size}")
        if 2 * width <= 8 * size:  # a product puts both in the upper half, with no carry
            lanes = pairs * ((1 << 8 * size) + (1 << width))
            lanes >>= 8 * size
            lanes = lanes.astype(f"<u{size}")
        else:
            gaps = pairs >> 8 * size
            gaps *= (1 << 8 * size) - (1 << width)
            lanes, size = np.subtract(pairs, gaps, out=gaps), 2 * size
        width *= 2
    if width == 8 * size:
        return lanes.view(np.uint8)
    # NumPy copies slowly in sizes that are not powers of two, so 5 bytes go as 4 and 1.
    used = [(f"part{n}", f"<u{n}") for n in (4, 2, 1) if width // 8 & n]
    wide, stream = lanes.view([*used, ("gap", f"V{size - width // 8}")]), np.empty(len(lanes), used)
    for part, _ in used:
        stream[part] = wide[part]
    return stream.view(np.uint8)


def separated(stream: Array, bits: int) -> Array:
    """The inverse of `joined`: one code to a byte."""
    padded = np.concatenate([stream.reshape(-1).view(np.uint8), np.zeros(8, np.uint8)])
    lanes: Array = np.ndarray(stream.nbytes // bits, "<u8", padded, strides=bits).copy()
    for half in 4, 2, 1:  # each group of 2 * half codes parts in the middle
        mask = sum((1 << half * bits) - 1 << at for at in range(0, 64, 16 * half))
        lanes = lanes & mask | (lanes >> half * bits & mask) << 8 * half
    return lanes.view(np.uint8)


def planes(stored: Array, run: int, bits: int) -> Array:
    """Flat codes from runs of `run` bytes, whose lowest fields all come before the next ones."""
    flat, count = np.ascontiguousarray(stored).reshape(-1).view(np.uint8), 8 // bits
    lanes = flat.view("<u8" if flat.size % 8 == 0 else np.uint8)
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * lanes.itemsize)
    codes = np.empty((flat.size // run, count), f"V{run}")
    for field in range(count):
        codes[:, field] = (lanes >> field * bits & mask).view(f"V{run}")
    return codes.reshape(-1).view(np.uint8)


def from_planes(codes: Array, run: int, bits: int) -> Array:
    """The inverse of `planes`, which keeps the low `bits` of each code."""
    runs = np.ascontiguousarray(codes).reshape(-1).view(np.uint8) & (1 << bits) - 1
    runs = runs.view(f"V{run}").reshape(-1, 8 // bits)
    lanes = "<u8" if run % 8 == 0 else np.uint8
    stored = runs[:, 0].copy().view(lanes)
    for field in range(1, 8 // bits):
        stored |= runs[:, field].copy().view(lanes) << field * bits
    return stored.view(np.uint8)


def each_word(change: Callable[[Array], Array], rows: Array) -> Array:
    """Rows of bytes after `change` to each uint32 word, without temporaries of their size."""
    words = as_words(rows)
    flat, result = words.reshape(-1), np.empty(words.size, UINT32)
    for start in range(0, flat.size, step := CHUNK_BYTES // flat.itemsize):
        result[start : start + step] = change(flat[start : start + step])
    return result.reshape(words.shape).view(np.uint8)[..., : rows.shape[-1]]


def swapped_nibbles(words: Array) -> Array:
    """For tools that keep the first code of a byte in its high half."""
    return words >> 4 & 0x0F0F0F0F | (words & 0x0F0F0F0F) << 4


def without_negative_zero(words: Array) -> Array:
    """e2m1 code 8 as code 0, for tools whose table holds +0 there."""
    return words & ((words & 0x77777777) + 0x77777777 | 0x77777777)


def as_words(rows: Array) -> Array:
    """Rows of one-byte items as words, padded if need be."""
    rows, length = rows.view(np.uint8), rows.shape[-1]
    if length % 4 == 0 and rows.ctypes.data % 4 == 0:
        return np.ascontiguousarray(rows).view(UINT32)
    words = np.zeros((*rows.shape[:-1], word_count(length, 8)), UINT32)
    words.view(np.uint8)[..., :length] = rows
    return words


def transposed(matrix: Array) -> Array:
    """A contiguous `matrix.T`, copied in bands so that each cache line is fetched once."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 32):
        result[:, start : start + 32] = matrix[start : start + 32].T
    return result
