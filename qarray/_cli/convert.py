"""Quantize a model, one tensor at a time, into GGUF, compressed-tensors or qarray's format."""

from __future__ import annotations

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._files.writing import ENGINES, WRITERS
from .._models.converting import convert
from .._models.mixes import MIXES
from .._ops.quantize import METHODS
from .._text import byte_size, printable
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
    parser.add_argument(
        "--activations",
        metavar="S",
        help="a scheme for the layers' inputs, such as fp8_row, or 'none' (default: the source's)",
    )
    parser.add_argument(
        "--engine", choices=ENGINES, help="write for this engine alone, and not for transformers"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing TARGET")


def run(options: argparse.Namespace) -> int:
    keywords = {name: value for name, value in vars(options).items() if name != "command"}
    overrides: dict[str, str] = {}
    for text in options.override:
        pattern, equals, name = text.rpartition("=")
        if not equals:
            raise ValueError(
                f"--override {text!r} is not REGEX=SCHEME; write it like 'ffn_down=q6_k'"
            )
        overrides.setdefault(pattern, name)
    keywords["override"] = overrides
    with _stopping_cleanly():
        done = convert(**keywords)
    label = options.scheme + " or its overrides" * bool(overrides)
    print(
        printable(
            f"{done.path}: {done.quantized} of {done.tensors} tensors in {label}, "
            f"{byte_size(done.nbytes)}, {done.format} format"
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
