"""`load`, which chooses a reader.

A reader is a function from an open file to its `Entry` records, plus a row in `_READERS`.
A quantized format inside safetensors files is a row in `foreign` instead.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from .containers import folders, gguf, npy, safetensors
from .containers.raw import RawFile
from .formats import foreign, native
from .tensors import Entry, Tensors

Found = tuple[dict[str, Entry], bool]  # and whether they may be pieces of another tool's weights


def _safetensors_entries(file: RawFile) -> Found:
    stored, metadata = safetensors.read_header(file)
    if native.KEY in metadata:
        return native.assemble(file, stored, metadata[native.KEY]), False
    return stored, True


_READERS: tuple[tuple[Callable[[bytes], bool], Callable[[RawFile], Found]], ...] = (
    (npy.recognizes, lambda file: (npy.entries(file), False)),
    (gguf.recognizes, lambda file: (gguf.entries(file), False)),
    (safetensors.recognizes, _safetensors_entries),
)


def _entries(file: RawFile) -> Found:
    start = file.bytes_at(0, 64)
    for recognizes, read in _READERS:
        if recognizes(start):
            return read(file)
    file.refuse_pointer(start)
    cut = f"; at {len(start)} bytes it may be cut" if len(start) <= 8 else ""
    raise file.error(
        f"it is not a safetensors or .npy file, nor GGUF: it starts with {start[:12]!r}{cut}"
    )


def _files(source: Path) -> list[Path]:
    if source.is_dir():
        return folders.shards(source)
    with closing(RawFile(source, mapped=False)) as file:
        return gguf.splits(source) if gguf.recognizes(file.bytes_at(0, 4)) else [source]


def as_path(path: Any, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{argument} must be a string or a Path, not {type(path).__name__}")
    return Path(path)


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Tensors:
    """Open a safetensors, GGUF or .npy file, or a model folder, as a lazy mapping by name.

    Weights that another tool quantized come as QuantizedArrays under their logical names.

    Headers and sizes are checked at once, and a tensor is read each time it is asked for. The
    mapping has `close()` and is a context manager; arrays already read outlive it.

    Parameters
    ----------
    path
        A file, recognized by its content, or a folder of safetensors shards.
    mmap
        Map the file read-only instead of copying from it.

    Raises
    ------
    ValueError
        For a file that is cut, corrupt or of a newer version. It names the file and the tensor.
    """
    source = as_path(path)
    entries: dict[str, Entry] = {}
    pieces: dict[str, Entry] = {}  # of all shards, since a weight and its scales may be apart
    with ExitStack() as resources:
        for shard in _files(source):
            file = resources.enter_context(closing(RawFile(shard, mmap)))
            found, are_pieces = _entries(file)
            for name in found:
                if name in entries or name in pieces:
                    raise file.error("another file in the folder has it too; pass one file", name)
            (pieces if are_pieces else entries).update(found)
        for name, entry in foreign.assemble(source, pieces).items():
            if entries.setdefault(name, entry) is not entry:
                raise ValueError(f"{source}: two files hold the tensor {name!r}; pass one file")
        return Tensors(str(source), entries, resources.pop_all())
