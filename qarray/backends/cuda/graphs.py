"""Memory for CUDA graphs.

A graph holds addresses and nothing else. If memory went back to CuPy's pool after a capture, each
replay would write over whichever array had been given it since.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

_kept_for_good: list[Any] = []


def _owner(stream: Any) -> list[Any] | None:
    """The list that CuPy will hand to the graph, if CuPy began a capture on this stream."""
    return getattr(stream, "_graph_host_funcargs", None)


def is_cupys(stream: Any) -> bool:
    return _owner(stream) is not None


def notes(stream: Any) -> dict[Any, Any]:
    """What the calls of one capture share. They can only if the capture is CuPy's."""
    if (owner := _owner(stream)) is None:
        return {}
    if not owner or not isinstance(owner[0], dict):
        owner.insert(0, {})
    return owner[0]


def _keep(stream: Any, memory: Any) -> None:
    owner = _owner(stream)
    (_kept_for_good if owner is None else owner).append((memory,))


class _Keeping:
    outlasts_graphs = True  # as torch's allocator does too

    def __init__(self, allocate: Any, stream: Any) -> None:
        self.allocate, self.stream = allocate, stream

    def __call__(self, size: int) -> Any:
        _keep(self.stream, memory := self.allocate(size))
        return memory


def keeping_allocations(cupy: Any, stream: Any) -> AbstractContextManager[Any]:
    allocate = cupy.cuda.get_allocator()
    if getattr(allocate, "outlasts_graphs", False):
        return nullcontext()
    return cupy.cuda.using_allocator(_Keeping(allocate, stream))
