"""One GPU, through CuPy: its memory, its launches and cuBLAS. No call waits unless it says so."""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..._common import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape
from ..._parts import Parts
from ..._scheme.elements import Element
from . import compiler
from .compiler import Kernel

OLDEST_ARCH = 80
MAX_GRID = (2**31 - 1, 65535)
DEFAULT_SHARED_BYTES = 32 << 10  # of 48 KiB, to leave room for a kernel's static arrays

# From library_types.h and cublas_api.h
_CUDA_TYPES = {FLOAT32: 0, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _DEFAULT_ALGORITHM, _POINTERS_ON_HOST, _NO_NARROW_REDUCTION = 68, -1, 0, 16


def item_strides(array: Array) -> Shape:
    size = array.itemsize
    return tuple([stride // size for stride in array.strides])


def global_strides(parts: Parts) -> Shape:
    """Along each axis, in items. One global scale, or none, is the same everywhere."""
    return item_strides(parts.global_scale) if parts.layout.global_shape else (0,) * parts.ndim


def blas_layout(matrix: Array) -> tuple[bool, int] | None:
    """`(row_major, leading dimension)`, or None if BLAS cannot take the matrix as it lies."""
    (rows, columns), (down, across) = matrix.shape, item_strides(matrix)
    if (across == 1 or columns == 1) and (rows == 1 or columns <= down < 2**31):
        return True, columns if rows == 1 else down
    if (down == 1 or rows == 1) and (columns == 1 or rows <= across < 2**31):
        return False, rows if columns == 1 else across
    return None


class Gpu:
    """Everything but `active` and `download` expects to be called inside `active()`."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self.index, self.name = cupy, index, f"cuda:{index}"
        device = cupy.cuda.Device(index)
        self.arch = int(device.compute_capability)
        self.processors: int = device.attributes["MultiProcessorCount"]
        if self.arch < OLDEST_ARCH:
            raise RuntimeError(
                f"{self.name} is sm_{self.arch}, but the kernels need sm_{OLDEST_ARCH} (Ampere) "
                "or later; keep the arrays on the CPU"
            )
        self.verdicts: dict[Kernel, bool] = {}  # of the tensor-core kernels' self-checks
        self._functions: dict[Kernel, Any] = {}
        self._shared_limits: dict[Kernel, int] = {}
        self._codebooks: WeakKeyDictionary[Element, Array] = WeakKeyDictionary()

    def active(self) -> AbstractContextManager[Any]:
        return self.xp.cuda.Device(self.index)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.xp.empty(shape, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        return self.xp.zeros(shape, dtype)

    def upload(self, array: Array) -> Array:
        # CuPy stages it in pinned memory, so `array` may change as soon as this returns.
        return self.xp.asarray(array, order="C")

    def download(self, array: Array) -> Array:
        """Waits for the current stream."""
        with self.active():
            return array.get()

    def address(self, array: Array | None) -> int:
        return 0 if array is None else array.data.ptr

    def codebook(self, element: Element) -> Array | None:
        """codec.cuh's `Codebook`. The first call for an element waits, as any stream may use it."""
        if element.kind != "codebook":
            return None
        if element not in self._codebooks:
            floats, codes = np.full((2, 256), np.inf, np.float32), np.zeros(256, np.uint8)
            for row, values in zip((*floats, codes), (element.table, *element.ladder), strict=True):
                row[: len(values)] = values
            table = self.upload(np.concatenate([floats.view(np.uint8).ravel(), codes]))
            self.xp.cuda.get_current_stream().synchronize()
            self._codebooks.setdefault(element, table)
        return self._codebooks[element]

    def launch(
        self,
        kernel: Kernel,
        job: Any,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        layers: int = 1,
    ) -> None:
        """Queue a grid of `blocks` by `layers` on the current stream. `job` is a ctypes struct."""
        if not (0 < blocks <= MAX_GRID[0] and 0 < layers <= MAX_GRID[1]):  # CuPy does not check
            raise ValueError(
                f"{kernel.name} would need a grid of {blocks} by {layers} thread blocks, "
                f"but the limits are {MAX_GRID}; work on the array in pieces"
            )
        function = self._functions.get(kernel)
        if function is None:
            function = self._functions.setdefault(kernel, self._load(kernel))
        if shared_bytes > self._shared_limits.get(kernel, DEFAULT_SHARED_BYTES):
            driver = self.xp.cuda.driver
            attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function.ptr, attribute, shared_bytes)
            self._shared_limits[kernel] = shared_bytes
        by_value = np.frombuffer(job, f"V{ctypes.sizeof(job)}")  # as CuPy passes arrays of size 1
        stream = self.xp.cuda.get_current_stream()
        function((blocks, layers, 1), (threads, 1, 1), (by_value,), shared_bytes, stream)

    def _load(self, kernel: Kernel) -> Any:
        module = self.xp.cuda.Module()
        module.load(compiler.cubin(kernel, self.arch))
        return module.get_function(kernel.name)

    def gemm(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        """`out = a @ b.T`, or `+=`, with float32 sums. Each matrix has a `blas_layout`.

        `cupy.matmul` will not do: it may use TF32, and gives 16-bit operands a 16-bit result.
        """
        layouts = blas_layout(a), blas_layout(b), blas_layout(out)
        assert layouts[0] and layouts[1] and layouts[2]
        (a_by_rows, lda), (b_by_rows, ldb), (out_by_rows, ldc) = layouts[0], layouts[1], layouts[2]
        if out_by_rows:  # BLAS writes by columns, so have it compute the transpose
            a, a_by_rows, lda, b, b_by_rows, ldb = b, b_by_rows, ldb, a, a_by_rows, lda
        cublas, handle = self.xp.cuda.cublas, self.xp.cuda.device.get_cublas_handle()
        alpha, beta = ctypes.c_float(1), ctypes.c_float(accumulate)
        modes = cublas.getMathMode(handle), cublas.getPointerMode(handle)
        try:
            cublas.setMathMode(handle, _NO_NARROW_REDUCTION)
            cublas.setPointerMode(handle, _POINTERS_ON_HOST)
            cublas.gemmEx(
                handle, int(a_by_rows), int(not b_by_rows), len(a), len(b), a.shape[1],
                ctypes.addressof(alpha),
                self.address(a), _CUDA_TYPES[a.dtype], lda,
                self.address(b), _CUDA_TYPES[b.dtype], ldb,
                ctypes.addressof(beta),
                self.address(out), _CUDA_TYPES[out.dtype], ldc,
                _COMPUTE_32F, _DEFAULT_ALGORITHM,
            )  # fmt: skip
        finally:
            cublas.setMathMode(handle, modes[0])
            cublas.setPointerMode(handle, modes[1])
