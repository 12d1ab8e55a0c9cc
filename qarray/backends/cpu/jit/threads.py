"""Running a kernel's units on Numba's number of threads.

`prange` is not used, for three reasons: its OpenMP layer kills a forked child, its workqueue
layer aborts under two Python threads, and its idle threads spin long enough to slow a BLAS call
in between many times over. These workers claim shares of the work with atomics, spin briefly and
then sleep. The caller works too, and never waits for a worker that has claimed nothing.
"""

from __future__ import annotations

import os
import platform
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba.np.ufunc import parallel

from ...._common import Array
from .compiler import Kernel, compiled
from .emitter import CACHE_LINE, SCRATCH_BYTES, Emitter
from .isa import ISAS
from .vectors import I32, I64, Pointer, Value, Variable, call

PARALLEL_WORK = 200_000  # in values decoded, or their like: about 30 µs, the cost of a wake-up
SHARES_PER_THREAD = 16
IDLE_SPINS = 4000  # 50 to 250 µs, by processor: enough to bridge the Python between two calls

# Slots of the shared state. Those that are polled have a cache line each.
_UNCLAIMED, _FINISHED, _FLAGS = 0, 16, 17
_KERNEL, _ARGUMENTS, _UNITS, _SHARES, _THREADS = range(32, 37)


def _pause(g: Emitter) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        call(g.builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine().lower() in ("aarch64", "arm64"):
        call(g.builder, "llvm.aarch64.isb", ir.VoidType(), g.index(15).to(I32))


def _work(g: Emitter, state: Pointer, rank: Value, patience: Value, scratch: Pointer) -> None:
    """Run shares until none has appeared for `patience` spins."""
    idle, unclaimed = Variable(g.index(0)), state + _UNCLAIMED
    with g.repeat(lambda: idle.value <= patience):
        left = unclaimed.load_atomic()
        wanted = (left > 0) & (rank < (state + _THREADS).load_atomic())
        with g.branch(wanted) as (claim, wait):
            with wait:
                idle.value += 1
                _pause(g)
            with claim:
                swap = g.builder.cmpxchg(unclaimed.ir, left.ir, (left - 1).ir, "acq_rel", "acquire")
                with g.when(Value(g.builder, g.builder.extract_value(swap, 1))):
                    units, shares = state[_UNITS], state[_SHARES]
                    share = shares - left
                    first, last = (units * (share + end) // shares for end in (0, 1))
                    flags = g.call_kernel(state[_KERNEL], state[_ARGUMENTS], first, last, scratch)
                    (state + _FLAGS).atomic("or", flags)
                    (state + _FINISHED).atomic("add", g.index(1))
                    idle.value = g.index(0)


def take_part(
    g: Emitter,
    state: Pointer,
    rank: Value,
    kernel: Value,
    block: Value,
    units: Value,
    threads: Value,
) -> Value:
    """Rank 0 posts a job, works on it and waits for its end. Other ranks only work."""
    state, leads = state.view(I64), rank.equals(0)
    shares = units.min(threads * SHARES_PER_THREAD)
    with g.when(leads):
        job = {_KERNEL: kernel, _ARGUMENTS: block, _UNITS: units, _SHARES: shares}
        job |= {_THREADS: threads, _FINISHED: g.index(0), _FLAGS: g.index(0), _UNCLAIMED: shares}
        for slot, value in job.items():
            (state + slot).atomic("xchg", value)
    _work(g, state, rank, leads.select(0, g.index(IDLE_SPINS)), g.buffer(I64, 0))
    with g.when(leads), g.repeat(lambda: (state + _FINISHED).load_atomic() < shares):
        _pause(g)
    return (state + _FLAGS).load_atomic()


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._memory = np.empty(SCRATCH_BYTES + CACHE_LINE, np.uint8)
        self.address = -(-self._memory.ctypes.data // CACHE_LINE) * CACHE_LINE


_scratch = _Scratch()
_BYTES_FIELD = bytes.__basicsize__ - 1  # where a bytes object's content starts


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}q").pack


_pack_job = _packer(6)


class _Pool:
    def __init__(self) -> None:
        self.busy = threading.Lock()
        self._state = np.zeros(48, np.int64)
        self._bells: list[threading.Lock] = []
        self._driver: Kernel | None = None

    def _serve(self, driver: Kernel, rank: int, bell: threading.Lock) -> None:
        arguments = _pack_job(id(self._state), rank, 0, 0, 0, 0)
        while bell.acquire():
            driver.call(arguments, 0, 0, _scratch.address)

    def _hire(self, driver: Kernel, workers: int) -> None:
        while len(self._bells) < workers:
            bell = threading.Lock()
            arguments = (driver, len(self._bells) + 1, bell)
            try:
                threading.Thread(None, self._serve, "qarray", arguments, daemon=True).start()
            except RuntimeError:  # at a thread limit or at exit: the caller does the work
                return
            self._bells.append(bell)

    def run(self, kernel: Kernel, block: bytes, units: int, threads: int) -> int:
        driver = self._driver = self._driver or compiled(take_part, ISAS["portable"])
        if len(self._bells) < threads - 1:
            self._hire(driver, threads - 1)
        for bell in self._bells[: threads - 1]:
            if bell.locked():
                bell.release()
        job = _pack_job(
            id(self._state), 0, kernel.address, id(block) + _BYTES_FIELD, units, threads
        )
        return driver.call(job, 0, 0, _scratch.address)


_pool = _Pool()


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def thread_count() -> int:
    # Until someone sets a number, asking for it would start Numba's own pool for nothing.
    if getattr(parallel, "_is_initialized", True):
        return numba.get_num_threads()
    return numba.config.NUMBA_NUM_THREADS


class Launch:
    """A kernel with its units and its last arguments fixed. A call supplies the first arrays.

    `work` says whether threads would pay. A call returns the flags of all units.
    """

    __slots__ = ("_fixed", "_kept", "_kernel", "_pack", "_parallel", "_units")

    def __init__(
        self, kernel: Kernel, units: int, work: int, arrays: Sequence[Array] = (), *integers: int
    ) -> None:
        self._kernel, self._units, self._kept = kernel, units, arrays
        self._parallel = work >= PARALLEL_WORK and units > 1
        fixed = len(arrays) + len(integers)
        self._fixed = _packer(fixed)(*map(id, arrays), *integers)
        self._pack = _packer(kernel.arguments - fixed)

    def __call__(self, *arrays: Array) -> int:
        block = self._pack(*map(id, arrays)) + self._fixed
        if self._parallel and (threads := min(thread_count(), self._units)) > 1:
            pool = _pool
            if pool.busy.acquire(False):  # else another Python thread has the workers
                try:
                    return pool.run(self._kernel, block, self._units, threads)
                finally:
                    pool.busy.release()
        return self._kernel.call(block, 0, self._units, _scratch.address)


def launch(kernel: Kernel, units: int, work: int, arrays: Sequence[Array], *integers: int) -> int:
    return Launch(kernel, units, work, arrays, *integers)()
