"""Giving a transformers model the quantized weights of a checkpoint, a layer at a time."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._files.entries import Entry
from ..._files.formats.activations import widest
from ..._files.formats.native_folder import Record
from ..._models.checkpoints import ORDER, Route, as_transformers_stores, routes
from ..._models.modules import Layer, float_layers, weight_name
from ..._models.skeletons import stand_in
from ._replacing import Replacement, replace_layers, replacements_for


class Installer:
    """`skeleton` is the model without weights. The floats are left to transformers."""

    def __init__(
        self, folder: Path, skeleton: Any, stored: Mapping[str, Entry], record: Record
    ) -> None:
        for entry in stored.values():
            if entry.problem:
                entry.read()  # which raises the reason
        orders = {key for key in stored if record.shared and key.endswith(ORDER)}
        self._orders = {weight_name(key.removesuffix(ORDER)): stored[key] for key in orders}
        entries = record.applied_to({k: entry for k, entry in stored.items() if k not in orders})
        self._folder, self._entries = folder, as_transformers_stores(skeleton, entries)
        self._keys = {name: layer.key(name) for name, layer in float_layers(skeleton).items()}
        self._routes = list(filter(self._stays_quantized, routes(skeleton, self._entries)))
        self._targets = {target for route in self._routes for target in route.targets}
        taken = {name for route in self._routes for name in route.sources}
        self.rest = {name: entry for name, entry in self._entries.items() if name not in taken}

        def own(name: str) -> str:
            """The model may lack the head of the one that was saved, or have another."""
            prefix = f"{skeleton.base_model_prefix}."
            spellings = name, name.removeprefix(prefix), prefix + name
            return next((each for each in spellings if each in self._keys), "")

        self._activations = {own(name): scheme for name, scheme in record.activations.items()}
        names = {key: name for name, key in self._keys.items()}
        ties = [
            [names.get(key, "") for key in pair] for pair in skeleton.all_tied_weights_keys.items()
        ]
        self._users = {names[key]: [names[key]] for key in self._targets}
        for group in *(list(map(own, each)) for each in record.shared), *ties:
            self._share([name for name in group if name])

    def _stays_quantized(self, route: Route) -> bool:
        entries = [self._entries[name] for name in route.sources]
        kinds = {entry.layout and (entry.layout.scheme, entry.rotated) for entry in entries}
        known = all(target in self._keys.values() for target in route.targets)
        return known and len(kinds) == 1 and None not in kinds

    def _share(self, tied: list[str]) -> None:
        """Those of these layers that have no tensor of their own take another's."""
        served = {name for users in self._users.values() for name in users}
        for users in self._users.values():
            if set(users) & set(tied):
                users += [name for name in tied if name not in served | self._floats()]
                return

    def _floats(self) -> set[str]:
        return {name for name, key in self._keys.items() if key in self.rest}

    def stand_ins(self, model: Any, dtype: torch.dtype, device: Any) -> dict[str, torch.Tensor]:
        """For each parameter that `install` replaces, one of its type that takes no memory."""
        wide, found = model._get_dtype_plan(dtype), {}
        for key in (self._keys[name] for users in self._users.values() for name in users):
            own = torch.float32 if any(name in key for name in wide) else dtype
            found[key] = stand_in(model.get_parameter(key).shape, own, device)
        return found

    def install(self, model: Any) -> None:
        layers, names = float_layers(model), {key: name for name, key in self._keys.items()}
        found: dict[str, Replacement] = {}
        for route in self._routes:
            groups = [{n: layers[n] for n in self._users[names[key]]} for key in route.targets]
            found |= self._replacements(route, groups)
        replace_layers(model, found)

    def _replacements(self, route: Route, groups: list[dict[str, Layer]]) -> dict[str, Replacement]:
        source, kinds = route.sources[0], [each.kind for tied in groups for each in tied.values()]
        entry, order, found = self._entries[source], None, dict[str, Replacement]()
        if entry.regrouped and not route.steps and kinds == ["linear"]:
            order, arrays = entry.regrouped[0], [entry.regrouped[1].read()]
        else:
            order = self._orders[source].read() if source in self._orders else None
            pairs = zip(groups, route.read(self._entries), strict=True)
            arrays = [a.mT if next(iter(tied.values())).is_transposed else a for tied, a in pairs]
        for tied, array in zip(groups, arrays, strict=True):
            name, layer = next(iter(tied.items()))
            if array.shape != layer.matrix.shape:
                raise ValueError(
                    f"{self._folder}: tensor {source!r} gives weights of shape {array.shape}, but "
                    f"{name!r} needs {tuple(layer.matrix.shape)}; use the model's own config.json"
                )
            columns = np.arange(array.shape[-1] * (layer.kind == "linear"))
            if order is not None and not np.array_equal(np.sort(order), columns):
                raise ValueError(
                    f"{self._folder}: tensor {source!r} has a column order that is not one of its "
                    "columns; the file is corrupt"
                )
            found |= replacements_for(tied, array, None)
        inputs = widest(self._entries[name].activations for name in route.sources)
        return {
            name: each._replace(activations=self._activations.get(name, inputs), order=order)
            for name, each in found.items()
        }
