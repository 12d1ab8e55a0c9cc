"""A few float64 rows by plain weights packed along K. A unit is a line."""

from __future__ import annotations

import itertools

from ..codec.decode import Lines
from ..codec.formats import SEGMENT, STEP, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F64, Value, Variable, constant


def multiply(
    g: Emitter, out: Matrix, x: Matrix, stored: Stored, *, format: Format, rows: int
) -> None:
    """Both `x` and `out` are float64. `x`'s rows are padded with zeros to whole steps."""
    weights, lanes = Lines(g, format, stored), g.lanes // 2
    with g.units() as line:
        zero = constant(g.builder, F64, 0, lanes)
        chains = [[Variable(zero) for _ in range(max(8 // rows, 2))] for _ in range(rows)]
        with g.pieces(0, stored.length, SEGMENT) as (start, count):
            with weights.steps(line, start, count) as (at, vectors):
                halves = [half.to(F64) for vector in vectors for half in vector.split(lanes)]
                for i, row in itertools.product(range(STEP // lanes), range(rows)):
                    chain = chains[row][i % len(chains[row])]
                    values = (x.row(row, F64) + start + at + i * lanes).load(lanes)
                    chain.value = halves[i].multiply_add(values, chain.value)
        for row, (first, *others) in enumerate(chains):
            total = sum((chain.value for chain in others), first.value).reduce(Value.__add__)
            (out.row(row, F64) + line).store(total)
