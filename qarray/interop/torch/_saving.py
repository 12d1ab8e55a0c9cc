"""`save_model`: a quantized transformers model as a folder in our own format."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._files.architectures import building
from ..._files.reading import as_path
from ..._files.templates import Template, side_files
from ..._files.writing import WRITERS, entry_of, write
from ..._scheme import Scheme
from ._base import QuantizedLayer
from ._layers import Layer, float_layers, is_pretrained
from ._replacing import held_weights
from ._weights import scheme_record


class Record(NamedTuple):
    """The config's `quantization_config`: what the weights do not say about their layers."""

    shared: list[list[str]]  # the layers on each quantized array, which the first one names
    activations: dict[str, Scheme]

    @classmethod
    def of(cls, model: torch.nn.Module) -> Record:
        modules = model.named_modules(remove_duplicate=False)
        layers = {name: each for name, each in modules if isinstance(each, QuantizedLayer)}
        activations = {
            name: each._activations for name, each in layers.items() if each._activations
        }
        return cls([*held_weights(model).values()], activations)

    def as_json(self) -> dict[str, Any]:
        groups: dict[Scheme, list[str]] = {}
        for name, scheme in self.activations.items():
            groups.setdefault(scheme, []).append(name)
        activations = [{"scheme": scheme_record(s), "layers": names} for s, names in groups.items()]
        return {"quant_method": "qarray", "shared": self.shared, "activations": activations}

    @classmethod
    def read(cls, folder: Path, settings: list[Any], layers: Mapping[str, Layer]) -> Record:
        """Empty for a folder that `save_model` did not write."""
        ours = [s for s in settings if isinstance(s, dict) and s.get("quant_method") == "qarray"]
        if not ours:
            return cls([], {})
        try:
            shared, groups = (
                [[first, *rest] for first, *rest in ours[0]["shared"]],
                ours[0]["activations"],
            )
            if unknown := {name for names in shared for name in names} - layers.keys():
                raise ValueError(f"the model has no layer {min(unknown)!r}")
            return cls(shared, {n: Scheme(**g["scheme"]) for g in groups for n in g["layers"]})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{folder}: the quantization_config is corrupt ({error}); save the model again"
            ) from None


def save_model(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model, quantized or not, for `load_model` and `qarray.load`.

    The folder gets the config, the generation config and the weights, with tied ones stored once.
    A tokenizer that is already there stays. After an error the folder is as it was.
    """
    target = as_path(folder, "folder")
    if not is_pretrained(model):
        raise TypeError(
            f"model must be a transformers model, not {type(model).__name__}; "
            "save another with torch.save(model.state_dict(), path)"
        )
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": Record.of(model).as_json(),
    }
    try:
        with building(config) as skeleton:
            layers = float_layers(skeleton)
    except LookupError as error:
        raise ValueError(
            f"load_model could not load this model, since {error}; "
            "save it with torch.save(model.state_dict(), path)"
        ) from error

    arrays = _float_tensors(model)
    for weights, names in held_weights(model).items():
        if (layer := layers.get(names[0])) is None:
            raise ValueError(
                f"model has the layer {names[0]!r}, which a new {type(model).__name__} lacks; "
                "save adapters on their own, or use torch.save(model.state_dict(), path)"
            )
        # It takes the float parameter's name and order of axes.
        arrays[layer.key(names[0])] = weights.array().mT if layer.is_transposed else weights.array()
    tensors = {name: entry_of(name, value) for name, value in arrays.items()}
    with tempfile.TemporaryDirectory() as scratch:
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(Path(scratch, "generation_config.json"))
        kept = side_files(target) if target.is_dir() else ()
        files = {path.name: path for path in (*kept, *Path(scratch).iterdir())}
        write(
            target,
            WRITERS["qarray"],
            tensors,
            Template({}, config, [*files.values()], []),
            folder=True,
        )


def _float_tensors(model: torch.nn.Module) -> dict[str, Any]:
    """The state dict without the quantized weights, and with each tied tensor under one name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in model.named_modules():
        kept = {
            n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set
        }
        for name, tensor in (module._parameters | kept).items():
            if tensor is not None:
                found.setdefault(id(tensor), (f"{prefix}.{name}".removeprefix("."), tensor))
    return dict(found.values())
