"""Ranking formats by what they do to a language model's predictions."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..._common import warn
from ..._files import save
from ..._progress import Report
from ..._scheme import as_scheme
from ..._text import byte_size, option
from .. import language_models
from ..calibration.hessians import Findings
from ..calibration.in_turn import quantize_in_turn
from ..calibration.sampling import sample
from ..calibration.squares import gather_importance
from ..calibration.taps import Rounded
from ..choosing import rules_for
from ..journal import Journal
from ..language_models import LanguageModel
from ..plan import Job, plan
from . import candidates, scoring
from .candidates import File, Journaled
from .experiment import Experiment, Ranking, Row

# About what these cost, in passes over their windows.
_FEEDBACK_PASSES, _GRADIENT_PASSES, _SAMPLING_PASSES = 7, 4, 3


class Runnable(NamedTuple):
    """Ways to put a model on qarray's own kernels, to time it."""

    with_layers: Callable[[Any, list[Job], Mapping[str, Rounded]], Any]
    from_file: Callable[[Path], Any]


class _Steps:
    """One progress bar for many steps, each of which counts by the tokens that it reads."""

    def __init__(self, report: Report, total: int) -> None:
        self._report, self._total, self._done = report, total, 0

    def next(self, label: str, work: int) -> Report:
        start, self._done = self._done, self._done + work
        self._report(label, start / self._total)
        return lambda _, share: self._report(label, (start + share * work) / self._total)


def rank(
    language: LanguageModel,
    tokenizer: Any,
    experiment: Experiment,
    files: Mapping[str, File],
    runnable: Runnable,
    report: Report,
) -> Ranking:
    model, weights, names = language.model, language.weights(), []
    if experiment.formats or experiment.save_importance is not None:
        selected = plan(weights, rules_for(model, "q8_0", experiment.layers))  # as for any scheme
        names = [weight.keys[0] for job in selected for weight in job.weights]
    context, start = _context(experiment, model), language_models.start_token(tokenizer)
    scored, calibration = (
        language_models.windows(tokens, context, start) for tokens in _split(experiment, tokenizer)
    )
    samples = experiment.self_calibration and experiment.calibrates
    counted = sum(len(window) - 1 for window in calibration)
    counted = experiment.calibration_tokens or experiment.tokens if samples else counted
    rules = [rule for _, rule in experiment.formats.values()]
    weighs = "importance" in rules or experiment.save_importance is not None
    passes = weighs + _FEEDBACK_PASSES * rules.count("feedback") + _SAMPLING_PASSES * samples
    scorings = 1 + (len(rules) + len(files)) * (1 + _GRADIENT_PASSES * experiment.by_layer)
    steps = _Steps(report, passes * counted + (scorings + len(rules)) * experiment.tokens)

    if samples:
        sampling = steps.next("sampling text", _SAMPLING_PASSES * counted)
        calibration = list(sample(language, tokenizer, counted, sampling))
        counted = sum(len(window) - 1 for window in calibration)
    batches = language_models.batches_of([window.to(language.device) for window in calibration])
    importance = {}
    if weighs:
        importance = _importance(model, batches, names, steps.next("calibrating", counted))
    if experiment.save_importance is not None:
        save(experiment.save_importance, importance)

    with scoring.Scorer(windows := [w.to(language.device) for w in scored]) as scorer:
        table = _Table(language, experiment, windows, scorer, steps, runnable)
        table.add_floats()
        for label, file in files.items():
            table.add_file(label, file)
        for label, (scheme, rule) in experiment.formats.items():
            chosen = rules_for(model, scheme, experiment.layers)._replace(rotate=experiment.rotate)
            if rule == "importance":
                chosen = chosen._replace(importance=importance)
            elif rule not in ("", "feedback"):
                chosen = chosen._replace(method=rule)
            table.add_plan(label, plan(weights, chosen), batches if rule == "feedback" else [])
    costs = table.costs if experiment.by_layer else None
    return Ranking(len(names), experiment.tokens, context, counted, table.rows, costs)


