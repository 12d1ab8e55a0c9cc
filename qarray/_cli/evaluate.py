"""Rank formats by what they do to a language model's predictions."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._common import unknown_name
from .._ops.quantize import METHODS
from .._scheme import as_scheme
from .._text import byte_size, optional_module, printable, text_table
from . import sources
from .progress import Progress

if TYPE_CHECKING:
    from ..interop.torch._ranking import Row

_IMPORTANCE = "importance"
_DEFAULT_SCHEMES = "q8_0,q4_0,nvfp4,cb4,cb4:importance"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder or a Hugging Face model's OWNER/NAME")
    add("--text", metavar="FILE", required=True, help="UTF-8 text to score")
    add(
        "--schemes",
        metavar="A,B:RULE,...",
        default=_DEFAULT_SCHEMES,
        help="presets or 'all', each with an optional :peak, :ceil, :search or :importance "
        "(default: %(default)s)",
    )
    add(
        "--calibration",
        metavar="FILE",
        help="other text to gather importance on (default: what follows the scored part of --text)",
    )
    add(
        "--tokens",
        metavar="N",
        type=int,
        default=4096,
        help="tokens to score, and to calibrate on (default: %(default)s)",
    )
    add(
        "--context",
        metavar="N",
        type=int,
        help="tokens in a window (default: 512, or the model's limit if lower)",
    )
    add(
        "--layers",
        metavar="REGEX",
        help="the linear layers whose name contains a match (default: all but the output head)",
    )
    add("--activations", metavar="SCHEME", help="quantize the layers' inputs too, as with int8_b32")
    add(
        "--generate",
        metavar="N",
        type=int,
        default=32,
        help="tokens to generate for the speed, or 0 for no timing (default: %(default)s)",
    )
    add("--save-importance", metavar="FILE", help="write the importance as a .safetensors file")
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    # Whatever can be checked without the model is, since loading and scoring take minutes.
    formats = _formats(options.schemes)
    _check(options)
    text = _read(options.text, "--text")
    other = None if options.calibration is None else _read(options.calibration, "--calibration")
    optional_module("torch", "torch", "evaluating a model")
    from ..interop.torch._ranking import Experiment, rank_formats

    experiment = Experiment(
        formats, text, other, options.tokens, options.context, options.layers,
        options.activations, options.generate, options.save_importance,
    )  # fmt: skip
    source = _model_source(options.model)
    with Progress() as progress:
        counts, rows = rank_formats(source, experiment, progress.show)
    if options.json:
        report = {"model": options.model, **counts, "activations": options.activations}
        print(json.dumps({**report, "schemes": list(map(_as_json, rows))}, indent=2))
    else:
        print(f"{printable(options.model)}\n{_table(rows)}")
        print(
            "{layers} layers quantized; {tokens} tokens scored in windows of {context}; "
            "{calibration_tokens} others for calibration".format(**counts)
        )
    return 0


def _formats(text: str) -> dict[str, tuple[str, str]]:
    """Each row's preset and rule, by its label."""
    formats = {}
    for item in text.replace(",", " ").split():
        presets, colon, rule = item.partition(":")
        if colon and rule not in (*METHODS, _IMPORTANCE):
            raise unknown_name("rule", rule, (*METHODS, _IMPORTANCE))
        for preset in sources.scheme_names(presets) or [presets]:
            as_scheme(preset)
            formats[preset + colon + rule] = preset, rule or "auto"
    return formats


def _check(options: argparse.Namespace) -> None:
    for name, least in ("tokens", 1), ("context", 1), ("generate", 0):
        if (value := getattr(options, name)) is not None and value < least:
            raise ValueError(f"--{name} is {value}, but must be at least {least}")
    if options.activations is not None:
        as_scheme(options.activations)
    if options.save_importance is not None:
        target = Path(options.save_importance)
        if target.suffix != ".safetensors" or target.is_dir() or not target.parent.is_dir():
            raise ValueError(
                f"--save-importance is {options.save_importance!r}, but must name a "
                ".safetensors file in a folder that exists"
            )


def _read(path: str, flag: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{flag} {path} is not UTF-8 text ({error.reason}); convert it") from None


def _model_source(model: str) -> str:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return str(path)
    if path.exists() or path.parent.is_dir():
        raise ValueError(
            f"{model!r} is not a folder; pass the folder with a model's config.json, tokenizer "
            "and weights, or a Hugging Face model as OWNER/NAME"
        )
    sources.locate(model)  # fetches the weights, or says why not
    return model


def _as_json(row: Row) -> dict[str, Any]:
    return {  # JSON has no infinity
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row._asdict().items()
    }


def _table(rows: list[Row]) -> str:
    """The float model, and then the formats from the closest to the furthest."""
    ranked = rows[:1] + sorted(rows[1:], key=lambda row: (math.isnan(row.kl), row.kl))
    lines = [["scheme", "bits", "size", "perplexity", "KL", "agreement", "tokens/s"]]
    lines += [
        [
            row.scheme,
            f"{row.bits_per_value:.2f}",
            byte_size(row.nbytes),
            f"{row.perplexity:.2f}",
            f"{row.kl:.4f}",
            f"{row.agreement:.1%}",
            f"{row.tokens_per_second or 0:.1f}",
        ]
        for row in ranked
    ]
    timed = rows[0].tokens_per_second is not None
    return text_table([line if timed else line[:-1] for line in lines])
