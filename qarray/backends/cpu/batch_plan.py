"""Planning a batch of products as one launch. See `kernels/batches.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..._common import Array, ceil_div, round_up
from ..._parts import Layout
from ..batches import matrices_of
from ..protocol import Dense, Matmul, MatmulProblem, Shuffling, length_class
from .codec.stored import ABSENT, stored_argument
from .jit.compiler import compiled
from .jit.emitter import CACHE_LINE
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels.batches import (
    LAUNCH_SLOTS,
    MOST_ROWS,
    PACKED_BYTES,
    Numbering,
    multiply_batch,
)
from .kernels.places import ROW_AXIS, varying_items
from .matmul import SLAB_VALUES
from .matmul_plan import LINES_OF, Launches, plan_launches, product_of
from .sheets import in_place
from .staging import kernel_dtype

FEW_INDICES = 64
ENOUGH_UNITS = 256  # for the threads to finish together
TASK_WORK = 4000  # in the units of `threads.PARALLEL_WORK`


def plan_batch(isa: Isa, problem: MatmulProblem) -> Matmul | None:
    """None if an operand would have to be repacked, or a few rows would not fit a task."""
    a, b = problem.a, problem.b
    if isinstance(b, Layout) and b.axis < b.ndim - 2:
        return None
    if isinstance(a, Layout) and a.axis != a.ndim - 1:
        return None
    if isinstance(a, Layout) or in_place(a):
        return _plan(isa, _longest_of_class(problem) or problem)
    if math.prod(a.shape) > SLAB_VALUES:
        return None
    dtype = kernel_dtype(a)
    multiply = _plan(isa, problem._replace(a=a._replace(dtype=dtype)))
    if multiply is None:
        return None
    return lambda a, *rest: multiply(np.ascontiguousarray(a, dtype), *rest)


def plan_for_any_length(isa: Isa, problem: MatmulProblem) -> Matmul | None:
    unstaged = isinstance(problem.a, Layout) or in_place(problem.a)
    return plan_batch(isa, problem) if unstaged and _longest_of_class(problem) else None


def _longest_of_class(problem: MatmulProblem) -> MatmulProblem | None:
    """Kernels count plain weights' lines as they run, if each has scales of its own."""
    _, a, b, *_ = problem
    if isinstance(b, Shuffling):
        return None
    axis = -1 if (across := b.axis == b.ndim - 2) else -2
    if any(block[axis] > 1 for block in b.levels) or (across and isinstance(a, Layout)):
        return None
    shape = list(b.shape)
    shape[axis] = length_class(shape[axis])
    a = a._replace(shape=(*a.shape[:-1], shape[-1]))
    return problem._replace(a=a, b=b._replace(shape=tuple(shape)))


def _plan(isa: Isa, problem: MatmulProblem) -> Matmul | None:
    # Float rows take the most room. A few are padded to 4 at most, and more by less than 16.
    room = (PACKED_BYTES - CACHE_LINE) // (4 * round_up(problem.a.shape[-1], 512))
    most_rows = min(room - 15, MOST_ROWS) if room >= 20 else min(room, 4 if room >= 4 else 2)
    return _Batch(isa, problem, most_rows).run if most_rows > 0 else None


