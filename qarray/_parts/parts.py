"""`Parts`: the stored pieces of a quantized array, and the views that need no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter, methodcaller
from typing import TypeAlias

from .._common import Array, DType, Shape, ceil_div
from .._scheme import Scheme
from .._scheme.elements import Element
from .._scheme.scale_types import ScaleType
from .layout import Layout, axis_last
from .packing import word_count

FIELDS = ("words", "scale_bits", "affine", "global_scale", "global_offset")  # the arrays
# From one level's block, its new block and what to do to each of its grids.
Regrid: TypeAlias = Callable[[Shape], tuple[Shape, Callable[[Array], Array]]]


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
    global_offset: Array | None = None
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
        return {name: array for name in FIELDS if (array := getattr(self, name)) is not None}

    def rearranged(self, shape: Shape, axis: int, words: Array, regrid: Regrid) -> Parts:
        """Parts with a new geometry and words, and each level's grids to match."""
        scheme, _, _, inner, dtype, outer = self.layout
        inner, move = regrid(inner)
        scale_bits, affine = move(self.scale_bits), _moved(move, self.affine)
        global_scale, global_offset = self.global_scale, self.global_offset
        if outer is not None:
            outer, move = regrid(outer)
            global_scale, global_offset = move(global_scale), _moved(move, global_offset)
        layout = Layout(scheme, shape, axis, inner, dtype, outer)
        return Parts(layout, words, scale_bits, affine, global_scale, global_offset)

    def converted(self, convert: Callable[[Array], Array]) -> Parts:
        """Parts with `convert`, such as a move or a copy, applied to each stored array."""
        return Parts(self.layout, **{name: convert(a) for name, a in self.arrays().items()})

    def transpose(self, axes: Sequence[int]) -> Parts:
        """A view. `axes` is a permutation of `range(ndim)`."""
        if self.ndim < 2:
            return self
        shape, move = tuple([self.shape[i] for i in axes]), methodcaller("transpose", axes)
        return self.rearranged(
            shape,
            axes.index(self.axis),
            move(self.words),
            lambda edges: (tuple([edges[i] for i in axes]), move),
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
            return self.rearranged(
                (1,), 0, self.words, lambda _: ((1,), methodcaller("reshape", 1))
            )
        if self.axis == len(self.shape) - 1:
            return self
        return self.transpose(axis_last(self.ndim, self.axis))

    def from_lines(self, ndim: int, axis: int) -> Parts:
        """The inverse of `lines`, for an array of `ndim` dimensions packed along `axis`."""
        if ndim == 0:
            return self.rearranged((), 0, self.words, lambda _: ((), methodcaller("reshape", ())))
        if axis == ndim - 1:
            return self
        return self.transpose((*range(axis), ndim - 1, *range(axis, ndim - 1)))

    def insert_axis(self, axis: int) -> Parts:
        """A view with a new axis of length 1, for rank 1 or more."""
        move = itemgetter((*[slice(None)] * axis, None))
        return self.rearranged(
            (*self.shape[:axis], 1, *self.shape[axis:]),
            self.axis + (axis <= self.axis),
            move(self.words),
            lambda edges: ((*edges[:axis], 1, *edges[axis:]), move),
        )

    def select(self, axis: int, position: int) -> Parts:
        """A view of one position along an axis that is not the packed one."""
        before = (slice(None),) * axis
        return self.rearranged(
            self.shape[:axis] + self.shape[axis + 1 :],
            self.axis - (axis < self.axis),
            self.words[(*before, position)],
            lambda edges: (
                edges[:axis] + edges[axis + 1 :],
                itemgetter((*before, position // edges[axis])),
            ),
        )

    def window(self, axis: int, start: int, stop: int) -> Parts:
        """A view of `start:stop` along an axis.

        At each level, the window starts on a block's edge or lies inside one block. Along the
        packed axis it also starts on a word, and stops on one or at the end of the line.
        """
        before, bits = (slice(None),) * axis, self.element.bits
        stop = min(stop, self.shape[axis])
        span = slice(start, stop)
        if axis == self.axis:
            span = slice(word_count(start, bits), word_count(stop, bits))
        return self.rearranged(
            (*self.shape[:axis], stop - start, *self.shape[axis + 1 :]),
            self.axis,
            self.words[(*before, span)],
            lambda edges: (
                edges,
                itemgetter((*before, slice(start // edges[axis], ceil_div(stop, edges[axis])))),
            ),
        )


def _moved(move: Callable[[Array], Array], grid: Array | None) -> Array | None:
    return None if grid is None else move(grid)
