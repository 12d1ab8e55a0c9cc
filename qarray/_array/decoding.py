"""NumPy's functions on decoded values. On a GPU, NumPy hands each call on to CuPy."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import backends
from .._common import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType
from .._ops.inputs import check_same_device, is_torch_tensor, real_array
from .._ops.operand import Quantized, backend_of, parts_of
from .torch_tensors import as_tensor

IMMUTABLE = (
    "a QuantizedArray is immutable, since new values would need new scales; "
    "change the result of dequantize(), and quantize that"
)
ONLY_MULTIPLIES = "a PreshuffledMatrix only multiplies; call unshuffle().dequantize()"
_NARROW = (FLOAT16, BFLOAT16)
_NORMS = np.linalg.norm, np.linalg.vector_norm, np.linalg.matrix_norm
_WIDER_FOR_BFLOAT16 = {
    **dict.fromkeys(_NORMS, FLOAT64),
    np.percentile: FLOAT32,
    np.quantile: FLOAT32,
}
_ACCUMULATIONS = (
    "average cumprod cumsum cumulative_prod cumulative_sum mean median nancumprod nancumsum "
    "nanmean nanmedian nanpercentile nanprod nanquantile nanstd nansum nanvar percentile prod ptp "
    "quantile std sum trace var"
)
ACCUMULATING = {*_NORMS, *(getattr(np, n) for n in _ACCUMULATIONS.split() if hasattr(np, n))}
_NESTS = list, tuple, deque


def decoding_type(wanted: Any, default: DType) -> DType:
    """The type to decode to on the way to `wanted`, so that nothing is rounded twice."""
    wanted = np.dtype(wanted).newbyteorder("=")
    if wanted in (*_NARROW, FLOAT64):
        return wanted
    return FLOAT32 if wanted.kind in "fc" and wanted.itemsize >= 4 else default


def _quantized_in(values: Any) -> Iterator[Quantized]:
    for value in values:
        if isinstance(value, Quantized):
            yield value
        elif isinstance(value, _NESTS):
            yield from _quantized_in(value)


def on_decoded(
    function: Any, args: tuple[Any, ...], options: dict[str, Any], wanted: Any = None
) -> Any:
    """Call `function` with each quantized array decoded, in lists too, for any `wanted` type."""
    out = options.get("out")
    outs = out if isinstance(out, tuple) else (out,)
    if any(isinstance(array, Quantized) for array in outs):
        raise TypeError(IMMUTABLE)
    quantized = list(_quantized_in((*args, *options.values())))
    if not quantized:  # as with `like=`. Dispatching again could come straight back here
        return getattr(function, "_implementation", function)(*args, **options)
    if not all(map(parts_of, quantized)):
        raise TypeError(ONLY_MULTIPLIES)
    backend = backend_of(quantized[0]._operand)

    def dense(value: Any) -> Any:
        if isinstance(value, _NESTS) and any(True for _ in _quantized_in(value)):
            return (tuple if isinstance(value, tuple) else list)(map(dense, value))
        if is_torch_tensor(value):
            value = real_array(value, "the tensor")
        elif parts_of(value):
            dtype = value.dtype if wanted is None else decoding_type(wanted, value.dtype)
            value = value.dequantize(dtype=dtype)
        if isinstance(value, np.ndarray) or backends.is_device_array(value):
            check_same_device(backend, backends.for_array(value), "the operands")
        return value

    with backend.active():
        result = function(*map(dense, args), **{key: dense(v) for key, v in options.items()})
    tensor = next(filter(is_torch_tensor, args), None)
    is_array = isinstance(result, np.ndarray | np.generic | tuple)
    return as_tensor(result, tensor) if tensor is not None and out is None and is_array else result


def accumulated(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A reduction or scan of `args[0]`, in float32 or wider and rounded once to NumPy's type."""
    out, asked = options.get("out"), options.get("dtype")
    out = out[0] if isinstance(out, tuple) else out
    if isinstance(out, Quantized):
        raise TypeError(IMMUTABLE)
    final = getattr(args[0], "dtype", None)
    if asked is not None or out is not None:
        final = getattr(out, "dtype", None) if asked is None else np.dtype(asked)
    elif final == BFLOAT16 and function in _WIDER_FOR_BFLOAT16:
        final = _WIDER_FOR_BFLOAT16[function]
    elif (weights := options.get("weights")) is not None and final in _NARROW:
        weights = weights if hasattr(weights, "dtype") else np.asarray(weights)
        final = final if weights.dtype == final else FLOAT32
    if not parts_of(args[0]) or final not in _NARROW:
        return on_decoded(function, args, options, final if parts_of(args[0]) else None)

    def rounded(*dense: Any, **named: Any) -> Any:
        result = function(*dense, **named)
        if out is None:
            return _narrowed(result, final)
        if result.shape != out.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
        out[...] = result
        return out

    rest = {key: value for key, value in options.items() if key not in ("dtype", "out")}
    return on_decoded(rounded, args, rest, FLOAT32)


def _narrowed(result: Any, dtype: DType) -> Array:
    if isinstance(result, tuple):
        return tuple(_narrowed(item, dtype) for item in result)
    return result.astype(dtype) if result.dtype == FLOAT32 else result
