"""The Hadamard transform of `[outer, size, inner]` values along the middle axis.

A group is the vectors that mix with each other. If `inner` is 1 they lie end to end, and the first
butterflies join lanes. Otherwise each is part of a row of its own. A pass does a few levels of
butterflies in registers, and a large group waits in the cache between passes.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from ..codec import floats
from ..codec.floats import STORAGE
from ..jit.emitter import Emitter
from ..jit.vectors import F32, I32, Integer, Pointer, Value

READ_AHEAD = 2048


class Groups(NamedTuple, Generic[Integer]):
    """A unit is `span` values of a line that holds `length`. Across rows, a line is `inner`."""

    length: Integer
    span: Integer


def _between_lanes(vector: Value, size: int) -> Value:
    lanes, distance = range(vector.lanes), 1
    while distance < min(size, vector.lanes):
        signs = [-(2**31) * bool(lane & distance) for lane in lanes]
        vector = (vector.view(I32) ^ signs).view(F32) + vector.shuffle(i ^ distance for i in lanes)
        distance *= 2
    return vector


def _between_vectors(vectors: list[Value]) -> list[Value]:
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = list(
        zip(_between_vectors(vectors[:half]), _between_vectors(vectors[half:]), strict=True)
    )
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]


def hadamard(
    g: Emitter,
    x: Pointer,
    out: Pointer,
    before: Pointer,
    after: Pointer,
    groups: Groups[Value],
    *,
    size: int,
    across: bool,
    dtype: str,
) -> None:
    """Along a line, `before` and `after` repeat to fill a vector at least."""
    lanes, item = g.lanes, STORAGE[dtype]
    count = size if across else max(size // lanes, 1)  # the vectors in a group
    step = groups.length if across else g.index(lanes)
    waiting, most = g.buffer(F32, count * lanes), g.isa.registers // 2

    def factor(factors: Pointer, at: Value) -> Value:
        factors = factors.view(F32)
        return factors[at] if across else (factors + at * lanes).load(lanes)

    def transform(first: Value, left: Value) -> None:
        """One group, of which `left` lanes exist."""

        def load(at: Value) -> Value:
            source = x.view(item) + first + at * step
            g.prefetch(source, lanes, READ_AHEAD // 8 if across else READ_AHEAD)
            vector = floats.widen(g.isa, g.load_first(source, left), dtype) * factor(before, at)
            return vector if across else _between_lanes(vector, size)

        def store(at: Value, vector: Value) -> None:
            bits = floats.narrow(g.isa, vector * factor(after, at), dtype)
            g.store_first(out.view(item) + first + at * step, bits, left)

        distance = 1
        while distance == 1 or distance < count:
            radix = min(most, count // distance)
            with g.loop(0, count, distance * radix) as high, g.loop(0, distance) as low:
                places = [high + low + distance * i for i in range(radix)]
                vectors = [
                    load(at) if distance == 1 else (waiting + at * lanes).load(lanes)
                    for at in places
                ]
                for at, vector in zip(places, _between_vectors(vectors), strict=True):
                    if distance * radix == count:
                        store(at, vector)
                    else:
                        (waiting + at * lanes).store(vector)
            distance *= max(radix, 2)

    per_line = groups.length.ceil_div(groups.span)
    with g.units() as unit:
        start, base = unit % per_line * groups.span, unit // per_line * groups.length * size
        stop = (start + groups.span).min(groups.length)
        with g.loop(start, stop, lanes if across else count * lanes) as at:
            whole = not across and size >= lanes
            transform(base + at, g.index(lanes) if whole else stop - at)
