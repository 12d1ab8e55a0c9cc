"""What commands share: finding a SOURCE, and the options that pick schemes and tensors."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from .._files.containers.folders import INDEX
from .._files.entries import Entry
from .._files.reading import open_model
from .._files.tensors import Tensors
from .._scheme import as_scheme, presets
from .._text import optional_module

HELP = "a .safetensors, .gguf, .npy or .npz file, a model folder or a Hugging Face OWNER/NAME"
_MODEL_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".npy", ".npz", ".safetensors", ".gguf", ".bin", ".pt", ".pth", ".onnx", ".json"}
# The config says how weights are quantized, and a converted model needs its tokenizer.
_SETTINGS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*"]


def open_source(source: str) -> Tensors:
    """A command's SOURCE, with every scale applied."""
    return open_model(locate(source))


def locate(source: str) -> Path:
    """A local path, downloading the weights first if `source` is a Hugging Face model's name."""
    path = Path(source).expanduser()
    if source and path.exists():
        return path
    # A mistyped path should not be sent to a server.
    local = path.suffix in _FILE_SUFFIXES or path.parent.is_dir()
    if local or not _MODEL_NAME.fullmatch(source):
        raise ValueError(
            f"{source!r}: no such file or folder; pass a .npy, .safetensors or .gguf file, "
            "a model folder, or a Hugging Face model as OWNER/NAME"
        )
    return _download(source)


def _download(name: str) -> Path:
    hub = optional_module(
        "huggingface_hub", "hub", f"{name!r} is not a local path, and fetching it"
    )
    try:
        # A repository may hold the same weights twice, so try the usual names first.
        for patterns in [INDEX, "model.safetensors", "model-*.safetensors"], ["*.safetensors"]:
            folder = Path(hub.snapshot_download(name, allow_patterns=patterns + _SETTINGS))
            if any(folder.glob("*.safetensors")):
                return folder
    except Exception as error:  # the hub's errors have no common base, and run to paragraphs
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"{name!r} is not a local path, and Hugging Face did not supply it: {reason}"
        ) from error
    raise ValueError(
        f"the Hugging Face model {name!r} has no .safetensors weights; PyTorch .bin "
        "and ONNX files are not read, and a GGUF file must be downloaded and passed by its path"
    )


def scheme_names(text: str) -> list[str]:
    """Presets' names from a comma-separated list, or all of them."""
    names = list(presets) if text == "all" else text.replace(",", " ").split()
    for name in names:
        as_scheme(name)
    return names


def add_tensor_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensors",
        metavar="REGEX",
        default="",
        help="only tensors whose name contains a match, such as 'mlp|attn'",
    )


def matching(
    source: str, entries: Mapping[str, Entry], wanted: re.Pattern[str]
) -> dict[str, Entry]:
    """The tensors that --tensors picks, of which there must be one."""
    found = {name: entry for name, entry in entries.items() if wanted.search(name)}
    if entries and not found:
        raise ValueError(
            f"{source}: no tensor matches --tensors {wanted.pattern!r}; "
            f"its names are like {next(iter(entries))!r}"
        )
    return found


def tensor_filter(pattern: str, flag: str = "--tensors") -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{flag} {pattern!r} is not a regular expression ({error}); write '.*' for any text"
        ) from None
