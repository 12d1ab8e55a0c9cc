"""`quantize_model`: putting quantized layers in the place of a model's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..._models.calibration.hessians import Product, quantize_in_turn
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
) -> torch.nn.Module:
    """Quantize `model`'s linear layers and experts in place, on their devices, and return `model`.

    The model lets go of their float weights. After an error it is unchanged.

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
        As for `qarray.quantize`.
    importance
        One weight per input column under each weight's name, as from `gather_importance`.
    activations
        As for `QuantizedLinear`.
    calibration
        Batches of inputs, as for `gather_importance`, which turn on error feedback. Blocks are
        quantized in turn, each on the inputs that the quantized ones before it give.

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
    rules = rules_for(model, scheme, layers)._replace(method=method, importance=importance)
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
    replacements: dict[str, Replacement] = {}

    def quantized(name: str, hessian: Any = None) -> Product:
        if name not in replacements:
            tied = {weight.name: layers[weight.name] for weight in by_name[name].weights}
            replacements.update(replacements_for(tied, by_name[name].run(hessian), inputs))
        return replacements[name].product

    if calibration is not None:
        quantize_in_turn(
            model, {name: layers[name] for name in by_name}, calibration, quantized, report
        )
    total, done = sum(job.layout.size for job in jobs), 0
    for job in jobs:
        if (name := job.weights[0].name) not in replacements:
            report(name, done / total)
            quantized(name)
        done += job.layout.size
    replace_layers(model, replacements)
