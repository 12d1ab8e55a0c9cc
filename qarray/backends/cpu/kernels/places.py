"""Finding one matrix of a stack. A place is a position for each axis, counted from the last."""

from __future__ import annotations

from collections.abc import Sequence

from ...._parts import Layout
from ...._parts.parts import FIELDS
from ..codec.stored import Stored
from ..jit.emitter import Bundle, Emitter, Matrix, Tensor, array_at, bundle_of
from ..jit.vectors import I64, Pointer, Value, Variable

MOST_AXES = 64  # NumPy's limit
ROW_AXIS = 2  # the last axis is 1


def varying_items(layout: Layout) -> tuple[int, ...]:
    """Those of a `Stored` that have axes."""
    stored = layout.stored()
    return tuple(i for i, name in enumerate(FIELDS) if name in stored and stored[name][0])


def unravel(
    g: Emitter, flat: Value, axes: Matrix, first: Value, count: Value, out: Pointer
) -> None:
    """Fill `out` from `count` rows of `axes`, which are `(axis, extent)`, innermost first."""
    left = Variable(flat)
    with g.loop(first, first + count) as i:
        axis, extent = axes.row(i, I64)[0], axes.row(i, I64)[1]
        (out + axis).store(left.value % extent)
        left.value = left.value // extent


def start_of(
    g: Emitter, array: Tensor, place: Pointer, first: int, edges: Pointer | None
) -> Pointer:
    """An array's address at `place` along the axes from `first` on. One of length 1 broadcasts."""
    offset = Variable(g.index(0))
    with g.loop(first, array.rank + 1) as axis, g.when(array.extent(axis) > 1):
        position = place[axis] if edges is None else place[axis] // edges[axis]
        offset.value += position * array.stride(axis)
    return array.data + offset.value


def item_edges(edges: Matrix, operand: int) -> list[Pointer | None]:
    """For each array of a `Stored`. `edges` has an operand's block, then its global block."""
    inner, outer = (edges.row(2 * operand + level, I64) for level in (0, 1))
    return [None, inner, inner, outer, outer]


def matrix_at(g: Emitter, array: Tensor, place: Pointer, edges: Pointer | None = None) -> Value:
    """What another kernel takes for a `Matrix`."""
    start = start_of(g, array, place, ROW_AXIS + 1, edges)
    return array_at(g, start, *map(array.extent, (2, 1)), *map(array.stride, (2, 1)))


def stored_at(
    g: Emitter,
    stack: Value,
    place: Pointer,
    edges: Sequence[Pointer | None],
    varying: tuple[int, ...],
) -> Value:
    """What another kernel takes for a `Stored`."""
    arrays = [Bundle(stack).items[i] for i in range(Stored.ITEMS)]
    for i in varying:
        arrays[i] = matrix_at(g, Tensor(arrays[i]), place, edges[i])
    return bundle_of(g, arrays)
