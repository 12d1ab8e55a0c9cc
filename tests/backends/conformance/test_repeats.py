"""Every consumer of arrays that repeat along an axis of stride 0, whose copies change order."""

import pickle

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qarray as qa

from ...support.helpers import assert_same_array, assert_same_bits, normal, varied
from ...support.targets import REFERENCE, assert_obeys_law

PER_MATRIX = qa.Scheme("e2m1", block=16, scale="ue4m3", two_level=True, global_block=(-1, -1))
# Scales for each row, for tiles and for everything; global scales for blocks and for matrices.
every_kind_of_grid = pytest.mark.parametrize(
    "scheme", ["fp8_block", "q4_0", "fp8_tensor", "q4_k", PER_MATRIX], ids=lambda s: str(s)[:10]
)
few = settings(max_examples=settings.default.max_examples // 4)
FULL = (2, 2, 130, 512)


def tiled(x, shape):
    return np.tile(x, [n // own for n, own in zip(shape, x.shape, strict=True)])


repeats = st.tuples(
    st.sampled_from([np.broadcast_to, tiled]),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.just(False)).filter(any),
)
A_TILED_STACK = tiled, (False, True, False, False)


def one_of(axes):
    return varied(*(1 if repeated else n for n, repeated in zip(FULL, axes, strict=True)))


def repeated(target, scheme, repeat, axes):
    """On the target, where it is repeated so that it keeps its strides, and its values."""
    one = REFERENCE.quantize(one_of(axes), scheme, method="peak")
    return repeat(target.put(one), FULL), np.broadcast_to(REFERENCE.dequantize(one), FULL)


@pytest.mark.filterwarnings("ignore:.*scales")  # that repeating a tile's rows takes more of them
@every_kind_of_grid
@few
@given(repeats)
@example(A_TILED_STACK)
def test_a_repeated_array_is_read_and_multiplied_as_its_copy(target, scheme, how):
    with target.serving():
        q, want = repeated(target, scheme, *how)
        p, x = qa.preshuffle(q), normal(2, 512)
        for same in q, q.copy(), p.unshuffle(), *pickle.loads(pickle.dumps([q, p.unshuffle()])):
            assert_same_bits(REFERENCE.dequantize(target.get(same)), want)
        assert_same_bits(target.get(q.dequantize()), want)
        assert_same_bits(target.get(np.concatenate([q, q])[2:].dequantize()), want)
        assert_same_bits(target.get(q[..., 3:260:2].dequantize()), want[..., 3:260:2])
        assert_same_bits(target.get(q.max(1)), want.max(1))
        assert_same_bits(target.get(q.words), np.array(target.get(q).words, order="C"))
        host = target.get(q)
        for weights in q, p:
            assert_obeys_law(target.get(target.put(x) @ weights.mT), x, host.mT)


@few
@given(repeats.map(lambda how: np.broadcast_to(one_of(how[1])[..., :64], (*FULL[:3], 64))))
@example(np.broadcast_to(np.float32(0.3), (3, 64)))
@example(np.broadcast_to(varied(3, 1), (3, 64)))
def test_broadcast_values_and_options_serve_as_their_copies(target, x):
    copy, w = x.copy(order="C"), REFERENCE.quantize(varied(5, 64), "q4_0")
    scales = np.broadcast_to(normal(2), (*x.shape[:-1], 2))
    hessian = np.eye(64, dtype=np.float32) + 0.5
    for options in {}, {"scales": scales}, {"importance": np.abs(x[..., :1])}, {"hessian": hessian}:
        if "hessian" in options:
            x, copy = (each[(0,) * (each.ndim - 2)] for each in (x, copy))
        plain = {name: value.copy(order="C") for name, value in options.items()}
        want = target.quantize(copy, "q4_0", **plain)
        assert_same_array(target.quantize(x, "q4_0", **options), want)
        target.check_matmul(x, w.T)
        with target.serving():
            got, want = (target.get(qa.hadamard(target.put(each), 16)) for each in (x, copy))
        assert_same_bits(got, want)


@pytest.mark.filterwarnings("ignore:.*scales")
@every_kind_of_grid
@given(repeats)
@example(A_TILED_STACK)
def test_a_repeated_array_leaves_as_its_copy(tmp_path_factory, scheme, how):
    path = tmp_path_factory.mktemp("repeats") / "q.safetensors"
    with REFERENCE.serving():
        q, want = repeated(REFERENCE, scheme, *how)
        qa.save(path, {"q": q})
        with qa.load(path) as file:
            assert_same_bits(file["q"].dequantize(), want)
        terms = {name: getattr(q, name) for name in ("offsets", "global_scale", "global_offset")}
        back = qa.from_words(q.words, q.scales, q.scheme, shape=q.shape, **terms)
        assert_same_bits(back.dequantize(), want)
        cache = qa.GrowingArray("q8_0", (2, 2, 0, 512))
        cache.append(want)
        assert_same_array(cache.array, qa.quantize(want.copy(), "q8_0"))
