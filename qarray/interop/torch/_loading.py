"""`load_model`: a quantized checkpoint as a transformers model on our layers.

transformers loads the floats, beside a stand-in with no memory for each quantized weight. Those
are then replaced, a layer at a time.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from ..._common import warn
from ..._files.architectures import quietly
from ..._files.formats.activations import unapplied
from ..._files.formats.engines import ACTIVATION_SCALE
from ..._files.locating import locate
from ..._files.reading import load
from ..._files.templates import refuse_transforms, template_of
from ..._float_mode import keeps_subnormals
from ..._models.skeletons import Stored, dense, filled
from ..._models.survey import values_of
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
        Activations are quantized as its config says, unless that needs stored scales other than
        NVFP4's. Or a GGUF file of a language model whose settings transformers can read.

    Raises
    ------
    ValueError
        If a weight is missing or cannot be read, or transformers does not know the model.
    """
    optional_module("transformers", "torch", "load_model")
    folder = locate(source)
    template = template_of(folder)
    if not template.config and not template.metadata:
        raise ValueError(
            f"{folder} has no config.json; pass the folder of a transformers model, or a GGUF file"
        )
    with load(folder) as tensors:
        try:
            stored = Stored.of(folder, template, tensors._entries)
        except LookupError as error:
            raise ValueError(f"{folder} cannot be loaded: {error}") from error
        installer = Installer(folder, stored.skeleton, stored.entries, stored.record)
        refuse_transforms(folder, template, installer.rest)
        model = _with_stand_ins(stored, installer)
        installer.install(model)
    for settings in unapplied(template.settings):
        warn(f"{folder}: no scheme stands for {settings}, so those activations are not quantized")
    if (folder / "generation_config.json").is_file() and model.can_generate():
        with quietly():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    return model.eval()


def _with_stand_ins(stored: Stored, installer: Installer) -> Any:
    skeleton, dtype = stored.skeleton, stored.skeleton.config.dtype
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    state = {name: dense(values_of(entry)) for name, entry in installer.rest.items()}
    stand_ins = installer.stand_ins(skeleton, dtype, "cpu")
    model, lacking, unused = filled(stored, state, stand_ins, dtype)
    if stored.record.shared:  # transformers gives all one dtype, but a saved model may mix them
        for key, tensor in model.state_dict(keep_vars=True).items():
            if key in state and state[key].shape == tensor.shape:
                tensor.data = state[key]
    decoded = {name for name, entry in installer.rest.items() if entry.layout}
    _report(stored.path, type(skeleton).__name__, lacking, unused, decoded)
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
