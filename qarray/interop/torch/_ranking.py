"""Ranking formats by what they do to a language model's predictions."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..._files import save
from ..._files.converting import refuse_destroying
from ..._scheme import Scheme
from ..._text import Progress
from .._experiment import DEFAULT_SCHEMES, Experiment, Ranking, Row, formats_of
from . import _evaluation
from ._batches import evaluating
from ._calibration import Report
from ._importance import gather_importance
from ._layers import Choice, LayerFilter, choose_layers, weight_name
from ._surgery import Options, quantize_choice

_Step = Callable[..., None]  # takes what starts, how many windows it reads, and how far it is
_FEEDBACK_PASSES = 4  # about what feedback costs, in passes over the calibration


def evaluate(
    model: Any,
    text: str,
    schemes: str | Iterable[str] = DEFAULT_SCHEMES,
    *,
    tokenizer: Any = None,
    calibration: str | None = None,
    tokens: int = 4096,
    calibration_tokens: int | None = None,
    context: int | None = None,
    layers: LayerFilter = None,
    activations: Scheme | str | None = None,
) -> Ranking:
    """Score a causal language model in each scheme against its float self, as `qarray evaluate`.

    Parameters
    ----------
    model, tokenizer
        A folder or a Hugging Face name. Or a loaded float model, which is left as it is, and its
        tokenizer.
    text, calibration
        The text to score, and another to calibrate on; by default, what follows the scored part.
    schemes
        Presets, each with an optional rule, such as ``["q4_0", "cb4:feedback"]``.

    The others are the command's options. Only the command times generation.

    Returns
    -------
    A table that prints. Its `rows` have the keys of the command's JSON as attributes.
    """
    experiment = Experiment(
        formats_of(schemes), text, calibration, tokens, calibration_tokens, context, layers,
        activations, generate=0, dashes=False,
    )  # fmt: skip
    experiment.check()
    if isinstance(model, str | os.PathLike):
        model, own = _evaluation.load_language_model(os.fspath(model))
        tokenizer = own if tokenizer is None else tokenizer
    elif tokenizer is None:
        raise TypeError("model is already loaded, so pass its tokenizer= too")
    with Progress() as progress, evaluating(model):
        return _rank(model, tokenizer, experiment, progress.show)


def rank_formats(source: str, experiment: Experiment, report: Report) -> Ranking:
    if experiment.save_importance is not None:
        refuse_destroying(Path(experiment.save_importance), Path(source).glob("model*.safetensors"))
    return _rank(*_evaluation.load_language_model(source), experiment, report)


def _rank(model: Any, tokenizer: Any, experiment: Experiment, report: Report) -> Ranking:
    names = [weight_name(name) for name in choose_layers(model, experiment.layers)]
    context = _context(experiment, model)
    scored, calibration = (
        [
            w.to(model.device)
            for w in _evaluation.windows(tokens, context, _evaluation.start_token(tokenizer))
        ]
        for tokens in _split(experiment, tokenizer)
    )
    rules = [rule for _, rule in experiment.formats.values()]
    weighs = "importance" in rules or experiment.save_importance is not None
    passes, done = weighs + _FEEDBACK_PASSES * rules.count("feedback"), 0
    total = passes * len(calibration) + (1 + len(rules)) * len(scored)

    def step(label: str, windows: int, share: float = 0) -> None:
        """Without a `share` the windows count from the next step on."""
        nonlocal done
        report(label, (done + share * windows) / total)
        done += 0 if share else windows

    batches = _evaluation.batches_of(calibration)
    importance = _importance(model, batches, names, step) if weighs else {}
    if experiment.save_importance is not None:
        save(experiment.save_importance, importance)

    def quantized(label: str) -> Any:
        (preset, rule), copy = experiment.formats[label], _evaluation.sharing_weights(model)
        cost, options = 0, Options(rule, activations=experiment.activations)
        if rule == "importance":
            options = options._replace(method="auto", importance=importance)
        elif rule == "feedback":
            cost = _FEEDBACK_PASSES * len(batches)
            options = options._replace(method="auto", calibration=batches)
        step(label := f"quantizing {label}", 0)
        choice = Choice(copy, preset, experiment.layers)
        quantize_choice(
            copy, choice, options, lambda _, share: step(label, cost * (share > 0), share)
        )
        step(label, cost)
        return copy

    rows = list(_rows(experiment, model, quantized, scored, step))
    counted = sum(len(window) - 1 for window in calibration)
    return Ranking(len(names), experiment.tokens, context, counted, rows)


def _context(experiment: Experiment, model: Any) -> int:
    limit, named = _evaluation.longest_context(model), experiment.named
    context = experiment.context or min(_evaluation.USUAL_CONTEXT, limit)
    if context > limit:
        raise ValueError(
            f"{named('context')} is {context}, but the model takes at most {limit} tokens"
        )
    if experiment.generate > (room := max(limit - _evaluation.PROMPT_TOKENS - 1, 0)):
        raise ValueError(
            f"{named('generate')} is {experiment.generate}, but the model has room for {room}"
        )
    return int(context)


def _split(experiment: Experiment, tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens to score, and different ones to calibrate on."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    tokens, other, named = encode(experiment.text), experiment.calibration, experiment.named
    # Nothing predicts the first token of either.
    length, more = experiment.tokens + 1, (experiment.calibration_tokens or experiment.tokens) + 1
    needed = length + (more if experiment.calibrates and other is None else 0)
    if len(tokens) < needed:
        both = " to score and to calibrate on" if needed > length else ""
        raise ValueError(
            f"{named('text')} has {len(tokens)} tokens, but {named('tokens')} {experiment.tokens} "
            f"needs {needed}{both}; pass more text or fewer {named('tokens')}"
        )
    if not experiment.calibrates:
        return tokens[:length], []
    calibration = tokens[length:needed] if other is None else encode(other)[:more]
    if len(calibration) < 2:
        raise ValueError(f"{named('calibration')} has under 2 tokens; pass more text")
    repeated = _share_within(calibration, tokens[:length])
    complaint = (
        f"{repeated:.0%} of the calibration text repeats the scored part of {named('text')}, which "
        f"flatters the result; pass different text as {named('calibration')}"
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


def _importance(model: Any, batches: list[Any], names: list[str], step: _Step) -> dict[str, Any]:
    def reported() -> Iterator[Any]:
        for batch in batches:
            step("calibrating", 1)
            yield batch

    gathered = gather_importance(model, reported())
    return {name: gathered[name] for name in names if name in gathered}


def _rows(
    experiment: Experiment,
    model: Any,
    quantized: Callable[[str], Any],
    windows: list[Any],
    step: _Step,
) -> Iterator[Row]:
    def measure(label: str, candidate: Any) -> Row:
        score, speed = scorer.score(candidate, partial(step, f"scoring {label}", 1)), None
        if experiment.generate:
            step(f"timing {label}", 0)
            prompt = windows[0][: _evaluation.PROMPT_TOKENS]
            speed = _evaluation.tokens_per_second(candidate, prompt, experiment.generate)
        nbytes, values = _evaluation.quantized_bytes(candidate)
        bits = 8 * nbytes / values if values else 8.0 * model.dtype.itemsize
        return Row(label, bits, nbytes + _evaluation.float_bytes(candidate), *score, speed)

    with _evaluation.Scorer(windows) as scorer:
        yield measure(str(model.dtype).removeprefix("torch."), model)
        for label in experiment.formats:
            yield measure(label, quantized(label))
