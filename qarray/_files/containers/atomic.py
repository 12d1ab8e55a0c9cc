"""Replacing a file or a folder all at once, or not at all."""

from __future__ import annotations

import ctypes
import errno
import operator
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's fcntl.h and fs.h


def check_file(path: Path) -> Path:
    """The file that `replacing` would replace, or the reason why it cannot."""
    target = path.resolve()  # write through a link, as open() does
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} exists and is not a regular file; pass a file's path")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))
    return target


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A path to write, which takes the place of `path` if the block ends without an error.

    The old file is unlinked rather than overwritten, so arrays that map it keep their values.
    """
    target = check_file(path)
    folder = Path(tempfile.mkdtemp(prefix=".qarray-partial-", dir=scratch or target.parent))
    try:
        draft = folder / "draft"
        draft.touch()  # shows which mode a new file gets here; a writer may pick a stricter one
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        yield draft
        _sync(draft, os.O_RDWR)
        draft.chmod(mode)
        try:
            draft.replace(target)
        except PermissionError as error:  # as Windows raises for a file that is open or mapped
            advice = "It cannot be replaced; close whatever has it open, or choose another name"
            raise PermissionError(error.errno, advice, str(path)) from error
        _sync_folder(target.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_folder(path: Path, others: Callable[[], Iterable[Path]]) -> Path:
    """The folder that `replacing_folder` would replace, or the reason why it cannot."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(path.parent))
    if target.exists() and not target.is_dir():
        raise ValueError(f"{path} exists and is not a folder; pass a folder's path")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", str(path))
    if Path.cwd().is_relative_to(target):
        raise ValueError(f"{path} is the current folder, which cannot be replaced; name a new one")
    for name in others():
        raise _would_lose(path, name)
    return target


@contextmanager
def replacing_folder(
    path: Path, others: Callable[[], Iterable[Path]], scratch: Path | None = None
) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path` if the block ends without an error.

    `others` lists the files in `path` that must not be lost, relative to it. Each new file gets
    the mode of the one that it replaces.
    """
    target = check_folder(path, others)
    folder = Path(tempfile.mkdtemp(prefix=".qarray-partial-", dir=scratch or target.parent))
    draft = folder / "draft"
    try:
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _sync(file, os.O_RDWR)
        if target.exists():
            _copy_modes(target, draft)
        for name in others():  # which arrived while the draft was written
            if not (target / name).is_dir() or (target / name).is_symlink():
                if (draft / name).exists():
                    raise _would_lose(path, name)
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(target / name, draft / name, follow_symlinks=False)
        _sync_folder(draft)
        if not target.exists():
            draft.rename(target)
        elif not _exchanged(draft, target):
            _swap_in_steps(draft, target)
        _sync_folder(target.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _would_lose(folder: Path, name: Path) -> ValueError:
    return ValueError(
        f"{folder} holds {str(name)!r}, which replacing the folder would lose; "
        "move that, or choose another folder"
    )


def _exchanged(one: Path, other: Path) -> bool:
    """Swap two folders in one step, which only Linux can, on most of its file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _swap_folder(target: Path) -> Path:
    """Where both models wait during a swap. Its name is fixed, so that `restore` finds it."""
    return target.parent / f".{target.name[:200]}.qarray-swap"


def _swap_in_steps(draft: Path, target: Path) -> None:
    swap = _swap_folder(target)
    swap.mkdir()
    try:
        draft.rename(swap / "new")
        target.rename(swap / "old")
        (swap / "new").rename(target)
    finally:
        restore(target)


def restore(path: Path) -> None:
    """If a process was killed while it swapped this folder, put the old model back."""
    target = Path(os.path.realpath(path))
    swap = _swap_folder(target)
    if not os.path.isdir(swap):
        return
    if (swap / "old").exists() and (swap / "new").exists():
        if target.is_dir() and not any(target.iterdir()):
            target.rmdir()
        if target.exists():
            raise ValueError(
                f"replacing {path} was interrupted, and something else is there now; the old model "
                f"is in {swap / 'old'}. Move it out, and delete {swap}"
            )
        (swap / "old").rename(target)
    shutil.rmtree(swap, ignore_errors=True)


def _copy_modes(old: Path, new: Path) -> None:
    for path in [*new.rglob("*"), new]:
        twin = old / path.relative_to(new)
        # Shards change their names with their number, and private weights must stay private.
        peers = [twin] if twin.exists() else old.glob(f"*{path.suffix}") if path.suffix else []
        if modes := [stat.S_IMODE(peer.stat().st_mode) for peer in peers if peer.exists()]:
            path.chmod(reduce(operator.and_, modes))


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every system can
        _sync(folder, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
