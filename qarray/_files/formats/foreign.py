"""Joining other tools' safetensors tensors into the weights that they stand for, or refusing to.

A tool is a module with `weight_name(key, checkpoint)`, which recognizes a tensor of codes, and
`entry(weight)`, which claims the rest; plus its `quant_method` in `_READERS`.
"""

from __future__ import annotations

import reprlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from ..containers.folders import model_config
from ..entries import RAW_ADVICE, Entry, unreadable
from . import (
    auto_round,
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
    quark,
)
from .checkpoint import E4M3, E5M2, Checkpoint, Weight
from .settings import Settings, listed, require, table
from .unclaimed import Siblings, may_be_codes

_READERS: dict[str, tuple[ModuleType, ...]] = {
    # With no config, a tool has only what its tensors' names, types and shapes prove.
    "": (modelopt, fp8, compressed_tensors, gpt_oss, bitsandbytes, awq, gptq, mlx),
    "auto-round": (auto_round,),
    "awq": (awq,),
    "bitsandbytes": (bitsandbytes,),
    "compressed-tensors": (compressed_tensors,),
    "fbgemm-fp8": (fp8,),
    "fp8": (modelopt, fp8),  # NVIDIA's NVFP4 versions of FP8 models keep the model's config
    "gptq": (gptq,),
    "mlx": (mlx,),
    "modelopt": (modelopt,),
    "mxfp4": (gpt_oss,),
    "mxfp8": (fp8,),
    "quark": (quark,),
}
_ALIASES = {
    "intel/auto-round": "auto-round",
    "sparseml": "compressed-tensors",
    **{f"modelopt-{kind}": "modelopt" for kind in ("fp4", "fp8", "mxfp8", "mixed")},
}
# Early configs have no quant_method, but a key that only one tool writes.
_TELLTALES = {"config_groups": "compressed-tensors", "w_bit": "awq", "quant_algo": "modelopt"}
# Under any of these, the stored weights are right only for activations that the engine rotates.
_ROTATIONS = (
    "rotation",
    "rotation_config",
    "spinquant_config",
    "hadamard_config",
    "transform_config",
)
_PACKINGS = ("quant_method", "format", "checkpoint_format", "packing_format", "quant_algo")


def assemble(source: Path, stored: dict[str, Entry], metadata: dict[str, str]) -> dict[str, Entry]:
    """The logical tensors. One that cannot be put together raises when it is read."""
    config = _config(source, stored)
    checkpoint = Checkpoint(str(source), stored, config, metadata)
    try:
        method = checkpoint.method = _method(config)
        _check_model(checkpoint.settings, method)
    except ValueError as error:
        # Nothing says which matrices such a tool changed, and which it left alone.
        suspects = (key for key, entry in stored.items() if _is_matrix(key, entry))
        return _refusing(source, stored, dict.fromkeys(suspects, str(error)))

    entries: dict[str, Entry] = {}
    problems: dict[str, str] = {}
    claimed: set[str] = set()
    readers: dict[str, ModuleType] = {}
    for key, entry in stored.items():
        name, reader = _recognize(key, checkpoint, (comfyui, *_READERS[method]))
        if name in entries or (name != key and name in stored):
            if reader is None:
                continue  # reported with the key that claims this name
            raise ValueError(f"{source}: both {name!r} and {key!r} hold one weight; remove one")
        entries[name] = entry
        if reader is not None:
            weight, readers[name] = Weight(checkpoint, name), reader
            try:
                entries[name] = reader.entry(weight)
                claimed |= weight.claimed
            except ValueError as error:
                problems[name] = str(error)
    entries = {k: entry for k, entry in entries.items() if k in readers or k not in claimed}
    quantized = bool(method or checkpoint.settings) or bool({*readers.values()} - {comfyui})
    siblings = Siblings(key for key in entries if key not in readers)
    for name, entry in entries.items():
        if name not in problems and (
            problem := _doubt(checkpoint, name, entry, siblings, quantized)
        ):
            problems[name] = problem
    return _refusing(source, entries, problems)


