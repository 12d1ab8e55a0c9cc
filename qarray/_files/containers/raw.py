"""An open file that hands out arrays, by reading or by mapping."""

from __future__ import annotations

import io
import math
import mmap
import os
import stat
import threading
from pathlib import Path

import numpy as np

from ..._common import Array, DType, Shape

DAMAGED = "the file is cut or corrupt; copy or download it again"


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

    def read_into(self, buffer: memoryview, start: int) -> int:
        """Fill `buffer` as far as the file goes, and return how many bytes that took."""
        done = 0
        while done < len(buffer):  # one call reads at most 2 GiB
            rest, at = buffer[done : done + (1 << 30)], start + done
            if hasattr(os, "preadv"):  # a forked child shares the offset, so it is never used
                count = os.preadv(self._file.fileno(), [rest], at)
            else:  # Windows, which does not fork
                with self._lock:
                    self._file.seek(at)
                    count = self._file.readinto(rest)
            if not count:
                break
            done += count
        return done

    def bytes_at(self, start: int, count: int) -> bytes:
        """Up to `count` bytes."""
        buffer = memoryview(bytearray(max(min(count, self.size - start), 0)))
        return bytes(buffer[: self.read_into(buffer, start)])

    def array_at(self, start: int, shape: Shape, dtype: DType, tensor: str) -> Array:
        """A C-ordered, aligned array. If it is mapped, it is read-only."""
        count = math.prod(shape) * dtype.itemsize
        cut = "the file was cut after it was opened; load it again"
        if os.fstat(self._file.fileno()).st_size < self.size:
            raise self.error(cut, tensor)
        if self._mapped and count and start % dtype.alignment == 0:
            if (view := self._map) is None:
                view = self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(view, np.uint8, count, start).view(dtype).reshape(shape)
        array = np.empty(shape, dtype)
        if self.read_into(array.reshape(-1).view(np.uint8).data, start) < count:
            raise self.error(cut, tensor)
        return array
