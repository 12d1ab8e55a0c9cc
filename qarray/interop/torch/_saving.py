"""`save_model`: a quantized transformers model as a folder in our own format."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..._files.architectures import skeleton_of
from ..._files.formats.native_folder import Record
from ..._files.reading import as_path
from ..._files.templates import Template, side_files
from ..._files.writing import WRITERS, entry_of, write
from ..._models.modules import float_layers, is_pretrained
from ._base import held_weights
from ._tensor import QuantizedTensor


def save_model(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model, quantized or not, for `load_model` and `from_pretrained`.

    The folder gets the config, the generation config and the weights, with tied ones stored once.
    A tokenizer that is already there stays. After an error the folder is as it was.
    """
    target = as_path(folder, "folder")
    if not is_pretrained(model):
        raise TypeError(
            f"model must be a transformers model, not {type(model).__name__}; "
            "save another with torch.save(model.state_dict(), path)"
        )
    held, sharing = held_weights(model), dict[int, list[str]]()
    for name, (weight, _) in held.items():
        sharing.setdefault(id(weight), []).append(name)
    inputs = {name: scheme for name, (_, scheme) in held.items() if scheme}
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": Record([*sharing.values()], inputs).as_json(),
    }
    try:
        layers = float_layers(skeleton_of(config))
    except LookupError as error:
        raise ValueError(
            f"load_model could not load this model, since {error}; "
            "save it with torch.save(model.state_dict(), path)"
        ) from error

    arrays = _float_tensors(model)
    for names in sharing.values():
        if (layer := layers.get(names[0])) is None:
            raise ValueError(
                f"model has the layer {names[0]!r}, which a new {type(model).__name__} lacks; "
                "save adapters on their own, or use torch.save(model.state_dict(), path)"
            )
        # It takes the float parameter's name and order of axes.
        array = held[names[0]][0].unshuffle()
        arrays[layer.key(names[0])] = array.mT if layer.is_transposed else array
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
            if tensor is not None and not isinstance(tensor, QuantizedTensor):
                found.setdefault(id(tensor), (f"{prefix}.{name}".removeprefix("."), tensor))
    return dict(found.values())
