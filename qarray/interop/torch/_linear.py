"""`QuantizedLinear`: a torch layer whose product runs on qarray's kernels."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch.compiler import is_compiling

from ..._array import QuantizedArray
from ..._scheme import Scheme
from ._base import QuantizedLayer
from ._products import host_product
from ._weights import Weights


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):  # type: ignore[misc]
    """``x @ weight.T + bias`` with quantized weights. Gradients reach `x` and the bias.

    Parameters
    ----------
    weight
        A `QuantizedArray` of shape ``(out_features, in_features)``, on the layer's device. Only a
        preshuffled copy is kept.
    bias
        One value per output, or None. It is copied into a frozen parameter, which
        ``layer.bias.requires_grad_()`` makes trainable.
    activations
        A scheme to quantize each input with, or None to multiply it as it is. ``"int8_b32"``
        takes the integer kernels.

    Examples
    --------
    >>> import qarray as qa
    >>> layer = QuantizedLinear(qa.quantize([[1.0, -8.0], [2.0, 4.0]], "q4_0"), [0.5, 0.0])
    >>> layer(torch.ones(2))
    tensor([-6.5000,  6.0000])
    """

    def __init__(
        self, weight: QuantizedArray, bias: Any = None, *, activations: Scheme | str | None = None
    ) -> None:
        if not isinstance(weight, QuantizedArray):
            raise TypeError(
                f"weight must be a QuantizedArray, not {type(weight).__name__}; "
                "pass qarray.quantize(weight, scheme)"
            )
        if weight.ndim != 2 or not weight.size:
            raise ValueError(
                f"weight has shape {weight.shape}, but expected (out_features, in_features), "
                "neither of them 0"
            )
        if bias is not None:
            bias = bias if torch.is_tensor(bias) else torch.tensor(bias)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"bias has shape {tuple(bias.shape)}, but expected ({weight.shape[0]},): "
                    "one value per row of weight"
                )
            bias = bias.to(weight.device)
        self._set_up(Weights(weight), bias, activations)

    @classmethod
    def _sharing(cls, weights: Weights, bias: Any, activations: Scheme | str | None) -> Self:
        """A layer on these very weights, which tied layers share."""
        layer = cls.__new__(cls)
        layer._set_up(weights, bias, activations)
        return layer

    def _set_up(self, weights: Weights, bias: Any, activations: Scheme | str | None) -> None:
        # It is a Linear only so that tools such as peft know it for one, and has no float weights.
        torch.nn.Module.__init__(self)
        self.out_features, self.in_features = weights.shape
        self.register_parameter("bias", _frozen(bias))
        self._hold(weights, activations)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self._parameters["bias"]
        # Generation's case is recognized by NumPy, whose attributes cost a fraction of torch's.
        if not is_compiling() and self._weights.on_host:
            try:
                x = input.numpy() if input.dtype is torch.float32 else None
            except (RuntimeError, TypeError):  # it needs a gradient, or has no values here
                x = None
            if x is not None and x.size and x.shape[-1:] == (self.in_features,):
                output = torch.from_numpy(host_product(x, self._weights, self._activations))
                return output if bias is None else output.add_(bias)
        output = self._product(input)
        return (output if bias is None else output + bias).to(input.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._described()}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_transposed" in state:  # older pickles hold a preshuffled matrix, and a buffer
            del self._scheme, self.__dict__["_transposed"]
            self._hold(Weights(state["_transposed"].T.unshuffle()), self._activations)
            self._parameters["bias"] = _frozen(self._buffers.pop("bias"))


class ReorderedLinear(QuantizedLinear):
    """For act-order weights, whose groups are blocks only once the columns are in `input_order`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        fits = input.ndim and input.shape[-1] == self.in_features  # or else it is refused
        return super().forward(input.index_select(-1, self.input_order) if fits else input)


def _frozen(bias: torch.Tensor | None) -> torch.nn.Parameter | None:
    """So that inference needs no `torch.no_grad()` on this layer's account."""
    return None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
