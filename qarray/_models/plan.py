"""A survey and some rules give a job for each weight. Equal rules give equal bits everywhere."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from .. import backends
from .._array import QuantizedArray, quantize
from .._array.rotated import LayerWeights, rotate, rotated_importance, wrapped
from .._common import FLOAT32, Array, DType, warn
from .._ops.inputs import first_where, host_array
from .._ops.quantize import Method
from .._parts import Layout
from .._scheme import Scheme, presets, scheme_name
from .._scheme.rules import auto_method
from .importance import importance_of
from .rules import FALLBACKS, Rules
from .survey import Weight

Misfit = Callable[[Weight, Layout], str]  # why a target cannot hold a weight so, or nothing


class Job(NamedTuple):
    weights: list[Weight]  # several if they are tied
    layout: Layout  # of `[..., out, in]`
    method: str
    importance: Array | None = None
    shared_terms: Callable[[], dict[str, Any]] = dict  # keywords of `quantize`
    device: str = "cpu"  # for weights that are read from files
    rotated: bool = False

    @property
    def stored(self) -> Layout:
        """The layout in the order of axes that the float weights were stored in."""
        return _as_stored(self.weights[0], self.layout)

    def weighting(self) -> Array | None:
        """The importance, or else what the norm before the layer foretells, if it is a search."""
        method = auto_method(self.layout.scheme) if self.method == "auto" else self.method
        found = self.importance
        if found is None and method == "search":
            found = next((weight.norm() for weight in self.weights if weight.norm), None)
        return rotated_importance(found) if self.rotated and found is not None else found

    def in_basis(self, values: Any) -> Any:
        """Weights, or a change to them, as they are quantized."""
        return rotate(_widened(values)) if self.rotated else values

    def run(self, hessian: Any = None, shift: Any = None) -> LayerWeights:
        """`shift` is added to the weights before any rotation, and `hessian` is for after it."""
        weight, values = self.weights[0], None
        try:
            importance = self.weighting() if hessian is None else None
            options: dict[str, Any] = {"method": self.method, "importance": importance}
            options |= self.shared_terms()
            values, scheme = weight.read(), self.layout.scheme
            q = quantize(self._prepared(values, shift), scheme, hessian=hessian, **options)
            return wrapped(_decoding_to(q, self.layout.dtype), self.rotated)
        except ValueError as error:
            problem = str(error)
        if values is not None and not np.isfinite(_ends(values)).all():
            index, value = first_where(host_array(values, "x"), lambda chunk: ~np.isfinite(chunk))
            problem = f"x holds {value} at index {index}; get a sound copy, or leave it out"
        raise ValueError(f"cannot quantize {weight.keys[0]!r}: {problem}")

    def _prepared(self, values: Any, shift: Any) -> Any:
        on_host, values = isinstance(values, np.ndarray), self.in_basis(values)
        if shift is not None:  # within their own range, which any shared scale was chosen for
            ends = _ends(values)
            values = _widened(values) + self.in_basis(shift)
            values = values.clip(float(ends.min()), float(ends.max()))
        if on_host and self.device != "cpu":
            return backends.for_device(self.device).from_host(np.ascontiguousarray(values))
        return values


def _widened(values: Any) -> Any:
    return values.astype(FLOAT32, copy=False) if isinstance(values, np.ndarray) else values.float()


def _decoding_to(q: QuantizedArray, dtype: DType) -> QuantizedArray:
    parts = q._operand
    return QuantizedArray(replace(parts, layout=parts.layout._replace(dtype=dtype)))


def plan(weights: list[Weight], rules: Rules, misfit: Misfit = lambda *_: "") -> list[Job]:
    rules = rules.checked()
    schemes = rules.chosen(weights)
    # Unless its head comes along, the float table would stay beside the quantized one.
    tables = {w.tie: schemes.get(w.name) for w in weights if w.role == "embedding" and w.tie}
    groups: dict[tuple[Hashable, Scheme], list[Weight]] = {}
    for weight in weights:
        if scheme := schemes.get(weight.name, tables.get(weight.tie)):
            groups.setdefault((weight.tie or weight.name, scheme), []).append(weight)

    jobs, misfits, narrowed = [], [], []
    for (_, scheme), tied in groups.items():
        weight, layout, method = tied[0], layout_of(tied[0], scheme), rules.method
        if why := misfit(weight, _as_stored(weight, layout)):
            layout = layout_of(weight, FALLBACKS.get(scheme, scheme))
            if misfit(weight, _as_stored(weight, layout)):
                misfits.append(f"{weight.name!r}: {why}")
                continue
            narrowed.append(f"{weight.name!r}, in {scheme_name(layout.scheme)}")
            method = auto_method(scheme) if method == "auto" else method  # it still gets its search
        jobs.append(Job(tied, layout, method, rotated=rules.rotate))
    if misfits and not jobs:
        raise ValueError(f"no tensor can be converted: {misfits[0]}")
    if misfits:
        warn(f"{len(misfits)} matrices are not converted, such as {misfits[0]}", UserWarning)
    if narrowed and not rules.mix:
        warn(
            f"{len(narrowed)} matrices have rows that 256 does not divide, and take llama.cpp's "
            f"other types, such as {narrowed[0]}",
            UserWarning,
        )
    if rules.importance is not None:
        found = importance_of([job.weights for job in jobs], rules.importance)
        jobs = [job._replace(importance=own) for job, own in zip(jobs, found, strict=True)]
    return sharing_terms(jobs)


def fitted(job: Job, scheme: Scheme, misfit: Misfit) -> Job | None:
    """The job in another scheme, if the target can hold it so."""
    job = job._replace(layout=layout_of(job.weights[0], scheme))
    return None if misfit(job.weights[0], job.stored) else job


def _as_stored(weight: Weight, layout: Layout) -> Layout:
    *lead, rows, columns = range(layout.ndim)
    turned = layout.transpose((*lead, columns, rows)) if weight.transposed else layout
    return turned.with_true_block()


def layout_of(weight: Weight, scheme: Scheme) -> Layout:
    """What spans a tensor spans one layer or expert, which gets the bits that it would alone."""
    alone = weight.pieces > 1 and not (weight.fused and _is_fused(scheme))
    if alone or len(weight.shape) > 2:
        matrix = (weight.shape[-2] // weight.pieces if alone else -1, -1)
        if scheme.block is None:
            scheme = replace(scheme, block=matrix)
        if scheme.two_level and scheme.global_block is None:
            scheme = replace(scheme, global_block=matrix)
    return Layout.in_rows(scheme, weight.shape, weight.dtype)


def _is_fused(scheme: Scheme) -> bool:
    """Whether engines keep one global scale for the layers that they join."""
    return scheme == presets["nvfp4"]


def sharing_terms(jobs: list[Job]) -> list[Job]:
    """Weights that will be one matrix get one of whatever term spans a whole tensor."""

    def group_of(job: Job) -> Hashable:
        weight, scheme = job.weights[0], job.layout.scheme
        spans = scheme.block is None or (scheme.two_level and scheme.global_block is None)
        key = (_is_fused(scheme) and weight.fused) or weight.joined
        return (key, scheme) if key and spans else None

    groups: dict[Hashable, list[Job]] = {}
    for job in jobs:
        groups.setdefault(group_of(job), []).append(job)
    terms = {key: cache(partial(_terms_of, g)) for key, g in groups.items() if key and len(g) > 1}
    return [job._replace(shared_terms=terms.get(group_of(job), dict)) for job in jobs]


def _terms_of(jobs: list[Job]) -> dict[str, Any]:
    scheme, method = jobs[0].layout.scheme, cast(Method, jobs[0].method)
    names = ["global_scale", "global_offset"]
    if scheme.block is None:
        values = np.concatenate([job.in_basis(job.weights[0].read()) for job in jobs])
        whole = quantize(values, scheme, method=method, importance=jobs[0].weighting())
        names += ["scales", "zero_points", "offsets"]
        return {"method": "auto", "importance": None} | _named(whole, names)
    # A value that is not finite is left for its own weight to report.
    ends = np.concatenate([_ends(job.in_basis(job.weights[0].read())) for job in jobs])
    ends = ends[np.abs(ends) <= np.finfo(FLOAT32).max]
    return _named(quantize(ends, replace(scheme, block=None), method=method), names)


def _named(q: QuantizedArray, names: list[str]) -> dict[str, Any]:
    return {name: getattr(q, name) for name in names}


def _ends(values: Any) -> Array:
    """A few of the values, among them the least and the greatest."""
    if not isinstance(values, np.ndarray):
        return np.array([float(values.min()), float(values.max())])
    # NumPy compares 16-bit floats slowly, so compare their bits.
    views = values.view(f"u{values.itemsize}"), values.view(f"i{values.itemsize}")
    bits = [end.view(values.dtype) for view in views for end in (view.min(), view.max())]
    return np.array(bits).astype(np.float64)
