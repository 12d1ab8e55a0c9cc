"""What is slow to make, kept in files beside CuPy's own cache of kernels."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def path_for(name: str, *key: object) -> Path:
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    return folder / f"qarray-{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.bin"


def read(path: Path) -> bytes | None:
    """None if the file is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # without a writable cache, the next process makes it again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, path)
