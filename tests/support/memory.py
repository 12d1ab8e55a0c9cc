"""Arrays between unreadable pages, and the memory that a call takes."""

import ctypes
import mmap
import sys
import tracemalloc

import numpy as np
import pytest

MIB = 1 << 20
needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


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


def fenced_copy(array, at_end):
    copy = fenced(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


def extra_bytes(call):
    call()  # compiling is not what is measured
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()
