"""NumPy's protocols: which functions keep the codes, reach the kernels, decode or raise."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .. import backends
from .._ops.inputs import check_same_device, is_torch_tensor, real_array
from .._ops.matmul import Quantized, matmul
from . import structure
from .quantized import IMMUTABLE, QuantizedArray
from .torch_tensors import as_tensor


def _unsupported(name: str) -> TypeError:
    return TypeError(f"numpy.{name} does not take quantized arrays; call dequantize() first")


def _on_decoded(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call `function` on dense values. On a GPU, NumPy hands the call on to CuPy."""
    out = options.get("out")
    outs = out if isinstance(out, tuple) else (out,)
    if any(isinstance(array, Quantized) for array in outs):
        raise TypeError(IMMUTABLE)
    values = (*args, *options.values(), *outs)
    if any(isinstance(v, Quantized) and not isinstance(v, QuantizedArray) for v in values):
        raise TypeError("a PreshuffledMatrix only multiplies; call unshuffle().dequantize()")
    backend = next(value._backend for value in values if isinstance(value, QuantizedArray))

    def dense(value: Any) -> Any:
        if is_torch_tensor(value):
            value = real_array(value, "the tensor")
        elif isinstance(value, QuantizedArray):
            value = value.dequantize()
        if isinstance(value, np.ndarray) or backends.is_device_array(value):
            check_same_device(backend, backends.for_array(value), "the operands")
        return value

    with backend.active():
        result = function(*map(dense, args), **{key: dense(v) for key, v in options.items()})
    tensor = next(filter(is_torch_tensor, args), None)
    return as_tensor(result, tensor) if tensor is not None and out is None else result


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if ufunc is np.matmul:
        if method != "__call__" or not options.keys() <= {"dtype", "out"}:
            raise _unsupported(f"matmul with {', '.join(options) or method}")
        out = options.get("out", [None])[0]
        if isinstance(out, Quantized):
            raise TypeError(IMMUTABLE)
        return matmul(*inputs, dtype=options.get("dtype"), out=out)
    if method == "at" and isinstance(inputs[0], Quantized):
        raise TypeError(IMMUTABLE)
    return _on_decoded(getattr(ufunc, method), inputs, options)


def _operand(value: Any, argument: str) -> Any:
    return value if isinstance(value, Quantized) else real_array(value, argument)


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    left, right = _operand(a, "a"), _operand(b, "b")
    if not left.shape or not right.shape:
        return np.multiply(left, right, out=out)
    if len(right.shape) <= 2 or len(left.shape) == 1:
        return matmul(left, right, out=out)
    if out is not None:
        raise TypeError("numpy.dot of quantized batches does not take out=; leave it out")
    return _tensordot(left, right, (-1, -2))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _operand(a, "a"), _operand(b, "b")
    if not all(hasattr(operand, "reshape") for operand in (a, b)):
        raise TypeError("a PreshuffledMatrix only multiplies; use @, or call unshuffle()")
    if not np.iterable(axes):
        if axes < 0:
            raise ValueError(f"axes={axes} must be 0 or more, or a pair of lists of axes")
        axes = range(-axes, 0), range(axes)
    in_a, in_b = (normalize_axis_tuple(n, x.ndim) for n, x in zip(axes, (a, b), strict=True))
    if [a.shape[i] for i in in_a] != [b.shape[i] for i in in_b]:
        raise ValueError(f"axes {in_a} of shape {a.shape} do not match {in_b} of shape {b.shape}")
    # Summing in the quantized operand's own order keeps its blocks and words whole.
    leads = isinstance(b, QuantizedArray)
    pairs = sorted(zip(in_a, in_b, strict=True), key=lambda pair: pair[leads])

    def as_matrix(x: Any, summed: list[int]) -> tuple[Any, list[int]]:
        kept = [i for i in range(x.ndim) if i not in summed]
        sizes = [x.shape[i] for i in kept]
        depth = math.prod(x.shape[i] for i in summed)
        return x.transpose([*kept, *summed]).reshape(math.prod(sizes), depth), sizes

    left, rows = as_matrix(a, [pair[0] for pair in pairs])
    right, columns = as_matrix(b, [pair[1] for pair in pairs])
    return matmul(left, right.T).reshape([*rows, *columns])


def _result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(
        *(x.dtype if isinstance(x, QuantizedArray) else x for x in arrays_and_dtypes)
    )


_STRUCTURAL = (
    "array_split concatenate expand_dims flip hstack moveaxis ravel reshape split squeeze stack "
    "swapaxes take transpose vstack"
)
_REDUCTIONS = (
    "all allclose amax amin any argmax argmin array_equal average count_nonzero cumprod cumsum max "
    "mean median min nanmax nanmean nanmin nanstd nansum nanvar percentile prod ptp quantile std "
    "sum var"
)
HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(structure, name) for name in _STRUCTURAL.split()},
    np.matrix_transpose: lambda x: x.mT,
    np.copy: lambda a: a.copy(),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.result_type: _result_type,
    np.astype: lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.dot: _dot,
    np.tensordot: _tensordot,
}
DECODING = {np.linalg.norm, *(getattr(np, name) for name in _REDUCTIONS.split())}
_signature = cache(inspect.signature)


def array_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in DECODING:
        # An `out` passed by position must be seen too, or a decoded copy would be written to.
        named = _signature(function).bind(*args, **kwargs).arguments
        if isinstance(named.get("out"), Quantized):
            raise TypeError(IMMUTABLE)
        return _on_decoded(function, args, kwargs)
    if function not in HANDLERS:
        raise _unsupported(function.__name__)
    try:
        _signature(HANDLERS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise _unsupported(f"{function.__name__} with these arguments ({error})") from None
    return HANDLERS[function](*args, **kwargs)