class _Batch:
    def __init__(self, isa: Isa, problem: MatmulProblem, most_rows: int) -> None:
        a, b, self._problem = problem.a, problem.b, problem
        stack = b.layout._replace(axis=b.layout.ndim - 1) if isinstance(b, Shuffling) else b
        self._product = product_of(isa, matrices_of(problem))
        self._lines_of = LINES_OF.get(self._product.arrangement)
        self._kernel = compiled(
            multiply_batch, isa,
            x_varying=varying_items(a) if isinstance(a, Layout) else None,
            w_varying=varying_items(stack), indexed=problem.indexed,
        )  # fmt: skip
        rows = a.shape[-2]
        batch = list(enumerate(reversed(problem.batch), ROW_AXIS + 1))
        matrices = [(i, n) for i, n in enumerate(reversed(stack.shape[:-2]), ROW_AXIS + 1) if n > 1]
        # Axes along which the weights are shared come first, so that those rows are neighbours.
        shared = [
            each for each in batch if each[1] > 1 and (problem.indexed or each not in matrices)
        ]
        row_axes = [(ROW_AXIS, rows), *shared, *(() if problem.indexed else matrices)]
        self._axes = np.array([*row_axes, *matrices], np.int64)
        self._edges = np.ones((4, max(len(batch) + 2, stack.ndim) + 1), np.int64)
        for first, layout in (0, a), (2, stack):
            for level, block in enumerate(
                reversed(layout.levels) if isinstance(layout, Layout) else ()
            ):
                self._edges[first + level, 1 : len(block) + 1] = block[::-1]
        matrix_rows = rows * math.prod(extent for _, extent in shared)
        task_rows = ceil_div(matrix_rows, ceil_div(matrix_rows, most_rows))
        run = rows if (self._edges[:2, ROW_AXIS] == 1).all() else 1
        self._numbering = Numbering(
            len(row_axes), len(matrices), rows, run, 0, matrix_rows, task_rows
        )
        self._all_rows = rows * math.prod(problem.batch)
        self._plan_task, self._plan_call = cache(self._task), cache(self._call)
        self._plan_distinct = cache(self._distinct)

    def _task(self, rows: int, careful: bool) -> tuple[Launches, Array, int]:
        """The launches for a task, the same as a table, and the table's address."""
        product = self._product._replace(x=_with_rows(self._product.x, rows))
        launches = plan_launches(product, careful)
        assert launches.packed_bytes <= PACKED_BYTES
        table = np.zeros((2, LAUNCH_SLOTS), np.int64)
        for row, launch in zip(table, (launches.pack, launches.multiply), strict=True):
            slots = launch.described()
            row[: len(slots)] = slots
        return launches, table, table.ctypes.data

    def _call(self, tasks: int, rows: int, careful: bool) -> Callable[..., int]:
        """For so many tasks, of which one has `rows` rows."""
        launches, table, _ = self._plan_task(rows, careful)
        product, lines_of, axes, edges = self._product, self._lines_of, self._axes, self._edges
        x_stored: Any = lambda a: (a,)  # noqa: E731
        if isinstance(product.x, Layout):
            x_stored = stored_argument(product.x, launches.x_table)
        w_stored, shares = (
            stored_argument(product.w, launches.w_table),
            ceil_div(ENOUGH_UNITS, tasks),
        )
        work = (product.w.size * (self._all_rows + 3 * tasks)) // 8 + TASK_WORK * tasks
        launch = Launch(self._kernel, tasks * shares, work, self._numbering._replace(shares=shares))

        def call(a: Any, b: Any, out: Array, listed: Array, order: Array) -> int:
            weights = w_stored(lines_of(b) if lines_of else b)
            return launch(out, x_stored(a), weights, (axes, edges, listed, order, table))

        return call

    def _distinct(self, count: int, careful: bool) -> tuple[Callable[..., int], Array, Array]:
        """The call, the tasks but for their matrices, and the order, if each index is a task."""
        rows = self._numbering.rows
        launches = self._plan_task(_rounded(rows), careful)[2]
        tasks = np.array([(0, i * rows, rows, launches) for i in range(count)], np.int64)
        return self._plan_call(count, _rounded(rows), careful), tasks, np.arange(count)

    def run(self, a: Any, b: Any, out: Array, indices: Array | None = None) -> None:
        if self._attempt(a, b, out, indices, False):
            self._attempt(a, b, out, indices, True)

    def _attempt(self, a: Any, b: Any, out: Array, indices: Array | None, careful: bool) -> int:
        *_, rows, _, _, matrix_rows, task_rows = self._numbering
        if indices is None:
            tasks = self._all_rows // matrix_rows * ceil_div(matrix_rows, task_rows)
            return self._plan_call(tasks, task_rows, careful)(a, b, out, ABSENT, ABSENT)
        if indices.shape != self._problem.batch:
            indices = np.broadcast_to(indices, self._problem.batch)
        chosen = indices.ravel()
        # One token's experts all differ, and grouping them would cost a tenth of the product.
        if rows <= task_rows and FEW_INDICES >= chosen.size == len(set(chosen.tolist())):
            call, blank, order = self._plan_distinct(chosen.size, careful)
            filled = blank.copy()
            filled[:, 0] = chosen
            return call(a, b, out, filled, order)
        order, listed, first = chosen.argsort(kind="stable"), [], 0
        counts = np.bincount(chosen)
        for matrix in counts.nonzero()[0].tolist():
            last = first + rows * int(counts[matrix])
            for start in range(first, last, task_rows):
                count = min(task_rows, last - start)
                listed.append((matrix, start, count, self._plan_task(_rounded(count), careful)[2]))
            first = last
        call = self._plan_call(len(listed), _rounded(listed[0][2]), careful)
        return call(a, b, out, np.array(listed, np.int64), order)


def _rounded(rows: int) -> int:
    """Tasks of nearly one size share their kernels."""
    return rows if rows <= 2 else round_up(rows, 4)


def _with_rows(x: Dense | Layout, rows: int) -> Dense | Layout:
    return x._replace(shape=(rows, x.shape[1]))
