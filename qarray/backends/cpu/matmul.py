"""Choosing, planning and launching the matmul kernels: `out = a @ b.T`.

Each plan packs the activations and then multiplies, in one launch each.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._common import FLOAT32, Array, DType, Shape, ceil_div, round_up
from ..._panels import spans
from ..._parts import Parts
from ..._scheme import Scheme
from . import codec
from .compiler import Kernel, compiled
from .emitter import CACHE_LINE
from .formats import GRAINS, SEGMENT, STEP, Format, Integers, format_of, integers_of
from .isa import Isa
from .kernels import activations, gemm, gemm_integer, gemv, shuffle
from .kernels.activations import CHUNK, INTEGER_CHUNK, Records
from .kernels.panels import MOST_UNIT_COLUMNS, MOST_UNIT_ROWS, SHUFFLED_GRIDS, SHUFFLED_WORDS
from .kernels.results import RESULT_TYPES
from .panel_layout import Panels
from .sheets import DTYPE_NAMES, in_place, stored_arrays
from .staging import staged
from .threads import launch

SLAB_VALUES = 3 << 20  # activations packed at once: 12 MiB as float32
ACROSS = -1  # plain weights packed along N; every layout bit is set, as nothing needs shuffling


class _Operand(NamedTuple):
    """What a plan needs to know of a quantized matrix."""

    scheme: Scheme
    shape: Shape
    block_shape: Shape

    @property
    def format(self) -> Format:
        return format_of(self.scheme, self.block_shape[1], self.shape[1])

    @property
    def block(self) -> tuple[int, int]:
        return min(self.block_shape[0], self.shape[0]), min(self.block_shape[1], self.shape[1])


class _Launch(NamedTuple):
    kernel: Kernel
    units: int
    work: int
    arrays: tuple[Array, ...]  # the last arrays, which are the same on every call
    integers: tuple[int, ...]


class _Plan(NamedTuple):
    packed_bytes: int
    pack: _Launch
    multiply: _Launch
    integer: bool = False


def matmul(isa: Isa, a: Array | Parts, b: Parts | Panels, out: Array) -> None:
    if isinstance(a, Parts) and isinstance(b, Parts) and a.axis == 1:
        # Narrow codes make the faster weights, and the integer kernel's may be affine.
        a_key, b_key = ((p.scheme._element.bits, not p.scheme.affine) for p in (a, b))
        if a_key < b_key:
            a, b, out = b, a, out.T
    rows, depth = a.shape
    if rows * depth <= SLAB_VALUES:
        _multiply_slab(isa, a, b, out)
        return
    height = ceil_div(rows, ceil_div(rows, max(SLAB_VALUES // depth, 1)))
    if isinstance(a, Parts):
        for start, stop in spans(a, 0, height):
            _multiply_slab(isa, a.window(0, start, stop), b, out[start:stop])
    else:
        for start in range(0, rows, height):
            _multiply_slab(isa, a[start : start + height], b, out[start : start + height])


def _multiply_slab(isa: Isa, a: Array | Parts, b: Parts | Panels, out: Array) -> None:
    if isinstance(b, Panels):
        layout, b = SHUFFLED_WORDS | SHUFFLED_GRIDS * b.grids_shuffled, b.parts
    else:
        layout, b = (0, b) if b.axis == 1 else (ACROSS, b.swapped)
    if isinstance(a, Parts) and a.axis == 0:
        dense = np.empty(a.shape, FLOAT32)
        codec.dequantize(isa, a.swapped, dense.T)
        a = dense
    if isinstance(a, Parts):
        source, inputs = (a.scheme, a.block_shape), stored_arrays(a)
    else:
        a = a if in_place(a) else staged(isa, a)
        source, inputs = a.dtype, (a,)
    packed_bytes, pack, multiply, integer = _plan(
        isa, source, a.shape, b.scheme, b.shape, b.block_shape, layout, out.dtype
    )
    packed, weights = np.empty(packed_bytes, np.uint8), stored_arrays(b)
    if integer:  # these kernels bring their own tables
        inputs, weights = inputs[:-1], weights[:-1]
    launch(pack.kernel, pack.units, pack.work, (packed, *inputs, *pack.arrays), *pack.integers)
    arrays = (out, packed, *weights, *multiply.arrays)
    launch(multiply.kernel, multiply.units, multiply.work, arrays, *multiply.integers)


@lru_cache(maxsize=1024)
def _plan(
    isa: Isa,
    source: DType | tuple[Scheme, Shape],
    shape: Shape,
    scheme: Scheme,
    weight_shape: Shape,
    block_shape: Shape,
    layout: int,
    out_dtype: DType,
) -> _Plan:
    """`source` is the activations' dtype, or their scheme and block. Weights are given as lines."""
    x = _Operand(source[0], shape, source[1]) if isinstance(source, tuple) else source
    w, out_type = _Operand(scheme, weight_shape, block_shape), RESULT_TYPES.index(out_dtype.name)
    if isinstance(x, _Operand) and layout != ACROSS and (forms := _integer_forms(isa, x, w)):
        return _plan_integer(isa, x, w, *forms, layout, out_type)
    (rows, depth), format, by_field = shape, w.format, False
    work = _work(rows, w)
    if rows > gemm.FEW_ROWS or layout > 0:
        padded_rows, multiply = _plan_panels(isa, rows, depth, w, layout, out_type)
    elif layout == ACROSS:
        # Long pieces of a line stream best, and the sums do not depend on the cut.
        columns = min(round_up(ceil_div(w.shape[1], 8), 4 * GRAINS[0]), SEGMENT)
        kernel = compiled(gemv.gemv_across, isa, format=format, rows=rows)
        units = ceil_div(w.shape[1], columns)
        padded_rows, multiply = (
            rows,
            _Launch(kernel, units, work, (), (*w.block, out_type, columns)),
        )
    else:
        kernel, by_field = compiled(gemv.gemv, isa, format=format, rows=rows), gemv.by_field(format)
        units = ceil_div(w.shape[0], gemv.UNIT_LINES)
        padded_rows, multiply = rows, _Launch(kernel, units, work, (), (*w.block, depth, out_type))

    integers: tuple[int, ...] = (padded_rows,)
    if isinstance(x, _Operand):
        kernel = compiled(activations.pack_decoded, isa, format=x.format, by_field=by_field)
        integers = (*x.block, depth, padded_rows)
    else:
        kernel = compiled(activations.pack_dense, isa, dtype=DTYPE_NAMES[x], by_field=by_field)
    pack = _Launch(kernel, padded_rows, rows * depth, (), integers)
    return _Plan(4 * padded_rows * round_up(depth, CHUNK) + CACHE_LINE, pack, multiply)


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
) -> tuple[int, _Launch]:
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
    padded_rows, units, plan = _blocking(
        isa, rows, height, columns, depth, span, w, layout, out_type
    )
    return padded_rows, _Launch(kernel, units, _work(rows, w), (plan,), ())


