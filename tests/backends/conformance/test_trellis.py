"""The trellis formats: their definition, their encoder, and that they are ordinary arrays."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qarray as qa
from qarray._scheme.trellises import TRELLISES
from qarray.backends.protocol import Wanted

from ...support.helpers import FLOAT32_MAX, assert_same_array, assert_same_bits, normal, varied
from ...support.targets import REFERENCE
from .test_attention import check as check_attention

each_trellis = pytest.mark.parametrize("name", TRELLISES)


def arbitrary(name, *shape):
    """Any words and headers are valid."""
    rng, (*lead, length) = np.random.default_rng(0), shape
    words = rng.integers(2**32, size=(*lead, -(-length * int(name[2]) // 32)), dtype=np.uint32)
    headers = rng.integers(256, size=(*lead, -(-length // 64)), dtype=np.uint8)
    scales = rng.uniform(1e-3, 2e-3, (*lead, 1)).astype(np.float32)
    return qa.from_words(words, headers, name, shape=shape, global_scale=scales)


@each_trellis
def test_values_are_the_definition(target, name):
    q, (bits, taps, upper, _) = arbitrary(name, 3, 2200), TRELLISES[name]
    levels, want = [-level for level in upper[::-1]] + list(upper), np.empty(q.shape, np.float32)
    for row, words in enumerate(q.words):
        stream, window = int.from_bytes(words.tobytes(), "little"), 0
        for t in range(q.shape[1]):
            scale, start = divmod(int(q.scale_bits[row, t // 64]), 16)
            window = start if t % 64 == 0 else window
            window = window << bits | stream >> t * bits & 2**bits - 1
            place = sum(tap * (window >> bits * i & 2**bits - 1) for i, tap in enumerate(taps))
            want[row, t] = levels[place % 64] * (scale * q.global_scale[row, 0])
    assert_same_bits(target.dequantize(q), want)
    assert_same_bits(target.dequantize(q.T[64:2001, ::2]), want.T[64:2001, ::2])
    assert q[1, 130] == want[1, 130] == q.explain((1, 130)).result


@each_trellis
def test_the_search_finds_the_best_of_all_paths(target, name):
    trellis, values = TRELLISES[name], normal(3, 21) * 40
    roots = np.abs(normal(3, 21, seed=1))
    with target.serving():
        search = qa.backends.host().search_trellis
        windows, costs = search(trellis, Wanted(values, roots, None), np.ones(21, np.float32))
    streams = np.arange(16 << 3 * trellis.bits)
    paths = streams >> trellis.bits * np.arange(3)[::-1, None] & len(trellis.window_levels) - 1
    misses = (trellis.window_levels[paths][..., None] - values[:, None]) * roots[:, None]
    best = np.square(misses).sum(0).min(0)
    found = np.square((trellis.window_levels[windows] - values) * roots).sum(0)
    np.testing.assert_allclose([costs, found], [best, best], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("name", "least"), [("tq2", 11.65), ("tq3", 17.7), ("tq4", 23.3)])
def test_gaussian_error_and_size(name, least):
    q = qa.quantize(x := normal(64, 4096), name)
    assert qa.sqnr(x, q) > least and q.bits_per_value < int(name[2]) + 0.14


@each_trellis
def test_importance_and_feedback_lower_the_outputs_error_as_the_references_do(target, name):
    inputs = normal(500, 150) @ normal(150, 150, seed=1) * np.exp(normal(150, seed=2))
    w, found = varied(2, 9, 150), []
    for options in {}, {"importance": np.square(inputs).sum(0)}, {"hessian": inputs.T @ inputs}:
        got, want = (each.roundtrip(w, name, **options) for each in (target, REFERENCE))
        found.append(qa.sqnr(w @ inputs.T, got @ inputs.T))
        assert found[-1] == pytest.approx(qa.sqnr(w @ inputs.T, want @ inputs.T), abs=0.2)
    assert found[0] + 1 < found[1] < found[2] - 1


@pytest.mark.parametrize("fed", [False, True])
def test_zero_rows_stay_zero_and_finite_values_decode_finite(target, fed):
    options = {"hessian": np.eye(130) + 0.5} if fed else {}
    for dtype, top in (np.float32, FLOAT32_MAX), (np.float16, 65504):
        x = np.sign(normal(4, 130)) * [[0], [top], [1], [2e-41]]
        x[2, 64:128], x = 0, x.astype(dtype)
        y = target.roundtrip(x, "tq3", **options)
        assert not y[0].any() and np.isfinite(y).all() and qa.sqnr(x[1], y[1]) > 10
        assert not x[3].any() or qa.sqnr(x[3], y[3]) > 10
    x[1, 3] = np.nan
    with pytest.raises(ValueError, match=r"nan at index \(1, 3\)"):
        target.quantize(x, "tq3", **options)
    y = target.roundtrip(x, "tq3", check_finite=False, **options)
    assert np.isnan(y).any(1).tolist() == np.isnan(y).all(1).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(("shape", "axis"), [((), -1), ((1,), 0), ((70, 2, 3), 0), ((0, 64), 1)])
def test_any_rank_and_axis(target, shape, axis):
    x = np.asarray(varied(*shape))
    q = target.check_codec(x, "tq4", axis=axis)
    assert q.shape == shape and (not x.size or qa.sqnr(x, q) > 17)


def test_a_line_that_is_longer_than_a_slab(monkeypatch):
    whole = qa.quantize(x := varied(2, 700), "tq3")
    monkeypatch.setattr("qarray._ops.trellis.SLAB_VALUES", 128)
    assert_same_array(qa.quantize(x, "tq3"), whole)


@each_trellis
@pytest.mark.parametrize("rows", [1, 9])
def test_the_matmul_law(target, name, rows):
    w, x = arbitrary(name, 45, 2230), normal(rows, 2230)
    for a in x, REFERENCE.quantize(x, "int8_b32"):
        target.check_matmul(a, w.T, preshuffle=True)
        target.check_matmul(a, w.T)
    target.check_matmul(x[:, :45], w)


def test_other_products(target):
    w, stack = arbitrary("tq4", 40, 130), arbitrary("tq4", 66, 3, 130)
    target.check_matmul(w[:7], w.T)
    target.check_matmul(normal(2, 40), w, preshuffle=True)
    target.check_matmul(normal(2, 130).astype(np.float64), w.T)
    target.check_matmul(REFERENCE.quantize(normal(2, 130), "int8_b32@16"), w.T, preshuffle=True)
    for order in itertools.permutations(range(3)):
        turned = stack[:4].transpose(order)
        target.check_matmul(normal(2, turned.shape[1]), turned)
    check_attention(target, normal(3, 1, 130), *[stack.transpose(1, 0, 2)] * 2)
    with target.serving():
        for q in w, w.T, stack:
            assert_same_array(target.get(qa.preshuffle(target.put(q)).unshuffle()), q)


KEEPING = [
    lambda q: q[1:, ::-1, 64:], lambda q: q[..., :100], lambda q: q[[2, 0, 2], 1],
    lambda q: q.reshape(6, 192), lambda q: q.reshape(-1), lambda q: q.reshape(3, 6, 64).T,
    lambda q: np.concatenate([q, q[..., :7]], -1), lambda q: np.stack([q, q], 1),
    lambda q: np.roll(q, 64, -1), lambda q: np.tile(q[..., :64], 3), lambda q: np.repeat(q, 2, 0),
    lambda q: np.broadcast_to(q[:1], (5, 2, 192)), lambda q: q[[0, 1], [1, 1]],
    lambda q: np.repeat(q[..., :64], 2, 1).reshape(3, 256),
]  # fmt: skip
CUTTING = [
    lambda q: q[..., 1:], lambda q: q[..., 32:96], lambda q: q[..., ::-1], lambda q: q[..., 70],
    lambda q: q[..., [65, 0, 191]],
    lambda q: q[[0, 2], :, [5, 64]], lambda q: q.reshape(3, 12, 32), lambda q: q.T.reshape(-1),
    lambda q: np.concatenate([q[..., :10], q[..., 10:]], -1), lambda q: np.repeat(q, 2, -1),
    lambda q: np.concatenate([q[..., :10], q], -1), lambda q: np.stack([q, q], -1)[..., 1:, :],
    lambda q: q[..., :1].reshape(6),
    lambda q: np.repeat(q, 2, 0)[:, 0, 3:], lambda q: np.repeat(q, 2, 0).T[[3, 70], [0, 1]],
]  # fmt: skip


@each_trellis
def test_whole_blocks_keep_their_codes_and_cut_ones_expand_exactly(target, name):
    q = arbitrary(name, 3, 2, 192)
    mask = q.dequantize() > 0
    for operation in *KEEPING, *CUTTING, lambda q: q[mask]:
        with target.serving():
            got = target.get(operation(target.put(q)))
        assert_same_bits(REFERENCE.dequantize(got), operation(REFERENCE.dequantize(q)))
        assert (got.scheme.element == name) == (operation in KEEPING)
        assert_same_array(pickle.loads(pickle.dumps(got)), got)


@settings(max_examples=10 * settings.default.max_examples)
@given(st.data())
def test_any_chain_of_slices_joins_and_reshapes(data):
    q = arbitrary("tq3", 2, 3, data.draw(st.sampled_from([1, 64, 100, 128])))
    want, ends = REFERENCE.dequantize(q), st.sampled_from([None, 0, 1, 2, 32, 64, 128])
    for _ in range(4):
        axis = data.draw(st.integers(0, q.ndim - 1))
        span = (*[slice(None)] * axis, slice(data.draw(ends), data.draw(ends)))
        operation = data.draw(
            st.sampled_from([
                lambda a, span=span: a[span], lambda a: a.T, lambda a: a.reshape(-1, *a.shape[2:]),
                lambda a, axis=axis: np.concatenate([a, a], axis), lambda a: a[..., None],
                lambda a: a.reshape(*a.shape[:-2], -1), lambda a, axis=axis: np.repeat(a, 2, axis),
            ])
        )  # fmt: skip
        if q.size:
            q, want = operation(q), operation(want)
            assert_same_bits(REFERENCE.dequantize(pickle.loads(pickle.dumps(q))), want)


@each_trellis
def test_codes_lead_back_to_the_same_bits(name):
    q = arbitrary(name, 5, 150).T
    terms = {"scales": q.scales, "scheme": name, "axis": 0, "global_scale": q.global_scale}
    assert_same_array(qa.from_codes(q.codes(), **terms), q)
    with pytest.raises(ValueError, match="no path"):
        qa.from_codes(q.codes()[::-1], **terms)
    with pytest.raises(TypeError, match=r"pass q\.scale_bits"):
        qa.from_words(q.words, shape=q.shape, **terms)


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("tq4", {"rounding": "stochastic"}, "rounding='stochastic' cannot apply"),
        ("tq4", {"method": "peak"}, "method='peak' cannot apply"),
        ("tq4", {"global_scale": 1.0}, "global_scale cannot apply"),
        ("tq4@32", {}, "blocks are 64 values"),
        (qa.Scheme("tq4", block=64, scale="uint4", two_level=True), {}, "for each line"),
    ],
)
def test_what_cannot_apply_is_refused(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        qa.quantize(normal(2, 128), scheme, **options)
