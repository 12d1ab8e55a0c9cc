"""Batches of products, with broadcasting, strides and indices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import qarray as qa

from ...support.helpers import assert_same_array, normal, varied
from ...support.strategies import seeds
from ...support.targets import REFERENCE, assert_obeys_law

thorough = pytest.mark.thorough
PER_EXPERT = qa.Scheme("e2m1", block=16, scale="ue4m3", two_level=True, global_block=(-1, -1))
ACROSS_THE_STACK = qa.Scheme("int8", block=(2, 3, 32), affine="offset")


def multiply(target, a, w, preshuffle=False, **options):
    """`a @ w.mT`."""
    with target.serving():
        w = qa.preshuffle(target.put(w)) if preshuffle else target.put(w)
        if "indices" in options:
            options["indices"] = target.put(options["indices"])
        return target.get(qa.matmul(target.put(a), w.mT, **options))


def activations(shape, scheme, seed=2):
    x = varied(*shape, seed=seed)
    return REFERENCE.quantize(x, scheme) if scheme else x


@pytest.mark.parametrize("scheme", [None, "int8_b32"])
@given(
    npst.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=3, max_side=3),
    st.booleans(),
    seeds,
)
def test_any_broadcast_of_strided_stacks(target, scheme, shapes, preshuffle, seed):
    left, right = shapes.input_shapes
    a = activations((*left, 5, 300), scheme, seed)[::-1]
    w = REFERENCE.quantize(varied(2 * right[0], *right[1:], 37, 300, seed=seed), "q4_0")[::-2]
    assert_obeys_law(multiply(target, a, w, preshuffle), a, w.mT)


@pytest.mark.parametrize("length", [1, 77, 2100])
def test_grouped_query_attention_in_both_orientations(target, length):
    cache = REFERENCE.quantize(varied(3, 1, 2200, 128), "q8_0")[:, :, :length]
    target.check_matmul(normal(3, 2, 1, 128), cache.mT)
    target.check_matmul(normal(3, 2, 1, length), cache)


def test_more_rows_than_one_task_takes_and_a_strided_result(target):
    a, w = normal(2, 300, 64), REFERENCE.quantize(varied(2, 9, 64), "q4_0")
    roomy = np.full((9, 600, 2), np.nan, np.float32)
    target.check_matmul(a, w.mT, out=roomy[:, ::2].T)
    assert np.isnan(roomy[:, 1::2]).all()
    target.check_matmul(w, a.mT)


@thorough
@pytest.mark.parametrize("preshuffle", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [(None, PER_EXPERT), (ACROSS_THE_STACK, ACROSS_THE_STACK), ("int8_tensor", "q4_k")],
    ids=["per-expert", "across", "k-quant"],
)
def test_blocks_that_span_rows_or_matrices(target, left, right, preshuffle):
    a, w = (
        activations((5, 7, 300), left),
        REFERENCE.quantize(varied(5, 10, 300), right, method="peak"),
    )
    assert_obeys_law(multiply(target, a, w, preshuffle), a, w.mT)
    chosen = np.array([4, 1, 1, 0, -1])
    assert_obeys_law(multiply(target, a, w, preshuffle, indices=chosen), a, w[chosen].mT)


@pytest.mark.parametrize("preshuffle", [False, True])
@pytest.mark.parametrize("scheme", [None, "int8_b32"])
@pytest.mark.parametrize("tokens", [1, pytest.param(23, marks=thorough)])
def test_experts(target, tokens, scheme, preshuffle):
    values = varied(7, 37, 300)
    values[5] = np.nan  # never chosen
    w = REFERENCE.quantize(values, "q4_0", check_finite=False)
    chosen = np.random.default_rng(0).choice([0, 1, 2, 2, 2, 3, -1], (tokens, 3)).astype(np.int32)
    a = activations((tokens, 300), scheme)[:, None, None, :]
    assert_obeys_law(multiply(target, a, w, preshuffle, indices=chosen), a, w[chosen].mT)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("left", "right", "chosen"),
    [
        ((64,), (3, 9, 64), 2),
        ((4, 1, 2, 64), (3, 2, 9, 64), [2, 0, 0, 1]),
        ((2, 1, 64), (3, 9, 64), [[1], [-3]]),
        ((3, 2, 64), (4, 9, 64), [3, 0, 2]),
        ((1, 64), (3, 9, 64), np.zeros(0, int)),
    ],
)
def test_indices_follow_numpy(target, left, right, chosen, dtype):
    a, w = normal(*left).astype(dtype), REFERENCE.quantize(varied(*right), "q4_0")
    chosen = np.asarray(chosen)
    assert_obeys_law(multiply(target, a, w, indices=chosen), a, w[chosen].mT)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_preshuffled_stack_has_an_exact_inverse_and_multiplies(target, axis):
    w = REFERENCE.quantize(varied(3, 37, 70), qa.Scheme("int3", block=(2, 1, 32)), axis=axis)
    with target.serving():
        p = qa.preshuffle(target.put(w))
        assert_same_array(target.get(p.mT.unshuffle()), w.mT)
        with pytest.raises(ValueError, match="use mT"):
            _ = p.T
    for a in normal(3, 1, 70), normal(1, 70).astype(float):
        assert_obeys_law(multiply(target, a, w, preshuffle=True), a, w.mT)


def test_a_finite_batch_is_finite_though_its_unscaled_sums_are_not(target):
    w = REFERENCE.quantize(normal(2, 8, 64) * 1e-6, "q8_0")
    target.check_matmul(normal(2, 1, 64, seed=1) * np.float32(1e37), w.mT)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_float64_rows_are_summed_in_float64(target, rows):
    x, w = normal(rows, 2100).astype(float) / 3, REFERENCE.quantize(varied(37, 2100), "q4_0")
    want = x @ REFERENCE.dequantize(w, np.float64).T
    np.testing.assert_allclose(target.matmul(x, w.T), want, rtol=0, atol=1e-11)


def test_every_length_of_a_cache(target):
    cache = REFERENCE.quantize(varied(2, 70, 128), "q8_0")
    for length in range(30, 70, 3):
        target.check_matmul(normal(2, 5, 128), cache[:, :length].mT)
        target.check_matmul(normal(2, 5, length), cache[:, :length])


@pytest.mark.parametrize(
    "scheme", ["q8_0", "nvfp4", "fp8_block", ACROSS_THE_STACK, "int8_row", "mxfp6_e2m3"], ids=str
)
def test_a_few_rows_by_short_lines(target, scheme):
    for length in 32, 256:
        target.check_matmul(
            normal(2, 3, length), REFERENCE.quantize(varied(2, 141, length), scheme).mT
        )
