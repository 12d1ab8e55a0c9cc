"""Launching the tensor-core kernel, on activations in a form that it takes exactly."""

from __future__ import annotations

from ctypes import Structure, c_int, c_int64, c_void_p
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._common import BFLOAT16, FLOAT16, FLOAT32, Array, DType, ceil_div, round_up
from ..._parts import Layout, Parts
from ..._scheme.elements import Element
from . import codec, geometry
from .arguments import TYPES, UNIT, Divisor, Matrix, divisor, fields, grid_of, type_of
from .compiler import Kernel
from .geometry import TILE_K, TILE_N, VECTOR_BYTES
from .gpu import Gpu, item_strides
from .memory import COUNTER_BYTES
from .shuffled import Tiled, Tiles, group_of, tile_bytes, tile_traits

THREADS, SPLIT_THREADS = 128, 256
TERMS = 3  # of bfloat16 in a float32
INT8: DType = np.dtype(np.int8)


class TensorMatmul(Structure):
    _fields_ = fields(
        (Tiles, "w"),
        (Matrix, "x out"),
        (c_int, "terms passes tile_rows splits"),
        (c_int64, "split_tiles"),
        (Divisor, "row_tiles"),
        (c_void_p, "partials arrivals"),
        (c_int64, "row_pairs"),
        (c_void_p, "x_scales x_global_scale"),
        (c_int64, "x_scale_stride"),
        (Divisor, "x_height"),
        (c_int, "x_scale_type x_block_shift"),
        (Matrix, "x_blocks"),
    )


class SplitTerms(Structure):
    _fields_ = fields((Matrix, "source target"), (Divisor, "columns"))


class Form(NamedTuple):
    """How a product goes through the mma."""

    dtype: DType
    terms: int  # rows for each row of activations; with one, quantized ones go in unscaled
    passes: int  # terms of the weights' table
    height: int  # of a tile


@lru_cache(maxsize=256)
def _terms(element: Element, dtype: DType) -> int:
    """How many numbers of `dtype` add up to each of an element's values, or 0 if it is too many."""
    rest = element.table[np.isfinite(element.table)]
    with np.errstate(all="ignore"):
        for count in range(1, TERMS + 1):
            if not (rest := rest - rest.astype(dtype).astype(FLOAT32)).any():
                return count
    return 0


@lru_cache(maxsize=256)
def _rounds_well(element: Element, dtype: DType) -> bool:
    """Whether none of an element's values underflows or overflows."""
    with np.errstate(all="ignore"):
        rounded = element.table.astype(dtype).astype(FLOAT32)
    precision = 2.0 ** (-11 if dtype == FLOAT16 else -8)
    return bool(np.allclose(rounded, element.table, precision, 0, equal_nan=True))


def _in_whole_rows(a: Parts) -> bool:
    return a.block_shape[1] >= a.shape[1]


def _suits_integers(a: Parts, w: Layout) -> bool:
    height, edge = a.block_shape
    fits = _in_whole_rows(a) or (height == 1 and edge >= group_of(w) and edge.bit_count() == 1)
    signed = a.element.kind == w.element.kind == "int" and not w.scheme.affine
    return fits and signed and group_of(w) >= 32


def tile_height(rows: int, w: Layout, arch: int) -> int:
    # The tallest would spill registers for affine terms under a grid, and for short groups on the
    # architectures from Blackwell on.
    heavy = (w.scheme.affine and grid_of(w)) or (arch >= 100 and group_of(w) < TILE_K)
    return 16 if rows <= 16 else 32 if rows <= 32 or heavy else 64


def form_of(a: Array | Parts, w: Layout, result: DType, arch: int) -> Form | None:
    """The cheapest form, or None for a table with values too small to split.

    The table is rounded only where the activations and the result are both 16-bit.
    """

    def form(dtype: DType, terms: int, passes: int) -> Form:
        return Form(dtype, terms, passes, tile_height(a.shape[0] * terms, w, arch))

    direct: list[DType] = []
    if not isinstance(a, Parts):
        direct = [a.dtype] * (a.dtype in (FLOAT16, BFLOAT16))
        if direct and result != FLOAT32 and _rounds_well(w.element, a.dtype):
            return form(a.dtype, 1, 1)
    elif a.axis == 1 and not a.scheme.affine and not grid_of(a.layout):
        if _suits_integers(a, w):
            return form(INT8, 1, 1)
        if _in_whole_rows(a):
            direct = [dtype for dtype in (BFLOAT16, FLOAT16) if _terms(a.element, dtype) == 1]
    for dtype, terms in *((dtype, 1) for dtype in direct), (BFLOAT16, TERMS):
        if passes := _terms(w.element, dtype):
            return form(dtype, terms, passes)
    return None


