"""Choosing a kernel for a product, and the general case: decoded slabs and cuBLAS."""

from __future__ import annotations

from collections.abc import Iterator

from ..._common import FLOAT32, KERNEL_DTYPES, Array
from ..._parts import Parts
from ..._parts.spans import spans
from ..protocol import Shuffled
from . import codec, matvec, tensor_cores
from .geometry import TILE_N
from .gpu import Gpu, blas_layout
from .shuffled import Tiled

SLAB_VALUES = 1 << 25
# Estimated, not measured: the most rows for which a fused kernel should beat decoding a slab.
MATVEC_ROWS, TENSOR_ROWS = 16, 256


def multiply(gpu: Gpu, a: Array | Parts, weights: Parts | Shuffled, out: Array) -> None:
    """`out = a @ weights.T`."""
    b = weights if isinstance(weights, Parts | Tiled) else weights.plain()
    for rows, x in _row_chunks(a):
        if isinstance(b, Parts):
            _multiply_plain(gpu, codec.dense(gpu, x), b, out[rows])
            continue
        dtype = tensor_cores.operand_type(x, b)
        # cuBLAS would take quantized activations as float32, so those never go there by choice.
        fused = isinstance(x, Parts) or len(x) <= TENSOR_ROWS
        if dtype is not None and fused and tensor_cores.multiply(gpu, x, b, out[rows], dtype):
            continue
        x, (lines, depth) = codec.dense(gpu, x), b.shape
        step = max(SLAB_VALUES // depth // TILE_N, 1) * TILE_N
        for start in range(0, lines, step):
            stop = min(start + step, lines)
            _multiply_plain(gpu, x, b.lines(start, stop), out[rows, start:stop])


def _row_chunks(a: Array | Parts) -> Iterator[tuple[slice, Array | Parts]]:
    """`a` whole if it can be read in place, and otherwise in pieces of a bounded size."""
    rows, depth = a.shape
    height = max(SLAB_VALUES // depth, 1)
    if isinstance(a, Parts):
        for start, stop in spans(a, 0, height):
            yield slice(start, stop), a if stop - start == rows else a.window(0, start, stop)
    elif rows <= height or (a.dtype in KERNEL_DTYPES and blas_layout(a)):
        yield slice(None), a
    else:
        for start in range(0, rows, height):
            yield slice(start, start + height), a[start : start + height]


def _multiply_plain(gpu: Gpu, x: Array, w: Parts, out: Array) -> None:
    if len(x) <= MATVEC_ROWS and matvec.suits(w):
        matvec.multiply(gpu, x, w, out)
        return
    if not blas_layout(x):
        x = codec.convert(gpu, x, gpu.empty(x.shape, x.dtype))
    # As many lines as fit, in whole tiles for cuBLAS, but never so few that x is read too often.
    lines = max(SLAB_VALUES // w.shape[1] // TILE_N, 1) * TILE_N
    for start, stop in spans(w, 0, lines):
        _multiply_strip(gpu, x, w.window(0, start, stop), out[:, start:stop])


def _multiply_strip(gpu: Gpu, x: Array, w: Parts, out: Array) -> None:
    cuts = [(0, w.shape[1])]
    if w.size > SLAB_VALUES:
        cuts = list(spans(w, 1, max(SLAB_VALUES // w.shape[0], 1)))
    writable = out.dtype == FLOAT32 or (out.dtype == x.dtype and len(cuts) == 1)
    total = out if writable and blas_layout(out) else gpu.empty(out.shape, FLOAT32)
    for start, stop in cuts:
        slab = codec.decoded(gpu, w.window(1, start, stop), x.dtype)
        gpu.gemm(x[:, start:stop], slab, total, accumulate=start > 0)
    if total is not out:
        codec.convert(gpu, total, out)
