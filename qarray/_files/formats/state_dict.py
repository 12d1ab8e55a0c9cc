"""A quantized layer in a torch `state_dict`. Saved models depend on this layout."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._array import from_words
from ..._array.rotated import LayerWeights, is_rotated, rotation_record, unwrapped, wrapped
from ..._common import Array
from ..._migrations import upgrade
from ..._ops.inputs import host_array
from ..._parts.records import layout_record
from ..._scheme import Scheme, element_of, scale_type_of
from ..._scheme.scheme import scheme_from

VERSION, ROTATED_VERSION = 2, 3  # as in files
FORMAT = "weight_format"
_GEOMETRY = "shape", "axis", "dtype"  # the blocks are the scheme's


def keys_for(scheme: Scheme) -> list[str]:
    keys = [FORMAT, "weight_words", "weight_scale_bits"]
    if scheme.two_level:
        keys.append("weight_global_scale")
    if scheme.affine:
        keys.append(f"weight_{scheme.affine}s")
    if scheme.affine == "offset" and scale_type_of(scheme).integers:
        keys.append("weight_global_offset")
    return keys


def _signed(array: Array) -> Array:
    array = np.array(array, order="C")
    if array.dtype.kind == "u" and array.itemsize > 1:  # torch barely supports these types
        array = array.view(f"i{array.itemsize}")
    return array


def to_tensors(weights: LayerWeights) -> dict[str, Array]:
    q, rotated = unwrapped(weights)
    whole = layout_record(q._operand.layout)
    record: dict[str, Any] = {"version": ROTATED_VERSION if rotated else VERSION}
    record |= {name: whole[name] for name in ("scheme", *_GEOMETRY)} | rotation_record(rotated)
    tensors = {FORMAT: _signed(np.frombuffer(json.dumps(record).encode(), np.uint8))}
    for key in keys_for(q.scheme)[1:]:
        tensors[key] = _signed(getattr(q, key.removeprefix("weight_")))
    return tensors


def from_tensors(tensors: Mapping[str, Any]) -> LayerWeights:
    """The inverse of `to_tensors`. Anything amiss is a `ValueError` or a `TypeError`."""

    def array(key: str) -> Array:
        if not hasattr(tensors.get(key), "dtype"):
            raise ValueError(f"{key} is missing, or is not a tensor")
        return host_array(tensors[key], key)

    scheme, layout, rotated = _parse(array(FORMAT).tobytes())
    bits, stored = array("weight_scale_bits"), scale_type_of(scheme)
    if bits.dtype.kind not in "iu" or bits.itemsize != stored.storage.itemsize:
        raise ValueError(f"weight_scale_bits is {bits.dtype}, not the bits of {stored.name}")
    terms = {key.removeprefix("weight_"): array(key) for key in keys_for(scheme)[3:]}
    scales = bits.view(stored.storage)
    scales = scales if element_of(scheme).trellis else stored.to_float(scales)
    return wrapped(from_words(array("weight_words"), scales, scheme, **layout, **terms), rotated)


def _parse(text: bytes) -> tuple[Scheme, dict[str, Any], bool]:
    try:
        record = json.loads(text)
        if (version := record["version"]) in range(1, ROTATED_VERSION + 1):
            layout = {name: record[name] for name in _GEOMETRY}
            return scheme_from(upgrade(record, version)["scheme"]), layout, is_rotated(record)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{FORMAT} is corrupt ({error})") from None
    raise ValueError(
        f"{FORMAT} is version {version!r}, but this reads up to {ROTATED_VERSION}; upgrade qarray"
    )


def joined(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict with each quantized layer's tensors as one array, under its `weight`."""
    arrays = dict(state)
    for prefix in layer_prefixes(state):
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        try:
            array = from_tensors(own)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot read {prefix}weight from the state dict: {error}") from None
        for key in keys_for(array.scheme):
            del arrays[prefix + key]
        arrays[f"{prefix}weight"] = array
    return arrays


def layer_prefixes(state: Mapping[str, Any]) -> list[str]:
    keys = (key for key in state if isinstance(key, str) and key.rpartition(".")[2] == FORMAT)
    return [key.removesuffix(FORMAT) for key in keys]
