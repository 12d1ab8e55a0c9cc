"""Planning `out = a @ b.T`, a bounded slab of activations at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ..._common import FLOAT32, Array, ceil_div, round_up
from ..._parts import Layout, Parts
from ..._parts.spans import spans
from ..protocol import Dense, DequantizeProblem, Matmul, MatmulProblem, described
from .codec.formats import STEP, format_of
from .codec.stored import stored_argument
from .dequantize import plan_dequantize
from .jit.compiler import compiled
from .jit.isa import Isa
from .jit.threads import Launch
from .kernels import float64
from .kernels.activations import CHUNK
from .kernels.gemm import FEW_ROWS
from .matmul_plan import plan_slab
from .sheets import in_place
from .staging import readable

SLAB_VALUES = 3 << 20  # activations packed at once, with their padding: 12 MiB as float32


def plan_matmul(isa: Isa, problem: MatmulProblem) -> Matmul:
    """For a problem with no batch."""
    a, (rows, depth) = problem.a, problem.a.shape
    # A chunk of integer records takes about two of floats.
    height = ceil_div(rows, ceil_div(rows, max(SLAB_VALUES // round_up(depth, 2 * CHUNK), 1)))
    if height == rows and (a.axis == 1 if isinstance(a, Layout) else in_place(a)):
        return plan_slab(isa, problem)
    plan_for = cache(lambda slab: plan_slab(isa, problem._replace(a=slab)))
    plan_decoding = cache(partial(plan_dequantize, isa))

    def run(a: Any, b: Any, out: Array) -> None:
        for rows, slab in _slabs(a, height):
            if not isinstance(slab, Parts):
                slab = readable(isa, slab)
            elif slab.axis == 0:
                lines, slab = slab.swapped, np.empty(slab.shape, FLOAT32)
                plan_decoding(DequantizeProblem(lines.layout, Dense.of(slab.T)))(lines, slab.T)
            plan_for(described(slab))(slab, b, out[rows])

    return run


def plan_float64(isa: Isa, problem: MatmulProblem) -> Matmul | None:
    """For few rows. With more, decoding for BLAS costs little beside the product."""
    _, a, b, *_ = problem
    if not (
        isinstance(a, Dense) and isinstance(b, Layout) and b.axis == 1 and a.shape[0] <= FEW_ROWS
    ):
        return None
    rows, depth = a.shape
    kernel = compiled(float64.multiply, isa, format=format_of(b), rows=rows)
    launch, stored = Launch(kernel, b.shape[0], rows * b.size), stored_argument(b)

    def run(a: Array, b: Parts, out: Array) -> None:
        x, sums = np.zeros((rows, round_up(depth, STEP))), np.empty(out.shape)
        x[:, :depth] = a
        launch(sums, x, stored(b))
        out[...] = sums

    return run


def _slabs(a: Array | Parts, height: int) -> Iterator[tuple[slice, Array | Parts]]:
    if isinstance(a, Parts) and height < a.shape[0]:
        return ((slice(*span), a.window(0, *span)) for span in spans(a, 0, height))
    if isinstance(a, Parts):
        return iter([(slice(None), a)])
    return ((slice(row, row + height), a[row : row + height]) for row in range(0, len(a), height))
