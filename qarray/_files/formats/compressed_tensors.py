"""compressed-tensors, the format of vLLM and transformers. `_fp8` reads its unpacked weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..._common import BFLOAT16, FLOAT32, UINT32, Array
from ..._parts import Layout
from ..._parts.packing import clear_padding, pack, sign_extend, unpack, word_count
from ..._scheme import Scheme, presets
from ..._scheme.blocks import grid_shape
from ..bits.fields import as_words
from ..entries import Entry
from .checkpoint import (
    E4M3,
    E8M0,
    FLOATS,
    INT8,
    INT32,
    UINT8,
    Stored,
    Weight,
    block_edge,
    float_type,
    grouped,
    table,
)

INT64 = np.dtype(np.int64)


def weight_name(key: str, stored: Stored) -> str | None:
    return key.removesuffix("_packed") if key.endswith("weight_packed") else None


def declared(weight: Weight, field: str) -> list[Any]:
    """A field's value in each of the config's groups of weights."""
    groups = table(weight.settings.get("config_groups")).values()
    return [args.get(field) for group in groups if (args := table(table(group).get("weights")))]


def has_zero_points(weight: Weight) -> bool:
    """Whether they are stored, or should have been."""
    symmetric = declared(weight, "symmetric")
    asymmetric = bool(symmetric) and all(each is False for each in symmetric)
    return asymmetric or f"{weight.name}_zero_point" in weight.stored


def entry(weight: Weight) -> Entry:
    kind = str(weight.settings.get("format"))
    if any(word in kind for word in ("marlin", "sparse", "mxfp6", "lut")):
        raise ValueError(f"compressed-tensors' format {kind!r} is not supported")
    packed = weight.take(f"{weight.name}_packed", INT32, UINT8, rank=2)
    return _integers(weight, packed) if packed.dtype == INT32 else _fp4(weight, packed)


def _fp4(weight: Weight, packed: Entry) -> Entry:
    shape, key = (*packed.shape[:-1], 2 * packed.shape[-1]), f"{weight.name}_scale"
    preset = "nvfp4" if weight.take(key, E4M3, UINT8, E8M0).dtype == E4M3 else "mxfp4"
    layout = Layout.in_rows(presets[preset], shape, BFLOAT16)
    scales = weight.take(key, shape=grid_shape(shape, layout.block_shape))
    divisor = weight.scalar(f"{weight.name}_global_scale") if preset == "nvfp4" else None

    def pieces() -> dict[str, Array]:
        stored = {"words": as_words(packed.read()), "scale_bits": scales.read()}
        if divisor is not None:
            with np.errstate(all="ignore"):
                stored["global_scale"] = 1 / divisor.read().astype(FLOAT32)
        return stored

    return weight.entry(f"compressed-tensors {preset.upper()}", layout, pieces)


def top_bits(bits: int, length: int) -> Array:
    """The line that turns codes stored with half their range added into two's complement."""
    return pack(np.full(length, 1 << (bits - 1), np.uint8), bits)


def _integers(weight: Weight, packed: Entry) -> Entry:
    name, rank = weight.name, len(packed.shape)
    shape = tuple(weight.take(f"{name}_shape", INT64, INT32, shape=(rank,)).read().tolist())
    widths = [
        bits
        for bits in range(2, 9)
        if bits in (declared(weight, "num_bits") or [bits])
        and packed.shape == (*shape[:-1], word_count(shape[-1], bits))
    ]
    if len(widths) != 1:
        raise ValueError(
            f"words of shape {packed.shape} for weights of shape {shape} do not match one "
            "num_bits from 2 to 8 in config.json; keep the model's own config.json beside it"
        )
    bits, scales = widths[0], weight.take(f"{name}_scale", *FLOATS)
    grid, block = scales.shape, None
    if math.prod(grid) > 1:
        weight.take(f"{name}_scale", shape=(*shape[:-1], grid[-1]))
        block = block_edge(shape[-1], grid[-1], declared(weight, "group_size"))
    points = None
    if has_zero_points(weight):
        points = weight.take(f"{name}_zero_point", INT32, INT8)
        along_rows = (*shape[:-2], word_count(shape[-2], bits), *grid[-1:])
        weight.take(f"{name}_zero_point", shape=grid if points.dtype == INT8 else along_rows)

    def pieces() -> dict[str, Array]:
        words = packed.read().view(UINT32) ^ top_bits(bits, shape[-1])
        clear_padding(words, bits, shape[-1])
        stored = {"words": words, "scale_bits": scales.read()}
        if points is not None and points.dtype == INT8:
            stored["affine"] = points.read()
        elif points is not None:
            fields = unpack(points.read().view(UINT32).mT, bits, shape[-2]).mT
            stored["affine"] = sign_extend(fields ^ 1 << (bits - 1), bits)
        return stored

    dtype, label = float_type(scales), f"compressed-tensors int{bits}"
    affine: Any = None if points is None else "zero_point"
    scheme = Scheme(f"int{bits}", block=block, scale=dtype.name, affine=affine)
    layout = Layout.in_rows(scheme, shape, dtype)
    if f"{name}_g_idx" in weight.stored:
        groups = weight.take(f"{name}_g_idx", INT32, INT64, shape=shape[-1:]).read()
        if (groups != -1).any():  # -1 throughout is the tool's "never set"
            return grouped(weight, label, layout, pieces, groups)
    return weight.entry(label, layout, pieces)
