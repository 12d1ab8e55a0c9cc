"""Giving a torch tensor back to a caller who passed one in. torch is never imported here."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .. import backends
from .._common import BFLOAT16


def check_no_gradient(tensor: Any) -> None:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "the tensor requires a gradient, which a quantized operand would silently drop; "
            "use torch.no_grad(), or pass tensor.detach()"
        )


def as_tensor(result: Any, operand: Any) -> Any:
    """`result` as a tensor on the same memory. `operand` is the tensor that it came from."""
    torch = sys.modules["torch"]
    check_no_gradient(operand)
    if isinstance(result, tuple):
        return tuple(as_tensor(item, operand) for item in result)
    if isinstance(result, torch.Tensor):
        return result
    if backends.is_device_array(result):
        return backends.torch_bridge().lend(result, operand)
    array = np.asarray(result)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
