"""The CUDA back end as a target of the conformance suite: emulated, and on a GPU."""

import ctypes
import shutil
import subprocess
from functools import cache
from unittest import mock

import numpy as np
import pytest

import qarray as qa
from qarray import backends

from ...support.targets import Target
from .emulator import emulated_backend


@cache
def _compiler_version():
    return subprocess.check_output(["g++", "--version"], text=True) if shutil.which("g++") else ""


def require_gcc():
    if not _compiler_version():
        pytest.skip("the CUDA emulator needs g++, which is not installed")
    if "clang" in _compiler_version():
        pytest.skip("the CUDA emulator needs GNU's g++, and this one is clang")


def emulated(**options):
    require_gcc()
    return Target(emulated_backend(**options))


def on_hardware():
    try:
        return Hardware(backends.for_device("cuda").xp)
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs a GPU ({type(error).__name__} from device 'cuda')")


def choosing(target, a, b, indices):
    """`a @ b[indices]`, with indices that count as the device's even if they are NumPy's."""
    indices = target.put(indices)
    knowing = mock.Mock(wraps=backends, is_device_array=lambda array: array is indices)
    with target.serving(), mock.patch("qarray._ops.matmul.backends", knowing):
        return target.get(qa.matmul(target.put(a), target.put(b), indices=indices))


class Hardware(Target):
    def __init__(self, cupy):
        super().__init__()
        self.cupy = cupy

    def put(self, value):
        if isinstance(value, qa.QuantizedArray):
            return value.to_device("cuda")
        value = np.asarray(value)
        if not value.size or not value.dtype.isnative:
            return self.cupy.asarray(value)
        # Copy all the memory that the view spans, to keep its strides, neighbours and alignment.
        low, high = np.lib.array_utils.byte_bounds(value)
        span = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
        memory = self.cupy.asarray(np.concatenate([np.zeros(low % 16, np.uint8), span]))
        first = memory.data + (value.ctypes.data - low + low % 16)
        return self.cupy.ndarray(value.shape, value.dtype, first, value.strides)

    def get(self, value):
        if isinstance(value, qa.QuantizedArray):
            return value.to_device("cpu")
        return value.get()


CUDA_TARGETS = {"emulated": emulated, "hardware": on_hardware}
