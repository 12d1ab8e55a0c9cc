"""Finding a model's linear layers, and choosing among them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import TypeAlias

import torch

LayerFilter: TypeAlias = str | Callable[[str, torch.nn.Module], bool] | None


def _is_conv1d(module: torch.nn.Module) -> bool:
    # No model can hold a Conv1D unless transformers is loaded, so it is never imported here.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return conv1d is not None and type(module).forward is conv1d.forward


def matrix_of(layer: torch.nn.Module) -> torch.Tensor:
    """The weights as `[out, in]`. GPT-2's Conv1D stores them the other way round."""
    weight = layer.weight.detach()
    return weight.T if _is_conv1d(layer) else weight


def linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The layers that a `QuantizedLinear` can stand in for, under every name that they have."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        name: module
        for name, module in modules.items()
        # A subclass with a `forward` of its own may compute anything.
        if (type(module).forward is torch.nn.Linear.forward or _is_conv1d(module))
        # This parent reads its child's weights and never calls it.
        and not isinstance(modules[name.rpartition(".")[0]], torch.nn.MultiheadAttention)
    }


def weight_name(layer_name: str) -> str:
    return f"{layer_name}.weight".removeprefix(".")


def choose_layers(model: torch.nn.Module, layers: LayerFilter) -> dict[str, torch.nn.Module]:
    found = linear_layers(model)
    if not found:
        raise ValueError(
            "model has no float Linear or Conv1D layer; if it is quantized already, load it afresh"
        )
    wanted = _default_filter(model, found) if layers is None else _as_filter(layers)
    chosen = {name: layer for name, layer in found.items() if wanted(name, layer)}
    if not chosen:
        raise ValueError(
            f"layers={layers!r} selects none of the float linear layers, whose names are like "
            f"{next(iter(found))!r}; '.*' selects all"
        )
    return chosen


def _as_filter(layers: LayerFilter) -> Callable[[str, torch.nn.Module], bool]:
    if callable(layers):
        return layers
    if not isinstance(layers, str):
        raise TypeError(
            f"layers must be a regular expression or a function of (name, layer), not {layers!r}"
        )
    try:
        pattern = re.compile(layers)
    except re.error as error:
        raise ValueError(
            f"layers={layers!r} is not a regular expression ({error}); write '.*' for any text"
        ) from None
    return lambda name, _: pattern.search(name) is not None


def _default_filter(
    model: torch.nn.Module, found: dict[str, torch.nn.Module]
) -> Callable[[str, torch.nn.Module], bool]:
    """Leave out the output head, and layers whose float weights another module would keep."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    linear = set(found.values())
    kept = {
        id(parameter)
        for module in model.modules()
        if module not in linear
        for parameter in module.parameters(recurse=False)
    }
    return lambda _, layer: layer is not head and id(layer.weight) not in kept
