"""`Layout`: the one place that derives the shapes and types of what an array stores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._common import FLOAT32, UINT32, Array, DType, Shape
from .._scheme import Scheme, element_of, scale_type_of
from .._scheme.blocks import describe_block, grid_shape, resolve_block
from .._scheme.elements import Element
from .._scheme.scale_types import ScaleType
from .packing import word_count

Pieces = dict[str, tuple[Shape, DType]]  # the shape and type of each stored array


class Layout(NamedTuple):
    """Everything about a quantized array but its bits.

    `block_shape` is the geometry, and may exceed `shape`. `scheme.block` is only where it came
    from, and goes stale under transposing and slicing. A 0-d array is one line, on axis 0.
    """

    scheme: Scheme
    shape: Shape
    axis: int
    block_shape: Shape
    dtype: DType

    @classmethod
    def along(cls, axis: int, scheme: Scheme, shape: Shape, dtype: DType) -> Layout:
        """Packed along `axis`, in the scheme's own blocks."""
        return cls(scheme, shape, axis, resolve_block(scheme.block, shape, axis), dtype)

    @classmethod
    def in_rows(cls, scheme: Scheme, shape: Shape, dtype: DType) -> Layout:
        return cls.along(max(len(shape) - 1, 0), scheme, shape, dtype)

    @property
    def element(self) -> Element:
        return element_of(self.scheme)

    @property
    def scale_type(self) -> ScaleType:
        return scale_type_of(self.scheme)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def word_shape(self) -> Shape:
        shape, axis = self.shape or (1,), self.axis
        return (*shape[:axis], word_count(shape[axis], self.element.bits), *shape[axis + 1 :])

    @property
    def grid(self) -> Shape:
        return grid_shape(self.shape, self.block_shape)

    def stored(self) -> Pieces:
        """The arrays, by their fields in `Parts`."""
        scheme, scales = self.scheme, (self.grid, self.scale_type.storage)
        pieces = {"words": (self.word_shape, UINT32), "scale_bits": scales}
        if scheme.affine:
            zero_points = self.grid, self.element.code_dtype
            pieces["affine"] = zero_points if scheme.affine == "zero_point" else scales
        if scheme.two_level:
            pieces["global_scale"] = (), FLOAT32
        return pieces

    def pieces(self) -> Pieces:
        """The arrays with the packed axis last, as back ends make them and files hold them."""
        return self.lines().stored()

    @property
    def nbytes(self) -> int:
        return total_bytes(self.stored())

    def transpose(self, axes: Sequence[int]) -> Layout:
        shape, block = self.shape, self.block_shape
        return Layout(
            self.scheme,
            tuple([shape[i] for i in axes]),
            axes.index(self.axis),
            tuple([block[i] for i in axes]),
            self.dtype,
        )

    def lines(self) -> Layout:
        """Of rank 1 or more, with the packed axis last."""
        if not self.shape:
            return self._replace(shape=(1,), block_shape=(1,))
        return self.transpose(axis_last(self.ndim, self.axis))

    def with_true_block(self) -> Layout:
        """With a scheme whose `block` describes this geometry."""
        edges = resolve_block(self.scheme.block, self.shape, self.axis)
        sizes = zip(edges, self.block_shape, self.shape, strict=True)
        if all(min(edge, extent) == min(actual, extent) for edge, actual, extent in sizes):
            return self
        block = describe_block(self.block_shape, self.axis)
        return self._replace(scheme=replace(self.scheme, block=block))


def axis_last(ndim: int, axis: int) -> Shape:
    """The permutation that moves `axis` to the end."""
    return (*range(axis), *range(axis + 1, ndim), axis)


def as_lines(array: Array, axis: int) -> Array:
    """A view of rank 1 or more, with `axis` last."""
    if axis == array.ndim - 1:
        return array
    return array.transpose(axis_last(array.ndim, axis)) if array.ndim else array.reshape(1)


def total_bytes(pieces: Pieces) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pieces.values())
