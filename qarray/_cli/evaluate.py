"""Rank formats by what they do to a language model's predictions."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

from .._models.evaluation.experiment import DEFAULT_SCHEMES, Experiment, Row, formats_of
from .._models.targets import refuse_destroying
from .._text import optional_module, printable, read_text
from . import sources


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder or a Hugging Face model's OWNER/NAME")
    add("--text", metavar="FILE", required=True, help="UTF-8 text to score")
    add(
        "--schemes",
        metavar="A,B:RULE,...",
        default=DEFAULT_SCHEMES,
        help="presets or 'all', each with an optional :peak, :ceil, :search, "
        ":importance or :feedback (default: %(default)s)",
    )
    add(
        "--calibration",
        metavar="FILE",
        help="other text to calibrate on (default: what follows the scored part of --text)",
    )
    add(
        "--tokens",
        metavar="N",
        type=int,
        default=4096,
        help="tokens to score (default: %(default)s)",
    )
    add(
        "--calibration-tokens",
        metavar="N",
        type=int,
        help="the most tokens to calibrate on (default: --tokens)",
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
    experiment = Experiment(
        formats_of(options.schemes), "", None, options.tokens, options.calibration_tokens,
        options.context, options.layers, options.activations, options.generate,
        options.save_importance,
    )  # fmt: skip
    experiment.check()
    _check_target(options.save_importance)
    experiment = experiment._replace(text=read_text(options.text, "--text"))
    if options.calibration is not None:
        experiment = experiment._replace(
            calibration=read_text(options.calibration, "--calibration")
        )
    optional_module("torch", "torch", "evaluating a model")
    from ..interop.torch._evaluating import run_experiment

    source = _model_source(options.model)
    if options.save_importance is not None:
        refuse_destroying(Path(options.save_importance), Path(source).glob("model*.safetensors"))
    ranking = run_experiment(experiment, source)
    if options.json:
        report = {"model": options.model, **vars(ranking), "activations": options.activations}
        report["schemes"] = list(map(_as_json, report.pop("rows")))
        print(json.dumps(report, indent=2))
    else:
        print(f"{printable(options.model)}\n{ranking}")
    return 0


def _check_target(path: str | None) -> None:
    if path is not None:
        target = Path(path)
        if target.suffix != ".safetensors" or target.is_dir() or not target.parent.is_dir():
            raise ValueError(
                f"--save-importance is {path!r}, but must name a .safetensors file in a folder "
                "that exists"
            )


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