def kernel_of(w: Layout, form: Form) -> Kernel:
    traits = tile_traits(w, form.dtype)
    if form.dtype == INT8:
        traits = traits._replace(dtype=TYPES.index("signed_byte"))
    return Kernel("tensor_matmul", traits, form.height)


def _has_aligned_rows(gpu: Gpu, x: Array) -> bool:
    starts = gpu.address(x) | x.strides[0] * (len(x) > 1)
    return x.strides[1] == x.itemsize and starts % VECTOR_BYTES == 0


def reads_in_place(gpu: Gpu, a: Array | Parts, form: Form) -> bool:
    if isinstance(a, Parts):
        return form.dtype == INT8 and a.element.bits == 8 and _has_aligned_rows(gpu, a.words)
    return form.terms == 1 and _has_aligned_rows(gpu, a)


def _rows_for_mma(gpu: Gpu, a: Array | Parts, form: Form) -> Array:
    """Contiguous rows that start on 16 bytes."""
    rows, depth = a.shape
    if reads_in_place(gpu, a, form):
        return a.words.view(INT8)[:, :depth] if isinstance(a, Parts) else a
    x = gpu.empty((rows * form.terms, round_up(depth, VECTOR_BYTES)), form.dtype)[:, :depth]
    if form.terms == TERMS:
        source = codec.dense(gpu, a)
        job = SplitTerms(codec.matrix(gpu, source), codec.matrix(gpu, x), divisor(depth))
        gpu.launch(Kernel("split_terms"), job, ceil_div(a.size, SPLIT_THREADS), SPLIT_THREADS)
    elif isinstance(a, Parts):
        codec.decode_unscaled(gpu, a, x)
    else:
        codec.convert(gpu, a, x)
    return x


def _add_scales(gpu: Gpu, job: TensorMatmul, a: Parts, height: int) -> Array | None:
    """Give `job` the scales of unscaled activations. Returns any array that it then reads."""
    job.x_global_scale = gpu.address(a.global_scale)
    if _in_whole_rows(a):
        job.x_scales, job.x_scale_type = gpu.address(a.scale_bits), type_of(a.scale_type)
        job.x_scale_stride, job.x_height = item_strides(a.scale_bits)[0], divisor(a.block_shape[0])
        return None
    rows, cells = a.scale_bits.shape
    scales = gpu.empty((cells, round_up(rows, height)), FLOAT32)[:, :rows]
    codec.convert(gpu, a.scale_bits.T, scales, type_of(a.scale_type))
    job.x_blocks, job.x_block_shift = codec.matrix(gpu, scales), a.block_shape[1].bit_length() - 1
    return scales


def multiply(
    gpu: Gpu, a: Array | Parts, w: Tiled, out: Array, form: Form, processors: int | None = None
) -> None:
    """`out = a @ w.T`. K is split to fill `processors`, by default the GPU's."""
    x, rows, processors = _rows_for_mma(gpu, a, form), a.shape[0], processors or gpu.processors
    tiles = geometry.tensor_tiles(rows, w.shape[0], w.shape[1], form.height, form.terms, processors)
    job = TensorMatmul(
        w.argument(gpu), codec.matrix(gpu, x), codec.matrix(gpu, out), form.terms, form.passes,
        form.height // form.terms, tiles.splits, tiles.split_tiles, divisor(tiles.row_tiles),
        x_height=divisor(1), x_scale_type=UNIT,
    )  # fmt: skip
    if isinstance(a, Parts) and form.terms == 1:
        _scales = _add_scales(gpu, job, a, form.height)
    if tiles.splits > 1:
        job.row_pairs = ceil_div(min(len(x), form.height), 2)
        assert 4 * tiles.blocks <= COUNTER_BYTES
        sums = tiles.blocks * tiles.splits * job.row_pairs * 2 * TILE_N
        workspace = gpu.workspace(4 * tiles.blocks, 4 * sums)
        job.arrivals, job.partials = workspace.counters, workspace.partials
    shared_bytes = geometry.ring_bytes(form.height, x.itemsize, tile_bytes(w.layout))
    gpu.launch(kernel_of(w.layout, form), job, tiles.blocks, THREADS, shared_bytes, tiles.splits)