def _integer_forms(isa: Isa, x: _Operand, w: _Operand) -> tuple[Integers, Integers] | None:
    """Both operands as integers, if the integer kernel can multiply them."""
    left, right = integers_of(x.scheme._element, isa), integers_of(w.scheme._element, isa)
    if left is None or right is None or x.scheme.affine or 1 in (x.format.grain, w.format.grain):
        return None
    return None if w.scheme.affine and right.unit != 1 else (left, right)


def _plan_integer(
    isa: Isa, x: _Operand, w: _Operand, left: Integers, right: Integers, layout: int, out_type: int
) -> _Plan:
    (rows, depth), format = x.shape, w.format
    tallest = max(isa.registers // 2 // (isa.panel_vectors * right.planes), 1)
    single_tile = rows <= tallest
    height = rows if single_tile else min(tallest, 4)
    if height > 4:
        height = round_up(height, 2)
    records = Records(min(x.format.grain, format.grain, STEP), height, format.affine is not None)
    span = SEGMENT if single_tile else INTEGER_CHUNK
    padded_rows, units, plan = _blocking(
        isa, rows, height, w.shape[0], depth, span, w, layout, out_type
    )
    packer = compiled(
        activations.pack_integers, isa,
        format=x.format, records=records, weight_bits=format.bits, unit=left.unit * right.unit,
    )  # fmt: skip
    kernel = compiled(
        gemm_integer.gemm_integer, isa,
        format=format, records=records, planes=right.planes, single_tile=single_tile,
    )  # fmt: skip
    return _Plan(
        ceil_div(depth, INTEGER_CHUNK) * padded_rows // height * records.tile_size + CACHE_LINE,
        _Launch(
            packer,
            padded_rows,
            rows * depth,
            (left.signed,),
            (*x.block, depth, padded_rows, right.bias),
        ),
        _Launch(kernel, units, _work(rows, w), (right.tables, plan), ()),
        integer=True,
    )
