"""Joining other tools' safetensors tensors into the weights that they stand for.

A format is a module of `interop` with `weight_name(key, stored)`, which recognizes the tensor of
codes, and `entry(weight)`, which claims the rest; plus a row in `_FORMATS`.
"""

from __future__ import annotations

from pathlib import Path

from ..._common import UINT32
from ..containers.folders import model_config
from ..entries import Entry, unreadable
from . import awq, bitsandbytes, compressed_tensors, fp8, gpt_oss, gptq, mlx, modelopt
from .checkpoint import E4M3, E5M2, INT8, UINT8, Weight

_FORMATS = (compressed_tensors, modelopt, fp8, gpt_oss, bitsandbytes, awq, gptq, mlx)
_CODE_TYPES = (E4M3, E5M2, INT8, UINT8, UINT32)


def assemble(source: Path, stored: dict[str, Entry]) -> dict[str, Entry]:
    """The logical tensors. One that cannot be put together raises when it is read."""
    found = {}
    for key in (key for key, entry in stored.items() if entry.dtype is not None):
        for module in _FORMATS:
            if name := module.weight_name(key, stored):
                found[key] = name, module
                break
    bare = [
        key
        for key, entry in stored.items()
        if key not in found and key.endswith(".weight") and entry.dtype is not None
        if entry.dtype in _CODE_TYPES
    ]
    if not found and not bare:
        return stored
    config = model_config(source if source.is_dir() else source.parent)
    weights, claimed = {}, set()
    for key, (name, module) in found.items():
        if name != key and name in stored:
            raise ValueError(f"{source}: both {name!r} and {key!r} hold one weight; remove one")
        weight = Weight(str(source), name, stored, config)
        try:
            weights[key] = name, module.entry(weight)
            claimed |= weight.claimed
        except ValueError as error:
            weights[key] = name, unreadable(source, name, str(error), stored[key])
    if found or config.get("quantization_config") or config.get("quantization"):
        for key in bare:  # as a plain array, the codes would pass for the weight's values
            problem = (
                f"it holds {stored[key].dtype} codes, but their scale tensor (such as "
                f"'{key}_scale') is missing or of an unsupported format; load the whole folder"
            )
            weights[key] = key, unreadable(source, key, problem, stored[key])
    return dict(
        weights.get(key, (key, entry))
        for key, entry in stored.items()
        if key in weights or key not in claimed
    )
