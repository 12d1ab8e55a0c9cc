"""Our own format: quantized arrays as safetensors tensors. docs/files.md is its specification."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._common import KERNEL_DTYPES, Array, Shape
from ..._parts import Layout, Parts, Pieces
from ..._scheme import Scheme
from ..._scheme.blocks import nests
from ..._scheme.scheme import stored_fields
from ..containers.raw import RawFile, is_shape
from ..containers.text import parse_json
from ..entries import Entry, reader

KEY, VERSION = "qarray", 2
_DECODED_TYPES = {dtype.name: dtype for dtype in KERNEL_DTYPES}


def describe(tensors: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata of a file of these tensors."""
    records = {name: e.layout and _record(e.layout) for name, e in tensors.items()}
    return {KEY: json.dumps({"version": VERSION, "arrays": records})}


def _record(layout: Layout) -> dict[str, Any]:
    record = {
        "scheme": {field: getattr(layout.scheme, field) for field in stored_fields(VERSION)},
        "shape": layout.shape,
        "axis": layout.axis,
        "block_shape": layout.block_shape,
        "dtype": layout.dtype.name,
    }
    if layout.global_shape is not None:
        record["global_block_shape"] = layout.global_shape
    return record


def planned(name: str, layout: Layout) -> Pieces:
    return {f"{name}:{field}": piece for field, piece in layout.pieces().items()}


def to_tensors(name: str, lines: Parts) -> dict[str, Array]:
    return {f"{name}:{field}": getattr(lines, field) for field in lines.layout.pieces()}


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
            layout = _parse(record, version)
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


def _parse(record: Any, version: int) -> Layout:
    match record:
        case {
            "scheme": dict(fields),
            "shape": shape,
            "axis": axis,
            "block_shape": block,
            "dtype": str(dtype),
        } if is_shape(shape) and fields.keys() == set(stored_fields(version)):
            if type(axis) is not int or not 0 <= axis < max(len(shape), 1):
                raise ValueError(f"axis {axis!r} is not an axis of shape {shape}")
            if dtype not in _DECODED_TYPES:
                raise ValueError(f"dtype {dtype!r} is not one that an array decodes to")
            scheme, inner = Scheme(**fields), _edges("block_shape", block, shape)
            outer = None
            if scheme.global_block is not None or "global_block_shape" in record:
                outer = _edges("global_block_shape", record.get("global_block_shape"), shape)
                if scheme.global_block is None or not nests(shape, inner, outer):
                    raise ValueError(f"global_block_shape {outer} does not suit its blocks")
            return Layout(scheme, tuple(shape), axis, inner, _DECODED_TYPES[dtype], outer)
    raise ValueError(f"a field is missing or of the wrong type in {reprlib.repr(record)}")


def _edges(key: str, block: Any, shape: Shape) -> Shape:
    fits = isinstance(block, list) and len(block) == len(shape)
    if not fits or not all(type(n) is int and 0 < n < 2**63 for n in block):
        raise ValueError(f"{key} {reprlib.repr(block)} does not suit shape {shape}")
    return tuple(block)


def _read_each(pieces: dict[str, Entry]) -> dict[str, Array]:
    return {field: entry.read() for field, entry in pieces.items()}
