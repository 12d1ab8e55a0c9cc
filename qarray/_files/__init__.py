"""`load` and `save`, which choose a reader or a writer.

A reader is a function from an open file to its `Entry` records, plus a row in `_READERS`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from .._text import optional_module
from . import folders, native, npy, safetensors
from .atomic import replacing
from .raw import RawFile
from .tensors import Entry, Tensors


def _safetensors_entries(file: RawFile) -> dict[str, Entry]:
    stored, metadata = safetensors.read_header(file)
    return native.assemble(file, stored, metadata[native.KEY]) if native.KEY in metadata else stored


_READERS = ((npy.recognizes, npy.entries), (safetensors.recognizes, _safetensors_entries))


def _entries(file: RawFile) -> dict[str, Entry]:
    start = file.bytes_at(0, 64)
    for recognizes, read in _READERS:
        if recognizes(start):
            return read(file)
    if start.startswith(b"version https://git-lfs"):
        raise file.error("it is a Git LFS pointer, not the weights; run `git lfs pull`")
    raise file.error(f"it is not a safetensors or .npy file: it starts with {start[:12]!r}")


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(path)


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Tensors:
    """Open a safetensors file, a .npy file or a model folder as a lazy mapping by name.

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
    source = _as_path(path)
    entries: dict[str, Entry] = {}
    with ExitStack() as resources:
        for shard in folders.shards(source) if source.is_dir() else [source]:
            file = resources.enter_context(closing(RawFile(shard, mmap)))
            for name, entry in _entries(file).items():
                if entries.setdefault(name, entry) is not entry:
                    raise file.error("another file in the folder has it too; pass one file", name)
        return Tensors(str(source), entries, resources.pop_all())


def save(path: str | os.PathLike[str], arrays: Mapping[str, Any]) -> None:
    """Write quantized and plain arrays, by name, to one safetensors file.

    An existing file is replaced only once the new one is whole and on disk, so it survives a
    failure, and arrays that map it keep their values. This needs the ``files`` extra.
    """
    target = _as_path(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"arrays must map names to arrays, but is a {type(arrays).__name__}; "
            "pass {'name': array}"
        )
    library = optional_module("safetensors", "files", "qarray.save")
    writer = optional_module("safetensors.numpy", "files", "qarray.save")
    tensors, metadata = native.flatten(arrays)
    with replacing(target) as draft:
        try:
            writer.save_file(tensors, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f"could not write {target}, which is unchanged: {error}") from error
