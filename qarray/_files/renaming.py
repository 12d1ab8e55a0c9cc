"""Where transformers puts a checkpoint's tensors: it renames them as it loads, and joins some."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .entries import Entry


class Renamed(NamedTuple):
    key: str  # of the first parameter that it becomes part of
    converter: Any = None  # which joins, splits or turns it; None if it is only renamed
    pattern: str = ""  # the one of the converter's that it matches


def _steps(model: Any, kind: str) -> list[Any]:
    from transformers import conversion_mapping, core_model_loading

    steps = conversion_mapping.get_model_conversion_mapping(model)
    return [step for step in steps if isinstance(step, getattr(core_model_loading, kind))]


def converters_of(model: Any) -> list[Any]:
    return _steps(model, "WeightConverter")


def renamed(model: Any, tensors: Mapping[str, Entry], state: dict[str, Any]) -> dict[str, Renamed]:
    """For each tensor, with experts in their order. `state` is the model's state dict."""
    from transformers import core_model_loading as loading

    renamings, converters = _steps(model, "WeightRenaming"), converters_of(model)
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, prefix = {}, model.base_model_prefix
    for name in sorted(tensors, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if name in state and (key not in state or tensors[name].shape == state[name].shape):
            key, pattern = name, None
        found[name] = Renamed(key, by_pattern[pattern], pattern) if pattern else Renamed(key)
    return found
