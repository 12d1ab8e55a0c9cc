"""A transformers model as a folder in our own format. docs/files.md is its specification."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..._scheme.scheme import scheme_from, scheme_record
from .. import sharding
from ..entries import Activations, Calibrated, Entry
from ..templates import WEIGHTS_KEY, Template
from . import native

METHOD = "qarray"
ENCODING = sharding.Encoding(
    lambda name, layout, _: native.planned(name, layout),
    lambda name, lines, _: native.to_tensors(name, lines),
    native.describe,
)
# transformers skips a quant_method that it does not know, and then makes up the weights. But it
# refuses this as a file's name, and quotes it. The torch bridge takes it away.
GUARD = "import qarray.interop.torch before loading this model"


class Record(NamedTuple):
    """The config's `quantization_config`: what the weights do not say about their layers."""

    shared: list[list[str]]  # of a live model: the layers on each array, which the first one names
    activations: dict[str, Activations]  # by layer

    def as_json(self) -> dict[str, Any]:
        groups: dict[Activations, list[str]] = {}
        for name, scheme in self.activations.items():
            groups.setdefault(scheme, []).append(name)
        activations = [_as_group(s) | {"layers": names} for s, names in groups.items()]
        return {"quant_method": METHOD, "shared": self.shared, "activations": activations}

    @classmethod
    def read(cls, folder: Path, settings: list[Any]) -> Record:
        """Empty for another tool's folder."""
        ours = [s for s in settings if isinstance(s, dict) and s.get("quant_method") == METHOD]
        if not ours:
            return cls([], {})
        try:
            shared = [[str(name) for name in (first, *rest)] for first, *rest in ours[0]["shared"]]
            groups = [(_from_group(g), g["layers"]) for g in ours[0]["activations"]]
            return cls(shared, {str(name): scheme for scheme, names in groups for name in names})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{folder}: the quantization_config is corrupt ({error}); save the model again"
            ) from None

    def applied_to(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        return {
            name: entry._replace(activations=self.activations.get(_layer(name), entry.activations))
            for name, entry in entries.items()
        }


def _as_group(inputs: Activations) -> dict[str, Any]:
    if isinstance(inputs, Calibrated):
        return {"scheme": scheme_record(inputs.scheme), "global_scale": inputs.global_scale}
    return {"scheme": scheme_record(inputs)}


def _from_group(group: Any) -> Activations:
    scheme = scheme_from(group["scheme"])
    if "global_scale" not in group:
        return scheme
    if not (scheme.two_level and 0 < float(group["global_scale"]) < math.inf):
        raise ValueError(f"its activations cannot have the global scale {group['global_scale']}")
    return Calibrated(scheme, float(group["global_scale"]))


def _layer(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def config_for(tensors: Mapping[str, Entry], like: Template) -> dict[str, Any]:
    config = like.config
    if any(entry.layout for entry in tensors.values()):
        inputs = {_layer(name): e.activations for name, e in tensors.items() if e.activations}
        config = config | {WEIGHTS_KEY: GUARD}
        config.setdefault("quantization_config", Record([], inputs).as_json())
    return config


def write(folder: Path, tensors: Mapping[str, Entry], like: Template) -> None:
    sharding.write_folder(
        ENCODING, folder, tensors, like._replace(config=config_for(tensors, like))
    )


def nbytes(tensors: Mapping[str, Entry], like: Template) -> int:
    return sharding.folder_bytes(ENCODING, tensors, like._replace(config=config_for(tensors, like)))
