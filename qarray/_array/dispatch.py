"""NumPy's protocols: which functions keep the codes, reach the kernels, decode or raise."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._ops.inputs import is_torch_tensor
from .._ops.operand import Quantized
from . import structure
from .decoding import IMMUTABLE, accumulated, on_decoded
from .products import dot, matmul, tensordot
from .torch_tensors import as_tensor


class Dispatching(Quantized):
    """`@`, which answers a torch tensor with a tensor, and NumPy's ufuncs."""

    __slots__ = ()
    __array_priority__ = 1000.0  # above CuPy's, so that its operators defer to ours

    def __matmul__(self, other: Any) -> Any:
        result = matmul(self, other)
        if isinstance(other, Quantized) or not is_torch_tensor(other):
            return result
        return as_tensor(result, other)

    def __rmatmul__(self, other: Any) -> Any:
        result = matmul(other, self)
        return as_tensor(result, other) if is_torch_tensor(other) else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul:
            if method == "__call__" and not options:  # `ndarray @ q`
                return matmul(*inputs)
            if method != "__call__" or not options.keys() <= {"dtype", "out"}:
                raise _unsupported(f"matmul with {', '.join(options) or method}")
            out = options.get("out", [None])[0]
            if isinstance(out, Quantized):
                raise TypeError(IMMUTABLE)
            return matmul(*inputs, dtype=options.get("dtype"), out=out)
        if method == "at" and isinstance(inputs[0], Quantized):
            raise TypeError(IMMUTABLE)
        if method in ("reduce", "accumulate", "reduceat") and "ff->f" in ufunc.types:
            return accumulated(getattr(ufunc, method), inputs, options)
        return on_decoded(getattr(ufunc, method), inputs, options, options.get("dtype"))


def _unsupported(name: str) -> TypeError:
    return TypeError(f"numpy.{name} does not take quantized arrays; call dequantize() first")


def _result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(
        *(x._operand.dtype if isinstance(x, Quantized) else x for x in arrays_and_dtypes)
    )


_STRUCTURAL = (
    "array_split concatenate expand_dims flip hstack moveaxis ravel reshape split squeeze stack "
    "swapaxes take transpose vstack"
)
_SELECTIONS = (
    "all allclose amax amin any argmax argmin array_equal count_nonzero max min nanmax nanmin"
)
_ACCUMULATIONS = (
    "average cumprod cumsum mean median nanmean nanstd nansum nanvar percentile prod ptp quantile "
    "std sum var"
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
    np.linalg.matmul: lambda x1, x2: matmul(x1, x2),
    np.dot: dot,
    np.tensordot: tensordot,
}
ACCUMULATING = {np.linalg.norm, *(getattr(np, name) for name in _ACCUMULATIONS.split())}
DECODING = ACCUMULATING | {getattr(np, name) for name in _SELECTIONS.split()}
_signature = cache(inspect.signature)


def array_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in DECODING:
        # An `out` passed by position must be seen too, or a decoded copy would be written to.
        named = _signature(function).bind(*args, **kwargs).arguments
        if isinstance(named.get("out"), Quantized):
            raise TypeError(IMMUTABLE)
        if function not in ACCUMULATING:
            return on_decoded(function, args, kwargs)
        array = named.pop(next(iter(named)))
        return accumulated(function, (array,), named)
    if function not in HANDLERS:
        raise _unsupported(function.__name__)
    try:
        _signature(HANDLERS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise _unsupported(f"{function.__name__} with these arguments ({error})") from None
    return HANDLERS[function](*args, **kwargs)
