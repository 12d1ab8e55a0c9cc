"""Putting quantized layers in the place of float ones."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..._array import QuantizedArray
from ..._scheme import Scheme
from ._base import QuantizedLayer
from ._embedding import QuantizedEmbedding
from ._experts import QuantizedStack, put_stack
from ._layers import Layer
from ._linear import QuantizedLinear
from ._weights import NUMPY_DTYPES, Weights


def replacements_for(
    tied: Mapping[str, Layer], array: QuantizedArray, activations: Scheme | str | None
) -> dict[str, torch.nn.Module]:
    """A quantized module for each of these layers, all on one copy of `array`, by name."""
    dtype = next(iter(tied.values())).parameter.dtype
    looked_up = any(layer.kind == "embedding" for layer in tied.values())
    weights = Weights(array, dtype if dtype in NUMPY_DTYPES else None, looked_up)

    def built(layer: Layer) -> torch.nn.Module:
        if layer.kind == "embedding":
            return QuantizedEmbedding.like(layer.module, weights)
        if layer.kind == "stack":
            return QuantizedStack(weights, activations)
        return QuantizedLinear._sharing(weights, layer.module.bias, activations)

    modules = {layer: built(layer).train(layer.module.training) for layer in tied.values()}
    return {name: modules[layer] for name, layer in tied.items()}


def replace_layers(model: torch.nn.Module, replacements: Mapping[str, torch.nn.Module]) -> None:
    for name, module in replacements.items():
        parent, _, child = name.rpartition(".")
        put = put_stack if isinstance(module, QuantizedStack) else setattr
        put(model.get_submodule(parent), child, module)
    # torch's encoder has fused paths that read float weights instead of calling the layers.
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and held_weights(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and held_weights(module):
            module.use_nested_tensor = False


def held_weights(model: torch.nn.Module) -> dict[Weights, list[str]]:
    """Each quantized matrix or stack once, with the names of the layers that share it."""
    held: dict[Weights, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QuantizedLayer):
            held.setdefault(module._weights, []).append(name)
    return held
