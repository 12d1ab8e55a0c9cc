"""What this machine can do at best: read memory, and multiply bytes."""

from __future__ import annotations

import numpy as np

from qarray import backends
from qarray.backends.cpu.jit.compiler import compiled
from qarray.backends.cpu.jit.emitter import Emitter
from qarray.backends.cpu.jit.threads import Launch
from qarray.backends.cpu.jit.vectors import I32, Pointer, Value, Variable
from qarray.backends.cpu.memory import empty

from .timing import COLD_BYTES, Call

UNITS, STREAMS, TURNS = 256, 4, 20_000


def _read(g: Emitter, memory: Pointer, size: Value) -> None:
    """Several streams with prefetching, which keeps more reads in flight than one does."""
    total = Variable(g.vector(0, I32))
    with g.units() as unit, g.loop(0, size, 16) as at:
        for stream in range(STREAMS):
            line = memory.view(I32) + (unit * STREAMS + stream) * size + at
            g.prefetch(line, 16, 2048)
            for part in range(0, 16, g.lanes):
                total.value |= (line + part).load(g.lanes)
    g.report(total.value.reduce(Value.__or__))


def _dots(g: Emitter, seed: Value) -> None:
    operand = seed.to(I32).splat(g.lanes)
    sums = [Variable(operand + i) for i in range(g.isa.registers * 3 // 4)]
    with g.units(), g.loop(0, TURNS):
        for total in sums:
            # Without VNNI the product is an instruction of its own, which must not be hoisted.
            weights = total.value if g.isa.narrow_sums else operand
            total.value = g.isa.pin(g.isa.dot(total.value, weights, operand))
    g.report(sum((total.value for total in sums), operand).reduce(Value.__or__))


def bandwidth() -> tuple[Call, int]:
    """A call, and the bytes that it reads."""
    memory = empty((COLD_BYTES // 4,), np.dtype(np.int32))
    memory[...] = 1
    kernel, size = compiled(_read, backends.host().isa), memory.size // (UNITS * STREAMS)
    return Launch(kernel, UNITS, memory.size, memory, size), memory.nbytes


def dot_peak() -> tuple[Call, int]:
    """A call, and the products of two bytes that it adds up."""
    isa = backends.host().isa
    products = UNITS * TURNS * (isa.registers * 3 // 4) * 4 * isa.lanes
    return Launch(compiled(_dots, isa), UNITS, 1 << 26, 3), products
