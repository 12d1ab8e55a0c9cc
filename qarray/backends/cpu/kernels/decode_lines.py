"""Decoding short lines into a buffer, for another kernel to call. A unit is a line.

The width is a constant here, so that the set-up of each line folds away.
"""

from __future__ import annotations

from ...._common import round_up
from ..codec import floats
from ..codec.decode import Lines
from ..codec.formats import STEP, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F32, I8, I32, Pointer, Value, width_of

AHEAD_BYTES = 4096


def _store(g: Emitter, target: Pointer, at: Value, vectors: list[Value], width: int) -> None:
    """One step, with zeros past the line's end."""
    for i, vector in enumerate(vectors):
        if width % STEP:
            columns = g.vector(range(i * g.lanes, (i + 1) * g.lanes), I32) + at.to(I32)
            vector = (columns < width).select(vector, 0)
        (target + at + i * g.lanes).store(vector)


def decode_lines(
    g: Emitter, buffer: Value, stored: Stored, *, format: Format, width: int, tall: bool
) -> None:
    """`buffer` gets float32 rows of whole steps. Unless `tall`, no block spans several lines."""
    if not tall:
        stored.block_rows = stored.global_rows = g.index(1)
    lines = Lines(g, format, stored)
    with g.units() as line:
        target = Pointer.at(buffer, F32) + (line - g.first) * round_up(width, STEP)
        with lines.steps(line, g.index(0), g.index(width), AHEAD_BYTES) as (at, vectors):
            _store(g, target, at, vectors, width)


def widen_lines(g: Emitter, buffer: Value, dense: Matrix, *, dtype: str, width: int) -> None:
    """The same for lines of floats."""
    item = floats.STORAGE[dtype]
    with g.units() as line, g.loop(0, width, STEP) as at:
        target = Pointer.at(buffer, F32) + (line - g.first) * round_up(width, STEP)
        source = dense.row(line, item) + at
        (source.view(I8) + AHEAD_BYTES * width_of(item) // 8).prefetch()
        for i in range(0, STEP, g.lanes):
            whole = width % STEP == 0
            bits = (source + i).load(g.lanes) if whole else g.load_first(source + i, width - at - i)
            (target + at + i).store(floats.widen(g.isa, bits, dtype))
