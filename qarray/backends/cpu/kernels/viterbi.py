"""Viterbi's search of a trellis, as the reference defines it. A lane is a block, and so a unit.

Each step chooses every state's cheapest parent in all lanes at once, with the winner's number in
the low bits of its cost. Under feedback each surviving path then gets its own targets for the
columns ahead, with vectors along those columns.
"""

from __future__ import annotations

from ...._scheme.trellises import BLOCK, START_BITS, Trellis
from ..jit.emitter import Emitter, Matrix
from ..jit.vectors import F32, I8, I16, I32, I64, Pointer, Value, Variable

_UNREACHABLE = 1e30
_RUN = 16  # columns whose targets are updated at once


class _Survivors:
    """Each lane's and state's targets, in two generations."""

    def __init__(self, g: Emitter, states: int, shares: Matrix) -> None:
        self._g, self._states, self._size = g, states, g.lanes * states * BLOCK
        self._ahead, self._shares = g.buffer(F32, 2 * self._size + 1), g.buffer(F32, BLOCK * BLOCK)
        self.targets = g.buffer(F32, states * g.lanes)  # of the next column: [state][lane]
        with g.loop(0, shares.rows) as row, g.loop(0, BLOCK, g.lanes) as at:
            line = g.load_first(shares.row(row, F32) + at, shares.columns - at)
            (self._shares + row * BLOCK + at).store(line)

    def _of(self, column: Value, lane: Value) -> Pointer:
        return self._ahead + column % 2 * self._size + lane * (self._states * BLOCK)

    def begin(self, values: Matrix, first: Value, present: Value) -> None:
        g = self._g
        with g.loop(0, present) as lane:
            own = self._of(g.index(0), lane)
            with g.loop(0, BLOCK) as column:
                (own + column).store(values.row(column.min(values.rows - 1), F32)[first + lane])
            with g.loop(BLOCK, self._states * BLOCK, _RUN) as at:
                (own + at).store((own + at % BLOCK).load(_RUN))
        with g.loop(0, self._states) as state:
            start = g.load_first(values.row(0, F32) + first, present)
            (self.targets + state * g.lanes).store(start)

    def advance(
        self, column: Value, present: Value, parents: Pointer, errors: Pointer, skipped: int
    ) -> None:
        """`parents` and `errors` lie as `targets` does. The first `skipped` columns are past."""
        g, runs = self._g, range(skipped, BLOCK, _RUN)
        shares = [(self._shares + column * BLOCK + at).load(_RUN) for at in runs]
        with g.loop(0, present) as lane:
            old, new = self._of(column, lane), self._of(column + 1, lane)
            with g.loop(0, self._states) as state:
                cell = state * g.lanes + lane
                source, error = old + parents[cell].to(I64) * BLOCK, errors[cell].splat(_RUN)
                for at, share in zip(runs, shares, strict=True):
                    ahead = error.multiply_add(share, (source + at).load(_RUN))
                    (new + state * BLOCK + at).store(ahead)
                following = self._shares[column * BLOCK + column + 1]
                (self.targets + cell).store(source[column + 1] + errors[cell] * following)


def search(
    g: Emitter,
    values: Matrix,
    roots: Matrix,
    shares: Matrix,
    scales: Pointer,
    path: Matrix,
    costs: Pointer,
    levels: Pointer,
    *,
    trellis: Trellis,
    fed: bool,
) -> None:
    bits, states = trellis.bits, trellis.states
    lanes, levels, choices = g.lanes, levels.view(F32), 2**bits
    totals, back = g.buffer(F32, 2 * states * lanes), g.buffer(I8, BLOCK * states * lanes)
    parents, errors = g.buffer(I32, states * lanes), g.buffer(F32, states * lanes)
    survivors = _Survivors(g, states, shares) if fed else None

    def step(column: Value, first: Value, present: Value, scale: Value) -> None:
        old, new = (totals + (column + later) % 2 * (states * lanes) for later in (0, 1))
        own, root = g.load_first(values.row(column, F32) + first, present), Variable(scale)
        with g.branch(roots.columns > 1) as (of_each, shared):
            with of_each:
                root.value = g.load_first(roots.row(column, F32) + first, present)
            with shared:
                root.value = roots.row(column, F32).load().splat(lanes)
        slope, aim = 0.0 - root.value * scale, own * root.value
        if survivors:
            with g.loop(0, states * lanes, lanes) as at:
                (survivors.targets + at).store((survivors.targets + at).load(lanes) * root.value)
        with g.loop(0, states) as state:
            keys, found = [], []
            for choice in range(choices):
                parent = ((state >> bits) + (choice * states >> bits)) * lanes
                found.append((levels + state)[choice * states].splat(lanes))
                target = (survivors.targets + parent).load(lanes) if survivors else aim
                miss = found[-1].multiply_add(slope, target)
                total = miss.multiply_add(miss, (old + parent).load(lanes))
                keys.append(total.view(I32) & -choices | choice)
            while len(keys) > 1:  # costs are not negative, so they order as their bits do
                keys = [a.min(b) for a, b in zip(keys[::2], keys[1::2], strict=True)]
            winner = keys[0] & choices - 1
            (new + state * lanes).store(keys[0])
            (back + (column * states + state) * lanes).store(winner.to(I8))
            if survivors:
                for level in range(bits):
                    odd, pairs = winner & 1 << level > 0, zip(found[::2], found[1::2], strict=True)
                    found = [odd.select(b, a) for a, b in pairs]
                (errors + state * lanes).store(own - found[0] * scale)
                (parents + state * lanes).store(winner * states + state.to(I32) >> bits)

    with g.units() as unit:
        first = unit * lanes
        present = (values.columns - first).min(lanes)
        scale = g.load_first(scales.view(F32) + first, present)
        with g.loop(0, states) as state:
            start = (state < 2**START_BITS).select(0, g.vector(_UNREACHABLE))
            (totals + state * lanes).store(start)
        if survivors:
            survivors.begin(values, first, present)
        with g.loop(0, values.rows) as column:
            step(column, first, present, scale)
            for skipped in range(0, BLOCK, _RUN) if survivors else ():
                assert survivors
                with g.when(((column + 1) // _RUN).equals(skipped // _RUN)):
                    survivors.advance(column, present, parents, errors, skipped)

        last = totals + values.rows % 2 * (states * lanes)
        least, ends = Variable(last.load(lanes)), Variable(g.vector(0, I32))
        with g.loop(1, states) as state:
            total = (last + state * lanes).load(lanes)
            ends.value = (total < least.value).select(state.to(I32), ends.value)
            least.value = total.min(least.value)
        g.store_first(costs.view(F32) + first, least.value, present)
        parents.store(ends.value)
        with g.loop(0, values.rows) as done, g.loop(0, present) as lane:
            column, state = values.rows - 1 - done, parents[lane].to(I64)
            window = back[(column * states + state) * lanes + lane].to(I64) * states + state
            (path.row(column, I16) + first + lane).store(window.to(I16))
            (parents + lane).store((window >> bits).to(I32))
