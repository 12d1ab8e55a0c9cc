"""Deciding, from the headers alone, what `qarray convert` does with each tensor."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._array import QuantizedArray
from .._array.quantizing import quantize
from .._common import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, KERNEL_DTYPES, Array
from .._files.entries import Entry
from .._files.formats import compressed_tensors_writer
from .._files.formats import gguf as gguf_format
from .._files.writing import check_tensor
from .._ops.supplied import checked_importance
from .._parts import Layout
from .._scheme import Scheme, scheme_name

_EMBEDDING = re.compile(r"embed|embd|(^|\.)(wte|lm_head)\.|^(output|shared)\.weight$")
# Matrices that engines keep in floats: routers, convolutions, positions and state-space terms.
_KEPT = re.compile(
    r"norm|conv|router|gate_inp|expert_gate\.|(^|\.)(gate|wpe)\.|pos\w*_emb|token_type|bias"
    r"|A_log|ssm_[ad]$|time_mix|lerp"
)
# Layers that vLLM joins into one matrix, with one global scale.
_FUSED = (
    re.compile(r"(.*\.)[qkv]_proj\.weight"),
    re.compile(r"(.*\.)(?:gate|up)_proj\.weight"),
    re.compile(r"(.*\.)w[13]\.weight"),
    re.compile(r"(.*\.)(?:q_a_proj|kv_a_proj_with_mqa)\.weight"),
)


class Recipe(NamedTuple):
    scheme: Scheme
    method: str
    format: str
    wanted: re.Pattern[str]
    embeddings: bool
    importance: Mapping[str, Array] | None

    def check_scheme(self) -> None:
        """Refuse a scheme that the format cannot hold in any shape."""
        if self.format == "gguf":
            gguf_format.type_name(Layout.in_rows(self.scheme, (1, 32), FLOAT32))
        elif self.format == "compressed-tensors":
            compressed_tensors_writer.scheme_group(self.scheme)

    def selects(self, name: str, entry: Entry) -> bool:
        real = entry.dtype is None or entry.dtype in (*KERNEL_DTYPES, FLOAT64)
        matrix = real and len(entry.shape) in (2, 3) and 0 not in entry.shape
        kept = _KEPT.search(name) or (_EMBEDDING.search(name) and not self.embeddings)
        return matrix and not kept and bool(self.wanted.search(name))


def plan(entries: Mapping[str, Entry], recipe: Recipe) -> tuple[dict[str, Entry], list[str]]:
    """The target's entries, which quantize when they are read, and the names in the scheme."""
    label, planned = scheme_name(recipe.scheme), dict(entries)
    chosen: dict[str, Layout] = {}
    misfits: dict[str, str] = {}
    for name, entry in entries.items():
        if not recipe.selects(name, entry):
            continue
        if entry.dtype is None:
            raise ValueError(f"tensor {name!r}: {entry.problem}")
        dtype = entry.dtype if entry.dtype in (FLOAT16, BFLOAT16) else FLOAT32
        layout = Layout.in_rows(recipe.scheme, entry.shape, dtype)
        if misfit := _misfit(recipe, name, Entry(entry.shape, dtype, entry.read, layout)):
            misfits[name] = misfit
        else:
            chosen[name] = layout
    why = next((f"{name!r}: {misfit}" for name, misfit in misfits.items()), "")
    if not chosen:
        advice = (
            "it takes float matrices whose names match --tensors, and embeddings only with "
            f"--embeddings; the names are like {next(iter(entries), '')!r}"
        )
        raise ValueError(f"no tensor can be converted to {label}: {why or advice}")
    if misfits:
        _warn(f"{len(misfits)} matrices are not converted to {label}, such as {why}")

    fresh = {name: layout for name, layout in chosen.items() if entries[name].layout != layout}
    if again := [name for name in fresh if entries[name].layout]:
        _warn(
            f"{len(again)} tensors, such as {again[0]!r}, are already quantized, so their errors "
            "add up; convert the original model if you have it"
        )
    _check_importance(recipe, fresh)
    shared = _shared_scales(entries, fresh, recipe)
    for name, entry in entries.items():
        if name in fresh:
            read = partial(_quantized, name, entry, recipe, shared.get(name))
            planned[name] = Entry(entry.shape, fresh[name].dtype, read, fresh[name])
        elif entry.layout and _misfit(recipe, name, entry):
            planned[name] = Entry(entry.shape, entry.dtype, partial(_values, entry))
    return planned, list(chosen)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _misfit(recipe: Recipe, name: str, entry: Entry) -> str:
    try:
        check_tensor(recipe.format, name, entry)
    except ValueError as error:
        return str(error)
    return ""


def _check_importance(recipe: Recipe, layouts: Mapping[str, Layout]) -> None:
    if recipe.importance is None or not layouts:
        return
    missing = [name for name in layouts if name not in recipe.importance]
    if len(missing) == len(layouts):
        raise ValueError(
            f"--importance has none of the weights: its names are like "
            f"{next(iter(recipe.importance), '')!r}, but the model's are like {missing[0]!r}"
        )
    for name in layouts.keys() - missing:
        vector, columns = recipe.importance[name], layouts[name].shape[-1]
        try:
            if len(vector) != columns:
                raise ValueError(f"it has {len(vector)} weights for {columns} input columns")
            checked_importance(vector, (columns,))
        except ValueError as error:
            raise ValueError(f"--importance for {name!r}: {error}") from None
    if missing:
        _warn(
            f"--importance lacks {len(missing)} weights, such as {missing[0]!r}; "
            "their columns count equally"
        )


def _shared_scales(
    entries: Mapping[str, Entry], layouts: Mapping[str, Layout], recipe: Recipe
) -> dict[str, Callable[[], Any]]:
    """For each layer that an engine fuses with others, a function for their one global scale."""
    groups: dict[Any, list[str]] = {}
    if recipe.scheme.two_level and recipe.format == "compressed-tensors":
        for name in layouts:
            for pattern in _FUSED:
                if match := pattern.fullmatch(name):
                    groups.setdefault((pattern, match[1]), []).append(name)

    def global_scale(names: list[str]) -> Any:
        peaks = [_peak(_values(entries[name])) for name in names]
        # A value that is not finite is left for its own tensor to report.
        peak = max(filter(np.isfinite, peaks), default=0)
        return quantize([peak], recipe.scheme, method=recipe.method).global_scale or None

    shared: dict[str, Callable[[], Any]] = {}
    for names in groups.values():
        shared |= dict.fromkeys(names, cache(partial(global_scale, names)))
    return shared


def _peak(values: Array) -> float:
    """The greatest magnitude, found on the bits because NumPy compares 16-bit floats slowly."""
    bits = values.view(f"u{values.itemsize}") & (1 << 8 * values.itemsize - 1) - 1
    return float(bits.max().view(values.dtype))


def _values(entry: Entry) -> Array:
    value = entry.read()
    return value.dequantize() if isinstance(value, QuantizedArray) else value


def _quantized(
    name: str, entry: Entry, recipe: Recipe, global_scale: Callable[[], Any] | None
) -> QuantizedArray:
    outer = global_scale() if global_scale else None
    values, importance = _values(entry), (recipe.importance or {}).get(name)
    try:
        return quantize(
            values, recipe.scheme, method=recipe.method, importance=importance, global_scale=outer
        )
    except ValueError as error:
        reason = str(error).partition("; replace it")[0]  # the rest is advice for Python callers
        raise ValueError(f"tensor {name!r}: {reason}") from None
