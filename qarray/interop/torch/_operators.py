"""What layers compute, as torch operators: for autograd, `torch.compile` and `torch.export`."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch

from ..._files.entries import Activations, Calibrated
from ..._scheme.scheme import scheme_from, scheme_record
from ._packed import find, layout_of
from ._products import decode, lookup, product

# `torch.library.custom_op` would add checks that cost as much as a small product.
library = torch.library.Library("qarray", "DEF")
library.define(
    "product(Tensor x, Tensor[] stored, str format, str activations, Tensor? indices, "
    "bool backward) -> Tensor"
)
library.define("decode(Tensor[] stored, str format, ScalarType dtype) -> Tensor")
WAITS = [torch.Tag.cudagraph_unsafe]  # for an operator that waits for the GPU
library.define(
    "lookup(Tensor indices, Tensor[] stored, str format, ScalarType dtype) -> Tensor", tags=WAITS
)
PRODUCT, LOOKUP = torch.ops.qarray.product.default, torch.ops.qarray.lookup.default
DECODE = torch.ops.qarray.decode.default


def spelled(activations: Activations | None) -> str:
    """As an operator takes them."""
    if isinstance(activations, Calibrated):
        return json.dumps([scheme_record(activations.scheme), activations.global_scale])
    return "" if activations is None else json.dumps(scheme_record(activations))


@lru_cache(maxsize=1024)  # each layer may have a global scale of its own
def unspelled(text: str) -> Activations | None:
    if isinstance(record := text and json.loads(text), list):
        return Calibrated(scheme_from(record[0]), record[1])
    return scheme_from(record) if text else None


def _product(
    x: torch.Tensor, stored: Any, format: str, activations: str, indices: Any, backward: bool
) -> torch.Tensor:
    return product(x, find(stored, format), unspelled(activations), indices, backward)


def _fake_product(
    x: torch.Tensor, stored: Any, format: str, activations: str, indices: Any, backward: bool
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], layout_of(format).shape[-1 if backward else -2]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, stored, ctx.format, _, indices, ctx.reversed = inputs
    ctx.save_for_backward(indices, *stored)


def _gradient(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """It passes straight through the rounding of the activations."""
    indices, *stored = ctx.saved_tensors
    of_x = PRODUCT(grad, stored, ctx.format, "", indices, not ctx.reversed)
    return of_x, [None] * len(stored), None, None, None, None


def _lookup(indices: torch.Tensor, stored: Any, format: str, dtype: torch.dtype) -> torch.Tensor:
    return lookup(indices, find(stored, format), dtype)


def _fake_lookup(indices: torch.Tensor, stored: Any, format: str, dtype: Any) -> torch.Tensor:
    return indices.new_empty((*indices.shape, layout_of(format).shape[-1]), dtype=dtype)


def _decode(stored: Any, format: str, dtype: torch.dtype) -> torch.Tensor:
    return decode(find(stored, format), dtype)


def _fake_decode(stored: Any, format: str, dtype: torch.dtype) -> torch.Tensor:
    return stored[0].new_empty(layout_of(format).shape, dtype=dtype)


library.impl("decode", _decode, "CompositeExplicitAutograd")
torch.library.register_fake(DECODE, _fake_decode, lib=library)
library.impl("product", _product, "CompositeExplicitAutograd")
library.impl("lookup", _lookup, "CompositeExplicitAutograd")
torch.library.register_fake(PRODUCT, _fake_product, lib=library)
torch.library.register_fake(LOOKUP, _fake_lookup, lib=library)
torch.library.register_autograd(PRODUCT, _gradient, setup_context=_remember, lib=library)
