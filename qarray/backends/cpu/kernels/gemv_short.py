"""A few float rows by short plain lines, such as an attention head's keys.

What the other kernels do once for a line would here cost more than the line. So a unit takes a
vector's worth of lines, widens all their scales first, and sums them up together at the end.
"""

from __future__ import annotations

from ..codec.decode import Elements, Scaling, first_globals, grain_blocks, widen_affine, widen_scale
from ..codec.formats import STEP, Format
from ..codec.stored import Stored
from ..jit.emitter import Emitter
from ..jit.vectors import F32, I8, I32, Pointer, Value, Variable
from ..scales.reduction import fold
from .activations import CHUNK, float_address
from .results import Output, write_results

LONGEST = 256
_GRAINS = LONGEST // 16  # the most in a line


def suits(format: Format, length: int) -> bool:
    simple = format.block != "other" and format.grain > 1 and not format.has_global_grid
    return simple and length <= LONGEST and length % STEP == 0


def _widen_scales(
    g: Emitter, format: Format, stored: Stored, first: Value, count: Value
) -> list[Pointer]:
    """The float32 scales and any affine terms, as `[line][grain]`."""
    grids = [
        (stored.scales, format.scale_item, widen_scale),
        (stored.affine, format.affine_item, widen_affine),
    ]
    terms = [g.buffer(F32, g.lanes * _GRAINS) for _ in range(1 + bool(format.affine))]
    outer = first_globals(g, format, stored, first)
    with grain_blocks(g, 1, stored.block_rows, first, count) as (line, row):
        for term, (grid, item, widen) in zip(terms, grids, strict=False):
            for at in range(0, LONGEST // format.grain, g.lanes):
                bits = g.load_first(grid.row(row, item) + at, grid.columns - at)
                (term + line * _GRAINS + at).store(widen(g, bits, format, outer))
    return terms


def gemv_short(
    g: Emitter,
    out: Output,
    packed: Pointer,
    stored: Stored,
    out_type: Value,
    *,
    format: Format,
    rows: int,
) -> None:
    lanes, words, elements = g.lanes, stored.words, Elements(g, format, stored.table)
    squares, results = g.buffer(F32, rows * lanes * lanes), g.buffer(F32, lanes)
    grain = 2**62 if format.block == "line" else format.grain
    with g.loop(g.first * lanes, (g.last * lanes).min(words.rows), lanes) as first:
        count = (words.rows - first).min(lanes)
        terms = _widen_scales(g, format, stored, first, count)
        with g.loop(0, count) as line:
            sums = [Variable(g.vector(0)) for _ in range(rows)]
            with g.loop(0, stored.length // STEP) as step:
                source, at = words.row(first + line, I32) + step * format.bits, step * STEP
                (source.view(I8) + 2 * lanes * words.row_stride).prefetch(level=2)
                x = float_address(packed, rows, 0, at)
                for i, vector in enumerate(elements.along(source)):
                    block = line * _GRAINS + at // grain + i * lanes // grain
                    scale, *affine = (term[block].splat(lanes) for term in terms)
                    weights = Scaling(scale, affine[0] if affine else None).apply(vector, format)
                    for row, total in enumerate(sums):
                        values = (x + row * CHUNK + i * lanes).load(lanes)
                        total.value = weights.multiply_add(values, total.value)
            for row, total in enumerate(sums):
                (squares + (line + row * lanes) * lanes).store(total.value)
        with g.loop(0, out.rows) as at:
            square = [(squares + (at * lanes + i) * lanes).load(lanes) for i in range(lanes)]
            results.store(fold(square, Value.__add__))
            write_results(g, out, out_type, at, first, results, count)
