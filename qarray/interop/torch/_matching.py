"""Matching a checkpoint's quantized tensors to a transformers model's parameters.

transformers renames tensors as it loads, and joins or splits some. Its steps are repeated here on
quantized arrays, whose structure never re-rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._array import QuantizedArray
from ..._files.entries import Entry

_STEPS = ("MergeModulelist", "Concatenate", "Chunk", "Transpose")


class Match(NamedTuple):
    """Tensors of a checkpoint that become some parameters."""

    sources: list[str]
    targets: list[str]
    read: Callable[[], list[QuantizedArray]]  # one for each target
    as_stored: bool = False  # whether it is one tensor, only renamed


def matches(model: Any, entries: Mapping[str, Entry]) -> Iterator[Match]:
    """Those in which all the tensors are quantized, and can stay so."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    steps = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    state, groups = model.state_dict(), dict[str, dict[Any, list[str]]]()
    for name in sorted(entries, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if name in state and (key not in state or entries[name].shape == state[name].shape):
            key, pattern = name, None
        groups.setdefault(key, {}).setdefault(pattern, []).append(name)

    for key, group in groups.items():
        sources = [name for names in group.values() for name in names]
        schemes = {getattr(entries[name].layout, "scheme", None) for name in sources}
        if key not in state or None in schemes or len(schemes) > 1:
            continue
        if None in group:
            yield Match(
                sources, [key], partial(_converted, [[entries[sources[0]]]], [], 1, None), True
            )
            continue
        converter = next(each for each in converters if group.keys() <= set(each.source_patterns))
        operations, names = converter.operations, converter.target_patterns
        if all(type(each).__name__ in _STEPS for each in operations) and "*" not in names[0]:
            inputs = [
                [entries[name] for name in group.get(p, [])] for p in converter.source_patterns
            ]
            targets = [key.replace(names[0], name) for name in names]
            read = partial(_converted, inputs, operations, len(targets), state[key].shape)
            yield Match(sources, targets, read)


def _converted(
    inputs: list[list[Entry]], operations: list[Any], count: int, shape: Any
) -> list[QuantizedArray]:
    """`inputs` are by source pattern. There are `count` targets, of which the first has `shape`."""
    groups: list[Any] = [[entry.read() for entry in entries] for entries in inputs if entries]
    for step in operations:
        arrays = [array for group in groups for array in group]
        match type(step).__name__:
            case "MergeModulelist":
                groups = [[np.stack(group, step.dim)] for group in groups]
            case "Concatenate":
                groups = [[np.concatenate(arrays, step.dim)]]
            case "Chunk":
                groups = [np.split(arrays[0], count, step.dim)]
            case "Transpose" if not getattr(step, "check_dims", False) or arrays[0].shape != shape:
                groups = [[array.swapaxes(step.dim0, step.dim1) for array in g] for g in groups]
    return [array for group in groups for array in group]
