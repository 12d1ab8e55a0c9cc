"""Device memory that outlives the call which asked for it.

It comes straight from the driver. The current allocator may be torch's, and torch may be lending
from a graph's pool, even outside a capture. `torch.compile` raises if anything stays in that pool.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from ..._common import round_up
from . import graphs

COUNTER_BYTES = 16 << 10  # the most that one launch needs
RESERVE_BYTES = 2 << 20  # of counters, which serves several thousand captured launches
SECTOR_BYTES = 32
PER_THREAD_STREAM = 2  # one handle, for a stream of each thread


def lasting(cupy: Any, size: int) -> Any:
    """A pointer to memory that goes back to the driver when it is dropped."""
    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


class Workspace(NamedTuple):
    """Where the splits of a product meet. Hold it until the launch is queued."""

    counters: int  # the address of zeros, which each launch leaves zero
    partials: int
    size: int  # of the partial sums
    owners: tuple[Any, ...]


class Workspaces:
    """One GPU's. Work that may run at the same time never shares one."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._lock = cupy, threading.Lock()
        self.of_streams: dict[Any, Workspace] = {}
        self._reserve: Any = None
        self._reserved = 0

    def of_stream(self, stream: int, size: int) -> Workspace:
        """For a stream that is not capturing. The first call on a GPU waits."""
        key = (stream, threading.get_ident()) if stream == PER_THREAD_STREAM else stream
        found = self.of_streams.get(key)
        if found is None or found.size < size:
            self._make_reserve()
            memory = lasting(self._cupy, COUNTER_BYTES + size)
            memory.memset_async(0, COUNTER_BYTES)
            found = Workspace(memory.ptr, memory.ptr + COUNTER_BYTES, size, (memory,))
            self.of_streams[key] = found
        return found

    def _make_reserve(self) -> None:
        with self._lock:
            if self._reserve is None:
                reserve = lasting(self._cupy, RESERVE_BYTES)
                reserve.memset_async(0, RESERVE_BYTES)
                self._cupy.cuda.get_current_stream().synchronize()  # a graph may run on any stream
                self._reserve = reserve

    def of_capture(self, stream: Any, counter_bytes: int, size: int) -> Workspace:
        """The partial sums are the graph's scratch. The counters cannot be, since other work in
        the graph would write over them, and clearing them would put a node before each product.
        """
        shared = graphs.notes(stream)
        if shared.get("size", 0) < size:
            shared.update(size=size, partials=self._cupy.cuda.alloc(size))
        counters = self._counters(round_up(counter_bytes, SECTOR_BYTES))
        return Workspace(counters.ptr, shared["partials"].ptr, size, (counters, shared["partials"]))

    def _counters(self, size: int) -> Any:
        """Nothing says when a graph is gone, so the reserve is handed out once."""
        with self._lock:
            if self._reserve is not None and self._reserved + size <= RESERVE_BYTES:
                self._reserved += size
                return self._reserve + (self._reserved - size)
        counters = self._cupy.cuda.alloc(size)
        counters.memset_async(0, size)
        return counters
