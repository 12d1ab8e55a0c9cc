"""Launching the tensor-core kernel, and checking each specialization before it is trusted."""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._common import BFLOAT16, FLOAT16, FLOAT32, UINT32, Array, DType, ceil_div, round_up
from ..._parts import Layout, Parts
from ..._scheme import element_of, scale_type_of
from ..._scheme.elements import Element
from . import arguments, codec, geometry, matvec
from .arguments import TYPES, UNIT, divisor, grid_of, traits_for
from .compiler import Kernel, Traits
from .geometry import TILE_K, TILE_N, VECTOR_BYTES
from .gpu import Gpu, item_strides
from .shuffled import Tiled

THREADS, SUM_THREADS = 128, 256


class Table(NamedTuple):
    """An element's values in a 16-bit type."""

    exact: bool
    close: bool  # rounded, but none underflowed or overflowed
    words: tuple[int, ...]  # the low bytes of the first 16, then their high bytes


@lru_cache(maxsize=256)
def _table(element: Element, dtype: DType) -> Table:
    with np.errstate(all="ignore"):
        narrow = element.table.astype(dtype)
    wide, precision = narrow.astype(FLOAT32), 2.0 ** (-11 if dtype == FLOAT16 else -8)
    planes = np.resize(narrow, 16).view(np.uint8).reshape(16, 2).T.copy()
    return Table(
        np.array_equal(wide, element.table, equal_nan=True),
        np.allclose(wide, element.table, rtol=precision, atol=0),
        tuple(planes.view(UINT32).ravel().tolist()),
    )


def operand_type(a: Array | Parts, w: Tiled) -> DType | None:
    """The type in which tensor cores can take `a`, if the law allows one.

    Activations with a scale for each row go in as their exact table values. For fp8 that halves
    the peak rate on some GPUs, but keeps the sums in float32, which fp8 instructions do not.
    """
    if not isinstance(a, Parts):
        narrow = a.dtype in (FLOAT16, BFLOAT16)
        return a.dtype if narrow and _table(element_of(w.scheme), a.dtype).close else None
    if a.axis != 1 or a.scheme.affine or a.block_shape[1] < a.shape[1] or grid_of(a.layout):
        return None
    exact = all(_table(element_of(operand.scheme), FLOAT16).exact for operand in (a, w))
    return FLOAT16 if exact else None


def _tiles(gpu: Gpu, rows: int, w: Tiled) -> geometry.TensorTiles:
    group = min(w.edge, TILE_K)
    return geometry.tensor_tiles(rows, *w.shape, group, w.scales.itemsize, gpu.processors)


def _kernel(w: Tiled, dtype: DType, tiles: geometry.TensorTiles) -> Kernel:
    return Kernel(
        "tensor_matmul", traits_for(w.layout, dtype, True, min(w.edge, TILE_K)), tiles.rows
    )


def _has_aligned_rows(gpu: Gpu, x: Array) -> bool:
    return x.strides[1] == x.itemsize and (gpu.address(x) | x.strides[0]) % VECTOR_BYTES == 0


def _aligned_rows(gpu: Gpu, a: Array | Parts, dtype: DType) -> Array:
    """`a`, unscaled, with contiguous rows that start on 16 bytes."""
    rows, depth = a.shape
    if not isinstance(a, Parts) and _has_aligned_rows(gpu, a):
        return a
    x = gpu.empty((rows, round_up(depth, 8)), dtype)[:, :depth]
    if isinstance(a, Parts):
        codec.decode_unscaled(gpu, a, x)
    else:
        codec.convert(gpu, a, x)
    return x


