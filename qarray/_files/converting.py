"""Quantizing a model from its files into others, one tensor at a time."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .architectures import ask_transformers
from .containers import folders
from .entries import Entry
from .formats.engines import ACTIVATION_SCALE
from .reading import as_path, load
from .recipes import Calibrate, Recipe, apply_recipe
from .templates import Template, refuse_transforms, template_of
from .writing import format_of, write, writer_of

Report = Callable[[str, float], None]  # takes the step that starts, and the share that is done

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")  # their layers are Conv1D, not Linear


class Target(NamedTuple):
    path: Path
    format: str
    folder: bool


class Converted(NamedTuple):
    quantized: int  # tensors
    tensors: int
    nbytes: int


def choose_target(
    path: Path, recipe: Recipe, *, format: str | None = None, overwrite: bool = False
) -> Target:
    """Check all that can be checked without the source, which may take long to fetch."""
    path = as_path(path)
    implied = format_of(path)
    if implied and format not in (None, implied):
        raise ValueError(
            f"--format {format} does not suit {path}; "
            "gguf is a .gguf file, and compressed-tensors is a folder"
        )
    format = implied or format or "compressed-tensors"
    writer = writer_of(format)
    if recipe.importance is not None and recipe.method not in ("auto", "search"):
        raise ValueError(
            f"--importance only guides a search, not --method {recipe.method}; drop one"
        )
    if recipe.embeddings and writer.linear_only:
        raise ValueError("--embeddings needs a .gguf or .safetensors TARGET, or --format qarray")
    for scheme in recipe.scheme, *(scheme for _, scheme in recipe.overrides):
        writer.check_scheme(scheme)
    folder = not implied and writer.write_folder is not None
    empty = folder and path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not empty and not overwrite:
        raise ValueError(f"{path} exists; pass --overwrite to replace it, or choose another name")
    return Target(path, format, folder)


def convert(
    source: Path,
    target: Target,
    recipe: Recipe,
    report: Report = lambda *_: None,
    calibrate: Calibrate | None = None,
) -> Converted:
    writer = writer_of(target.format)
    if recipe.importance is not None:
        recipe = recipe._replace(method="search")
    like = template_of(source)._replace(mix=recipe.mix.upper())
    with load(source) as tensors:
        entries = tensors._entries
        refuse_transforms(source, like, entries)
        refuse_destroying(target.path, _files_of(source, like, tensors._paths))
        if target.folder and not like.files and (target.path / folders.CONFIG).is_file():
            own = template_of(target.path)  # with nothing to replace its config, it keeps that
            refuse_transforms(target.path, own, ())
            like = like._replace(config=own.config, files=own.files)
        if writer.linear_only:
            like = _with_architecture(source, like, entries)
        # In a model that was never quantized, such a name is a parameter's.
        if writer.needs and (like.settings or any(entry.layout for entry in entries.values())):
            entries = _without_activation_scales(entries)
        planned, count = apply_recipe(recipe, entries, like, writer, calibrate)
        if writer.needs and not writer.has_needs(like):
            _warn(
                f"{source} has no {writer.needs}, so {target.path} gets its tensors under their "
                "present names, and an inference engine will not run it"
            )
        write(target.path, writer, _reporting(planned, report), like, folder=target.folder)
    files = target.path.rglob("*") if target.folder else [target.path]
    return Converted(count, len(planned), sum(f.stat().st_size for f in files if f.is_file()))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _files_of(source: Path, like: Template, opened: frozenset[Path]) -> Iterator[Path]:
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


def _with_architecture(source: Path, like: Template, entries: Mapping[str, Entry]) -> Template:
    if (kind := like.config.get("model_type")) in _TRANSPOSED_MODELS:
        raise ValueError(
            f"{kind} has no Linear layers for compressed-tensors to replace; use --format qarray"
        )
    try:
        model = ask_transformers(like.config, entries)
    except LookupError as error:
        if like.files:  # having no config at all gets its own warning
            _warn(
                f"the linear layers of {source} are told by their names, so check that the result "
                f"loads: {error}"
            )
        return like
    if model.problem:
        raise ValueError(
            f"transformers could not load {source} as compressed-tensors: {model.problem}; "
            "use --format qarray"
        )
    return like._replace(architecture=model)


def _without_activation_scales(entries: dict[str, Entry]) -> dict[str, Entry]:
    if scales := list(filter(ACTIVATION_SCALE.search, entries)):
        _warn(
            f"{len(scales)} scales of activations, such as {scales[0]!r}, are left out: "
            "the result quantizes weights only"
        )
    return {name: entry for name, entry in entries.items() if not ACTIVATION_SCALE.search(name)}


def _reporting(entries: Mapping[str, Entry], report: Report) -> dict[str, Entry]:
    total, done = sum(math.prod(entry.shape) for entry in entries.values()), 0

    def reported(name: str, read: Callable[[], Any], share: float) -> Callable[[], Any]:
        def start() -> Any:
            report(name, share)
            return read()

        return start

    shown = {}
    for name, entry in entries.items():
        share, done = done / total, done + math.prod(entry.shape)
        blocks = entry.ggml_blocks and reported(name, entry.ggml_blocks, share)
        shown[name] = entry._replace(read=reported(name, entry.read, share), ggml_blocks=blocks)
    return shown
