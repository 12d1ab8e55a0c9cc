"""The emulator, and the kernels' fp8 rounding, against NVIDIA's own headers."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import qarray as qa

from ...support.helpers import assert_same_bits
from .targets import cuda, emulator
from .toolkit import include_options


@pytest.fixture(scope="module")
def nvidia():
    emulator()  # skips without g++
    from .emulator import build  # which needs Linux

    files = {"main.cpp": Path(__file__).with_name("against_nvidia.cpp").read_text()}
    flags = [*build.FLAGS, *include_options()]
    return ctypes.CDLL(build.compile_cached(files, "main.cpp", flags))


def test_fragment_layouts_and_16_bit_floats(nvidia):
    compared = ctypes.c_int()
    assert nvidia.count_differences(ctypes.byref(compared)) == 0
    assert compared.value == 2 * 32 * (16 + 28 + 52) + 3 * 24 + 65536 * 21


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_fp8_codes(nvidia, element):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[np.isfinite(x)]
    x = np.concatenate([x, np.nextafter(x, np.float32(1e9)), np.nextafter(x, np.float32(-1e9))])
    want = np.empty(x.size, np.uint8)
    nvidia.to_fp8(x.ctypes, want.ctypes, x.size, element == "e5m2")
    assert_same_bits(cuda().quantize(x, qa.Scheme(element, block=32), scales=1.0).codes(), want)


def test_the_emulator_refuses_a_wait_during_a_capture():
    cupy = emulator().cupy
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="cannot wait"):
            stream.synchronize()
        stream.end_capture()
