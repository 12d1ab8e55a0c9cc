"""Our own format: quantized arrays as safetensors tensors. docs/files.md is its specification."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial

from ..._array.rotated import Rotated, is_rotated, rotation_record
from ..._common import Array
from ..._migrations import upgrade
from ..._parts import Layout, Parts, Pieces
from ..._parts.records import layout_from, layout_record
from ..containers.raw import RawFile
from ..containers.text import parse_json
from ..entries import Entry, reader

KEY = "qarray"
# Only a file with rotated weights has the newer version, which older readers must refuse.
VERSION, ROTATED_VERSION = 2, 3


def describe(tensors: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata of a file of these tensors."""
    records = {
        name: entry.layout and layout_record(entry.layout) | rotation_record(entry.rotated)
        for name, entry in tensors.items()
    }
    version = ROTATED_VERSION if any(entry.rotated for entry in tensors.values()) else VERSION
    return {KEY: json.dumps({"version": version, "arrays": records})}


def planned(name: str, layout: Layout) -> Pieces:
    return {f"{name}:{field}": piece for field, piece in layout.pieces().items()}


def to_tensors(name: str, lines: Parts) -> dict[str, Array]:
    return {f"{name}:{field}": getattr(lines, field) for field in lines.layout.pieces()}


def assemble(file: RawFile, stored: dict[str, Entry], description: str) -> dict[str, Entry]:
    """The arrays that `description` makes of the stored tensors, with every size checked."""
    header = parse_json(description, f"{file.path}: the qarray metadata")
    version, records = header.get("version"), header.get("arrays")
    if type(version) is int and version > ROTATED_VERSION:
        raise file.error(
            f"it is version {version}, but this reads up to {ROTATED_VERSION}; upgrade qarray"
        )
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
            layout = layout_from(upgrade(record, version))
            rotated = is_rotated(record)
        except (TypeError, ValueError) as error:
            raise file.error(f"its description is corrupt: {error}", name) from None
        pieces = {}
        for piece, (shape, dtype) in layout.pieces().items():
            found = pieces[piece] = claim(f"{name}:{piece}", name)
            if found.dtype is None or (found.shape, found.dtype) != (shape, dtype):
                problem = f"{piece} is {found.dtype} {found.shape}, but expected {dtype} {shape}"
                raise file.error(f"{problem}; the file is corrupt", name)
        read = reader(file.path, name, layout, partial(_read_each, pieces))
        whole = partial(lambda read: Rotated(read()), read) if rotated else read
        entries[name] = Entry(
            layout.shape, layout.dtype, whole, layout, KEY, layout.nbytes, rotated=rotated
        )
    for key in unclaimed:
        raise file.error("the qarray metadata does not list it; the file is corrupt", key)
    return entries


def _read_each(pieces: dict[str, Entry]) -> dict[str, Array]:
    return {field: entry.read() for field, entry in pieces.items()}
