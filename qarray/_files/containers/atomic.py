"""Replacing a file or a folder all at once, or not at all."""

from __future__ import annotations

import errno
import operator
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `path` if the block ends without an error.

    The old file is unlinked rather than overwritten, so arrays that map it keep their values.
    """
    target = path.resolve()  # write through a link, as open() does
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a regular file; pass a file's path")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    folder = Path(tempfile.mkdtemp(prefix=".qarray-partial-", dir=target.parent))
    try:
        draft = folder / "draft"
        draft.touch()  # shows which mode a new file gets here; a writer may pick a stricter one
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        _sync(draft, os.O_RDWR)
        draft.chmod(mode)
        draft.replace(target)
        with suppress(OSError):  # not every system can sync a folder
            _sync(target.parent, os.O_RDONLY)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` if the block ends without an error.

    Each file gets the mode of the one that it replaces.
    """
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if target.exists() and not target.is_dir():
        raise ValueError(f"{path} exists and is not a folder; pass a folder's path")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", str(path))
    if Path.cwd().is_relative_to(target):
        raise ValueError(f"{path} is the current folder, which cannot be replaced; name a new one")
    folder = Path(tempfile.mkdtemp(prefix=".qarray-partial-", dir=target.parent))
    draft, old = folder / "draft", folder / "old"
    try:
        draft.mkdir()
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                _sync(file, os.O_RDWR)
        if target.exists():
            _copy_modes(target, draft)
            target.rename(old)
        draft.rename(target)
        with suppress(OSError):
            _sync(target.parent, os.O_RDONLY)
    finally:
        if old.exists() and draft.exists():  # stopped between the two renames
            old.rename(target)
        shutil.rmtree(folder, ignore_errors=True)


def _copy_modes(old: Path, new: Path) -> None:
    for path in [*new.rglob("*"), new]:
        twin = old / path.relative_to(new)
        # Shards change their names with their number, and private weights must stay private.
        peers = [twin] if twin.exists() else old.glob(f"*{path.suffix}") if path.suffix else []
        if modes := [stat.S_IMODE(peer.stat().st_mode) for peer in peers if peer.exists()]:
            path.chmod(reduce(operator.and_, modes))


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
