"""Matmul for a few rows, on the plain layout, with weights decoded in registers."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial

from ..codec.decode import Elements, Lines, LineScales, Scaling
from ..codec.formats import SEGMENT, WIDEST_READ, Format
from ..codec.integers import Planes
from ..codec.quads import period_of
from ..codec.stored import Stored
from ..jit.emitter import Emitter, PaddedSource
from ..jit.vectors import F32, I32, Pointer, Value, Variable
from .activations import CHUNK, float_address
from .records import CORRECTION, SCALE, LaneRecords
from .results import Output, clear, write_results

UNIT_LINES = 16
SUM_RUN = 256  # rows summed apart before they join the total, which keeps long sums accurate


def fields_of(format: Format) -> int:
    """How many consecutive float activations `gemv` wants in each lane."""
    return period_of(format.bits) if format.grain > 1 else 1


def gemv(
    g: Emitter,
    out: Output,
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
        with g.loop(0, out.rows) as at:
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

    A lane's values share a scale, or two, so their products share its multiplication.
    """

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int, values: int) -> None:
        """`values` is how many each lane takes at a time, in whole words."""
        self._g, self._format, self._words, self._rows = g, format, stored.words, rows
        self._values, self._lane_words = values, values * format.bits // 32
        # Several lines share each load of the activations, which may not fit the first cache.
        self.lines = 1 if g.isa.registers < 32 else 4 if rows == 1 and self._lane_words < 3 else 2
        self.runs = list(range(g.lanes))  # where each lane's words lie, among a step's
        read = max(WIDEST_READ, values * g.lanes)
        self._scales = [LineScales(g, format, stored, read) for _ in range(self.lines)]

    def sums(self, packed: Pointer, first: Value, depth: Value) -> dict[tuple[int, int], Value]:
        g, bits, each = self._g, self._format.bits, self._lane_words
        step, starts = each * g.lanes, [run * self._values for run in self.runs]
        cells = itertools.product(range(self.lines), range(self._rows))
        sums = {cell: Variable(g.vector(0)) for cell in cells}
        with g.pieces(0, depth, SEGMENT) as (start, count):
            lines, sources = [], []
            for i, scales in enumerate(self._scales):
                line = (first + i).min(self._words.rows - 1)
                scales.load(line, start, count)
                lines.append(self._words.row(line, I32) + start // 32 * bits)
                sources.append(PaddedSource(g, lines[-1], (count * bits).ceil_div(32), step))
            with g.loop(0, count.ceil_div(self._values * g.lanes)) as index:
                word, at = index * step, index * (self._values * g.lanes)
                for i, scales in enumerate(self._scales):
                    g.prefetch(lines[i] + word, step, self._words.row_stride * self.lines)
                    loaded = sources[i].at(word).load(step)
                    words = [loaded.shuffle(each * r + w for r in self.runs) for w in range(each)]
                    scaling = partial(scales.at, at, starts=starts)
                    for row, product, factor in self.of_words(words, packed, start + at, scaling):
                        sums[i, row].value = product.multiply_add(factor, sums[i, row].value)
        return {cell: variable.value for cell, variable in sums.items()}

    @abstractmethod
    def of_words(
        self,
        words: list[Value],
        packed: Pointer,
        position: Value,
        scaling: Callable[[int], Scaling],
    ) -> Iterator[tuple[int, Value, Value | float]]:
        """A row, the sum of each lane's products, and the factor that it still lacks."""


class _FieldProducts(_WordProducts):
    """Weights of any width by floats."""

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int) -> None:
        super().__init__(g, format, stored, rows, fields_of(format))
        self._elements = Elements(g, format, stored.table)

    def of_words(
        self,
        words: list[Value],
        packed: Pointer,
        position: Value,
        scaling: Callable[[int], Scaling],
    ) -> Iterator[tuple[int, Value, Value | float]]:
        lanes, format, rows = self._g.lanes, self._format, self._rows
        x, run = float_address(packed, rows, 0, position), min(self._values, format.grain)
        chains = 2 if self.lines * rows == 1 else 1  # a lone sum would wait for itself
        fields = enumerate(self._elements.down(words.__getitem__, self._values))
        for first in range(0, self._values, run):
            sums: dict[tuple[int, int], Value] = {}
            terms = scaling(first)
            for field, weights in itertools.islice(fields, run):
                weights = terms.apply(weights, format) if format.affine else weights
                chunk, at = divmod(field * lanes, CHUNK)
                for row in range(rows):
                    key, values = (row, field % chains), x + ((chunk * rows + row) * CHUNK + at)
                    sums[key] = (
                        weights.multiply_add(values.load(lanes), sums[key])
                        if key in sums
                        else weights * values.load(lanes)
                    )
            for row in range(rows):
                total = sum((sums[row, chain] for chain in range(1, chains)), sums[row, 0])
                yield row, total, 1.0 if format.affine else terms.scale


class _IntegerProducts(_WordProducts):
    """4-bit and 8-bit integer weights by int8 activations. See `gemm_integer.py`."""

    def __init__(self, g: Emitter, format: Format, stored: Stored, rows: int, planes: int) -> None:
        self._records = LaneRecords.of(g.isa, format, rows)
        super().__init__(g, format, stored, rows, self._records.run)
        self._planes = Planes(g, format, planes, stored.table)
        self.runs.sort(key=self._records.lane_of)

    def of_words(
        self,
        words: list[Value],
        packed: Pointer,
        position: Value,
        scaling: Callable[[int], Scaling],
    ) -> Iterator[tuple[int, Value, Value | float]]:
        g, records, isa, word = self._g, self._records, self._g.isa, lambda index: words[index]
        quads = [self._planes.of_quad(word, index) for index in range(records.run // 4)]
        scale = scaling(0).scale
        for row in range(self._rows):
            x = records.step_at(packed, row, position)
            sums = [g.vector(0, I32)] * self._planes.count
            if self._planes.biased:
                sums[-1] = records.field(x, CORRECTION).load(g.lanes)
            for index, planes in enumerate(quads):
                values = records.quad(x, index).load(g.lanes)
                sums = [isa.dot(s, plane, values) for s, plane in zip(sums, planes, strict=True)]
            x_scale = records.field(x, SCALE).view(F32).load(g.lanes)
            yield row, self._planes.total(sums).to(F32) * x_scale, scale


def gemv_across(
    g: Emitter,
    out: Output,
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
    run, total = (g.buffer(F32, rows * SEGMENT) for _ in range(2))
    with g.units() as unit:
        start = unit * unit_columns
        count = (out.columns - start).min(unit_columns)
        clear(g, total, rows * unit_columns)
        with g.pieces(0, stored.words.rows, SUM_RUN) as (first, lines):
            clear(g, run, rows * unit_columns)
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
                        sums = run + unit_columns * row + at + i * lanes
                        sums.store(vector.multiply_add(x[row], sums.load(lanes)))
            with g.loop(0, rows * unit_columns, lanes) as at:
                (total + at).store((total + at).load(lanes) + (run + at).load(lanes))
        with g.loop(0, out.rows) as at:
            write_results(g, out, out_type, at, start, total + at * unit_columns, count)
