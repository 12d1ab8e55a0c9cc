"""NumPy in one rule: structure stays quantized, products use the packed words, the rest decodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from .. import backends
from .._common import Floats
from .._ops.inputs import is_torch_tensor
from .._ops.matmul import repeat_on_gpu
from .._ops.operand import Quantized, parts_of
from . import contractions, structure
from .decoding import ACCUMULATING, IMMUTABLE, accumulated, is_arithmetic, on_decoded
from .products import matmul, with_tensor
from .reductions import IN_PIECES, in_pieces
from .torch_tensors import Tensor, as_tensor


class Dispatching(Quantized):
    """Products as Python, torch and SciPy ask for them, and NumPy's ufuncs."""

    __slots__ = ()
    __array_priority__ = 1000.0  # above CuPy's, so that its operators defer to ours

    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> Floats: ...
    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Quantized) or not is_torch_tensor(other):
            return matmul(self, other)
        return with_tensor(self, other)

    @overload
    def __rmatmul__(self, other: Tensor) -> Tensor: ...
    @overload
    def __rmatmul__(self, other: ArrayLike) -> Floats: ...
    def __rmatmul__(self, other: Any) -> Any:
        return with_tensor(other, self) if is_torch_tensor(other) else matmul(other, self)

    def matvec(self, x: ArrayLike) -> Floats:
        """``self @ x``. With `rmatvec`, it makes a matrix a linear operator to SciPy."""
        return matmul(self, x)

    def rmatvec(self, x: ArrayLike) -> Floats:
        """``self.mT @ x``."""
        return matmul(self.mT, x)  # type: ignore[attr-defined]

    rmatmat = rmatvec

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        handler = _TORCH_PRODUCTS.get(getattr(function, "__name__", ""))
        return _attempt(handler, args, kwargs or {}) if handler else NotImplemented

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not options:  # `ndarray @ q`
            a, b = inputs
            if type(a) in backends.device_types and (repeat := repeat_on_gpu(a, self._operand)):
                return repeat(a, self._operand, None)
            return matmul(a, b)
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(array, Quantized) for array in written):
            raise TypeError(IMMUTABLE)
        named = {**options, "out": written[0]} if "out" in options else options
        result = NotImplemented
        if method == "__call__" and ufunc in _PRODUCT_UFUNCS:
            result = _attempt(_PRODUCT_UFUNCS[ufunc], inputs, named)
        elif method == "reduce" and ufunc in _REDUCING_UFUNCS:
            result = in_pieces(_REDUCING_UFUNCS[ufunc], inputs[0], {"axis": 0, **named})
        if result is not NotImplemented:
            return result
        if method in ("reduce", "accumulate", "reduceat") and "ff->f" in ufunc.types:
            return accumulated(getattr(ufunc, method), inputs, options)
        computes = is_arithmetic(ufunc) and "signature" not in options
        return on_decoded(getattr(ufunc, method), inputs, options, options.get("dtype"), computes)


def _torch_matmul(input: Any, other: Any) -> Any:
    if isinstance(input, Quantized) and isinstance(other, Quantized):
        return as_tensor(matmul(input, other))
    return with_tensor(input, other)


def _torch_linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = _torch_matmul(input, weight.mT if len(weight.shape) > 1 else weight)
    return product if bias is None else product + bias


_TORCH_PRODUCTS: dict[str, Any] = dict.fromkeys(["matmul", "mm", "mv", "bmm"], _torch_matmul)
_TORCH_PRODUCTS["linear"] = _torch_linear


def _result_type(*arrays_and_dtypes: Any) -> Any:
    return np.result_type(
        *(x._operand.dtype if isinstance(x, Quantized) else x for x in arrays_and_dtypes)
    )


def _on_words(function: Any) -> Callable[..., Any]:
    """For questions about memory, which decoded copies would always answer with no."""
    return lambda *args, **options: function(
        *(parts.words if (parts := parts_of(x)) else x for x in args), **options
    )


_STRUCTURAL = (
    "array_split broadcast_to concatenate expand_dims flip hstack moveaxis ravel repeat reshape "
    "roll split squeeze stack swapaxes take tile transpose vstack"
)
# A handler that lacks one of the call's arguments, or returns NotImplemented, leaves it to decode.
HANDLERS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(structure, name) for name in _STRUCTURAL.split()},
    **dict.fromkeys([np.matrix_transpose, np.linalg.matrix_transpose], lambda x: x.mT),
    np.fliplr: lambda m: structure.flip(m, 1),
    np.flipud: lambda m: structure.flip(m, 0),
    np.copy: lambda a, order="K", subok=False: a.copy(),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: np.size(np.broadcast_to(0, a.shape), axis),
    np.result_type: _result_type,
    np.shares_memory: _on_words(np.shares_memory),
    np.may_share_memory: _on_words(np.may_share_memory),
    np.astype: lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.linalg.matmul: lambda x1, x2: matmul(x1, x2),
    np.dot: contractions.dot,
    **dict.fromkeys([np.tensordot, np.linalg.tensordot], contractions.tensordot),
    np.einsum: contractions.einsum,
    np.inner: contractions.inner,
    np.vdot: contractions.vdot,
    np.linalg.vecdot: contractions.vecdot,
}
_PRODUCT_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.matmul: lambda a, b, dtype=None, out=None: matmul(a, b, dtype=dtype, out=out),
    **{
        getattr(np, name): getattr(contractions, name)
        for name in ("vecdot", "matvec", "vecmat")
        if hasattr(np, name)  # the last two came with NumPy 2.2
    },
}
_REDUCING_UFUNCS: dict[Any, Any] = {np.add: np.sum, np.maximum: np.max, np.minimum: np.min}
# Each writes into its first argument, which has this name.
_WRITERS = {
    np.copyto: "dst", np.fill_diagonal: "a", np.place: "arr", np.put: "a",
    np.put_along_axis: "arr", np.putmask: "a",
}  # fmt: skip
_signature = cache(inspect.signature)


def _attempt(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        _signature(handler).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return handler(*args, **kwargs)


@cache
def _positional_names(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # before NumPy 2.4, functions written in C have no signature
        return ["a", "b", "out"] if function in (np.dot, np.concatenate) else []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def array_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = dict(zip(_positional_names(function), args, strict=False), **kwargs)
    # A write into a decoded copy would be lost without a word.
    written = named.get("out")
    if function in _WRITERS:
        written = args[0] if args else kwargs.get(_WRITERS[function])
    elif function is np.nan_to_num and not named.get("copy", True):
        written = named["x"]
    if isinstance(written, Quantized):
        raise TypeError(IMMUTABLE)

    result = NotImplemented
    if function in HANDLERS:
        result = _attempt(HANDLERS[function], args, kwargs)
    elif function in IN_PIECES or function in ACCUMULATING:
        array = named.pop(_positional_names(function)[0])
        if function in IN_PIECES:
            result = in_pieces(function, array, named)
        if result is NotImplemented and function in ACCUMULATING:
            return accumulated(function, (array,), named)
    if result is NotImplemented:
        return on_decoded(function, args, kwargs, named.get("dtype"), is_arithmetic(function))
    return result
