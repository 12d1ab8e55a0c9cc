"""`quantize_model`: putting quantized layers in the place of a model's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..._array.rotated import LayerWeights
from ..._files.entries import Activations
from ..._files.formats.activations import calibrated
from ..._models.calibration.hessians import Findings
from ..._models.calibration.in_turn import quantize_in_turn
from ..._models.calibration.taps import Rounded
from ..._models.choosing import LayerFilter, plan_for, rules_for, warn_if_mostly_left
from ..._models.modules import float_layers
from ..._models.plan import Job
from ..._models.rules import Schemes
from ..._progress import Progress, Report
from ..._scheme import Scheme, as_scheme
from ._replacing import Replacement, replace_layers, replacements_for


def quantize_model(
    model: torch.nn.Module,
    scheme: Schemes,
    *,
    layers: LayerFilter = None,
    method: str = "auto",
    importance: Mapping[str, Any] | None = None,
    activations: Scheme | str | None = None,
    calibration: Iterable[Any] | None = None,
    rotate: bool = False,
) -> torch.nn.Module:
    """Quantize `model`'s linear layers and experts in place, on their devices, and return `model`.

    The model lets go of their float weights. After an error it is unchanged. Hooks on a replaced
    `nn.Linear` are not carried over, and a bias is frozen until you call ``requires_grad_()``.

    Each stack of experts is a layer, named like ``mlp.experts.down_proj``, and each expert gets the
    bits that it would alone. In NVFP4, layers that engines fuse share one global scale.

    Parameters
    ----------
    scheme
        As for `qarray.quantize`, with blocks along each layer's inputs. Or a mapping of regular
        expressions to schemes: a layer takes the first that is found in its name, and stays float
        if there is none, or its scheme is None.
    layers
        A regular expression to search each layer's name for, or a function of ``(name, layer)``.
        By default, all but embeddings, layers tied to them, task heads and the routers of experts,
        unless a pattern of `scheme` names those. A selected embedding shares its words with the
        head that is tied to it. A tied head that is selected alone gets a quantized copy.
    method
        As for `qarray.quantize`. A search with no importance weights each column by the square of
        the gain and the bias of the norm before the layer, where that norm is known by its name.
    importance
        One weight per input column under each weight's name, as from `gather_importance`.
    activations
        As for `QuantizedLinear`. With `calibration`, ``"nvfp4"`` gets a fixed global scale.
    calibration
        Batches of inputs, as for `gather_importance`, which turn on error feedback. Layers are
        quantized in turn, each on the inputs that the quantized ones before it give. Each is first
        shifted to make up for their errors, unless it is an expert, a head or tied. An expert with
        fewer rows than columns takes only the importance, if that does better on held-out rows.
    rotate
        Rotate each layer's inputs and weights by one Hadamard matrix, in blocks of 64, before
        either is quantized. Inputs past the last whole block stay as they are. `layer.weight`
        still reads as the model's own weights, and its ``unshuffle()`` has the rotated ones as
        `array`.

    Warns
    -----
    RuntimeWarning
        If most of the selected weights are in modules that cannot be quantized.

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU())
    >>> quantize_model(model, "q4_0")[0]
    QuantizedLinear(in_features=64, out_features=8, bias=True, scheme=q4_0, activations=None)
    """
    if importance is not None and calibration is not None:
        raise ValueError("calibration finds the importance itself; drop importance")
    rules = rules_for(model, scheme, layers)
    rules = rules._replace(method=method, importance=importance, rotate=rotate)
    jobs = plan_for(model, rules)
    warn_if_mostly_left(model, rules, jobs)
    with Progress() as progress:
        apply(model, jobs, activations, calibration, progress.show)
    return model


def apply(
    model: torch.nn.Module,
    jobs: list[Job],
    activations: Scheme | str | None,
    calibration: Iterable[Any] | None,
    report: Report,
) -> None:
    """Run a plan that was made for this model. Nothing is replaced until all of it has run."""
    inputs = None if activations is None else as_scheme(activations)
    layers, by_name = float_layers(model), {w.name: job for job in jobs for w in job.weights}
    if "" in by_name:
        raise ValueError(
            "model is itself a layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential, or make a QuantizedLinear"
        )
    arrays = _InMemory(by_name, inputs)
    if calibration is not None:
        quantize_in_turn(model, by_name, calibration, arrays, report)
    replacements: dict[str, Replacement] = {}
    total, done = sum(job.layout.size for job in jobs), 0
    for job in jobs:
        if not arrays.is_done(name := job.weights[0].name):
            report(name, done / total)
            arrays.quantized(name, Findings())
        tied = {weight.name: layers[weight.name] for weight in job.weights}
        replacements |= replacements_for(tied, *arrays.found.pop(name))
        done += job.layout.size
    replace_layers(model, replacements)


class _InMemory:
    """Each job's array and activations, under the name of its first layer."""

    def __init__(self, jobs: Mapping[str, Job], activations: Scheme | None) -> None:
        self._jobs, self._activations = jobs, activations
        self.found: dict[str, tuple[LayerWeights, Activations | None]] = {}

    def is_done(self, name: str) -> bool:
        return self._jobs[name].weights[0].name in self.found

    def quantized(self, name: str, findings: Findings) -> Rounded:
        job = self._jobs[name]
        if not self.is_done(name):
            array = job.run(findings.hessian, findings.shift)
            self.found[job.weights[0].name] = array, calibrated(self._activations, findings.peak)
        array, inputs = self.found[job.weights[0].name]
        return Rounded(lambda: array, inputs, job.rotated)
