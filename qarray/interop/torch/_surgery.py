"""`quantize_model`: putting `QuantizedLinear` layers in the place of a model's own."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..._array import QuantizedArray, quantize
from ..._ops.inputs import host_array
from ..._scheme import Scheme, as_scheme
from ._layers import LayerFilter, choose_layers, matrix_of, weight_name
from ._linear import QuantizedLinear


def quantize_model(
    model: torch.nn.Module,
    scheme: Scheme | str,
    *,
    layers: LayerFilter = None,
    method: str = "auto",
    importance: Mapping[str, Any] | None = None,
    activations: Scheme | str | None = None,
) -> torch.nn.Module:
    """Replace `model`'s Linear and Conv1D layers with `QuantizedLinear`, and return `model`.

    The model lets go of their float weights. After an error it is unchanged.

    Parameters
    ----------
    scheme, method
        As for `qarray.quantize`. Blocks run along each layer's inputs.
    layers
        A regular expression to search each layer's name for, or a function of ``(name, layer)``.
        By default, all but the output head and layers that are tied to an embedding. If one of
        those is selected it gets a quantized copy, and the embedding keeps the float weights.
    importance
        One weight per input column under each weight's name, as from `gather_importance`.
    activations
        As for `QuantizedLinear`.

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU())
    >>> quantize_model(model, "q4_0")[0]
    QuantizedLinear(in_features=64, out_features=8, bias=True, scheme=q4_0, activations=None)
    """
    scheme, chosen = as_scheme(scheme), choose_layers(model, layers)
    if "" in chosen:
        raise ValueError(
            "model is itself a linear layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential, or make a QuantizedLinear"
        )
    if importance is not None:
        _check_coverage(importance, [weight_name(name) for name in chosen])
        if method == "auto":
            method = "search"

    # Layers that share their float weights share the quantized ones.
    matrices = {name: matrix_of(layer) for name, layer in chosen.items()}
    tied: dict[Any, list[str]] = {}
    for name, matrix in matrices.items():
        tied.setdefault((matrix.data_ptr(), matrix.shape, matrix.stride()), []).append(name)
    replacements: dict[torch.nn.Module, QuantizedLinear] = {}
    for names in tied.values():
        weight = _quantized(matrices[names[0]], names, scheme, method, importance or {})
        for layer in (chosen[name] for name in names):
            replacement = QuantizedLinear(weight, layer.bias, activations=activations)
            replacement._transposed = replacements.get(chosen[names[0]], replacement)._transposed
            replacements[layer] = replacement.train(layer.training)

    for name, layer in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, replacements[layer])
    _leave_fused_paths(model)
    return model


def _check_coverage(importance: Mapping[str, Any], names: list[str]) -> None:
    if not isinstance(importance, Mapping):
        raise TypeError(
            f"importance must map weights' names to vectors, but is {type(importance).__name__}; "
            "see gather_importance()"
        )
    missing = [name for name in names if name not in importance]
    if missing == names:
        raise ValueError(
            f"importance has none of the selected weights, such as {names[0]!r}; its first name "
            f"is {next(iter(importance), None)!r}; gather it from this model"
        )
    if missing:
        warnings.warn(
            f"importance lacks {len(missing)} of {len(names)} weights, such as {missing[0]!r}; "
            "their columns count alike",
            RuntimeWarning,
            stacklevel=3,
        )


def _quantized(
    matrix: torch.Tensor,
    names: list[str],
    scheme: Scheme,
    method: str,
    importance: Mapping[str, Any],
) -> QuantizedArray:
    keys = [key for key in map(weight_name, names) if key in importance]
    try:
        if matrix.device.type != "cpu":
            raise ValueError(f"it is on {matrix.device}; load the model on the CPU")
        vectors = [host_array(importance[key], "importance") for key in keys]
        for vector in vectors:
            if vector.shape != matrix.shape[1:]:
                raise ValueError(
                    f"importance has shape {vector.shape}, but expected ({matrix.shape[1]},): "
                    "one weight per input column"
                )
        total = sum(vectors) if vectors else None
        return quantize(matrix, scheme, method=method, importance=total)
    except ValueError as error:
        raise ValueError(f"cannot quantize {weight_name(names[0])}: {error}") from None


def _leave_fused_paths(model: torch.nn.Module) -> None:
    """torch's encoder has fused paths that read float weights instead of calling the layers."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer) and _is_quantized(module):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder) and _is_quantized(module):
            module.use_nested_tensor = False


def _is_quantized(module: torch.nn.Module) -> bool:
    return any(isinstance(each, QuantizedLinear) for each in module.modules())
