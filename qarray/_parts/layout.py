"""`Layout`: the one place that derives the shapes and types of what an array stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._common import UINT32, Array, DType, Shape
from .._scheme import Scheme, element_of, scale_type_of
from .._scheme.blocks import Block, describe_block, grid_shape, nests, resolve_block
from .._scheme.elements import Element
from .._scheme.scale_types import ScaleType
from .._scheme.trellises import BLOCK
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
    global_shape: Shape | None = None  # a global block, of whole blocks; None for one 0-d scale

    @classmethod
    def along(cls, axis: int, scheme: Scheme, shape: Shape, dtype: DType) -> Layout:
        """Packed along `axis`, in the scheme's own blocks."""
        inner, outer = resolve_block(scheme.block, shape, axis), None
        if scheme.global_block is not None:
            outer = resolve_block(scheme.global_block, shape, axis)
            if not nests(shape, inner, outer):
                raise ValueError(
                    f"global_block={scheme.global_block} is {outer} in shape {shape}, which does "
                    f"not cover whole blocks of {inner}; use multiples of those sizes, or -1"
                )
        layout = cls(scheme, shape, axis, inner, dtype, outer)
        layout.check_trellis()
        return layout

    def check_trellis(self) -> None:
        if self.element.trellis and self.size and self.block_shape[self.axis :][:1] != (BLOCK,):
            raise ValueError(
                f"{self.element.name} is a trellis, whose blocks are {BLOCK} values along the "
                f"packed axis, not {self.block_shape}; use the preset as it is"
            )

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

    @property
    def global_grid(self) -> Shape:
        return () if self.global_shape is None else grid_shape(self.shape, self.global_shape)

    @property
    def levels(self) -> list[Shape]:
        """The block of each level that has a grid, outermost first."""
        return [shape for shape in (self.global_shape, self.block_shape) if shape is not None]

    def stored(self) -> Pieces:
        """The arrays, by their fields in `Parts`."""
        scheme, scales = self.scheme, (self.grid, self.scale_type.storage)
        pieces = {"words": (self.word_shape, UINT32), "scale_bits": scales}
        if scheme.affine:
            zero_points = self.grid, self.element.code_dtype
            pieces["affine"] = zero_points if scheme.affine == "zero_point" else scales
        if scheme.two_level:
            pieces["global_scale"] = self.global_grid, np.dtype(scheme.global_type)
        if scheme.affine == "offset" and self.scale_type.integers:
            pieces["global_offset"] = pieces["global_scale"]
        return pieces

    def pieces(self) -> Pieces:
        """The arrays with the packed axis last, as back ends make them and files hold them."""
        return self.lines().stored()

    @property
    def nbytes(self) -> int:
        return total_bytes(self.stored())

    def rearranged(self, shape: Shape, axis: int, edges: Callable[[Shape], Shape]) -> Layout:
        """In a new geometry, where `edges` gives each level's new block for its old one."""
        outer = None if self.global_shape is None else edges(self.global_shape)
        return Layout(self.scheme, shape, axis, edges(self.block_shape), self.dtype, outer)

    def transpose(self, axes: Sequence[int]) -> Layout:
        def permuted(sizes: Shape) -> Shape:
            return tuple([sizes[i] for i in axes])

        return self.rearranged(permuted(self.shape), axes.index(self.axis), permuted)

    def lines(self) -> Layout:
        """Of rank 1 or more, with the packed axis last."""
        if not self.shape:
            return self.rearranged((1,), 0, lambda edges: (1,))
        return self.transpose(axis_last(self.ndim, self.axis))

    def _is_spelled(self, block: Block, actual: Shape) -> bool:
        sizes = zip(resolve_block(block, self.shape, self.axis), actual, self.shape, strict=True)
        return all(min(edge, extent) == min(size, extent) for edge, size, extent in sizes)

    def with_true_block(self) -> Layout:
        """With a scheme whose `block` and `global_block` describe this geometry."""
        block, outer = self.scheme.block, self.scheme.global_block
        if cut := not self._is_spelled(block, self.block_shape):
            block = describe_block(self.block_shape, self.axis)
        if self.global_shape is not None and (
            cut or outer is None or not self._is_spelled(outer, self.global_shape)
        ):
            sizes = enumerate(zip(self.global_shape, self.shape, strict=True))
            edges = [e if e < n else 1 if n == 1 and i != self.axis else -1 for i, (e, n) in sizes]
            outer = describe_block(tuple(edges), self.axis)
        if (block, outer) == (self.scheme.block, self.scheme.global_block):
            return self
        return self._replace(scheme=replace(self.scheme, block=block, global_block=outer))


def axis_last(ndim: int, axis: int) -> Shape:
    """The permutation that moves `axis` to the end."""
    return (*range(axis), *range(axis + 1, ndim), axis)


def as_lines(array: Array, axis: int) -> Array:
    """A view of rank 1 or more, with `axis` last."""
    if axis == array.ndim - 1:
        return array
    return array.transpose(axis_last(array.ndim, axis)) if array.ndim else array.reshape(1)


def per_inner_block(outer: Array, layout: Layout) -> Array:
    """A host grid of global terms as float32, in a form that broadcasts against the inner grid."""
    sizes = zip(layout.shape, layout.block_shape, layout.global_shape or (), strict=False)
    for axis, (extent, small, big) in enumerate(sizes):
        if big < extent:
            outer = outer.take(np.arange(0, extent, small) // big, axis)
    return outer.astype(np.float32)


def total_bytes(pieces: Pieces) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in pieces.values())
