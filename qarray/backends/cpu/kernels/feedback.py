"""Rounding some columns with error feedback, as `protocol.Trials` defines it.

Each column waits for the one before it, so the vectors run along rows, and a unit is several
vectors whose chains overlap. A unit's columns are copied side by side into the first cache:

    wanted, errors    [column][vector][lane]
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ...._scheme.rules import FLOAT32_MAX
from ..codec.decode import Elements, Scaling
from ..codec.encode import Encoder
from ..codec.formats import Format
from ..jit.emitter import Bundle, Emitter, Matrix, Tensor, data_of
from ..jit.vectors import F32, I32, Pointer, Value, Variable

VECTORS = 4
MOST_COLUMNS = 256


class Block(Bundle):
    """The arrays of `Trials`, then the element's table, and its bottom, its top and the limit."""

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self.original, self.wanted, self.shares = (Matrix(self.items[i]) for i in range(3))
        self.pivots, self.units = (data_of(self.items[i]).view(F32) for i in (3, 4))
        self.scales, self.shifts = Tensor(self.items[5]), Tensor(self.items[6])
        self.table, self.ends = data_of(self.items[7]), data_of(self.items[8]).view(F32)


class _Unit:
    """The rows from `top` on."""

    def __init__(self, g: Emitter, format: Format, block: Block, top: Value) -> None:
        self._g, self._format, self._block = g, format, block
        self._columns, rows = block.wanted.rows, block.wanted.columns
        self._starts = [top + g.lanes * vector for vector in range(VECTORS)]
        self._counts = [rows - start for start in self._starts]
        bottom, end, self._limit = (block.ends[i].splat(g.lanes) for i in range(3))
        self._encoder = Encoder(g, format, block.table, bottom, end)
        self._elements = Elements(g, format, block.table)
        self._wanted, self._errors, self._scales, self._shifts = (
            g.buffer(F32, MOST_COLUMNS * VECTORS * g.lanes) for _ in range(4)
        )
        self._spread = block.scales.extent(2) > 1  # whether each column has terms of its own
        with g.loop(0, self._columns) as column:
            self._put(self._wanted, column, self.load(block.wanted.row(column, F32)))

    def load(self, row: Pointer) -> list[Value]:
        pairs = zip(self._starts, self._counts, strict=True)
        return [(row + start).load_masked(self._g.lanes, count) for start, count in pairs]

    def store(self, row: Pointer, vectors: list[Value]) -> None:
        for start, count, vector in zip(self._starts, self._counts, vectors, strict=True):
            (row + start).store_masked(vector, count)

    def _get(self, buffer: Pointer, column: Value) -> list[Value]:
        lanes = self._g.lanes
        return [(buffer + (column * VECTORS + i) * lanes).load(lanes) for i in range(VECTORS)]

    def _put(self, buffer: Pointer, column: Value, vectors: list[Value]) -> None:
        for i, vector in enumerate(vectors):
            (buffer + (column * VECTORS + i) * self._g.lanes).store(vector)

    def take_terms(self, trial: Value, picks: list[Variable] | None = None) -> None:
        """Use a trial's terms from now on, in every lane or in those that picked it."""
        block = self._block
        kinds = [(block.scales, self._scales), (block.shifts, self._shifts)]
        with self._g.loop(0, block.scales.extent(2)) as column:
            for terms, buffer in kinds[: 1 + bool(self._format.affine)]:
                row = terms.data + terms.stride(3) * trial + terms.stride(2) * column
                found = self.load(row.view(F32))
                if picks:
                    choices = zip(picks, found, self._get(buffer, column), strict=True)
                    found = [p.value.equals(trial.to(I32)).select(a, b) for p, a, b in choices]
                self._put(buffer, column, found)

    def rounded(self, values: Value, scaling: Scaling) -> Value:
        fields = self._encoder.fields(values, scaling)
        return scaling.apply(self._elements.of_fields(fields), self._format)

    def in_turn(self, settle: Callable[[Value, list[Value], list[Scaling]], list[Value]]) -> None:
        """Go through the columns. `settle(column, targets, scalings)` gives the rounded values."""
        g, shares = self._g, self._block.shares
        with g.loop(0, self._columns) as column:
            wanted = self._get(self._wanted, column)
            targets = [Variable(vector) for vector in wanted]
            with g.loop(0, column) as earlier:
                share = shares.row(earlier, F32)[column]
                for target, error in zip(targets, self._get(self._errors, earlier), strict=True):
                    target.value += error * share
            at = self._spread.select(column, 0)
            terms = zip(self._get(self._scales, at), self._get(self._shifts, at), strict=True)
            scalings = [Scaling(a, b if self._format.affine else None) for a, b in terms]
            values = settle(column, [target.value for target in targets], scalings)
            self._put(self._errors, column, [a - b for a, b in zip(wanted, values, strict=True)])

    def costs(self) -> list[Value]:
        """Under the present terms. A cost that is not finite never wins."""
        costs = [Variable(self._g.vector(0)) for _ in range(VECTORS)]
        units = self.load(self._block.units)

        def settle(column: Value, targets: list[Value], scalings: list[Scaling]) -> list[Value]:
            values, pivot = list(map(self.rounded, targets, scalings)), self._block.pivots[column]
            for cost, unit, target, value in zip(costs, units, targets, values, strict=True):
                miss = (target - value) * unit
                total = cost.value + miss * miss * pivot
                cost.value = (abs(value) < self._limit).select(total, math.inf)
            return values

        self.in_turn(settle)
        return [cost.value for cost in costs]

    def finish(self, out: Matrix) -> None:
        def usable(target: Value, original: Value, scaling: Scaling) -> Value:
            value = self.rounded(target, scaling)
            fits = (abs(value) < self._limit) & (abs(target) <= FLOAT32_MAX)
            return fits.select(value, self.rounded(original, scaling))

        def settle(column: Value, targets: list[Value], scalings: list[Scaling]) -> list[Value]:
            originals = self.load(self._block.original.row(column, F32))
            values = list(map(usable, targets, originals, scalings))
            self.store(out.row(column, F32), values)
            return values

        self.in_turn(settle)


def round_with_feedback(
    g: Emitter, block: Block, rounded: Matrix, picked: Pointer, *, format: Format
) -> None:
    trials = block.scales.extent(3)
    with g.units() as index:
        unit = _Unit(g, format, block, index * (VECTORS * g.lanes))
        picks = [Variable(g.vector(0, I32)) for _ in range(VECTORS)]
        least = [Variable(g.vector(math.inf)) for _ in range(VECTORS)]
        with g.when(trials > 1), g.loop(0, trials) as trial:
            unit.take_terms(trial)
            for pick, best, cost in zip(picks, least, unit.costs(), strict=True):
                pick.value = (cost < best.value).select(trial.to(I32), pick.value)
                best.value = cost.min(best.value)
        with g.loop(0, trials) as trial:
            unit.take_terms(trial, picks)
        unit.finish(rounded)
        unit.store(picked.view(I32), [pick.value for pick in picks])
