"""The operations that a back end provides.

The front end validates, batches and allocates. A back end is never given an empty array to
quantize, dequantize or multiply, and never raises for bad values.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._common import Array, DType, Shape
from .._parts import Parts
from .._rules import Rule


class Shuffled:
    """`[N, K]` weights in the layout of the back end that made them, which subclasses this."""

    backend: Backend
    shape: Shape
    dtype: DType
    nbytes: int


class Backend(Protocol):
    """One device's arrays and kernels."""

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""

    @property
    def xp(self) -> Any:
        """The array module: NumPy or CuPy."""

    def active(self) -> AbstractContextManager[Any]:
        """A context in which `xp` allocates and computes on this device."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """A new C-contiguous array."""

    def from_host(self, array: Array) -> Array:
        """A NumPy array on this device. C order is kept, and the CPU does not copy."""

    def to_host(self, array: Array) -> Array:
        """The inverse of `from_host`."""

    def protect(self, array: Array) -> Array:
        """A stored array, in a form through which a user cannot change it."""

    def codes(self, parts: Parts) -> Array:
        """One code per byte, in the element's code type. The packed axis is last."""

    def widen(self, bits: Array, parts: Parts) -> Array:
        """Float32 values of an array of bit patterns in `parts`' scale type."""

    def quantize(self, x: Array, out: Parts, rule: Rule, check: bool) -> int:
        """Fill `out`, bar what `rule` says it holds already, and return the `_rules` flags.

        `x` has `out`'s shape, any strides and any real dtype, and counts as its float32 copy.
        `out` is C-contiguous with the packed axis last. Without `check` the flags are not read.
        """

    def dequantize(self, parts: Parts, out: Array) -> None:
        """Decode into float16, bfloat16, float32 or float64 of any strides. Packed axis last."""

    def matmul(self, a: Array | Parts, b: Parts | Shuffled, out: Array) -> None:
        """`out[M, N] = a[M, K] @ b[N, K].T`, summed in float32 or exactly.

        Parts are packed along either axis. A dense `a` has any strides and a real dtype that
        float32 holds. `out` is float16, bfloat16 or float32, has any strides and overlaps nothing.
        """

    def preshuffle(self, parts: Parts) -> Shuffled:
        """Lay out 2-D parts, which may be empty or packed along either axis, for `matmul`."""

    def unshuffle(self, shuffled: Shuffled) -> Parts:
        """The exact inverse of `preshuffle`."""
