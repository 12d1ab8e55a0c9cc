"""The tensors that a conversion writes: the source's, with a plan's jobs in the place of some."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._array.rotated import LayerWeights
from .._common import warn
from .._files.entries import Entry
from .._files.formats.activations import NVFP4, calibrated, unapplied
from .._files.formats.engines import ACTIVATION_SCALE
from .._files.templates import Template
from .._parts import Layout
from .._progress import Report
from .._scheme import Scheme, as_scheme
from .journal import Journal
from .plan import Job
from .survey import Weight, values_of
from .targets import Target


class Output:
    """`activations` is what was asked for: a scheme, "none", or None for the source's."""

    def __init__(
        self, source: Mapping[str, Entry], like: Template, target: Target, activations: Any
    ) -> None:
        self._like, self._target, self._writer = like, target, target.writer
        self._keeps_inputs = activations is None
        self.inputs: Scheme | None = (
            None if activations in (None, "none") else as_scheme(activations)
        )
        # In a model that was never quantized, a name like a scale's is a parameter's.
        quantized = like.settings or any(e.stored_as and e.layout for e in source.values())
        drops = target.writer.needs and quantized
        self._dropped = [name for name in source if drops and ACTIVATION_SCALE.search(name)]
        self._source = dict(source)
        for name in self._dropped:
            del self._source[name]
        self.count = sum(math.prod(entry.shape) for entry in self._source.values())  # of weights

    def misfit(self, weight: Weight, layout: Layout) -> str:
        if problem := self._source[weight.name].problem:
            raise ValueError(f"tensor {weight.name!r}: {problem}")
        return self._refusal(weight.name, Entry(layout.shape, layout.dtype, weight.read, layout))

    def _refusal(self, name: str, entry: Entry) -> str:
        try:
            self._writer.check(name, entry)
        except ValueError as error:
            return str(error)
        return ""

    def fresh(self, jobs: list[Job]) -> list[Job]:
        """Those whose tensors are not already as they should be."""
        pairs = ((job, self._source[job.weights[0].name]) for job in jobs)
        return [job for job, e in pairs if (e.layout, e.rotated) != (job.stored, job.rotated)]

    def entries(self, jobs: list[Job], run: Callable[[Job], Any] = Job.run) -> dict[str, Entry]:
        """They are quantized as they are read."""
        by_name, found = {job.weights[0].name: job for job in self.fresh(jobs)}, {}
        for name, entry in self._source.items():
            if job := by_name.get(name):
                read, inputs = partial(_as_stored, job, run), entry.activations
                entry = Entry(entry.shape, job.layout.dtype, read, job.stored)
                entry = entry._replace(activations=inputs, rotated=job.rotated)
            elif entry.layout and self._refusal(name, entry._replace(activations=None)):
                entry = Entry(entry.shape, entry.dtype, partial(values_of, entry))
            if entry.layout and not self._keeps_inputs:
                entry = entry._replace(activations=self.inputs)
            found[name] = entry
        return found

    def tensor_bytes(self, job: Job) -> int:
        entry = Entry(job.stored.shape, job.layout.dtype, job.run, job.stored)
        return self._writer.tensor_bytes(job.weights[0].name, entry)

    def nbytes(self, jobs: list[Job]) -> int:
        """Of all that would be written, with room for any scales that are yet to be measured."""
        entries = self.entries(jobs)
        for index, (name, entry) in enumerate(entries.items()):
            if entry.activations == NVFP4:
                entries[name] = entry._replace(activations=calibrated(NVFP4, 1e-9 * (index + 1)))
        return self._writer.nbytes(entries, self._like, self._target.folder)

    def check(self, jobs: list[Job]) -> None:
        """Refuse what the target cannot take, and warn of what is lost."""
        names = (job.weights[0].name for job in self.fresh(jobs))
        if again := [name for name in names if self._source[name].layout]:
            warn(
                f"{len(again)} tensors, such as {again[0]!r}, are already quantized, so their "
                "errors add up; convert the original model if you have it",
                UserWarning,
            )
        entries, lost = self.entries(jobs), list(unapplied(self._like.settings))
        if self._dropped:
            lost.append(f"{len(self._dropped)} scales of activations, such as {self._dropped[0]!r}")
        if not self._target.folder and any(entry.activations for entry in entries.values()):
            lost.append("the schemes of the activations, which only a folder records")
        if lost and self._keeps_inputs:
            warn(
                f"these are left out, so their values stay in floats: {'; '.join(lost)}",
                UserWarning,
            )
        self._writer.check_model(entries, self._like)

    def final(self, jobs: list[Job], journal: Journal, report: Report) -> dict[str, Entry]:
        """The entries to write, which take what is finished from the journal."""
        entries = self.entries(jobs, journal.run)
        for job in jobs if self.inputs == NVFP4 else ():
            name, inputs = job.weights[0].name, calibrated(NVFP4, journal.peak(job))
            entries[name] = entries[name]._replace(activations=inputs)
        unmeasured = [name for name, entry in entries.items() if entry.activations == NVFP4]
        if unmeasured and self._writer.linear_only:
            warn(
                f"calibration did not measure the inputs of {len(unmeasured)} layers, such as "
                f"{unmeasured[0]!r}, so those stay in floats",
                UserWarning,
            )
            entries |= {name: entries[name]._replace(activations=None) for name in unmeasured}
        return _reporting(entries, report)


def _as_stored(job: Job, run: Callable[[Job], LayerWeights]) -> LayerWeights:
    return run(job).mT if job.weights[0].transposed else run(job)


def _reporting(entries: Mapping[str, Entry], report: Report) -> dict[str, Entry]:
    total, done = sum(math.prod(entry.shape) for entry in entries.values()), 0

    def reported(name: str, read: Callable[[], Any], share: float) -> Callable[[], Any]:
        def start() -> Any:
            report(name, share)
            return read()

        return start

    shown = {}
    for name, entry in entries.items():
        share, done = done / total, done + math.prod(entry.shape)
        blocks = entry.ggml_blocks and reported(name, entry.ggml_blocks, share)
        shown[name] = entry._replace(read=reported(name, entry.read, share), ggml_blocks=blocks)
    return shown
