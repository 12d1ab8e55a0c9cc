"""Where a converted model goes, and what must not be harmed on the way."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._files.templates import Template
from .._files.writing import Writer, format_of, writer_of
from .._text import option


class Target(NamedTuple):
    path: Path
    format: str
    writer: Writer
    folder: bool


def choose_target(path: Path, format: str | None, engine: str | None, overwrite: bool) -> Target:
    implied = format_of(path)
    if implied and format not in (None, implied):
        raise ValueError(
            f"{option('format', format)} does not suit {path}; "
            "gguf is a .gguf file, and compressed-tensors is a folder"
        )
    format = implied or format or "compressed-tensors"
    writer = writer_of(format, engine)
    folder = not implied and writer.write_folder is not None
    empty = folder and path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not empty and not overwrite:
        raise ValueError(
            f"{path} exists; pass {option('overwrite', True)} to replace it, or choose another name"
        )
    return Target(path, format, writer, folder)


def refuse_unrunnable(source: Path, like: Template, target: Target) -> None:
    """llama.cpp needs its own names, orders of rows and tokenizer, which only its script knows."""
    has_tokens = {"vocab_size", "text_config"} & like.config.keys()
    if target.format == "gguf" and not like.metadata and "model_type" in like.config and has_tokens:
        raise ValueError(
            f"{source} is a transformers model, which llama.cpp could not open under its present "
            f"names. Run llama.cpp's `python convert_hf_to_gguf.py {source} --outfile f16.gguf`, "
            f"and then `qarray convert f16.gguf {target.path}` with the same options"
        )


def files_of(source: Path, like: Template, opened: frozenset[Path]) -> Iterator[Path]:
    yield from (source, *opened)
    yield from (path for each in like.files for path in [each, *each.rglob("*")])
    if source.is_dir():  # the shards by their own names, which may be links to the opened files
        yield from (path for path in source.iterdir() if path.resolve() in opened)
        yield from source.glob("*mmproj*.gguf")


def refuse_destroying(target: Path, sources: Iterable[Path]) -> None:
    """Raise if replacing `target` would change one of `sources`, or a link that leads to one."""
    if not target.exists():
        return
    for source in filter(Path.exists, sources):
        links = [source.absolute()]
        while links[-1].is_symlink():
            links.append(links[-1].parent / links[-1].readlink())
        places = (link.parent.resolve() for link in links)
        holders = {folder for place in places for folder in (place, *place.parents)}
        if any(map(target.samefile, (source, *holders))):
            raise ValueError(
                f"writing {target} would destroy the source, {source}; choose another name"
            )
