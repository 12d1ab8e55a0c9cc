"""`load_model`: a quantized checkpoint as a transformers model on our layers.

transformers loads the floats, beside a stand-in with no memory for each quantized weight. Those
are then replaced, a layer at a time.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._array.torch_tensors import as_tensor
from ..._common import Array, warn
from ..._files.architectures import building, quietly
from ..._files.entries import Entry
from ..._files.formats.engines import ACTIVATION_SCALE
from ..._files.locating import locate
from ..._files.reading import as_path, load
from ..._files.templates import refuse_transforms, template_of
from ..._float_mode import keeps_subnormals
from ..._text import optional_module
from ._layers import Layer, float_layers, weight_name
from ._linear import ReorderedLinear
from ._matching import Match, matches
from ._replacing import replace_layers, replacements_for
from ._saving import Record

_ORDER = ".input_order"
# These tools store GPT-2's Conv1D as the Linear layer that replaces it.
_BY_OUTPUTS = ("GPTQ", "AWQ", "bitsandbytes", "auto-round")


@keeps_subnormals
def load_model(source: str | os.PathLike[str]) -> torch.nn.Module:
    """A transformers model on the CPU, in evaluation mode, whose quantized weights stay so.

    No float copy of them is made, and no code from `source` is run. The other weights have the
    config's dtype, or the one that `save_model` found.

    Parameters
    ----------
    source
        A folder or a Hugging Face name. It may come from `save_model` or ``qarray convert``, or be
        any that `qarray.load` reads, such as GPTQ, AWQ, bitsandbytes or compressed-tensors. Another
        tool's quantization of activations is not applied.

    Raises
    ------
    ValueError
        If a weight is missing or cannot be read, or transformers does not know the model.
    """
    optional_module("transformers", "torch", "load_model")
    folder = locate(source) if isinstance(source, str) else as_path(source, "source")
    template = template_of(folder)
    if not template.config:
        raise ValueError(f"{folder} has no config.json; pass the folder of a transformers model")
    try:
        with building(template.config) as skeleton:
            layers = float_layers(skeleton)
    except LookupError as error:
        raise ValueError(f"{folder} cannot be loaded: {error}") from error
    record = Record.read(folder, template.settings, layers)

    with load(folder) as tensors:
        loader = _Loader(folder, skeleton, tensors._entries, record)
        refuse_transforms(folder, template, loader.entries)
        model = loader.with_stand_ins()
        loader.install(model)
    if (folder / "generation_config.json").is_file() and model.can_generate():
        with quietly():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    return model.eval()


class _Loader:
    def __init__(
        self, folder: Path, skeleton: Any, stored: Mapping[str, Entry], record: Record
    ) -> None:
        self._folder, self._skeleton, self._record = folder, skeleton, record
        for entry in stored.values():
            if entry.problem:
                entry.read()  # which raises the reason
        orders = {key for key in stored if record.shared and key.endswith(_ORDER)}
        self._orders = {weight_name(key.removesuffix(_ORDER)): stored[key] for key in orders}
        self.entries = {key: entry for key, entry in stored.items() if key not in orders}
        self._keys = {name: layer.key(name) for name, layer in float_layers(skeleton).items()}
        keys = set(self._keys.values())
        self._matches = [m for m in matches(skeleton, self.entries) if keys >= set(m.targets)]
        self._targets = {target for match in self._matches for target in match.targets}

    def with_stand_ins(self) -> Any:
        skeleton, taken = self._skeleton, {name for m in self._matches for name in m.sources}
        rest = {name: entry for name, entry in self.entries.items() if name not in taken}
        config, shapes, tied = (
            skeleton.config,
            skeleton.state_dict(),
            skeleton.all_tied_weights_keys,
        )
        dtype = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
        state = {name: _dense(entry) for name, entry in rest.items()}
        shared = [[self._keys[name] for name in names] for names in self._record.shared]
        keys = self._targets.union(*(each for each in shared if each[0] in self._targets))
        for key in keys:
            if tied.get(key) not in keys:  # or transformers would compare the two, value by value
                state[key] = torch.full((), torch.nan, dtype=dtype).expand(shapes[key].shape)

        # Other kinds of attention than these two may be kernels that would be downloaded.
        fused = all(getattr(each, "_supports_sdpa", True) for each in skeleton.modules())
        with quietly():
            model, report = type(skeleton).from_pretrained(
                None, config=config, state_dict=state, dtype=dtype, output_loading_info=True,
                attn_implementation="sdpa" if fused else "eager", ignore_mismatched_sizes=True,
            )  # fmt: skip
        if self._record.shared:  # transformers gives all one dtype, but a saved model may mix them
            for key, tensor in model.state_dict(keep_vars=True).items():
                if key in rest and state[key].shape == tensor.shape:
                    tensor.data = state[key]
        # GPTQ's tools store a bias of zeros for a layer that has none.
        unused = {key for key in report["unexpected_keys"] if key not in state or state[key].any()}
        lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        self._report(lacking, unused, {name for name, entry in rest.items() if entry.layout})
        return model

    def _report(self, lacking: set[str], unused: set[str], decoded: set[str]) -> None:
        def some(names: set[str]) -> str:
            return f"{min(names)!r}" + f" and {len(names) - 1} more" * (len(names) > 1)

        folder, kind = self._folder, type(self._skeleton).__name__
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

    def install(self, model: Any) -> None:
        layers, names = float_layers(model), {key: name for name, key in self._keys.items()}
        users: dict[int, list[str]] = {}
        for name, layer in layers.items():
            users.setdefault(id(layer.parameter), []).append(name)
        tied = {name: group for group in users.values() for name in group}
        tied |= {name: group for group in self._record.shared for name in group}

        def sharing(key: str) -> dict[str, Layer]:
            """The layer, and those tied to it that have no tensor of their own."""
            others = [name for name in tied[names[key]] if self._keys[name] not in self._targets]
            return {name: layers[name] for name in (names[key], *others)}

        modules: dict[str, torch.nn.Module] = {}
        for match in self._matches:
            modules |= self._modules(match, [*map(sharing, match.targets)])
        replace_layers(model, modules)

    def _modules(self, match: Match, groups: list[dict[str, Layer]]) -> dict[str, torch.nn.Module]:
        source, kinds = match.sources[0], [each.kind for tied in groups for each in tied.values()]
        entry, order, modules = self.entries[source], None, dict[str, Any]()
        if entry.regrouped and match.as_stored and kinds == ["linear"]:
            order, arrays = entry.regrouped[0], [entry.regrouped[1].read()]
        else:
            arrays = match.read()
            order = self._orders[source].read() if source in self._orders else None
        for tied, array in zip(groups, arrays, strict=True):
            name, layer = next(iter(tied.items()))
            by_outputs = layer.kind == "linear" and entry.stored_as.startswith(_BY_OUTPUTS)
            array = array.mT if layer.is_transposed and not by_outputs else array
            if array.shape != layer.matrix.shape:
                raise ValueError(
                    f"{self._folder}: tensor {source!r} gives weights of shape {array.shape}, but "
                    f"{name!r} needs {tuple(layer.matrix.shape)}; use the model's own config.json"
                )
            modules |= replacements_for(tied, array, None)
        for name, module in modules.items():
            module._hold(module._weights, self._record.activations.get(name))
            if order is not None:
                self._reorder(source, module, order)
        return modules

    def _reorder(self, source: str, layer: Any, order: Array) -> None:
        if not np.array_equal(np.sort(order), np.arange(getattr(layer, "in_features", 0))):
            raise ValueError(
                f"{self._folder}: tensor {source!r} has a column order that is not one of its "
                "columns; the file is corrupt"
            )
        layer.__class__ = ReorderedLinear
        layer.register_buffer("input_order", torch.from_numpy(order.astype(np.int64)))


def _dense(entry: Entry) -> torch.Tensor:
    values = entry.read().dequantize() if entry.layout else entry.read()
    if values.itemsize == 1 and values.dtype.kind not in "iub":  # FP8 with no scale
        values = values.astype(np.float32)
    return as_tensor(values, torch.empty(0))
