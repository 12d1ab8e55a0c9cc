"""Launches that are worked out once, and then only given new addresses.

Launch code is plain and slow. It runs once for each description of a call, on arrays whose
addresses are only names, while a `Recorder` takes the GPU's place. A pointer field that holds such
an address says which operand it points into and how far, which is all that a later call changes.
"""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ..._common import Array, DType, Shape, round_up
from ..._parts import Parts
from .compiler import Kernel
from .geometry import VECTOR_BYTES
from .gpu import Gpu
from .memory import Workspace
from .shuffled import Tiled

# A made-up address is MADE_UP | slot << SLOT_SHIFT | ORIGIN + offset, far above any real one.
MADE_UP, SLOT_SHIFT, ORIGIN = 1 << 62, 52, 1 << 51
SCRATCH, COUNTERS, PARTIALS, FIRST_OPERAND = range(4)  # slots
SCRATCH_ALIGNMENT = 256
MOST_PROGRAMS = 64  # for each plan


@cache
def _pointer_offsets(struct: Any) -> list[int]:
    offsets = []
    for name, kind in struct._fields_:
        start = getattr(struct, name).offset
        if kind is ctypes.c_void_p:
            offsets.append(start)
        elif issubclass(kind, ctypes.Structure):
            offsets += [start + offset for offset in _pointer_offsets(kind)]
    return offsets


class _Kind(NamedTuple):
    shape: Shape
    dtype: DType
    strides: Shape | None = None

    @classmethod
    def of(cls, array: Array) -> _Kind:
        return cls(array.shape, array.dtype, array.strides)


def _start_of(slot: int) -> int:
    return MADE_UP | slot << SLOT_SHIFT | ORIGIN


def _array_at(gpu: Gpu, address: int, kind: _Kind, owner: Any = None) -> Array:
    cuda = gpu.xp.cuda
    pointer = cuda.MemoryPointer(cuda.UnownedMemory(address, ORIGIN, owner, gpu.index), 0)
    return gpu.xp.ndarray(kind.shape, kind.dtype, pointer, kind.strides)


class Program:
    """Call it with the address of each array of the operands, after three for its own use."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.scratch_bytes = self.counter_bytes = self.partial_bytes = 0
        self.steps: list[Callable[[], None]] = []
        self.patches: list[tuple[Any, int, int, int]] = []  # words, which, slot, offset
        self.jobs: list[Any] = []  # which the steps know only by their addresses
        self._one_caller, self._allocate = threading.Lock(), gpu.xp.cuda.alloc

    def __call__(self, addresses: list[int]) -> None:
        # The pool has an arena for each stream, so other work gets this memory only behind ours.
        if self.scratch_bytes:
            scratch = self._allocate(self.scratch_bytes)
            addresses[SCRATCH] = scratch.ptr
        if self.partial_bytes:
            workspace = self.gpu.workspace(self.counter_bytes, self.partial_bytes)
            addresses[COUNTERS], addresses[PARTIALS] = workspace[:2]
        with self._one_caller:
            for words, which, slot, offset in self.patches:
                words[which] = addresses[slot] + offset
            for step in self.steps:
                step()


class _Lease:
    """Part of a program's scratch, which is free again when no array refers to this."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop


