"""The reference's choice of scales, against values worked out by hand or by brute force."""

import ml_dtypes
import numpy as np
import pytest

import qarray as qa
from qarray._scheme import element_of, scale_type_of

from ..support.helpers import assert_same_array, assert_same_bits, normal, sqnr, varied
from ..support.targets import REFERENCE

quantize, F32 = REFERENCE.quantize, np.float32


def test_a_lopsided_table_takes_the_signed_peak_on_its_longer_end():
    q = quantize(F32([[4, -1], [-4, 1], [4, -4]]), "q4_0")
    assert q.scales.ravel().tolist() == [-0.5, 0.5, 0.5]
    assert q.codes().tolist() == [[-8, 2], [-8, 2], [7, -8]]


def test_an_unsigned_scale_type_divides_by_the_largest_element():
    assert quantize(F32([-14, 1]), qa.Scheme("int4", block=32, scale="ue4m3")).scales == 2


def test_nf4_keeps_the_plain_magnitude():
    assert quantize(F32([[3, -1], [-3, 1]]), "nf4").scales.ravel().tolist() == [3, 3]


def test_e8m0_floors_by_default_and_rounds_up_for_ceil():
    x = F32([[3.99], [4], [6], [6.01], [7.99], [8]])
    assert quantize(x, "mxfp4").scales.ravel().tolist() == [0.5, 1, 1, 1, 1, 2]
    assert quantize(x, "mxfp4", method="ceil").scales.ravel().tolist() == [1, 1, 1, 2, 2, 2]


def test_ties_go_to_even_and_in_a_codebook_to_the_lower_value():
    x = F32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])
    assert quantize(x, "q4_0", scales=1).codes().tolist() == [-2, -2, 0, 0, 2, 2]
    book = qa.Scheme((3.0, -1.0, 0.0, 1.0), block=None)
    assert REFERENCE.roundtrip(F32([-0.5, 0.5, 2, 2.0000002]), book, scales=1).tolist() == [
        -1,
        0,
        1,
        3,
    ]


def test_the_zero_point_is_added_after_rounding():
    scheme = qa.Scheme("uint4", block=None, affine="zero_point")
    q = quantize(F32([0.5, 1.5, -9, 99]), scheme, scales=1, zero_points=3)
    assert q.codes().tolist() == [3, 5, 0, 15]


@pytest.mark.parametrize("element", ["int8s", "int8", "int4", "e2m1", "iq4_nl"])
@pytest.mark.parametrize("scale", ["float32", "float16", "bfloat16", "e4m3", "ue4m3", "e8m0"])
def test_ceil_takes_the_smallest_stored_scale_that_clips_nothing(element, scale):
    scheme, x = qa.Scheme(element, block=32, scale=scale), varied(200, 32) * 20
    q, table = quantize(x, scheme, method="ceil"), element_of(scheme)

    def clips(scales):
        ratio = x.astype(np.float64) / scales
        return ((ratio < table.bottom) | (ratio > table.top)).any(axis=1)

    assert not clips(q.scales).any()
    assert clips(scale_type_of(scheme).to_float(q.scale_bits - 1)).all()


def test_auto_rounds_coarse_scales_up_for_fine_integers_only():
    x = normal(64, 256)
    assert_same_array(quantize(x, "int8_two_level"), quantize(x, "int8_two_level", method="ceil"))
    assert_same_array(quantize(x, "int4_g128_e4m3"), quantize(x, "int4_g128_e4m3", method="peak"))
    accuracy = {
        m: sqnr(x, REFERENCE.roundtrip(x, "int8_two_level", method=m)) for m in ("auto", "peak")
    }
    assert accuracy["auto"] > accuracy["peak"] + 3


def test_the_global_scale_puts_the_largest_block_at_the_top():
    x = varied(8, 64)
    q = quantize(x, "nvfp4")
    assert q.global_scale == np.abs(x).max() / F32(6 * 448)
    assert q.scales.max() == 448


@pytest.mark.parametrize("scale", ["float32", "bfloat16", "e8m0"])
def test_a_global_scale_costs_a_wide_scale_type_no_accuracy(scale):
    x = normal(16, 256) * F32(1e-3)
    one, two = (qa.Scheme("int4", block=32, scale=scale, two_level=t) for t in (False, True))
    assert sqnr(x, REFERENCE.roundtrip(x, two)) > sqnr(x, REFERENCE.roundtrip(x, one)) - 0.5


def test_a_zero_point_range_includes_zero():
    q = quantize(
        F32([[3, 15, 0], [-5, 10, 0], [-15, -3, 0]]),
        qa.Scheme("uint4", block=2, affine="zero_point"),
    )
    assert q.scales[:, 0].tolist() == [1, 1, 1]
    assert q.zero_points[:, 0].tolist() == [0, 5, 15]


@pytest.mark.parametrize(("element", "offset"), [("uint4", 100), ("int4", 116)])
def test_an_offset_spreads_the_minimum_to_the_maximum(element, offset):
    x = F32([100, 130, 104])
    q = quantize(x, qa.Scheme(element, block=32, scale="float16", affine="offset"))
    assert (q.scales, q.offsets) == (2, offset)
    assert_same_bits(REFERENCE.dequantize(q), x)


def test_supplied_scales_are_rounded_before_the_codes_are_fitted():
    q = quantize(F32([100.0]), qa.Scheme("int8", block=32, scale="e4m3"), scales=1.06)
    assert q.scales == F32(ml_dtypes.float8_e4m3fn(1.06)) == 1
    assert q.codes() == 100


def test_a_zero_scale_gives_the_code_of_zero():
    q = quantize(F32([[1, -2], [3, 4]]), "mxfp4", scales=1)
    assert q.codes().any()
    assert quantize(F32([[1, -2], [3, 4]]), "fp8_row", scales=[[0], [1]]).codes()[0].tolist() == [
        0,
        0,
    ]
