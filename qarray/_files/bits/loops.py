"""The two repackings that take NumPy too many passes. Import this late: it loads Numba."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from ..._common import Array
from ...backends.cpu.jit.compiler import through_cache

u64 = np.uint64
_BYTES, _PAIRS, _FOURS = u64(0x00FF00FF00FF00FF), u64(0x0000FFFF0000FFFF), u64(0xFFFFFFFF)


def _compiled(loop: Callable[..., None]) -> Callable[..., None]:
    @cache
    def for_types(*types: Any) -> Any:
        return through_cache(partial(numba.njit, types, nogil=True), loop)

    return lambda *arrays: for_types(*map(numba.typeof, arrays))(*arrays)


@cache
def code_merger(run: int, low_bits: int, high_bits: int, signed: bool) -> Callable[..., None]:
    """A loop that packs rows of 256 codes from their `low` and `high` parts, all as uint64.

    The lowest fields of a run of bytes all come before the next ones. A run of `low` has `run`
    bytes, and one of `high` has 32. A signed code is stored plus half its range.
    """
    bits, each_byte = low_bits + high_bits, 0x0101010101010101
    low_mask, high_mask = (u64(each_byte * (2**width - 1)) for width in (low_bits, high_bits))
    flip, span = u64(signed * each_byte << bits - 1), run // 8  # in words
    low_steps, high_steps = span * 8 // low_bits, 32 // (high_bits or low_bits)

    def merge(low: Array, high: Array, out: Array) -> None:
        for row in range(len(out)):
            lows, highs, line = low[row], high[row], out[row]
            for quarter in range(4):  # 64 codes fill whole words, so the inner loop unrolls
                pending, filled, at = u64(0), 0, u64(quarter * bits)
                for eighth in range(8):  # eight codes, one to a byte
                    step = 8 * quarter + eighth
                    x = lows[u64(step // low_steps * span + step % span)]
                    x = x >> u64(step % low_steps // span * low_bits) & low_mask
                    top = highs[u64(step // high_steps * 4 + step % 4)]
                    top = top >> u64(step % high_steps // 4 * high_bits) & high_mask
                    x = (x | top << u64(low_bits)) ^ flip
                    x = x & _BYTES | (x & ~_BYTES) >> u64(8 - bits)
                    x = x & _PAIRS | (x & ~_PAIRS) >> u64(16 - 2 * bits)
                    x = x & _FOURS | (x & ~_FOURS) >> u64(32 - 4 * bits)
                    pending |= x << u64(filled)
                    filled += 8 * bits
                    if filled >= 64:
                        line[at] = pending
                        filled -= 64
                        pending, at = x >> u64(8 * bits - filled), at + u64(1)

    return _compiled(merge)


@_compiled
def gather_columns(grid: Array, columns: Array, out: Array) -> None:
    """`grid[:, columns]`, for unsigned `columns` that are in range."""
    for row in range(len(out)):
        source, line = grid[row], out[row]
        for column in range(len(columns)):
            line[column] = source[columns[column]]
