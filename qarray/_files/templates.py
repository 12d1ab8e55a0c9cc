"""What a written model takes from another one besides tensors: metadata, config and tokenizer."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from .._common import KERNEL_DTYPES
from .architectures import Architecture
from .containers import folders, gguf
from .containers.raw import RawFile
from .entries import Entry

_NOT_COPIED = (
    ".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx",
    ".onnx_data", ".ot", ".tflite", ".npy", ".npz", ".index.json", *folders.QUANTIZER_CONFIGS,
)  # fmt: skip
_CHAT_TEMPLATES = "additional_chat_templates"
MODULES = "modules.json"  # of sentence-transformers, which names a subfolder for each
WEIGHTS_KEY = "transformers_weights"  # in a config, the file that transformers is to read
_SETTINGS = ("quantization_config", "compression_config", "quantization")
# Settings and tensors with which an engine changes a layer's input or output to suit its weight.
_TRANSFORMING_KEY = re.compile(
    r"\w*(rotat|hadamard|quarot|spinquant|convrot)(?!\w*size)\w*|r[34]|transforms?(_config)?"
    r"|adapter|(has_)?pre_quant_scale",
    re.IGNORECASE,
)
_TRANSFORMING_TENSOR = re.compile(r"(pre_quant_scale|smooth_scales?|\.act\.scales|\.input_order)$")


class Template(NamedTuple):
    metadata: gguf.Metadata
    config: dict[str, Any]  # without its quantization settings
    files: list[Path]  # the config, tokenizer, licence and the like
    settings: list[Any]  # how its own weights are quantized, from every place that says so
    architecture: Architecture | None = None
    mix: str = ""  # llama.cpp's name for the written model's mix of types, if it has one
    engine: str | None = None  # the only one that has to run it


def template_of(model: Path | None) -> Template:
    """Whatever of these a file or a folder has."""
    if model is None:
        return Template({}, {}, [], [])
    model.stat()  # a mistyped path is an error, not a model without a config
    folder = model if model.is_dir() else model.parent
    if not model.is_dir() and model.suffix != ".safetensors":
        return Template(_gguf_metadata(model), {}, [], [])
    paths = [folder / name for name in folders.QUANTIZER_CONFIGS]
    settings: list[Any] = [folders.read_json(path) for path in paths if path.is_file()]
    if not (folder / folders.CONFIG).is_file():
        return Template(_gguf_metadata(model), {}, [], settings)
    config = folders.read_json(folder / folders.CONFIG)
    settings += _take_settings(config)
    config.pop(WEIGHTS_KEY, None)
    return Template(_gguf_metadata(model), config, list(side_files(folder)), settings)


def _gguf_metadata(model: Path) -> gguf.Metadata:
    """A split model keeps it in its first file."""
    if model.is_dir() and not any(model.glob("*.gguf")):
        return {}
    with warnings.catch_warnings(action="ignore"):  # opening the model says what it leaves out
        first = folders.shards(model)[0] if model.is_dir() else model
    with closing(RawFile(first, mapped=False)) as file:
        if not gguf.recognizes(file.bytes_at(0, 4)):
            return {}
    with closing(RawFile(gguf.splits(first)[0], mapped=False)) as file:
        return gguf.read_header(file).metadata


def _take_settings(section: dict[str, Any]) -> list[Any]:
    """Remove them from a config and from those of its towers, and return them."""
    taken = [settings for key in _SETTINGS if (settings := section.pop(key, None))]
    inner = [value for value in section.values() if isinstance(value, dict)]
    return taken + [settings for value in inner for settings in _take_settings(value)]


def side_files(folder: Path) -> Iterator[Path]:
    subfolders = {_CHAT_TEMPLATES, *_module_folders(folder)}
    for path in sorted(folder.iterdir()):
        weights = path.name.endswith(_NOT_COPIED) or path.name.startswith(".")
        if (path.is_file() and not weights) or path.name in subfolders:
            yield path


def _module_folders(folder: Path) -> list[str]:
    if not (path := folder / MODULES).is_file():
        return []
    try:
        paths = [PurePath(module["path"]) for module in json.loads(path.read_bytes())]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not list modules with paths ({error}); get it again"
        ) from None
    return [each.parts[0] for each in paths if each.parts]


def with_dtype(template: Template, tensors: Mapping[str, Entry]) -> Template:
    """If a config names no dtype, transformers takes the first tensor's, which may be a scale."""
    config, sizes = template.config, Counter({"float32": 0})
    if "model_type" not in config or config.get("dtype") or config.get("torch_dtype"):
        return template
    for entry in tensors.values():
        if entry.dtype is not None and entry.dtype in KERNEL_DTYPES:
            sizes[entry.dtype.name] += math.prod(entry.shape)
    return template._replace(config=config | {"dtype": sizes.most_common(1)[0][0]})


def refuse_transforms(model: Path, template: Template, tensors: Iterable[str]) -> None:
    """Such weights are wrong without their settings, which no written model keeps."""
    for name in (*_transforming(template.settings), *filter(_TRANSFORMING_TENSOR.search, tensors)):
        raise ValueError(
            f"{model} has {name!r}, so it transforms its activations to suit its weights, which "
            "the written model would not do; start from the original model"
        )


def _transforming(settings: Any) -> Iterator[str]:
    if isinstance(settings, dict):
        yield from (
            key for key, value in settings.items() if value and _TRANSFORMING_KEY.fullmatch(key)
        )
        settings = list(settings.values())
    if isinstance(settings, list):
        for each in settings:
            yield from _transforming(each)
