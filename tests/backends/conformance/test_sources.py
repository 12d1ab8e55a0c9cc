"""Cases from burn, cubecl, cubek and FBGEMM. Expected values come from raw codes."""

import numpy as np
import pytest

import qarray as qa
from qarray._scheme.blocks import spread
from qarray.interop import burn

from ...support.helpers import assert_same_bits, normal

TWO_LEVEL = qa.Scheme("int8s", block=32, two_level=True)


def words_of(codes, bits):
    """Pack each line with Python's integers, independently of the library."""
    lines = []
    for line in codes.reshape(-1, codes.shape[-1]).tolist():
        stream = sum((code % 2**bits) << (i * bits) for i, code in enumerate(line))
        lines.append([(stream >> at) % 2**32 for at in range(0, len(line) * bits, 32)])
    return np.array(lines, np.uint32).reshape(*codes.shape[:-1], -1)


def test_burn_packs_four_clamped_codes_to_a_word_and_appends_the_scale(target):
    x = np.float32([[0.5, -0.5, 1.0], [100, -100, -1.4]])
    q = target.quantize(x, "int8_tensor", scales=0.5)
    buffer = burn.to_buffer(q)
    assert_same_bits(buffer, np.uint32([0x7F02FF01, 0x0000FD81, 0x3F000000]))
    want = np.float32([[1, -1, 2], [127, -127, -3]]) / 2
    assert_same_bits(target.dequantize(burn.from_buffer(buffer, (2, 3))), want)


def test_all_sixteen_four_bit_fields_decode_against_their_scales(target):
    codes = np.resize(np.arange(-8, 8), (4, 32))
    scales = np.arange(1, 17, dtype=np.float32).reshape(4, 4) / 2
    q = qa.from_words(words_of(codes, 4), scales, qa.Scheme("int4", block=8), shape=(4, 32))
    want = codes.astype(np.float32) * scales.repeat(8, 1)
    assert_same_bits(target.dequantize(q), want)
    assert_same_bits(target.quantize(want, q.scheme, scales=scales).words, words_of(codes, 4))


@pytest.mark.parametrize("bits", range(2, 9))
def test_fields_start_at_the_lowest_bit_and_straddle_words(target, bits):
    codes = np.random.default_rng(bits).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (3, 75))
    scheme = qa.Scheme(f"int{bits}", block=32)
    assert_same_bits(qa.from_codes(codes, 1.0, scheme).words, words_of(codes, bits))
    encoded = target.quantize(codes.astype(np.float32), scheme, scales=1.0)
    assert_same_bits(encoded.words, words_of(codes, bits))


@pytest.mark.parametrize(
    ("shape", "block"),
    [((8, 64), (1, 32)), ((8, 64), (4, 16)), ((7, 13), (2, 5)), ((2, 6, 48), (1, 2, 16))],
)
@pytest.mark.parametrize("global_scale", [None, 0.375, 0.0])
def test_tiles_awkward_shapes_and_rank_three(target, shape, block, global_scale):
    rng = np.random.default_rng(0)
    codes = rng.integers(-127, 128, shape)
    scales = rng.uniform(0.5, 2, -(-np.array(shape) // block)).astype(np.float32)
    scheme = qa.Scheme("int8s", block=block, two_level=global_scale is not None)
    q = qa.from_words(words_of(codes, 8), scales, scheme, shape=shape, global_scale=global_scale)
    effective = scales if global_scale is None else scales * np.float32(global_scale)
    got = target.dequantize(q)
    assert_same_bits(got, codes.astype(np.float32) * spread(effective, shape, block))
    # The mutation check: a kernel that dropped the global scale would not give zeros.
    assert got.any() == (global_scale != 0)


def two_level_case(target, scheme, global_scale, scales, levels):
    codes = np.resize(levels, (8, 32)).astype(np.int8)
    scales = np.resize(np.float32(scales), (8, 1))
    x = codes * (scales * np.float32(global_scale))
    q = target.quantize(x, scheme, scales=scales, global_scale=global_scale)
    assert_same_bits(q.codes(), codes)
    return q, x


def test_the_global_scale_is_read_as_float32_for_a_float16_output(target):
    q, x = two_level_case(target, TWO_LEVEL, 1 / (127 * 448), 1 + 64 * np.arange(8), range(-4, 5))
    assert_same_bits(target.dequantize(q, np.float16), x.astype(np.float16))


def test_a_scale_below_float16_still_scales_a_float16_output(target):
    q, x = two_level_case(target, TWO_LEVEL, 1e-6, 0.01, range(-127, 128))
    got = target.dequantize(q, np.float16)
    assert got.any()
    assert_same_bits(got, x.astype(np.float16))


def test_ue4m3_scales_under_a_global_scale(target):
    q, x = two_level_case(target, "int8_two_level", 0.01, [1, 1.5, 2, 3], range(-15, 17))
    assert q.scale_bits.ravel().tolist() == [0x38, 0x3C, 0x40, 0x44] * 2
    assert q.global_scale == np.float32(0.01)
    assert_same_bits(target.dequantize(q), x)


def test_a_missing_or_unexpected_global_scale_is_refused(target):
    x, words = normal(8, 32), np.zeros((8, 8), np.uint32)
    for scheme, extra in (TWO_LEVEL, {}), ("int8_b32", {"global_scale": 1.0}):
        with pytest.raises(ValueError, match="global_scale"):
            target.quantize(x, scheme, scales=1.0, **extra)
        with pytest.raises(ValueError, match="global_scale"):
            qa.from_codes(words, 1.0, scheme, **extra)
        with pytest.raises(ValueError, match="global_scale"):
            qa.from_words(words, 1.0, scheme, shape=(8, 32), **extra)


def test_fbgemm_scale_rule_gives_its_codes(target):
    w = normal(6, 256) * np.float32([1, 1, 0.02, 0.002, 1e-8, 0])[:, None]
    scales = np.maximum(np.abs(w).reshape(6, 2, 128).max(-1), np.float32(1e-6)) / np.float32(8)
    want = np.rint(w / scales.repeat(128, 1)).clip(-8, 7).astype(np.int8)
    assert_same_bits(target.quantize(w, qa.Scheme("int4", block=128), scales=scales).codes(), want)
