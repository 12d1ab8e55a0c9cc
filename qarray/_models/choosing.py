"""The rules and the plan for a live model, from `quantize_model`'s `scheme` and `layers`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from .._common import FLOAT32, warn
from .._text import option
from . import modules
from .plan import Job, plan
from .rules import Rules, Schemes, compiled, patterns_of
from .survey import ROUTER, Role, Weight

LayerFilter: TypeAlias = str | Callable[[str, torch.nn.Module], bool] | None


def rules_for(model: torch.nn.Module, scheme: Schemes, layers: LayerFilter) -> Rules:
    if isinstance(scheme, Mapping) and not any(scheme.values()):
        raise ValueError(
            f"scheme={scheme!r} must map regular expressions to schemes, "
            "as {'down_proj': 'q6_k', '.*': 'q4_k'} does"
        )
    rules = Rules(
        patterns_of(scheme, "scheme's pattern"), advice=f"{option('layers', '.*')} selects all"
    )
    if layers is None:
        return rules
    rules = rules._replace(selection=option("layers", layers))
    if isinstance(layers, str):
        pattern = compiled(layers, option("layers"))
        return rules._replace(wanted=lambda weight: bool(pattern.search(weight.name)))
    if not callable(layers):
        raise TypeError(
            f"layers must be a regular expression or a function of (name, layer), not {layers!r}"
        )

    def wanted(weight: Weight) -> bool:
        try:
            module = model.get_submodule(weight.name)
        except AttributeError:  # it is named for a parameter
            module = model.get_submodule(weight.name.rpartition(".")[0])
        try:
            return bool(layers(weight.name, module))
        except AttributeError:  # a function that asks for `in_features` is about linear layers
            if len(weight.shape) == 2 and weight.role != "embedding":
                raise
            return False

    return rules._replace(wanted=wanted)


def plan_for(model: torch.nn.Module, rules: Rules) -> list[Job]:
    if not (weights := modules.survey(model, modules.float_layers(model))):
        raise ValueError(
            "model has no float Linear or Conv1D layer whose weight is a plain parameter; if it is "
            "quantized already, load it afresh"
        )
    return plan(weights, rules)


def warn_if_mostly_left(model: torch.nn.Module, rules: Rules, jobs: list[Job]) -> None:
    layers = modules.float_layers(model)
    seen = {id(layer.parameter) for layer in layers.values()}
    products = {layer.module for layer in layers.values() if layer.kind != "embedding"}
    heads, added, left = modules.heads_of(model, products), modules.adapters(model), []
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if modules.is_plain(parameter) and parameter.ndim > 1 and id(parameter) not in seen:
                seen.add(id(parameter))
                apart = module in heads or module in added or isinstance(module, torch.nn.Embedding)
                role: Role = "head" if apart or ROUTER.search(name) else "linear"
                weight = Weight(name.removesuffix(".weight"), role, (), FLOAT32, dict, (name,))
                if (pattern := rules.pattern_for(weight)) and rules.schemes[pattern]:
                    left.append((parameter.numel(), name, type(module).__name__))
    count, taken = sum(size for size, _, _ in left), sum(job.layout.size for job in jobs)
    if count > taken:
        _, name, kind = max(left)
        warn(
            f"{count / (count + taken):.0%} of the selected weights stay in float, as no quantized "
            f"layer stands in for their modules; the largest is {name!r}, of a {kind}; pass "
            "layers= to select only the others"
        )
