"""Choosing among ways to make a product, by timing each once on the device.

`QARRAY_CUDA_MATMUL` is "measure", "fixed" for the estimate, or the path to take wherever it can.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._common import unknown_name
from . import compiler, disk
from .gpu import Gpu

PATHS = ("fused", "tensor", "scaled", "general", "cublas")
ROUNDS, CALLS = 2, 3
MARGIN = 1.05  # by which a path must beat the estimate, so that noise seldom decides


def milliseconds(gpu: Gpu, run: Callable[[], object]) -> float:
    """The least time of a few calls in a row. Waits."""
    run()
    events = [gpu.xp.cuda.Event() for _ in range(ROUNDS + 1)]
    events[0].record()
    for event in events[1:]:
        for _ in range(CALLS):
            run()
        event.record()
    events[-1].synchronize()
    return min(map(gpu.xp.cuda.get_elapsed_time, events, events[1:])) / CALLS


def pinned_path(gpu: Gpu) -> str | None:
    if gpu.pinned not in (settings := ("measure", "fixed", *PATHS)):
        raise unknown_name("QARRAY_CUDA_MATMUL", gpu.pinned, settings)
    return gpu.pinned if gpu.pinned in PATHS else None


def choose(
    gpu: Gpu, kind: object, rivals: Sequence[str], runner: Callable[[str], Callable[[], object]]
) -> str:
    """The fastest of `rivals` for products of this `kind`. The estimate is the first."""
    if len(rivals) == 1 or gpu.pinned != "measure":
        return rivals[0]
    path = disk.path_for("choice", compiler.sources(), gpu.model, gpu.processors, kind, rivals)
    if path not in gpu.choices:
        if (stored := disk.read(path)) is not None:
            gpu.choices[path] = stored.decode()
        elif gpu.is_capturing():
            return rivals[0]
        else:
            times = {name: milliseconds(gpu, runner(name)) for name in rivals}
            times[rivals[0]] /= MARGIN
            gpu.choices[path] = min(times, key=times.__getitem__)
            disk.write(path, gpu.choices[path].encode())
    return gpu.choices[path]
