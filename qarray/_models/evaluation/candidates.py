"""The models that are scored: the float one with rounded layers, and those in other files."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._common import warn
from ..._files.formats.activations import calibrated, unapplied
from ..._files.formats.engines import ACTIVATION_SCALE
from ..._files.locating import locate
from ..._files.reading import load, weight_files
from ..._files.templates import refuse_transforms, template_of
from ..._progress import Report
from ..._scheme import Scheme
from ..._text import option
from .. import language_models
from ..calibration.batches import evaluating
from ..calibration.gradients import backward
from ..calibration.hessians import Findings
from ..calibration.taps import Rounded, Taps, decoded, lookup, product
from ..checkpoints import ORDER
from ..journal import Journal
from ..language_models import LanguageModel
from ..modules import distinct
from ..plan import Job


class Journaled:
    """A `Quantizer` that keeps each job's array on disk."""

    def __init__(self, jobs: list[Job], journal: Journal, activations: Scheme | None) -> None:
        self.jobs = {weight.name: job for job in jobs for weight in job.weights}
        self._journal, self._activations = journal, activations

    def is_done(self, name: str) -> bool:
        return self._journal.has(self.jobs[name])

    def quantized(self, name: str, findings: Findings) -> Rounded:
        if not self.is_done(name):
            self._journal.run(self.jobs[name], *findings)
        inputs = calibrated(self._activations, self._journal.peak(self.jobs[name]))
        return Rounded(partial(self._journal.run, self.jobs[name]), inputs, self.jobs[name].rotated)


class File(NamedTuple):
    """A model to score, with the sizes that it has on disk."""

    path: Path
    bits_per_value: float  # of its quantized tensors, if it has any
    nbytes: int

    @classmethod
    def at(cls, source: Any) -> File:
        """Whatever its headers show to be wrong is refused here, before any model is run."""
        path = locate(source)
        template = template_of(path)
        if not template.config and not template.metadata:
            raise ValueError(
                f"{option('against', str(source))} has no config.json; pass a model's folder or a "
                "GGUF file"
            )
        with load(path) as tensors:
            entries = tensors._entries
            for entry in entries.values():
                if entry.problem:
                    entry.read()  # which raises the reason
        refuse_transforms(path, template, (name for name in entries if not name.endswith(ORDER)))
        counted = [entry for entry in entries.values() if entry.layout] or [*entries.values()]
        values = sum(math.prod(entry.shape) for entry in counted)
        bits = 8 * sum(entry.stored_bytes for entry in counted) / max(values, 1)
        return cls(path, bits, sum(each.stat().st_size for each in weight_files(path)))

    @contextmanager
    def opened(self, original: LanguageModel) -> Iterator[tuple[LanguageModel, dict[str, Rounded]]]:
        """The model, and its quantized layers."""
        with language_models.opened(self.path, str(original.device), original) as language:
            stream, shapes = language.stream, _shapes(original)
            assert stream is not None
            if differing := _shapes(language).items() ^ shapes.items():
                raise ValueError(
                    f"{self.path} is not a version of the float model: they differ in "
                    f"{min(differing)[0]!r}; pass the model that it was made from"
                )
            scales = sorted(filter(ACTIVATION_SCALE.search, stream.unused))
            for lost in *unapplied(template_of(self.path).settings), *scales[:1]:
                warn(f"{self.path} is scored without {lost}, so those activations stay in floats")
            if others := stream.unused.difference(scales):
                warn(
                    f"{self.path} is scored without {min(others)!r}, which the model has no use for"
                )
            rounded = {
                n: Rounded(partial(stream.matrix, n), stream.activations(n), stream.is_rotated(n))
                for n in filter(stream.is_quantized, stream.layers)
            }
            yield language, rounded


def _shapes(language: LanguageModel) -> dict[str, Any]:
    return {name: layer.parameter.shape for name, layer in language.layers.items()}


def predictions(
    language: LanguageModel,
    rounded: Mapping[str, Rounded],
    windows: Sequence[Tensor],
    report: Report,
) -> Iterator[Tensor]:
    """The logits for each window. All the windows go through one block before the next."""
    stages = language.stages(language_models.batches_of(windows))
    with ExitStack() as undo, evaluating(language.model):
        layers = distinct(language.layers, preferred=rounded)
        Taps(language.model, layers, undo).rounded = dict(rounded)
        for index, stage in enumerate(blocks := list(stages)):
            report(stage.label, index / len(blocks))
            stages.advance(stage.last, {None: lambda: None})
        for index in range(len(windows)):
            yield stages.run(index, None).logits[0]


def is_rescaled(language: LanguageModel, original: LanguageModel) -> bool:
    """Whether a tool has moved scales between norms and matrices, as AWQ and SmoothQuant do."""
    theirs = dict(language.model.named_parameters())
    pairs = ((p, theirs.get(n, p)) for n, p in original.model.named_parameters() if p.ndim == 1)
    return any((own - other).norm() > 0.02 * own.norm() for own, other in pairs)


def layer_costs(
    language: LanguageModel,
    rounded: Mapping[str, Rounded],
    windows: Sequence[Tensor],
    report: Report,
) -> dict[str, float]:
    """The KL divergence that each layer would add alone, to second order, from the largest down."""
    costs, count = dict.fromkeys(rounded, 0.0), sum(len(window) - 1 for window in windows)

    def seen(name: str, x: Tensor, indices: Any, y: Tensor, gradient: Tensor) -> None:
        if name not in rounded:
            return
        layer, read = language.layers[name], rounded[name].read
        if layer.kind == "embedding":
            changed = lookup(layer, lambda rows: decoded(read()[rows], y), x)
        else:
            changed = product(layer, decoded(read(), y), rounded[name], x, indices)
        changes = torch.linalg.vecdot(gradient.float(), (changed - y).float())
        costs[name] += float(changes.square().sum()) / count / 2

    backward(language, windows, seen, report)
    return dict(sorted(costs.items(), key=lambda item: -item[1]))
