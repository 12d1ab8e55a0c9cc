"""Every consumer of a strided view, where a line is so short that an axis has one word or scale."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qarray as qa

from ...support.helpers import assert_same_bits, normal, varied
from ...support.memory import fenced_copy, needs_mprotect
from ...support.strategies import seeds
from ...support.targets import REFERENCE

SCHEMES = ["int8_row", "q4_0", qa.Scheme("uint4", block=8, scale="float16", affine="zero_point")]
ALL, BACK, OTHER = slice(None), slice(None, None, -1), slice(None, None, 2)


@st.composite
def shapes_and_keys(draw):
    lead = draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    steps = st.sampled_from([ALL, ALL, BACK, OTHER, slice(None, None, -2), slice(-1, None)])
    key = [draw(steps) for _ in lead]
    length = draw(st.sampled_from([4, 8, 32, 64]))
    return (*lead, length), (*key, draw(st.sampled_from([ALL, ALL, BACK, slice(0, 8)])))


@needs_mprotect
@pytest.mark.parametrize("scheme", SCHEMES, ids=["rows", "q4_0", "zero-points"])
@settings(max_examples=settings.default.max_examples // 2)
@given(geometry=shapes_and_keys(), at_end=st.booleans(), seed=seeds)
@example(geometry=((4, 6, 4), (ALL, OTHER, ALL)), at_end=True, seed=0)
@example(geometry=((6, 4, 64), (ALL, OTHER, BACK)), at_end=True, seed=0)
@example(geometry=((3, 2, 4, 8), (BACK,) * 4), at_end=True, seed=0)
def test_a_view_serves_as_its_copy_would(target, scheme, geometry, at_end, seed):
    shape, key = geometry
    x = fenced_copy(varied(*shape, seed=seed), at_end)
    whole = REFERENCE.quantize(x, scheme)
    q = qa.QuantizedArray(whole._operand.converted(lambda a: fenced_copy(a, at_end)))[key]
    want = REFERENCE.dequantize(whole)[key]

    assert_same_bits(target.dequantize(q), want)
    assert_same_bits(target.dequantize(q, out=fenced_copy(x, at_end)[key]), want)
    assert_same_bits(
        target.dequantize(np.concatenate([q, q[::-1]])), np.concatenate([want, want[::-1]])
    )
    target.check_codec(x[key], scheme)
    if q.block_shape[-1] == whole.block_shape[-1]:  # other blocks would only compile more kernels
        target.check_matmul(normal(1, q.shape[-1]), q.mT)
        column = q[(ALL, *[0] * (q.ndim - 2))]
        target.check_matmul(normal(1, q.shape[-1]), column.T, preshuffle=True)


@needs_mprotect
@given(st.sampled_from(SCHEMES), shapes_and_keys(), st.booleans())
def test_a_view_is_saved_as_its_copy_would_be(tmp_path_factory, scheme, geometry, at_end):
    pytest.importorskip("safetensors")
    (shape, key), path = geometry, tmp_path_factory.mktemp("view") / "q.safetensors"
    whole = REFERENCE.quantize(varied(*shape), scheme)
    q = qa.QuantizedArray(whole._operand.converted(lambda a: fenced_copy(a, at_end)))[key]
    qa.save(path, {"q": q})
    with qa.load(path) as file:
        assert_same_bits(REFERENCE.dequantize(file["q"]), REFERENCE.dequantize(whole)[key])
