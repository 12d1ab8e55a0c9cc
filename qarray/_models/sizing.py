"""Choosing a scheme for each weight, so that a model fits a size and loses the least."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from .._common import FLOAT32, Array
from .._progress import Report
from .._scheme import Scheme
from .._text import option
from .plan import Job, Misfit, fitted, layout_of, sharing_terms

# What a size chooses among unless it is told, for each format of a target.
CANDIDATES = {
    "gguf": "q2_k q3_k iq4_xs q4_k iq4_nl q4_1 q5_k q5_0 q5_1 q6_k q8_0",
    "qarray": "tq2 q2_k tq3 q3_k tq4 iq4_xs cb4 q4_k q5_k q6_k q8_0",
    "compressed-tensors": "int4_g128 int4_g128@64 int4_g128@32 int8_row",
}
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{kind}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for kind, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)
_TRIAL_ROWS = 64  # of each weight, which are quantized in every candidate
_STEPS = 1 << 15  # that the spare bytes are counted in


class Size(NamedTuple):
    amount: float
    per_weight: bool  # whether that is bits for each weight, or else bytes
    text: str

    @classmethod
    def parse(cls, size: object) -> Size:
        if isinstance(size, bool) or not isinstance(size, str | int | np.integer):
            raise TypeError(
                f"size is {size!r}, but must be bytes, or a str like '90MB' or '4.25bpw'"
            )
        found = _SIZE.fullmatch(str(size))
        if not found or (unit := found[2].lower()) not in (*_UNITS, "bpw"):
            raise ValueError(
                f"{option('size', size)} is not a size; write it like 90MB, 4.5GiB or 4.25bpw"
            )
        return cls(float(found[1]) * _UNITS.get(unit, 1), unit == "bpw", option("size", size))

    def nbytes(self, weights: int) -> int:
        return math.floor(self.amount * weights / 8 if self.per_weight else self.amount)


class _Option(NamedTuple):
    """One scheme for a group of jobs."""

    jobs: list[Job]
    nbytes: int


class Sizing:
    """`jobs` each get one of `candidates`, and the `fixed` ones stay as they are.

    `tensor_bytes` measures one job as it is stored, and `total_bytes` the whole target.
    """

    def __init__(
        self,
        jobs: list[Job],
        fixed: list[Job],
        candidates: list[Scheme],
        misfit: Misfit,
        tensor_bytes: Callable[[Job], int],
        total_bytes: Callable[[list[Job]], int],
    ) -> None:
        self._fixed, self._total_bytes = fixed, total_bytes
        groups: dict[Hashable, list[Job]] = {}
        for job in jobs:
            groups.setdefault(_group_of(job), []).append(job)
        self._groups: list[list[_Option]] = []
        self.misfits: list[str] = []  # the weights that no candidate suits
        for group in groups.values():
            trials = ([fitted(job, scheme, misfit) for job in group] for scheme in candidates)
            whole = [[*filter(None, each)] for each in trials if None not in each]
            options = [_Option(each, sum(map(tensor_bytes, each))) for each in whole]
            if options:
                self._groups.append(sorted(options, key=lambda each: each.nbytes))
            else:
                self.misfits += [job.weights[0].name for job in group]

    def _jobs(self, picks: list[int]) -> list[Job]:
        chosen = (options[pick] for options, pick in zip(self._groups, picks, strict=True))
        return [*self._fixed, *(job for each in chosen for job in each.jobs)]

    def smallest(self) -> list[Job]:
        return self._jobs([0] * len(self._groups))

    def check(self, size: Size, weights: int) -> None:
        if (least := self._total_bytes(self.smallest())) > size.nbytes(weights):
            bits = math.ceil(8000 * least / weights) / 1000
            raise ValueError(
                f"{size.text} is {size.nbytes(weights):,} bytes, but the least that these schemes "
                f"can reach is {least:,} bytes; ask for {option('size', least)} or "
                f"{option('size', f'{bits}bpw')} at least"
            )

    def choose(self, nbytes: int, measured: Mapping[str, Array], report: Report) -> list[Job]:
        """`measured` has `gradients.sensitivities` by name, for as many weights as are known."""
        known = [float(each[0].sum()) for each in measured.values()]
        usual, costs = float(np.median(known)) if known else 1.0, []
        for index, options in enumerate(self._groups):
            report("trying schemes", index / len(self._groups))
            by_weight = zip(*(each.jobs for each in options), strict=True)
            costs.append(np.sum([_costs(jobs, measured, usual) for jobs in by_weight], axis=0))
        extras = [np.array([e.nbytes - each[0].nbytes for e in each]) for each in self._groups]
        spare = nbytes - self._total_bytes(self.smallest())
        while True:  # headers and configs grow a little with the choice
            jobs = self._jobs(_cheapest(extras, costs, max(spare, 0)))
            if (excess := self._total_bytes(jobs) - nbytes) <= 0:
                break
            if spare <= 0:
                jobs = self.smallest()
                break
            spare -= max(excess, spare // _STEPS)
        return sharing_terms([_weighted(job, measured) for job in jobs])


def _group_of(job: Job) -> Hashable:
    """Engines join some layers, and all the experts of a block, and need one scheme for each."""
    weight = job.weights[0]
    block, experts, _ = weight.name.partition(".experts.")
    return (block, experts) if experts else weight.fused or weight.joined or weight.name


def _weighted(job: Job, measured: Mapping[str, Array]) -> Job:
    """The measured inputs guide the search, unless other importance or another method is set."""
    if job.importance is not None or job.method not in ("auto", "search"):
        return job
    found = measured.get(job.weights[0].name)
    squares = found[1] if found is not None and found[1].any() else None
    return job._replace(method="search", importance=squares)


def _costs(jobs: tuple[Job, ...], measured: Mapping[str, Array], usual: float) -> list[float]:
    """The KL divergence that each of one weight's jobs is expected to add."""
    weight = jobs[0].weights[0]
    values = weight.read()
    count = math.prod(values.shape[:-1])
    at = np.linspace(0, count - 1, min(count, _TRIAL_ROWS)).astype(np.intp)
    rows = values[np.unravel_index(at, values.shape[:-1])].astype(FLOAT32)
    sample = weight._replace(shape=rows.shape, dtype=FLOAT32, read=lambda: rows, pieces=1)
    if weight.name in measured:
        columns = measured[weight.name][0]
    else:  # then every matrix counts alike
        foretold = weight.norm() if weight.norm else None
        columns = np.ones(rows.shape[1]) if foretold is None else foretold
        columns = usual * columns / columns.sum()
    costs = []
    for job in (_weighted(job, measured) for job in jobs):
        importance = job.importance
        if importance is not None:  # a stack has a vector for each expert
            importance = importance.reshape(-1, rows.shape[1]).mean(0)
        layout = layout_of(sample, job.layout.scheme)
        trial = Job([sample], layout, job.method, importance, rotated=job.rotated)
        errors = np.square(trial.run().dequantize() - rows, dtype=np.float64).sum(0)
        costs.append(
            float(columns @ errors) / (np.square(rows, dtype=np.float64).mean(1).sum() or 1)
        )
    return costs


def _cheapest(extras: list[Array], costs: list[Array], spare: int) -> list[int]:
    """One option of each group, with the least cost in all whose `extras` fit in `spare` bytes."""
    step = max(math.ceil(spare / _STEPS), 1)
    best, choices = np.zeros(spare // step + 1), []  # the least cost within each number of steps
    needs = [-(-each // step) for each in extras]
    for steps, own in zip(needs, costs, strict=True):
        totals = np.full((len(steps), len(best)), np.inf)
        for total, count, cost in zip(totals, steps, own, strict=True):
            total[count:] = best[: max(len(best) - count, 0)] + cost
        choices.append(totals.argmin(0).astype(np.uint8))
        best = totals.min(0)
    left, picks = len(best) - 1, []
    for steps, choice in zip(needs[::-1], choices[::-1], strict=True):
        picks.append(int(choice[left]))
        left -= steps[picks[-1]]
    return picks[::-1]