def _config(source: Path, stored: Mapping[str, Entry]) -> Settings:
    coded = any(may_be_codes(key, entry) for key, entry in stored.items())
    if not stored or not (coded or source.is_dir() or source.name.startswith("model")):
        return {}  # a file of floats need have nothing to do with the folder that it lies in
    try:
        return model_config(source if source.is_dir() else source.parent)
    except ValueError as error:
        if coded:
            raise
        warnings.warn(f"{error}. The tensors are floats, and are read as stored", stacklevel=5)
        return {}


def _method(config: Settings) -> str:
    settings = table(config.get("quantization_config"))
    if "bits" in table(config.get("quantization")):  # MLX leaves its source's settings in place
        return "mlx"
    told = next((method for key, method in _TELLTALES.items() if key in settings), "")
    given = settings.get("quant_method") or settings.get("method") or told
    method = str(given).lower().replace("_", "-")
    if (method := _ALIASES.get(method, method)) not in _READERS:
        known = ", ".join(filter(None, _READERS))
        raise ValueError(f"quant_method={reprlib.repr(given)} is not supported, only {known}")
    return method


def _check_model(settings: Settings, method: str) -> None:
    """Refuse the options that bear on every matrix, quantized or not."""
    if method == "mlx":
        return
    require(settings, dict.fromkeys(_ROTATIONS, "false"))
    require(table(settings.get("sparsity_config")), {"format": "dense"})
    for step in map(table, listed(settings.get("algo_config"))):  # Quark's
        require(step, dict.fromkeys(("online_r1_rotation", "r3", "r4"), "false"))


def _is_matrix(key: str, entry: Entry) -> bool:
    return len(entry.shape) > 1 or (entry.dtype is not None and entry.dtype.kind in "iu")


def _recognize(
    key: str, checkpoint: Checkpoint, readers: tuple[ModuleType, ...]
) -> tuple[str, ModuleType | None]:
    for reader in readers if checkpoint.stored[key].dtype is not None else ():
        if name := reader.weight_name(key, checkpoint):
            return name, reader
    return key, None


def _doubt(
    checkpoint: Checkpoint, name: str, entry: Entry, siblings: Siblings, quantized: bool
) -> str:
    """Why a tensor may not be the values that its name promises, if there is a reason."""
    settings, bare = checkpoint.settings, entry.layout is None and may_be_codes(name, entry)
    if entry.layout or bare:
        sibling = siblings.of_codes(name, integers=bare and entry.dtype not in (E4M3, E5M2))
    elif entry.dtype is None or compressed_tensors.keeps_floats(settings):
        return ""
    else:
        sibling = siblings.of_floats(name)
    if not sibling and not (bare and quantized and (settings or name.endswith(".weight"))):
        return ""
    said = ", ".join(f"{k}={reprlib.repr(settings[k])}" for k in _PACKINGS if settings.get(k))
    under = f"under {said}" if said else "without the model's config.json"
    if sibling:
        return (
            f"{sibling!r} may scale its {entry.stored_as}, in a way that is not supported {under}"
        )
    return (
        f"it holds {entry.stored_as} codes, but their scale tensor is missing or is not supported "
        f"{under}; load the model's whole folder"
    )


def _refusing(
    source: Path, entries: dict[str, Entry], problems: dict[str, str]
) -> dict[str, Entry]:
    entries = dict(entries)
    for name, problem in problems.items():
        entry, problem = entries[name], f"{problem}; {RAW_ADVICE}"
        entries[name] = unreadable(source, name, problem, entry)
        # Asking for the layer's weight should give the reason too, whatever its codes are called.
        layer, _, leaf = name.rpartition(".")
        if layer and "proj" not in leaf and entry.layout is None and may_be_codes(name, entry):
            weight = f"{layer}.weight"
            entries.setdefault(weight, unreadable(source, weight, problem, Entry((), None, bytes)))
    return entries
