"""Keeping finished work on disk, so that it takes no memory and outlives a killed process."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from .._files import sharding
from .._files.formats.native_folder import ENCODING
from .._files.reading import load
from .._files.writing import entry_of
from .plan import Job

Arrays = Mapping[str, Any]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def _name_of(job: Job) -> str:
    return f"{job.weights[0].name} in {job.layout}"


class Journal:
    """Arrays by the name of the work that made them. A record is whole, or it is absent."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str) -> Path:
        return self.folder / _digest(name)

    def has(self, job: Job) -> bool:
        return self._path(_name_of(job)).is_file()

    def run(self, job: Job, hessian: Any = None, shift: Any = None, peak: float = 0) -> Any:
        """The job's array. The largest magnitude among its layer's inputs is kept with it."""
        return self.kept(
            _name_of(job),
            lambda: {"array": job.run(hessian, shift).to_device("cpu"), "peak": np.float32(peak)},
        )["array"]

    def peak(self, job: Job) -> float:
        """0 if its inputs were not measured."""
        if not self.has(job):
            return 0
        with load(self._path(_name_of(job))) as stored:
            return float(stored["peak"])

    def kept(self, name: str, make: Callable[[], Arrays]) -> Arrays:
        """The record, which is made first if there is none."""
        if self._path(name).is_file():
            with load(self._path(name)) as stored:
                return {key: entry.read() for key, entry in stored._entries.items()}
        arrays, draft = make(), self._path(name).with_suffix(f".{os.getpid()}")
        sharding.write_file(ENCODING, draft, {k: entry_of(k, v) for k, v in arrays.items()})
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(self._path(name))
        return arrays


@contextmanager
def resuming(target: Path, options: object, sources: Iterable[Path]) -> Iterator[Journal]:
    """The journal of a conversion. It stays if that is stopped, as by a kill or a lack of memory.

    A refusal, which would only come again, removes it, and so does a full disk.
    What other options or other versions of the `sources` left behind is thrown away.
    """
    stats = {str(path.resolve()): path.stat() for path in sources if path.is_file()}
    files = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    target = target.resolve()
    home = target.parent / f".{target.name[:200]}.qarray-resume"
    home.mkdir(mode=0o700, exist_ok=True)
    if home.is_symlink() or (hasattr(os, "getuid") and home.stat().st_uid != os.getuid()):
        raise ValueError(f"{home} is not a folder of yours; remove it, or choose another target")
    folder = home / _digest(repr((__version__, options, files)))
    for stale in *home.iterdir(), *folder.glob(".qarray-partial-*"):
        if stale != folder:
            shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    stopped = False
    try:
        yield Journal(folder)
    except BaseException as error:
        stopped = not isinstance(error, ValueError | OSError) and any(folder.glob("*"))
        raise
    finally:
        if not stopped:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # another conversion to this target has begun
                home.rmdir()
