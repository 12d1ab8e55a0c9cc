"""Inputs of the kinds that break quantization libraries, on every back end."""

import warnings

import ml_dtypes
import numpy as np
import pytest

import qarray as qa
from qarray._scheme import element_of
from qarray._scheme.blocks import grid_shape, spread
from qarray.testing import assert_product, diff, hard_inputs

from ...support.helpers import (
    FLOAT32_MAX,
    assert_same_array,
    assert_same_bits,
    every_preset,
    normal,
    sqnr,
    varied,
)
from ...support.targets import REFERENCE, assert_obeys_law, exact

both_layouts = pytest.mark.parametrize("preshuffle", [False, True], ids=["plain", "preshuffled"])


@every_preset
def test_zeros_stay_exact(target, preset):
    assert not target.roundtrip(np.zeros((1, 32), np.float32), preset).any()
    x = normal(4, 128)
    x[2] = 0
    assert not target.roundtrip(x, preset)[2].any()


@every_preset
@pytest.mark.parametrize("factor", [1e-20, 1e-30, 1e-40])
def test_tiny_values_are_finite_and_never_all_lost_in_silence(target, preset, factor):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = target.roundtrip(normal(4, 128) * np.float32(factor), preset)
    assert np.isfinite(y).all()
    assert y.any() or "underflows" in str(caught[0].message)


@pytest.mark.parametrize("preset", ["nvfp4", "int4_g128_e4m3", "int8_two_level"])
def test_a_global_scale_keeps_small_values_as_accurate(target, preset):
    x = normal(32, 256)
    small = x * np.float32(1e-5)
    accuracy = sqnr(x, target.roundtrip(x, preset))
    assert sqnr(small, target.roundtrip(small, preset)) == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize(("preset", "factor"), [("q4_0", 1e6), ("q8_0", 1e7), ("iq4_nl", 1e7)])
def test_a_scale_that_overflows_is_an_error_or_one_nan_block(target, preset, factor):
    x = normal(2, 64)
    x[1, 32:] *= np.float32(factor)
    with pytest.raises(ValueError, match=r"65504.*scale='float32'.*global scale"):
        target.quantize(x, preset)
    nan = np.isnan(target.roundtrip(x, preset, check_finite=False))
    assert nan[1, 32:].all()
    assert nan.sum() == 32


def test_casting_to_e4m3_saturates(target):
    y = target.roundtrip(np.float32([448, 464, 465, 1e10]), "fp8_tensor", scales=1.0)
    assert y.tolist() == [448] * 4


@every_preset
def test_the_top_of_float32_decodes_finite(target, preset):
    scheme = qa.presets[preset]
    top = 65504 if "float16" in (scheme.scale, scheme.global_type) else FLOAT32_MAX
    y = target.roundtrip(np.float32([[top, 1], [-top, 1], [top, -top]]), preset)
    assert np.isfinite(y).all()
    assert (np.abs(y[:, 0]) > 0.7 * top).all()


@pytest.mark.parametrize("preset", ["q8_0", "q4_0", "nvfp4"])
def test_the_top_of_float16_decodes_finite_in_float16(target, preset):
    y = target.roundtrip(np.float16([[65504, 1], [-65504, 1]]), preset)
    assert y.dtype == np.float16
    assert np.isfinite(y).all()


