"""A batch of products as a loop over its matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._common import Array, Shape
from .._parts import Layout, Parts
from .._parts.packing import pack
from .protocol import Backend, Dense, Matmul, MatmulProblem


def each_matrix(
    backend: Backend, problem: MatmulProblem, plan: Callable[[MatmulProblem], Matmul]
) -> Matmul:
    """A plan for `problem`, from a planner that takes no batch."""
    if not problem.batch:
        return plan(problem)
    multiply = plan(MatmulProblem((), _matrix_of(problem.a), _matrix_of(problem.b), problem.dtype))

    def run(a: Any, b: Any, out: Array) -> None:
        for index in np.ndindex(problem.batch):
            multiply(_matrix_at(backend, a, index), _matrix_at(backend, b, index), out[index])

    return run


def _matrix_of(batch: Any) -> Any:
    """The description of what `_matrix_at` returns."""
    if isinstance(batch, Dense):
        return Dense(batch.shape[-2:], batch.strides[-2:], batch.dtype)
    if isinstance(batch, Layout):
        axis = int(batch.axis != batch.ndim - 2)
        return batch.rearranged(batch.shape[-2:], axis, lambda edges: edges[-2:])
    return batch


def _matrix_at(backend: Backend, batch: Array | Parts, index: Shape) -> Any:
    lead = batch.shape[:-2]
    if not lead:
        return batch
    index = tuple(i % extent for i, extent in zip(index[-len(lead) :], lead, strict=True))
    if not isinstance(batch, Parts):
        return batch[index]
    packed_position = None
    for position in index:
        if batch.axis == 0 and packed_position is None and batch.ndim > 2:
            packed_position = position
        else:
            batch = batch.select(int(packed_position is not None), position)
    return batch if packed_position is None else _cross_section(backend, batch, packed_position)


def _cross_section(backend: Backend, stack: Parts, position: int) -> Parts:
    """One matrix of a stack that is packed along the stacking axis, repacked along its rows."""
    bits, (_, rows, length) = stack.element.bits, stack.shape
    xp, (word, shift) = backend.xp, divmod(position * bits, 32)
    with backend.active():
        fields = stack.words[word] >> shift
        if shift + bits > 32:
            fields |= stack.words[word + 1] << (32 - shift)
        words = pack(fields.astype(np.uint8), bits, xp)
        return stack.rearranged(
            (rows, length),
            1,
            words,
            lambda edges: (
                edges[1:],
                lambda grid: xp.ascontiguousarray(grid[position // edges[0]]),
            ),
        )
