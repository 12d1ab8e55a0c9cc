"""`Parts`: the stored pieces of a quantized array, and the views that need no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .._common import Array, DType, Shape, ceil_div
from .._scheme import Scheme
from .._scheme.elements import Element
from .._scheme.scale_types import ScaleType
from .layout import Layout, axis_last
from .packing import word_count


@dataclass(slots=True, eq=False)
class Parts:
    """Words and scales on one device. Nothing changes them once an array is built on them.

    Invariants, which `validation` checks:

    - The arrays are those of `layout.stored()`, and the others are None. `affine` holds zero
      points or offset bits.
    - Each has a stride of one item along the packed axis. Other strides are free.
    - Each line's padding bits are zero.
    """

    layout: Layout
    words: Array
    scale_bits: Array
    affine: Array | None = None
    global_scale: Array | None = None
    _swapped: Parts | None = field(default=None, init=False, repr=False)

    @classmethod
    def allocated(cls, lines: Layout, empty: Callable[[Shape, DType], Array]) -> Parts:
        """Uninitialized parts, for a layout whose packed axis is last."""
        return cls(lines, **{name: empty(*piece) for name, piece in lines.stored().items()})

    @property
    def scheme(self) -> Scheme:
        return self.layout.scheme

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def axis(self) -> int:
        return self.layout.axis

    @property
    def block_shape(self) -> Shape:
        return self.layout.block_shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def element(self) -> Element:
        return self.layout.element

    @property
    def scale_type(self) -> ScaleType:
        return self.layout.scale_type

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, Array]:
        """The stored arrays by field."""
        names = ("words", "scale_bits", "affine", "global_scale")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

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
        layout = Layout(self.layout.scheme, shape, axis, block_shape, self.layout.dtype)
        return Parts(layout, words, grid(self.scale_bits), affine, self.global_scale)

    def converted(self, convert: Callable[[Array], Array]) -> Parts:
        """Parts with `convert`, such as a move or a copy, applied to each stored array."""
        return Parts(self.layout, **{name: convert(a) for name, a in self.arrays().items()})

    def transpose(self, axes: Sequence[int]) -> Parts:
        """A view. `axes` is a permutation of `range(ndim)`."""
        if self.ndim < 2:
            return self
        _, shape, axis, block_shape, _ = self.layout.transpose(axes)
        words = self.words.transpose(axes)
        return self.rearranged(shape, axis, block_shape, words, lambda grid: grid.transpose(axes))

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
        before, edge, bits = (slice(None),) * axis, self.block_shape[axis], self.element.bits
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
