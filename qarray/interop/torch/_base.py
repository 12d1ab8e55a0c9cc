"""What all quantized layers do alike: holding, moving and saving their weights."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import torch

from ..._display import short_name
from ..._files.entries import Activations
from ..._files.formats import state_dict as _state
from ..._files.formats.activations import as_activations, scheme_of
from ..._migrations import upgrade_layer
from ._operators import spelled
from ._packed import NUMPY_DTYPES, layout_of
from ._tensor import QuantizedTensor, as_parameter


class QuantizedLayer(torch.nn.Module):  # type: ignore[misc]
    """A module with quantized parameters: its `weight`, or its stacks of experts."""

    _activations: dict[str, Activations | None]  # by parameter
    _spelled: dict[str, str]  # the same, as the operators take them

    def _hold(
        self, name: str, weight: QuantizedTensor, activations: Activations | str | None
    ) -> None:
        self._parameters[name] = weight
        self._activations = vars(self).get("_activations", {}) | {name: as_activations(activations)}
        self._spell()

    def _spell(self) -> None:
        self._spelled = {name: spelled(scheme) for name, scheme in self._activations.items()}

    def _weights(self) -> dict[str, QuantizedTensor]:
        return {
            n: each for n, each in self._parameters.items() if isinstance(each, QuantizedTensor)
        }

    def _described(self, name: str = "weight") -> str:
        scheme = layout_of(self._parameters[name].format).scheme
        inputs = scheme_of(self._activations[name])
        rotated = ", rotate=True" * self._parameters[name].packed.rotated
        return f"scheme={short_name(scheme)}, activations={inputs and short_name(inputs)}{rotated}"

    def register_parameter(self, name: str, param: Any) -> None:
        old = self._parameters.get(name)
        if isinstance(old, QuantizedTensor) and not (
            isinstance(param, QuantizedTensor) and param.transposed == old.transposed
        ):
            raise TypeError(
                f"{name} is quantized, and cannot become a {type(param).__name__}; "
                "replace the whole layer"
            )
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_layer(state))
        self._spell()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda`, `half` and the like say what they want only by doing it to a tensor."""
        weights = self._weights()
        for weight in weights.values():
            like = fn(torch.empty(0, dtype=weight.dtype, device=weight.part0.device))
            dtype = like.dtype if like.dtype in NUMPY_DTYPES else weight.dtype
            if (like.device, dtype) != (weight.part0.device, weight.dtype):
                weight.become(weight.moved(like.device, dtype))
        try:  # torch's own way with a subclass fails once a compiler has seen it
            self._parameters.update(dict.fromkeys(weights))
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(weights)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The preshuffled layout depends on the processor, so the plain array is what is saved.
        for name, weight in self._weights().items():
            for key, array in _state.to_tensors(weight.unshuffle().to_device("cpu")).items():
                destination[_prefix_of(prefix, name) + key] = torch.from_numpy(array)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._weights():
            del destination[prefix + name]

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
        rest, missing = dict(state_dict), list[str]()
        for name, weight in self._weights().items():
            start = _prefix_of(prefix, name)
            ours = {
                k.removeprefix(start): v for k, v in rest.items() if k.startswith(f"{start}weight_")
            }
            try:
                if ours:
                    _load(weight, ours)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {start}weight: {error}")
                return
            keys = [start + key for key in _state.keys_for(layout_of(weight.format).scheme)]
            missing_keys += [key for key in keys if rest.pop(key, None) is None]
            if rest.pop(prefix + name, None) is not None:
                unexpected_keys.append(prefix + name)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in missing if key.removeprefix(prefix) not in self._weights()]


def _prefix_of(module: str, parameter: str) -> str:
    """A stack of experts is a layer of its own in a state dict."""
    return module if parameter == "weight" else f"{module}{parameter}."


def _load(weight: QuantizedTensor, tensors: dict[str, Any]) -> None:
    array, packed = _state.from_tensors(tensors), weight.packed
    if array.shape != packed.shape:
        raise ValueError(f"its shape is {array.shape}, not {packed.shape}")
    options = weight.dtype, packed.looked_up, weight.transposed, packed.device
    weight.become(as_parameter(array, *options))


def held_weights(model: torch.nn.Module) -> dict[str, tuple[QuantizedTensor, Activations | None]]:
    """Each quantized layer's weights and its scheme for activations, by its name."""
    return {
        _prefix_of(f"{prefix}.", name).strip("."): (weight, module._activations[name])
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, QuantizedLayer)
        for name, weight in module._weights().items()
    }


def recast(original: torch.nn.Module, kind: type) -> Any:
    """A module of another class, with the attributes and hooks of `original`."""
    layer: Any = object.__new__(kind)
    for name, value in vars(original).items():
        vars(layer)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    vars(layer).pop("forward", None)  # which would call the original
    return layer


@cache
def combined(*bases: Any) -> Any:
    """A class of ours mixed with a model's own, whose other methods and attributes it needs."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # no module has it by name
        return _blank, bases, self.__getstate__()

    theirs = next(base for base in bases if not base.__module__.startswith("qarray."))
    return type(f"Quantized{theirs.__name__}", bases, {"__reduce_ex__": reduce})


def _blank(*bases: type) -> Any:
    return object.__new__(combined(*bases))
