"""Preshuffled weights. kernels/tiles.cuh draws the layout."""

from __future__ import annotations

from dataclasses import replace

from ..._common import UINT32, Array, ceil_div
from ..._parts import Parts
from ..._scheme import element_of
from ..protocol import Backend, Shuffled
from . import arguments
from .compiler import Kernel, Traits
from .geometry import TILE_K, TILE_N, WHOLE
from .gpu import Gpu, item_strides

THREADS = 256
TILE_WORDS = TILE_N * TILE_K // 8


def _edge(parts: Parts) -> int:
    return WHOLE if parts.block_shape[1] >= parts.shape[1] else parts.block_shape[1]


def can_tile(parts: Parts) -> bool:
    scheme, edge = parts.scheme, _edge(parts)
    simple = element_of(scheme).bits == 4 and not scheme.affine and parts.size > 0
    simple = simple and not arguments.grid_of(parts.layout)  # tiles have one global scale
    along_k = parts.axis == 1 and parts.block_shape[0] == 1
    return simple and along_k and (edge in (16, 32, 64) or edge % TILE_K == 0)


class Tiled(Shuffled):
    """Weights in the order in which tensor cores read them."""

    def __init__(self, backend: Backend, gpu: Gpu, parts: Parts) -> None:
        self.gpu, self.scheme = gpu, parts.scheme
        self.edge, self.global_scale = _edge(parts), parts.global_scale
        bands, depth_tiles = ceil_div(parts.shape[0], TILE_N), ceil_div(parts.shape[1], TILE_K)
        scale_rows = ceil_div(depth_tiles * TILE_K, self.edge)
        self.words: Array = gpu.empty((bands, depth_tiles, TILE_WORDS), UINT32)
        self.scales: Array = gpu.empty((bands, scale_rows, TILE_N), parts.scale_bits.dtype)
        nbytes = self.words.nbytes + self.scales.nbytes + 4 * parts.scheme.two_level
        super().__init__(backend, parts.layout, nbytes)
        self._move(parts, 0, inverse=False)

    def plain(self) -> Parts:
        with self.gpu.active():
            return self.lines(0, self.shape[0])

    def matrix_at(self, index: tuple[int, ...]) -> Shuffled:
        return self

    def lines(self, start: int, stop: int) -> Parts:
        """A plain copy of lines `start:stop`, where `start` is on a tile's edge."""
        layout = self.layout._replace(shape=(stop - start, self.shape[1]))
        parts = replace(Parts.allocated(layout, self.gpu.empty), global_scale=self.global_scale)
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
        traits = arguments.traits_of(self.scheme, self.layout.dtype)
        kernel = Kernel("shuffle", Traits(kind=traits.kind, scale=traits.scale))
        self.gpu.launch(kernel, job, ceil_div(plain.shape[0], TILE_N) * depth_tiles, THREADS)
