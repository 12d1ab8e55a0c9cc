"""Ranking formats by what they do to a language model's predictions."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..._files import save
from ..._files.converting import refuse_destroying
from . import _evaluation
from ._importance import gather_importance
from ._layers import choose_layers, weight_name
from ._surgery import quantize_model

_USUAL_CONTEXT = 512
_Step = Callable[[str, int], None]  # takes what starts, and how many windows it reads


class Experiment(NamedTuple):
    """The options of `qarray evaluate`, by which errors name them."""

    formats: Mapping[str, tuple[str, str]]  # by label: a preset, and a method or "importance"
    text: str
    calibration: str | None = None
    tokens: int = 4096
    context: int | None = None
    layers: str | None = None
    activations: str | None = None
    generate: int = 0
    save_importance: str | None = None

    @property
    def calibrates(self) -> bool:
        rules = [rule for _, rule in self.formats.values()]
        return self.save_importance is not None or "importance" in rules


class Row(NamedTuple):
    """The fields are the keys of the JSON."""

    scheme: str
    bits_per_value: float
    nbytes: int
    perplexity: float
    kl: float
    agreement: float
    tokens_per_second: float | None


def rank_formats(
    source: str, experiment: Experiment, report: Callable[[str, float], None] = lambda *_: None
) -> tuple[dict[str, int], list[Row]]:
    """What was counted, and a row for the float model and for each format.

    `report` takes each step that starts, and the share of the work that is done.
    """
    if experiment.save_importance is not None:
        refuse_destroying(Path(experiment.save_importance), Path(source).glob("model*.safetensors"))
    model, tokenizer = _evaluation.load_language_model(source)
    names = [weight_name(name) for name in choose_layers(model, experiment.layers)]
    context = _context(experiment, model)
    scored, calibration = (
        _evaluation.windows(tokens, context, _evaluation.start_token(tokenizer))
        for tokens in _split(experiment, tokenizer)
    )
    total, done = len(calibration) + (1 + len(experiment.formats)) * len(scored), 0

    def step(label: str, windows: int) -> None:
        nonlocal done
        report(label, done / total)
        done += windows

    importance = _calibrate(model, calibration, names, step) if calibration else {}
    if experiment.save_importance is not None:
        save(experiment.save_importance, importance)
    counts = {
        "layers": len(names),
        "tokens": experiment.tokens,
        "context": context,
        "calibration_tokens": sum(len(window) - 1 for window in calibration),
    }
    return counts, list(_rows(experiment, model, importance, scored, step))


def _context(experiment: Experiment, model: Any) -> int:
    limit = getattr(model.config, "max_position_embeddings", None) or math.inf
    context = experiment.context or min(_USUAL_CONTEXT, limit)
    if context > limit:
        raise ValueError(f"--context is {context}, but the model takes at most {limit} tokens")
    if experiment.generate > (room := max(limit - _evaluation.PROMPT_TOKENS - 1, 0)):
        raise ValueError(f"--generate is {experiment.generate}, but the model has room for {room}")
    return int(context)


def _split(experiment: Experiment, tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens to score, and different ones to calibrate on."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    tokens, other = encode(experiment.text), experiment.calibration
    length = experiment.tokens + 1  # nothing predicts the first token
    needed = length * (2 if experiment.calibrates and other is None else 1)
    if len(tokens) < needed:
        both = " to score and to calibrate on" if needed > length else ""
        raise ValueError(
            f"--text has {len(tokens)} tokens, but --tokens {experiment.tokens} "
            f"needs {needed}{both}; pass more text or fewer --tokens"
        )
    if not experiment.calibrates:
        return tokens[:length], []
    calibration = tokens[length:needed] if other is None else encode(other)[:length]
    if len(calibration) < 2:
        raise ValueError("--calibration has under 2 tokens; pass more text")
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


def _calibrate(model: Any, windows: list[Any], names: list[str], step: _Step) -> dict[str, Any]:
    def batches() -> Iterator[dict[str, Any]]:
        for window in windows:
            step("calibrating", 1)
            yield {"input_ids": window[None, :-1], "use_cache": False}

    gathered = gather_importance(model, batches())
    return {name: gathered[name] for name in names if name in gathered}


def _rows(
    experiment: Experiment, model: Any, importance: dict[str, Any], windows: list[Any], step: _Step
) -> Iterator[Row]:
    def measure(label: str, candidate: Any) -> Row:
        score, speed = scorer.score(candidate, partial(step, f"scoring {label}", 1)), None
        if experiment.generate:
            step(f"timing {label}", 0)
            prompt = windows[0][: _evaluation.PROMPT_TOKENS]
            speed = _evaluation.tokens_per_second(candidate, prompt, experiment.generate)
        nbytes, values = _evaluation.quantized_bytes(candidate)
        bits = 8 * nbytes / values if values else 32.0
        return Row(label, bits, nbytes + _evaluation.float_bytes(candidate), *score, speed)

    with _evaluation.Scorer(windows) as scorer:
        yield measure("float32", model)
        for label, (preset, rule) in experiment.formats.items():
            step(f"quantizing {label}", 0)
            choice: Any = {"importance": importance} if rule == "importance" else {"method": rule}
            copy = _evaluation.sharing_weights(model)
            quantize_model(
                copy, preset, layers=experiment.layers, activations=experiment.activations, **choice
            )
            yield measure(label, copy)
