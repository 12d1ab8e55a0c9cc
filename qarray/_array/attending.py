"""`attention`."""

from __future__ import annotations

from typing import Any, overload

from numpy.typing import ArrayLike

from .. import backends
from .._common import Floats
from .._float_mode import keeps_subnormals
from .._ops import attention as operation
from .._ops.inputs import is_torch_tensor, real_array
from .._ops.operand import Quantized
from .growing import GrowingArray
from .quantized import QuantizedArray
from .torch_tensors import Tensor, as_tensor, check_no_gradient


@overload
def attention(
    query: Tensor, keys: Any, values: Any, *, scale: float | None = ..., mask: Any = ...,
    causal: bool = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    query: ArrayLike, keys: ArrayLike, values: ArrayLike, *, scale: float | None = ...,
    mask: Any = ..., causal: bool = ...,
) -> Floats: ...  # fmt: skip
def attention(
    query: Any,
    keys: Any,
    values: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
) -> Any:
    """``softmax(scale * query @ keys.mT + mask) @ values``, straight from a quantized cache.

    Keys and values are read once for all the heads that share them, and the scores are never
    stored whole. A query that sees nothing gives zeros, and scores of any size give finite results.

    Parameters
    ----------
    query
        Dense, ``[..., heads, queries, width]``. A torch tensor gives a tensor, with no gradient.
    keys, values
        Quantized or dense, ``[..., kv_heads, length, width]``, where `kv_heads` divides `heads`,
        and neighbouring heads share. Values may have a width of their own. The leading axes
        broadcast. Arrays that are packed along the width, of up to 2048, take the fastest kernel.
    scale
        By default 1/√width.
    mask
        Boolean, where True attends, or floats to add to the scores. It broadcasts to
        ``[..., heads, queries, length]``.
    causal
        Whether each query sees one key fewer than the next, and the last sees every key.

    Returns
    -------
    Float32, ``[..., heads, queries, width]``. Underflow aside, each output is within
    ``2**-23 * ((width + 8) * S + length + 32) * V`` of exact attention over the float32 values.
    Among the keys that the query sees, S is the greatest ``|scale| * Σ|q||k| + |mask|``, and V the
    greatest magnitude in that column of the values.

    Examples
    --------
    >>> import qarray as qa
    >>> cache = qa.quantize([[[1.0, -8.0], [2.0, 4.0]]], "q4_0")
    >>> attention([[[0.0, 0.0], [0.0, 0.0]]], cache, cache, causal=True)
    array([[[ 1. , -8. ],
            [ 1.5, -2. ]]], dtype=float32)
    """
    if not is_torch_tensor(query):
        return _attention(query, keys, values, scale, mask, causal)
    for tensor in filter(is_torch_tensor, (query, keys, values, mask)):
        check_no_gradient(tensor)
    if not query.is_cuda:
        return as_tensor(_attention(query, keys, values, scale, mask, causal), query)
    with backends.torch_bridge().on_stream_of(query, hands_back=False):
        return as_tensor(_attention(query, keys, values, scale, mask, causal), query)


@keeps_subnormals
def _attention(query: Any, keys: Any, values: Any, scale: Any, mask: Any, causal: Any) -> Any:
    if isinstance(query, Quantized):
        raise TypeError("query is quantized, but must be dense; pass query.dequantize()")
    if causal not in (True, False):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    mask = None if mask is None else real_array(mask, "mask")
    stacks = _stack(keys, "keys"), _stack(values, "values")
    return operation.attention(real_array(query, "query"), *stacks, scale, mask, bool(causal))


def _stack(array: Any, argument: str) -> Any:
    if isinstance(array, QuantizedArray):
        return array._operand
    if isinstance(array, Quantized | GrowingArray):
        plain = "array" if isinstance(array, GrowingArray) else "unshuffle()"
        raise TypeError(f"{argument} is a {type(array).__name__}; pass {argument}.{plain}")
    return real_array(array, argument)
