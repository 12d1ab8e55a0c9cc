"""Stochastic rounding, saturation and the Hadamard transform."""

import warnings
from functools import partial

import numpy as np
import pytest

import qarray as qa
from qarray._scheme import element_of

from ...support.helpers import (
    BFLOAT16,
    assert_same_array,
    assert_same_bits,
    normal,
    quietly,
    varied,
)
from ...support.targets import REFERENCE
from .test_codec import awkward_rows

STOCHASTIC = {"rounding": "stochastic", "seed": 7}
ZERO_POINTS = qa.Scheme("uint4", block=32, scale="float16", affine="zero_point")
TERMS = "scales", "zero_points", "offsets", "global_scale", "global_offset"
KINDS = ["nvfp4", "q4_k", "nf4", ZERO_POINTS, "fp8_block", "mxfp8_e5m2"]


def as_reference(target, x, scheme, **options):
    q = quietly(target.quantize, x, scheme, method="peak", **options)
    assert_same_array(q, quietly(REFERENCE.quantize, x, scheme, method="peak", **options))
    return q


@pytest.mark.parametrize("scheme", KINDS, ids=str)
def test_stochastic_bits_are_the_same_everywhere(target, scheme):
    x = varied(3, 5, 300)
    q = as_reference(target, x, scheme, **STOCHASTIC)
    assert_same_bits(q.scale_bits, REFERENCE.quantize(x, scheme, method="peak").scale_bits)
    assert_same_array(q, as_reference(target, np.asfortranarray(x), scheme, **STOCHASTIC))
    as_reference(target, varied(300, 128), scheme, axis=0, **STOCHASTIC)
    as_reference(target, varied(4, 64, 3, 2), scheme, axis=1, **STOCHASTIC)
    as_reference(target, varied(9, 64), scheme, **STOCHASTIC)
    as_reference(target, awkward_rows(160), scheme, check_finite=False, **STOCHASTIC)


@pytest.mark.parametrize("rounding", ["away", "truncate"])
@pytest.mark.parametrize("scheme", KINDS[:4], ids=str)
def test_directed_bits_are_the_same_everywhere(target, scheme, rounding):
    x = varied(3, 5, 300)
    q = as_reference(target, x, scheme, rounding=rounding)
    assert_same_bits(q.scale_bits, REFERENCE.quantize(x, scheme, method="peak").scale_bits)
    as_reference(target, varied(300, 128), scheme, axis=0, rounding=rounding)
    as_reference(target, awkward_rows(160), scheme, check_finite=False, rounding=rounding)


@pytest.mark.parametrize("element", ["int4", "int8s", "e2m1", "e4m3", "e1m2", "ternary", "iq4_nl"])
def test_away_and_truncate_at_and_beside_every_level_and_tie(target, element):
    scheme = qa.Scheme(element, block=None)
    levels = element_of(scheme).levels
    marks = np.float32([*levels, *(levels[:-1] + levels[1:]) / 2, 2 * levels[0], 2 * levels[-1]])
    x = np.concatenate([marks, *(np.nextafter(marks, np.float32(end)) for end in (-1e9, 1e9))])
    x = x[(x == 0) | (np.abs(x) > 1e-30)]
    away = [min(levels, key=lambda level: (abs(level - value), -abs(level))) for value in x]
    below, above = (
        [pick(levels[side(levels, value)], default=end) for value in x]
        for pick, side, end in [
            (max, np.less_equal, levels[0]),
            (min, np.greater_equal, levels[-1]),
        ]
    )
    truncated = [min(pair, key=abs) for pair in zip(below, above, strict=True)]
    for rounding, want in ("away", away), ("truncate", truncated):
        got = target.roundtrip(x, scheme, scales=1, rounding=rounding)
        np.testing.assert_array_equal(got, want)


def test_noise_follows_the_index_whatever_the_packed_axis(target):
    x = normal(70, 3, 9000 if target is REFERENCE else 40)
    first, *others = (target.roundtrip(x, "int8_tensor", axis=i, **STOCHASTIC) for i in range(3))
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("element", ["int4", "e2m1", "e4m3", "nf4"])
def test_stochastic_rounding_takes_a_neighbour_and_is_unbiased(element):
    scheme, count = qa.Scheme(element, block=None), 20_000
    levels = element_of(scheme).levels
    values = np.random.default_rng(0).uniform(levels[:-1], levels[1:]).astype(np.float32)
    x = np.tile(np.concatenate([values, levels.astype(np.float32)]), (count, 1))
    y = REFERENCE.roundtrip(x, scheme, scales=1, **STOCHASTIC)
    y, exact = np.split(y.astype(np.float64), [len(values)], axis=1)
    assert (exact == levels).all()
    assert ((y == levels[:-1]) | (y == levels[1:])).all()
    spread = np.sqrt((values - levels[:-1]) * (levels[1:] - values) / count)
    assert (np.abs(y.mean(axis=0) - values) <= 4.5 * spread).all()


