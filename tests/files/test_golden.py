"""Agreement with vectors that the real tools wrote. docs/formats.md lists the differences."""

import ml_dtypes
import numpy as np
import pytest

import qarray as qa

from ..support.helpers import GOLDEN, assert_same_bits, needs_golden, sqnr

pytestmark = needs_golden


def golden(name):
    with np.load(GOLDEN / f"{name}.npz") as case:
        return dict(case)


def unpacked(codes, shape):
    return codes if codes.shape == shape else np.stack([codes & 15, codes >> 4], -1).reshape(shape)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("mxfp4", "mxfp4"), ("mxfp6_e2m3", "mxfp6_e2m3"), ("mxfp6_e3m2", "mxfp6_e3m2"),
     ("mxfp8_e4m3", "mxfp8"), ("mxfp8_e5m2", "mxfp8_e5m2")],
)  # fmt: skip
def test_mx_is_torchaos_bit_for_bit(name, preset):
    case = golden(name)
    q = qa.quantize(case["x"], preset)
    assert_same_bits(q.scale_bits, case["scales"])
    assert_same_bits(q.codes(), unpacked(case["codes"], q.shape))
    assert_same_bits(q.dequantize(), case["dequantized"])


@pytest.mark.parametrize(
    ("name", "preset", "top"), [("mxfp4_rceil", "mxfp4", 6), ("mxfp8_e4m3_rceil", "mxfp8", 448)]
)
def test_ceil_is_torchaos_rceil_except_just_above_a_power_of_two(name, preset, top):
    case = golden(name)
    q = qa.quantize(case["x"], preset, method="ceil")
    differ = q.scale_bits != case["scales"]
    peaks = np.abs(case["x"]).reshape(*differ.shape, 32).max(-1).astype(np.float64)
    excess = peaks[differ] / top / 2.0 ** (case["scales"][differ] - 127.0)
    assert ((excess > 1) & (excess < 1 + 1e-6)).all()
    same = ~differ.repeat(32, 1)
    assert_same_bits(q.codes()[same], unpacked(case["codes"], q.shape)[same])


@pytest.mark.parametrize(
    ("name", "preset"), [("fp8_rowwise", "fp8_row"), ("fp8_tensorwise", "fp8_tensor")]
)
def test_fp8_is_torchaos_except_for_its_nan_in_a_zero_row(name, preset):
    case = golden(name)
    q, rows = qa.quantize(case["x"], preset), ~np.isnan(case["dequantized"]).any(axis=1)
    assert not case["x"][~rows].any()
    assert_same_bits(q.scales.ravel(), case["scales"].ravel())
    assert_same_bits(q.codes()[rows], case["codes"][rows])
    assert_same_bits(q.dequantize()[rows], case["dequantized"][rows])
    assert not q.dequantize()[~rows].any()


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_pow2_global", "nvfp4_no_global"])
def test_nvfp4_is_torchaos_except_on_ties_and_tiny_scales(name):
    case = golden(name)
    two_level = "global_scale" in case
    q = qa.quantize(case["x"], qa.Scheme("e2m1", block=16, scale="ue4m3", two_level=two_level))
    outer = case["global_scale"] if two_level else np.float32(1)
    assert not two_level or q.global_scale == outer
    theirs = case["scales"].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert_same_bits(np.maximum(q.scales, np.float32(2**-6)), theirs)  # torchao's floor

    usual = (q.scales == theirs).repeat(16, 1)
    differ = usual & (q.codes() != unpacked(case["codes"], q.shape))
    ratios = np.abs(case["x"] / (theirs * outer).repeat(16, 1))[differ]
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert (np.abs(ratios[:, None] / ties - 1).min(axis=1) < 3e-7).all()
    assert_same_bits(q.dequantize()[usual & ~differ], case["dequantized"][usual & ~differ])


@pytest.mark.parametrize(
    ("name", "preset"),
    [("q4_0", "q4_0"), ("q8_0", "q8_0"), ("nf4", "nf4"), ("fp8_block128", "fp8_block")],
)
def test_accuracy_is_the_tools_within_a_twentieth_of_a_decibel(name, preset):
    case = golden(name)
    x, theirs, ours = case["x"], case["dequantized"], qa.quantize(case["x"], preset).dequantize()
    for rows in slice(None), slice(0, 1), slice(1, 2), slice(2, 3):  # all, Gaussian, outliers
        assert sqnr(x[rows], ours[rows]) > sqnr(x[rows], theirs[rows]) - 0.05


def test_the_nf4_table_is_bitsandbytes():
    assert_same_bits(qa.from_codes(range(16), 1.0, "nf4").dequantize(), golden("nf4")["codebook"])
