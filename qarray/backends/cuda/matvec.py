"""Launching the fused kernel for few rows of activations, on weights as they are stored."""

from __future__ import annotations

from ..._common import Array, ceil_div
from ..._parts import Layout, Parts
from ..._scheme import element_of
from . import arguments
from .architectures import Architecture
from .arguments import divisor, grid_of, traits_for
from .codec import matrix, stored, with_globals_alike
from .compiler import Kernel
from .geometry import RUN, VECTOR_BYTES, WHOLE, cuts_for
from .gpu import Gpu, global_strides, item_strides
from .splits import splits_of

WARPS, CHUNK = 4, 32 * RUN
WAVE_BLOCKS = 2  # on each SM, which every specialization has the registers for


def _edge(w: Parts) -> int:
    return WHOLE if w.block_shape[1] >= w.shape[1] else w.block_shape[1]


def suits(w: Parts) -> bool:
    if w.axis != 1 or element_of(w.scheme).bits not in (4, 8) or w.element.trellis:
        return False
    outer = (w.layout.global_shape or w.shape)[1]  # a lane's run has one global block
    return _edge(w) % 16 == 0 and (outer >= w.shape[1] or outer % RUN == 0)


def tile_height(rows: int, w: Layout, sm: Architecture) -> int:
    would_spill = grid_of(w) or (w.scheme.affine and sm.tight_registers)
    return min(rows, 2) if rows <= 2 or would_spill else 4


def multiply(gpu: Gpu, x: Array, w: Parts, out: Array) -> None:
    """`out = x @ w.T`, for float16, bfloat16 or float32 `x` and weights that it `suits`."""
    (rows, depth), edge, w = x.shape, _edge(w), with_globals_alike(gpu, w)
    outer = [divisor(min(size, WHOLE)) for size in w.layout.global_shape or (WHOLE, WHOLE)]
    tile = tile_height(rows, w.layout, gpu.architecture)
    row_tiles = ceil_div(rows, tile)
    bands = ceil_div(w.shape[0], WARPS * 16 // element_of(w.scheme).bits)
    blocks = bands * row_tiles
    cuts = cuts_for(blocks, WAVE_BLOCKS * gpu.processors, ceil_div(depth, CHUNK), 1)
    strides = [0 if a is None else item_strides(a)[0] for a in (w.words, w.scale_bits, w.affine)]
    job = arguments.Matvec(
        matrix(gpu, x), matrix(gpu, out), stored(gpu, w), splits_of(gpu, cuts, blocks, 32 * WARPS),
        arguments.Offsets(0, *strides, global_strides(w)[0]),
        divisor(w.block_shape[0]), divisor(edge), *outer, divisor(row_tiles),
    )  # fmt: skip
    aligned = (job.w.words | w.words.strides[0]) % VECTOR_BYTES == 0
    vector = aligned and depth % RUN == 0 and job.x.column_stride == 1
    traits = traits_for(w.layout, x.dtype, vector, 16 if edge % RUN else RUN)
    gpu.launch(Kernel("matvec", traits, tile), job, blocks, 32 * WARPS, layers=cuts.splits)
