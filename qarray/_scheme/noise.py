"""The noise of stochastic rounding and of random signs: a hash of a seed and an index."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

import numpy as np

from .._common import UINT32, Array, as_integer

# Odd multipliers. The first is 2^32 over the golden ratio, and the others are MurmurHash3's.
SPREAD, FIRST_MIX, SECOND_MIX = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35
NOISE_BITS = 22  # which leaves an int32 room for any integer code above them


class Noise(NamedTuple):
    """What a back end needs to find each value's noise, by its index in the caller's C order."""

    keys: tuple[int, int]
    axis: int  # where the caller has the axis that the back end has last


def keys_of(seed: Any) -> tuple[int, int]:
    """Two 32-bit keys, unrelated for neighbouring seeds. None draws a seed."""
    seed = secrets.randbits(64) if seed is None else as_integer(seed, "seed")
    if seed < 0:
        raise ValueError(f"seed is {seed}, but must not be negative; pass seed % 2**64")
    first, second = np.random.SeedSequence(seed).generate_state(2)
    return int(first), int(second)


def uniform(keys: tuple[int, int], count: int) -> Array:
    """The noise of the first `count` indices, as int32 from 0 to below 2^`NOISE_BITS`."""
    state = np.arange(count).astype(UINT32) * SPREAD + keys[0]
    state = (state ^ state >> 16) * FIRST_MIX
    state = (state ^ state >> 13 ^ keys[1]) * SECOND_MIX
    return (state >> 32 - NOISE_BITS).astype(np.int32)
