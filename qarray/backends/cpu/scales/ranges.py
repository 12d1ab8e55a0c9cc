"""Measuring the range of each block in a unit, as integer keys that are cheap to compare."""

from __future__ import annotations

from ...._common import FLOAT32, Array
from ..codec import floats
from ..codec.floats import order_key
from ..codec.formats import Format
from ..jit.emitter import Emitter, PaddedSource
from ..jit.vectors import F32, I32, Index, Pointer, Value
from .reduction import PerBlock

EMPTY_RANGE = (2**31 - 1, -(2**31))  # keys that any value's replace
EXTREMES = (Value.min, Value.max)
_SIGN = -(2**31)


def merge_shared(g: Emitter, pair: Pointer, keys: list[Value]) -> None:
    """Merge a greatest key, or a least and a greatest one, into a pair that threads share."""
    with g.when(keys[-1] > (pair + 1).load_atomic()):
        (pair + 1).atomic("max", keys[-1])
    if len(keys) == 2:
        with g.when(keys[0] < pair.load_atomic()):
            pair.atomic("min", keys[0])


class Ranges:
    """Order keys of each block's ends. With `peak_only`, one key: the magnitude, then the sign."""

    def __init__(
        self, g: Emitter, format: Format, block: Value, dtype: str, peak_only: bool
    ) -> None:
        self._g, self._dtype, self._peak_only = g, dtype, peak_only
        ends = [
            (extreme, g.vector(key, I32))
            for extreme, key in zip(EXTREMES, EMPTY_RANGE, strict=True)
        ]
        self._blocks = PerBlock(g, format, block, ends[peak_only:])
        self.clear = self._blocks.clear

    def measure(
        self, values: Pointer, position: Value, count: Value, first_block: Value, ahead: Index
    ) -> None:
        """Take in at most a segment of a row, prefetching `ahead` bytes on."""
        g, run = self._g, self._blocks.run
        source = PaddedSource(g, values, count, run, repeat_last=True)

        def keys(at: Value, extra: int) -> list[Value]:
            if extra == 0:
                g.prefetch(values + at, run, ahead)
            bits = floats.widen(g.isa, (source.at(at) + extra).load(g.lanes), self._dtype).view(I32)
            # Flipping the top bit orders the keys as unsigned, and LLVM then compares them so.
            return [(bits << 1 | bits >> 31) ^ _SIGN] if self._peak_only else [order_key(bits)] * 2

        self._blocks.take(keys, position, count, first_block)

    def at(self, block: Value) -> list[Value]:
        """The least and greatest value of a vector of blocks, or their peak twice."""
        keys = self._blocks.at(block)
        if self._peak_only:
            return [((keys[0] ^ _SIGN) >> 1 | keys[0] << 31).view(F32)] * 2
        return [order_key(key).view(F32) for key in keys]

    def share(self, pairs: Pointer, blocks: Value) -> None:
        with self._g.loop(0, blocks) as at:
            merge_shared(self._g, pairs + 2 * at, [keys[at] for keys in self._blocks.results])

    def fetch(self, pairs: Pointer, blocks: Value) -> None:
        with self._g.loop(0, blocks) as at:
            for end, keys in enumerate(self._blocks.results, start=self._peak_only):
                (keys + at).store(pairs[2 * at + end])


def ends_of(pairs: Array) -> tuple[Array, Array]:
    """On the host, each block's least and greatest value from a grid of shared pairs."""
    values = (pairs ^ ((pairs >> 31) & 0x7FFFFFFF)).view(FLOAT32)
    return values[:, ::2], values[:, 1::2]
