"""Finding the weight files of a model folder."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path, PurePath

from .raw import RawFile
from .safetensors import HEADER_LIMIT, parse_json

INDEX = "model.safetensors.index.json"


def shards(folder: Path) -> list[Path]:
    """The files that the index names, else model.safetensors, else every .safetensors file."""
    if (folder / INDEX).exists():
        return _indexed(folder)
    if (single := folder / "model.safetensors").exists():
        return [single]
    if found := sorted(folder.glob("*.safetensors")):
        return found
    raise ValueError(f"{folder} holds no .safetensors file; pass a model's folder, or a file")


def _indexed(folder: Path) -> list[Path]:
    with closing(RawFile(folder / INDEX, mapped=False)) as index:
        text = index.bytes_at(0, min(index.size, HEADER_LIMIT))
    places = parse_json(index, text, "the index").get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise index.error("expected a weight_map from tensor names to file names")
    names = sorted(set(places.values()))
    for name in names:
        # Judged by name, because a Hugging Face cache is made of links that leave the folder.
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise index.error(f"the shard {name!r} is outside the folder")
        if not (folder / name).is_file():
            raise index.error(f"the shard {name!r} is missing; download it again")
    return [folder / name for name in names]
