"""Matmul for a few rows, on the plain layout, with weights decoded in registers."""

from __future__ import annotations

import itertools
from abc import abstractmethod

from ..codec.decode import Elements, Lines, LineScales, Scaling
from ..codec.formats import SEGMENT, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter, Matrix, PaddedSource
from ..jit.vectors import F32, I32, Pointer, Value, Variable
from .activations import CHUNK, float_address
from .gemm_integer import Planes, exact_sum
from .records import CORRECTION, SCALE, LaneRecords
from .results import clear, write_results

UNIT_LINES = 16
SUM_RUN = 256  # rows summed apart before they join the total, which keeps long sums accurate


def fields_of(format: Format) -> int:
    """How many consecutive float activations `gemv` wants in each lane."""
    return 32 // format.bits if format.bits in (4, 8) and format.grain > 1 else 1


def gemv(
    g: Emitter,
    out: Matrix,
    packed: Pointer,
    stored: Stored,
    out_type: Value,
    *,
    format: Format,
    rows: int,
    planes: int,
) -> None:
    """For weights packed along K. A unit is `UNIT_LINES` lines. `planes` is 0 for floats."""
    product: _LineProducts | _WordProducts
    if planes:
        product = _IntegerProducts(g, format, stored, rows, planes)
    else:
        kind = _FieldProducts if fields_of(format) > 1 else _LineProducts
        product = kind(g, format, stored, rows)
    results = g.buffer(F32, rows * UNIT_LINES)
    with g.units() as unit:
        first = unit * UNIT_LINES
        with g.loop(0, (stored.words.rows - first).min(UNIT_LINES), product.lines) as line:
            for (i, row), sums in product.sums(packed, first + line, stored.length).items():
                (results + row * UNIT_LINES + line + i).store(sums.reduce(Value.__add__))
        with g.loop(0, rows) as at:
            count = g.index(UNIT_LINES)
            write_results(g, out, out_type, at, first, results + at * UNIT_LINES, count)


