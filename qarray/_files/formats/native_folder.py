"""A transformers model as a folder in our own format. docs/files.md is its specification."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..._scheme import Scheme
from ..._scheme.scheme import scheme_from, scheme_record
from .. import sharding
from ..entries import Entry
from ..templates import WEIGHTS_KEY, Template
from . import native

METHOD = "qarray"
ENCODING = sharding.Encoding(native.planned, native.to_tensors, native.describe)
# transformers skips a quant_method that it does not know, and then makes up the weights. But it
# refuses this as a file's name, and quotes it. The torch bridge takes it away.
GUARD = "import qarray.interop.torch before loading this model"


class Record(NamedTuple):
    """The config's `quantization_config`: what the weights do not say about their layers."""

    shared: list[list[str]]  # of a live model: the layers on each array, which the first one names
    activations: dict[str, Scheme]  # by layer

    def as_json(self) -> dict[str, Any]:
        groups: dict[Scheme, list[str]] = {}
        for name, scheme in self.activations.items():
            groups.setdefault(scheme, []).append(name)
        activations = [{"scheme": scheme_record(s), "layers": names} for s, names in groups.items()]
        return {"quant_method": METHOD, "shared": self.shared, "activations": activations}

    @classmethod
    def read(cls, folder: Path, settings: list[Any]) -> Record:
        """Empty for another tool's folder."""
        ours = [s for s in settings if isinstance(s, dict) and s.get("quant_method") == METHOD]
        if not ours:
            return cls([], {})
        try:
            shared = [[str(name) for name in (first, *rest)] for first, *rest in ours[0]["shared"]]
            groups = [(scheme_from(g["scheme"]), g["layers"]) for g in ours[0]["activations"]]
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


def _layer(tensor: str) -> str:
    return tensor.removesuffix(".weight")


def write(folder: Path, tensors: Mapping[str, Entry], like: Template) -> None:
    config = like.config
    if any(entry.layout for entry in tensors.values()):
        inputs = {_layer(name): e.activations for name, e in tensors.items() if e.activations}
        config = config | {WEIGHTS_KEY: GUARD}
        config.setdefault("quantization_config", Record([], inputs).as_json())
    sharding.write_folder(ENCODING, folder, tensors, like._replace(config=config))