def test_neither_seeds_nor_neighbours_share_their_noise():
    x, scheme = np.full(1 << 18, 0.5, np.float32), qa.Scheme("int4", block=None)
    first, second = (
        2 * REFERENCE.roundtrip(x, scheme, scales=1, rounding="stochastic", seed=seed) - 1
        for seed in (0, 1)
    )
    for other, same in (first, 1), (second, 0):  # every lag at once
        products = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(other).conj()) / x.size
        assert np.abs(products[same:]).max() < 5.5 / np.sqrt(x.size)


def test_with_no_seed_each_call_draws_one():
    first, second = (REFERENCE.quantize(normal(256), "q4_0", rounding="stochastic") for _ in "ab")
    assert (first.words != second.words).any()


COVERED = [
    "q4_0", "nvfp4", "mxfp4", "q4_1", "q4_k", "q6_k", "cb4", ZERO_POINTS,
    qa.Scheme("int2", block=32, scale="ue4m3", two_level=True, affine="zero_point"),
    qa.Scheme("int8", block=-1, scale="e8m0", affine="zero_point"),
    qa.Scheme("nf4", block=32, scale="bfloat16", affine="offset"),
    qa.Scheme("uint8", block=32, scale="bfloat16", affine="offset"),
]  # fmt: skip


@pytest.mark.parametrize("scheme", COVERED, ids=range(len(COVERED)))
def test_ceil_clips_nothing_and_is_the_default_of_stochastic_rounding(target, scheme):
    x = varied(12, 256) + np.float32([0, 0, 0, 1, -1, 2, -2, 5, -5, 30, -30, 100])[:, None]
    x[0, :32] = -1.4, *[0.3] * 30, 13.6
    q = target.check_codec(x, scheme, method="ceil")
    terms = {name: getattr(q, name) for name in TERMS}
    ends = [
        REFERENCE.roundtrip(np.full_like(x, far), scheme, **terms)
        for far in np.float32([-1e9, 1e9])
    ]
    slack = 2.0**-21 * np.abs(ends).max(0)  # of decoding them in float32
    assert ((ends[0] - slack <= x) & (x <= ends[1] + slack)).all()
    drawn = target.quantize(x, scheme, **STOCHASTIC)
    assert_same_array(drawn, REFERENCE.quantize(x, scheme, **terms, **STOCHASTIC))


def test_a_search_keeps_its_scales_under_stochastic_rounding(target):
    x = varied(5, 256)
    q = target.quantize(x, "q4_k", method="search", **STOCHASTIC)
    nearest = target.quantize(x, "q4_k")
    terms = {n: getattr(nearest, n) for n in ("scales", "offsets", "global_scale", "global_offset")}
    assert_same_array(q, REFERENCE.quantize(x, "q4_k", **terms, **STOCHASTIC))


def test_no_neighbour_that_decodes_to_infinity_is_taken(target):
    x = np.full(64, 50_000, np.float16)  # between 3 and 4 times 2^14
    assert (target.roundtrip(x, "mxfp4", method="ceil", **STOCHASTIC) == 3 * 2**14).all()


@pytest.mark.parametrize(
    ("scheme", "options", "greatest"),
    [
        ("nvfp4", {"global_scale": 2.0**-10}, 6 * 448 / 1024),
        ("nvfp4", {"global_scale": 2.0**-10, "scales": 1e4}, 6 * 448 / 1024),
        ("q4_0", {}, 8 * 65504),
        ("q4_k", {"global_scale": 0.5, "global_offset": -0.25}, 15 * 63 / 2 - 63 / 4),
        (
            qa.Scheme("e4m3", block=32, scale="e8m0", two_level=True),
            {"global_scale": 2.0**-126},
            896,
        ),
    ],
    ids=str,
)
def test_saturation_clips_only_the_blocks_that_overflow(target, scheme, options, greatest):
    x = normal(4, 64) / 4
    x[2, 32:34] = 3e38, -1e38
    with pytest.raises(ValueError, match=r"too large|ends at|outside"):
        target.quantize(x, scheme, method="peak", **options)
    q = as_reference(target, x, scheme, overflow="saturate", **options)
    assert target.dequantize(q)[2, 32] == greatest
    if "scales" not in options:
        rest = quietly(target.roundtrip, x[:2], scheme, method="peak", **options)
        assert_same_bits(target.dequantize(q)[:2], rest)


def test_the_floor_rule_holds_where_the_peak_over_the_global_scale_overflows(target):
    x, scheme = np.float32([96] * 32), qa.Scheme("e4m3", block=32, scale="e8m0", two_level=True)
    assert (target.roundtrip(x, scheme, global_scale=2.0**-126) == 96).all()


