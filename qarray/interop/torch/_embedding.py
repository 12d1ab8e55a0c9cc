"""An embedding whose table is quantized."""

from __future__ import annotations

import torch

from ._base import QuantizedLayer
from ._functional import embedding


class QuantizedEmbedding(QuantizedLayer, torch.nn.Embedding):  # type: ignore[misc]
    """Only the rows that are asked for are decoded."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return embedding(input, self.weight)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._described()}"