def _launch(
    gpu: Gpu, a: Array | Parts, w: Tiled, out: Array, dtype: DType, tiles: geometry.TensorTiles
) -> None:
    x = _aligned_rows(gpu, a, dtype)
    partials = gpu.empty((tiles.splits, *out.shape), FLOAT32) if tiles.splits > 1 else None
    job = arguments.TensorMatmul(
        codec.matrix(gpu, x), codec.matrix(gpu, out),
        *map(gpu.address, (w.words, w.scales, w.global_scale)),
        w.scales.shape[1], w.words.shape[1], divisor(w.edge), divisor(tiles.row_tiles),
        x_height=divisor(1), x_scale_type=UNIT, splits=tiles.splits, split_tiles=tiles.split_tiles,
        partials=gpu.address(partials), table=_table(element_of(w.scheme), dtype).words,
    )  # fmt: skip
    if isinstance(a, Parts):
        job.x_scales, job.x_global_scale = gpu.address(a.scale_bits), gpu.address(a.global_scale)
        job.x_scale_stride, job.x_height = item_strides(a.scale_bits)[0], divisor(a.block_shape[0])
        job.x_scale_type = TYPES.index(a.scheme.scale)
    kernel = _kernel(w, dtype, tiles)
    gpu.launch(kernel, job, tiles.blocks, THREADS, tiles.shared_bytes, tiles.splits)
    if partials is not None:
        blocks = ceil_div(out.size, SUM_THREADS)
        gpu.launch(Kernel("sum_splits", Traits()), job, blocks, SUM_THREADS)


def _agrees_with_matvec(gpu: Gpu, like: Tiled, dtype: DType, rows: int) -> bool:
    """Run a small product of ragged tiles that wraps the ring, whole and split along K. Waits."""
    rng, scheme = np.random.default_rng(0), like.scheme
    lines, depth, edge = TILE_N + 9, 5 * TILE_K + 40, min(like.edge, TILE_K)
    scales = 2.0 ** rng.integers(-1, 2, (lines, ceil_div(depth, edge)))
    plain = Parts(
        Layout(scheme, (lines, depth), 1, (1, edge), dtype),
        rng.integers(0, 2**32, (lines, depth // 8), np.uint32),
        scale_type_of(scheme).to_bits(scales),
        None, np.array(0.5, FLOAT32) if scheme.two_level else None,
    ).converted(gpu.upload)  # fmt: skip
    w = Tiled(like.backend, gpu, plain)
    x = gpu.upload(rng.integers(-4, 5, (rows - 3, depth)).astype(FLOAT32).astype(dtype))
    want, whole, split = results = [gpu.zeros((len(x), lines), FLOAT32) for _ in range(3)]
    matvec.multiply(gpu, x, plain, want)
    tiles = _tiles(gpu, len(x), w)
    _launch(gpu, x, w, whole, dtype, tiles._replace(splits=1, split_tiles=6))
    _launch(gpu, x, w, split, dtype, tiles._replace(splits=2, split_tiles=4))
    want, whole, split = map(gpu.download, results)
    tolerance = 2.0**-16 if _table(element_of(scheme), dtype).exact else 2.0**-6
    return bool((np.abs([whole - want, split - want]) <= tolerance * np.abs(want).max()).all())


def multiply(gpu: Gpu, a: Array | Parts, w: Tiled, out: Array, dtype: DType) -> bool:
    """`out = a @ w.T` in `operand_type`. False, with nothing done, if the kernel is faulty."""
    tiles = _tiles(gpu, a.shape[0], w)
    kernel = _kernel(w, dtype, tiles)
    if kernel not in gpu.verdicts:
        gpu.verdicts[kernel] = _agrees_with_matvec(gpu, w, dtype, tiles.rows)
        if not gpu.verdicts[kernel]:
            warnings.warn(
                f"the tensor-core kernel failed its self-check on {gpu.name} (sm_{gpu.arch}), so a "
                f"slower one is used; please report this, with {kernel}",
                RuntimeWarning,
                stacklevel=2,
            )
    if gpu.verdicts[kernel]:
        _launch(gpu, a, w, out, dtype, tiles)
    return gpu.verdicts[kernel]
