"""An open file that hands out arrays, by reading or by mapping."""

from __future__ import annotations

import io
import math
import mmap
import os
import stat
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ..._common import Array, DType, Shape

MAX_RANK = 32


def is_shape(value: Any) -> bool:
    """Whether a value from a header is a shape that NumPy can allocate, even when empty."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_RANK
        and all(type(size) is int and 0 <= size < 2**56 for size in value)
        and math.prod(size or 1 for size in value) < 2**56
    )


class RawFile:
    """Holds its descriptor, so it keeps reading the same file after a save replaces the path."""

    def __init__(self, path: Path, mapped: bool) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait forever
            raise ValueError(f"{path} is not a regular file")
        self.path, self._mapped = path, mapped
        self._file = io.FileIO(path)
        self.size = os.fstat(self._file.fileno()).st_size
        self._map: mmap.mmap | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()
        self._map = None  # unmapped once the last array on it has gone

    def error(self, problem: str, tensor: str | None = None) -> ValueError:
        where = "" if tensor is None else f"tensor {tensor!r}: "
        return ValueError(f"{self.path}: {where}{problem}")

    def refuse_pointer(self, start: bytes) -> None:
        if start.startswith(b"version https://git-lfs"):
            raise self.error("it is a Git LFS pointer, not the file itself; run `git lfs pull`")

    def bytes_at(self, start: int, count: int) -> bytes:
        """Up to `count` bytes."""
        with self._lock:
            self._file.seek(start)
            return self._file.read(count)

    def array_at(self, start: int, shape: Shape, dtype: DType, tensor: str) -> Array:
        """A C-ordered, aligned array. If it is mapped, it is read-only."""
        count = math.prod(shape) * dtype.itemsize
        cut = "the file was cut after it was opened; load it again"
        with self._lock:
            if os.fstat(self._file.fileno()).st_size < self.size:
                raise self.error(cut, tensor)
            if self._mapped and count and start % dtype.alignment == 0:
                if self._map is None:
                    self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
                return np.frombuffer(self._map, np.uint8, count, start).view(dtype).reshape(shape)
            array = np.empty(shape, dtype)
            unread = array.reshape(-1).view(np.uint8).data
            self._file.seek(start)
            while unread:  # one call reads at most 2 GiB
                if not (done := self._file.readinto(unread)):
                    raise self.error(cut, tensor)
                unread = unread[done:]
            return array
