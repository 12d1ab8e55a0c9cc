"""Rank formats by what they do to a language model's predictions."""

from __future__ import annotations

import argparse
import json
import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._array.quantizing import METHODS
from .._common import unknown_name
from .._files import save
from .._scheme import as_scheme
from .._text import byte_size, optional_module, printable, text_table
from . import sources
from .progress import Progress

_IMPORTANCE = "importance"
_DEFAULT_SCHEMES = "q8_0,q4_0,nvfp4,cb4,cb4:importance"
_DEFAULT_CONTEXT = 512


class _Row(NamedTuple):
    """The fields are the keys of the JSON."""

    scheme: str
    bits_per_value: float
    nbytes: int
    perplexity: float
    kl: float
    agreement: float
    tokens_per_second: float | None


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
        help=f"tokens in a window (default: {_DEFAULT_CONTEXT}, or the model's limit if lower)",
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
    from ..interop.torch import _evaluation, _layers

    model, tokenizer = _evaluation.load_language_model(_model_source(options.model))
    names = [_layers.weight_name(name) for name in _layers.choose_layers(model, options.layers)]
    context = _context(options, model, _evaluation.PROMPT_TOKENS)
    calibrates = options.save_importance is not None or any(
        rule == _IMPORTANCE for _, rule in formats.values()
    )
    scored, calibration = (
        _evaluation.windows(tokens, context, _evaluation.start_token(tokenizer))
        for tokens in _split(options, tokenizer, text, other, calibrates)
    )
    with Progress(len(calibration) + (1 + len(formats)) * len(scored)) as progress:
        importance = _calibrate(model, calibration, names, progress) if calibrates else {}
        if options.save_importance is not None:
            save(options.save_importance, importance)
        rows = list(_rows(options, model, formats, importance, scored, progress))

    counts = {
        "layers": len(names),
        "tokens": options.tokens,
        "context": context,
        "calibration_tokens": sum(len(window) - 1 for window in calibration),
    }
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
        optional_module("safetensors", "files", "--save-importance")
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


def _context(options: argparse.Namespace, model: Any, prompt: int) -> int:
    limit = getattr(model.config, "max_position_embeddings", None) or math.inf
    context = options.context or min(_DEFAULT_CONTEXT, limit)
    if context > limit:
        raise ValueError(f"--context is {context}, but the model takes at most {limit} tokens")
    if options.generate > (room := max(limit - prompt - 1, 0)):
        raise ValueError(f"--generate is {options.generate}, but the model has room for {room}")
    return int(context)


def _split(
    options: argparse.Namespace, tokenizer: Any, text: str, other: str | None, calibrates: bool
) -> tuple[list[int], list[int]]:
    """The tokens to score, and different ones to calibrate on."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    tokens, length = encode(text), options.tokens + 1  # nothing predicts the first token
    needed = length * (2 if calibrates and other is None else 1)
    if len(tokens) < needed:
        both = " to score and to calibrate on" if needed > length else ""
        raise ValueError(
            f"--text {options.text} has {len(tokens)} tokens, but --tokens {options.tokens} "
            f"needs {needed}{both}; pass more text or fewer --tokens"
        )
    if not calibrates:
        return tokens[:length], []
    calibration = tokens[length:needed] if other is None else encode(other)[:length]
    if len(calibration) < 2:
        raise ValueError(f"--calibration {options.calibration} has under 2 tokens; pass more text")
    repeated = _share_within(calibration, tokens[:length])
    complaint = (
        f"{repeated:.0%} of the calibration text repeats the scored part of --text, which "
        "flatters importance; pass different text as --calibration"
    )
    if repeated > 0.5:
        raise ValueError(complaint)
    if repeated > 0.02:  # any two texts share a few stock phrases
        warnings.warn(complaint, RuntimeWarning, stacklevel=1)
    return tokens[:length], calibration


def _share_within(tokens: list[int], others: list[int]) -> float:
    """The share of the runs of 16 tokens that also occur in `others`."""
    length = min(16, len(tokens))
    ours, theirs = (
        {tuple(each[at : at + length]) for at in range(len(each) - length + 1)}
        for each in (tokens, others)
    )
    return len(ours & theirs) / len(ours)


def _calibrate(
    model: Any, windows: list[Any], names: list[str], progress: Progress
) -> dict[str, Any]:
    from ..interop.torch import gather_importance

    def batches() -> Iterator[dict[str, Any]]:
        for window in windows:
            progress.start("calibrating", 1)
            yield {"input_ids": window[None, :-1], "use_cache": False}

    gathered = gather_importance(model, batches())
    return {name: gathered[name] for name in names if name in gathered}


def _rows(
    options: argparse.Namespace,
    model: Any,
    formats: dict[str, tuple[str, str]],
    importance: dict[str, Any],
    windows: list[Any],
    progress: Progress,
) -> Iterator[_Row]:
    from ..interop.torch import _evaluation, quantize_model

    def measure(label: str, candidate: Any) -> _Row:
        score, speed = scorer.score(candidate, partial(progress.start, f"scoring {label}", 1)), None
        if options.generate:
            progress.start(f"timing {label}", 0)
            prompt = windows[0][: _evaluation.PROMPT_TOKENS]
            speed = _evaluation.tokens_per_second(candidate, prompt, options.generate)
        nbytes, values = _evaluation.quantized_bytes(candidate)
        bits = 8 * nbytes / values if values else 32.0
        return _Row(label, bits, nbytes + _evaluation.float_bytes(candidate), *score, speed)

    with _evaluation.Scorer(windows) as scorer:
        yield measure("float32", model)
        for label, (preset, rule) in formats.items():
            progress.start(f"quantizing {label}", 0)
            choice: Any = {"importance": importance} if rule == _IMPORTANCE else {"method": rule}
            copy = _evaluation.sharing_weights(model)
            quantize_model(
                copy, preset, layers=options.layers, activations=options.activations, **choice
            )
            yield measure(label, copy)


def _as_json(row: _Row) -> dict[str, Any]:
    return {  # JSON has no infinity
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row._asdict().items()
    }


def _table(rows: list[_Row]) -> str:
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
