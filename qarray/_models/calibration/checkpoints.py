"""Error feedback for the tensors of a checkpoint, with inputs from running it in transformers.

A file and transformers may differ in names, in the order of rows (GGUF permutes those of q and k)
and in which matrices are joined. So a layer finds its tensors by the contents of their rows.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._array import QuantizedArray
from ..._common import FLOAT32, UINT32, Array, warn
from ..._ops.hessian import Hessians
from ..._progress import Report
from ..._text import option
from .. import language_models
from ..modules import Layer, float_layers
from ..plan import Job
from .hessians import quantize_in_turn

_BAND = 256  # rows that are widened at once


def _fingerprints(values: Array) -> Array:
    """A 64-bit hash of each row's float32 values."""
    rows = values.reshape(-1, values.shape[-1])
    factors = np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64) | 1
    bands = (rows[at : at + _BAND].astype(FLOAT32, order="C") for at in range(0, len(rows), _BAND))
    return np.concatenate([band.view(UINT32).astype(np.uint64) @ factors for band in bands])


class _Tensors:
    """The jobs, by the layers that hold their rows."""

    def __init__(self, jobs: Mapping[str, Job], layers: Mapping[str, Layer]) -> None:
        self._jobs, self._layers = jobs, layers
        self._prints = {name: _fingerprints(job.weights[0].read()) for name, job in jobs.items()}
        names, greatest = list(jobs), np.array([each.max() for each in self._prints.values()])
        self.held: dict[str, list[str]] = {}
        for name, layer in layers.items():
            own = _fingerprints(layer.matrix.numpy())
            likely = (names[at] for at in np.flatnonzero(np.isin(greatest, own)))
            if found := [each for each in likely if np.isin(self._prints[each], own).all()]:
                self.held[name] = found
        self.done: dict[str, QuantizedArray] = {}

    def quantize(self, name: str, hessian: Any) -> None:
        """Do a layer's jobs, and give it the values that they decode to."""
        matrix = self._layers[name].matrix
        own = _fingerprints(matrix.numpy()).reshape(matrix.shape[:-1])
        for tensor in self.held[name]:
            prints = self._prints[tensor]
            if tensor not in self.done:
                self.done[tensor] = self._jobs[tensor].run(self._its(hessian, own, prints))
            order = np.argsort(prints)
            rows = order[np.searchsorted(prints, own, sorter=order).clip(max=len(order) - 1)]
            same = prints[rows] == own
            decoded = self.done[tensor].dequantize(dtype=FLOAT32).reshape(len(prints), -1)
            matrix[torch.from_numpy(same)] = torch.from_numpy(decoded[rows[same]])

    @staticmethod
    def _its(hessian: Any, own: Array, prints: Array) -> Any:
        """Of one Hessian for each expert, those of the experts whose rows have `prints`."""
        if not isinstance(hessian, Hessians):
            return hessian
        matrices = prints.reshape(-1, min(own.shape[1], len(prints)))
        found = [hessian[(own == each.max()).any(axis=1).argmax()] for each in matrices]
        return Hessians(found) if len(found) > 1 else found[0]


def calibrate(
    text: str, tokens: int, source: Path, planned: list[Job], report: Report
) -> dict[str, QuantizedArray]:
    """Do the jobs that the model gives inputs for. Returns their tensors as they are stored."""
    jobs, named = {job.weights[0].name: job for job in planned}, option("calibration")
    if not jobs:
        return {}
    report("loading the model", 0)
    try:
        model, tokenizer = _loaded(source)
    except ValueError as error:
        raise ValueError(
            f"{named} has to run the model, and cannot: {error}. "
            f"Drop it, or use {option('importance')}"
        ) from None
    encoded = tokenizer.encode(text, add_special_tokens=False, verbose=False)[: tokens + 1]
    if len(encoded) < 2:
        raise ValueError(f"{named} has under 2 tokens; pass more text")
    context = int(min(language_models.USUAL_CONTEXT, language_models.longest_context(model)))
    windows = language_models.windows(encoded, context, language_models.start_token(tokenizer))

    layers = {name: each for name, each in float_layers(model).items() if each.kind != "embedding"}
    tensors = _Tensors(jobs, layers)
    held = {tensor for found in tensors.held.values() for tensor in found}
    missed = [
        name for name, job in jobs.items() if job.weights[0].role == "linear" and name not in held
    ]
    if not held:
        raise ValueError(
            f"{named} has to run the model, and cannot: transformers' {type(model).__name__} "
            f"has no layer that multiplies by the rows of {(missed or list(jobs))[0]!r} or of any "
            "other tensor. Drop it, or convert a 16-bit GGUF file or a model of linear layers"
        )
    if missed:
        warn(
            f"{len(missed)} tensors, such as {missed[0]!r}, are rounded without feedback: no layer "
            f"of transformers' {type(model).__name__} multiplies by their rows"
        )
    chosen = {name: layers[name] for name in tensors.held}
    quantize_in_turn(model, chosen, language_models.batches_of(windows), tensors.quantize, report)
    return {
        name: q.mT if jobs[name].weights[0].transposed else q for name, q in tensors.done.items()
    }


def _loaded(source: Path) -> tuple[Any, Any]:
    files = sorted(source.glob("*.gguf")) if source.is_dir() else [source]
    files = [path for path in files if path.suffix == ".gguf" and "mmproj" not in path.name]
    if files and not (source.is_dir() and any(source.glob("*.safetensors"))):
        with redirect_stderr(io.StringIO()):  # it draws a bar whatever its settings
            return language_models.load_language_model(
                str(files[0].parent), gguf_file=files[0].name
            )
    return language_models.load_language_model(str(source if source.is_dir() else source.parent))
