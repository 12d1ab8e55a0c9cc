"""Quantize a model, one tensor at a time, into GGUF, compressed-tensors or qarray's format."""

from __future__ import annotations

import argparse
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from .._common import unknown_name
from .._files.converting import choose_target, convert, refuse_destroying
from .._files.importance import read_importance
from .._files.mixes import MIXES
from .._files.recipes import Recipe
from .._files.writing import WRITERS
from .._ops.quantize import METHODS
from .._scheme import Scheme, as_scheme, presets
from .._text import Progress, byte_size, optional_module, printable
from . import sources


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=sources.HELP)
    parser.add_argument(
        "target", metavar="TARGET", help="a .gguf or .safetensors file, or a folder"
    )
    parser.add_argument(
        "--scheme",
        required=True,
        metavar="S",
        help=f"a preset, such as nvfp4, or one of llama.cpp's mixes: {', '.join(MIXES)}",
    )
    parser.add_argument(
        "--override",
        action="append",
        default=[],
        metavar="REGEX=SCHEME",
        help="another preset for tensors whose name contains a match; the first that matches wins",
    )
    parser.add_argument(
        "--method", choices=METHODS, default="auto", help="how to choose scales (default: auto)"
    )
    parser.add_argument(
        "--importance",
        metavar="FILE",
        help="weights for the search, from `qarray evaluate --save-importance` or llama-imatrix",
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help="UTF-8 text to run the model on, for rounding with error feedback (needs torch)",
    )
    parser.add_argument(
        "--calibration-tokens",
        metavar="N",
        type=int,
        default=16384,
        help="the most tokens of it to use (default: %(default)s)",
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
    if options.scheme.partition("@")[0] not in (known := [*presets, *MIXES]):
        raise unknown_name("scheme", options.scheme, known)
    mix = options.scheme if options.scheme in MIXES else ""
    scheme = as_scheme(MIXES.get(mix, options.scheme))
    wanted = sources.tensor_filter(options.tensors)
    overrides = tuple(map(_override, options.override))
    path, importance = Path(options.target).expanduser(), None
    if options.importance is not None:
        file = Path(options.importance).expanduser()
        importance = read_importance(file)
        refuse_destroying(path, [file])
    recipe = Recipe(scheme, options.method, importance, wanted, options.embeddings, mix, overrides)
    target = choose_target(path, recipe, format=options.format, overwrite=options.overwrite)
    calibrate = None if options.calibration is None else _calibration(options, path)
    source = sources.locate(options.source)
    with Progress() as progress, _stopping_cleanly():
        calibrate = calibrate and partial(calibrate, source, progress.show)
        done = convert(source, target, recipe, progress.show, calibrate)
    label = options.scheme + " or its overrides" * bool(overrides)
    print(
        printable(
            f"{path}: {done.quantized} of {done.tensors} tensors in {label}, "
            f"{byte_size(done.nbytes)}, {target.format} format"
        )
    )
    return 0


def _calibration(options: argparse.Namespace, target: Path) -> Any:
    """`calibrate`, with its text."""
    if options.importance is not None:
        raise ValueError("--calibration finds the importance itself; drop --importance")
    if (tokens := options.calibration_tokens) < 1:
        raise ValueError(f"--calibration-tokens is {tokens}, but must be at least 1")
    text = sources.read_text(options.calibration, "--calibration")
    refuse_destroying(target, [Path(options.calibration).expanduser()])
    optional_module("torch", "torch", "--calibration has to run the model, which")
    from ..interop.torch._calibration_files import calibrate

    return partial(calibrate, text, tokens)


def _override(text: str) -> tuple[re.Pattern[str], Scheme]:
    pattern, equals, name = text.rpartition("=")
    if not equals:
        raise ValueError(f"--override {text!r} is not REGEX=SCHEME; write it like 'ffn_down=q6_k'")
    return sources.tensor_filter(pattern, "--override"), as_scheme(name)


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
