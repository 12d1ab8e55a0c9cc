"""Weights in the order in which tensor cores read them. kernels/tiles.cuh draws the layout."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from ctypes import Structure, c_int, c_int64, c_void_p

from ..._common import FLOAT32, UINT32, Array, DType, ceil_div
from ..._parts import Layout, Parts
from ..protocol import Backend, Shuffled
from . import codec
from .arguments import UNIT, Divisor, Offsets, Stored, divisor, fields, traits_for
from .compiler import Kernel, Traits
from .geometry import TILE_K, TILE_N, WHOLE
from .gpu import Gpu, item_strides

THREADS = 256


class Tiles(Structure):
    _fields_ = fields(
        (Stored, "stored"),
        (c_int64, "lines depth scale_rows global_stride"),
        (Divisor, "depth_tiles edge global_edge global_height"),
    )


class Shuffle(Structure):
    _fields_ = fields(
        (Tiles, "tiles"),
        (Stored, "plain"),
        (Offsets, "stride"),
        (Divisor, "height edge"),
        (c_int, "inverse"),
    )


class DequantizeTiles(Structure):
    _fields_ = fields((Tiles, "tiles"), (c_void_p, "out"), (c_int64, "first_band"))


def _edge(layout: Layout, block: tuple[int, ...] | None) -> int:
    return WHOLE if block is None or block[1] >= layout.shape[1] else block[1]


def _is_coarse(layout: Layout) -> bool:
    """Whether the only scales can stay as they are stored, and be read as global ones are."""
    scheme, tall = layout.scheme, layout.block_shape[0] > 1
    simple = scheme.scale == "float32" and not scheme.affine and not scheme.two_level
    return simple and tall and _edge(layout, layout.block_shape) % TILE_K == 0


def group_of(layout: Layout) -> int:
    """The codes of a tile's line that share a scale."""
    return math.gcd(_edge(layout, layout.block_shape), TILE_K)


def can_tile(gpu: Gpu, layout: Layout) -> bool:
    if not gpu.architecture.tensor_cores or layout.ndim != 2 or layout.axis != 1 or not layout.size:
        return False
    return group_of(layout) >= 16 and _edge(layout, layout.global_shape) % TILE_K == 0


def keeps_size(layout: Layout) -> bool:
    """Whether tiling widens no code and repeats no scale. Other weights are tiled at each use."""
    edge = _edge(layout, layout.block_shape)
    fine = layout.block_shape[0] == 1 and (edge % TILE_K == 0 or TILE_K % edge == 0)
    return layout.element.bits in (4, 8) and (fine or _is_coarse(layout))


def tile_traits(layout: Layout, dtype: DType) -> Traits:
    traits = traits_for(layout, dtype, True, group_of(layout))
    return traits._replace(scale=UNIT, grid=1) if _is_coarse(layout) else traits


def tile_bytes(layout: Layout) -> int:
    """Of one tile's words and scales."""
    pieces = {} if _is_coarse(layout) else layout.stored()
    grids = sum(pieces[name][1].itemsize for name in ("scale_bits", "affine") if name in pieces)
    return _tile_words(layout) * 4 + TILE_K // group_of(layout) * TILE_N * grids


def _tile_words(layout: Layout) -> int:
    return TILE_N * TILE_K // (8 if layout.element.bits <= 4 else 4)


