"""A model's files beside its skeleton, and loading it with stand-ins for the large weights."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._array.rotated import LayerWeights
from .._array.torch_tensors import as_tensor
from .._common import FLOAT32
from .._files.architectures import CAUSAL, quietly, skeleton_of
from .._files.entries import Entry
from .._files.formats.activations import without_applied_scales
from .._files.formats.native_folder import Record
from .._files.templates import Template
from . import gguf_models


class Stored(NamedTuple):
    """A model's tensors, in names that transformers knows, and the model without weights."""

    path: Path
    skeleton: Any
    entries: dict[str, Entry]
    record: Record
    origins: dict[str, list[str]]  # the file's own names for each tensor, where they differ
    rope_factors: Entry | None = None

    @classmethod
    def of(
        cls,
        path: Path,
        template: Template,
        entries: Mapping[str, Entry],
        config: Mapping[str, Any] | None = None,
    ) -> Stored:
        """`config` takes the place of the model's own. If none can be built, a LookupError."""
        if not template.metadata:
            record = Record.read(path, template.settings)
            skeleton = skeleton_of(config or template.config)
            return cls(path, skeleton, without_applied_scales(entries), record, {})
        entries = dict(entries)
        factors = entries.pop(gguf_models.ROPE_FACTORS, None)
        try:
            config = dict(config or settings_of(gguf_models.config_of(path, template.metadata)))
            config |= {"architectures": [CAUSAL], "dtype": "float32"}
            skeleton = skeleton_of(config | {"tie_word_embeddings": "output.weight" not in entries})
            entries, origins = gguf_models.translated(skeleton, entries, template.metadata)
        except Exception as error:  # transformers' have no common base
            raise LookupError(first_line(error)) from error
        return cls(path, skeleton, entries, Record([], {}), origins, factors)


def settings_of(config: Any) -> dict[str, Any]:
    """One of transformers' configs, as its config.json would have it."""
    return json.loads(config.to_json_string(use_diff=False))


def first_line(error: BaseException) -> str:
    """Of one of transformers' messages, which run to paragraphs."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def stand_in(shape: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """It takes no memory, and whatever is computed from it shows that."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def dense(values: Any) -> torch.Tensor:
    """An array, quantized or not, as a tensor on the CPU."""
    if isinstance(values, LayerWeights):
        values = values.dequantize(dtype=FLOAT32)
    elif values.itemsize == 1 and values.dtype.kind not in "iub":  # FP8 with no scale
        values = values.astype(FLOAT32)
    return as_tensor(np.require(values, requirements="W"), torch.empty(0))


def filled(
    stored: Stored,
    state: dict[str, torch.Tensor],
    stand_ins: dict[str, torch.Tensor],
    dtype: torch.dtype,
) -> tuple[Any, set[str], set[str]]:
    """The model with these tensors, the keys that it lacks, and those that it has no use for."""
    skeleton, tied = stored.skeleton, stored.skeleton.all_tied_weights_keys
    # transformers would compare two that are tied, value by value.
    state = state | {key: each for key, each in stand_ins.items() if tied.get(key) not in stand_ins}
    # Other kinds of attention than these two may be kernels that would be downloaded.
    fused = all(getattr(each, "_supports_sdpa", True) for each in skeleton.modules())
    with quietly():
        model, report = type(skeleton).from_pretrained(
            None, config=skeleton.config, state_dict=state, dtype=dtype, output_loading_info=True,
            attn_implementation="sdpa" if fused else "eager", ignore_mismatched_sizes=True,
        )  # fmt: skip
    if stored.rope_factors:
        gguf_models.scale_rotations(model, stored.rope_factors)
    # GPTQ's tools store a bias of zeros for a layer that has none.
    unused = {key for key in report["unexpected_keys"] if key not in state or state[key].any()}
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model, lacking, unused
