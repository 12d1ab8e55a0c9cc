"""Kernels stay inside their buffers, and their temporaries stay small."""

import ctypes
import mmap
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import qarray as qa
from qarray import backends
from qarray.backends.cpu import CpuBackend, matmul, sheets
from qarray.backends.cpu import preshuffle as panel_layout

from ...support.helpers import assert_same_bits, normal, varied
from ...support.targets import REFERENCE, Target, assert_obeys_law
from .targets import CPU_TARGETS

MIB = 1 << 20


def fenced(shape, dtype, at_end):
    """An array that touches an unreadable page, so that a stray access kills the process."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = 0xFF  # NaN, where it is read as floats
    for offset in 0, page + room:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (room - size) * at_end)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("name", CPU_TARGETS)
@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "q8_0", "mxfp6_e2m3", "fp8_block", "int8_row"])
def test_ragged_shapes_stay_between_guard_pages(monkeypatch, name, scheme):
    for at_end in True, False:
        target = CPU_TARGETS[name]()  # a new back end, whose shortcuts cannot skip the fences

        def empty(shape, dtype, at_end=at_end):
            return fenced(shape, dtype, at_end)

        def copy(array):
            guarded = empty(array.shape, array.dtype)
            guarded[...] = array
            return guarded

        for owner in target.backend, panel_layout:
            monkeypatch.setattr(owner, "empty", empty)
        monkeypatch.setattr(matmul, "np", SimpleNamespace(empty=empty, uint8=np.uint8))
        for rows, columns, depth in (1, 1, 1), (1, 33, 75), (21, 7, 529), (21, 45, 2049):
            w = target.check_codec(copy(varied(columns, depth)), scheme)
            x = copy(normal(rows, depth))
            for a in x, target.quantize(x, "int8_b32"):
                target.check_matmul(a, w.T)
                target.check_matmul(a, w.T, preshuffle=True)
            target.check_matmul(copy(normal(rows, columns)), w)
        target.check_codec(copy(varied(301, 259)), scheme, axis=0)


@pytest.mark.parametrize("block", [32, -1, None, (128, 128), (-1, 1), (3, 48)])
def test_staged_input_and_output_are_cut_on_block_edges(monkeypatch, block):
    monkeypatch.setattr(sheets, "STAGED_VALUES", 4096)
    target, x = Target(CpuBackend()), varied(131, 4500).astype(np.float64)
    q = target.check_codec(x, qa.Scheme("int8s", block=block))
    assert_same_bits(target.dequantize(q, np.float64), REFERENCE.dequantize(q, np.float64))
    target.check_codec(x.T.astype(np.float32).copy(), q.scheme, axis=0)


@pytest.mark.parametrize("activations", [None, "int8_b32", "fp8_block"])
def test_tall_activations_are_packed_a_slab_at_a_time(monkeypatch, activations):
    monkeypatch.setattr(matmul, "SLAB_VALUES", 21 * 100)
    x = qa.quantize(varied(147, 100), activations) if activations else normal(147, 100)
    w = qa.quantize(varied(200, 100), "q4_0")
    assert_obeys_law(x @ w.T, x, w.T)


def extra_bytes(call):
    call()  # compiling is not what is measured
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_temporaries_stay_under_32_mib(dtype):
    w = np.tile(normal(64, 8192).astype(dtype), (64, 1))  # 128 MiB as float32
    q, x = qa.quantize(w, "nvfp4"), w[:64].copy()
    calls = {
        "quantize": lambda: qa.quantize(w, "nvfp4"),
        "quantize across": lambda: qa.quantize(w, "nvfp4", axis=0),
        "dequantize": lambda: q.dequantize(dtype=dtype),
        "matmul": lambda: x @ q.T,
        "matmul across": lambda: x[:, :4096] @ q,
    }
    for name, call in calls.items():
        assert extra_bytes(call) < 32 * MIB, name


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["q4_0", "nvfp4", "int8_tensor"])
@pytest.mark.parametrize("shape", [(2**31 + 64,), (2**25 + 1, 64), (64, 2**25 + 1)])
def test_more_than_two_to_the_31_values(scheme, shape):
    assert isinstance(backends.host(), CpuBackend)
    x = np.zeros(shape, np.float16)
    x.flat[-1] = -1.5  # a positive peak would make its block's zeros negative in q4_0
    q = qa.quantize(x, scheme)
    y = q.dequantize()
    assert y.flat[-1] == -1.5
    assert np.count_nonzero(y.view(np.uint16)) == 1
    if len(shape) == 2:
        assert (np.ones(shape[1], np.float16) @ q.T)[-1] == -1.5
