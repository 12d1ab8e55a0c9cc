"""A batch of products as a loop over its matrices, for what no batched kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .._common import Array, Shape
from .._parts import Layout, Parts
from .._parts.spans import WINDOW_VALUES
from .._parts.stacks import matrix_at, matrix_layout
from .protocol import Backend, Dense, Matmul, MatmulProblem, Shuffled, Shuffling


def matrices_of(problem: MatmulProblem) -> MatmulProblem:
    """The problem of one product of a batch."""

    def matrix(batch: Any) -> Any:
        if isinstance(batch, Dense):
            return Dense(batch.shape[-2:], batch.strides[-2:], batch.dtype)
        if isinstance(batch, Layout):
            return matrix_layout(batch)
        return Shuffling(matrix_layout(batch.layout))

    return MatmulProblem((), matrix(problem.a), matrix(problem.b), problem.dtype)


def each_matrix(
    backend: Backend, problem: MatmulProblem, plan: Callable[[MatmulProblem], Matmul]
) -> Matmul:
    """A plan for `problem`, from a planner that takes no batch. Indices are read on the host."""
    if not problem.batch and not problem.indexed:
        return plan(problem)
    one = matrices_of(problem)
    plan_for = cache(lambda a: plan(one._replace(a=a)))

    def run(a: Any, b: Any, out: Array) -> None:
        multiply = plan_for(one.a)
        for index in np.ndindex(problem.batch):
            multiply(_matrix(backend, a, index), _matrix(backend, b, index), out[index])

    def run_indexed(a: Any, b: Any, out: Array, indices: Array) -> None:
        count, batch = math.prod(b.shape[:-2]), problem.batch or (1,)
        chosen = np.broadcast_to(backend.to_host(indices), batch)
        chosen, out = (
            np.where(chosen < 0, chosen + count, chosen),
            out[(None,) * (not problem.batch)],
        )
        for position in np.unique(chosen).tolist():
            places = np.nonzero(chosen == position)
            if not 0 <= position < count:
                with backend.active():
                    out[tuple(map(backend.from_host, places))] = math.nan
                continue
            weights = _matrix(backend, b, tuple(map(int, np.unravel_index(position, b.shape[:-2]))))
            if not isinstance(a, Parts):
                _multiply_gathered(backend, plan_for, a, weights, out, places)
                continue
            for index in zip(*(place.tolist() for place in places), strict=True):
                plan_for(one.a)(_matrix(backend, a, index), weights, out[index])

    return run_indexed if problem.indexed else run


def _multiply_gathered(
    backend: Backend, plan_for: Any, a: Array, weights: Any, out: Array, places: tuple[Array, ...]
) -> None:
    """The products at some places of the batch, with their rows together."""
    (rows, depth), columns = a.shape[-2:], out.shape[-1]
    step = max(WINDOW_VALUES // (rows * max(depth, columns)), 1)
    with backend.active():
        a = backend.xp.broadcast_to(a, (*out.shape[:-1], depth))
        for start in range(0, len(places[0]), step):
            where = tuple(backend.from_host(place[start : start + step]) for place in places)
            x = a[where].reshape(-1, depth)
            product = backend.empty((len(x), columns), out.dtype)
            plan_for(Dense.of(x))(x, weights, product)
            out[where] = product.reshape(-1, rows, columns)


def _matrix(backend: Backend, batch: Any, index: Shape) -> Any:
    lead = batch.shape[:-2]
    if not lead:
        return batch
    index = tuple(i % extent for i, extent in zip(index[-len(lead) :], lead, strict=True))
    if isinstance(batch, Shuffled):
        return batch.matrix_at(index)
    return matrix_at(backend, batch, index) if isinstance(batch, Parts) else batch[index]
