"""`load_model`: a quantized checkpoint as a transformers model on our layers.

transformers loads the floats, beside a stand-in with no memory for each quantized weight. Those
are then replaced, a layer at a time.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._array.torch_tensors import as_tensor
from ..._common import warn
from ..._files.architectures import quietly, skeleton_of
from ..._files.entries import Entry
from ..._files.formats.activations import unapplied
from ..._files.formats.engines import ACTIVATION_SCALE
from ..._files.formats.native_folder import Record
from ..._files.locating import locate
from ..._files.reading import load
from ..._files.templates import refuse_transforms, template_of
from ..._float_mode import keeps_subnormals
from ..._text import optional_module
from ._installing import Installer


@keeps_subnormals
def load_model(source: str | os.PathLike[str]) -> torch.nn.Module:
    """A transformers model on the CPU, in evaluation mode, whose quantized weights stay so.

    No float copy of them is made, and no code from `source` is run. The other weights have the
    config's dtype, or the one that `save_model` found.

    Parameters
    ----------
    source
        A folder or a Hugging Face name. It may come from `save_model` or ``qarray convert``, or be
        any that `qarray.load` reads, such as GPTQ, AWQ, bitsandbytes or compressed-tensors.
        Activations are quantized as its config says, unless that needs stored scales.

    Raises
    ------
    ValueError
        If a weight is missing or cannot be read, or transformers does not know the model.
    """
    optional_module("transformers", "torch", "load_model")
    folder = locate(source)
    template = template_of(folder)
    if not template.config:
        raise ValueError(f"{folder} has no config.json; pass the folder of a transformers model")
    try:
        skeleton = skeleton_of(template.config)
    except LookupError as error:
        raise ValueError(f"{folder} cannot be loaded: {error}") from error
    record = Record.read(folder, template.settings)
    with load(folder) as tensors:
        installer = Installer(folder, skeleton, tensors._entries, record)
        refuse_transforms(folder, template, installer.rest)
        model = _with_stand_ins(folder, skeleton, installer, keeps_dtypes=bool(record.shared))
        installer.install(model)
    for settings in unapplied(template.settings):
        warn(f"{folder}: no scheme stands for {settings}, so those activations are not quantized")
    if (folder / "generation_config.json").is_file() and model.can_generate():
        with quietly():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    return model.eval()


def _with_stand_ins(folder: Path, skeleton: Any, installer: Installer, keeps_dtypes: bool) -> Any:
    config, tied = skeleton.config, skeleton.all_tied_weights_keys
    dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    state = {name: _dense(entry) for name, entry in installer.rest.items()}
    stand_ins = installer.stand_ins(skeleton, dtype, "cpu")
    # transformers would compare two that are tied, value by value.
    state |= {key: value for key, value in stand_ins.items() if tied.get(key) not in stand_ins}

    # Other kinds of attention than these two may be kernels that would be downloaded.
    fused = all(getattr(each, "_supports_sdpa", True) for each in skeleton.modules())
    with quietly():
        model, report = type(skeleton).from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True,
            attn_implementation="sdpa" if fused else "eager", ignore_mismatched_sizes=True,
        )  # fmt: skip
    if keeps_dtypes:  # transformers gives all one dtype, but a saved model may mix them
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in installer.rest and state[key].shape == tensor.shape:
                tensor.data = state[key]
    # GPTQ's tools store a bias of zeros for a layer that has none.
    unused = {key for key in report["unexpected_keys"] if key not in state or state[key].any()}
    lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    decoded = {name for name, entry in installer.rest.items() if entry.layout}
    _report(folder, type(skeleton).__name__, lacking, unused, decoded)
    return model


def _report(
    folder: Path, kind: str, lacking: set[str], unused: set[str], decoded: set[str]
) -> None:
    def some(names: set[str]) -> str:
        return f"{min(names)!r}" + f" and {len(names) - 1} more" * (len(names) > 1)

    if lacking:  # transformers has made up random ones
        raise ValueError(
            f"{folder} has no tensor of the right shape for {kind}'s {some(lacking)}; "
            "pass the whole folder, with its own config.json"
        )
    if decoded := decoded - unused:
        warn(f"{folder}: no quantized layer can hold {some(decoded)}, which stay in float")
    if scales := set(filter(ACTIVATION_SCALE.search, unused)):
        warn(f"{folder}: activations are not quantized, so nothing uses {some(scales)}")
    if others := unused - scales:
        warn(f"{folder}: {kind} has no use for {some(others)}")


def _dense(entry: Entry) -> torch.Tensor:
    values = entry.read().dequantize() if entry.layout else entry.read()
    if values.itemsize == 1 and values.dtype.kind not in "iub":  # FP8 with no scale
        values = values.astype(np.float32)
    return as_tensor(values, torch.empty(0))
