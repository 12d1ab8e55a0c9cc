"""`QuantizedArray`: a thin, immutable face on `Parts`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from . import backends
from ._blocks import check_axis, describe_block, resolve_block
from ._common import Array, DType, Shape
from ._inputs import check_out, output_dtype
from ._matmul import Quantized
from ._panels import decode, decode_into
from ._parts import Parts
from ._scheme import Scheme, scheme_name
from .backends.protocol import Backend


class QuantizedArray(Quantized):
    """An immutable array of packed codes, inner (block) scales and an optional global scale.

    Each value is ``(T[code] - zero_point) * (scale * global_scale) + offset``, rounded to float32
    at each step. Make one with `quantize`, `from_codes` or `from_words`.
    """

    __slots__ = ()
    _operand: Parts

    def __init__(self, parts: Parts) -> None:
        if not isinstance(parts, Parts):
            raise TypeError("make a QuantizedArray with quantize(), from_codes() or from_words()")
        self._operand = parts

    @property
    def _backend(self) -> Backend:
        return backends.for_array(self._operand.words)

    @property
    def shape(self) -> Shape:
        return self._operand.shape

    @property
    def ndim(self) -> int:
        return self._operand.ndim

    @property
    def size(self) -> int:
        return self._operand.size

    @property
    def dtype(self) -> DType:
        """What `dequantize` returns by default."""
        return self._operand.dtype

    @property
    def nbytes(self) -> int:
        """The bytes really stored: words, scales, zero points or offsets, and the global scale."""
        return self._operand.nbytes

    @property
    def bits_per_value(self) -> float:
        """Stored bits over values, or NaN for an empty array."""
        return 8 * self.nbytes / self.size if self.size else math.nan

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def scheme(self) -> Scheme:
        """The format. Its `block` follows the array through transposing and slicing."""
        parts = self._operand
        if resolve_block(parts.scheme.block, parts.shape, parts.axis) == parts.block_shape:
            return parts.scheme
        return dataclasses.replace(
            parts.scheme, block=describe_block(parts.block_shape, parts.axis)
        )

    @property
    def axis(self) -> int:
        """The packed axis, counted from the front."""
        return self._operand.axis

    @property
    def block_shape(self) -> Shape:
        """A block's size along each axis."""
        return self._operand.block_shape

    @property
    def words(self) -> Array:
        """The packed uint32 words: `shape`, with the packed axis counted in words."""
        return self._backend.protect(self._operand.words)

    @property
    def scale_bits(self) -> Array:
        """The inner scales as the stored unsigned integers, one per block."""
        return self._backend.protect(self._operand.scale_bits)

    @property
    def scales(self) -> Array:
        """The inner scales as float32, one per block."""
        return self._widened(self._operand.scale_bits)

    @property
    def global_scale(self) -> Any:
        """The float32 global scale of a two-level scheme, or None."""
        stored = self._operand.global_scale
        return None if stored is None else self._backend.protect(stored)[()]

    @property
    def zero_points(self) -> Array | None:
        """One int8 or uint8 per block, or None."""
        if self._operand.scheme.affine != "zero_point":
            return None
        return self._backend.protect(self._operand.affine)

    @property
    def offsets(self) -> Array | None:
        """One float32 per block, or None."""
        if self._operand.scheme.affine != "offset":
            return None
        return self._widened(self._operand.affine)

    def _widened(self, bits: Array) -> Array:
        # Protected although it is a copy, so that assigning to it fails instead of doing nothing.
        return self._backend.protect(self._backend.widen(bits, self._operand))

    def codes(self) -> Array:
        """One code per byte: int8 for signed integers, uint8 bit patterns otherwise."""
        codes = self._backend.codes(self._operand.lines())
        return self._backend.xp.moveaxis(codes, -1, self.axis) if self.ndim else codes.reshape(())

    def dequantize(self, *, dtype: Any = None, out: Array | None = None) -> Array:
        """The dense values. See `qarray.dequantize`."""
        parts, backend = self._operand, self._backend
        if out is None:
            return decode(backend, parts, parts.dtype if dtype is None else output_dtype(dtype))
        decode_into(backend, parts, check_out(out, parts.shape, dtype, backend))
        return out

    def to_device(self, device: str) -> QuantizedArray:
        """This array on `device`, with the same bits."""
        source, target = self._backend, backends.for_device(device)
        if source.device == target.device:
            return self
        moved = self._operand.lines().converted(
            lambda array: target.from_host(np.asarray(source.to_host(array), order="C"))
        )
        return QuantizedArray(moved.from_lines(self.ndim, self.axis))

    @property
    def T(self) -> QuantizedArray:
        """A view with the axes reversed."""
        parts = self._operand
        return QuantizedArray(parts.swapped) if len(parts.shape) == 2 else self.transpose()

    @property
    def mT(self) -> QuantizedArray:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT needs 2 or more dimensions, but the shape is {self.shape}")
        return QuantizedArray(self._operand.swapped)

    def transpose(self, *axes: Any) -> QuantizedArray:
        """A view with the axes permuted, as `numpy.ndarray.transpose` does it."""
        if not axes or (len(axes) == 1 and axes[0] is None):
            axes = tuple(reversed(range(self.ndim)))
        elif len(axes) == 1 and np.iterable(axes[0]):
            axes = tuple(axes[0])
        order = [check_axis(axis, self.ndim, "axes") for axis in axes]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes={axes} must name each axis of shape {self.shape} once")
        return QuantizedArray(self._operand.transpose(order))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.device != "cpu":
            raise TypeError(f"this array is on {self.device}; call to_device('cpu') first")
        if copy is False:
            raise ValueError("a QuantizedArray cannot be decoded without a copy; drop copy=False")
        return np.asarray(self.dequantize(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        from ._numpy_dispatch import array_ufunc

        return array_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from ._numpy_dispatch import array_function

        return array_function(function, args, kwargs)

    def __repr__(self) -> str:
        return (
            f"QuantizedArray(shape={self.shape}, scheme={scheme_name(self.scheme)}, "
            f"axis={self.axis}, dtype={self.dtype}, device={self.device})"
        )


def dequantize(q: QuantizedArray, *, dtype: Any = None, out: Array | None = None) -> Array:
    """Decode `q` in float32, and round once to the output type.

    Parameters
    ----------
    q
        The array to decode.
    dtype
        float16, bfloat16, float32 or float64. By default `out`'s, or else `q.dtype`.
    out
        An array of `q`'s shape and device to write into and return.

    Examples
    --------
    >>> import qarray as qa
    >>> qa.dequantize(qa.quantize([0.4, -8.0, 2.6], "q4_0"))
    array([ 0., -8.,  3.], dtype=float32)
    """
    if not isinstance(q, QuantizedArray):
        advice = "call unshuffle() first" if isinstance(q, Quantized) else "see quantize()"
        raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}; {advice}")
    return q.dequantize(dtype=dtype, out=out)
