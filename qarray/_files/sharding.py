"""Writing tensors one at a time as a safetensors file, or as a model folder of them."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._common import Array
from .._parts import Layout, Parts, Pieces, total_bytes
from .containers import folders, safetensors
from .entries import Entry, checked_lines
from .templates import Template

SHARD_BYTES = 5 * 10**9


class Encoding(NamedTuple):
    """How a format spells a quantized array as safetensors tensors."""

    planned: Callable[[str, Layout], Pieces]  # or a ValueError that says why there are none
    to_tensors: Callable[[str, Parts], dict[str, Array]]
    metadata: Callable[[Mapping[str, Entry]], dict[str, str]]  # of a file of these

    def pieces(self, name: str, entry: Entry) -> Pieces:
        if entry.dtype is None:
            raise ValueError(entry.problem)
        if entry.layout:
            return self.planned(name, entry.layout)
        return {name: (entry.shape, safetensors.stored_type(entry.dtype))}

    def stored(self, name: str, entry: Entry) -> dict[str, Array]:
        value = entry.read()
        if entry.layout:
            return self.to_tensors(name, checked_lines(name, value))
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
    size, shards = total_bytes(_pieces(encoding, tensors)), _shards(encoding, tensors)
    for each in like.files:
        copy = shutil.copytree if each.is_dir() else shutil.copyfile
        copy(each, folder / each.name)
    write_json(folder / folders.CONFIG, like.config)
    for name, shard in shards.items():
        write_file(encoding, folder / name, shard)
    if len(shards) > 1:
        places = {key: name for name, shard in shards.items() for key in _pieces(encoding, shard)}
        write_json(folder / folders.INDEX, {"metadata": {"total_size": size}, "weight_map": places})


def _shards(encoding: Encoding, tensors: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for name, entry in tensors.items():
        size = total_bytes(encoding.pieces(name, entry))
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name], filled = entry, filled + size
    if len(shards) == 1:
        return {folders.SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
