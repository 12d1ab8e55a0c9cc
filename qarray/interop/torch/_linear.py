"""`QuantizedLinear`: a torch layer whose product runs on qarray's kernels."""

from __future__ import annotations

from typing import Any

import torch

from ..._array import PreshuffledMatrix, QuantizedArray, matmul, preshuffle, quantize
from ..._scheme import Scheme, as_scheme, scheme_name
from . import _state


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """``x @ weight.T + bias`` with quantized weights, for inference on the CPU.

    Parameters
    ----------
    weight
        A `QuantizedArray` of shape ``(out_features, in_features)``. Only a preshuffled copy is
        kept.
    bias
        One value per output, or None. It is copied.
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
        super().__init__()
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
        if weight.device != "cpu":
            raise ValueError(f"weight is on {weight.device}; pass weight.to_device('cpu')")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            bias = bias.detach().clone() if torch.is_tensor(bias) else torch.tensor(bias)
            if bias.shape != (self.out_features,):
                raise ValueError(
                    f"bias has shape {tuple(bias.shape)}, but expected ({self.out_features},): "
                    "one value per row of weight"
                )
        self.register_buffer("bias", bias)
        self._activations = None if activations is None else as_scheme(activations)
        self._hold(weight)

    def _hold(self, weight: QuantizedArray) -> None:
        self._scheme, self._transposed = weight.scheme, preshuffle(weight).T

    @property
    def weight(self) -> PreshuffledMatrix:
        """The weights. ``weight.unshuffle()`` is the `QuantizedArray`."""
        return self._transposed.T

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # This runs hundreds of times a token. NumPy's reshapes cost a fraction of torch's, and
        # only 2-D arrays take the repeat paths of `quantize` and `matmul`.
        try:
            x = (input if input.dtype is torch.float32 else _widened(input)).numpy()
        except (RuntimeError, TypeError):
            _explain(input)
            raise
        shape = x.shape
        if not shape or shape[-1] != self.in_features:
            raise ValueError(
                f"input has shape {shape}, but its last size must be in_features={self.in_features}"
            )
        rows: Any = x.reshape(-1, shape[-1])
        if self._activations is not None:
            rows = quantize(rows, self._activations)
        y = matmul(rows, self._transposed).reshape((*shape[:-1], self.out_features))
        output = torch.from_numpy(y)
        if (bias := self._buffers["bias"]) is not None:
            output.add_(bias)
        return output if input.dtype is output.dtype else output.to(input.dtype)

    def extra_repr(self) -> str:
        activations = self._activations and scheme_name(self._activations)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={scheme_name(self._scheme)}, "
            f"activations={activations}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The preshuffled layout depends on the processor, so the plain array is what is saved.
        for key, tensor in _state.to_tensors(self.weight.unshuffle()).items():
            destination[prefix + key] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix + "weight_")
        }
        if not ours:
            missing_keys.extend(prefix + key for key in _state.keys_for(self._scheme))
        else:
            try:
                weight = _state.from_tensors(ours)
                if weight.shape != self.weight.shape:
                    raise ValueError(f"its shape is {weight.shape}, not {self.weight.shape}")
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}weight: {error}")
                return
            self._hold(weight)
        used = {prefix + key for key in _state.keys_for(self._scheme)}
        rest = {key: value for key, value in state_dict.items() if key not in used}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _widened(input: torch.Tensor) -> torch.Tensor:
    if not input.is_floating_point():
        raise TypeError(f"input is {input.dtype}, but must be floating point; pass input.float()")
    return input if input.dtype is torch.float64 else input.float()


def _explain(input: torch.Tensor) -> None:
    """Raise the reason why NumPy cannot view `input`, if it is a usual one."""
    if input.device.type != "cpu":
        raise ValueError(
            f"input is on {input.device}, but QuantizedLinear runs on the CPU; pass input.cpu()"
        ) from None
    if input.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "input requires a gradient, but QuantizedLinear is for inference; "
            "call the model under torch.no_grad() or torch.inference_mode()"
        ) from None