class _Table:
    """Scores one model after another, the float one first."""

    def __init__(
        self,
        language: LanguageModel,
        experiment: Experiment,
        windows: list[Any],
        scorer: scoring.Scorer,
        steps: _Steps,
        runnable: Runnable,
    ) -> None:
        self._language, self._experiment, self._windows = language, experiment, windows
        self._scorer, self._steps, self._runnable = scorer, steps, runnable
        self.rows: list[Row] = []
        self.costs: dict[str, dict[str, float]] = {}

    def _add(
        self,
        sized: tuple[str, float, int],
        language: LanguageModel,
        rounded: Mapping[str, Rounded],
        timed: Callable[[], Any],
    ) -> None:
        report, speed = self._steps.next(f"scoring {sized[0]}", self._experiment.tokens), None
        score = self._scorer.score(candidates.predictions(language, rounded, self._windows, report))
        if self._experiment.generate:
            self._steps.next(f"timing {sized[0]}", 0)
            prompt = self._windows[0][: scoring.PROMPT_TOKENS]
            speed = scoring.tokens_per_second(timed(), prompt, self._experiment.generate)
        self.rows.append(Row(*sized, *score, speed))

    def _add_costs(self, label: str, rounded: Mapping[str, Rounded]) -> None:
        work = _GRADIENT_PASSES * self._experiment.tokens
        report = self._steps.next(f"weighing the layers of {label}", work)
        self.costs[label] = candidates.layer_costs(self._language, rounded, self._windows, report)

    def add_floats(self) -> None:
        model = self._language.model
        nbytes = self._language.bytes_besides(())
        sized = str(model.dtype).removeprefix("torch."), 8.0 * model.dtype.itemsize, nbytes
        if self._experiment.generate and nbytes > 1 << 32 and self._language.stream:
            warn(
                f"{option('generate')} times whole models, and the float one will take "
                f"{byte_size(nbytes)} of memory",
                UserWarning,
            )
        self._add(sized, self._language, {}, self._language.in_memory)

    def add_file(self, label: str, file: File) -> None:
        with file.opened(self._language) as (language, rounded):
            with_inputs = {name: each for name, each in rounded.items() if each.activations}

            def timed() -> Any:
                return self._runnable.from_file(file.path).to(language.device)

            self._add((label, file.bits_per_value, file.nbytes), language, with_inputs, timed)
            language.let_go()
            if self._experiment.by_layer and candidates.is_rescaled(language, self._language):
                warn(
                    f"{label} has other norms or biases than the float model, so its layers "
                    "cannot be compared one by one"
                )
            elif self._experiment.by_layer:
                self._add_costs(label, rounded)

    def add_plan(self, label: str, jobs: list[Job], batches: list[Any]) -> None:
        model, activations = self._language.model, self._experiment.activations
        with tempfile.TemporaryDirectory() as folder:
            arrays = Journaled(jobs, Journal(Path(folder)), activations and as_scheme(activations))
            if batches:
                work = _FEEDBACK_PASSES * sum(batch["input_ids"].numel() for batch in batches)
                report = self._steps.next(f"calibrating {label}", work)
                quantize_in_turn(model, arrays.jobs, batches, arrays, report)
            report, rounded = self._steps.next(f"quantizing {label}", self._experiment.tokens), {}
            for index, name in enumerate(arrays.jobs):
                report(name, index / len(arrays.jobs))
                rounded[name] = arrays.quantized(name, Findings())
            nbytes, values = sum(j.layout.nbytes for j in jobs), sum(j.layout.size for j in jobs)
            sized = label, 8 * nbytes / values, nbytes + self._language.bytes_besides(arrays.jobs)

            def timed() -> Any:
                return self._runnable.with_layers(self._language.in_memory(), jobs, rounded)

            self._add(sized, self._language, rounded, timed)
            if self._experiment.by_layer:
                self._add_costs(label, rounded)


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
    reads = experiment.calibrates and not experiment.self_calibration
    needed = length + (more if reads and other is None else 0)
    if len(tokens) < needed:
        both = " to score and to calibrate on" if needed > length else ""
        raise ValueError(
            f"{option('text')} has {len(tokens)} tokens, but "
            f"{option('tokens', experiment.tokens)} needs {needed}{both}; pass more text or fewer"
        )
    if not reads:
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


def _importance(model: Any, batches: list[Any], names: list[str], report: Report) -> dict[str, Any]:
    def reported() -> Iterator[Any]:
        for index, batch in enumerate(batches):
            report("", index / len(batches))
            yield batch

    gathered = gather_importance(model, reported())
    return {name: gathered[name] for name in names if name in gathered}
