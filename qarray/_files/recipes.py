"""Deciding, from the headers alone, what a conversion does with each tensor."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .._array import QuantizedArray, quantize
from .._common import BFLOAT16, FLOAT16, FLOAT32, Array
from .._ops.inputs import first_where
from .._parts import Layout
from .._scheme import Scheme, scheme_name
from .entries import Entry
from .formats import engines
from .importance import fitted
from .mixes import mixed
from .selection import is_quantizable
from .templates import Template
from .writing import Writer


class Job(NamedTuple):
    """A tensor that is to be quantized."""

    values: Callable[[], Array]
    quantized: Callable[..., QuantizedArray]  # takes any Hessian
    multiplies: bool  # if not, it may be an embedding


# Runs the model in a file or a folder, and does those of the jobs that it has inputs for.
Calibrate = Callable[[Mapping[str, Job]], Mapping[str, QuantizedArray]]


class Recipe(NamedTuple):
    scheme: Scheme
    method: str = "auto"
    importance: Mapping[str, Array] | None = None
    wanted: re.Pattern[str] = re.compile("")  # only names that contain a match
    embeddings: bool = False  # and the output head
    mix: str = ""  # one of `MIXES`, which then chooses in place of `scheme`
    overrides: tuple[tuple[re.Pattern[str], Scheme], ...] = ()  # the first that matches wins


def apply_recipe(
    recipe: Recipe,
    entries: Mapping[str, Entry],
    source: Template,
    writer: Writer,
    calibrate: Calibrate | None = None,
) -> tuple[dict[str, Entry], int]:
    """The target's entries, which quantize when they are read, and how many it selects."""
    chosen = _choose(recipe, entries, source, writer)
    fresh = {name: layout for name, layout in chosen.items() if entries[name].layout != layout}
    if again := [name for name in fresh if entries[name].layout]:
        _warn(
            f"{len(again)} tensors, such as {again[0]!r}, are already quantized, so their errors "
            "add up; convert the original model if you have it"
        )
    importance = _importance(recipe, fresh)
    shared: dict[str, Callable[[], Any]] = {}
    if writer.linear_only:
        for group in engines.fused_groups([n for n in fresh if fresh[n].scheme.two_level]):
            members, own = [entries[name] for name in group], fresh[group[0]].scheme
            find = partial(_global_scale, recipe._replace(scheme=own), members)
            shared |= dict.fromkeys(group, cache(find))
    planned, jobs = dict(entries), {}
    for name, entry in entries.items():
        if name in fresh:
            its = recipe._replace(scheme=fresh[name].scheme)
            read = partial(_quantized, name, entry, its, importance.get(name), shared.get(name))
            planned[name] = Entry(entry.shape, fresh[name].dtype, read, fresh[name])
            multiplies = is_quantizable(name, entry, source, embeddings=False)
            jobs[name] = Job(partial(_values, entry), read, multiplies)
        elif entry.layout and _misfit(writer, name, entry):
            planned[name] = Entry(entry.shape, entry.dtype, partial(_values, entry))
    for name, array in (calibrate(jobs) if calibrate and jobs else {}).items():
        planned[name] = planned[name]._replace(read=partial(lambda done: done, array))
    return planned, len(chosen)


def _schemes(recipe: Recipe, entries: Mapping[str, Entry], source: Template) -> dict[str, Scheme]:
    """The selected tensors, each with the scheme that is asked for it."""
    mix = mixed(recipe.mix, entries, source.metadata) if recipe.mix else {}
    schemes = {
        name: mix.get(name, recipe.scheme)
        for name, entry in entries.items()
        if is_quantizable(name, entry, source, embeddings=recipe.embeddings or bool(mix))
        if recipe.wanted.search(name)
    }
    for pattern, scheme in reversed(recipe.overrides if schemes else ()):
        if not (names := list(filter(pattern.search, schemes))):
            raise ValueError(
                f"--override {pattern.pattern!r} matches no tensor that is converted; their names "
                f"are like {next(iter(schemes))!r}, and embeddings need --embeddings"
            )
        schemes |= dict.fromkeys(names, scheme)
    return schemes


