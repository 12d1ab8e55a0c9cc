"""Writing a model, one tensor at a time, as a GGUF file, a safetensors file or a folder."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from .._common import Array, unknown_name
from .._parts import Pieces, total_bytes
from .._text import optional_module
from .containers import folders, gguf, safetensors
from .containers.atomic import replacing, replacing_folder
from .containers.raw import RawFile
from .entries import Entry, checked_lines
from .formats import compressed_tensors_writer, gguf_writer, native
from .reading import as_path

FORMATS = ("qarray", "gguf", "compressed-tensors")
SHARD_BYTES = 5 * 10**9
_WEIGHTS = (".safetensors", ".safetensors.index.json")
_NOT_COPIED = (
    *_WEIGHTS, ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".onnx_data",
    ".ot", ".tflite", ".npy", ".npz", ".index.json", *folders.QUANTIZER_CONFIGS,
)  # fmt: skip
_TEMPLATES = "additional_chat_templates"


def check_format(format: Any) -> str:
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    return format


def check_tensor(format: str, name: str, entry: Entry) -> None:
    """Raise a ValueError that says why, if the format cannot hold this tensor."""
    if entry.dtype is None and not (format == "gguf" and entry.ggml_blocks):
        raise ValueError(entry.problem)
    if format == "gguf":
        gguf_writer.stored_type(name, entry)
    else:
        _planned(format, name, entry)


def write(
    path: Path, format: str, tensors: Mapping[str, Entry], like: Path | None, *, folder: bool
) -> None:
    """Check every tensor, then write them all or nothing, with the metadata of the model `like`."""
    for name, entry in tensors.items():
        try:
            check_tensor(format, name, entry)
        except ValueError as error:
            raise ValueError(f"tensor {name!r}: {error}") from None
    if folder:
        _write_folder(path, format, tensors, like)
        return
    metadata = gguf_metadata(like) if format == "gguf" else {}
    with replacing(path) as draft:
        if format == "gguf":
            gguf_writer.write(draft, tensors, metadata)
        else:
            _write_shard(draft, format, tensors)


def has_metadata(format: str, model: Path) -> bool:
    """Whether `model` has what the tools that read this format need beside the tensors."""
    if format == "gguf":
        return bool(gguf_metadata(model))
    return format == "compressed-tensors" and config_folder(model) is not None


def gguf_metadata(model: Path | None) -> gguf.Metadata:
    """The metadata of a GGUF model, which a split one keeps in its first file; else nothing."""
    if model is None:
        return {}
    first = folders.shards(model)[0] if model.is_dir() else model
    with closing(RawFile(first, mapped=False)) as file:
        if not gguf.recognizes(file.bytes_at(0, 4)):
            return {}
    with closing(RawFile(gguf.splits(first)[0], mapped=False)) as file:
        return gguf.read_header(file).metadata


def config_folder(model: Path | None) -> Path | None:
    """Where a model's config and tokenizer are, if it has them."""
    if model is None or (not model.is_dir() and model.suffix != ".safetensors"):
        return None
    folder = model if model.is_dir() else model.parent
    return folder if (folder / folders.CONFIG).is_file() else None


def _planned(format: str, name: str, entry: Entry) -> Pieces:
    if entry.layout is None:
        assert entry.dtype is not None
        return {name: (entry.shape, safetensors.stored_type(entry.dtype))}
    if format == "qarray":
        return {f"{name}:{field}": piece for field, piece in entry.layout.pieces().items()}
    return compressed_tensors_writer.planned(name, entry.layout)


def _pieces(format: str, tensors: Mapping[str, Entry]) -> Pieces:
    pieces: Pieces = {}
    for name, entry in tensors.items():
        for key, piece in _planned(format, name, entry).items():
            if key in pieces or key == "__metadata__":
                raise ValueError(f"the name {key!r} is taken in this file; rename {name!r}")
            pieces[key] = piece
    return pieces


def _stored(format: str, name: str, entry: Entry) -> dict[str, Array]:
    if entry.layout is None:
        assert entry.dtype is not None
        return {name: entry.read().astype(safetensors.stored_type(entry.dtype), copy=False)}
    if format == "qarray":
        return native.to_tensors(name, entry)
    return compressed_tensors_writer.to_tensors(name, checked_lines(name, entry.read()))


