"""The CPU back end: explicit vector kernels, compiled by Numba and run on a pool of threads."""

from __future__ import annotations

from ..._common import Array, DType, Shape
from ..._parts import Parts
from ..._rules import Rule
from ..host_arrays import HostArrays
from ..protocol import Shuffled
from . import codec, matmul, memory, threads
from .isa import Isa, supported
from .panel_layout import Panels


class CpuBackend(HostArrays):
    def __init__(self, isa: Isa | None = None) -> None:
        self.isa = isa or supported()[0]

    def thread_count(self) -> int:
        return threads.thread_count()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return memory.empty(shape, dtype)

    def quantize(self, x: Array, out: Parts, rule: Rule, check: bool) -> int:
        return codec.quantize(self.isa, x, out, rule)

    def dequantize(self, parts: Parts, out: Array) -> None:
        codec.dequantize(self.isa, parts, out)

    def matmul(self, a: Array | Parts, b: Parts | Shuffled, out: Array) -> None:
        if isinstance(b, Parts):
            matmul.matmul(self.isa, a, b, out)
        else:
            assert isinstance(b, Panels)
            matmul.matmul(b.isa, a, b, out)

    def preshuffle(self, parts: Parts) -> Shuffled:
        return Panels(self, self.isa, parts)

    def unshuffle(self, shuffled: Shuffled) -> Parts:
        assert isinstance(shuffled, Panels)
        return shuffled.plain()
