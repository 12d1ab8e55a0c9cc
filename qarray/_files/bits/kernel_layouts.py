"""The orders in which AWQ's and Marlin's kernels want their codes, scales and zero points."""

from __future__ import annotations

import numpy as np

from ..._common import UINT32, Array, round_up
from ..._parts.packing import pack, unpack

# Which of its values each field of a word holds: the even ones first, so that one mask finds a pair
# of neighbours in the two halves.
_ORDERS = {4: (0, 2, 4, 6, 1, 3, 5, 7), 8: (0, 2, 1, 3)}
_BAND = 256  # inputs repacked at a time


def interleaved(codes: Array, bits: int) -> Array:
    """Words along the rows of a matrix of codes."""
    order = _ORDERS[bits]
    return pack(codes.reshape(-1, len(order))[:, order].reshape(codes.shape), bits)


def deinterleaved(words: Array, bits: int) -> Array:
    order = np.argsort(_ORDERS[bits])
    codes = unpack(words, bits, words.shape[1] * len(order))
    return codes.reshape(-1, len(order))[:, order].reshape(codes.shape)


def awq_along_inputs(packed: Array) -> Array:
    """AWQ's `qweight` as words packed along the inputs."""
    columns, width = packed.shape
    words = np.empty((width, 8, round_up(columns, 8) // 8), UINT32)
    for start in range(0, columns, _BAND):
        given = packed[start : start + _BAND]
        band = np.zeros((round_up(len(given), 8), width), UINT32)
        band[: len(given)] = given
        # Transpose each 8 x 8 square of fields by exchanging ever larger corners.
        for step, mask in (1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF):
            upper, lower = band.reshape(-1, 2, step * width).swapaxes(0, 1)
            change = (upper >> 4 * step ^ lower) & mask
            lower ^= change
            upper ^= change << 4 * step
        for field, output in enumerate(_ORDERS[4]):
            words[:, output, start // 8 : (start + _BAND) // 8] = band[field::8].T
    return words


# Marlin cuts `[out, in]` into tiles of 64 by 16, which are four `mma` fragments for a warp. Both
# indices as digits:
#     out = (tile, fragment: 4, half of it: 2, lane's group: 8)
#     in = (tile, half: 2, lane in its group: 4, value of a pair: 2)
# It stores them by in's tile, out's tile, lane, fragment, out's half, in's half and value.
_STORED_DIGITS = 4, 0, 3, 6, 1, 2, 5, 7


def to_marlin(words: Array, bits: int) -> Array:
    """Marlin's `B`, from `[out, in]` words of unsigned codes."""
    columns = words.shape[1] * 32 // bits
    digits = unpack(words, bits, columns).reshape(-1, 4, 2, 8, columns // 16, 2, 4, 2)
    return interleaved(digits.transpose(_STORED_DIGITS).reshape(columns // 16, -1), bits)


def from_marlin(stored: Array, bits: int) -> Array:
    digits = deinterleaved(stored, bits).reshape(len(stored), -1, 8, 4, 4, 2, 2, 2)
    return pack(digits.transpose(np.argsort(_STORED_DIGITS)).reshape(-1, 16 * len(stored)), bits)


def _exchanged(grid: Array, size: int, run: int = 1) -> Array:
    """With two digits of the index along each row exchanged, above runs that stay together."""
    return grid.reshape(-1, size, size, run).swapaxes(1, 2).reshape(grid.shape)


def marlin_scales(scales: Array) -> Array:
    """`[groups, out]` to Marlin's order, or back. With one group, a lane scales only its sums."""
    return _exchanged(scales, 8) if len(scales) > 1 else _exchanged(scales, 4, 2)


def to_marlin_zeros(zeros: Array, bits: int) -> Array:
    return interleaved(_exchanged(zeros, 8), bits)


def from_marlin_zeros(stored: Array, bits: int) -> Array:
    return _exchanged(deinterleaved(stored, bits), 8)