def _write_shard(path: Path, format: str, tensors: Mapping[str, Entry]) -> None:
    layouts = {name: entry.layout for name, entry in tensors.items()}
    metadata = native.describe(layouts) if format == "qarray" else {"format": "pt"}
    makers = [partial(_stored, format, name, entry) for name, entry in tensors.items()]
    safetensors.write(path, _pieces(format, tensors), metadata, makers)


def _shards(format: str, tensors: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for name, entry in tensors.items():
        size = total_bytes(_planned(format, name, entry))
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name], filled = entry, filled + size
    if len(shards) == 1:
        return {folders.SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def _side_files(folder: Path) -> Iterator[Path]:
    """A model's config, tokenizer, licence and the like."""
    for path in sorted(folder.iterdir()):
        weights = path.name.endswith(_NOT_COPIED) or path.name.startswith(".")
        if (path.is_file() and not weights) or path.name == _TEMPLATES:
            yield path


def _write_folder(path: Path, format: str, tensors: Mapping[str, Entry], like: Path | None) -> None:
    source = config_folder(like)
    copied = list(_side_files(source)) if source else []
    config = folders.read_json(source / folders.CONFIG) if source else {}
    for section in config, config.get("text_config"):
        for key in "quantization_config", "compression_config", "quantization":
            if isinstance(section, dict):
                section.pop(key, None)
    if format == "compressed-tensors" and any(entry.layout for entry in tensors.values()):
        config["quantization_config"] = compressed_tensors_writer.quantization_config(tensors)
    renewed = {folders.CONFIG, *(each.name for each in copied)}
    for old in sorted(path.iterdir()) if path.is_dir() else ():
        weights = old.name.startswith("model") and old.name.endswith(_WEIGHTS)
        if old.name not in renewed and not weights:
            raise ValueError(
                f"{path} holds {old.name!r}, which replacing the folder would lose; "
                "move that, or choose another folder"
            )
    size, shards = total_bytes(_pieces(format, tensors)), _shards(format, tensors)
    with replacing_folder(path) as draft:
        for each in copied:
            copy = shutil.copytree if each.is_dir() else shutil.copyfile
            copy(each, draft / each.name)
        _write_json(draft / folders.CONFIG, config)
        for name, shard in shards.items():
            _write_shard(draft / name, format, shard)
        if len(shards) > 1:
            places = {key: name for name, shard in shards.items() for key in _pieces(format, shard)}
            index = {"metadata": {"total_size": size}, "weight_map": places}
            _write_json(draft / folders.INDEX, index)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def save(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Any],
    *,
    format: str | None = None,
    like: str | os.PathLike[str] | None = None,
) -> None:
    """Write quantized and plain arrays by name. Codes are repacked, never quantized again.

    An existing file is replaced only once the new one is whole and on disk, so it survives a
    failure, and arrays that map it keep their values.

    Parameters
    ----------
    format
        ``"qarray"`` is one safetensors file that holds any scheme, and needs the ``files`` extra.
        ``"gguf"`` needs the ``gguf`` extra. ``"compressed-tensors"`` is a model folder. The
        default is ``"gguf"`` for a path that ends in .gguf, else ``"qarray"``.
    like
        The model to take the rest from: a GGUF file's metadata, or a folder's config and tokenizer.

    Raises
    ------
    ValueError
        For an array that the format cannot hold, before anything is written.
    """
    target = as_path(path)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"arrays must map names to arrays, but is a {type(arrays).__name__}; "
            "pass {'name': array}"
        )
    if format is None:
        format = "gguf" if target.suffix.lower() == ".gguf" else "qarray"
    model = None if like is None else as_path(like, "like")
    format = check_format(format)
    if model is not None and not has_metadata(format, model):
        raise ValueError(
            f"like={str(model)!r} has nothing that format={format!r} can keep; pass a GGUF file "
            "for 'gguf', or a folder with a config.json for 'compressed-tensors'"
        )
    if format == "qarray":
        _save_native(target, native.entries_of(arrays))
    else:
        write(target, format, native.entries_of(arrays), model, folder=format != "gguf")


def _save_native(target: Path, entries: dict[str, Entry]) -> None:
    library = optional_module("safetensors", "files", "qarray.save")
    writer = optional_module("safetensors.numpy", "files", "qarray.save")
    tensors, metadata = native.flatten(entries)
    with replacing(target) as draft:
        try:
            writer.save_file(tensors, draft, metadata)
        except library.SafetensorError as error:
            raise OSError(f"could not write {target}, which is unchanged: {error}") from error
