import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import qarray as qa
from qarray.interop import burn

from ..support.helpers import assert_same_array, assert_same_bits, normal, quietly
from ..support.strategies import schemes, seeds, shapes_and_axes, values_for
from ..support.targets import REFERENCE


@given(schemes(), shapes_and_axes(), seeds)
def test_codes_and_words_rebuild_the_array(scheme, geometry, seed):
    shape, axis = geometry
    q = quietly(REFERENCE.quantize, values_for(scheme, shape, seed), scheme, axis=axis)
    terms = {
        name: getattr(q, name)
        for name in ("axis", "global_scale", "global_offset", "zero_points", "offsets")
    }
    assert_same_array(qa.from_codes(q.codes(), q.scales, scheme, **terms), q)
    assert_same_array(qa.from_words(q.words, q.scales, scheme, shape=shape, **terms), q)
    flat = q.words.ravel().view(np.int32)
    assert_same_array(qa.from_words(flat, q.scales, scheme, shape=shape, **terms), q)


def test_constructors_copy_what_they_are_given():
    words, scales, outer = np.uint32([0x21]), np.float32([2]), np.array(0.5, np.float32)
    scheme = qa.Scheme("int4", block=8, two_level=True)
    q = qa.from_words(words, scales, scheme, shape=2, global_scale=outer)
    words[:], scales[:], outer[...] = 0, 0, 0
    assert REFERENCE.dequantize(q).tolist() == [1, 2]


def test_bits_past_the_end_of_a_line_are_cleared():
    assert qa.from_words([0xFFFFFFFF], 1.0, "q4_0", shape=3).words.tolist() == [0xFFF]


def test_small_floats_may_come_in_their_own_dtype():
    values = np.array([0.5, -6], ml_dtypes.float4_e2m1fn)
    assert qa.from_codes(values, 1.0, "mxfp4").codes().tolist() == [1, 15]


def test_scalars_and_empty_arrays_can_be_built():
    assert qa.from_codes(-3, 2.0, "q4_0").dequantize() == -6
    assert qa.from_words([13], 2.0, "q4_0", shape=()).dequantize() == -6
    assert qa.from_codes(np.zeros((0, 5), np.int8), 1.0, "q4_0").shape == (0, 5)


@pytest.mark.parametrize(
    ("codes", "scales", "scheme", "options", "error", "message"),
    [
        ([0, 8], 1, "q4_0", {}, ValueError, r"codes\[1\] is 8.*-8 to 7"),
        ([-1], 1, "mxfp4", {}, ValueError, r"codes\[0\] is -1.*0 to 15"),
        ([0.5], 1, "q4_0", {}, ValueError, "0.5.*integer"),
        ([1.0], 1, "mxfp4", {}, TypeError, "bit patterns"),
        ([0], [1, 1], "q4_0", {}, ValueError, r"\(2,\).*\(1,\)"),
        ([0], np.nan, "q4_0", {}, ValueError, "nan.*finite"),
        ([0], 0.1, "q4_0", {}, ValueError, "float16 holds exactly"),
        ([0], 3, "mxfp4", {}, ValueError, "e8m0 holds exactly"),
        ([0], None, "q4_0", {}, TypeError, "scales is None"),
        ([0], 448, "nvfp4", {"global_scale": 1e38}, ValueError, r"global_scale \* scales"),
        ([0], 1, "q4_0", {"dtype": "int8"}, TypeError, "dtype is int8"),
        ([0], 1, qa.Scheme("uint4", block=8, affine="offset"), {}, ValueError, "pass offsets"),
    ],
    ids=str,
)
def test_from_codes_gives_expected_and_given(codes, scales, scheme, options, error, message):
    with pytest.raises(error, match=message):
        qa.from_codes(codes, scales, scheme, **options)


@pytest.mark.parametrize(
    ("words", "shape", "error", "message"),
    [
        (np.zeros((2, 3), np.uint32), (2, 32), ValueError, r"\(2, 3\).*expected \(2, 4\)"),
        (np.zeros(16, np.uint8), (32,), TypeError, "uint32, not uint8"),
        ([2**32], (8,), ValueError, "4294967296"),
        ([0], (-1,), ValueError, "negative"),
    ],
    ids=lambda value: "",
)
def test_from_words_gives_expected_and_given(words, shape, error, message):
    with pytest.raises(error, match=message):
        qa.from_words(words, 1.0, "q4_0", shape=shape)


@pytest.mark.parametrize("shape", [(), (5,), (3, 7), (2, 3, 8)])
def test_burn_buffers_round_trip_in_c_order(shape):
    q = REFERENCE.quantize(normal(*shape), "int8_tensor").T
    buffer = burn.to_buffer(q)
    assert (buffer.dtype, len(buffer)) == (np.uint32, (q.size + 3) // 4 + 1)
    assert_same_bits(burn.from_buffer(buffer, q.shape).dequantize(), q.dequantize())


def test_burn_buffers_refuse_what_they_cannot_hold():
    with pytest.raises(ValueError, match="int8_tensor"):
        burn.to_buffer(qa.quantize(normal(2, 64), "q8_0"))
    with pytest.raises(ValueError, match=r"\(3,\).*expected \(2,\)"):
        burn.from_buffer(np.zeros(3, np.uint32), (4,))
    with pytest.raises(ValueError, match="finite"):
        burn.from_buffer(np.uint32([0, 0x7FC00000]), (4,))
    with pytest.raises(TypeError, match="uint32"):
        burn.from_buffer(np.zeros(8, np.uint8), (4,))


@pytest.mark.parametrize("scheme", ["fp8_row", "q4_0", "mxfp4"])
def test_scale_bits_do_not_pass_for_scales(scheme):
    x = normal(4, 64)
    q = REFERENCE.quantize(x, scheme)
    for bits in q.scale_bits, q.scale_bits.view(f"i{q.scale_bits.itemsize}"):
        with pytest.raises(TypeError, match="scale_bits"):
            qa.from_words(q.words, bits, scheme, shape=q.shape)
        with pytest.raises(TypeError, match="scale_bits"):
            qa.quantize(x, scheme, scales=bits)
    assert (qa.from_words(q.words, np.int32(2), scheme, shape=q.shape).scales == 2).all()
