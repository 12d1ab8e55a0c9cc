"""A whole batch of products in one launch, by calling the kernels of one product on views.

Every row of the result is numbered, in an order that brings together the rows that take the same
matrix of weights. A task is some of those rows: it packs them into the thread's scratch memory,
from wherever they lie, and multiplies. Its units share out the multiplying kernel's.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from ..codec.stored import Stored
from ..jit.emitter import Bundle, Emitter, Matrix, Tensor, array_at, bundle_of, data_of
from ..jit.vectors import I8, I64, Integer, Pointer, Value, Variable
from .places import MOST_AXES, ROW_AXIS, item_edges, start_of, stored_at, unravel

PACKED_BYTES, MOST_ROWS = 2 << 20, 256  # of a task
LAUNCH_SLOTS = 16  # for each of a task's two launches, as `Launch.described` gives them


class Numbering(NamedTuple, Generic[Integer]):
    row_axes: Integer  # how many rows of the table of axes number the result's rows
    matrix_axes: Integer  # and how many after those number the weights' matrices
    rows: Integer  # of each product, M
    run: Integer  # the most consecutive rows that are packed at once
    shares: Integer  # units in a task
    # Without a list of tasks, each matrix has `matrix_rows` rows, in tasks of `task_rows`.
    matrix_rows: Integer
    task_rows: Integer


class Tables(Bundle):
    """`axes` has `(axis, extent)` pairs, innermost first, and `edges` each level's block by axis.

    With indices, `tasks` has rows of (matrix, first row, rows, launches), and `order` the products
    of the batch by matrix. Otherwise `launches` serves every task.
    """

    def __init__(self, arrays: Value) -> None:
        super().__init__(arrays)
        self.axes, self.edges, self.tasks = (Matrix(self.items[i]) for i in range(3))
        self.order, self.launches = (data_of(self.items[i]).view(I64) for i in (3, 4))


def _rows_at(
    g: Emitter, handle: Value, place: Pointer, edges: Pointer | None, row: Value, rows: Value
) -> Value:
    """A matrix of `rows` rows, of which number `row` is the array's at `place`."""
    array = Tensor(handle)
    # A grid's stride does not count if a block spans rows, since they then come one at a time.
    stride = (
        array.stride(2) if edges is None else edges[ROW_AXIS].equals(1).select(array.stride(2), 0)
    )
    start = start_of(g, array, place, ROW_AXIS, edges) + (0 - stride * row)
    return array_at(g, start, rows, array.extent(1), stride, array.stride(1))


def _call(
    g: Emitter, launch: Pointer, arguments: list[Value], first: Value, last: Value, scratch: Pointer
) -> Value:
    fixed = [launch[slot] for slot in range(2, LAUNCH_SLOTS)]
    return g.call_kernel(launch[0], [*arguments, *fixed], first, last, scratch)


def multiply_batch(
    g: Emitter,
    out: Tensor,
    x: Bundle,
    weights: Stored,
    tables: Tables,
    numbering: Numbering[Value],
    *,
    x_varying: tuple[int, ...] | None,
    w_varying: tuple[int, ...],
    indexed: bool,
) -> None:
    """The `varying` items of a `Stored` are those with axes. `x` is a lone array if it has None."""
    place, matrix_place = (g.buffer(I64, MOST_AXES + 1) for _ in range(2))
    offsets, scratch = g.buffer(I64, MOST_ROWS), g.buffer(I8, 3 << 19)
    packed, shares = array_at(g, g.buffer(I8, PACKED_BYTES)), numbering.shares
    with g.loop(g.first // shares, g.last.ceil_div(shares)) as task:
        if indexed:
            matrix, first, rows, address = (tables.tasks.row(task, I64)[i] for i in range(4))
            pack = Pointer.at(address, I64)
        else:
            tasks = numbering.matrix_rows.ceil_div(numbering.task_rows)
            matrix, skipped, pack = (
                task // tasks,
                task % tasks * numbering.task_rows,
                tables.launches,
            )
            first = matrix * numbering.matrix_rows + skipped
            rows = (numbering.matrix_rows - skipped).min(numbering.task_rows)

        row = Variable(g.index(0))
        with g.repeat(lambda: row.value < rows):
            at, number = row.value, first + row.value
            if indexed:
                number = (
                    tables.order[number // numbering.rows] * numbering.rows
                    + number % numbering.rows
                )
            unravel(g, number, tables.axes, g.index(0), numbering.row_axes, place)
            count = (numbering.rows - place[ROW_AXIS]).min(rows - at).min(numbering.run)
            start = start_of(g, out, place, ROW_AXIS, None).address - out.data.address
            with g.loop(0, count) as i:
                (offsets + at + i).store(start + i * out.stride(ROW_AXIS))
            row.value = at + count
            if x_varying is None:
                source = _rows_at(g, x.items[0], place, None, at, row.value)
            else:
                arrays = [x.items[i] for i in range(Stored.ITEMS)]
                for item in x_varying:
                    edges = item_edges(tables.edges, 0)[item]
                    arrays[item] = _rows_at(g, arrays[item], place, edges, at, row.value)
                source = bundle_of(g, arrays)
            # The last run also packs the padding.
            _call(
                g,
                pack,
                [packed, source],
                at,
                (row.value < rows).select(row.value, pack[1]),
                scratch,
            )

        unravel(g, matrix, tables.axes, numbering.row_axes, numbering.matrix_axes, matrix_place)
        zero, multiply = g.index(0), pack + LAUNCH_SLOTS
        result = array_at(g, out.data, rows, out.extent(1), zero, out.stride(1))
        arguments = [
            bundle_of(g, [result, array_at(g, offsets, rows, rows, zero, zero)]),
            packed,
            stored_at(g, weights.handle, matrix_place, item_edges(tables.edges, 1), w_varying),
        ]
        ends = (g.first - task * shares).max(0), (g.last - task * shares).min(shares)
        units = [multiply[1] * end // shares for end in ends]
        with g.when(units[0] < units[1]):
            g.report(_call(g, multiply, arguments, units[0], units[1], scratch))
