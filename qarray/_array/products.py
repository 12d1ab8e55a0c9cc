"""`matmul`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import backends
from .._common import Array, Floats
from .._float_mode import keeps_subnormals
from .._ops import matmul as operation
from .._ops.inputs import real_array
from .._ops.operand import Quantized
from .._parts import Parts
from .torch_tensors import as_tensor, check_no_gradient, linear_map


@keeps_subnormals
def matmul(
    a: Any, b: Any, *, dtype: Any = None, out: Array | None = None, indices: Any = None
) -> Floats:
    """The matrix product of `a` and `b`, either or both quantized. Also ``a @ b``.

    The result is the product of the operands dequantized to float32, under NumPy's rules for
    vectors, batches and broadcasting. Sums are float32 or exact, or float64 if an operand or the
    result is. No operand is quantized unasked, or decoded whole.

    Each output is within ``(K + 8) * 2**-24 * Σ|a||b|`` of the exact product before its last
    rounding, underflow and overflow aside. An affine operand's two terms count separately there.
    On a GPU's tensor cores, which cut each product, read ``1.25 * K`` for ``K``.
    Ctrl-C stops a CPU kernel within about 0.2 s.

    Parameters
    ----------
    a, b
        A `QuantizedArray`, a `PreshuffledMatrix` or a dense array each, on one device. With a
        torch CUDA tensor, the result is a tensor too.
    dtype
        float16, bfloat16, float32 or float64. By default `out`'s, or else the promotion of the
        operands' dtypes, where float16 with bfloat16 gives float32.
    out
        An array of the result's shape to write into and return.
    indices
        Integers that choose among a stack of matrices: the result is ``a @ b[indices]``, but no
        matrix is copied, and one that is not chosen is not read. Negatives count from the end. One
        out of range is an IndexError, unless it is on a GPU: then its product is NaN.

    Examples
    --------
    >>> import qarray as qa
    >>> w = qa.quantize([[1.0, -8.0], [2.0, 4.0]], "q4_0")
    >>> qa.matmul(np.ones(2, np.float32), w.T)
    array([-7.,  6.], dtype=float32)
    """
    if getattr(a, "is_cuda", False) or getattr(b, "is_cuda", False):
        return _of_cuda_tensors(a, b, dtype, out, indices)
    left = a._operand if isinstance(a, Quantized) else real_array(a, "a")
    right = b._operand if isinstance(b, Quantized) else real_array(b, "b")
    if indices is not None and getattr(indices, "is_cuda", False):
        indices = real_array(indices, "indices")
    on_device = type(left) is Parts and type(left.words) is not np.ndarray
    if on_device and (tensor := backends.tensor_under(left.words)) is not None:
        with backends.torch_bridge().on_stream_of(tensor, hands_back=True):  # as it was quantized
            return operation.matmul(left, right, dtype, out, indices)
    return operation.matmul(left, right, dtype, out, indices)


def _of_cuda_tensors(a: Any, b: Any, dtype: Any, out: Any, indices: Any) -> Any:
    """A tensor, which is made on torch's current stream."""

    def array(value: Any, argument: str) -> Any:
        return real_array(value, argument) if getattr(value, "is_cuda", False) else value

    tensors = [x for x in (a, b) if getattr(x, "is_cuda", False)]
    for tensor in tensors:
        check_no_gradient(tensor)
    with backends.torch_bridge().on_stream_of(tensors[0], hands_back=backends.is_device_array(out)):
        options = {"dtype": dtype, "out": array(out, "out"), "indices": array(indices, "indices")}
        result = matmul(array(a, "a"), array(b, "b"), **options)
        return as_tensor(result, tensors[0]) if out is None else out


def with_tensor(a: Any, b: Any) -> Any:
    """`a @ b` as a tensor, where one is a tensor. A gradient passes to that one."""
    on_left = isinstance(b, Quantized)
    tensor, other = (a, b) if on_left else (b, a)
    shape, dtype = tensor.shape, tensor.dtype

    def times(tensor: Any, weights: Any = other) -> Any:
        return as_tensor(matmul(tensor, weights) if on_left else matmul(weights, tensor), tensor)

    def transposed(grad: Any) -> Any:
        # Vectors get back the axes that the product dropped.
        weights = other
        if len(b.shape) == 1:
            grad, weights = grad[..., None], other[:, None] if on_left else other
        if len(a.shape) == 1:
            grad, weights = grad[..., None, :], weights if on_left else other[None]
        found = times(grad, weights.mT)
        if len(shape) == 1 and not on_left:
            found = found[..., 0]
        return found.sum_to_size(shape).to(dtype)

    return linear_map(times, transposed, tensor)
