"""A GPU on the host: the real launch code and the real kernels, with CUDA itself stood in for."""

import ctypes
import threading
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np

from qarray._common import BFLOAT16, FLOAT16, FLOAT32
from qarray.backends.cuda import compiler
from qarray.backends.cuda.backend import CudaBackend
from qarray.backends.cuda.gpu import Gpu

from . import build

SHARED_BYTES, OPT_IN_SHARED_BYTES = 48 << 10, 99 << 10  # the least of any GPU from sm_80 on
_one_launch_at_a_time = threading.Lock()


def host_view(address, shape, strides, dtype):
    """A NumPy array over memory that something else owns."""
    bits = f"<u{np.dtype(dtype).itemsize}"
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": bits}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3})).view(dtype)


@cache
def _machine(sanitizer):
    machine = ctypes.CDLL(build.machine(sanitizer))
    machine.run_grid.restype = ctypes.c_char_p
    machine.run_grid.argtypes = [*[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 3, ctypes.c_size_t]
    return machine


class Function:
    """Stands in for `cupy.cuda.Function`, and refuses what a driver would."""

    def __init__(self, gpu, kernel):
        self.gpu, self.kernel, self.ptr, self.shared_limit = gpu, kernel, self, SHARED_BYTES

    def __call__(self, grid, block, args, shared_mem, stream):
        (job,), gpu, kernel = args, self.gpu, self.kernel
        assert isinstance(job, np.ndarray) and job.size == 1, "CuPy would not pass this by value"
        assert job.nbytes <= 4096 and shared_mem <= self.shared_limit
        machine, library = _machine(gpu.sanitizer), gpu.library(kernel, type(job.base))
        assert block[0] % 32 == 0 and 0 < block[0] <= library.thread_limit()
        assert block[1:] == (1, 1) and grid[2] == 1
        gpu.launched.append(kernel)
        with _one_launch_at_a_time:
            for name, value in kernel.traits._asdict().items():
                ctypes.c_int.in_dll(machine, name.upper()).value = value
            entry = ctypes.cast(library.entry, ctypes.c_void_p)
            error = machine.run_grid(entry, job.ctypes.data, *grid[:2], block[0], shared_mem)
        if error:
            raise RuntimeError(f"{kernel.name}: {error.decode()}")


def _set_attribute(function, attribute, value):
    assert attribute == 8 and value <= OPT_IN_SHARED_BYTES
    function.shared_limit = value


class Cublas:
    """cublasGemmEx as its manual defines it, on matrices that are stored by columns."""

    math_mode, pointer_mode = 3, 1  # as if the user had turned on TF32 and device pointers

    def getMathMode(self, handle):
        return self.math_mode

    def setMathMode(self, handle, mode):
        self.math_mode = mode

    def getPointerMode(self, handle):
        return self.pointer_mode

    def setPointerMode(self, handle, mode):
        self.pointer_mode = mode

    @staticmethod
    def _matrix(address, type_, leading, rows, columns, transposed=False):
        if transposed:
            return Cublas._matrix(address, type_, leading, columns, rows).T
        assert leading >= rows
        dtype = {0: FLOAT32, 2: FLOAT16, 14: BFLOAT16}[type_]
        return host_view(
            address, (rows, columns), (dtype.itemsize, leading * dtype.itemsize), dtype
        )

    def gemmEx(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, compute = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert (self.math_mode, self.pointer_mode, compute) == (16, 0, 68)
        assert a[1] == b[1] and c[1] in (0, a[1]), "cuBLAS has no such mix of types"
        alpha, beta = (ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta))
        a, b = self._matrix(*a, m, k, transa), self._matrix(*b, k, n, transb)
        c = self._matrix(*c, m, n)
        with np.errstate(all="ignore"):
            product = alpha * (a.astype(FLOAT32) @ b.astype(FLOAT32))
            c[...] = product + beta * c if beta else product


class Device(nullcontext):
    compute_capability = "80"

    def __init__(self, index):
        super().__init__()
        self.id, self.attributes = index, {"MultiProcessorCount": 2}


class Module:
    """An array module, with a stand-in for `cupy.cuda`."""

    def __init__(self, arrays):
        self._arrays = arrays
        self.cuda = SimpleNamespace(
            Device=Device,
            get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
            driver=SimpleNamespace(
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8, funcSetAttribute=_set_attribute
            ),
            cublas=Cublas(),
            device=SimpleNamespace(get_cublas_handle=lambda: 0),
        )

    def __getattr__(self, name):
        return getattr(self._arrays, name)


class EmulatedGpu(Gpu):
    """Its arrays are NumPy's. `launched` lists the kernels that ran, and `waits` counts downloads.

    `edits` maps a file's name to `(old, new)`, to plant a fault in it.
    """

    def __init__(self, sanitizer=None, edits=None, arrays=np, index=0):
        super().__init__(Module(arrays), index)
        self.sanitizer, self.edits = sanitizer, edits or {}
        self.launched, self.waits, self._libraries = [], 0, {}

    def library(self, kernel, struct):
        key = kernel.name, kernel.tile
        if key not in self._libraries:
            sources = dict(compiler.sources())
            for name, (old, new) in self.edits.items():
                assert sources[name].count(old) == 1, f"{name} should hold {old!r} once"
                sources[name] = sources[name].replace(old, new)
            path = build.kernel_library(sources, *key, struct, self.sanitizer)
            self._libraries[key] = ctypes.CDLL(path)
        return self._libraries[key]

    def _load(self, kernel):
        return Function(self, kernel)

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8).fill(0xFF)  # so that a missed write shows
        return array

    def upload(self, array):
        return np.array(array, order="C")

    def download(self, array):
        self.waits += 1
        return array

    def address(self, array):
        return 0 if array is None else array.ctypes.data


def emulated_backend(**options):
    return CudaBackend(EmulatedGpu(**options))
