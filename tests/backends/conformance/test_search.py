"""`method="search"`: as good as the reference's, never worse than `peak`, and ordinary bytes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qarray as qa
from qarray._scheme.candidates import siblings

from ...support.helpers import assert_same_array, assert_same_bits, normal, quietly, varied
from ...support.strategies import schemes, seeds, shapes_and_axes, values_for
from ...support.targets import REFERENCE, exact
from .test_codec import awkward_rows

FOUR_BITS = ["q4_0", "nvfp4", "mxfp4", "iq4_nl", "cb4"]
INTEGER_SCALES = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "cb4_row"]


def block_errors(x, q, importance=None, block=None):
    errors = (x.astype(np.float64) - exact(q)) ** 2 * (1 if importance is None else importance)
    for axis, edge in enumerate(block or q.block_shape):
        errors = np.add.reduceat(errors, list(range(0, q.shape[axis], edge)), axis)
    return errors


def check_search(target, x, scheme, importance=None, **options):
    search = {"method": "search", "importance": importance, **options}
    q = quietly(target.quantize, x, scheme, **search)
    peak = quietly(REFERENCE.quantize, x, scheme, method="peak", **options)
    # Blocks that are searched with their global terms improve only together.
    block = q._operand.layout.global_shape if siblings(q.scheme) else None
    errors, worst = (block_errors(x, each, importance, block) for each in (q, peak))
    valid = ~np.isnan(worst)
    assert_same_bits(np.isnan(errors), ~valid)
    assert (errors[valid] <= worst[valid]).all()
    if target is not REFERENCE:
        # Back ends may differ only where two candidates score within rounding of each other.
        want = quietly(REFERENCE.quantize, x, scheme, **search)
        np.testing.assert_allclose(errors, block_errors(x, want, importance, block), rtol=3e-4)
    if valid.all():  # the codes are the nearest ones under the scales that were kept
        names = "scales", "global_scale", "global_offset", "zero_points", "offsets"
        terms = options | {name: getattr(q, name) for name in names}
        assert_same_array(q, quietly(REFERENCE.quantize, x, scheme, **terms))
    return q


@pytest.mark.parametrize(
    "preset", [*FOUR_BITS, *INTEGER_SCALES, "q4_1", "int8_two_level", "fp8_row"]
)
def test_presets(target, preset):
    x = varied(9, 2100)
    q = check_search(target, x, preset)
    assert (
        block_errors(x, q).sum()
        < block_errors(x, REFERENCE.quantize(x, preset, method="peak")).sum()
    )
    assert_same_array(q, target.quantize(x, preset, method="search"))
    check_search(target, awkward_rows(160), preset, check_finite=False)
    check_search(target, awkward_rows(160)[:13], preset, check_finite=False)


@settings(max_examples=settings.default.max_examples // 3)
@given(schemes(), shapes_and_axes(), st.booleans(), seeds)
def test_any_scheme(target, scheme, geometry, weighted, seed):
    shape, axis = geometry
    importance = varied(*shape[-1:], seed=seed) ** 2 if weighted else None
    check_search(target, values_for(scheme, shape, seed), scheme, importance, axis=axis)


@pytest.mark.parametrize("affine", ["zero_point", "offset"])
def test_affine_schemes_search_their_range(target, affine):
    x, scheme = normal(16, 256), qa.Scheme("uint4", block=32, scale="float16", affine=affine)
    searched = block_errors(x, check_search(target, x, scheme)).sum()
    assert searched < 0.95 * block_errors(x, REFERENCE.quantize(x, scheme)).sum()


@pytest.mark.parametrize("block", [None, (3, 48), (2, 5, -1)])
def test_large_and_stacked_blocks(target, block):
    x = varied(3, 7, 2100)
    check_search(target, x, qa.Scheme("int4", block=block), varied(7, 1, seed=1) ** 2)


@pytest.mark.parametrize("affine", ["zero_point", "offset"])
def test_long_affine_blocks(target, affine):
    x = np.random.default_rng(0).standard_t(3, (5, 700)).astype(np.float32) + 2
    check_search(target, x, qa.Scheme("uint3", block=-1, affine=affine), varied(700, seed=1) ** 2)


@pytest.mark.parametrize("shape", [(), (200,), (6, 1), (6, 200)])
@pytest.mark.parametrize("axis", [0, 1])
def test_importance_broadcasts(target, shape, axis):
    check_search(target, varied(6, 200), "q4_0", normal(*shape, seed=1) ** 4, axis=axis)


@pytest.mark.parametrize("preset", ["q4_0", "cb4"])
def test_importance_moves_the_error_off_the_values_that_matter(target, preset):
    x, importance = normal(32, 256), np.where(np.arange(256) % 16, 1, 1000)
    weighted, plain = (
        target.quantize(x, preset, importance=importance),
        target.quantize(x, preset, method="search"),
    )
    assert (
        block_errors(x, weighted, importance).sum() < 0.5 * block_errors(x, plain, importance).sum()
    )


@pytest.mark.parametrize("weight", [0, 1e-45, 1e38, 1e300])
def test_uniform_importance_of_any_size_is_the_plain_search(target, weight):
    x = normal(4, 128)
    x[1, :32] = 1e-11
    q = target.quantize(x, "q4_0", importance=np.full(128, weight))
    assert_same_array(q, check_search(target, x, "q4_0"))


def test_importance_may_span_every_magnitude(target):
    importance = np.logspace(-300, 300, 128) * (np.arange(128) % 5 > 0)
    assert np.isfinite(target.roundtrip(normal(4, 128), "cb4", importance=importance)).all()


def test_no_candidate_decodes_to_infinity(target):
    x = (65504 * np.random.default_rng(0).uniform(-1, 1, (64, 32))).astype(np.float16)
    x[:, 0] = 65504
    assert np.isfinite(target.dequantize(check_search(target, x, "q4_0"))).all()


def test_a_joint_search_along_axis_0_is_that_of_the_transposed_copy(target):
    x = varied(1300, 21)
    assert_same_array(target.quantize(x, "q4_k", axis=0).T, target.quantize(x.T.copy(), "q4_k"))
