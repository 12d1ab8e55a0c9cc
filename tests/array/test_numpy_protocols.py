"""What decodes, what reaches the kernels and what raises."""

import operator

import numpy as np
import pytest

import qarray as qa
from qarray._array import dispatch

from ..support.helpers import assert_same_bits, normal, varied
from ..support.structure import on_reference  # noqa: F401


@pytest.fixture
def q():
    return qa.quantize(varied(6, 64), "q4_0")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="torch, from the dev extra, is not installed")


@pytest.mark.parametrize("name", ["add", "sub", "mul", "lt", "ge", "eq", "ne"])
def test_operators_give_dense_arrays(q, name):
    apply, dense = getattr(operator, name), q.dequantize()
    for other in 2.0, normal(64), q:
        plain = dense if other is q else other
        assert_same_bits(apply(q, other), apply(dense, plain))
        assert_same_bits(apply(other, q), apply(plain, dense))


@pytest.mark.parametrize(
    "call",
    [
        np.exp,
        abs,
        operator.neg,
        np.linalg.norm,
        np.add.reduce,
        np.asarray,
        lambda a: np.add(a, 1, out=np.empty(a.shape)),
        lambda a: np.percentile(a, 90, axis=0),
        lambda a: a.sum(1, keepdims=True),
        lambda a: a.std(ddof=1),
        lambda a: a.argmax(axis=0),
        lambda a: a.astype(np.int8),
        lambda a: np.astype(a, np.float16),
        lambda a: np.allclose(a, a),
    ],
)
def test_ufuncs_and_reductions_match_the_dense_array(q, call):
    assert_same_bits(call(q), call(q.dequantize()))


def test_dot_with_a_scalar_multiplies(q):
    np.testing.assert_array_equal(np.dot(q, 2), np.dot(q.dequantize(), 2), strict=True)


@pytest.mark.parametrize(
    ("call", "left", "right"),
    [
        (np.dot, (64,), (64,)),
        (np.dot, (3, 64), (64, 5)),
        (np.dot, (2, 3, 64), (64,)),
        (np.dot, (64,), (2, 64, 5)),
        (np.dot, (2, 3, 64), (4, 64, 5)),
        (np.tensordot, (3, 4, 32), (4, 32, 5)),
        (lambda a, b: np.tensordot(a, b, 0), (3,), (2, 8)),
        (lambda a, b: np.tensordot(a, b, ([2, 0], [0, -1])), (4, 3, 32), (32, 5, 4)),
    ],
)
def test_products_reach_the_kernels_without_decoding(call, left, right, monkeypatch):
    a, b = qa.quantize(normal(*left), "q4_0"), qa.quantize(normal(*right, seed=1), "nvfp4")
    x, y = a.dequantize(), b.dequantize()
    monkeypatch.delattr(qa.QuantizedArray, "dequantize")
    for operands in (a, y), (x, b), (a, b):
        np.testing.assert_allclose(call(*operands), call(x, y), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        np.sort,
        np.linalg.svd,
        lambda q: np.einsum("ij->i", q),
        lambda q: np.concatenate([q, q], dtype=np.float16),
        lambda q: np.copyto(q, 0),
        lambda q: np.add(qa.preshuffle(q), 1),
        lambda q: np.sum(qa.preshuffle(q)),
    ],
)
def test_other_functions_raise_and_name_dequantize(q, call):
    with pytest.raises(TypeError, match=r"dequantize\(\)"):
        call(q)


@pytest.mark.parametrize(
    "call",
    [
        lambda q: operator.iadd(q, 1),
        lambda q: operator.imatmul(q, np.eye(64)),
        lambda q: np.add.at(q, 0, 1),
        lambda q: np.cumsum(np.ones(q.shape), 0, None, q),
    ],
)
def test_writing_in_place_is_refused(q, call):
    with pytest.raises(TypeError, match="immutable"):
        call(q)


def test_the_documented_table_names_every_supported_function(request):
    page = (request.config.rootpath / "docs" / "arrays.md").read_text(encoding="utf-8")
    names = [f.__name__ for f in (*dispatch.HANDLERS, *dispatch.DECODING)]
    assert [name for name in names if f"{name}`" not in page] == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_times_a_quantized_array_is_a_tensor(torch, dtype):
    x = torch.from_numpy(normal(3, 64)).to(getattr(torch, dtype))
    q = qa.quantize(torch.from_numpy(normal(6, 64)).to(x.dtype), "q4_0")
    want = x.double() @ torch.from_numpy(q.dequantize(dtype="float64")).T
    for got in x @ q.T, x @ qa.preshuffle(q).T, (q @ x.T).T:
        torch.testing.assert_close(got, want.to(x.dtype))
    assert isinstance(x[0] + q, torch.Tensor)


def test_a_gradient_is_never_dropped_silently(torch, q):
    x = torch.ones(64, requires_grad=True)
    with pytest.raises(ValueError, match="no_grad"):
        x @ q.T
    with torch.no_grad():
        assert (x @ q.T).shape == (6,)
