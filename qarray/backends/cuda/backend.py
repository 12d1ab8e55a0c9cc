"""The back end for the CuPy arrays of one GPU."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ..._common import Array, DType, Shape
from ..._parts import Parts
from ..._scheme.rules import Rule
from ..protocol import Shuffled
from . import codec, matmul
from .gpu import Gpu
from .shuffled import Plain, Tiled, can_tile


class CudaBackend:
    """Each operation makes its GPU current, and so runs on that GPU's current stream."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device, self.xp = gpu, gpu.name, gpu.xp

    def active(self) -> AbstractContextManager[Any]:
        return self.gpu.active()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with self.active():
            return self.gpu.empty(shape, dtype)

    def from_host(self, array: Array) -> Array:
        with self.active():
            return self.gpu.upload(array)

    def to_host(self, array: Array) -> Array:
        return self.gpu.download(array)

    def protect(self, array: Array) -> Array:
        with self.active():
            return array.copy(order="K")  # CuPy has no read-only arrays

    def codes(self, parts: Parts) -> Array:
        with self.active():
            codes = self.gpu.empty(parts.shape, parts.element.code_dtype)
            if codes.size:
                codec.decode_unscaled(self.gpu, parts, codes)
            return codes

    def widen(self, bits: Array, parts: Parts) -> Array:
        with self.active():
            return codec.widen(self.gpu, bits, parts.scale_type)

    def quantize(
        self, x: Array, out: Parts, rule: Rule, check: bool, importance: Array | None
    ) -> int:
        with self.active():
            return codec.quantize(self.gpu, x, out, rule, check, importance)

    def dequantize(self, parts: Parts, out: Array) -> None:
        with self.active():
            codec.dequantize(self.gpu, parts, out)

    def matmul(self, a: Array | Parts, b: Parts | Shuffled, out: Array) -> None:
        weights = b.parts if isinstance(b, Plain) else b
        assert isinstance(weights, Parts | Tiled)
        with self.active():
            matmul.multiply(self.gpu, a, weights, out)

    def preshuffle(self, parts: Parts) -> Shuffled:
        with self.active():
            return Tiled(self, self.gpu, parts) if can_tile(parts) else Plain(self, parts)

    def unshuffle(self, shuffled: Shuffled) -> Parts:
        if isinstance(shuffled, Plain):
            return shuffled.parts
        assert isinstance(shuffled, Tiled)
        with self.active():
            return shuffled.lines(0, shuffled.shape[0])
