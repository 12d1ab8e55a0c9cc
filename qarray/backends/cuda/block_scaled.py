"""Launching the product of two NVFP4 or two MX operands, on the mma that takes their scales."""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p
from typing import NamedTuple

from ..._common import FLOAT32, UINT32, Array, ceil_div
from ..._parts import Layout, Parts
from . import codec, compiler, geometry
from .architectures import Architecture
from .arguments import Divisor, Offsets, Results, Stored, divisor, fields, grid_of, traits_for
from .compiler import Kernel
from .geometry import TENSOR_THREADS, TILE_K, Ring
from .gpu import Gpu, item_strides
from .shuffled import SPARE_BYTES, Tiled, Tiles, tile_bytes, tile_traits
from .tensor_cores import HEIGHTS, STEP, RowTiles, results_of

NIBBLES, E4M3_BYTES, E5M2_BYTES = range(3)  # scaled_rows.cuh's Form
SHEET_DEPTH, ARRANGE_THREADS = 64, 128
MX_ELEMENTS = ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2")


class ArrangeRows(Structure):
    _fields_ = fields(
        (Stored, "x"),
        (Offsets, "stride"),
        (c_void_p, "sheets"),
        (c_int64, "rows depth"),
        (Divisor, "row_sheets"),
    )


class ScaledMatmul(Structure):
    _fields_ = fields((Tiles, "w"), (Results, "results"), (c_void_p, "sheets x_global_scale"))


class ScaledForm(NamedTuple):
    """How the activations go through the mma."""

    codes: int
    height: int  # of a tile

    @property
    def sheet_bytes(self) -> int:
        row_bytes = SHEET_DEPTH // 2 if self.codes == NIBBLES else SHEET_DEPTH
        return self.height * row_bytes + 4 * max(self.height, 32)


def _family(layout: Layout) -> str | None:
    """Under a global scale, a sum of e8m0-scaled terms could underflow before it was scaled."""
    scheme, element = layout.scheme, layout.element.name
    if layout.axis != 1 or scheme.affine or grid_of(layout):
        return None
    if (element, scheme.scale, layout.block_shape) == ("e2m1", "ue4m3", (1, 16)):
        return "nvfp4"
    is_mx = element in MX_ELEMENTS and (scheme.scale, layout.block_shape) == ("e8m0", (1, 32))
    return "mx" if is_mx and not scheme.two_level else None


def form_of(gpu: Gpu, a: Array | Parts, w: Layout) -> ScaledForm | None:
    """None unless the GPU, NVRTC and both operands suit the instruction."""
    if not (gpu.architecture.block_scaled and isinstance(a, Parts)):
        return None
    if not _family(w) or _family(a.layout) != _family(w):
        return None
    if compiler.newest_known(gpu.arch) != gpu.arch:  # older PTX does not have it
        return None
    return form_for(a.layout, w, gpu.architecture)


def form_for(a: Layout, w: Layout, sm: Architecture) -> ScaledForm:
    """The lowest tile that holds the rows, or else the tallest of which enough fit an SM."""
    if a.element.bits == w.element.bits == 4:
        codes = NIBBLES
    else:
        codes = E5M2_BYTES if a.element.name == "e5m2" else E4M3_BYTES
    forms = [ScaledForm(codes, height) for height in HEIGHTS]
    forms = [f for f in forms if ring_of(w, f, sm).blocks == geometry.wanted_blocks(f.height)]
    return next((form for form in forms if form.height >= a.shape[0]), forms[-1])


def ring_of(w: Layout, form: ScaledForm, sm: Architecture) -> Ring:
    tile = tile_bytes(w)._replace(static=SPARE_BYTES)  # it looks nothing up
    return geometry.ring_of(form.height, tile, lambda k: k // SHEET_DEPTH * form.sheet_bytes, sm)


def kernel_of(w: Layout, form: ScaledForm, sm: Architecture) -> Kernel:
    ring = ring_of(w, form, sm)
    traits = tile_traits(w, FLOAT32)._replace(
        stages=ring.stages,
        stage_steps=ring.depth // STEP,
        x_form=form.codes,
        run_octets=4 if form.height > 64 else 8,
    )
    return Kernel("scaled_matmul", traits, form.height)


def arranging_kernel(a: Layout, form: ScaledForm) -> Kernel:
    traits = traits_for(a, FLOAT32, group=a.block_shape[1])
    return Kernel("arrange_rows", traits._replace(x_form=form.codes), form.height)


def multiply(
    gpu: Gpu, a: Parts, w: Tiled, out: Array, form: ScaledForm, wave: int | None = None
) -> None:
    """`out = a @ w.T`. A `wave` is by default as many thread blocks as the GPU holds at once."""
    tiles = RowTiles.in_order(a.shape[0], form.height)
    row_sheets = ceil_div(a.shape[1], TILE_K) * TILE_K // SHEET_DEPTH
    sheets = gpu.empty((tiles.total * row_sheets, form.sheet_bytes // 4), UINT32)
    strides = Offsets(0, item_strides(a.words)[0], item_strides(a.scale_bits)[0])
    arranging = ArrangeRows(
        codec.stored(gpu, a), strides, gpu.address(sheets), *a.shape, divisor(row_sheets)
    )
    gpu.launch(arranging_kernel(a.layout, form), arranging, len(sheets), ARRANGE_THREADS)

    ring = ring_of(w.layout, form, gpu.architecture)
    wave = wave or ring.blocks * gpu.processors
    results, blocks = results_of(gpu, out, w, tiles, form.height, wave)
    job = ScaledMatmul(w.argument(gpu), results, gpu.address(sheets), gpu.address(a.global_scale))
    kernel = kernel_of(w.layout, form, gpu.architecture)
    gpu.launch(kernel, job, blocks, TENSOR_THREADS, ring.bytes, results.splits.count)