@every_preset
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_non_finite_value_is_an_error_or_one_nan_block(target, preset, bad):
    x = normal(3, 300)
    x[1, 290] = bad
    with pytest.raises(ValueError, match=r"\(1, 290\)"):
        target.quantize(x, preset)
    q = target.check_codec(x, preset, check_finite=False)
    # An integer scale has no NaN, so its global scale takes that.
    layout = q._operand.layout
    edges = layout.global_shape if layout.scale_type.integers else layout.block_shape
    block = np.zeros(grid_shape(q.shape, edges), bool)
    block[1 // edges[0], 290 // edges[1]] = True
    assert_same_bits(np.isnan(target.dequantize(q)), spread(block, q.shape, edges))


def test_sums_are_not_narrowed_to_the_output_type(target):
    w = REFERENCE.quantize(np.full((1, 256), 0.01, np.float16), "int8_two_level")
    assert target.matmul(np.ones((1, 256), np.float16), w.T)[0, 0] == np.float16(2.56)


@both_layouts
@pytest.mark.parametrize("scale", ["e4m3", "ue4m3", "e8m0"])
def test_matmul_decodes_every_scale_byte(target, scale, preshuffle):
    dtype = ml_dtypes.float8_e8m0fnu if scale == "e8m0" else ml_dtypes.float8_e4m3fn
    scales = np.arange(128 if scale == "ue4m3" else 256, dtype=np.uint8).view(dtype)
    scales = scales.astype(np.float32)[np.isfinite(scales.astype(np.float32))]
    codes = np.resize([0, 1, 2, 3, 9, 10, 11], (len(scales), 32))  # up to 1.5: nothing overflows
    w = qa.from_codes(codes, scales[:, None], qa.Scheme("e2m1", block=32, scale=scale))
    identity, want = np.eye(32, dtype=np.float32), REFERENCE.dequantize(w).T
    np.testing.assert_array_equal(target.matmul(identity, w.T, preshuffle=preshuffle), want)
    np.testing.assert_array_equal(target.matmul(identity[3], w.T, preshuffle=preshuffle), want[3])
    integers = qa.from_codes(identity.astype(np.int8), 1.0, "int8_b32")
    np.testing.assert_array_equal(target.matmul(integers, w.T, preshuffle=preshuffle), want)


@every_preset
def test_strides_are_honoured(target, preset):
    x = varied(70, 96)
    for view in x[::2], x.T, x[::-1], x[:, ::-3], x[:, 1:], np.broadcast_to(x[:1], (3, 96)):
        assert_same_array(target.quantize(view, preset), REFERENCE.quantize(view.copy(), preset))


def test_two_dimensional_blocks_are_rectangles(target):
    q = target.quantize(np.float32([[1, 1, 100, 100]] * 2), qa.Scheme("int8s", block=(2, 2)))
    assert_same_bits(q.scales, np.float32([[1, 100]]) / np.float32(127))


def test_the_block_is_not_guessed_from_the_grid(target):
    magnitudes = np.float32([[1, 8], [64, 512]])
    x = spread(magnitudes * 127, (5, 8), (4, 4))
    q = target.quantize(x, qa.Scheme("int8s", block=(4, 4)))
    assert_same_bits(q.scales, magnitudes)
    assert_same_bits(target.dequantize(q), x)


@every_preset
def test_memory_after_the_last_block_is_ignored(target, preset):
    buffer = normal(256)
    buffer[65:] = 1e30
    want = REFERENCE.quantize(buffer[:65].copy(), preset)
    assert_same_array(target.quantize(buffer[:65], preset), want)


@every_preset
@pytest.mark.parametrize("rows", [1, 21])
def test_matmul_edges(target, preset, rows):
    for columns in 1, 4, 33, 96:  # every output is written
        w = REFERENCE.quantize(varied(columns, 128), preset)
        target.check_matmul(normal(rows, 128), w.T, out=np.full((rows, columns), np.nan, "f4"))
    for depth in 528, 544:  # K fits the block but not the tile
        last = normal(5, depth) * (np.arange(depth) == depth - 1)
        assert target.check_matmul(normal(rows, depth), REFERENCE.quantize(last, preset).T).any()
    poisoned = np.full((rows, 256), np.nan, np.float32)  # padding does not leak
    poisoned[:, :75] = normal(rows, 75)
    target.check_matmul(poisoned[:, :75], REFERENCE.quantize(varied(9, 75), preset).T)


@both_layouts
@pytest.mark.parametrize("preset", ["q4_0", "q8_0", "iq4_nl", "mxfp4", "cb4"])
@pytest.mark.parametrize("rows", [1, 20])
def test_integer_sums_do_not_saturate(target, preset, rows, preshuffle):
    element, depth = element_of(qa.presets[preset]), 16384
    ends = np.array([element.table.argmin(), element.table.argmax()], np.uint8)
    outer = 1.0 if qa.presets[preset].two_level else None
    if element.kind == "int":
        ends = element.table[ends].astype(np.int8)
    w = qa.from_codes(np.repeat(ends[:, None], depth, 1), 1.0, preset, global_scale=outer)
    for code in 127, -127, -128:
        x = qa.from_codes(np.full((rows, depth), code), 1.0, "int8_b32")
        got = target.matmul(x, w.T, preshuffle=preshuffle)
        if getattr(getattr(target, "gpu", None), "arch", 80) < 80:  # cuBLAS sums in its own order
            assert_obeys_law(got, x, w.T)
        else:
            np.testing.assert_array_equal(got, exact(x) @ exact(w).T)


@pytest.mark.parametrize("preset", ["q4_0", "q8_0", "nvfp4", "mxfp4", "nf4"])
def test_requantizing_does_not_drift(target, preset):
    once = target.roundtrip(normal(64, 256), preset, method="peak")
    np.testing.assert_allclose(target.roundtrip(once, preset, method="peak"), once, rtol=3e-7)


@pytest.mark.parametrize("block", [1, 3, 48, 4096, 10**6, 2**63 - 1])
def test_odd_block_sizes(target, block):
    q = target.check_codec(varied(3, 5000), qa.Scheme("int4", block=block, scale="float16"))
    for rows in 1, 9:
        target.check_matmul(normal(rows, 5000), q.T)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "q4_1"])
def test_the_hard_inputs_that_kernel_authors_get(target, scheme):
    activations = normal(1, 96)
    for name, x in hard_inputs((5, 96), scheme).items():
        q = target.quantize(x, scheme)
        found = diff(q, REFERENCE.quantize(x, scheme), x)
        assert found.equal, f"{name}: {found}"
        assert_product(target.matmul(activations, q.T), activations, q.T)
