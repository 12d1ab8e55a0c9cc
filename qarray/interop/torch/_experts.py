"""Mixtures of experts, as transformers keeps them: each projection of all experts is one tensor."""

from __future__ import annotations

from typing import Any

import torch

from ..._scheme import Scheme
from ._base import QuantizedLayer, combined
from ._weights import Weights

_STACKS = ("gate_up_proj", "up_proj", "down_proj")


class QuantizedStack(QuantizedLayer):
    """`[experts, out, in]` weights, in the place of a parameter."""

    def __init__(self, weights: Weights, activations: Scheme | str | None) -> None:
        super().__init__()
        self._hold(weights, activations)

    def forward(self, input: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Each row of `input` by the expert at its index."""
        return self._product(input, indices)

    def extra_repr(self) -> str:
        return f"shape={self._weights.shape}, {self._described()}"


def _project(experts: Any, name: str, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    stack, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
    if isinstance(stack, QuantizedStack):
        y = stack(x, indices)
    else:  # it was not selected
        stack = stack if is_transposed(experts) else stack.mT
        y = x.new_zeros(x.shape[0], stack.shape[-1])
        for expert, matrix in enumerate(stack):
            (rows,) = torch.where(indices == expert)
            y = y.index_copy(0, rows, (x[rows] @ matrix).to(y.dtype))
    return (y if bias is None else y + bias[indices]).to(x.dtype)


class RoutedExperts(torch.nn.Module):  # type: ignore[misc]
    """For the classes that transformers lets take another implementation. They keep their gate."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        chosen, top = top_k_index.reshape(-1), top_k_index.shape[-1]
        x = hidden_states.repeat_interleave(top, dim=0)
        if getattr(self, "has_gate", True):
            x = self._apply_gate(_project(self, "gate_up_proj", x, chosen))
        else:
            x = self.act_fn(_project(self, "up_proj", x, chosen))
        x = _project(self, "down_proj", x, chosen)
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, chosen)
        weighted = x.unflatten(0, (-1, top)) * top_k_weights.reshape(-1, top, 1)
        return weighted.sum(1).to(hidden_states.dtype)


class SortedExperts(torch.nn.Module):  # type: ignore[misc]
    """For Llama 4, whose experts each get an equal run of the rows."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states.reshape(-1, self.hidden_size)
        chosen = torch.arange(self.num_experts, device=x.device)
        chosen = chosen.repeat_interleave(x.shape[0] // self.num_experts)
        gate, up = _project(self, "gate_up_proj", x, chosen).chunk(2, dim=-1)
        return _project(self, "down_proj", up * self.act_fn(gate), chosen)


def _family(module: torch.nn.Module) -> type | None:
    if isinstance(module, SortedExperts) or type(module).__name__ == "Llama4TextExperts":
        return SortedExperts
    # transformers' decorator wraps `forward`. A subclass with its own may compute anything.
    routed = hasattr(type(module).forward, "__wrapped__") or isinstance(module, RoutedExperts)
    routed = routed and hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    return RoutedExperts if routed and not getattr(module, "_is_expert_parallel", False) else None


def float_stacks(module: torch.nn.Module) -> list[str]:
    """The names of the parameters that a `QuantizedStack` can stand in for."""
    found = [name for name in _STACKS if getattr(module._parameters.get(name), "ndim", 0) == 3]
    return found if found and _family(module) else []


def is_transposed(experts: torch.nn.Module) -> bool:
    """Whether its parameters are `[experts, in, out]`."""
    return getattr(experts, "is_transposed", True)


def put_stack(experts: torch.nn.Module, name: str, stack: torch.nn.Module) -> None:
    family = _family(experts)
    assert family is not None
    if not isinstance(experts, family):
        experts.__class__ = combined(family, experts.__class__)
    delattr(experts, name)
    setattr(experts, name, stack)
