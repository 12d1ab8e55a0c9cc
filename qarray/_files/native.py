"""Our own format: quantized arrays as safetensors tensors. docs/files.md is its specification."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .._array import QuantizedArray
from .._blocks import grid_shape
from .._common import FLOAT32, KERNEL_DTYPES, UINT32, Array, DType, Shape
from .._inputs import is_torch_tensor, real_array
from .._matmul import Quantized
from .._packing import word_count
from .._parts import Parts, axis_last
from .._scheme import Scheme
from .raw import RawFile, is_shape
from .safetensors import DTYPES, parse_json
from .tensors import Entry

KEY, VERSION = "qarray", 1
_SCHEME_FIELDS = ("element", "block", "scale", "two_level", "affine")
_DECODED_TYPES = {dtype.name: dtype for dtype in KERNEL_DTYPES}


class _Layout(NamedTuple):
    scheme: Scheme
    shape: Shape
    axis: int
    block_shape: Shape
    dtype: DType

    def in_lines(self, sizes: Shape) -> Shape:
        return tuple(sizes[i] for i in axis_last(len(sizes), self.axis)) if sizes else (1,)

    def pieces(self) -> dict[str, tuple[Shape, DType]]:
        """The shape and type of each stored tensor, by its field in `Parts`."""
        scheme, shape = self.scheme, self.in_lines(self.shape)
        grid = grid_shape(shape, self.in_lines(self.block_shape))
        pieces = {
            "words": ((*shape[:-1], word_count(shape[-1], scheme._element.bits)), UINT32),
            "scale_bits": (grid, scheme._scale_type.storage),
        }
        if scheme.affine == "zero_point":
            pieces["affine"] = grid, scheme._element.code_dtype
        elif scheme.affine:
            pieces["affine"] = pieces["scale_bits"]
        if scheme.two_level:
            pieces["global_scale"] = (), FLOAT32
        return pieces


def _flaw(lines: Parts) -> str | None:
    """What is wrong with stored values that no checked `quantize` produces, if anything."""
    scheme, element, stored = lines.scheme, lines.scheme._element, lines.scheme._scale_type
    with np.errstate(all="ignore"):
        scales = stored.to_float(lines.scale_bits)
        if not np.isfinite(scales).all():
            return "a scale is NaN or infinite"
        if not stored.signed and np.signbit(scales).any():
            return f"a scale is negative, which {stored.name} never is"
        outer = lines.global_scale
        if outer is not None and not (0 <= outer < np.inf and np.isfinite(scales * outer).all()):
            return f"the global scale {outer} is negative, or does not give finite scales"
        if lines.affine is not None and scheme.affine == "offset":
            if not np.isfinite(stored.to_float(lines.affine)).all():
                return "an offset is NaN or infinite"
        elif lines.affine is not None:
            least, most = element.code_range
            if ((lines.affine < least) | (lines.affine > most)).any():
                return f"a zero point is outside {least} to {most}"
    used = lines.shape[-1] * element.bits % 32
    if used and (lines.words[..., -1] >> used).any():
        return "the bits after the end of a line are not zero"
    return None


def flatten(arrays: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and metadata of a safetensors file that holds `arrays`."""
    tensors: dict[str, Array] = {}
    records: dict[str, Any] = {}
    for name, value in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"each name in arrays must be a string, not {name!r}")
        if isinstance(value, QuantizedArray):
            records[name], pieces = _describe(name, value)
        else:
            records[name], pieces = None, {name: _plain(name, value)}
        for key, piece in pieces.items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"the name {key!r} is taken in this file; rename {name!r}")
            # The safetensors library writes an array's memory, whatever its strides are.
            tensors[key] = np.asarray(piece, order="C")
    return tensors, {KEY: json.dumps({"version": VERSION, "arrays": records})}


def _describe(name: str, q: QuantizedArray) -> tuple[dict[str, Any], dict[str, Array]]:
    lines, scheme = q.to_device("cpu")._operand.lines(), q.scheme
    if flaw := _flaw(lines):
        raise ValueError(
            f"arrays[{name!r}] cannot be saved: {flaw}; quantize it with check_finite=True "
            "to find the value at fault"
        )
    record = {
        "scheme": {field: getattr(scheme, field) for field in _SCHEME_FIELDS},
        "shape": q.shape,
        "axis": q.axis,
        "block_shape": q.block_shape,
        "dtype": q.dtype.name,
    }
    layout = _Layout(scheme, q.shape, q.axis, q.block_shape, q.dtype)
    return record, {f"{name}:{piece}": getattr(lines, piece) for piece in layout.pieces()}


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
    header = parse_json(file, description, "the qarray metadata")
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
        entries[name] = Entry(
            layout.shape, layout.dtype, partial(_read, file, name, layout, pieces)
        )
    for key in unclaimed:
        raise file.error("the qarray metadata does not list it; the file is corrupt", key)
    return entries


def _parse(record: Any) -> _Layout:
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
            return _Layout(scheme, tuple(shape), axis, tuple(block), _DECODED_TYPES[dtype])
    raise ValueError(f"a field is missing or of the wrong type in {reprlib.repr(record)}")


def _read(file: RawFile, name: str, layout: _Layout, pieces: dict[str, Entry]) -> QuantizedArray:
    shape = layout.in_lines(layout.shape)
    lines = Parts(
        layout.scheme, shape, len(shape) - 1, layout.in_lines(layout.block_shape), layout.dtype,
        **{piece: entry.read() for piece, entry in pieces.items()},
    )  # fmt: skip
    if flaw := _flaw(lines):
        raise file.error(f"{flaw}; the file is corrupt", name)
    return QuantizedArray(lines.from_lines(len(layout.shape), layout.axis))
