"""Putting quantized layers in the place of float ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..._array.rotated import LayerWeights
from ..._common import Array
from ..._files.entries import Activations
from ..._models.modules import Layer, is_pretrained
from ._base import QuantizedLayer, combined, held_weights, recast
from ._embedding import QuantizedEmbedding
from ._linear import QuantizedConv1D, QuantizedLinear, ReorderedLinear, frozen
from ._stacks import QuantizedExperts
from ._tensor import QuantizedTensor, as_parameter


class Replacement(NamedTuple):
    layer: Layer
    weight: QuantizedTensor
    activations: Activations | None
    order: Array | None = None  # that the columns of an act-order weight are in

    def module(self) -> Any:
        """For a linear layer or an embedding."""
        original = self.layer.module
        kind: Any = type(original)
        if self.order is not None:
            weight = self.weight.as_stored_by(False)
            layer = ReorderedLinear._sharing(weight, original.bias, self.activations)
            layer.register_buffer("input_order", torch.tensor(self.order, dtype=torch.int64))
        elif self.layer.kind == "embedding":
            ours: type = QuantizedEmbedding
            # A subclass comes first, so that its `super().forward` is ours.
            layer = recast(original, ours if kind is torch.nn.Embedding else combined(kind, ours))
            layer._hold("weight", self.weight, None)
        elif self.layer.is_transposed:
            layer = recast(original, combined(QuantizedConv1D, kind))
            layer._hold("weight", self.weight, self.activations)
            layer.bias = frozen(original.bias)
        else:
            layer = QuantizedLinear._sharing(self.weight, original.bias, self.activations)
        return layer.train(original.training)


def replacements_for(
    tied: Mapping[str, Layer], array: LayerWeights, activations: Activations | None
) -> dict[str, Replacement]:
    """For each of these layers by name, all on one copy of `array`."""
    first = next(iter(tied.values()))
    looked_up = any(layer.kind == "embedding" for layer in tied.values())
    weight = as_parameter(array, first.parameter.dtype, looked_up, first.is_transposed)
    return {name: Replacement(layer, weight, activations) for name, layer in tied.items()}


def replace_layers(model: torch.nn.Module, replacements: Mapping[str, Replacement]) -> None:
    # A module may have several names.
    modules = {r.layer: r.module() for r in replacements.values() if r.layer.kind != "stack"}
    for name, (layer, weight, activations, _) in replacements.items():
        if layer.kind != "stack":
            model.set_submodule(name, modules[layer])
            continue
        if not isinstance(layer.module, QuantizedLayer):
            layer.module.__class__ = combined(QuantizedExperts, layer.module.__class__)
        layer.module._hold(layer.attribute, weight, activations)
    for module in model.modules():
        # torch's encoder has fused paths that would decode the weights instead of calling layers.
        if isinstance(module, torch.nn.TransformerEncoderLayer) and held_weights(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and held_weights(module):
            module.use_nested_tensor = False
        elif is_pretrained(module):
            _forget_broken_ties(module)


def _forget_broken_ties(model: Any) -> None:
    """Or `tie_weights` would undo a head that was quantized apart from its table."""
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def intact(ties: dict[str, str]) -> dict[str, str]:
        pairs = {key: (parameters.get(key), parameters.get(ties[key])) for key in ties}
        return {
            key: ties[key]
            for key, (one, other) in pairs.items()
            if one is other or QuantizedTensor not in (type(one), type(other))
        }

    if hasattr(model, "all_tied_weights_keys"):  # a wrapper may only look like a model
        model.all_tied_weights_keys = intact(model.all_tied_weights_keys)
        if (kept := intact(own := model.get_expanded_tied_weights_keys())) != own:
            model._tied_weights_keys = kept
