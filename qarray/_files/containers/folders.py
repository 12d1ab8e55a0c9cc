"""Finding the weight files and the settings of a model folder."""

from __future__ import annotations

import re
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any

from .raw import RawFile
from .safetensors import HEADER_LIMIT, parse_json

INDEX, CONFIG, SINGLE = "model.safetensors.index.json", "config.json", "model.safetensors"
QUANTIZER_CONFIGS = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def shards(folder: Path) -> list[Path]:
    """The files that the index names, else model.safetensors, else every file of weights."""
    if (folder / INDEX).exists():
        return _indexed(folder)
    if (single := folder / SINGLE).exists():
        return [single]
    for suffix in ".safetensors", ".gguf":
        # macOS leaves a hidden "._" twin of each file on a foreign disk.
        if found := sorted(folder.glob(f"[!.]*{suffix}")):
            return list(dict.fromkeys(shard for path in found for shard in numbered(path)))
    raise ValueError(
        f"{folder} holds no .safetensors or .gguf file; pass a model's folder, or a file"
    )


def numbered(path: Path) -> list[Path]:
    """Every shard of the set that a file named like `x-00001-of-00003.gguf` belongs to."""
    if not (match := _NUMBERED.fullmatch(path.name)):
        return [path]
    stem, _, count, suffix = match.groups()
    first = 0 if path.with_name(f"{stem}-00000-of-{count}{suffix}").exists() else 1
    paths = [
        path.with_name(f"{stem}-{number:05}-of-{count}{suffix}")
        for number in range(first, int(count) + 1)
    ]
    if not first and not paths[-1].exists():  # sets counted from 0 end either way
        paths.pop()
    for shard in paths:
        if not shard.is_file():
            raise ValueError(f"{path}: the shard {shard.name!r} is missing; download it again")
    return paths or [path]


def read_json(path: Path) -> dict[str, Any]:
    with closing(RawFile(path, mapped=False)) as file:
        text = file.bytes_at(0, min(file.size, HEADER_LIMIT))
    file.refuse_pointer(text)
    return parse_json(file, text, "it")


def model_config(folder: Path) -> dict[str, Any]:
    """config.json, with `quantization_config` brought in from wherever the tool left it."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or (isinstance(text, dict) and text.get("quantization_config"))
    for name in QUANTIZER_CONFIGS:
        if not settings and (folder / name).exists():
            settings = read_json(folder / name)
    return {**config, "quantization_config": settings} if settings else config


def _indexed(folder: Path) -> list[Path]:
    index = folder / INDEX
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise ValueError(f"{index}: expected a weight_map from tensor names to file names")
    names = sorted(set(places.values()))
    for name in names:
        # Judged by name, because a Hugging Face cache is made of links that leave the folder.
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise ValueError(f"{index}: the shard {name!r} is outside the folder")
        if not (folder / name).is_file():
            raise ValueError(f"{index}: the shard {name!r} is missing; download it again")
    return [folder / name for name in names]
