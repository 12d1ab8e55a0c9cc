"""Ranking formats by what they do to a language model's predictions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..._files import save
from ..._progress import Report
from ..._text import option
from .. import language_models
from ..calibration.squares import gather_importance
from ..choosing import plan_for, rules_for
from ..modules import is_plain
from ..plan import Job
from . import scoring
from .experiment import Experiment, Ranking, Row

_Step = Callable[..., None]  # takes what starts, how many windows it reads, and how far it is
# Takes a model, its jobs, a scheme for activations, any batches and a `Report`.
Apply = Callable[..., None]
_FEEDBACK_PASSES = 4  # about what feedback costs, in passes over the calibration


def rank(
    model: Any, tokenizer: Any, experiment: Experiment, apply: Apply, report: Report
) -> Ranking:
    # The same layers are selected for any one scheme.
    selected = plan_for(model, rules_for(model, "q8_0", experiment.layers))
    names = [weight.keys[0] for job in selected for weight in job.weights]
    context = _context(experiment, model)
    scored, calibration = (
        [
            w.to(model.device)
            for w in language_models.windows(
                tokens, context, language_models.start_token(tokenizer)
            )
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

    batches = language_models.batches_of(calibration)
    importance = _importance(model, batches, names, step) if weighs else {}
    if experiment.save_importance is not None:
        save(experiment.save_importance, importance)

    def quantized(label: str) -> tuple[Any, list[Job]]:
        (scheme, rule), copy = experiment.formats[label], scoring.sharing_weights(model)
        rules, fed = rules_for(copy, scheme, experiment.layers), rule == "feedback"
        if rule == "importance":
            rules = rules._replace(importance=importance)
        elif rule and not fed:
            rules = rules._replace(method=rule)
        cost = _FEEDBACK_PASSES * len(batches) * fed
        step(label := f"quantizing {label}", 0)
        jobs = plan_for(copy, rules)
        apply(
            copy, jobs, experiment.activations, batches if fed else None,
            lambda _, share: step(label, cost * (share > 0), share),
        )  # fmt: skip
        step(label, cost)
        return copy, jobs

    rows = list(_rows(experiment, model, quantized, scored, step))
    counted = sum(len(window) - 1 for window in calibration)
    return Ranking(len(names), experiment.tokens, context, counted, rows)


def _context(experiment: Experiment, model: Any) -> int:
    limit = language_models.longest_context(model)
    context = experiment.context or min(language_models.USUAL_CONTEXT, limit)
    if context > limit:
        raise ValueError(
            f"{option('context')} is {context}, but the model takes at most {limit} tokens"
        )
    if experiment.generate > (room := max(limit - scoring.PROMPT_TOKENS - 1, 0)):
        raise ValueError(
            f"{option('generate')} is {experiment.generate}, but the model has room for {room}"
        )
    return int(context)


def _split(experiment: Experiment, tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens to score, and different ones to calibrate on."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    tokens, other = encode(experiment.text), experiment.calibration
    # Nothing predicts the first token of either.
    length, more = experiment.tokens + 1, (experiment.calibration_tokens or experiment.tokens) + 1
    needed = length + (more if experiment.calibrates and other is None else 0)
    if len(tokens) < needed:
        both = " to score and to calibrate on" if needed > length else ""
        raise ValueError(
            f"{option('text')} has {len(tokens)} tokens, but "
            f"{option('tokens', experiment.tokens)} needs {needed}{both}; pass more text or fewer"
        )
    if not experiment.calibrates:
        return tokens[:length], []
    calibration = tokens[length:needed] if other is None else encode(other)[:more]
    if len(calibration) < 2:
        raise ValueError(f"{option('calibration')} has under 2 tokens; pass more text")
    repeated = _share_within(calibration, tokens[:length])
    complaint = (
        f"{repeated:.0%} of the calibration text repeats the scored part of {option('text')}, "
        f"which flatters the result; pass different text as {option('calibration')}"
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
    quantized: Callable[[str], tuple[Any, list[Job]]],
    windows: list[Any],
    step: _Step,
) -> Iterator[Row]:
    def measure(label: str, candidate: Any, jobs: list[Job]) -> Row:
        score, speed = scorer.score(candidate, partial(step, f"scoring {label}", 1)), None
        if experiment.generate:
            step(f"timing {label}", 0)
            prompt = windows[0][: scoring.PROMPT_TOKENS]
            speed = scoring.tokens_per_second(candidate, prompt, experiment.generate)
        nbytes, values = sum(j.layout.nbytes for j in jobs), sum(j.layout.size for j in jobs)
        floats = sum(each.nbytes for each in candidate.parameters() if is_plain(each))
        bits = 8 * nbytes / values if values else 8.0 * model.dtype.itemsize
        return Row(label, bits, nbytes + floats, *score, speed)

    with scoring.Scorer(windows) as scorer:
        yield measure(str(model.dtype).removeprefix("torch."), model, [])
        for label in experiment.formats:
            yield measure(label, *quantized(label))
