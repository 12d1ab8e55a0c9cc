"""The back end for the CuPy arrays of one GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ..._common import Array, DType, Shape
from ..._parts import Parts
from ..._scheme import Scheme
from ..batches import each_matrix
from ..protocol import (
    Dequantize,
    DequantizeProblem,
    Matmul,
    MatmulProblem,
    Quantize,
    QuantizeProblem,
    Shuffled,
    Trials,
    Unshuffled,
)
from . import codec, matmul, rounding, stacks
from .gpu import Gpu
from .shuffled import Tiled, can_tile


class CudaBackend:
    """Each operation makes its GPU current, and so runs on that GPU's current stream."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device, self.xp = gpu, gpu.name, gpu.xp

    def active(self) -> AbstractContextManager[Any]:
        return self.gpu.active()

    def empty(self, shape: Shape, dtype: DType) -> Array:
        with self.active():
            return self.gpu.empty(shape, dtype)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        return partial(self.empty, shape, dtype)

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

    def plan_quantize(self, problem: QuantizeProblem) -> Quantize:
        return self._on_device(codec.quantize, problem.rule, problem.checked)

    def plan_dequantize(self, problem: DequantizeProblem) -> Dequantize:
        return self._on_device(codec.dequantize)

    def plan_matmul(self, problem: MatmulProblem) -> Matmul:
        loop = each_matrix(self, problem, lambda matrices: self._on_device(matmul.multiply))
        if not stacks.suits(problem):
            return loop
        at_once = self._on_device(stacks.multiply)

        def run(a: Array | Parts, b: Parts | Shuffled, *rest: Array) -> None:
            if isinstance(b, Tiled):  # one matrix, which only the tensor-core kernel reads
                loop(a, b, *rest)
            else:
                at_once(a, b if isinstance(b, Parts) else b.plain(), *rest)

        return run

    def plan_float64_matmul(self, problem: MatmulProblem) -> None:
        """cuBLAS takes these."""

    def round_with_feedback(
        self, scheme: Scheme, trials: Trials, rounded: Array, picks: Array
    ) -> None:
        with self.active():
            rounding.round_with_feedback(self.gpu, scheme, trials, rounded, picks)

    def hadamard(self, x: Array, before: Array, after: Array, out: Array) -> None:
        with self.active():
            rounding.hadamard(self.gpu, x, before, after, out)

    def _on_device(self, launch: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
        def run(*arrays: Any) -> Any:
            with self.active():
                return launch(self.gpu, *fixed, *arrays)

        return run

    def preshuffle(self, parts: Parts) -> Shuffled:
        with self.active():
            return (
                Tiled(self, self.gpu, parts)
                if parts.ndim == 2 and can_tile(parts)
                else Unshuffled(self, parts)
            )
