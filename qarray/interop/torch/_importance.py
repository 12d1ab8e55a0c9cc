"""Measuring how much each input column of each linear layer matters."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from ..._common import Array
from ._batches import check_batches, evaluating, mask_of, run, unmasked_rows
from ._layers import linear_layers, weight_name


class _Squares:
    """A layer's running sum of squared inputs."""

    def __init__(self) -> None:
        self.total: Any = 0
        self.rows = 0
        self.mask: torch.Tensor | None = None

    def __call__(self, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        x = unmasked_rows(x, self.mask).cpu().double()
        self.total = self.total + x.square().sum(0)
        self.rows += len(x)


def gather_importance(model: torch.nn.Module, batches: Iterable[Any]) -> dict[str, Array]:
    """Run the float `model` on `batches`, and return each linear layer's mean square input.

    A batch is a tensor, a tuple or list of arguments, or a mapping of keyword arguments. Positions
    where a mapping's ``attention_mask`` is 0 do not count. The model runs in evaluation mode, and
    is left as it was.

    Returns
    -------
    A float32 vector with one entry per input column for each layer that ran, under the name of its
    weight. This is `quantize_model`'s `importance`, and `qarray.save` can write it.
    """
    layers = linear_layers(model)
    check_batches(batches, "batches")
    sums = {layer: _Squares() for layer in layers.values()}
    with ExitStack() as hooks, evaluating(model):
        for layer, squares in sums.items():
            hooks.enter_context(layer.register_forward_pre_hook(squares, with_kwargs=True))
        for batch in batches:
            for squares in sums.values():
                squares.mask = mask_of(batch)
            run(model, batch)

    importance = {}
    for name, layer in layers.items():
        if sums[layer].rows:
            mean = (sums[layer].total / sums[layer].rows).float()
            if not mean.isfinite().all():
                raise ValueError(
                    f"the mean square input of {name!r} is not finite; check batches for NaN, "
                    "and run the model in float32"
                )
            importance[weight_name(name)] = mean.numpy()
    if not importance:
        raise ValueError("no float linear layer of model ran on batches; pass at least one batch")
    return importance
