"""How tensor cores add: the emulator against mmasim's exact model, and the bound that follows."""

import ctypes
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import qarray as qa

from ...support.helpers import assert_same_bits
from ...support.targets import REFERENCE
from .targets import emulating, emulator, taking

COUNT = 4000
NAMES = {80: "Ampere", 89: "Ada Lovelace", 90: "Hopper", 100: "Blackwell", 120: "RTX Blackwell"}


@pytest.fixture(scope="module")
def ours():
    emulator()  # skips without g++
    from .emulator import build  # which needs Linux

    files = {"main.cpp": Path(__file__).with_name("sums.cpp").read_text()}
    return ctypes.CDLL(build.compile_cached(files, "main.cpp", [*build.FLAGS, "-O3"]))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        # Its float64 arithmetic, which is not needed, would build an extension on import.
        patch.setitem(sys.modules, "mmasim.arithmetic.fma", ModuleType("fma"))
        return pytest.importorskip("mmasim.nv_ptx.sim")


def spread(rng, shape, least, most):
    """Each row has its own magnitude and its own spread about that, and some zeros."""
    centres, widths = rng.uniform(least, most, (COUNT, 1)), rng.uniform(0, 12, (COUNT, 1))
    values = rng.standard_normal(shape) * 2.0 ** (centres + widths * rng.uniform(-1, 0, shape))
    return (values * (rng.random(shape) > 0.2 * (widths > 6))).astype(np.float32)


@pytest.mark.parametrize("arch", NAMES)
@pytest.mark.parametrize(("name", "least", "most"), [("f16", -14, 12), ("bf16", -126, 60)])
def test_sums_of_16_bit_products(ours, torch, model, arch, name, least, most):
    rng, dtype = np.random.default_rng(0), torch.float16 if name == "f16" else torch.bfloat16
    a, b = (torch.from_numpy(spread(rng, (COUNT, 16), least - 4, most)).to(dtype) for _ in range(2))
    left, right = a.float().numpy(), b.float().numpy()
    sums = (left * right).sum(1) * spread(rng, (COUNT, 1), -6, 1)[:, 0]
    instruction = model.MMA(NAMES[arch], f"m16n8k16.f32.{name}.{name}.f32")
    want = instruction.dpa(a, b, torch.tensor(sums)).numpy()
    ours.halves(sums.ctypes, left.ctypes, right.ctypes, COUNT, arch, least)
    assert_same_bits(sums + 0, want)


FIELDS = {"e2m1": (2, 1), "e2m3": (2, 3), "e3m2": (3, 2), "e4m3": (4, 3), "e5m2": (5, 2)}


def scaled_sums(rng, scales):
    """Some of which are as large as a product under the first scales, and some zeros."""
    sizes = (scales[0].double() * scales[1].double())[:, :1].nan_to_num(1).numpy()
    return (spread(rng, (COUNT, 1), -4, 14) * sizes).astype(np.float32)[:, 0].copy()


@pytest.mark.parametrize("right", ["e4m3", "e5m2"])
@pytest.mark.parametrize("left", FIELDS)
def test_sums_of_block_scaled_bytes(ours, torch, model, left, right):
    rng, name = np.random.default_rng(0), f"f32.{left}.{right}.f32.ue8m0"
    instruction = model.MMABlockScale(NAMES[120], f"m16n8k32.kind::mxf8f6f4.block32.{name}")
    codes = []
    for element in left, right:
        bits = 1 + sum(FIELDS[element])
        sizes = rng.integers(
            0, rng.integers(1, min(2 ** (bits - 1), 125) + 1, (COUNT, 1)), (COUNT, 32)
        )
        signed = sizes | rng.integers(0, 2, sizes.shape) << bits - 1
        codes.append((signed << 2 * (bits == 4)).astype(np.uint8))
    bytes_ = rng.integers(40, 160, (2, COUNT, 1), np.uint8)
    bytes_[0, 0] = 255
    scales = torch.tensor(bytes_).view(torch.float8_e8m0fnu)
    sums = scaled_sums(rng, scales)
    a, b = (
        torch.tensor(codes[0]).view(instruction.a_type),
        torch.tensor(codes[1]).view(instruction.b_type),
    )
    want = instruction.dpa(a, b, torch.tensor(sums), *scales).numpy()
    types = np.int32([FIELDS[left], FIELDS[right]])
    ours.scaled_bytes(
        sums.ctypes, *(each.ctypes for each in (*codes, *bytes_)), COUNT, types.ctypes
    )
    assert_same_bits(sums + 0, want)


@pytest.mark.parametrize(
    ("block", "scale", "least", "most"), [(16, "ue4m3", 0, 128), (32, "ue8m0", 40, 160)]
)
def test_sums_of_block_scaled_nibbles(ours, torch, model, block, scale, least, most):
    rng, name = np.random.default_rng(0), f"block{block}.f32.e2m1.e2m1.f32.{scale}"
    instruction = model.MMABlockScale(NAMES[120], f"m16n8k64.kind::mxf4nvf4.{name}")
    codes = rng.integers(0, 16, (2, COUNT, 64), np.uint8)
    codes *= rng.random(codes.shape) < rng.random((COUNT, 1))
    bytes_ = rng.integers(least, most, (2, COUNT, 4), np.uint8)
    scales = torch.tensor(bytes_[..., : 64 // block]).view(instruction.s_type)
    sums = scaled_sums(rng, scales)
    packed = torch.tensor(codes[..., ::2] | codes[..., 1::2] << 4)
    want = instruction.dpa(*packed, torch.tensor(sums), *scales).numpy()
    ours.scaled_nibbles(sums.ctypes, *(each.ctypes for each in (*codes, *bytes_)), COUNT, block)
    assert_same_bits(sums + 0, want)


def test_a_contrived_product_needs_the_wider_bound_before_hopper(cuda):
    """One term is 1. Each 8 others lose almost a last place each, and their sum one more."""
    under = 2**-13 * (1 - 2**-11)
    x = np.float16([[*[under] * 7, 2 * under] * 16])
    x[0, 0] = 1
    values = np.float32([[1] + [2**-11] * 127])
    w = REFERENCE.quantize(values, qa.Scheme("e5m2", block=128), scales=1.0)
    want, errors = x.astype(float) @ values.T, {}
    for arch in 80, 90:
        with emulating(arch), taking("tensor"):
            got = cuda.matmul(x, w.T, np.float32, preshuffle=True)
        errors[arch] = (abs(got - want) / want).item() * 2**24
    assert errors[90] <= 128 + 8 < errors[80] <= 1.25 * 128 + 8
