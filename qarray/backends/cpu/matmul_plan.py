"""Choosing and sizing the matmul kernels. A plan packs the activations, then multiplies."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._common import Array, DType, Shape, ceil_div, round_up
from ..._scheme import Scheme, element_of
from .codec.formats import GRAINS, SEGMENT, STEP, Format, Integers, format_of, integers_of, table_of
from .jit.compiler import Kernel, compiled
from .jit.emitter import CACHE_LINE
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import activations, gemm, gemm_integer, gemv, shuffle
from .kernels.activations import CHUNK
from .kernels.panels import MOST_UNIT_COLUMNS, MOST_UNIT_ROWS, SHUFFLED_GRIDS, SHUFFLED_WORDS
from .kernels.records import INTEGER_CHUNK, LaneRecords, Records, pack_integers
from .kernels.results import RESULT_TYPES
from .sheets import DTYPE_NAMES

ACROSS = -1  # plain weights packed along N; every layout bit is set, as nothing needs shuffling
INTEGER_TILE_ROWS = 4  # taller tiles are no faster, and pad more


class _Operand(NamedTuple):
    """What a plan needs to know of a quantized matrix."""

    scheme: Scheme
    shape: Shape
    block_shape: Shape

    @property
    def format(self) -> Format:
        return format_of(self.scheme, self.block_shape[1], self.shape[1])

    @property
    def table(self) -> Array:
        return table_of(element_of(self.scheme))

    @property
    def block(self) -> tuple[int, int]:
        return min(self.block_shape[0], self.shape[0]), min(self.block_shape[1], self.shape[1])


class Multiply(NamedTuple):
    """A launch that still lacks its first arrays: the output, the activations and the weights."""

    kernel: Kernel
    units: int
    work: int
    arrays: tuple[Array, ...]
    integers: tuple[int, ...] = ()


class Plan(NamedTuple):
    packed_bytes: int
    pack: Launch  # takes the packed buffer, then the activations' arrays
    multiply: Multiply


@lru_cache(maxsize=1024)
def plan(
    isa: Isa,
    source: DType | tuple[Scheme, Shape],
    shape: Shape,
    scheme: Scheme,
    weight_shape: Shape,
    block_shape: Shape,
    layout: int,
    out_dtype: DType,
) -> Plan:
    """`source` is the activations' dtype, or their scheme and block. Weights are given as lines."""
    x = _Operand(source[0], shape, source[1]) if isinstance(source, tuple) else source
    w, out_type = _Operand(scheme, weight_shape, block_shape), RESULT_TYPES.index(out_dtype.name)
    if isinstance(x, _Operand) and layout != ACROSS and (forms := _integer_forms(isa, x, w)):
        return _plan_integer(isa, x, w, *forms, layout, out_type)
    (rows, depth), fields, padded_rows = shape, 1, shape[0]
    if rows > gemm.FEW_ROWS or layout > 0:
        padded_rows, multiply = _plan_panels(isa, rows, depth, w, layout, out_type)
    elif layout == ACROSS:
        multiply = _plan_across(isa, rows, w, out_type)
    else:
        multiply, fields = _plan_lines(isa, rows, w, w.table, out_type), gemv.fields_of(w.format)

    if isinstance(x, _Operand):
        kernel = compiled(activations.pack_decoded, isa, format=x.format, fields=fields)
        pack = Launch(kernel, padded_rows, rows * depth, (x.table,), *x.block, depth, padded_rows)
    else:
        kernel = compiled(activations.pack_dense, isa, dtype=DTYPE_NAMES[x], fields=fields)
        pack = Launch(kernel, padded_rows, rows * depth, (), padded_rows)
    return Plan(4 * padded_rows * round_up(depth, CHUNK) + CACHE_LINE, pack, multiply)


def _plan_lines(
    isa: Isa, rows: int, w: _Operand, table: Array, out_type: int, planes: int = 0
) -> Multiply:
    kernel = compiled(gemv.gemv, isa, format=w.format, rows=rows, planes=planes)
    units = ceil_div(w.shape[0], gemv.UNIT_LINES)
    return Multiply(kernel, units, _work(rows, w), (table,), (*w.block, w.shape[1], out_type))


def _plan_across(isa: Isa, rows: int, w: _Operand, out_type: int) -> Multiply:
    # Long pieces of a line stream best, and the sums do not depend on the cut.
    columns = min(round_up(ceil_div(w.shape[1], 8), 4 * GRAINS[0]), SEGMENT)
    kernel = compiled(gemv.gemv_across, isa, format=w.format, rows=rows)
    units = ceil_div(w.shape[1], columns)
    return Multiply(kernel, units, _work(rows, w), (w.table,), (*w.block, out_type, columns))


def _work(rows: int, w: _Operand) -> int:
    return w.shape[0] * w.shape[1] * (rows + 3) // 8


