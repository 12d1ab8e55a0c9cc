"""Integer matmul on panels: int8 activations by weights whose table fits int8.

Each run of 16 or 32 values is summed exactly by the byte dot product, and then scaled in float32.
Where that product wants unsigned weights they carry a bias, and the sums start from the
correction that the activations were packed with. 16-bit sums may wrap on the way, but a run's
true sum fits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ..codec.decode import Scaling
from ..codec.formats import Format
from ..codec.stored import Stored
from ..jit.emitter import CACHE_LINE, Emitter, Matrix
from ..jit.vectors import F32, I8, I32, Pointer, Value
from .panels import Blocking, Panel, Tile, walk_panels
from .records import CORRECTION, INTEGER_CHUNK, SCALE, SUM, Records


def _nibbles(words: Value) -> list[Value]:
    return [words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F]


class Run(NamedTuple):
    """A run of a panel, ready to multiply."""

    quad: Callable[[int, int], list[Value]]  # (quad, vector) -> four bytes a lane, per plane
    scalings: Callable[[], list[Scaling]]


class Planes:
    """Turns words into the bytes that the dot product takes. See `formats.Integers`."""

    def __init__(self, g: Emitter, format: Format, count: int, tables: Pointer) -> None:
        self._g, self._format, self.count = g, format, count
        self._tables = [(tables + 16 * plane).load(16) for plane in range(count)]

    def of_word(self, words: Value) -> list[list[Value]]:
        """The planes of each quad: a word's 8-bit codes, or its even and its odd 4-bit ones."""
        isa, kind = self._g.isa, self._format.kind
        if self._format.bits == 8:
            biased = words ^ 0x80808080 if isa.unsigned_weights else words
            return [[biased] if self.count == 1 else _nibbles(biased)]
        if kind == "uint":
            return [[codes] for codes in _nibbles(words)]
        if kind == "int" and isa.unsigned_weights:
            if isa.ternary_logic:
                return [[codes ^ 0x08080808] for codes in _nibbles(words)]
            return [[codes] for codes in _nibbles(isa.pin(words ^ 0x88888888))]
        return [
            [isa.lookup_bytes(table, codes.view(I8)).view(I32) for table in self._tables]
            for codes in _nibbles(words)
        ]

    def run_of(self, panel: Panel, offset: Value) -> Run:
        g, words = self._g, panel.words(offset)

        @cache
        def quads(word: int, vector: int) -> list[list[Value]]:
            return self.of_word((words + word * g.isa.panel_width + vector * g.lanes).load(g.lanes))

        def quad(index: int, vector: int) -> list[Value]:
            word, odd = divmod(index, 8 // self._format.bits)
            return quads(word, vector)[odd]

        return Run(quad, lambda: panel.scalings(offset))


def exact_sum(g: Emitter, sums: list[Value]) -> Value:
    """The planes' sums as one float32, which holds a run's sum exactly."""
    totals = [g.isa.total(plane, 16**index) for index, plane in enumerate(sums)]
    return sum(totals[1:], totals[0]).to(F32)


class DecodedChunk:
    """A chunk's planes and float32 scaling in the first cache, for many tiles to share."""

    def __init__(self, g: Emitter, format: Format, planes: Planes, run: int) -> None:
        self._g, self._planes, self._run = g, planes, run
        self._terms = 2 if format.affine else 1
        self._vectors = (run // 4 * planes.count + self._terms) * g.isa.panel_vectors
        self._buffer = g.buffer(I32, INTEGER_CHUNK // run * self._vectors * g.lanes)

    def _slot(self, offset: Value, index: int) -> Pointer:
        return (
            self._buffer
            + offset // self._run * (self._vectors * self._g.lanes)
            + index * self._g.lanes
        )

    def fill(self, panel: Panel) -> None:
        g = self._g
        with g.loop(0, panel.count, self._run) as at:
            panel.prefetch(at, self._run)
            run, across = self._planes.run_of(panel, at), range(g.isa.panel_vectors)
            vectors = [p for i in range(self._run // 4) for v in across for p in run.quad(i, v)]
            vectors += [term for scaling in run.scalings() for term in scaling if term is not None]
            for index, vector in enumerate(vectors):
                self._slot(at, index).store(vector)

    def run_at(self, offset: Value) -> Run:
        lanes, across, planes = self._g.lanes, self._g.isa.panel_vectors, self._planes.count

        def quad(index: int, vector: int) -> list[Value]:
            first = (index * across + vector) * planes
            return [self._slot(offset, first + plane).load(lanes) for plane in range(planes)]

        def scalings() -> list[Scaling]:
            slots = range(self._vectors - self._terms * across, self._vectors, self._terms)
            terms = [self._slot(offset, slot).view(F32) for slot in slots]
            affine = self._terms == 2
            return [
                Scaling(t.load(lanes), (t + lanes).load(lanes) if affine else None) for t in terms
            ]

        return Run(quad, scalings)


class _TileInMemory:
    """For tiles whose integer sums leave no registers for the float ones."""

    def __init__(self, g: Emitter, sums: Pointer) -> None:
        self._g, self._sums = g, sums

    def add_product(self, cell: tuple[int, int], a: Value, b: Value) -> None:
        sums = self._sums + cell[0] * self._g.isa.panel_width + cell[1] * self._g.lanes
        sums.store(a.multiply_add(b, sums.load(self._g.lanes)))

    def add_to(self, sums: Pointer) -> None:
        pass


def _multiply_run(
    g: Emitter,
    format: Format,
    records: Records,
    planes: int,
    x: Pointer,
    run: Run,
    tile: Tile | _TileInMemory,
    across: range,
) -> None:
    isa, lanes = g.isa, g.lanes
    rows = [x + row * records.size for row in range(records.rows)]
    sums: dict[tuple[int, int, int], Value] = {}
    for quad in range(records.run // 4):
        weights = {v: run.quad(quad, v) for v in across}
        for row, record in enumerate(rows):
            values = record.view(I32)[quad].splat(lanes)
            for v in across:
                for plane, bytes_ in enumerate(weights[v]):
                    start = g.vector(0, I32)
                    if quad:
                        start = sums[row, v, plane]
                    elif plane == planes - 1 and isa.unsigned_weights:
                        start = records.field(record, CORRECTION).load().splat(lanes)
                    sums[row, v, plane] = isa.pin(isa.dot(start, bytes_, values))

    scalings = run.scalings()
    for row, record in enumerate(rows):
        x_scale = records.field(record, SCALE).view(F32).load().splat(lanes)
        for v in across:
            scale, affine = scalings[v]
            exact = exact_sum(g, [sums[row, v, plane] for plane in range(planes)])
            if affine is not None:
                x_sum = records.field(record, SUM).view(F32).load().splat(lanes)
                if format.affine == "zero_point":
                    exact = exact - affine * x_sum  # still exact: all are integers below 2^24
                else:
                    tile.add_product((row, v), x_sum * x_scale, affine)
            tile.add_product((row, v), exact * x_scale, scale)


def gemm_integer(
    g: Emitter,
    out: Matrix,
    packed: Pointer,
    stored: Stored,
    blocking: Blocking[Value],
    *,
    format: Format,
    records: Records,
    planes: int,
    single_tile: bool,
) -> None:
    """With `single_tile` the weights are decoded in registers. Otherwise a span is one chunk."""
    isa = g.isa
    decoder, stride = Planes(g, format, planes, stored.table), records.rows * records.size
    in_registers = isa.panel_vectors * (records.rows * (planes + 1) + planes) + 4 <= isa.registers
    # Integer sums take at most half of the registers, so a tile may cross its panel in steps.
    vectors = range(isa.panel_vectors)
    step = len(vectors) if len(vectors) * records.rows * planes <= isa.registers // 2 else 1

    with walk_panels(g, out, format, stored, blocking) as (unit, panel, panel_sums):
        if not single_tile:
            chunk = DecodedChunk(g, format, decoder, records.run)
            chunk.fill(panel)
        with g.loop(0, unit.rows, records.rows) as row:
            x = records.at(packed, blocking.padded_rows, unit.first_row + row, panel.start)
            sums = panel_sums + row * isa.panel_width
            tile = Tile(g, records.rows) if in_registers else _TileInMemory(g, sums)
            with g.loop(0, panel.count.ceil_div(records.run)) as index:
                at, record = index * records.run, x + index * stride
                if single_tile:
                    panel.prefetch(at, records.run)
                else:
                    for offset in range(0, stride, CACHE_LINE):
                        (record + records.tile_size + offset).prefetch()
                run = decoder.run_of(panel, at) if single_tile else chunk.run_at(at)
                for v in vectors[::step]:
                    _multiply_run(g, format, records, planes, record, run, tile, vectors[v:][:step])
            tile.add_to(sums)
