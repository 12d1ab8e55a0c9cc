"""`hessian=`: less error in a layer's output, in ordinary bytes, and the same on each back end."""

import tracemalloc

import numpy as np
import pytest

import qarray as qa
from qarray._scheme import as_scheme

from ...support.helpers import BFLOAT16, assert_same_array, normal, quietly, varied
from ...support.targets import REFERENCE, exact
from .test_codec import awkward_rows

ZERO_POINTS = qa.Scheme("uint4", block=32, scale="float16", affine="zero_point")


def correlated(length, tokens=2048):
    """Inputs to calibrate on and fresh ones. Variances fall as 1/k, and a few columns are large."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((length, length)) / np.sqrt(np.arange(1, length + 1))[:, None]
    mixing[:, rng.choice(length, length // 64, replace=False)] *= 10
    return (rng.standard_normal((2, tokens, length)) @ mixing).astype(np.float32)


def hessian_of(length):
    x = correlated(length, 256)[0]
    return x.T @ x


def decibels(w, q, inputs, axis=-1):
    return 10 * np.log10(np.square(np.moveaxis(w - exact(q), axis, -1) @ inputs.T).sum())


def gain(w, scheme, axis=-1, **options):
    """Over the search with importance, in the output for fresh inputs."""
    x, fresh = correlated(w.shape[axis])
    weights = np.square(x).sum(axis=0).reshape([-1] + [1] * (w.ndim - 1 - axis % w.ndim))
    plain = REFERENCE.quantize(w, scheme, axis=axis, importance=weights)
    q = REFERENCE.quantize(w, scheme, axis=axis, hessian=x.T @ x, **options)
    assert (q.nbytes, q.scheme, q.block_shape) == (plain.nbytes, plain.scheme, plain.block_shape)
    return decibels(w, plain, fresh, axis) - decibels(w, q, fresh, axis)


@pytest.mark.parametrize("scheme", [*qa.presets, ZERO_POINTS, qa.Scheme("int2", block=-1)], ids=str)
def test_the_output_error_falls(scheme):
    assert gain(normal(32, 512), scheme) > (5.5 if scheme in ("q4_0", "nvfp4", "cb4") else 4)


@pytest.mark.parametrize(
    ("shape", "axis", "scheme"),
    [
        ((3, 5, 500), -1, "q4_k"),
        ((2, 500, 9), 1, "nvfp4"),
        ((500, 20), 0, qa.Scheme("int4", block=(48, 3), two_level=True, global_block=(96, 6))),
        ((4, 6, 500), 2, qa.Scheme("uint3", block=(2, 4, 100), affine="offset")),
    ],
    ids=str,
)
def test_ragged_stacks_and_tiles(shape, axis, scheme):
    assert gain(normal(*shape), scheme, axis) > 4


@pytest.mark.parametrize(
    "scheme", ["q4_k", "nvfp4", "cb4", ZERO_POINTS, qa.Scheme("int4", block=(3, 40))], ids=str
)
def test_each_back_end_rounds_as_the_reference(target, scheme):
    """Searches may differ in their first terms, so the trials are compared and not the results."""
    seen = []
    backend = REFERENCE.backend

    def recording(*arguments):
        type(backend).round_with_feedback(*arguments)
        seen.append([np.copy(a) for a in (*arguments[1], *arguments[2:])])

    x = np.concatenate([varied(50, 70), awkward_rows(70)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "round_with_feedback", recording)
        quietly(REFERENCE.quantize, x, scheme, hessian=hessian_of(70), check_finite=False)
    assert seen
    for *arrays, limit, want, picks in seen[-2:]:
        with target.serving():
            arrays = [target.put(np.ascontiguousarray(a)) for a in arrays]
            outputs = target.put(np.zeros_like(want)), target.put(np.zeros_like(picks))
            trials = qa.backends.protocol.Trials(*arrays, float(limit))
            qa.backends.for_array(outputs[0]).round_with_feedback(
                as_scheme(scheme), trials, *outputs
            )
            np.testing.assert_array_equal(target.get(outputs[1]), picks)
            np.testing.assert_array_equal(target.get(outputs[0]), want)


@pytest.mark.parametrize("scheme", ["q4_k", "nvfp4", "fp8_block"])
def test_each_back_end_gains_as_the_reference(target, scheme):
    w, (x, _) = normal(9, 100), correlated(100)
    got, want = (each.quantize(w, scheme, hessian=x.T @ x) for each in (target, REFERENCE))
    assert decibels(w, got, x) == pytest.approx(decibels(w, want, x), abs=0.3)


def test_many_rows_are_rounded_in_slabs_like_few(monkeypatch):
    w, hessian = varied(2100, 32), hessian_of(32)
    whole = qa.quantize(w, "nvfp4", hessian=hessian)
    monkeypatch.setattr("qarray._ops.feedback.SLAB_VALUES", 1)
    assert (qa.quantize(w, "nvfp4", hessian=hessian).words == whole.words).mean() > 0.999


@pytest.mark.parametrize("shape", [(1024, 1024), (8, 1024), (2**17, 32)])
def test_memory_stays_within_six_copies(shape):
    w, hessian = normal(*shape), hessian_of(shape[1])
    qa.quantize(w[:2], "nvfp4", hessian=hessian)  # compiles
    tracemalloc.start()
    try:
        qa.quantize(w, "nvfp4", hessian=hessian)
        assert tracemalloc.get_traced_memory()[1] <= 6 * max(w.nbytes, hessian.nbytes)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scheme", ["iq4_nl", "q4_k", "mxfp4", "fp8_block", ZERO_POINTS], ids=str)
def test_zero_rows_stay_zero(scheme):
    w = normal(6, 96) * (np.arange(6) % 2)[:, None]
    assert not REFERENCE.roundtrip(w, scheme, hessian=hessian_of(96))[::2].any()


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k"])
@pytest.mark.parametrize("size", [0, 1e-320, 1, 1e308])
def test_a_diagonal_hessian_of_any_size_is_no_worse_than_the_search(scheme, size):
    w = normal(8, 256)
    got = REFERENCE.roundtrip(w, scheme, hessian=size * np.eye(256))
    searched = REFERENCE.roundtrip(w, scheme, method="search")
    assert np.square(got - w).sum() <= np.square(searched - w).sum()


@pytest.mark.parametrize(
    "made",
    [
        lambda x: x.T @ x,
        lambda x: (x.T @ x).astype(BFLOAT16),
        lambda x: (x.T @ x).astype(np.float64) * 1e300,
        lambda x: x.T @ x * np.float32(1e33),
        lambda x: (100 * x.T @ x).astype(int).tolist(),
    ],
)
def test_a_singular_hessian_of_any_type_and_size(made):
    w, x = normal(8, 300), normal(3, 300, seed=1)
    x[:, 5], x[:, 7] = 0, 100 * x[:, 7]
    q = REFERENCE.quantize(w, "q4_0", hessian=made(x))
    assert decibels(w, q, x) < decibels(w, REFERENCE.quantize(w, "q4_0"), x) - 10


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_weights_of_any_size_get_the_same_codes(size):
    w, scheme = normal(8, 64), qa.Scheme("int4", block=32)
    small, large = (REFERENCE.quantize(w * s, scheme, hessian=hessian_of(64)) for s in (1, size))
    assert (small.words == large.words).all()


@pytest.mark.parametrize("scheme", ["mxfp4", "q4_1", qa.Scheme("int2", block=-1)], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_nothing_decodes_to_infinity(scheme, dtype):
    if (scheme, dtype) == ("q4_1", np.float32):
        scheme = qa.Scheme("uint4", block=32, affine="offset")
    w = (np.random.default_rng(0).uniform(-1, 1, (32, 64)) * np.finfo(dtype).max).astype(dtype)
    assert np.isfinite(REFERENCE.roundtrip(w, scheme, hessian=hessian_of(64))).all()


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k"])
def test_unchecked_nan_spoils_what_it_would_without_feedback(scheme):
    w = normal(3, 512)
    w[1, 40] = np.nan
    got = REFERENCE.roundtrip(w, scheme, hessian=hessian_of(512), check_finite=False)
    assert (np.isnan(got) == np.isnan(REFERENCE.roundtrip(w, scheme, check_finite=False))).all()


@pytest.mark.parametrize("options", [{"method": "peak"}, {"scales": 0.5}], ids=str)
def test_a_rule_or_given_scales_leave_only_the_codes_to_choose(options):
    w, (x, _) = normal(8, 128), correlated(128)
    plain, q = (REFERENCE.quantize(w, "q4_0", hessian=h, **options) for h in (None, x.T @ x))
    assert (q.scale_bits == plain.scale_bits).all()
    assert decibels(w, q, x) < decibels(w, plain, x) - 2


@pytest.mark.parametrize("shape", [(), (0, 4), (4, 0), (1,)])
def test_empty_and_single_values(shape):
    w, hessian = np.ones(shape, np.float32), np.eye(shape[-1] if shape else 1)
    assert_same_array(REFERENCE.quantize(w, "q4_0", hessian=hessian), REFERENCE.quantize(w, "q4_0"))


def planted(row, column, value):
    hessian = np.eye(32)
    hessian[row, column] = hessian[column, row] = value
    return hessian


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hessian": np.eye(8)}, r"hessian has shape \(8, 8\), but x has 32"),
        ({"hessian": np.ones(32)}, r"hessian has shape \(32,\)"),
        ({"hessian": planted(3, 3, -1)}, r"hessian\[3, 3\] is -1.0"),
        ({"hessian": planted(3, 3, np.nan)}, r"hessian\[3, 3\] is nan"),
        ({"hessian": planted(2, 5, np.nan)}, r"hessian\[2, 5\] is nan"),
        ({"hessian": planted(2, 5, np.inf)}, r"hessian\[2, 5\] is inf"),
        ({"hessian": planted(2, 5, 9)}, "far from positive semidefinite"),
        ({"hessian": np.triu(np.ones((32, 32)))}, "not symmetric"),
        ({"hessian": np.eye(32), "importance": 1}, "drop importance"),
        ({"hessian": np.eye(32), "rounding": "stochastic"}, "drop one"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        REFERENCE.quantize(normal(8, 32), "q4_0", **options)
