"""The products that no kernel takes: those in float64, and those of two dense arrays."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._common import FLOAT32, FLOAT64, Array, DType
from .._parts import Layout, Parts
from .._parts.spans import WINDOW_VALUES, windows
from ..backends.protocol import Backend, Dense, Matmul, MatmulProblem
from .dequantize import decode


def plan_by_decoding(backend: Backend, wide: bool, problem: MatmulProblem) -> Matmul:
    """`out = a @ b.T` for matrices, in float64 if `wide`."""
    if isinstance(problem.b, Dense):
        return partial(_multiply_dense, backend, FLOAT64 if wide else FLOAT32)
    if isinstance(problem.b, Layout):
        return backend.plan_float64_matmul(problem) or partial(_multiply_in_float64, backend)
    multiply = plan_by_decoding(backend, wide, problem._replace(b=problem.b.layout))
    return lambda a, b, out: multiply(a, b.plain(), out)


def _multiply_dense(backend: Backend, total: DType, a: Any, b: Array, out: Array) -> None:
    with backend.active():
        a = decode(backend, a, total) if isinstance(a, Parts) else backend.xp.asarray(a, total)
        out[...] = a @ backend.xp.asarray(b, total).T


def _multiply_in_float64(backend: Backend, a: Array | Parts, b: Any, out: Array) -> None:
    """`out = a @ b.T`, a decoded window at a time."""
    with backend.active():
        total = out if out.dtype == FLOAT64 else backend.empty(out.shape, FLOAT64)
        total.fill(0)
        if isinstance(a, Parts):
            for rows, depth, window in windows(a):
                _add_product(backend, decode(backend, window, FLOAT64), depth, b, total[rows])
        else:
            _add_product(backend, a, slice(0, a.shape[1]), b, total)
        if total is not out:
            out[...] = total


def _add_product(backend: Backend, a: Array, depth: slice, b: Parts, total: Array) -> None:
    """`total += a @ b[:, depth].T`."""
    for columns, span, window in windows(b):
        start, stop = max(span.start, depth.start), min(span.stop, depth.stop)
        if start >= stop:
            continue
        weights = decode(backend, window, FLOAT64)[:, start - span.start : stop - span.start]
        height = max(WINDOW_VALUES // max(weights.shape), 1)
        for row in range(0, len(a), height):
            x = a[row : row + height, start - depth.start : stop - depth.start]
            total[row : row + height, columns] += x.astype(FLOAT64, copy=False) @ weights.T
