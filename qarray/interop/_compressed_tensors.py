"""compressed-tensors, the format of vLLM and transformers. `_fp8` reads its unpacked weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._blocks import grid_shape
from .._common import BFLOAT16, FLOAT32, UINT32, Array
from .._packing import clear_padding, pack, sign_extend, unpack, word_count
from .._parts import Parts
from .._scheme import Scheme, presets, scheme_name
from ._checkpoint import (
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
from ._entries import Entry, Layout, Pieces
from ._fields import as_words

_INT64 = np.dtype(np.int64)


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


def _top_bits(bits: int, length: int) -> Array:
    """The line that turns codes stored with half their range added into two's complement."""
    return pack(np.full(length, 1 << (bits - 1), np.uint8), bits)


def _integers(weight: Weight, packed: Entry) -> Entry:
    name, rank = weight.name, len(packed.shape)
    shape = tuple(weight.take(f"{name}_shape", _INT64, INT32, shape=(rank,)).read().tolist())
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
        words = packed.read().view(UINT32) ^ _top_bits(bits, shape[-1])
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
        groups = weight.take(f"{name}_g_idx", INT32, _INT64, shape=shape[-1:]).read()
        if (groups != -1).any():  # -1 throughout is the tool's "never set"
            return grouped(weight, label, layout, pieces, groups)
    return weight.entry(label, layout, pieces)


def scheme_group(scheme: Scheme) -> dict[str, Any]:
    """A scheme as a group of the config. If the format lacks it, a ValueError says so."""
    element, block = scheme._element, scheme.block
    args: dict[str, Any] = {
        "num_bits": element.bits,
        "type": "int" if element.is_integer else "float",
        "symmetric": scheme.affine is None,
        "dynamic": False,
    }
    if block is None or block == -1:
        args["strategy"] = "tensor" if block is None else "channel"
    elif isinstance(block, int):
        args |= {"strategy": "group", "group_size": block}
    else:
        args |= {"strategy": "block", "block_structure": list(block)}
    floats = scheme._scale_type.storage.itemsize > 1 and not scheme.two_level
    tiles = not isinstance(block, tuple) or (len(block) == 2 and min(block) > 0)
    if scheme == presets["nvfp4"]:
        kind = "nvfp4-pack-quantized"
        args |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme == presets["mxfp4"]:
        kind = "mxfp4-pack-quantized"
        args["scale_dtype"] = "torch.uint8"
    elif floats and element.name == "e4m3" and tiles and not scheme.affine:
        kind = "float-quantized"
    elif floats and element.kind == "int" and isinstance(block, int) and scheme.affine != "offset":
        kind = "pack-quantized"
    else:
        raise ValueError(
            f"compressed-tensors cannot hold {scheme_name(scheme)}; use signed integers in rows "
            "or groups (such as int4_g128), fp8_row, fp8_tensor, fp8_block, nvfp4 or mxfp4, "
            "or write a .safetensors file"
        )
    return {"format": kind, "weights": args, "input_activations": None}


def planned(name: str, layout: Layout) -> Pieces:
    """The tensors that hold a weight. If none can, a ValueError says why."""
    scheme, shape, group = layout.scheme, layout.shape, scheme_group(layout.scheme)
    if not name.endswith(".weight") or len(shape) != 2 or layout.axis != 1:
        raise ValueError(
            "compressed-tensors holds matrices named '….weight' and packed along axis 1, not "
            f"shape {shape} along axis {layout.axis} under this name; use a .safetensors file"
        )
    if shape[1] % (size := group["weights"].get("group_size", 1)):
        raise ValueError(
            f"compressed-tensors needs whole groups, but {size} does not divide {shape[1]} "
            "columns; use a smaller block"
        )
    grid, bits = grid_shape(shape, layout.block_shape), scheme._element.bits
    scale_type = UINT8 if scheme.scale == "e8m0" else np.dtype(scheme._scale_type.dtype)
    pieces: Pieces = {f"{name}_scale": ((1,) if scheme.block is None else grid, scale_type)}
    if scheme.element == "e4m3":
        pieces[name] = shape, E4M3
    elif scheme.element == "e2m1":
        pieces[f"{name}_packed"] = (shape[0], shape[1] // 2), UINT8
    else:
        pieces[f"{name}_packed"] = (shape[0], word_count(shape[1], bits)), INT32
        pieces[f"{name}_shape"] = (2,), _INT64
    if scheme.affine:
        pieces[f"{name}_zero_point"] = (word_count(shape[0], bits), grid[1]), INT32
    if scheme.two_level:
        pieces[f"{name}_global_scale"] = (1,), FLOAT32
    return pieces


def to_tensors(name: str, lines: Parts) -> dict[str, Array]:
    """The bytes of each `planned` tensor."""
    bits, (rows, columns) = lines.scheme._element.bits, lines.shape
    tensors = {f"{name}_scale": lines.scale_bits}
    if lines.scheme._element.is_integer:
        tensors[f"{name}_packed"] = lines.words ^ _top_bits(bits, columns)
        tensors[f"{name}_shape"] = np.array(lines.shape, _INT64)
    else:
        codes = np.ascontiguousarray(lines.words).view(np.uint8)[:, : columns * bits // 8]
        tensors[name if bits == 8 else f"{name}_packed"] = codes
    if lines.affine is not None:
        tensors[f"{name}_zero_point"] = (pack(lines.affine.T, bits) ^ _top_bits(bits, rows)).T
    if lines.global_scale is not None:
        with np.errstate(all="ignore"):
            divisor = 1 / lines.global_scale.reshape(1)
        if lines.global_scale and not np.isfinite(divisor).all():
            raise ValueError(
                f"{name!r} has the global scale {lines.global_scale}, whose reciprocal "
                "compressed-tensors cannot store; use a .safetensors file"
            )
        tensors[f"{name}_global_scale"] = divisor
    return tensors


def quantization_config(entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The section of config.json that describes these weights."""
    modules: dict[Scheme, list[str]] = {}
    ignore = {"lm_head"}  # a tied head has no tensor of its own
    for name, entry in entries.items():
        if entry.layout:
            modules.setdefault(entry.layout.scheme, []).append(name.removesuffix(".weight"))
        elif name.endswith(".weight") and len(entry.shape) == 2:
            ignore.add(name.removesuffix(".weight"))
    groups = {}
    for number, (scheme, names) in enumerate(modules.items()):
        ignore -= set(names)
        by_class = len(modules) == 1 and not any("embed" in name for name in names)
        targets = ["Linear"] if by_class else names
        groups[f"group_{number}"] = {"targets": targets, **scheme_group(scheme)}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(ignore),
    }