class _LineProducts:
    """Any format: decode a line in order."""

    lines = 1

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int) -> None:
        self._g, self._rows, self._weights = g, rows, Lines(g, format, stored)

    def sums(self, packed: Pointer, line: Value, depth: Value) -> dict[tuple[int, int], Value]:
        g, rows = self._g, self._rows
        chains = [[Variable(g.vector(0)) for _ in range(max(4 // rows, 1))] for _ in range(rows)]
        with g.pieces(0, depth, SEGMENT) as (start, count):
            with self._weights.steps(line, start, count) as (at, vectors):
                x = float_address(packed, rows, 0, start + at)
                for (i, weights), row in itertools.product(enumerate(vectors), range(rows)):
                    chain = chains[row][i % len(chains[row])]
                    values = (x + row * CHUNK + i * g.lanes).load(g.lanes)
                    chain.value = weights.multiply_add(values, chain.value)
        return {
            (0, row): sum((c.value for c in chains[row][1:]), chains[row][0].value)
            for row in range(rows)
        }


class _WordProducts:
    """Each lane keeps its own words, and the activations are permuted to match.

    A lane's words lie inside one block, so their products share one multiplication by the scale.
    """

    lane_words = 1

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int) -> None:
        self._g, self._format, self._stored, self._rows = g, format, stored, rows
        self._words = stored.words
        # Several lines share each load of the activations, which may not fit the first cache.
        self.lines = 1 if g.isa.registers < 32 else 4 if rows == 1 else 2
        self.runs = list(range(g.lanes))  # where each lane's words lie, among a step's
        self._scales = [LineScales(g, format, stored) for _ in range(self.lines)]

    def sums(self, packed: Pointer, first: Value, depth: Value) -> dict[tuple[int, int], Value]:
        g, step, per_word = self._g, self.lane_words * self._g.lanes, 32 // self._format.bits
        cells = itertools.product(range(self.lines), range(self._rows))
        sums = {cell: Variable(g.vector(0)) for cell in cells}
        with g.pieces(0, depth, SEGMENT) as (start, count):
            lines, sources = [], []
            for i, scales in enumerate(self._scales):
                line = (first + i).min(self._words.rows - 1)
                scales.load(line, start, count)
                lines.append(self._words.row(line, I32) + start // per_word)
                sources.append(PaddedSource(g, lines[-1], count.ceil_div(per_word), step))
            with g.loop(0, count.ceil_div(per_word), step) as word:
                for i, scales in enumerate(self._scales):
                    g.prefetch(lines[i] + word, step, self._words.row_stride * self.lines)
                    starts = [run * self.lane_words * per_word for run in self.runs]
                    scaling = scales.at(word * per_word, starts=starts)
                    words = sources[i].at(word).load(step)
                    products = self.of_words(words, packed, start + word * per_word, scaling)
                    for row, (product, factor) in enumerate(products):
                        sums[i, row].value = product.multiply_add(factor, sums[i, row].value)
        return {cell: variable.value for cell, variable in sums.items()}

    @abstractmethod
    def of_words(
        self, words: Value, packed: Pointer, position: Value, scaling: Scaling
    ) -> list[tuple[Value, Value | float]]:
        """For each row, the sum of each lane's products and the factor that it still lacks."""


class _FieldProducts(_WordProducts):
    """4-bit and 8-bit weights by floats."""

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int) -> None:
        super().__init__(g, format, stored, rows)
        self._elements = Elements(g, format, stored.table)

    def of_words(
        self, words: Value, packed: Pointer, position: Value, scaling: Scaling
    ) -> list[tuple[Value, Value | float]]:
        lanes, format = self._g.lanes, self._format
        x = float_address(packed, self._rows, 0, position)
        chains = 2 if self.lines * self._rows == 1 else 1  # a lone sum would wait for itself
        sums: dict[tuple[int, int], Value] = {}
        for field, weights in enumerate(self._elements.down(lambda _: words, fields_of(format))):
            weights = scaling.apply(weights, format) if format.affine else weights
            for row in range(self._rows):
                key, values = (row, field % chains), (x + row * CHUNK + field * lanes).load(lanes)
                sums[key] = (
                    weights.multiply_add(values, sums[key]) if key in sums else weights * values
                )
        factor = 1.0 if format.affine else scaling.scale
        return [
            (sum((sums[row, chain] for chain in range(1, chains)), sums[row, 0]), factor)
            for row in range(self._rows)
        ]


class _IntegerProducts(_WordProducts):
    """Integer weights by int8 activations. See `gemm_integer.py`."""

    lane_words = 2

    def __init__(
        self,
        g: Emitter,
        format: Format,
        stored: Stored,
        rows: int,
        planes: int,
    ) -> None:
        super().__init__(g, format, stored, rows)
        self._planes = Planes(g, format, planes, stored.table)
        self._records = LaneRecords.of(g.isa, format, rows)
        self.runs.sort(key=self._records.lane_of)

    def of_words(
        self, words: Value, packed: Pointer, position: Value, scaling: Scaling
    ) -> list[tuple[Value, Value | float]]:
        g, records, isa = self._g, self._records, self._g.isa
        pair = [words.shuffle(2 * run + word for run in self.runs) for word in range(2)]
        quads = [quad for word in pair for quad in self._planes.of_word(word)]
        found: list[tuple[Value, Value | float]] = []
        for row in range(self._rows):
            x, sums = (
                records.step_at(packed, row, position),
                [g.vector(0, I32)] * self._planes.count,
            )
            if isa.unsigned_weights:
                sums[-1] = records.field(x, CORRECTION).load(g.lanes)
            for index, planes in enumerate(quads):
                values = records.quad(x, index).load(g.lanes)
                sums = [isa.dot(s, plane, values) for s, plane in zip(sums, planes, strict=True)]
            x_scale = records.field(x, SCALE).view(F32).load(g.lanes)
            found.append((exact_sum(g, sums) * x_scale, scaling.scale))
        return found


def gemv_across(
    g: Emitter,
    out: Matrix,
    packed: Pointer,
    stored: Stored,
    out_type: Value,
    unit_columns: Value,
    *,
    format: Format,
    rows: int,
) -> None:
    """For weights packed along N: add up their lines. A unit is at most a segment of columns."""
    weights, lanes = Lines(g, format, stored), g.lanes
    partial, total = (g.buffer(F32, rows * SEGMENT) for _ in range(2))
    with g.units() as unit:
        start = unit * unit_columns
        count = (out.columns - start).min(unit_columns)
        clear(g, total, rows * unit_columns)
        with g.pieces(0, stored.words.rows, SUM_RUN) as (first, lines):
            clear(g, partial, rows * unit_columns)
            with g.loop(first, first + lines) as line:
                x = [
                    float_address(packed, rows, row, line).load().splat(lanes)
                    for row in range(rows)
                ]
                with weights.steps(line, start, count, 4 * stored.words.row_stride) as (
                    at,
                    vectors,
                ):
                    for (i, vector), row in itertools.product(enumerate(vectors), range(rows)):
                        sums = partial + unit_columns * row + at + i * lanes
                        sums.store(vector.multiply_add(x[row], sums.load(lanes)))
            with g.loop(0, rows * unit_columns, lanes) as at:
                (total + at).store((total + at).load(lanes) + (partial + at).load(lanes))
        with g.loop(0, rows) as at:
            write_results(g, out, out_type, at, start, total + at * unit_columns, count)