def _choose(
    recipe: Recipe, entries: Mapping[str, Entry], source: Template, writer: Writer
) -> dict[str, Layout]:
    label, chosen, misfits = recipe.mix or scheme_name(recipe.scheme), {}, {}
    for name, scheme in _schemes(recipe, entries, source).items():
        entry = entries[name]
        if entry.dtype is None:
            raise ValueError(f"tensor {name!r}: {entry.problem}")
        dtype = entry.dtype if entry.dtype in (FLOAT16, BFLOAT16) else FLOAT32
        layout = Layout.in_rows(scheme, entry.shape, dtype)
        if misfit := _misfit(writer, name, Entry(entry.shape, dtype, entry.read, layout)):
            misfits[name] = misfit
        else:
            chosen[name] = layout
    why = next((f"{name!r}: {misfit}" for name, misfit in misfits.items()), "")
    if not chosen:
        advice = (
            "it takes the float matrices of linear layers whose names match --tensors, and "
            f"embeddings only with --embeddings; the names are like {next(iter(entries), '')!r}"
        )
        raise ValueError(f"no tensor can be converted to {label}: {why or advice}")
    if misfits:
        _warn(f"{len(misfits)} matrices are not converted to {label}, such as {why}")
    return chosen


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _misfit(writer: Writer, name: str, entry: Entry) -> str:
    try:
        writer.check_tensor(name, entry)
    except ValueError as error:
        return str(error)
    return ""


def _importance(recipe: Recipe, layouts: Mapping[str, Layout]) -> dict[str, Array]:
    if (given := recipe.importance) is None or not layouts:
        return {}
    missing = [name for name in layouts if name not in given]
    if len(missing) == len(layouts):
        raise ValueError(
            f"--importance has none of the weights: its names are like "
            f"{next(iter(given), '')!r}, but the model's are like {missing[0]!r}"
        )
    found = {
        name: fitted(name, given[name], layouts[name].shape) for name in layouts if name in given
    }
    if missing:
        _warn(
            f"--importance lacks {len(missing)} weights, such as {missing[0]!r}; "
            "their columns count equally"
        )
    return found


def _global_scale(recipe: Recipe, fused: list[Entry]) -> Any:
    """The one global scale of layers that an engine joins."""
    peaks = [_peak(_values(entry)) for entry in fused]
    # A value that is not finite is left for its own tensor to report.
    peak = max((peak for peak in peaks if peak <= float(np.finfo(FLOAT32).max)), default=0)
    return quantize([peak], recipe.scheme, method=recipe.method).global_scale or None


def _peak(values: Array) -> float:
    """The greatest magnitude, found on the bits because NumPy compares 16-bit floats slowly."""
    bits = values.view(f"u{values.itemsize}") & (1 << 8 * values.itemsize - 1) - 1
    return float(bits.max().view(values.dtype))


def _values(entry: Entry) -> Array:
    value = entry.read()
    return value.dequantize() if isinstance(value, QuantizedArray) else value


def _quantized(
    name: str,
    entry: Entry,
    recipe: Recipe,
    importance: Array | None,
    global_scale: Callable[[], Any] | None,
    hessian: Any = None,
) -> QuantizedArray:
    outer = global_scale() if global_scale else None
    values = _values(entry)
    try:
        return quantize(
            values,
            recipe.scheme,
            method=recipe.method,
            importance=importance,
            global_scale=outer,
            hessian=hessian,
        )
    except ValueError as error:
        if np.isfinite(_peak(values)):
            raise ValueError(f"tensor {name!r}: {error}") from None
    index, value = first_where(values, lambda chunk: ~np.isfinite(chunk))
    raise ValueError(
        f"tensor {name!r}: x holds {value} at index {index}; get a sound copy of the model, or "
        "leave the tensor out with --tensors"
    )
