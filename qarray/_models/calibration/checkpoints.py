"""Running a checkpoint in transformers, for the sake of the tensors that `convert` quantizes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._common import FLOAT32, Array, warn
from ..._files.formats.activations import calibrated
from ..._ops.hessian import Hessians
from ..._progress import Report
from ..._scheme import Scheme
from ..._text import option
from .. import language_models
from ..journal import Journal
from ..language_models import LanguageModel
from ..plan import Job
from ..survey import Weight
from . import sampling
from .gradients import sensitivities
from .hessians import Findings
from .in_turn import quantize_in_turn
from .rows import fingerprints, places
from .taps import Rounded

_WEIGHED_TOKENS, _WEIGHED_LENGTH = 4096, 128  # for sensitivities: in all, and in a sampled text


class Checkpoint:
    """A source that runs. `text` is what it is calibrated on, or None for its own samples."""

    def __init__(
        self, language: LanguageModel, tokenizer: Any, text: str | None, journal: Journal
    ) -> None:
        self._language, self._tokenizer = language, tokenizer
        self._text, self._journal = text, journal

    def windows(self, count: int, report: Report, length: int = sampling.LENGTH) -> list[Any]:
        language, tokenizer = self._language, self._tokenizer
        if self._text is None:
            sample = partial(sampling.sample, language, tokenizer, count, report, length)
            kept = self._journal.kept(f"{count} samples of {length}", lambda: {"tokens": sample()})
            return list(torch.as_tensor(kept["tokens"]).to(language.device))
        encoded = tokenizer.encode(self._text, add_special_tokens=False, verbose=False)[: count + 1]
        if len(encoded) < 2:
            raise ValueError(f"{option('calibration')} has under 2 tokens; pass more text")
        context = language_models.usual_context(language.model)
        found = language_models.windows(encoded, context, language_models.start_token(tokenizer))
        return [window.to(language.device) for window in found]

    def _holders(
        self, weights: Mapping[str, Weight], names: Collection[str]
    ) -> dict[str, list[str]]:
        """For each of the layers `names`, the tensors among `weights` that it is made of."""
        language, stream = self._language, self._language.stream
        if stream:
            held = {name: stream.sources(name) for name in names if name in stream.layers}
        else:
            prints = {name: fingerprints(weight.read()) for name, weight in weights.items()}
            tensors, held = list(prints), {}
            greatest = np.array([each.max() for each in prints.values()])
            for name in names:
                own = fingerprints(language.matrix(name).numpy(force=True))
                likely = (tensors[at] for at in np.flatnonzero(np.isin(greatest, own)))
                held[name] = [each for each in likely if np.isin(prints[each], own).all()]
        held = {name: [each for each in found if each in weights] for name, found in held.items()}
        return {name: found for name, found in held.items() if found}

    def sensitivities(self, weights: list[Weight], count: int, report: Report) -> dict[str, Array]:
        """`gradients.sensitivities` by tensor, on at most `count` tokens."""

        def measured() -> dict[str, Array]:
            windows = self.windows(min(count, _WEIGHED_TOKENS), report, _WEIGHED_LENGTH)
            by_layer, found = sensitivities(self._language, windows, report), dict[str, Array]()
            for layer, tensors in self._holders({w.name: w for w in weights}, by_layer).items():
                for name in tensors:
                    found[name] = found.get(name, 0) + by_layer[layer] / len(tensors)
            return found

        return dict(self._journal.kept("sensitivities", measured))

    def calibrate(
        self, planned: list[Job], count: int, activations: Scheme | None, report: Report
    ) -> None:
        """Do the jobs that the model gives inputs for, into the journal."""
        language, jobs = self._language, {job.weights[0].name: job for job in planned}
        products = [name for name, layer in language.layers.items() if layer.kind != "embedding"]
        held = self._holders({name: job.weights[0] for name, job in jobs.items()}, products)
        reached, kind = set().union(*held.values()), type(language.model).__name__
        missed = [
            n for n, job in jobs.items() if job.weights[0].role == "linear" and n not in reached
        ]
        if not held:
            raise ValueError(
                f"calibrating has to run the model, and cannot: transformers' {kind} has no layer "
                f"that multiplies by the rows of {(missed or list(jobs))[0]!r} or of any other "
                "tensor. Do without, or convert a 16-bit GGUF file or a model of linear layers"
            )
        if missed:
            warn(
                f"{len(missed)} tensors, such as {missed[0]!r}, are rounded without feedback: no "
                f"layer of transformers' {kind} multiplies by their rows"
            )
        batches = language_models.batches_of(self.windows(count, report))
        tensors = {layer: [jobs[name] for name in names] for layer, names in held.items()}
        quantizer = _Tensors(language, tensors, self._journal, activations)
        first = {layer: own[0] for layer, own in tensors.items()}
        quantize_in_turn(language.model, first, batches, quantizer, report)


@contextmanager
def running(source: Path, device: str, text: str | None, journal: Journal) -> Iterator[Checkpoint]:
    """If transformers cannot run the source, a ValueError says why."""
    with ExitStack() as stack:
        language = stack.enter_context(language_models.opened(source, device))
        yield Checkpoint(language, language_models.load_tokenizer(source), text, journal)


class _Tensors:
    """A `Quantizer` of layers, which does the jobs of the tensors that hold their rows."""

    def __init__(
        self,
        language: LanguageModel,
        jobs: Mapping[str, list[Job]],
        journal: Journal,
        activations: Scheme | None,
    ) -> None:
        self._language, self._jobs = language, jobs
        self._journal, self._activations = journal, activations

    def is_done(self, name: str) -> bool:
        return all(self._journal.has(job) for job in self._jobs[name])

    def quantized(self, name: str, findings: Findings) -> Rounded:
        matrix, jobs = self._language.matrix(name).numpy(force=True), self._jobs[name]
        own, rows = fingerprints(matrix), []
        for job in jobs:
            prints = fingerprints(job.weights[0].read())
            rows.append(places(own, prints))
            if not self._journal.has(job):
                at, shift = places(prints, own), findings.shift
                if shift is not None:
                    shift = shift.numpy(force=True)[at] if at.min() >= 0 else None
                hessian = _its(findings.hessian, at // matrix.shape[-2], job)
                self._journal.run(job, hessian, shift, findings.peak)
        inputs = calibrated(self._activations, self._journal.peak(jobs[0]))
        return Rounded(partial(self._decoded, name, rows), inputs, jobs[0].rotated)

    def _decoded(self, name: str, rows: list[Array]) -> torch.Tensor:
        """The layer's matrix. Rows that no job holds stay as they are."""
        matrix = self._language.matrix(name).numpy(force=True).copy()
        lines = matrix.reshape(-1, matrix.shape[-1])
        for job, at in zip(self._jobs[name], rows, strict=True):
            values = self._journal.run(job).dequantize(dtype=FLOAT32).reshape(-1, lines.shape[1])
            lines[at >= 0] = values[at[at >= 0]]
        return torch.from_numpy(matrix)


def _its(hessian: Any, experts: Array, job: Job) -> Any:
    """Of one Hessian for each expert, those for a tensor whose rows are of these `experts`."""
    if not isinstance(hessian, Hessians):
        return hessian
    # Rows of zeros, which any expert may have, all count as the first one's.
    found = [hessian[each.max()] for each in experts.reshape(-1, job.layout.shape[-2])]
    return Hessians(found) if len(found) > 1 else found[0]
