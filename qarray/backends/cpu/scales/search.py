"""Searching each block's scale, as `reference.py` defines it.

Each candidate is stored as if it were final, and scored by encoding and decoding the tile, which
is still in the cache. So what is scored is exactly what would be kept.
"""

from __future__ import annotations

import math

from ...._scheme.candidates import FINE_SCALES, MARGIN, Candidate
from ...._scheme.rules import FLOAT32_MAX
from ...._scheme.scale_types import SCALE_TYPES
from ..codec.decode import Grids, Scaling, widen_affine
from ..codec.floats import EXPONENT_MASK
from ..codec.formats import Format
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F32, I32, Pointer, Value, Variable
from .choose import Chooser
from .ranges import Ranges
from .reduction import UNIT_BLOCKS
from .scoring import SumsByLane, SumsByRow, Tile


def _normalizer(scale: Value) -> Value:
    """A power of two near `1 / scale`, which keeps squared errors in float32's range."""
    return (0x7F000000 - (scale.view(I32) & EXPONENT_MASK).min(0x7E800000)).view(F32)


class Search:
    def __init__(
        self,
        g: Emitter,
        format: Format,
        chooser: Chooser,
        grids: Grids,
        ranges: Ranges,
        tile: Tile,
        flat: bool,
    ) -> None:
        self._g, self._format, self._chooser, self._ranges = g, format, chooser, ranges
        self._tile, self._outer = tile, grids.global_scale
        self._sum = (SumsByLane if flat else SumsByRow)(g, format, chooser, grids, tile).of
        terms = [(grids.scales, format.scale_item), (grids.affine, format.affine_item)]
        self._stored = [
            grid.row(tile.grid_row, item) + tile.first_block
            for grid, item in terms[: 2 if format.affine else 1]
        ]
        self._best = [g.buffer(stored.item, UNIT_BLOCKS) for stored in self._stored]
        # The best error so far, and the normalizer of the peak rule's scale that it is counted in.
        self._best_error, self._unit = g.buffer(F32, UNIT_BLOCKS), g.buffer(F32, UNIT_BLOCKS)

    def run(self, candidates: Matrix) -> None:
        """Improve on the stored scales. Round 0 scores them, and the last round is the refit."""
        g, format, blocks = self._g, self._format, self._tile.blocks
        refits = format.scale in FINE_SCALES and not format.affine
        with g.loop(0, candidates.rows + 1 + refits) as index:
            with g.when((index > 0) & (index <= candidates.rows)):
                self._propose(candidates.row(index - 1, F32))
            if refits:
                with g.when(index > candidates.rows):
                    self._restore_best()
                    self._refit()
            (errors,) = self._sum(1, self._squared_error)
            with g.loop(0, blocks, g.lanes) as at:
                self._keep_better(at, (errors + at).load(g.lanes), index.equals(0))
        self._restore_best()

    def _squared_error(self, x: Value, value: Value, scaling: Scaling) -> list[Value]:
        error = (x - scaling.apply(value, self._format)) * _normalizer(scaling.scale)
        return [error * error]

    def _store(self, at: Value, magnitude: Value, negative: Value, low: Value, high: Value) -> None:
        g, format, chooser = self._g, self._format, self._chooser
        stored, count = SCALE_TYPES[format.scale], self._tile.blocks - at
        magnitude = magnitude.max(int(format.scale != "e8m0")).min(stored.largest_bits)
        bits = negative.select(magnitude | stored.sign_bit, magnitude)
        g.store_first(self._stored[0] + at, bits.to(format.scale_item), count)
        if format.affine:
            terms, _ = chooser.fit_affine(low, high, chooser.scale_of(bits, self._outer))
            g.store_first(self._stored[1] + at, terms, count)

    def _propose(self, row: Pointer) -> None:
        g, chooser = self._g, self._chooser
        factor, nudge, negate, inset = (
            row[i].splat(g.lanes) for i in range(len(Candidate._fields))
        )
        with g.loop(0, self._tile.blocks, g.lanes) as at:
            low, high = chooser.bounds(*self._ranges.at(at))
            span, reach, flip = chooser.demand(low, high)
            magnitude = chooser.round_scale(span * factor, reach, self._outer) + nudge.to(I32)
            self._store(
                at, magnitude, flip ^ (negate > 0), low + (inset * high - inset * low), high
            )

    def _refit(self) -> None:
        g, chooser = self._g, self._chooser
        sums = self._sum(
            2, lambda x, value, scaling: [x * _normalizer(scaling.scale) * value, value * value]
        )
        with g.loop(0, self._tile.blocks, g.lanes) as at:
            products, squares = ((total + at).load(g.lanes) for total in sums)
            scale = chooser.scale_of((self._best[0] + at).load(g.lanes).to(I32), self._outer)
            fitted = products / squares / _normalizer(scale)
            fitted = (abs(fitted) <= FLOAT32_MAX).select(fitted, 0)
            magnitude = chooser.round_scale(abs(fitted), g.vector(1), self._outer)
            self._store(at, magnitude, fitted < 0, fitted, fitted)

    def _keep_better(self, at: Value, error: Value, first_round: Value) -> None:
        g, format, chooser = self._g, self._format, self._chooser
        terms = [g.load_first(stored + at, self._tile.blocks - at) for stored in self._stored]
        scale = chooser.scale_of(terms[0].to(I32), self._outer)
        better = Variable(g.vector(0) < 1)
        with g.branch(first_round) as (peak, candidate):
            with peak:  # a block whose scale is zero or NaN keeps it: nothing is less than NaN
                (self._unit + at).store(_normalizer(scale))
                (self._best_error + at).store((abs(scale) > 0).select(error, math.nan))
            with candidate:
                ratio = (self._unit + at).load(g.lanes) / _normalizer(scale)
                comparable, best = error * ratio * ratio, (self._best_error + at).load(g.lanes)
                scaling = Scaling(
                    scale, widen_affine(g, terms[1], format) if format.affine else None
                )
                low, high = chooser.bounds(*self._ranges.at(at))
                better.value = (comparable < best * MARGIN) & ~chooser.decodes_to_infinity(
                    low, high, scaling
                )
                (self._best_error + at).store(better.value.select(comparable, best))
        for kept, new in zip(self._best, terms, strict=True):
            (kept + at).store(better.value.select(new, (kept + at).load(g.lanes)))

    def _restore_best(self) -> None:
        g = self._g
        with g.loop(0, self._tile.blocks, g.lanes) as at:
            for stored, kept in zip(self._stored, self._best, strict=True):
                g.store_first(stored + at, (kept + at).load(g.lanes), self._tile.blocks - at)
