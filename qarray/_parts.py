"""`Parts`: the stored pieces of a quantized array, and the views that need no kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ._common import Array, DType, Shape, ceil_div
from ._packing import word_count
from ._scheme import Scheme


@dataclass(slots=True, eq=False)
class Parts:
    """Words and scales on one device. Nothing changes them once an array is built on them.

    Invariants:

    - `words` is uint32 and has `shape` with the packed `axis` counted in words. Its stride along
      that axis is one word, and each line's padding bits are zero.
    - `scale_bits` has the grid's shape, `ceil(shape / block_shape)`, the scale type's storage
      and a stride of one item along `axis`.
    - `affine` holds zero points (the element's code type) or offset bits (the scale type's
      storage), laid out like `scale_bits`, exactly when the scheme is affine.
    - `global_scale` is a 0-d float32 array exactly when the scheme has two levels.
    - `block_shape` is the geometry, and may exceed `shape`. `scheme.block` is only where it
      came from, and goes stale under transposing and slicing.
    - A 0-d array has one word, `axis` 0 and 0-d grids.

    Strides along the other axes are free.
    """

    scheme: Scheme
    shape: Shape
    axis: int
    block_shape: Shape
    dtype: DType
    words: Array
    scale_bits: Array
    affine: Array | None = None
    global_scale: Array | None = None
    shortcuts: dict[Any, Any] | None = field(default=None, init=False, repr=False)  # for matmul
    _swapped: Parts | None = field(default=None, init=False, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        stored = (self.words, self.scale_bits, self.affine, self.global_scale)
        return sum(array.nbytes for array in stored if array is not None)

    def rearranged(
        self,
        shape: Shape,
        axis: int,
        block_shape: Shape,
        words: Array,
        grid: Callable[[Array], Array],
    ) -> Parts:
        """Parts with new geometry and words, and `grid` applied to each per-block array."""
        affine = None if self.affine is None else grid(self.affine)
        return Parts(
            self.scheme, shape, axis, block_shape, self.dtype,
            words, grid(self.scale_bits), affine, self.global_scale,
        )  # fmt: skip

    def converted(self, convert: Callable[[Array], Array]) -> Parts:
        """Parts with `convert`, such as a move or a copy, applied to each stored array."""
        stored = ("words", "scale_bits", "affine", "global_scale")
        arrays = {name: getattr(self, name) for name in stored}
        return replace(self, **{name: convert(a) for name, a in arrays.items() if a is not None})

    def transpose(self, axes: Sequence[int]) -> Parts:
        """A view. `axes` is a permutation of `range(ndim)`."""
        if self.ndim < 2:
            return self
        return self.rearranged(
            tuple([self.shape[i] for i in axes]),
            axes.index(self.axis),
            tuple([self.block_shape[i] for i in axes]),
            self.words.transpose(axes),
            lambda grid: grid.transpose(axes),
        )

    @property
    def swapped(self) -> Parts:
        """A view with the last two axes exchanged, kept because every `x @ w.T` asks for it."""
        if self._swapped is None:
            self._swapped = self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))
        return self._swapped

    def lines(self) -> Parts:
        """A view of rank 1 or more with the packed axis last, as back ends take it."""
        if not self.shape:
            return self.rearranged((1,), 0, (1,), self.words, lambda grid: grid.reshape(1))
        if self.axis == len(self.shape) - 1:
            return self
        return self.transpose(axis_last(self.ndim, self.axis))

    def from_lines(self, ndim: int, axis: int) -> Parts:
        """The inverse of `lines`, for an array of `ndim` dimensions packed along `axis`."""
        if ndim == 0:
            return self.rearranged((), 0, (), self.words, lambda grid: grid.reshape(()))
        if axis == ndim - 1:
            return self
        return self.transpose((*range(axis), ndim - 1, *range(axis, ndim - 1)))

    def insert_axis(self, axis: int) -> Parts:
        """A view with a new axis of length 1, for rank 1 or more."""
        index = (*[slice(None)] * axis, None)
        return self.rearranged(
            (*self.shape[:axis], 1, *self.shape[axis:]),
            self.axis + (axis <= self.axis),
            (*self.block_shape[:axis], 1, *self.block_shape[axis:]),
            self.words[index],
            lambda grid: grid[index],
        )

    def select(self, axis: int, position: int) -> Parts:
        """A view of one position along an axis that is not the packed one."""
        before = (slice(None),) * axis
        return self.rearranged(
            self.shape[:axis] + self.shape[axis + 1 :],
            self.axis - (axis < self.axis),
            self.block_shape[:axis] + self.block_shape[axis + 1 :],
            self.words[(*before, position)],
            lambda grid: grid[(*before, position // self.block_shape[axis])],
        )

    def window(self, axis: int, start: int, stop: int) -> Parts:
        """A view of `start:stop` along an axis.

        The window starts on a block's edge or lies inside one block. Along the packed axis it
        also starts on a word, and stops on one or at the end of the line.
        """
        before, edge, bits = (
            (slice(None),) * axis,
            self.block_shape[axis],
            self.scheme._element.bits,
        )
        stop = min(stop, self.shape[axis])
        span = slice(start, stop)
        if axis == self.axis:
            span = slice(word_count(start, bits), word_count(stop, bits))
        return self.rearranged(
            (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
            self.axis,
            self.block_shape,
            self.words[(*before, span)],
            lambda grid: grid[(*before, slice(start // edge, ceil_div(stop, edge)))],
        )


def axis_last(ndim: int, axis: int) -> Shape:
    """The permutation that moves `axis` to the end."""
    return (*range(axis), *range(axis + 1, ndim), axis)
