"""What all quantized layers do alike: holding, moving, saving and multiplying by their weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch

from ..._array import PreshuffledMatrix
from ..._display import short_name
from ..._files.formats import state_dict as _state
from ..._scheme import Scheme, as_scheme
from ._operators import PRODUCT, spelled
from ._products import product
from ._weights import Weights


class QuantizedLayer(torch.nn.Module):  # type: ignore[misc]
    _weights: Weights
    _activations: Scheme | None

    def _hold(self, weights: Weights, activations: Scheme | str | None = None) -> None:
        self._weights = weights
        self._activations = None if activations is None else as_scheme(activations)
        self._spelled_activations = spelled(self._activations)

    @property
    def weight(self) -> PreshuffledMatrix:
        """The weights. ``weight.unshuffle()`` is the `QuantizedArray`."""
        return self._weights.matrix

    def _product(self, input: torch.Tensor, indices: torch.Tensor | None = None) -> torch.Tensor:
        """On the CPU it is float32 or wider, so that a bias can be added before it is rounded."""
        weights = self._weights
        if not input.is_floating_point():
            raise TypeError(
                f"input is {input.dtype}, but must be floating point; pass input.float()"
            )
        if not input.ndim or input.shape[-1] != weights.shape[-1]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, "
                f"but its last size must be in_features={weights.shape[-1]}"
            )
        self._check_device(input)
        if input.element_size() < (4 if weights.on_host else 2):
            input = input.float()
        if is_recorded(input):
            activations = self._spelled_activations
            return PRODUCT(input, weights.stored, weights.format, activations, indices, False)
        return product(input, weights, self._activations, indices)

    def _check_device(self, input: torch.Tensor) -> None:
        if input.device != self._weights.stored[0].device:
            raise ValueError(
                f"input is on {input.device}, but the layer is on {self._weights.device}; "
                "move one of them with to()"
            )

    def _described(self) -> str:
        activations = self._activations and short_name(self._activations)
        return f"scheme={short_name(self._weights.scheme)}, activations={activations}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and the like say what they want only by doing it to a tensor."""
        weights = self._weights
        weights.become(fn(torch.empty(0, dtype=weights.dtype, device=weights.device)))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The preshuffled layout depends on the processor, so the plain array is what is saved.
        for key, array in _state.to_tensors(self._weights.array().to_device("cpu")).items():
            destination[prefix + key] = torch.from_numpy(array)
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
        weights = self._weights
        ours = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix + "weight_")
        }
        if not ours:
            missing_keys.extend(prefix + key for key in _state.keys_for(weights.scheme))
        else:
            try:
                array = _state.from_tensors(ours)
                if array.shape != weights.shape:
                    raise ValueError(f"its shape is {array.shape}, not {weights.shape}")
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}weight: {error}")
                return
            weights.hold(array.to_device(weights.device))
        used = {prefix + key for key in _state.keys_for(weights.scheme)}
        rest = {key: value for key, value in state_dict.items() if key not in used}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def is_recorded(input: torch.Tensor) -> bool:
    """Whether a graph or a gradient must see the call, which is worth an operator's overhead."""
    return (
        torch.compiler.is_compiling()
        or type(input) is not torch.Tensor
        or (input.requires_grad and torch.is_grad_enabled())
    )


@cache
def combined(*bases: type) -> Any:
    """A class of ours mixed with a model's own, whose other methods and attributes it needs."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # no module has it by name
        return _blank, bases, self.__getstate__()

    theirs = next(base for base in bases if not base.__module__.startswith("qarray."))
    return type(f"Quantized{theirs.__name__}", bases, {"__reduce_ex__": reduce})


def _blank(*bases: type) -> Any:
    return object.__new__(combined(*bases))
