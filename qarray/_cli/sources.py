"""What commands share: finding a SOURCE, and the options that pick schemes and tensors."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from .._files.entries import Entry
from .._files.locating import locate as locate
from .._files.reading import load
from .._files.tensors import Tensors
from .._scheme import as_scheme, presets

HELP = "a .safetensors, .gguf, .npy or .npz file, a model folder or a Hugging Face OWNER/NAME"


def open_source(source: str) -> Tensors:
    return load(locate(source))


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


def read_text(path: str, flag: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{flag} {path} is not UTF-8 text ({error.reason}); convert it") from None
