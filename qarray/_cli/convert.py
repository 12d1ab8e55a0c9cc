"""Quantize a model, one tensor at a time, into GGUF, compressed-tensors or qarray's format."""

from __future__ import annotations

import argparse
import math
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._array.quantizing import METHODS
from .._files import load
from .._files import writing as targets
from .._files.containers import folders
from .._files.entries import Entry
from .._files.formats.settings import table
from .._files.reading import open_model
from .._scheme import as_scheme
from .._text import byte_size, printable
from . import sources
from .convert_plan import Recipe, plan
from .progress import Progress

_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")  # their layers are Conv1D, not Linear


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=sources.HELP)
    parser.add_argument(
        "target", metavar="TARGET", help="a .gguf or .safetensors file, or a folder"
    )
    parser.add_argument("--scheme", required=True, metavar="S", help="a preset, such as nvfp4")
    parser.add_argument(
        "--method", choices=METHODS, default="auto", help="how to choose scales (default: auto)"
    )
    parser.add_argument(
        "--importance",
        metavar="FILE",
        help="weights for the search, as `qarray evaluate --save-importance` writes them",
    )
    sources.add_tensor_filter(parser)
    parser.add_argument(
        "--embeddings", action="store_true", help="quantize embeddings and the output head too"
    )
    parser.add_argument(
        "--format",
        choices=targets.FORMATS,
        help="default: gguf for .gguf, qarray for .safetensors, compressed-tensors for a folder",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing TARGET")


def run(options: argparse.Namespace) -> int:
    scheme, wanted = as_scheme(options.scheme), sources.tensor_filter(options.tensors)
    target = Path(options.target).expanduser()
    format, folder = _format(target, options.format)
    if options.importance and options.method not in ("auto", "search"):
        raise ValueError(
            f"--importance only guides a search, not --method {options.method}; drop one"
        )
    if options.embeddings and format == "compressed-tensors":
        raise ValueError("--embeddings needs a .gguf or .safetensors TARGET, or --format qarray")
    method = "search" if options.importance else options.method
    recipe = Recipe(scheme, method, format, wanted, options.embeddings, _importance(options))
    recipe.check_scheme()
    empty = folder and target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not empty and not options.overwrite:
        raise ValueError(f"{target} exists; pass --overwrite to replace it, or choose another name")

    source = sources.locate(options.source)
    with open_model(source) as tensors:
        _check_source(source, target, format, tensors._entries)
        planned, converted = plan(tensors._entries, recipe)
        if format != "qarray" and not targets.has_metadata(format, source):
            needed = "GGUF metadata" if format == "gguf" else "config.json"
            warnings.warn(
                f"{options.source} has no {needed}, so {target} gets its tensors under their "
                "present names, and an inference engine will not run it",
                stacklevel=1,
            )
        total = sum(math.prod(entry.shape) for entry in planned.values())
        with Progress(total) as progress, _stopping_cleanly():
            shown = {name: _reporting(progress, name, entry) for name, entry in planned.items()}
            targets.write(target, format, shown, source, folder=folder)
    size = sum(path.stat().st_size for path in (target.iterdir() if folder else [target]))
    print(
        printable(
            f"{target}: {len(converted)} of {len(planned)} tensors in {options.scheme}, "
            f"{byte_size(size)}, {format} format"
        )
    )
    return 0


def _format(target: Path, given: str | None) -> tuple[str, bool]:
    """The format, and whether the target is a folder."""
    implied = {".gguf": "gguf", ".safetensors": "qarray"}.get(target.suffix.lower())
    if implied and given not in (None, implied):
        raise ValueError(
            f"--format {given} does not suit {target}; "
            "gguf is a .gguf file, and compressed-tensors is a folder"
        )
    format = implied or given or "compressed-tensors"
    return format, not implied and format != "gguf"


def _importance(options: argparse.Namespace) -> dict[str, Any] | None:
    if options.importance is None:
        return None
    with load(Path(options.importance).expanduser()) as file:
        for name, entry in file._entries.items():
            if len(entry.shape) != 1 or entry.layout:
                raise ValueError(
                    f"--importance {options.importance}: {name!r} has shape {entry.shape}, "
                    "but expected a plain vector with one weight per input column"
                )
        return dict(file)


def _check_source(source: Path, target: Path, format: str, entries: dict[str, Entry]) -> None:
    inside = source.is_dir() and target.exists() and target.parent.resolve() == source.resolve()
    shard = inside and target.name in [path.name for path in folders.shards(source)]
    if shard or any(
        p.is_relative_to(target.resolve()) for p in (source.resolve(), source.absolute())
    ):
        raise ValueError(
            f"writing {target} would destroy the source, {source}; choose another name"
        )
    folder = targets.config_folder(source)
    config = folders.model_config(folder) if folder else {}
    rotated = table(config.get("quantization_config")).get("transform_config")
    if rotated or any(name.endswith("pre_quant_scale") for name in entries):
        raise ValueError(
            f"{source} transforms its activations to suit its weights, which the target would "
            "not do; convert the original model"
        )
    if format == "compressed-tensors" and config.get("model_type") in _TRANSPOSED_MODELS:
        raise ValueError(
            f"{config['model_type']} has no Linear layers for compressed-tensors to replace; "
            "use --format qarray"
        )


def _reporting(progress: Progress, name: str, entry: Entry) -> Entry:
    def read(how: Any) -> Any:
        progress.start(name, math.prod(entry.shape))
        return how()

    blocks = entry.ggml_blocks and (lambda: read(entry.ggml_blocks))
    return entry._replace(read=lambda: read(entry.read), ggml_blocks=blocks)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, so that a scheduler's kill removes the draft too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
