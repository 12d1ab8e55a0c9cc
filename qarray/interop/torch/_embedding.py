"""An embedding whose table is quantized."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ..._display import short_name
from ._base import QuantizedLayer, combined, is_recorded
from ._operators import LOOKUP
from ._products import lookup
from ._weights import Weights


def is_embedding(module: torch.nn.Module) -> bool:
    """Whether it only looks rows up. transformers' scaled kinds then multiply them by a number."""
    if not isinstance(module, torch.nn.Embedding) or isinstance(module, QuantizedLayer):
        return False
    kind = type(module)
    known = kind.forward is torch.nn.Embedding.forward
    return (known or kind.__name__.endswith("ScaledWordEmbedding")) and module.max_norm is None


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):  # type: ignore[misc]
    """Only the rows that are asked for are decoded."""

    @staticmethod
    def like(original: torch.nn.Embedding, weights: Weights) -> torch.nn.Module:
        kind: type = type(original)
        ours: type = QuantizedEmbedding
        # A subclass comes first, so that its `super().forward` is ours.
        layer: Any = object.__new__(ours if kind is torch.nn.Embedding else combined(kind, ours))
        for name, value in vars(original).items():
            layer.__dict__[name] = copy.copy(value) if isinstance(value, dict | set) else value
        del layer._parameters["weight"]
        layer._hold(weights)
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weights = self._weights
        if input.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"input is {input.dtype}, but must hold indices; pass input.long()")
        self._check_device(input)
        if is_recorded(input):
            return LOOKUP(input, weights.stored, weights.format, weights.dtype)
        return lookup(input, weights, weights.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={short_name(self._weights.scheme)}"
