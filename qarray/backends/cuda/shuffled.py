"""Preshuffled weights. kernels/tiles.cuh draws the layout."""

from __future__ import annotations

from ..._common import UINT32, Array, ceil_div
from ..._parts import Layout, Parts
from ..._parts.packing import word_count
from ..._scheme import element_of
from ..protocol import Backend, Shuffled
from . import arguments
from .compiler import Kernel, Traits
from .gpu import Gpu, item_strides
from .plan import TILE_K, TILE_N, WHOLE

THREADS = 256
TILE_WORDS = TILE_N * TILE_K // 8


class Plain(Shuffled):
    """Weights that the tensor-core kernel cannot take stay as they are."""

    def __init__(self, backend: Backend, parts: Parts) -> None:
        self.backend, self.parts = backend, parts
        self.shape, self.dtype, self.nbytes = parts.shape, parts.dtype, parts.nbytes


def _edge(parts: Parts) -> int:
    return WHOLE if parts.block_shape[1] >= parts.shape[1] else parts.block_shape[1]


def can_tile(parts: Parts) -> bool:
    scheme, edge = parts.scheme, _edge(parts)
    simple = element_of(scheme).bits == 4 and not scheme.affine and parts.size > 0
    along_k = parts.axis == 1 and parts.block_shape[0] == 1
    return simple and along_k and (edge in (16, 32, 64) or edge % TILE_K == 0)


class Tiled(Shuffled):
    """Weights in the order in which tensor cores read them."""

    def __init__(self, backend: Backend, gpu: Gpu, parts: Parts) -> None:
        self.backend, self.gpu, self.shape, self.dtype = backend, gpu, parts.shape, parts.dtype
        self.scheme, self.block_shape = parts.scheme, parts.block_shape
        self.edge, self.global_scale = _edge(parts), parts.global_scale
        bands, depth_tiles = ceil_div(parts.shape[0], TILE_N), ceil_div(parts.shape[1], TILE_K)
        scale_rows = ceil_div(depth_tiles * TILE_K, self.edge)
        self.words: Array = gpu.empty((bands, depth_tiles, TILE_WORDS), UINT32)
        self.scales: Array = gpu.empty((bands, scale_rows, TILE_N), parts.scale_bits.dtype)
        self.nbytes = self.words.nbytes + self.scales.nbytes + 4 * parts.scheme.two_level
        self._move(parts, 0, inverse=False)

    def lines(self, start: int, stop: int) -> Parts:
        """A plain copy of lines `start:stop`, where `start` is on a tile's edge."""
        count, depth = stop - start, self.shape[1]
        parts = Parts(
            Layout(self.scheme, (count, depth), 1, self.block_shape, self.dtype),
            self.gpu.empty((count, word_count(depth, 4)), UINT32),
            self.gpu.empty((count, ceil_div(depth, self.edge)), self.scales.dtype),
            None, self.global_scale,
        )  # fmt: skip
        self._move(parts, start // TILE_N, inverse=True)
        return parts

    def _move(self, plain: Parts, band: int, inverse: bool) -> None:
        arrays = plain.words, self.words[band], plain.scale_bits, self.scales[band]
        depth_tiles = self.words.shape[1]
        job = arguments.Shuffle(
            *map(self.gpu.address, arrays), *plain.words.shape, plain.scale_bits.shape[1],
            item_strides(plain.words)[0], item_strides(plain.scale_bits)[0],
            self.scales.shape[1], arguments.divisor(depth_tiles), inverse,
        )  # fmt: skip
        traits = arguments.traits_of(self.scheme, self.dtype)
        kernel = Kernel("shuffle", Traits(kind=traits.kind, scale=traits.scale))
        self.gpu.launch(kernel, job, ceil_div(plain.shape[0], TILE_N) * depth_tiles, THREADS)