def test_saturation_still_refuses_what_is_not_finite(target):
    with pytest.raises(ValueError, match="x holds inf"):
        target.quantize(np.float32([np.inf] * 32), "q4_0", overflow="saturate")


def rotated(target, x, block, **options):
    with target.serving():
        return target.get(qa.hadamard(target.put(x), block, **options))


def sylvester(size):
    indices = np.arange(size)
    return (-1.0) ** np.bitwise_count(indices[:, None] & indices) / np.sqrt(size)


@pytest.mark.parametrize(
    ("shape", "block", "axis", "dtype"),
    [
        ((7, 96), 32, 1, np.float32),
        ((3, 5, 12), 4, 2, BFLOAT16),
        ((3, 64, 21), 32, 1, np.float16),
        ((1024, 3), 512, 0, np.float32),
        ((5, 8192), 2048, -1, np.float32),
        ((5, 3), 1, 0, np.float32),
    ],
)
def test_hadamard_is_sylvesters_matrix_on_each_block(target, shape, block, axis, dtype):
    x = varied(*shape).astype(dtype)
    y, lines = rotated(target, x, block, axis=axis), np.moveaxis(x.astype(np.float64), axis, -1)
    want = (lines.reshape(-1, block) @ sylvester(block)).reshape(lines.shape)
    error = np.moveaxis(y.astype(np.float64), axis, -1) - want
    assert y.dtype == dtype
    assert np.abs(error).max() <= np.abs(want).max() * (
        2.0**-20 if dtype == np.float32 else 2.0**-8
    )
    for inverse in False, True:
        options = {"axis": axis, "seed": 3, "inverse": inverse}
        assert_same_bits(
            rotated(target, x, block, **options), rotated(REFERENCE, x, block, **options)
        )


def test_hadamard_takes_given_signs():
    x, signs = normal(3, 32).astype(np.float64), [1, 1, -1, 1, -1, -1, -1, 1]
    y = qa.hadamard(x, 8, signs=signs)
    np.testing.assert_allclose(y, (x.reshape(-1, 8) * signs @ sylvester(8)).reshape(3, 32))
    np.testing.assert_allclose(qa.hadamard(y, 8, signs=signs, inverse=True), x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # torch's own use of it
def test_hadamard_passes_gradients():
    torch = pytest.importorskip("torch")
    t = torch.from_numpy(normal(16, 3)).double().requires_grad_()
    rotate = partial(qa.hadamard, block=8, axis=0, seed=1)
    assert torch.autograd.gradcheck(rotate, t, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(rotate, t)
    loss = torch.compile(lambda t: rotate(t * 2).square().sum(), backend="aot_eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # which any graph break reads
        torch.testing.assert_close(torch.autograd.grad(loss(t), t)[0], 8 * t)


def test_rotating_both_operands_keeps_their_product_and_the_inverse_undoes_it():
    a, b = normal(5, 64).astype(np.float64), normal(7, 64, seed=1).astype(np.float64).T
    left, right = qa.hadamard(a, 16, seed=2), qa.hadamard(b, 16, axis=0, seed=2)
    np.testing.assert_allclose(left @ right, a @ b, atol=1e-13)
    np.testing.assert_allclose(qa.hadamard(left, 16, seed=2, inverse=True), a, atol=1e-14)
    assert not np.allclose(left, qa.hadamard(a, 16, seed=3))
    assert right.flags.f_contiguous


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: qa.hadamard(x, 24), "block is 24, but must be a power of two"),
        (lambda x: qa.hadamard(x, 32), "does not divide the 48 values.*use block=16"),
        (lambda x: qa.hadamard(x, 2, signs=[1, 0]), r"signs\[1\] is 0.0, but expected 1 or -1"),
        (lambda x: qa.hadamard(x, 4, signs=[1, 1]), r"needs \(4,\)"),
        (lambda x: qa.hadamard(x, 2, signs=[1, 1], seed=1), "drop one"),
        (lambda x: qa.quantize(x, "q4_0", rounding="random"), "unknown rounding 'random'"),
        (lambda x: qa.quantize(x, "q4_0", overflow="clip"), "unknown overflow 'clip'"),
        (lambda x: qa.quantize(x, "q4_0", seed=1), "seed=1 has no effect"),
        (lambda x: qa.quantize(x, "q4_0", rounding="stochastic", seed=-1), "seed is -1"),
        (lambda x: qa.GrowingArray("q4_0", (0, 32), rounding="stochastic"), "the whole array"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(2, 48))


def test_a_growing_array_saturates_and_truncates():
    options = {"global_scale": 2.0**-12, "overflow": "saturate", "rounding": "truncate"}
    cache, x = qa.GrowingArray("nvfp4", (0, 32), **options), normal(3, 32)
    cache.append(x)
    assert_same_array(cache.array, qa.quantize(x, "nvfp4", **options))
