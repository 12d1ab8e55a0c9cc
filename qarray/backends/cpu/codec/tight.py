"""The 4-bit and 6-bit scales of preshuffled K-quants, packed as tightly as GGUF has them.

Eight blocks of a panel are four quarters of a byte for each scale. They fold into two or three:

    4 bits: [b|a] [d|c]          6 bits: [d1 d0|a] [d3 d2|b] [d5 d4|c]

The same operations serve NumPy's bytes and a kernel's vectors.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...._common import Array, ceil_div
from ...._parts import Layout
from ...._scheme.scale_types import ScaleType

BLOCKS = 8


def tight_bits(lines: Layout) -> int:
    """The width of preshuffled scales and offsets, or 0 if they keep their own storage."""
    scheme, integers = lines.scheme, lines.scale_type.integers
    if not integers or len(integers) > 64 or scheme.affine == "zero_point":
        return 0
    blocks = [block[-2:] for block in lines.levels]
    as_spelled = blocks == [(1, scheme.global_block), (1, scheme.block)]
    k_quant = as_spelled and scheme.global_block == 256 and scheme.block in (16, 32)
    return (len(integers) - 1).bit_length() * k_quant


def quarters(folded: list[Any], stored: ScaleType) -> list[Any]:
    if len(folded) == 2:
        return [byte >> shift & 15 for byte in folded for shift in (0, 4)]
    a, b, c = folded
    found = [a & 63, b & 63, c & 63, a >> 6 | b >> 6 << 2 | c >> 6 << 4]
    return [(each ^ 32) - 32 for each in found] if stored.signed else found


def tightened(panels: Array, bits: int, width: int) -> Array:
    """Of panels that are padded to a multiple of `BLOCKS`."""
    *lead, size = panels.shape
    groups = size // (BLOCKS * width)
    a, b, c, d = np.moveaxis(panels.reshape(*lead, groups, 4, 2 * width), -2, 0) & 2**bits - 1
    folded = (
        [a | b << 4, c | d << 4] if bits == 4 else [a | d << 6, b | d >> 2 << 6, c | d >> 4 << 6]
    )
    return np.stack(folded, -2).reshape(*lead, groups * bits * width)


def loosened(panels: Array, bits: int, width: int, stored: ScaleType) -> Array:
    *lead, size = panels.shape
    groups = ceil_div(size, bits * width)
    folded = np.moveaxis(panels.reshape(*lead, groups, bits // 2, 2 * width), -2, 0)
    return np.stack(quarters(list(folded), stored), -2).reshape(*lead, groups * BLOCKS * width)
