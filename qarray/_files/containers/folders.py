"""Finding the weight files and the settings of a model folder."""

from __future__ import annotations

import re
import warnings
from contextlib import closing, suppress
from pathlib import Path, PurePath
from typing import Any

from . import others
from .raw import RawFile
from .text import LIMIT, parse_json

INDEX, CONFIG, SINGLE = "model.safetensors.index.json", "config.json", "model.safetensors"
QUANTIZER_CONFIGS = (
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
    "hf_quant_config.json",
)
_BESIDE_A_MODEL = re.compile(r"mmproj|imatrix[^-_]*$", re.IGNORECASE)  # llama.cpp's names
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def shards(folder: Path) -> list[Path]:
    """model.safetensors, else the files that the index names, else every file of weights."""
    if (places := weight_map(folder)) is not None:
        return _indexed(folder, places)
    if (single := folder / SINGLE).exists():
        if (folder / INDEX).exists() and any(folder.glob("model-*-of-*.safetensors")):
            warnings.warn(f"{single} is read, and not the shards beside it", stacklevel=1)
        return [single]
    # macOS leaves a hidden "._" twin of each file on a foreign disk.
    if found := sorted(folder.glob("[!.]*.safetensors")):
        return [shard for model in _models(found) for shard in model]
    if found := sorted(folder.glob("[!.]*.gguf")):
        return _gguf_model(folder, found)
    by_size = sorted(filter(Path.is_file, folder.iterdir()), key=lambda path: -path.stat().st_size)
    kinds = (f"{path.name!r} is {kind}" for path in by_size if (kind := others.describe(path)))
    advice = next(kinds, "pass a model's folder, or a file")
    raise ValueError(f"{folder} holds no .safetensors or .gguf file; {advice}")


def weight_files(folder: Path) -> set[Path]:
    """What a folder's model certainly consists of, even if it is damaged. Nothing is opened."""
    places = None
    with suppress(ValueError):
        places = weight_map(folder)
    if places is not None:
        return {folder / name for name in (INDEX, *places.values())}
    if (folder / SINGLE).exists():
        return {folder / SINGLE, folder / INDEX}
    sets: list[list[Path]] = []
    with suppress(ValueError):
        sets = _models(sorted(folder.glob(f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors")))
    return {folder / INDEX, *sets[0]} if len(sets) == 1 else set()


def _models(paths: list[Path]) -> list[list[Path]]:
    """The files, in their numbered sets."""
    models: list[list[Path]] = []
    seen: set[Path] = set()
    for path in paths:
        if path not in seen:
            models.append(numbered(path))
            seen.update(models[-1])
    return models


def _gguf_model(folder: Path, paths: list[Path]) -> list[Path]:
    """Unlike safetensors files, each GGUF file or numbered set is a model with its own metadata."""
    models = _models([path for path in paths if not _BESIDE_A_MODEL.search(path.stem)] or paths)
    if len(models) > 1:
        names = f"{models[0][0].name!r} and {models[1][0].name!r}"
        raise ValueError(f"{folder} holds several GGUF models, such as {names}; pass one file")
    for path in sorted(set(paths) - set(models[0])):
        warnings.warn(f"{path} is not part of the model, and is left out", stacklevel=1)
    return models[0]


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
        if file.size > LIMIT:
            raise file.error(f"it has {file.size} bytes, over the limit of {LIMIT} for JSON")
        text = file.bytes_at(0, file.size)
    file.refuse_pointer(text)
    return parse_json(text, str(path))


def settings_files(folder: Path) -> list[Path]:
    """The JSON files that reading a model may depend on."""
    return [
        path for name in (INDEX, CONFIG, *QUANTIZER_CONFIGS) if (path := folder / name).exists()
    ]


def model_config(folder: Path) -> dict[str, Any]:
    """config.json, with `quantization_config` brought in from wherever the tool left it."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or (isinstance(text, dict) and text.get("quantization_config")) or {}
    if not isinstance(settings, dict):
        settings = {"quant_method": settings}
    for name in QUANTIZER_CONFIGS:
        own = read_json(folder / name) if (folder / name).exists() else {}
        if isinstance(own.get("quantization"), dict):  # ModelOpt's
            own = {"quant_method": "modelopt", **own["quantization"]}
        # The tool's own file may say more, such as its per-layer settings.
        if not settings or own.get("quant_method") in (None, settings.get("quant_method")):
            settings = {**own, **settings}
    return {**config, "quantization_config": settings} if settings else config


def weight_map(folder: Path) -> dict[str, str] | None:
    """The index's file for each tensor, unless there is no index or it is a stale one."""
    if not (index := folder / INDEX).exists():
        return None
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise ValueError(f"{index}: expected a weight_map from tensor names to file names")
    # Tools copy a source model's index beside their one file, which transformers then prefers.
    return None if (folder / SINGLE).exists() and SINGLE not in places.values() else places


def _indexed(folder: Path, places: dict[str, str]) -> list[Path]:
    index, names = folder / INDEX, sorted(set(places.values()))
    for name in names:
        # Judged by name, because a Hugging Face cache is made of links that leave the folder.
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise ValueError(f"{index}: the shard {name!r} is outside the folder")
        if not (folder / name).is_file():
            raise ValueError(f"{index}: the shard {name!r} is missing; download it again")
    return [folder / name for name in names]
