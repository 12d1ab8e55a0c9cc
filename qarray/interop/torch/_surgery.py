"""`quantize_model`: putting quantized layers in the place of a model's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..._array import QuantizedArray, quantize
from ..._common import warn
from ..._ops.inputs import host_array
from ..._scheme import Scheme
from ..._text import Progress
from ._calibration import Report, quantize_in_turn
from ._layers import Choice, Layer, LayerFilter, Schemes, weight_name
from ._replacing import replace_layers, replacements_for


def quantize_model(
    model: torch.nn.Module,
    scheme: Schemes,
    *,
    layers: LayerFilter = None,
    method: str = "auto",
    importance: Mapping[str, Any] | None = None,
    activations: Scheme | str | None = None,
    calibration: Iterable[Any] | None = None,
) -> torch.nn.Module:
    """Quantize `model`'s linear layers and experts in place, on their devices, and return `model`.

    The model lets go of their float weights. After an error it is unchanged.

    Parameters
    ----------
    scheme
        As for `qarray.quantize`, with blocks along each layer's inputs. Or a mapping of regular
        expressions to schemes: a layer takes the first that is found in its name, and stays float
        if there is none, or its scheme is None.
    layers
        A regular expression to search each layer's name for, or a function of ``(name, layer)``.
        By default, all but embeddings, layers tied to them and task heads, unless a pattern of
        `scheme` names those. A selected embedding shares its words with the head that is tied to
        it. A tied head that is selected alone gets a quantized copy.
    method
        As for `qarray.quantize`.
    importance
        One weight per input column under each weight's name, as from `gather_importance`.
    activations
        As for `QuantizedLinear`.
    calibration
        Batches of inputs, as for `gather_importance`, which turn on error feedback. Blocks are
        quantized in turn, each on the inputs that the quantized ones before it give.

    Warns
    -----
    RuntimeWarning
        If most of the selected weights are in modules that cannot be quantized.

    Examples
    --------
    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU())
    >>> quantize_model(model, "q4_0")[0]
    QuantizedLinear(in_features=64, out_features=8, bias=True, scheme=q4_0, activations=None)
    """
    with Progress() as progress:
        options = Options(method, importance, activations, calibration)
        quantize_choice(model, Choice(model, scheme, layers), options, progress.show)
    return model


class Options(NamedTuple):
    method: str = "auto"
    importance: Mapping[str, Any] | None = None
    activations: Scheme | str | None = None
    calibration: Iterable[Any] | None = None


def quantize_choice(
    model: torch.nn.Module, choice: Choice, options: Options, report: Report
) -> None:
    method, importance, activations, calibration = options
    if "" in choice.layers:
        raise ValueError(
            "model is itself a layer, which cannot be replaced in place; "
            "wrap it in torch.nn.Sequential, or make a QuantizedLinear"
        )
    if importance is not None and calibration is not None:
        raise ValueError("calibration finds the importance itself; drop importance")
    if importance is not None:
        products = [name for name, layer in choice.layers.items() if layer.kind != "embedding"]
        _check_coverage(importance, [weight_name(name) for name in products])
        if method == "auto":
            method = "search"
    choice.warn_if_mostly_left()

    replacements: dict[str, torch.nn.Module] = {}
    groups = {name: tied for tied in _tied_groups(choice) for name in tied}

    def replacement(name: str, hessian: Any = None) -> torch.nn.Module:
        if name not in replacements:
            tied, its_scheme = groups[name], choice.schemes[name]
            matrix = tied[name].matrix
            array = _quantized(matrix, list(tied), its_scheme, method, importance or {}, hessian)
            replacements.update(replacements_for(tied, array, activations))
        return replacements[name]

    if calibration is not None:
        quantize_in_turn(model, choice.layers, calibration, replacement, report)
    replace_layers(model, {name: replacement(name) for name in groups})


def _tied_groups(choice: Choice) -> list[dict[str, Layer]]:
    """Layers that share their float weights and their scheme share the quantized weights."""
    groups: dict[Any, dict[str, Layer]] = {}
    matrices = {name: layer.matrix for name, layer in choice.layers.items()}  # all alive at once
    for name, matrix in matrices.items():
        key = matrix.device, matrix.data_ptr(), matrix.shape, matrix.stride(), choice.schemes[name]
        groups.setdefault(key, {})[name] = choice.layers[name]
    return list(groups.values())


def _check_coverage(importance: Mapping[str, Any], names: list[str]) -> None:
    if not isinstance(importance, Mapping):
        raise TypeError(
            f"importance must map weights' names to vectors, but is {type(importance).__name__}; "
            "see gather_importance()"
        )
    missing = [name for name in names if name not in importance]
    if missing and missing == names:
        raise ValueError(
            f"importance has none of the selected weights, such as {names[0]!r}; its first name "
            f"is {next(iter(importance), None)!r}; gather it from this model"
        )
    if missing:
        warn(
            f"importance lacks {len(missing)} of {len(names)} weights, such as {missing[0]!r}; "
            "their columns count alike"
        )


def _quantized(
    matrix: torch.Tensor,
    names: list[str],
    scheme: Scheme,
    method: str,
    importance: Mapping[str, Any],
    hessian: Any,
) -> QuantizedArray:
    """`matrix` is the `[out, in]` or `[experts, out, in]` weights of the layers called `names`."""
    keys = [key for key in map(weight_name, names) if key in importance]
    shapes = dict.fromkeys([(matrix.shape[-1],), (*matrix.shape[:-2], matrix.shape[-1])])
    try:
        if matrix.device.type not in ("cpu", "cuda"):
            raise ValueError(f"it is on {matrix.device}; load the model on the CPU or a CUDA GPU")
        vectors = [host_array(importance[key], "importance") for key in keys]
        for vector in vectors:
            if vector.shape not in shapes:
                raise ValueError(
                    f"importance has shape {vector.shape}, but expected "
                    f"{' or '.join(map(str, shapes))}: one weight per input column"
                )
        total = sum(vector[..., None, :] for vector in vectors) if vectors else None
        scheme = _for_each_matrix(scheme) if matrix.ndim > 2 else scheme
        return quantize(matrix, scheme, method=method, importance=total, hessian=hessian)
    except ValueError as error:
        raise ValueError(f"cannot quantize {weight_name(names[0])}: {error}") from None


def _for_each_matrix(scheme: Scheme) -> Scheme:
    """What spans a whole tensor spans one expert, which so gets the bits that it would alone."""
    if scheme.block is None:
        scheme = replace(scheme, block=(-1, -1))
    if scheme.two_level and scheme.global_block is None:
        scheme = replace(scheme, global_block=(-1, -1))
    return scheme
