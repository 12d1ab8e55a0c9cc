"""The operations that a back end provides.

The front end validates, batches and allocates. A back end is never given an empty array to
quantize, dequantize or multiply, and never raises for bad values.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .._common import Array, DType, Shape
from .._parts import Parts
from .._scheme.rules import Rule


class Shuffled:
    """`[N, K]` weights in the layout of the back end that made them, which subclasses this."""

    backend: Backend
    shape: Shape
    dtype: DType
    nbytes: int
    shortcuts: dict[Any, Any] | None = None  # see `Shortcuts`


class Shortcuts:
    """A host back end that can repeat a call, once the front end has validated one like it.

    Matmul flushes the interpreter from the caches, so the Python around a small product can cost
    as much as the product. A shortcut skips the layers between the public function and the kernel.
    """

    @abstractmethod
    def quantizer_for(
        self, x: Array, like: Parts, rule: Rule
    ) -> Callable[[Array], tuple[Parts, int]] | None:
        """Parts such as `like`, and their flags, for any matrix of `x`'s layout and type."""

    @abstractmethod
    def multiplier_for(
        self, a: Array | Parts, b: Parts | Shuffled, dtype: DType
    ) -> Callable[[Any], Array] | None:
        """A new `a @ b.T` for any `a` of this one's geometry and type. It keeps `b`'s arrays."""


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

    def quantize(
        self, x: Array, out: Parts, rule: Rule, check: bool, importance: Array | None
    ) -> int:
        """Fill `out`, bar what `rule` says it holds already, and return the `_rules` flags.

        `x` has `out`'s shape, any strides and any real dtype, and counts as its float32 copy.
        `out` is C-contiguous with the packed axis last. Without `check` the flags are not read.
        `importance` weights a search. It is float32 of `x`'s shape, often broadcast, in (0, 1].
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
