"""Matching a checkpoint's tensors to the layers of a transformers model that has no weights yet.

transformers joins, splits and turns some tensors as it loads. Its steps are repeated here on
quantized arrays, whose structure never re-rounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._array.rotated import unwrapped, wrapped
from .._common import FLOAT32
from .._files.entries import Entry
from .._files.renaming import renamed
from .._files.templates import Template
from . import modules
from .survey import (
    Weight,
    by_names,
    is_float_matrix,
    of_tensor,
    swapped,
    values_of,
    with_fused_groups,
)

ORDER = ".input_order"
_STEPS = ("MergeModulelist", "Concatenate", "Chunk", "Transpose")
# These tools store GPT-2's Conv1D as the Linear layer that replaces it.
_BY_OUTPUTS = ("GPTQ", "AWQ", "bitsandbytes", "auto-round")


class Route(NamedTuple):
    """Tensors of a checkpoint that become some parameters."""

    inputs: list[list[str]]  # by transformers' pattern; several under one are a stack's experts
    targets: list[str]
    steps: list[Any]  # none if one tensor is only renamed

    @property
    def sources(self) -> list[str]:
        return [name for names in self.inputs for name in names]

    @property
    def turns(self) -> bool:
        return sum(type(step).__name__ == "Transpose" for step in self.steps) % 2 == 1

    def read(self, entries: Mapping[str, Entry], decoded: bool = False) -> list[Any]:
        """An array for each target. Unless they are `decoded`, all are rotated or none is."""
        rotated = not decoded and entries[self.sources[0]].rotated
        groups: list[Any] = [[_read(entries[n], decoded) for n in names] for names in self.inputs]
        for step in self.steps:
            arrays = [array for group in groups for array in group]
            match type(step).__name__:
                case "MergeModulelist":
                    groups = [[np.stack(group, step.dim)] for group in groups]
                case "Concatenate":
                    groups = [[np.concatenate(arrays, step.dim)]]
                case "Chunk":
                    groups = [np.split(arrays[0], len(self.targets), step.dim)]
                case "Transpose":
                    groups = [[array.swapaxes(step.dim0, step.dim1) for array in g] for g in groups]
        return [wrapped(array, rotated) for group in groups for array in group]


def _read(entry: Entry, decoded: bool) -> Any:
    if not (decoded and entry.layout):
        return unwrapped(entry.read())[0]
    if entry.regrouped:  # as it is, it has a scale for each value
        order, smaller = entry.regrouped
        return _read(smaller, decoded)[..., np.argsort(order)]
    return entry.read().dequantize(dtype=FLOAT32)


def with_inputs_in_order(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Join each act-order weight that `save_model` wrote with the order of its columns."""
    found = {name: entry for name, entry in entries.items() if not name.endswith(ORDER)}
    for key in entries.keys() - found.keys():
        name = modules.weight_name(key.removesuffix(ORDER))
        found[name] = found[name]._replace(regrouped=(entries[key].read(), found[name]))
    return found


def routes(model: Any, entries: Mapping[str, Entry]) -> Iterator[Route]:
    """Those that end in the model, by steps that a quantized array can take."""
    state, groups = model.state_dict(), dict[str, dict[str, list[str]]]()
    places = renamed(model, entries, state)
    for name, (key, _, pattern) in places.items():
        if key in state:
            groups.setdefault(key, {}).setdefault(pattern, []).append(name)
    for key, group in groups.items():
        if "" in group:
            yield Route([group[""][:1]], [key], [])
            continue
        first = next(iter(group.values()))[0]
        converter, fits = places[first].converter, entries[first].shape == state[key].shape
        names = converter.target_patterns
        steps = [s for s in converter.operations if not (fits and getattr(s, "check_dims", False))]
        if all(type(step).__name__ in _STEPS for step in steps) and "*" not in names[0]:
            inputs = [group[pattern] for pattern in converter.source_patterns if pattern in group]
            yield Route(inputs, [key.replace(names[0], name) for name in names], steps)


def as_transformers_stores(model: Any, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Undo what other tools do to a model's tensors besides quantizing them."""
    entries, layers = dict(entries), modules.float_layers(model)
    turned = {layer.key(name) for name, layer in layers.items() if layer.is_transposed}
    for route in routes(model, entries) if turned else ():
        entry = entries[name := route.sources[0]]
        if route.targets[0] in turned and entry.stored_as.startswith(_BY_OUTPUTS) and entry.layout:
            entries[name] = entry._replace(
                shape=swapped(entry.shape),
                read=partial(lambda read: read().T, entry.read),
                layout=entry.layout.transpose((1, 0)).with_true_block(),
            )
    # MLX stacks the experts of each projection, under a name of its own.
    for down in [name for name in entries if name.endswith(".switch_mlp.down_proj.weight")]:
        prefix = down.removesuffix("switch_mlp.down_proj.weight")
        halves = [down.replace("down_proj", half) for half in ("gate_proj", "up_proj")]
        if not turned and all(half in entries for half in halves):
            entries[f"{prefix}experts.down_proj"] = entries.pop(down)
            entries[f"{prefix}experts.gate_up_proj"] = side_by_side(*map(entries.pop, halves))
    return entries


def side_by_side(gate: Entry, up: Entry) -> Entry:
    """Two stacks of experts as one. It is decoded if no one scheme holds both."""
    shape = gate.shape[0], gate.shape[1] + up.shape[1], *gate.shape[2:]
    if getattr(gate.layout, "scheme", None) != getattr(up.layout, "scheme", None):
        return Entry(
            shape, FLOAT32, lambda: np.concatenate([_read(e, True) for e in (gate, up)], 1)
        )
    layout = gate.layout and gate.layout._replace(shape=shape)
    return gate._replace(
        shape=shape, layout=layout, read=lambda: np.concatenate([gate.read(), up.read()], 1)
    )


def survey(model: Any, entries: Mapping[str, Entry], source: Template) -> list[Weight]:
    """Each tensor has the role and axes of the layer that it becomes, or else goes by its name."""
    layers = modules.float_layers(model)
    every = list(routes(model, entries))
    alone = {route.targets[0]: entries[route.sources[0]] for route in every if not route.steps}
    vectors = {key: partial(values_of, e) for key, e in alone.items() if len(e.shape) == 1}
    live = {layers[w.name].key(w.name): w for w in modules.survey(model, layers, vectors)}
    found, unknown = {}, dict(entries)
    for route in every:
        targets = [live.get(key) for key in route.targets]
        for names in route.inputs:
            for place, name in enumerate(names):
                entry, layer = unknown.pop(name), targets[0]
                if layer is None or None in targets or not is_float_matrix(entry):
                    continue
                expert = place if len(entry.shape) < len(layer.shape) else None
                weight = of_tensor(name, entry, layer.role, layer.transposed != route.turns)
                found[name] = weight._replace(
                    keys=tuple(dict.fromkeys([name, *layer.keys])),
                    fused=layer.fused,
                    joined=(layer.name, place) if len(route.inputs) > 1 else None,
                    pieces=len(targets),
                    expert=expert,
                    norm=layer.norm,
                )
    found |= {weight.name: weight for weight in with_fused_groups(by_names(unknown, source))}
    return [found[name] for name in entries if name in found]
