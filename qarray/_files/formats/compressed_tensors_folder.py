"""Writing a compressed-tensors folder, whose config tells an engine which layers are quantized."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._common import Array, warn
from ..._parts import Parts
from ..._scheme import Scheme
from ..._text import option
from .. import sharding
from ..containers.folders import CONFIG
from ..entries import Entry
from ..templates import Template
from . import engines
from .activations import as_arguments, scheme_of, without_applied_scales
from .compressed_tensors import EXACT_GLOBAL_SCALES
from .compressed_tensors_writer import planned, scheme_group, to_tensors

ENCODING = sharding.Encoding(planned, to_tensors, lambda _: {"format": "pt"})
_TIED_HEADS = (
    "lm_head",
    "proj_out",
    "decoder",
    "output_projection",
    "embed_out",
    "vocab_projector",
)


def check_tensor(name: str, entry: Entry) -> None:
    ENCODING.pieces(name, entry)
    inputs = scheme_of(entry.activations)
    group = as_arguments(inputs).get("group_size", 1) if inputs else 1
    if entry.layout and entry.shape[-1] % group:
        raise ValueError(
            f"its {entry.shape[-1]} inputs are not whole groups of {group} activations"
        )


def check_model(tensors: Mapping[str, Entry], like: Template) -> None:
    """A model's folder is right in transformers, or is not written."""
    if like.config and not like.engine and any(entry.layout for entry in tensors.values()):
        for gap in engines.transformers_gaps(tensors, like):
            raise ValueError(
                f"{gap}. Or pass {option('engine', 'vllm')} to write it for vLLM alone, or use "
                "qarray's own format"
            )


def write(folder: Path, tensors: Mapping[str, Entry], like: Template) -> None:
    global_scales: dict[str, Any] = {}
    tensors = without_applied_scales(tensors)  # which are written with their weights

    def noting(name: str, lines: Parts, inputs: Any) -> dict[str, Array]:
        if lines.global_scale is not None:
            global_scales[name] = lines.global_scale[()]
        return to_tensors(name, lines, inputs)

    def report(gaps: Iterable[str]) -> None:
        for gap in gaps:
            if like.engine:
                raise ValueError(gap)
            warn(gap, UserWarning)

    if not any(entry.layout for entry in tensors.values()):
        sharding.write_folder(ENCODING, folder, tensors, like)
        return
    report(early := list(engines.vllm_gaps(tensors, like, {})))
    if not like.engine and engines.runs_activations_in_floats(tensors, like):
        report(["transformers will leave some or all of this model's activations in floats"])
    sharding.write_folder(ENCODING._replace(to_tensors=noting), folder, tensors, like)
    report(gap for gap in engines.vllm_gaps(tensors, like, global_scales) if gap not in early)
    settings = _settings(tensors, like)
    # The format stores a reciprocal, and one float32 in seven is not the reciprocal of its own.
    with np.errstate(all="ignore"):
        if exact := {name: float(s) for name, s in global_scales.items() if 1 / (1 / s) != s}:
            settings[EXACT_GLOBAL_SCALES] = exact
    sharding.write_json(folder / CONFIG, like.config | {"quantization_config": settings})


def nbytes(tensors: Mapping[str, Entry], like: Template) -> int:
    """At most: it counts every global scale as one that the config has to list."""
    settings = _settings(tensors, like)
    longest = -sys.float_info.max
    if exact := {n: longest for n, e in tensors.items() if e.layout and e.layout.scheme.two_level}:
        settings[EXACT_GLOBAL_SCALES] = exact
    config = like.config | {"quantization_config": settings}
    return sharding.folder_bytes(ENCODING, tensors, like._replace(config=config))


def _settings(tensors: Mapping[str, Entry], like: Template) -> dict[str, Any]:
    model = like.architecture
    quantized = {name: entry.layout.scheme for name, entry in tensors.items() if entry.layout}
    layers: dict[tuple[Scheme, Scheme | None], set[str]] = {}
    for name, scheme in quantized.items():
        both = scheme, scheme_of(tensors[name].activations)
        layers.setdefault(both, set()).update(_module_names(name, like))
    taken = {module for modules in layers.values() for module in modules}
    if model:
        linear = all(model.modules[n] in model.linear for n in quantized if n in model.modules)
    else:
        linear = not any("embed" in name for name in quantized)
    # Only by their class does vLLM find experts under every name that it gives them.
    by_class = linear and len(layers) == 1
    heads = sorted(module for module in taken if module.endswith("lm_head"))  # no Linear there
    groups: list[dict[str, Any]] = [
        {
            "targets": ["Linear", *heads] if by_class else sorted(modules),
            **scheme_group(scheme, inputs),
            "input_activations": inputs and as_arguments(inputs),
        }
        for (scheme, inputs), modules in layers.items()
    ]
    formats = {group["format"] for group in groups}
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(_ignored(tensors, like, taken)),
    }
    if engines.decodes_on_loading(tensors, like):
        settings["dequantize"] = True
    return settings


def _module_names(name: str, like: Template) -> set[str]:
    """vLLM looks a layer up by its name in the files, and transformers by its name once loaded."""
    stored = name.removesuffix(".weight")
    return {stored, like.architecture.modules.get(name, stored) if like.architecture else stored}


def _ignored(tensors: Mapping[str, Entry], like: Template, taken: set[str]) -> set[str]:
    """The layers that are not `taken`, under each name by which an engine may know them."""
    matrices = (name for name, entry in tensors.items() if len(entry.shape) == 2)
    ignored = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")}
    ignored = (ignored | {"lm_head"}) - taken  # a tied head has no tensor of its own
    if model := like.architecture:
        ignored |= model.linear - taken
        # The model without its head has shorter names, and may have layers that this one lacks.
        ignored |= {name.removeprefix(model.prefix) for name in ignored}
        ignored -= taken
    elif like.config.get("architectures"):
        ignored |= _endings({*ignored, *_TIED_HEADS}, taken)
    # vLLM has its own names for experts' matrices.
    stacks, packed = (
        {n.partition(".experts.")[0] for n in names if ".experts." in n}
        for names in (tensors, taken)
    )
    if stacks and not packed:
        ignored.add(r"re:.*\.experts(\..*)?$")
    else:
        ignored |= {rf"re:{re.escape(each)}\.experts(\..*)?$" for each in stacks - packed}
    return ignored


def _endings(modules: Collection[str], others: Collection[str]) -> set[str]:
    """For each module, the shortest ending that none of `others` has, as renaming spares it."""

    def endings(module: str) -> list[str]:
        parts = module.split(".")
        return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]

    used = {ending for module in others for ending in endings(module)}
    free = ([ending for ending in endings(module) if ending not in used] for module in modules)
    return {rf"re:(.*\.)?{re.escape(each[0])}$" for each in free if each}
