"""Products and lookups on a quantized tensor, under whatever mode torch is in."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from ._operators import LOOKUP, PRODUCT, unspelled
from ._products import lookup, product


def linear(
    input: torch.Tensor,
    weight: Any,
    bias: torch.Tensor | None = None,
    activations: str = "",
    indices: torch.Tensor | None = None,
    backward: bool = False,
) -> torch.Tensor:
    """``input @ w.T + bias``, or by `w` if `backward`, where `w` is `weight` as `[out, in]`.

    `activations` is a scheme as the operators spell it. `indices` choose among a stack.
    """
    if not input.is_floating_point():
        raise TypeError(f"input is {input.dtype}, but must be floating point; pass input.float()")
    depth = weight.inner_shape[-2 if backward else -1]
    if not input.ndim or input.shape[-1] != depth:
        raise ValueError(
            f"input has shape {tuple(input.shape)}, but its last size must be in_features={depth}"
        )
    _check_device(input, weight)
    kind = input.device.type
    if torch.is_autocast_enabled(kind) and input.dtype is not torch.float64:
        input = input.to(torch.get_autocast_dtype(kind))
    # The CPU's result is float32 or wider, so that the bias is added before it is rounded.
    x = input.float() if input.element_size() < (4 if kind == "cpu" else 2) else input
    if has_tangents():
        x, tangent = forward_ad.unpack_dual(x)
        y = PRODUCT(x, weight.stored(), weight.format, activations, indices, backward)
        if tangent is not None:
            tangent = PRODUCT(tangent, weight.stored(), weight.format, "", indices, backward)
            y = forward_ad.make_dual(y, tangent)
    elif _is_recorded(x):
        y = PRODUCT(x, weight.stored(), weight.format, activations, indices, backward)
    else:
        y = product(x, weight.packed, unspelled(activations), indices, backward)
    return (y if bias is None else y + bias).to(input.dtype)


def embedding(input: torch.Tensor, weight: Any) -> torch.Tensor:
    if input.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"input is {input.dtype}, but must hold indices; pass input.long()")
    _check_device(input, weight)
    if _is_recorded(input):
        return LOOKUP(input, weight.stored(), weight.format, weight.dtype)
    return lookup(input, weight.packed, weight.dtype)


def has_tangents() -> bool:
    """Whether forward-mode gradients are being taken. A kernel would silently drop them."""
    return forward_ad._current_level >= 0


def _check_device(input: torch.Tensor, weight: Any) -> None:
    if input.device != weight.part0.device:
        raise ValueError(
            f"input is on {input.device}, but the layer is on {weight.part0.device}; "
            "move one of them with to()"
        )


def _is_recorded(input: torch.Tensor) -> bool:
    """Whether a graph or a gradient must see the call, which is worth an operator's overhead."""
    return (
        torch.compiler.is_compiling()
        or type(input) is not torch.Tensor
        or (input.requires_grad and torch.is_grad_enabled())
    )
