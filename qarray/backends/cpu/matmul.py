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
from .dequantize import plan_dequantize
from .jit.isa import Isa
from .kernels.activations import CHUNK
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


def _slabs(a: Array | Parts, height: int) -> Iterator[tuple[slice, Array | Parts]]:
    if isinstance(a, Parts) and height < a.shape[0]:
        return ((slice(*span), a.window(0, *span)) for span in spans(a, 0, height))
    if isinstance(a, Parts):
        return iter([(slice(None), a)])
    return ((slice(row, row + height), a[row : row + height]) for row in range(0, len(a), height))
