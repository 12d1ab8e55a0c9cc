"""The trellis formats. Files refer to them by name, so their taps and levels must never change.

A block is 64 codes of 2, 3 or 4 bits, and a header byte. Each value's place in the 64 levels is

    Σ taps[i] · code[t − i]  mod 64

The header's high half is the block's scale. Its low half is the four bits of the stream before the
first code, with the newest lowest, and the bits before those are zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._common import Array

BLOCK, LEVELS, START_BITS = 64, 64, 4


class Trellis(NamedTuple):
    bits: int
    taps: tuple[int, ...]
    upper_levels: tuple[int, ...]  # level 63 - i is minus level i
    sigma: float  # of the Gaussian values that the levels were fitted to

    @property
    def levels(self) -> Array:
        return np.array([*(-level for level in self.upper_levels[::-1]), *self.upper_levels])

    @property
    def states(self) -> int:
        """A state is the codes that the next value will still depend on."""
        return 2 ** (self.bits * (len(self.taps) - 1))

    @property
    def window_places(self) -> Array:
        """The place in the levels of each window: a state and then a code, the newest lowest."""
        windows = np.arange(self.states << self.bits)
        codes = [windows >> self.bits * lag & 2**self.bits - 1 for lag in range(len(self.taps))]
        return np.dot(self.taps, codes) % LEVELS

    @property
    def window_levels(self) -> Array:
        return self.levels[self.window_places].astype(np.float32)


TRELLISES = {
    "tq2": Trellis(2, (48, 40, 59, 47), (
        1, 1, 4, 8, 9, 14, 13, 18, 20, 19, 21, 25, 28, 34, 34, 38,
        39, 39, 41, 43, 50, 55, 53, 60, 69, 71, 70, 76, 87, 86, 99, 127,
    ), 50.1),
    "tq3": Trellis(3, (24, 15, 40), (
        1, 4, 6, 6, 9, 10, 12, 14, 16, 19, 21, 23, 25, 27, 29, 32,
        34, 37, 39, 42, 45, 48, 51, 53, 59, 62, 67, 72, 79, 86, 101, 127,
    ), 43.4),
    "tq4": Trellis(4, (20, 47), (
        1, 3, 4, 7, 8, 11, 12, 14, 16, 19, 20, 22, 24, 27, 28, 31,
        32, 36, 37, 41, 43, 47, 49, 54, 56, 61, 66, 72, 80, 90, 104, 127,
    ), 39.8),
}  # fmt: skip
