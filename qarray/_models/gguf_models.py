"""A GGUF model's tensors under transformers' names, and in its orders of rows and axes.

transformers knows these changes, but makes them on decoded weights. So it is shown the rows'
numbers instead, and what it does to those is repeated on the quantized array.
"""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._common import FLOAT32, Array, warn
from .._files.architectures import quietly
from .._files.containers import folders, gguf
from .._files.entries import Entry
from .._text import optional_module
from .checkpoints import side_by_side
from .modules import float_layers
from .survey import swapped, values_of

ROPE_FACTORS = "rope_freqs.weight"
_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|down)_exps\.weight")


def first_file(source: Path) -> Path:
    """Of a GGUF model, which keeps its settings and its tokenizer there."""
    return gguf.splits(folders.shards(source)[0] if source.is_dir() else source)[0]


def from_metadata(kind: str, source: Path) -> Any:
    """transformers' `AutoConfig` or `AutoTokenizer` for a GGUF model."""
    transformers, file = (
        optional_module("transformers", "torch", "a GGUF model"),
        first_file(source),
    )
    with quietly(), redirect_stderr(io.StringIO()):  # it draws a bar whatever its settings
        return getattr(transformers, kind).from_pretrained(
            str(file.parent), gguf_file=file.name, trust_remote_code=False
        )


def config_of(source: Path, metadata: gguf.Metadata) -> Any:
    config, kind = from_metadata("AutoConfig", source), gguf.architecture(metadata)
    if kind == "gpt2":  # transformers files it under a name that the model does not read
        config.n_positions = gguf.integer(metadata, "gpt2.context_length", config.n_positions)
    scaling = metadata.get(f"{kind}.rope.scaling.type", b"")[12:].decode(errors="replace")
    applied = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if scaling not in ("", "none") and applied == "default":
        warn(f"{source}: transformers does not read its {scaling!r} scaling of positions")
    return config


def translated(
    skeleton: Any, entries: Mapping[str, Entry], metadata: gguf.Metadata
) -> tuple[dict[str, Entry], dict[str, list[str]]]:
    """The entries by the skeleton's keys, and for each key the tensors that it is made of.

    A tensor that transformers has no place for keeps its name.
    """
    from transformers import modeling_gguf_pytorch_utils as theirs

    config = skeleton.config
    settings = config.to_dict() | {key: getattr(config, key) for key in config.attribute_map}
    kind = theirs.TENSOR_PROCESSORS.get(gguf.architecture(metadata), theirs.TensorProcessor)
    processor = kind(config=settings)
    # llama.cpp has one name for Llama and its relatives.
    model_type = "llama" if gguf.architecture(metadata) == "llama" else None
    keys = theirs.get_gguf_hf_weights_map(skeleton, processor, model_type)
    layers = {layer.key(name): layer for name, layer in float_layers(skeleton).items()}

    def processed(name: str, values: Array) -> Array:
        return processor.process(weights=values, name=name, parsed_parameters={"tensors": {}})[0]

    def floats(name: str) -> Array:
        return np.ascontiguousarray(processed(name, values_of(entries[name]).astype(FLOAT32)))

    def matrix(name: str) -> Any:
        values = entries[name].read()
        if name == "output.weight" or values.ndim != 2:
            return values
        numbers = np.arange(len(values), dtype=np.int32)
        moved = processed(name, np.broadcast_to(numbers[:, None], values.shape))
        if turned := layers[keys[name]].is_transposed:
            moved = moved.T
        values = values if np.array_equal(moved[:, 0], numbers) else values[moved[:, 0].copy()]
        return values.T if turned else values

    found, origins, state = {}, dict[str, list[str]](), skeleton.state_dict()
    for name, entry in sorted(entries.items()):  # an expert's gate comes before its up
        key = keys.get(name) or keys.get(name.removesuffix(".weight")) or name
        origins.setdefault(key, []).append(name)
        if entry.problem or key not in state:
            found[key] = entry
        elif _EXPERTS.fullmatch(name):
            found[key] = side_by_side(found[key], entry) if key in found else entry
        elif key not in layers or len(entry.shape) != 2:
            found[key] = Entry(tuple(state[key].shape), FLOAT32, partial(floats, name))
        elif layers[key].is_transposed:
            layout = entry.layout and entry.layout.transpose((1, 0)).with_true_block()
            found[key] = Entry(swapped(entry.shape), entry.dtype, partial(matrix, name), layout)
        else:
            found[key] = Entry(entry.shape, entry.dtype, partial(matrix, name), entry.layout)
    return found, origins


def scale_rotations(model: Any, factors: Entry) -> None:
    """llama.cpp stores Llama 3's stretching of positions as a tensor, which transformers skips."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "default":
            module.inv_freq = module.inv_freq / torch.tensor(factors.read()).to(module.inv_freq)
