"""Writing tensors one at a time as a safetensors file, or as a model folder of them."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._array.rotated import unwrapped
from .._common import Array
from .._parts import Layout, Parts, Pieces, total_bytes
from .containers import folders, safetensors
from .entries import Entry, checked_lines
from .templates import Template

SHARD_BYTES = 5 * 10**9


class Encoding(NamedTuple):
    """How a format spells a quantized array as safetensors tensors."""

    # Both are also told how the layer quantizes its inputs.
    planned: Callable[[str, Layout, Any], Pieces]  # or a ValueError that says why there are none
    to_tensors: Callable[[str, Parts, Any], dict[str, Array]]
    metadata: Callable[[Mapping[str, Entry]], dict[str, str]]  # of a file of these

    def pieces(self, name: str, entry: Entry) -> Pieces:
        if entry.dtype is None:
            raise ValueError(entry.problem)
        if entry.layout:
            return self.planned(name, entry.layout, entry.activations)
        return {name: (entry.shape, safetensors.stored_type(entry.dtype))}

    def nbytes(self, name: str, entry: Entry) -> int:
        return total_bytes(self.pieces(name, entry))

    def stored(self, name: str, entry: Entry) -> dict[str, Array]:
        value, _ = unwrapped(entry.read())
        if entry.layout:
            return self.to_tensors(name, checked_lines(name, value), entry.activations)
        return {name: value.astype(safetensors.stored_type(value.dtype), copy=False)}


def _pieces(encoding: Encoding, tensors: Mapping[str, Entry]) -> Pieces:
    pieces: Pieces = {}
    for name, entry in tensors.items():
        for key, piece in encoding.pieces(name, entry).items():
            if key in pieces or key == "__metadata__":
                raise ValueError(f"the name {key!r} is taken in this file; rename {name!r}")
            pieces[key] = piece
    return pieces


def write_file(encoding: Encoding, path: Path, tensors: Mapping[str, Entry]) -> None:
    makers = [partial(encoding.stored, name, entry) for name, entry in tensors.items()]
    safetensors.write(path, _pieces(encoding, tensors), encoding.metadata(tensors), makers)


def write_folder(
    encoding: Encoding, folder: Path, tensors: Mapping[str, Entry], like: Template
) -> None:
    shards = _shards(encoding, tensors)
    for each in like.files:
        copy = shutil.copytree if each.is_dir() else shutil.copyfile
        copy(each, folder / each.name)
    write_json(folder / folders.CONFIG, like.config)
    for name, shard in shards.items():
        write_file(encoding, folder / name, shard)
    if len(shards) > 1:
        write_json(folder / folders.INDEX, _index(encoding, shards))


def _index(encoding: Encoding, shards: dict[str, dict[str, Entry]]) -> dict[str, Any]:
    pieces = {name: _pieces(encoding, shard) for name, shard in shards.items()}
    places = {key: name for name, own in pieces.items() for key in own}
    return {
        "metadata": {"total_size": sum(map(total_bytes, pieces.values()))},
        "weight_map": places,
    }


def file_bytes(encoding: Encoding, tensors: Mapping[str, Entry]) -> int:
    pieces = _pieces(encoding, tensors)
    return safetensors.header_bytes(pieces, encoding.metadata(tensors)) + total_bytes(pieces)


def folder_bytes(encoding: Encoding, tensors: Mapping[str, Entry], like: Template) -> int:
    """Of all that `write_folder` writes."""
    shards = _shards(encoding, tensors)
    settings = [like.config, _index(encoding, shards)][: 1 + (len(shards) > 1)]
    copied = sum(bytes_in(each) for each in like.files if each.name != folders.CONFIG)
    weights = sum(file_bytes(encoding, shard) for shard in shards.values())
    return weights + copied + sum(len(_json(each)) for each in settings)


def bytes_in(path: Path) -> int:
    """Of a file, or of all the files in a folder."""
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def _shards(encoding: Encoding, tensors: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for name, entry in tensors.items():
        size = encoding.nbytes(name, entry)
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name], filled = entry, filled + size
    if len(shards) == 1:
        return {folders.SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def _json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(_json(value))