class Recorder(Gpu):
    """A GPU that adds to a program whatever it is asked to do."""

    def __init__(self, gpu: Gpu) -> None:
        vars(self).update(vars(gpu))
        self.program, self._leases = Program(gpu), weakref.WeakSet[_Lease]()

    def made_up(self, slot: int, offset: int, kind: _Kind, owner: Any = None) -> Array:
        return _array_at(self, _start_of(slot) + offset, kind, owner)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        size, start = round_up(math.prod(shape) * dtype.itemsize, SCRATCH_ALIGNMENT), 0
        for lease in sorted(self._leases, key=lambda lease: lease.start):
            if lease.start >= start + size:
                break
            start = lease.stop
        self._leases.add(lease := _Lease(start, start + size))
        self.program.scratch_bytes = max(self.program.scratch_bytes, lease.stop)
        return self.made_up(SCRATCH, start, _Kind(shape, dtype), lease)

    def zeros(self, shape: Shape, dtype: DType) -> Array:
        array = self.empty(shape, dtype)
        words, size = self._relocated([self.address(array)]), array.nbytes
        fill, stream = self.xp.cuda.runtime.memsetAsync, self.stream
        self.program.steps.append(lambda: fill(words[0], 0, size, stream().ptr))
        return array

    def workspace(self, counter_bytes: int, size: int) -> Workspace:
        program = self.program
        program.counter_bytes = max(program.counter_bytes, counter_bytes)
        program.partial_bytes = max(program.partial_bytes, size)
        return Workspace(_start_of(COUNTERS), _start_of(PARTIALS), size, ())

    def call(self, function: Callable[..., Any], *arguments: Any) -> None:
        gpu = self.program.gpu
        words = self._relocated(
            [x.data.ptr if isinstance(x, gpu.xp.ndarray) else 0 for x in arguments]
        )
        kinds = [_Kind.of(x) if at else x for at, x in zip(words, arguments, strict=True)]

        def step() -> None:
            given = zip(words, kinds, strict=True)
            function(*(_array_at(gpu, at, kind) if at else kind for at, kind in given))

        self.program.steps.append(step)

    def launch(
        self,
        kernel: Kernel,
        job: Any,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        layers: int = 1,
    ) -> None:
        words = memoryview(bytearray(job)).cast("Q")  # a copy, since the caller may go on with it
        self._patch(words, [offset // 8 for offset in _pointer_offsets(job.__class__)])
        self.program.jobs.append(job := type(job).from_buffer(words))
        self.program.steps.append(
            self._launcher(kernel, job, blocks, threads, shared_bytes, layers)
        )

    def _relocated(self, addresses: list[int]) -> list[int]:
        self._patch(addresses, range(len(addresses)))
        return addresses

    def _patch(self, words: Any, pointers: Sequence[int]) -> None:
        for which in pointers:
            if words[which] >= MADE_UP:
                slot, place = divmod(words[which] - MADE_UP, 1 << SLOT_SHIFT)
                self.program.patches.append((words, which, slot, place - ORIGIN))


def record(gpu: Gpu, function: Callable[..., Any], operands: Sequence[Any]) -> Program:
    """What `function(gpu, *operands)` does, to any operands that `locate` gives the same key."""
    recorder, slots = Recorder(gpu), iter(range(FIRST_OPERAND, 1 << 10))

    def stand_in(array: Array) -> Array:
        skew = array.data.ptr % VECTOR_BYTES
        return recorder.made_up(next(slots), skew, _Kind.of(array))

    def converted(operand: Any) -> Any:
        if isinstance(operand, gpu.xp.ndarray):
            return stand_in(operand)
        return operand if operand is None else operand.converted(stand_in)

    function(recorder, *map(converted, operands))
    # An operand's address is given whole, so take off the skew that its stand-in began with.
    skews = [0] * FIRST_OPERAND + [at % VECTOR_BYTES for at in locate(operands)[1][FIRST_OPERAND:]]
    patches = recorder.program.patches
    patches[:] = [(words, i, slot, offset - skews[slot]) for words, i, slot, offset in patches]
    return recorder.program


def locate(operands: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The strides and alignment of dense arrays, `Parts` or `Tiled` weights, and the addresses.

    Grids are read an item at a time, so their alignment does not matter.
    """
    key: list[Any] = []
    addresses = [0, 0, 0]
    for operand in operands:
        kind = type(operand)
        if kind is Tiled:
            key.append(operand.global_strides)
            addresses += operand.addresses
        elif kind is Parts:
            key += operand.scale_bits.strides, operand.words.strides
            addresses += (address := operand.words.data.ptr), operand.scale_bits.data.ptr
            key.append(address % VECTOR_BYTES)
            for grid in operand.affine, operand.global_scale, operand.global_offset:
                if grid is not None:
                    key.append(grid.strides)
                    addresses.append(grid.data.ptr)
        elif operand is not None:
            addresses.append(address := operand.data.ptr)
            key += operand.strides, address % VECTOR_BYTES
    return key, addresses


def replaying(
    gpu: Gpu, prepare: Callable[[Sequence[Any]], Callable[..., Any]]
) -> Callable[..., Any]:
    """A plan, for operands of one description. `prepare` makes a program from the first of them."""
    programs: dict[Any, Callable[..., Any]] = {}

    def run(*operands: Any) -> None:
        details, addresses = locate(operands)
        details.append(gpu.pinned)
        program = programs.get(key := tuple(details))
        if program and gpu.is_ready():
            program(addresses)
            return
        with gpu.active():
            if program is None:
                if len(programs) >= MOST_PROGRAMS:
                    programs.clear()
                program = programs[key] = prepare(operands)
            program(addresses)

    return run


def recorded(gpu: Gpu, function: Callable[..., Any]) -> Callable[..., Any]:
    """The plan that does what `function(gpu, *operands)` does."""
    return replaying(gpu, partial(record, gpu, function))
