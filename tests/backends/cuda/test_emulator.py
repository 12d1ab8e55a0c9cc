"""The emulator, and the kernels' fp8 rounding, against NVIDIA's own headers."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import qarray as qa

from ...support.helpers import assert_same_bits
from .emulator import build
from .targets import emulated
from .toolkit import installed_file


@pytest.fixture(scope="module")
def nvidia():
    emulated()  # skips without g++
    folders = [
        installed_file("nvidia-cutlass", "include/cute/tensor.hpp").parents[1],
        installed_file("nvidia-cuda-runtime", "include/cuda_fp8.h").parent,
        installed_file("nvidia-cuda-crt", "crt/host_defines.h").parents[1],
        installed_file("nvidia-cuda-cccl", "cuda/std/utility").parents[2],
    ]
    files = {"main.cpp": Path(__file__).with_name("against_nvidia.cpp").read_text()}
    flags = [*build.FLAGS, *(f"-I{folder}" for folder in folders)]
    return ctypes.CDLL(build.compile_cached(files, "main.cpp", flags))


def test_fragment_layouts_and_16_bit_floats(nvidia):
    compared = ctypes.c_int()
    assert nvidia.count_differences(ctypes.byref(compared)) == 0
    assert compared.value == 2 * 32 * 16 + 128 + 65536 * 21


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_fp8_codes(nvidia, element):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[np.isfinite(x)]
    x = np.concatenate([x, np.nextafter(x, np.float32(1e9)), np.nextafter(x, np.float32(-1e9))])
    want = np.empty(x.size, np.uint8)
    nvidia.to_fp8(x.ctypes, want.ctypes, x.size, element == "e5m2")
    assert_same_bits(emulated().quantize(x, qa.Scheme(element, block=32), scales=1.0).codes(), want)
