"""torch's CUDA tensors as CuPy arrays and back, without a copy. torch is never imported here.

Work on a tensor goes on torch's current stream, in memory from torch's allocator. torch's own rules
for streams and graphs then hold for the results, and no second pool competes for the GPU's memory.

Where the two libraries' current streams differ, each waits for the other as memory changes hands:
before the borrower's first use, and before the lender's allocator can use it again.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

from ..._common import Array, DType
from . import devices, graphs
from .gpu import Gpu
from .memory import lasting

LEGACY_STREAM = 1  # the default one, under a name that never means a stream for each thread


class _Handle(NamedTuple):
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


def _streams(tensor: Any) -> tuple[Gpu, Any, Any]:
    """A tensor's GPU, and the current streams there: CuPy's, and torch's if that is another."""
    gpu = devices.backend(tensor.device.index).gpu
    ours, pointer = gpu.stream(), sys.modules["torch"].cuda.current_stream(gpu.index).cuda_stream
    if ours.ptr in (pointer, handle := pointer or LEGACY_STREAM):
        return gpu, ours, None
    return gpu, ours, gpu.xp.cuda.Stream.from_external(_Handle(handle))


def _order(gpu: Gpu, first: Any, then: Any, *held_until_then: Any) -> None:
    """Have one stream wait for another. No wait may cross the edge of a capture."""
    if first and then:
        with gpu.xp.cuda.Device(gpu.index):
            if not any(s.ptr > LEGACY_STREAM and s.is_capturing() for s in (first, then)):
                then.wait_event(first.record())


@cache
def _memory_type() -> Any:
    class Loan(devices.import_cupy().cuda.UnownedMemory):  # type: ignore[misc]
        tensor: Any = None  # which `backends.tensor_under` finds
        is_allocation = False

    return Loan


def _loan(gpu: Gpu, address: int, owner: Any, lender: Any = None, borrower: Any = None) -> Any:
    """A pointer that keeps `owner` alive."""
    memory = _memory_type()(address, owner.nbytes, owner, gpu.index)
    if lender and borrower:
        weakref.finalize(memory, _order, gpu, borrower, lender, owner).atexit = False
    return gpu.xp.cuda.MemoryPointer(memory, 0)


def _loaned(gpu: Gpu, array: Array, *streams: Any) -> Array:
    pointer = _loan(gpu, array.data.ptr, array, *streams)
    return gpu.xp.ndarray(array.shape, array.dtype, pointer, array.strides)


class _Allocator(NamedTuple):
    gpu: Gpu
    like: Any
    streams: tuple[Any, ...]
    outlasts_graphs: bool

    def __call__(self, size: int) -> Any:
        block = self.like.new_empty(size, dtype=sys.modules["torch"].uint8)
        pointer = _loan(self.gpu, block.data_ptr(), block, *self.streams)
        pointer.mem.tensor, pointer.mem.is_allocation = block, True
        return pointer


def borrow(tensor: Any) -> Array:
    """An array on a tensor's memory, for CuPy's current stream."""
    gpu, ours, theirs = _streams(tensor)
    with gpu.xp.cuda.Device(gpu.index):
        array = _loaned(gpu, gpu.xp.from_dlpack(tensor.__dlpack__(stream=-1)), theirs, ours)
    _order(gpu, theirs, ours)
    array.data.mem.tensor = tensor
    return array


def anonymous(array: Array) -> Array:
    """The same array, with no sign that its memory is a tensor's."""
    return _loaned(devices.backend(array.data.device_id).gpu, array)


@cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)  # a name takes NumPy microseconds


def lend(array: Array, like: Any) -> Any:
    """A tensor on an array's memory, for torch's current stream."""
    torch, memory, size = sys.modules["torch"], array.data.mem, array.itemsize
    gpu, ours, theirs = _streams(like)
    if min(array.strides, default=0) < 0:  # which torch does not have
        with gpu.active():
            return lend(array.copy(), like)
    _order(gpu, ours, theirs)
    if not getattr(memory, "is_allocation", False) or not array.size:
        return torch.from_dlpack(_loaned(gpu, array, ours, theirs).__dlpack__(stream=-1))
    strides, offset = (
        [step // size for step in array.strides],
        (array.data.ptr - memory.ptr) // size,
    )
    items = memory.tensor.view(_torch_type(array.dtype))
    return items.as_strided(array.shape, strides, offset)


@contextmanager
def on_stream_of(tensor: Any, hands_back: bool) -> Iterator[None]:
    """Work as torch would on this tensor's GPU. If `hands_back`, the results are for CuPy."""
    gpu, ours, theirs = _streams(tensor)
    if theirs and gpu.is_capturing():  # CuPy is capturing, and torch's stream is no part of it
        yield
        return
    # torch's own captures have a pool of their own, but it knows nothing of CuPy's.
    allocate = _Allocator(gpu, tensor, (theirs, ours) * hands_back, not graphs.is_cupys(ours))
    _order(gpu, ours, theirs)
    with gpu.xp.cuda.Device(gpu.index), theirs or nullcontext():
        with gpu.xp.cuda.using_allocator(allocate):
            yield
    if hands_back:
        _order(gpu, theirs, ours)


def outside_pools() -> AbstractContextManager[Any]:
    """Allocate what must outlive a call of torch's. `memory` says why."""
    cupy = devices.import_cupy()
    return cupy.cuda.using_allocator(partial(lasting, cupy))
