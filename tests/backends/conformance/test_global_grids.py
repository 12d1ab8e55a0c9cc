"""Choosing grids of global scales, and the integer scales and offsets under them."""

from dataclasses import replace

import numpy as np
import pytest

import qarray as qa

from ...support.helpers import BFLOAT16, assert_same_array, assert_same_bits, normal, sqnr, varied
from ...support.targets import REFERENCE
from .test_search import block_errors, check_search

NVFP4 = qa.presets["nvfp4"]


@pytest.mark.parametrize(
    ("shape", "global_block"),
    [((5, 4203), -1), ((40, 96), -1), ((3, 7, 300), (1, -1, -1)), ((3, 7, 300), (2, 3, 48))],
    ids=["tokens", "short tokens", "experts", "ragged tiles"],
)
def test_each_global_block_is_quantized_as_if_alone(target, shape, global_block):
    x, scheme = varied(*shape), replace(NVFP4, global_block=global_block)
    q = target.check_codec(x, scheme)
    last = tuple(
        slice((extent - 1) // edge * edge, None)
        for extent, edge in zip(shape, q._operand.layout.global_shape, strict=True)
    )
    assert_same_bits(target.dequantize(q)[last], REFERENCE.roundtrip(x[last], "nvfp4"))
    assert_same_array(target.quantize(np.asfortranarray(x), scheme), q)


@pytest.mark.parametrize("block", [(3, 48), (2, 2, -1)])
def test_large_and_stacked_blocks_under_a_grid(target, block):
    scheme = replace(qa.presets["q4_k"], block=block, global_block=(2, 6, -1))
    x = varied(3, 8, 2100)
    check_search(target, x, scheme)
    x[2, 7, 2099] = np.inf
    nan = np.isnan(target.check_codec(x, scheme, check_finite=False).global_scale)
    assert np.argwhere(nan).tolist() == [[1, 1, 0]]


def test_the_largest_integer_scale_takes_the_longer_end():
    x = np.float32([[8] * 16 + [-4] * 16, [-8] * 16 + [8] * 16])
    q = REFERENCE.quantize(x, "q3_k", method="peak")
    assert q.global_scale.tolist() == [[1 / 16], [-1 / 16]]
    assert q.scales.tolist() == [[-32, 16], [-32, 31]]


@pytest.mark.parametrize(("preset", "bottom", "top"), [("q3_k", -4, 3), ("iq4_xs", -127, 113)])
def test_ceil_clips_nothing_under_integer_scales(preset, bottom, top):
    x = normal(8, 512)
    q = REFERENCE.quantize(x, preset, method="ceil")
    steps = x / (q.scales.repeat(q.block_shape[1], 1) * q.global_scale.repeat(256, 1))
    assert bottom <= steps.min()
    assert steps.max() <= top


@pytest.mark.parametrize(("centre", "floor"), [(-2, 23.13), (0, 23.19), (2, 22.78)])
def test_integer_offsets_serve_values_of_either_sign(centre, floor):
    x = normal(8, 512) + centre
    assert sqnr(x - centre, REFERENCE.roundtrip(x, "q4_k") - centre) > floor


@pytest.mark.parametrize(
    ("element", "instead"), [("int4", "uint4"), ("nf4", "uint4"), ((1, 2, 3, 4), "uint2")]
)
def test_integer_offsets_are_chosen_only_for_a_table_that_starts_at_zero(target, element, instead):
    scheme = replace(qa.presets["q4_k"], element=element)
    with pytest.raises(ValueError, match=f"have one sign.*use element='{instead}'"):
        qa.quantize(normal(32), scheme)
    # An array that has them already still decodes and multiplies.
    codes = np.random.default_rng(0).integers(0, 4, (5, 256))
    terms = {"offsets": 9, "global_scale": 0.25, "global_offset": -0.5}
    w = qa.from_codes(codes, 7, scheme, **terms)
    assert_same_bits(target.dequantize(w), scheme.values[codes] * 1.75 - 4.5)
    target.check_matmul(normal(2, 256), w.T)


@pytest.mark.parametrize(("preset", "value"), [("q4_k", 1e8), ("q4_k", -5e6), ("q3_k", 1e7)])
def test_a_float16_global_term_that_overflows_is_an_error_or_one_nan_block(target, preset, value):
    x = normal(2, 512)
    x[1, 300] = value
    with pytest.raises(ValueError, match=r"65504.*global_type='float32'"):
        target.quantize(x, preset)
    target.check_codec(x, preset, check_finite=False)
    nan = np.isnan(target.roundtrip(x, preset, check_finite=False))
    assert nan[1, 256:].all()
    assert nan.sum() == 256


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_the_top_of_a_narrow_dtype_decodes_finite(target, dtype):
    x = np.random.default_rng(0).uniform(-1, 1, (16, 256))
    x[:, :2], x[0], x[1] = [-1, 1], -1, 1
    x = (x * (65504 if dtype == np.float16 else 3.38e38)).astype(dtype)
    scheme = replace(
        qa.presets["q4_k"], global_type="float16" if dtype == np.float16 else "float32"
    )
    searched, peak = target.quantize(x, scheme), target.check_codec(x, scheme)
    assert np.isfinite([target.dequantize(q).astype(np.float32) for q in (searched, peak)]).all()
    assert block_errors(x, searched).sum() <= block_errors(x, peak).sum()


def test_blocks_of_zeros_stay_exact_when_the_global_terms_move(target):
    x = varied(16, 600)
    x[:, 32:64], x[:, 64:96] = 0, x[:, 64:96] * 1e-5
    for preset in "q4_k", "q3_k":
        q = check_search(target, x, preset, varied(600, seed=1) ** 2)
        assert not target.dequantize(q)[:, 32:64].any()
        assert (q.global_scale != REFERENCE.quantize(x, preset, method="peak").global_scale).any()


def test_supplied_global_terms_are_kept(target):
    x, terms = normal(4, 512), {"global_scale": 2.0**-7, "global_offset": -(2.0**-3)}
    q = check_search(target, x, "q4_k", **terms)
    assert {name: np.unique(getattr(q, name)).item() for name in terms} == terms
    assert block_errors(x, q).sum() < 0.01 * np.sum(x**2)
    with pytest.raises(ValueError, match="too large"):  # these offsets are never negative
        target.quantize(x, "q4_k", global_scale=2.0**-7, global_offset=2.0**-3)


@pytest.mark.parametrize("preshuffle", [False, True])
def test_products_under_grids(target, preshuffle):
    tiled = replace(NVFP4, global_block=(3, 96))
    for scheme in "q4_k", tiled, replace(tiled, global_block=48):
        w = REFERENCE.quantize(varied(9, 1100), scheme, method="peak")
        for rows in 3, 20:
            target.check_matmul(normal(rows, 1100), w.T, preshuffle=preshuffle)
    tokens = qa.Scheme("e4m3", block=-1, scale="ue4m3", two_level=True, global_block=-1)
    x, w = REFERENCE.quantize(varied(3, 256), tokens), REFERENCE.quantize(varied(9, 256), "nvfp4")
    target.check_matmul(x, w.T, preshuffle=preshuffle)
