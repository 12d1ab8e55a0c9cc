"""Float matmul for a few rows, on the plain layout, with weights decoded in registers."""

from __future__ import annotations

import itertools

from ..decode import Elements, Grids, Lines, LineScales
from ..emitter import Emitter, Matrix, PaddedSource
from ..formats import SEGMENT, Format
from ..vectors import F32, I8, I32, Pointer, Value, Variable
from .activations import CHUNK, float_address
from .results import clear, write_results

UNIT_LINES = 16
SUM_RUN = 256  # rows summed apart before they join the total, which keeps long sums accurate


def by_field(format: Format) -> bool:
    """Whether `gemv` wants the activations in the order that fields come out of words."""
    return format.bits == 4 and format.grain > 1


def gemv(
    g: Emitter,
    out: Matrix,
    packed: Pointer,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    block_rows: Value,
    block_columns: Value,
    depth: Value,
    out_type: Value,
    *,
    format: Format,
    rows: int,
) -> None:
    """For weights packed along K. A unit is `UNIT_LINES` of their lines."""
    grids = Grids(scales, affine, global_scale.view(F32).load(), block_rows, block_columns)
    product = (_FieldProducts if by_field(format) else _LineProducts)(
        g, format, words, grids, table, rows
    )
    results = g.buffer(F32, rows * UNIT_LINES)
    with g.units() as unit:
        first = unit * UNIT_LINES
        with g.loop(0, (words.rows - first).min(UNIT_LINES), product.lines) as line:
            for (i, row), sums in product.sums(packed, first + line, depth).items():
                (results + row * UNIT_LINES + line + i).store(sums.reduce(Value.__add__))
        with g.loop(0, rows) as at:
            count = g.index(UNIT_LINES)
            write_results(g, out, out_type, at, first, results + at * UNIT_LINES, count)


class _LineProducts:
    """Any format: decode a line in order."""

    lines = 1

    def __init__(
        self, g: Emitter, format: Format, words: Matrix, grids: Grids, table: Pointer, rows: int
    ) -> None:
        self._g, self._rows, self._weights = g, rows, Lines(g, format, words, grids, table)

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


class _FieldProducts:
    """4-bit formats: each lane keeps its own word, and the activations are permuted to match.

    A word lies inside one block, so its eight products share one multiplication by the scale.
    """

    def __init__(
        self, g: Emitter, format: Format, words: Matrix, grids: Grids, table: Pointer, rows: int
    ) -> None:
        self._g, self._format, self._words, self._grids, self._rows = g, format, words, grids, rows
        # Several lines share each load of the activations, which may not fit the first cache.
        self.lines = (4 if rows == 1 else 2) * g.isa.registers // 32
        self._elements = Elements(g, format, table)
        self._scales = [LineScales(g, format, grids) for _ in range(self.lines)]

    def sums(self, packed: Pointer, first: Value, depth: Value) -> dict[tuple[int, int], Value]:
        g, lanes, rows = self._g, self._g.lanes, range(self._rows)
        sums = {(i, row): Variable(g.vector(0)) for i in range(self.lines) for row in rows}
        with g.pieces(0, depth, SEGMENT) as (start, count):
            lines, sources = [], []
            for i, scales in enumerate(self._scales):
                line = (first + i).min(self._words.rows - 1)
                scales.load(line // self._grids.block_rows, start, count)
                lines.append(self._words.row(line, I32) + start // 8)
                sources.append(PaddedSource(g, lines[-1], count.ceil_div(8), lanes))
            with g.loop(0, count.ceil_div(8), lanes) as word:
                x = float_address(packed, self._rows, 0, start + word * 8)
                for i, scales in enumerate(self._scales):
                    ((lines[i] + word).view(I8) + self._words.row_stride * self.lines).prefetch(2)
                    products = self._of_words(sources[i].at(word).load(lanes), x, scales, word * 8)
                    for row, (product, scale) in enumerate(products):
                        sums[i, row].value = product.multiply_add(scale, sums[i, row].value)
        return {key: variable.value for key, variable in sums.items()}

    def _of_words(
        self, words: Value, x: Pointer, scales: LineScales, offset: Value
    ) -> list[tuple[Value, Value | float]]:
        """For each row, the sum of each word's products and the factor that it still lacks."""
        lanes, format, scaling = self._g.lanes, self._format, scales.at(offset, spacing=8)
        partial: dict[int, Value] = {}
        for field, weights in enumerate(self._elements.down(lambda _: words, 8)):
            weights = scaling.apply(weights, format) if format.affine else weights
            for row in range(self._rows):
                values = (x + row * CHUNK + field * lanes).load(lanes)
                partial[row] = (
                    weights.multiply_add(values, partial[row]) if field else weights * values
                )
        return [(total, 1.0 if format.affine else scaling.scale) for total in partial.values()]


def gemv_across(
    g: Emitter,
    out: Matrix,
    packed: Pointer,
    words: Matrix,
    scales: Matrix,
    affine: Matrix,
    global_scale: Pointer,
    table: Pointer,
    block_rows: Value,
    block_columns: Value,
    out_type: Value,
    unit_columns: Value,
    *,
    format: Format,
    rows: int,
) -> None:
    """For weights packed along N: add up their lines. A unit is at most a segment of columns."""
    grids = Grids(scales, affine, global_scale.view(F32).load(), block_rows, block_columns)
    weights, lanes = Lines(g, format, words, grids, table), g.lanes
    partial, total = (g.buffer(F32, rows * SEGMENT) for _ in range(2))
    with g.units() as unit:
        start = unit * unit_columns
        count = (out.columns - start).min(unit_columns)
        clear(g, total, rows * unit_columns)
        with g.pieces(0, words.rows, SUM_RUN) as (first, lines):
            clear(g, partial, rows * unit_columns)
            with g.loop(first, first + lines) as line:
                x = [
                    float_address(packed, rows, row, line).load().splat(lanes)
                    for row in range(rows)
                ]
                with weights.steps(line, start, count, 4 * words.row_stride) as (at, vectors):
                    for (i, vector), row in itertools.product(enumerate(vectors), range(rows)):
                        sums = partial + unit_columns * row + at + i * lanes
                        sums.store(vector.multiply_add(x[row], sums.load(lanes)))
            with g.loop(0, rows * unit_columns, lanes) as at:
                (total + at).store((total + at).load(lanes) + (partial + at).load(lanes))
        with g.loop(0, rows) as at:
            write_results(g, out, out_type, at, start, total + at * unit_columns, count)
