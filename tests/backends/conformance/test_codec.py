"""Every back end quantizes and dequantizes as the reference does, bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qarray as qa
from qarray._scheme import element_of
from qarray._scheme.elements import NAMES, SMALL_FLOATS

from ...support.helpers import (
    BFLOAT16,
    FLOAT32_MAX,
    assert_same_bits,
    every_preset,
    normal,
    quietly,
    varied,
)
from ...support.strategies import CODEBOOKS, schemes, seeds, shapes_and_axes, values_for
from ...support.targets import REFERENCE


def awkward_rows(length):
    """One row for each kind of block that a scale rule treats specially."""
    x = varied(14, length)
    x[0] = 0
    x[1, ::2] = -0.0
    x[2], x[3] = np.abs(x[2]), -np.abs(x[3])
    x[4] = np.resize([3, -3, 1], length)
    x[5] = 0.7
    x[6] = np.resize(np.arange(-16, 16) / 2, length)
    x[7:] *= np.float32([1e-3, 1e-6, 1e-20, 1e-38, 1e-43, 1e3, 1e30])[:, None]
    x[13, -1], x[13, 0] = FLOAT32_MAX, -FLOAT32_MAX
    return x


@every_preset
@pytest.mark.parametrize("shape", [(1, 1), (3, 33), (130, 256), (5, 4203), (2, 3, 96), (77,), ()])
def test_presets_match_the_reference(target, preset, shape):
    target.check_codec(varied(*shape), preset)


@every_preset
def test_awkward_blocks_match_the_reference(target, preset):
    x = awkward_rows(160)
    target.check_codec(x, preset, check_finite=False)
    target.check_codec(x[:13], preset, check_finite=False)


@pytest.mark.parametrize("preset", ["q4_0", "nvfp4", "fp8_row"])
def test_an_array_large_enough_for_many_threads(target, preset):
    target.check_codec(varied(301, 2085), preset)
    target.check_codec(varied(300, 2048), preset)


@pytest.mark.parametrize("preset", ["q4_0", "nvfp4", "q4_k", "cb4_row", "int8_row"])
def test_large_arrays_along_axis_0(target, preset):
    target.check_codec(varied(1100, 301)[::-1], preset, axis=0, method="peak")
    target.check_codec(varied(2, 600, 40), preset, axis=1, method="peak")


@pytest.mark.parametrize("block", [None, -1, (-1, 1), (128, 128), (2, -1, 48), (2, 7, 1)])
def test_large_and_stacked_blocks(target, block):
    target.check_codec(varied(3, 150, 1100), qa.Scheme("int8s", block=block))


@given(schemes(), shapes_and_axes(), st.sampled_from(["auto", "peak", "ceil"]), seeds)
def test_any_scheme_matches_the_reference(target, scheme, geometry, method, seed):
    shape, axis = geometry
    x = values_for(scheme, shape, seed)
    target.check_codec(x, scheme, axis=axis, method=method)
    target.check_codec(awkward_rows(shape[axis]), scheme, method=method, check_finite=False)


@pytest.mark.parametrize("element", [*NAMES, *CODEBOOKS], ids=lambda e: str(e)[:12])
def test_every_code_decodes_and_every_tie_encodes(target, element):
    scheme = qa.Scheme(element, block=32)
    table, (least, most) = element_of(scheme).table, element_of(scheme).code_range
    codes = np.resize(np.arange(least, most + 1), 300)
    decoded = target.dequantize(qa.from_codes(codes, 1.0, scheme))
    assert_same_bits(decoded, table[codes])

    levels = np.unique(table[np.isfinite(table)])
    ties = (levels[:-1] + levels[1:]) / 2
    x = np.concatenate(
        [levels, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), [-0.0, 1e10, -1e10]]
    ).astype(np.float32)
    target.check_codec(x[x >= 0] if "uint" in element else x, scheme, scales=1.0)


@pytest.mark.parametrize("element", SMALL_FLOATS)
def test_small_floats_mean_what_ml_dtypes_says(target, element):
    dtype, scheme = SMALL_FLOATS[element], qa.Scheme(element, block=32)
    info = ml_dtypes.finfo(dtype)
    codes = np.arange(2**info.bits, dtype=np.uint8)
    decoded = target.dequantize(qa.from_codes(codes, 1.0, scheme))
    assert_same_bits(decoded, codes.view(dtype).astype(np.float32))

    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].astype(np.float32)
    want = x.clip(-float(info.max), float(info.max)).astype(dtype).view(np.uint8)
    assert_same_bits(target.quantize(x, scheme, scales=1.0).codes(), want)


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("ue4m3", ml_dtypes.float8_e4m3fn),
        ("e8m0", ml_dtypes.float8_e8m0fnu),
    ],
)
def test_scale_types_mean_what_ml_dtypes_says(target, scale, dtype):
    bits = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}")
    with np.errstate(invalid="ignore"):  # Arm reports signalling NaNs
        values = bits.view(dtype).astype(np.float32)
    valid = np.isfinite(values) & ~(np.signbit(values) & (scale == "ue4m3"))
    bits, values = bits[valid], values[valid]
    scheme = qa.Scheme("int2s", block=1, scale=scale)
    q = qa.from_codes(np.ones(len(bits), np.int8), values, scheme)
    assert_same_bits(q.scale_bits, bits)
    assert_same_bits(target.dequantize(q), values)

    # int2s reaches 1, so a block's scale is its one value, rounded.
    levels = np.unique(values[values > 0])
    ties = levels[:-1] + np.diff(levels) / 2
    x = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    if scale == "e8m0":
        want = levels[np.searchsorted(levels, x, side="right") - 1]
    else:
        want = x.astype(dtype).astype(np.float32)
    assert_same_bits(target.quantize(x, scheme).scales, want)
    assert_same_bits(
        target.quantize(x, scheme, method="ceil").scales, levels[np.searchsorted(levels, x)]
    )


@pytest.mark.parametrize("element", ["int8s", "int4", "e2m1"])
def test_ceil_clips_nothing_where_both_ends_want_nearly_one_scale(target, element):
    scheme = qa.Scheme(element, block=2)
    bottom, top = element_of(scheme).bottom, element_of(scheme).top
    ends = np.random.default_rng(0).uniform(1, 2, (500, 1)) * [top, bottom]
    tiny = [[0, -1e-45], [1e-45, 0], [1e-45, -3e-45]]  # their quotients underflow
    x = np.concatenate([ends, tiny]).astype(np.float32)
    steps = x / target.check_codec(x, scheme, method="ceil").scales.astype(np.float64)
    assert (bottom <= steps).all()
    assert (steps <= top).all()


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
@pytest.mark.parametrize("preset", ["q4_0", "nvfp4"])
def test_half_precision_input_and_output(target, preset, dtype):
    x = varied(7, 333).astype(dtype)
    q = target.check_codec(x, preset)
    assert q.dtype == dtype
    assert_same_bits(q.words, REFERENCE.quantize(x.astype(np.float32), preset).words)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64])
def test_output_is_rounded_once(target, dtype):
    x = varied(60, 64) * np.logspace(-42, 30, 60, dtype=np.float32)[:, None]
    x[5, 5] = np.nan
    q = REFERENCE.quantize(x, "int8_b32", check_finite=False)
    with np.errstate(over="ignore"):
        want = REFERENCE.dequantize(q).astype(dtype)
    assert_same_bits(target.dequantize(q, dtype), want)


@pytest.mark.parametrize(
    "scheme",
    [
        qa.Scheme("uint4", block=32, scale="float16", affine="zero_point"),
        qa.Scheme("uint4", block=32, scale="bfloat16", affine="offset"),
        qa.Scheme("int8", block=32, affine="offset"),
        qa.Scheme("e2m1", block=32, scale="e8m0"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_scales_step_down_until_the_peak_is_finite(target, scheme, dtype):
    top = np.finfo(dtype).max if scheme.scale != "float16" else 65504
    x = (top * np.array([[1, -1], [1, 0.9], [-1, -0.9], [1, -0.3]])).astype(dtype)
    q = target.check_codec(x, scheme, method="ceil")
    assert np.isfinite(target.dequantize(q)).all()


def test_a_block_that_is_infinite_even_under_the_least_scale_is_refused(target):
    scheme = qa.Scheme((1e20, 2e20, 3e20, 4e20), block=4, scale="e8m0", two_level=True)
    x = np.float16([1, 2, 0, 3])
    with pytest.raises(ValueError, match="global_scale"):
        target.quantize(x, scheme, global_scale=1e35)
    assert np.isnan(target.check_codec(x, scheme, global_scale=1e35, check_finite=False).scales)


@pytest.mark.parametrize("affine", ["zero_point", "offset"])
def test_supplied_affine_terms(target, affine):
    scheme = qa.Scheme("uint4", block=32, scale="float16", affine=affine)
    x, scales = varied(3, 70), np.float32([[0.3, -0.7, 1.1]] * 3)
    target.check_codec(x, scheme, scales=scales)
    q = target.check_codec(x, scheme, scales=scales, **{f"{affine}s": 5})
    assert (getattr(q, f"{affine}s") == 5).all()


def test_a_global_scale_may_come_alone(target):
    assert target.check_codec(varied(4, 64), "nvfp4", global_scale=0.25).global_scale == 0.25


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (0, 2, 1)])
def test_transposed_views_decode_into_any_layout(target, axes):
    q = REFERENCE.quantize(varied(5, 37, 70), qa.Scheme("int4", block=(2, 3, 32)))
    want = REFERENCE.dequantize(q).transpose(axes)
    assert_same_bits(target.dequantize(q.transpose(axes)), want)
    roomy = np.full([2 * n for n in want.shape], np.nan, np.float32)
    for out in np.empty(want.shape, np.float32), roomy[::2, ::-2, 1::2]:
        assert_same_bits(target.dequantize(q.transpose(axes), out=out), want)
    assert np.isnan(roomy).sum() == 7 * want.size


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.uint8, bool])
def test_other_input_types_count_as_their_float32_copy(target, dtype):
    x = np.abs(normal(4, 70).astype(np.float64) * 20.000001).astype(dtype)
    for preset in "q4_0", "nvfp4", "int8_tensor":
        q = quietly(target.check_codec, x, preset)
        assert_same_bits(q.words, REFERENCE.quantize(x.astype(np.float32), preset).words)