def _blocking(
    isa: Isa, rows: int, height: int, columns: int, depth: int, span: int,
    w: _Operand, layout: int, out_type: int,
) -> tuple[int, int, Array]:  # fmt: skip
    """The padded rows, the number of units and a `panels.Blocking`, for tiles of `height` rows."""
    padded_rows, panels = round_up(rows, height), ceil_div(columns, isa.panel_width)
    # A span of the unit's activations and its sums should share the second cache.
    most_rows = MOST_UNIT_ROWS if isa.lanes == 16 else MOST_UNIT_ROWS // 2
    row_blocks = ceil_div(padded_rows, most_rows // height * height)
    unit_rows = round_up(ceil_div(padded_rows, row_blocks), height)
    unit_panels = MOST_UNIT_COLUMNS // isa.panel_width
    fewest = GRAINS[0] // isa.panel_width if layout == ACROSS else 1
    while unit_panels > fewest and (span == SEGMENT or row_blocks * panels < 32 * unit_panels):
        unit_panels //= 2
    units = ceil_div(padded_rows, unit_rows) * ceil_div(panels, unit_panels)
    fields = (depth, padded_rows, unit_rows, unit_panels, span, *w.block, layout, out_type)
    scale, affine = w.format.scale_item.width, w.format.affine_item.width
    plain = [
        (32, not layout & SHUFFLED_WORDS),
        *((bits, not layout & SHUFFLED_GRIDS) for bits in (scale, affine)),
    ]
    fills = [
        compiled(shuffle.fill_panel, isa, width=bits).address if used else 0 for bits, used in plain
    ]
    return padded_rows, units, np.array([*fields, *fills], np.int64)


def _plan_panels(
    isa: Isa, rows: int, depth: int, w: _Operand, layout: int, out_type: int
) -> tuple[int, Multiply]:
    format, tallest = w.format, isa.registers * 3 // 4 // isa.panel_vectors
    single_tile = (
        layout != ACROSS and gemm.decodes_in_registers(format, rows) and rows <= tallest // 2
    )
    height = rows
    if rows > gemm.FEW_ROWS:  # the taller tile is a little faster, unless it pads more
        height = min(tallest, tallest * 2 // 3, key=lambda h: round_up(rows, h) * (1 + 0.5 / h))
    if layout == ACROSS:
        kernel, columns = compiled(gemm.gemm_across, isa, format=format, rows=height), w.shape[1]
    else:
        kernel = compiled(gemm.gemm, isa, format=format, rows=height, single_tile=single_tile)
        columns = w.shape[0]
    span = SEGMENT if rows <= gemm.FEW_ROWS else 4 * CHUNK
    padded_rows, units, blocking = _blocking(
        isa, rows, height, columns, depth, span, w, layout, out_type
    )
    return padded_rows, Multiply(kernel, units, _work(rows, w), (w.table, blocking))


def _run(x: _Operand, w: _Operand) -> int:
    """The values that are summed as integers before they are scaled."""
    return min(x.format.grain, w.format.grain, STEP)


def _integer_forms(isa: Isa, x: _Operand, w: _Operand) -> tuple[Integers, Integers] | None:
    """Both operands as integers, if the integer kernel can multiply them."""
    left, right = (integers_of(element_of(operand.scheme), isa, _run(x, w)) for operand in (x, w))
    if left is None or right is None or x.scheme.affine or 1 in (x.format.grain, w.format.grain):
        return None
    return None if w.scheme.affine and right.unit != 1 else (left, right)


def _plan_integer(
    isa: Isa, x: _Operand, w: _Operand, left: Integers, right: Integers, layout: int, out_type: int
) -> Plan:
    (rows, depth), format = x.shape, w.format
    records: Records | LaneRecords
    if layout == 0 and rows <= gemm.FEW_ROWS and not format.affine:
        records, padded_rows = LaneRecords.of(isa, format, rows), rows
        multiply = _plan_lines(isa, rows, w, right.tables, out_type, right.planes)
    else:
        tallest = isa.registers // 2 // (isa.panel_vectors * right.planes)
        single_tile, height = rows <= max(tallest, INTEGER_TILE_ROWS), min(rows, INTEGER_TILE_ROWS)
        if single_tile and rows > height:
            height = round_up(rows, 2)
        records = Records(_run(x, w), height, format.affine is not None)
        span = SEGMENT if single_tile else INTEGER_CHUNK
        padded_rows, units, blocking = _blocking(
            isa, rows, height, w.shape[0], depth, span, w, layout, out_type
        )
        kernel = compiled(
            gemm_integer.gemm_integer, isa,
            format=format, records=records, planes=right.planes, single_tile=single_tile,
        )  # fmt: skip
        multiply = Multiply(kernel, units, _work(rows, w), (right.tables, blocking))
    packer = compiled(
        pack_integers, isa,
        format=x.format, records=records, weight_bits=format.bits, unit=left.unit * right.unit,
    )  # fmt: skip
    integers = (*x.block, depth, padded_rows, right.bias)
    pack = Launch(packer, padded_rows, rows * depth, (left.signed,), *integers)
    return Plan(records.nbytes(padded_rows, depth) + CACHE_LINE, pack, multiply)
