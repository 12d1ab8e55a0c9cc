"""The device code that is not ours, in NumPy: cuBLAS, and the kernels that CuPy generates."""

import ctypes
import re
from functools import partial

import numpy as np

from qarray._common import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

from .memory import host_view

C_TYPES = {
    "float": "f4", "double": "f8", "float16": "f2", "bfloat16": BFLOAT16, "bool": "?",
    "signed char": "i1", "short": "i2", "int": "i4", "long long": "i8", "ptrdiff_t": "i8",
    "unsigned char": "u1", "unsigned short": "u2", "unsigned int": "u4", "unsigned long long": "u8",
}  # fmt: skip


class Cublas:
    """cublasGemmEx as its manual defines it, on matrices that are stored by columns."""

    math_mode, pointer_mode = 3, 1  # as if the user had turned on TF32 and device pointers

    def __init__(self, runtime):
        self.runtime = runtime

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
        dtype = {0: FLOAT32, 1: FLOAT64, 2: FLOAT16, 14: BFLOAT16}[type_]
        strides = dtype.itemsize, leading * dtype.itemsize
        return host_view(address, (rows, columns), strides, dtype)

    def _in_order(self, a, b):
        a, b = np.ascontiguousarray(a, FLOAT32), np.ascontiguousarray(b, FLOAT32)
        product = np.zeros((len(a), b.shape[1]), FLOAT32)
        sizes = map(ctypes.c_long, (*product.shape, len(b)))
        self.runtime.hooks.multiply_in_order(a.ctypes, b.ctypes, product.ctypes, *sizes)
        return product

    def gemmEx(self, handle, transa, transb, m, n, k, alpha, *rest):
        a, b, beta, c, compute = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert (self.math_mode, self.pointer_mode, compute) == (16, 0, 70 if a[1] == 1 else 68)
        assert a[1] == b[1] and c[1] in (0, a[1]), "cuBLAS has no such mix of types"
        if not self.runtime.call_library("cublas", a[1]):
            return
        number = ctypes.c_double if a[1] == 1 else ctypes.c_float
        alpha, beta = (number.from_address(scalar).value for scalar in (alpha, beta))
        a, b, c = (
            self._matrix(*a, m, k, transa),
            self._matrix(*b, k, n, transb),
            self._matrix(*c, m, n),
        )
        product = a @ b if a.dtype == FLOAT64 else self._in_order(a, b)
        with np.errstate(all="ignore"):
            c[...] = alpha * product + beta * c if beta else alpha * product


def matmul(a, b):
    """`a @ b` for CuPy's own arrays."""
    import cupy

    if cupy.cuda.get_current_stream().is_capturing():
        raise NotImplementedError("CuPy cannot call cuBLAS during stream capture")
    return cupy.asarray(a.get() @ b.get())


def _operands(source, name, parameters):
    """A generated kernel's arguments, by the names in its signature."""
    types = dict(reversed(pair) for pair in re.findall(r"typedef ([\w ]+) (\w+);", source))
    signature = re.search(rf"void {name}\((.*?)\) *{{", source, re.DOTALL)[1]
    operands = {}
    for i, text in enumerate(re.findall(r"(?:[^,<]|<[^>]*>)+", signature)):
        address = ctypes.c_size_t.from_address(parameters + 8 * i).value
        kind, label = text.replace("const ", "").strip().rsplit(" ", 1)
        if array := re.match(r"CArray<([^,]+), (\d+)", kind):
            rank = int(array[2])
            data, _, *axes = (ctypes.c_ssize_t * (2 + 2 * rank)).from_address(address)
            shape, strides = tuple(axes[:rank]), tuple(axes[rank:])
            operands[label] = host_view(data, shape, strides, C_TYPES[array[1]])
        elif not kind.startswith("CIndexer"):
            operands[label] = host_view(address, (), (), C_TYPES[types.get(kind, kind)]).copy()
    return list(operands.values())


def _take(a, indices, *rest):
    *_, after, extent, out = rest  # the sizes before these differ between CuPy's versions
    a = a.reshape(-1, extent, after)
    taken = a[:, indices.reshape(len(a), -1, after)[0, :, 0]]
    out[...] = taken.reshape(out.shape)


def _scatter(values, indices, chosen, after, extent, a):
    target, where = a.reshape(-1, extent, after).copy(), indices.reshape(-1, chosen, after)[0, :, 0]
    target[:, where] = np.resize(values, indices.shape).reshape(-1, chosen, after)
    a[...] = target.reshape(a.shape)


def _arange(start, step, out):
    out[...] = start + step * np.arange(out.size).reshape(out.shape)


def _copy(source, out):
    out[...] = source


def _add_index(indices, extent, stride, out):
    out += stride * (indices % extent)


def _reduce(function, given, out, block_stride):
    """CuPy puts the axes that it reduces first."""
    out[...] = function(given.reshape(-1, out.size), axis=0).reshape(out.shape)


_NOT_UFUNCS = {
    **{name: partial(_reduce, getattr(np, name)) for name in ("min", "max", "sum", "any", "all")},
    "copy": _copy, "fill": _copy, "take": _take, "scatter_update": _scatter, "arange": _arange,
    "prepare_array_indexing": _add_index,
}  # fmt: skip


def generated_kernel(source, name, parameters):
    """What one launch of one of CuPy's own kernels does."""
    *given, out = operands = _operands(source, name, parameters)
    name = name.removeprefix("cupy_").split("__")[0]

    @np.errstate(all="ignore")
    def work():
        if name in _NOT_UFUNCS:
            _NOT_UFUNCS[name](*operands)
        else:
            out[...] = getattr(np, name)(*given)

    return work