class Tiled(Shuffled):
    """Tiled words, scales and affine terms, and the global terms as they are stored."""

    def __init__(self, backend: Backend | None, gpu: Gpu, parts: Parts) -> None:
        self.gpu, layout, parts = gpu, parts.layout, codec.with_globals_alike(gpu, parts)
        bands, self.depth_tiles = ceil_div(parts.shape[0], TILE_N), ceil_div(parts.shape[1], TILE_K)
        edge = _edge(layout, layout.block_shape)
        self.edge = edge if edge % TILE_K == 0 else group_of(layout)
        self.scale_rows = ceil_div(self.depth_tiles * TILE_K, self.edge)
        grids, outer = [parts.scale_bits, parts.affine], [parts.global_scale, parts.global_offset]
        self.global_shape = layout.global_shape
        if _is_coarse(layout):
            grids[0], outer[0], self.global_shape = None, parts.scale_bits, layout.block_shape
        shape = bands, self.scale_rows, TILE_N
        words = gpu.empty((bands, self.depth_tiles, _tile_words(layout)), UINT32)
        self._hold(words, *(g if g is None else gpu.empty(shape, g.dtype) for g in grids), *outer)
        nbytes = sum(array.nbytes for array in self.arrays if array is not None)
        super().__init__(backend, layout, nbytes)  # type: ignore[arg-type]
        self._move(gpu, parts, inverse=False)

    def _hold(self, *arrays: Array | None) -> None:
        self.words, self.scales, self.affine, self.global_scale, self.global_offset = arrays
        self.arrays = arrays
        self.addresses = [array.data.ptr for array in arrays if array is not None]
        self.global_strides = None if self.global_scale is None else self.global_scale.strides

    def converted(self, convert: Callable[[Array], Array]) -> Tiled:
        other = copy.copy(self)
        other._hold(*(array if array is None else convert(array) for array in self.arrays))
        return other

    def buffers(self) -> list[Array]:
        return [array for array in self.arrays if array is not None]

    def matrix_at(self, index: tuple[int, ...]) -> Shuffled:
        return self

    def columns(self, start: int, stop: int) -> Shuffled:
        """A copy, since a band's tiles lie together."""
        other, outer = copy.copy(self), _edge(self.layout, self.global_shape)
        other.shape = shape = self.shape[0], stop - start
        other.layout = self.layout._replace(shape=shape)
        vars(other).pop("kind", None)
        other.depth_tiles = ceil_div(shape[1], TILE_K)
        other.scale_rows = ceil_div(other.depth_tiles * TILE_K, self.edge)

        def cut(array: Array | None, edge: int, count: int) -> Array | None:
            if array is None or not array.ndim:
                return array
            return codec.copied(self.gpu, array[:, start // edge :][:, :count], array.dtype)

        other._hold(
            cut(self.words, TILE_K, other.depth_tiles),
            *(cut(grid, self.edge, other.scale_rows) for grid in self.arrays[1:3]),
            *(cut(grid, outer, ceil_div(shape[1], outer)) for grid in self.arrays[3:]),
        )
        return other

    def plain(self) -> Parts:
        with self.gpu.active():
            return self.untiled(self.gpu)

    def untiled(self, gpu: Gpu) -> Parts:
        kept = {"global_scale": self.global_scale, "global_offset": self.global_offset}
        if _is_coarse(self.layout):
            kept = {"scale_bits": self.global_scale}
        pieces = self.layout.stored().items()
        parts = Parts(
            self.layout, **{n: kept[n] if n in kept else gpu.empty(*p) for n, p in pieces}
        )
        self._move(gpu, parts, inverse=True)
        return parts

    def decoded(self, gpu: Gpu, start: int, stop: int, dtype: DType) -> Array:
        """Lines `start:stop`, where `start` is on a tile's edge."""
        bands = ceil_div(stop - start, TILE_N)
        out = gpu.empty((bands * TILE_N, self.depth_tiles * TILE_K), dtype)
        job = DequantizeTiles(self.argument(gpu), gpu.address(out), start // TILE_N)
        kernel = Kernel("dequantize_tiles", tile_traits(self.layout, dtype))
        gpu.launch(kernel, job, bands * self.depth_tiles, THREADS)
        return out[: stop - start, : self.shape[1]]

    def argument(self, gpu: Gpu) -> Tiles:
        element, outer = self.layout.element, self.global_shape
        addresses = map(gpu.address, (*self.arrays, gpu.codebook(element)))
        edges = self.edge, _edge(self.layout, outer), outer[0] if outer else WHOLE
        return Tiles(
            Stored(*addresses, element.bottom, element.top), *self.shape, self.scale_rows,
            item_strides(self.global_scale)[0] if outer else 0,
            *map(divisor, (self.depth_tiles, *edges)),
        )  # fmt: skip

    def _move(self, gpu: Gpu, plain: Parts, inverse: bool) -> None:
        arrays = plain.words, plain.scale_bits, plain.affine
        job = Shuffle(
            self.argument(gpu), Stored(*map(gpu.address, arrays)),
            Offsets(0, *(0 if array is None else item_strides(array)[0] for array in arrays)),
            divisor(plain.block_shape[0]), divisor(_edge(self.layout, plain.block_shape)), inverse,
        )  # fmt: skip
        kernel = Kernel(
            "shuffle", tile_traits(self.layout, FLOAT32)._replace(group=32, grid=0, two_level=0)
        )
        gpu.launch(kernel, job, ceil_div(self.shape[0], TILE_N) * self.depth_tiles, THREADS)
