"""Our own format: quantized arrays as safetensors tensors. docs/files.md is its specification."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ... import backends
from ..._array import QuantizedArray
from ..._common import KERNEL_DTYPES, Array
from ..._ops.inputs import is_torch_tensor, real_array
from ..._ops.matmul import Quantized
from ..._parts import Layout
from ..._scheme import Scheme
from ..containers.raw import RawFile, is_shape
from ..containers.safetensors import DTYPES
from ..containers.text import parse_json
from ..entries import Entry, checked_lines, layout_of, reader

KEY, VERSION = "qarray", 1
_SCHEME_FIELDS = ("element", "block", "scale", "two_level", "affine")
_DECODED_TYPES = {dtype.name: dtype for dtype in KERNEL_DTYPES}


def entries_of(arrays: Mapping[str, Any]) -> dict[str, Entry]:
    """Arrays in memory as the entries that a writer takes."""

    def entry(name: str, value: Any) -> Entry:
        if not isinstance(name, str):
            raise TypeError(f"each name in arrays must be a string, not {name!r}")
        if isinstance(value, QuantizedArray):
            return Entry(value.shape, value.dtype, lambda: value, layout_of(value))
        array = _plain(name, value)
        return Entry(array.shape, array.dtype, lambda: array)

    return {name: entry(name, value) for name, value in arrays.items()}


def describe(layouts: Mapping[str, Layout | None]) -> dict[str, str]:
    """The metadata of a file of these arrays, where None is a plain one."""
    records = {name: layout and _record(layout) for name, layout in layouts.items()}
    return {KEY: json.dumps({"version": VERSION, "arrays": records})}


def _record(layout: Layout) -> dict[str, Any]:
    return {
        "scheme": {field: getattr(layout.scheme, field) for field in _SCHEME_FIELDS},
        "shape": layout.shape,
        "axis": layout.axis,
        "block_shape": layout.block_shape,
        "dtype": layout.dtype.name,
    }


def flatten(entries: Mapping[str, Entry]) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and metadata of a safetensors file that holds them all."""
    tensors: dict[str, Array] = {}
    for name, entry in entries.items():
        for key, piece in to_tensors(name, entry).items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"the name {key!r} is taken in this file; rename {name!r}")
            # The safetensors library writes an array's memory, whatever its strides are.
            tensors[key] = np.asarray(piece, order="C")
    return tensors, describe({name: entry.layout for name, entry in entries.items()})


def to_tensors(name: str, entry: Entry) -> dict[str, Array]:
    if entry.layout is None:
        return {name: entry.read()}
    lines = checked_lines(name, entry.read())
    return {f"{name}:{field}": getattr(lines, field) for field in entry.layout.pieces()}


def _plain(name: str, value: Any) -> Array:
    argument = f"arrays[{name!r}]"
    if isinstance(value, Quantized):
        raise TypeError(f"{argument} is preshuffled for this machine; save its unshuffle()")
    if backends.is_device_array(value):
        value = backends.for_array(value).to_host(value)
    elif is_torch_tensor(value) or isinstance(value, np.ma.MaskedArray):
        value = real_array(value, argument)
    array = np.asarray(value)
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    if dtype not in DTYPES.values() or not is_shape(array.shape):
        raise TypeError(
            f"{argument} is {array.dtype} of rank {array.ndim}, which the file cannot hold; "
            f"use one of {', '.join(known.name for known in DTYPES.values())}"
        )
    return array.astype(dtype, copy=False)


def assemble(file: RawFile, stored: dict[str, Entry], description: str) -> dict[str, Entry]:
    """The arrays that `description` makes of the stored tensors, with every size checked."""
    header = parse_json(description, f"{file.path}: the qarray metadata")
    version, records = header.get("version"), header.get("arrays")
    if type(version) is int and version > VERSION:
        raise file.error(f"it is version {version}, but this reads up to {VERSION}; upgrade qarray")
    if type(version) is not int or version < 1 or not isinstance(records, dict):
        raise file.error("the qarray metadata lacks a version or its arrays; the file is corrupt")
    unclaimed, entries = dict(stored), {}

    def claim(key: str, name: str) -> Entry:
        if key not in unclaimed:
            raise file.error(f"its data, {key!r}, is missing; the file is corrupt", name)
        return unclaimed.pop(key)

    for name, record in records.items():
        if record is None:
            entries[name] = claim(name, name)
            continue
        try:
            layout = _parse(record)
        except (TypeError, ValueError) as error:
            raise file.error(f"its description is corrupt: {error}", name) from None
        pieces = {}
        for piece, (shape, dtype) in layout.pieces().items():
            found = pieces[piece] = claim(f"{name}:{piece}", name)
            if found.dtype is None or (found.shape, found.dtype) != (shape, dtype):
                problem = f"{piece} is {found.dtype} {found.shape}, but expected {dtype} {shape}"
                raise file.error(f"{problem}; the file is corrupt", name)
        read = reader(file.path, name, layout, partial(_read_each, pieces))
        entries[name] = Entry(layout.shape, layout.dtype, read, layout, KEY, layout.nbytes)
    for key in unclaimed:
        raise file.error("the qarray metadata does not list it; the file is corrupt", key)
    return entries


def _parse(record: Any) -> Layout:
    match record:
        case {
            "scheme": dict(fields),
            "shape": shape,
            "axis": axis,
            "block_shape": list(block),
            "dtype": str(dtype),
        } if is_shape(shape) and fields.keys() == set(_SCHEME_FIELDS):
            if type(axis) is not int or not 0 <= axis < max(len(shape), 1):
                raise ValueError(f"axis {axis!r} is not an axis of shape {shape}")
            if len(block) != len(shape) or not all(type(n) is int and 0 < n < 2**63 for n in block):
                raise ValueError(f"block_shape {reprlib.repr(block)} does not suit shape {shape}")
            if dtype not in _DECODED_TYPES:
                raise ValueError(f"dtype {dtype!r} is not one that an array decodes to")
            scheme = Scheme(**fields)
            return Layout(scheme, tuple(shape), axis, tuple(block), _DECODED_TYPES[dtype])
    raise ValueError(f"a field is missing or of the wrong type in {reprlib.repr(record)}")


def _read_each(pieces: dict[str, Entry]) -> dict[str, Array]:
    return {field: entry.read() for field, entry in pieces.items()}
