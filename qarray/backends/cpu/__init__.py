"""The CPU back end: explicit vector kernels, compiled by Numba and run on a pool of threads."""

from __future__ import annotations

from typing import Any

from ..._common import Array, DType, Shape
from ..._parts import Parts
from ..._scheme.rules import Rule
from ..host_arrays import HostArrays
from ..protocol import Shortcuts, Shuffled
from . import dequantize, matmul, memory, quantize
from .jit import threads
from .jit.isa import Isa, supported
from .preshuffle import Panels


class CpuBackend(HostArrays, Shortcuts):
    def __init__(self, isa: Isa | None = None) -> None:
        self.isa = isa or supported()[0]

    def thread_count(self) -> int:
        return threads.thread_count()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return memory.empty(shape, dtype)

    def quantize(
        self, x: Array, out: Parts, rule: Rule, check: bool, importance: Array | None
    ) -> int:
        return quantize.quantize(self.isa, x, out, rule, importance)

    def dequantize(self, parts: Parts, out: Array) -> None:
        dequantize.dequantize(self.isa, parts, out)

    def matmul(self, a: Array | Parts, b: Parts | Shuffled, out: Array) -> None:
        matmul.matmul(self.isa, a, b, out)

    def quantizer_for(self, x: Array, like: Parts, rule: Rule) -> Any:
        return quantize.quantizer_for(self.isa, x, like, rule)

    def multiplier_for(self, a: Array | Parts, b: Any, dtype: DType) -> Any:
        return matmul.multiplier_for(self.isa, a, b, dtype)

    def preshuffle(self, parts: Parts) -> Shuffled:
        return Panels(self, self.isa, parts)

    def unshuffle(self, shuffled: Shuffled) -> Parts:
        assert isinstance(shuffled, Panels)
        return shuffled.plain()
