"""Running a model on a caller's batches, and leaving it as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch


def check_batches(batches: Any, argument: str) -> None:
    if isinstance(batches, Mapping | torch.Tensor | str):
        advice = (
            "tokenize it, and pass a list" if isinstance(batches, str) else f"pass [{argument}]"
        )
        raise TypeError(
            f"{argument} is one {type(batches).__name__}, but must hold batches; {advice}"
        )


def run(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch if isinstance(batch, tuple | list) else [batch])


def mask_of(batch: Any) -> torch.Tensor | None:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else None


def unmasked_rows(x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """A layer's input as a matrix, without the padding if it still has a row for each token."""
    rows = x.reshape(-1, x.shape[-1])
    if mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),)):
        return rows[mask.to(x.device).reshape(-1) != 0]
    return rows


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
