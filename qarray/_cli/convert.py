"""Quantize a model, one tensor at a time, into GGUF, compressed-tensors or qarray's format."""

from __future__ import annotations

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._files.converting import choose_target, convert, refuse_destroying
from .._files.importance import read_importance
from .._files.recipes import Recipe
from .._files.writing import WRITERS
from .._ops.quantize import METHODS
from .._scheme import as_scheme
from .._text import byte_size, printable
from . import sources
from .progress import Progress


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
        help="weights for the search, from `qarray evaluate --save-importance` or llama-imatrix",
    )
    sources.add_tensor_filter(parser)
    parser.add_argument(
        "--embeddings", action="store_true", help="quantize embeddings and the output head too"
    )
    parser.add_argument(
        "--format",
        choices=WRITERS,
        help="default: gguf for .gguf, qarray for .safetensors, compressed-tensors for a folder",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing TARGET")


def run(options: argparse.Namespace) -> int:
    scheme, wanted = as_scheme(options.scheme), sources.tensor_filter(options.tensors)
    path, importance = Path(options.target).expanduser(), None
    if options.importance is not None:
        file = Path(options.importance).expanduser()
        importance = read_importance(file)
        refuse_destroying(path, [file])
    recipe = Recipe(scheme, options.method, importance, wanted, options.embeddings)
    target = choose_target(path, recipe, format=options.format, overwrite=options.overwrite)
    source = sources.locate(options.source)
    with Progress() as progress, _stopping_cleanly():
        done = convert(source, target, recipe, progress.show)
    print(
        printable(
            f"{path}: {done.quantized} of {done.tensors} tensors in {options.scheme}, "
            f"{byte_size(done.nbytes)}, {target.format} format"
        )
    )
    return 0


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
