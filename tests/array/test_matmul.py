"""The front end of `matmul`: types, `out`, float64, and errors."""

import pickle

import numpy as np
import pytest

import qarray as qa
from qarray._parts import spans

from ..support.helpers import BFLOAT16, assert_same_array, assert_same_bits, normal, varied
from ..support.targets import REFERENCE, assert_obeys_law, exact

W = REFERENCE.quantize(varied(6, 40), "q4_0")


@pytest.mark.parametrize(
    ("x", "w", "result"),
    [
        ("f4", "f4", "f4"), ("f2", "f4", "f4"), ("f2", "f2", "f2"), (BFLOAT16, BFLOAT16, BFLOAT16),
        ("f2", BFLOAT16, "f4"), ("f8", "f2", "f8"), ("i1", "f4", "f4"), ("i8", "f4", "f8"),
        ("i2", BFLOAT16, "f4"), (">f4", "f4", "f4"), ("?", "f2", "f2"),
    ],
    ids=str,
)  # fmt: skip
def test_the_result_type_is_the_promotion(x, w, result):
    a, b = (normal(2, 40) * 9).astype(x), REFERENCE.quantize(varied(6, 40).astype(w), "q4_0").T
    assert (a @ b).dtype == result
    assert_obeys_law(a @ b, a, b)


def test_operators_and_numpy_reach_the_kernels():
    x = normal(2, 40)
    want = qa.matmul(x, W.T)
    assert_same_bits(x @ W.T, want)
    assert_same_bits(np.matmul(x, W.T), want)
    assert_same_bits(W @ x.T, want.T)
    assert type(x[0] @ qa.quantize(x[1], "q4_0")) is np.float32


@pytest.mark.parametrize("block", [32, 3, 4096, None, (5, 48), (-1, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_float64_is_computed_in_float64_a_panel_at_a_time(monkeypatch, block, axis):
    monkeypatch.setattr(spans.windows, "__defaults__", (4096,))
    w = REFERENCE.quantize(varied(150, 333), qa.Scheme("int5", block=block), axis=axis)
    x = np.random.default_rng(0).standard_normal((7, 333))
    np.testing.assert_allclose(REFERENCE.matmul(x, w.T), x @ exact(w).T, rtol=0, atol=1e-11)
    both = REFERENCE.matmul(w, w.T, dtype=np.float64, preshuffle=True)
    np.testing.assert_allclose(both, exact(w) @ exact(w).T, rtol=0, atol=1e-10)


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_batches_may_be_packed_along_any_axis(axis):
    w = REFERENCE.quantize(varied(2, 11, 9, 5), qa.Scheme("int3", block=(2, 4, 3)), axis=axis)
    REFERENCE.check_matmul(normal(4, 9), w)
    REFERENCE.check_matmul(w, normal(5, 4))


def test_out_may_overlap_an_operand():
    w, x = qa.quantize(varied(300, 300), "q4_0"), normal(300, 300)
    want = x @ w.T
    assert qa.matmul(x, w.T, out=x) is x
    assert_same_bits(x, want)


def test_empty_operands_give_empty_or_zero_results():
    assert (normal(0, 40) @ W.T).shape == (0, 6)
    nothing = qa.quantize(np.zeros((6, 0)), "q4_0")
    for w in nothing, qa.preshuffle(nothing):
        assert not qa.matmul(normal(2, 0), w.T, out=np.ones((2, 6), np.float32)).any()


@pytest.mark.parametrize("w", [W, qa.preshuffle], ids=["plain", "preshuffled"])
def test_shape_errors_give_both_shapes(w):
    w = w(W) if callable(w) else w
    with pytest.raises(ValueError, match=r"\(2, 40\).*\(6, 40\); did you mean b.T"):
        normal(2, 40) @ w
    with pytest.raises(ValueError, match=r"rank 1 or more.*\(\).*\(40, 6\)"):
        qa.matmul(2.0, w.T)
    with pytest.raises(ValueError, match=r"\(2, 7\).*\(2, 6\)"):
        qa.matmul(normal(2, 40), w.T, out=np.empty((2, 7), np.float32))
    with pytest.raises(TypeError, match="complex"):
        np.ones((2, 40), complex) @ w.T


def test_batches_that_do_not_broadcast_give_both_shapes():
    with pytest.raises(ValueError, match=r"\(2, 1, 8\).*\(3, 8, 1\)"):
        normal(2, 1, 8) @ qa.quantize(normal(3, 8, 1), "q4_0")


def test_preshuffle_takes_a_quantized_matrix():
    with pytest.raises(ValueError, match=r"\(N, K\).*\(40,\)"):
        qa.preshuffle(qa.quantize(normal(40), "q4_0"))
    with pytest.raises(TypeError, match="quantize"):
        qa.preshuffle(normal(6, 40))
    with pytest.raises(TypeError, match="unshuffle"):
        qa.dequantize(qa.preshuffle(W))


def test_a_preshuffled_matrix_pickles():
    assert_same_array(pickle.loads(pickle.dumps(qa.preshuffle(W).T)).unshuffle(), W.T)


def test_numpy_linalg_matmul_reaches_the_kernels():
    x = normal(2, 40)
    for w in W, qa.preshuffle(W):
        assert_same_bits(np.linalg.matmul(x, w.T), x @ w.T)


@pytest.mark.parametrize(
    ("b", "indices", "error", "message"),
    [
        (W[None].mT, [0, 1], IndexError, "index 1 is out of bounds for axis 0 with size 1"),
        (W[None].mT, [-2], IndexError, "index -2 is out of bounds"),
        (W[None].mT, [True], IndexError, "must be integers"),
        (W[None].mT, [0.0], IndexError, "cannot index with"),
        (W[None].mT, [0, 0, 0], ValueError, r"b\[indices\] has shape \(3, 40, 6\)"),
        (W[None], [0], ValueError, "did you mean b.mT"),
        (W.T, [0], ValueError, r"stack of matrices.*\(40, 6\)"),
    ],
    ids=lambda value: "",
)
def test_bad_indices_are_refused(b, indices, error, message):
    with pytest.raises(error, match=message):
        qa.matmul(normal(2, 1, 40), b, indices=indices)


def test_indices_also_choose_among_dense_matrices():
    stack = normal(3, 40, 5)
    for a in W, W.dequantize():
        assert_obeys_law(qa.matmul(a, stack, indices=[2, 0]), a, stack[[2, 0]])
