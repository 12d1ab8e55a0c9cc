"""One code per byte beside a grid of scales: FP8 from any tool, and compressed-tensors' int8."""

from __future__ import annotations

import math

from ..._common import Array, Shape
from ..._parts import Layout
from ..._scheme import Scheme
from ..._scheme.blocks import Block, grid_shape
from ..bits.fields import as_words
from ..entries import Entry
from .checkpoint import (
    E4M3,
    E5M2,
    E8M0,
    FLOATS,
    INT8,
    UINT8,
    Stored,
    Weight,
    block_edge,
    float_type,
)
from .compressed_tensors import declared, has_zero_points

_ELEMENTS = {E4M3: "e4m3", E5M2: "e5m2", INT8: "int8"}
_USUAL_TILE = [128, 128]


def weight_name(key: str, stored: Stored) -> str | None:
    dtype, scaled = stored[key].dtype, f"{key}_scale" in stored
    if dtype == INT8:  # under `_scale_inv` it is packed FP4, and under other names anything
        return key if scaled and key.endswith("weight") else None
    return key if dtype in _ELEMENTS and (scaled or f"{key}_scale_inv" in stored) else None


def entry(weight: Weight) -> Entry:
    name = weight.name
    codes = weight.take(name, rank=2)
    # Despite its name, `_scale_inv` multiplies too.
    key = f"{name}_scale_inv" if f"{name}_scale_inv" in weight.stored else f"{name}_scale"
    scales = weight.take(key, *FLOATS, E8M0, UINT8)
    points = None
    if codes.dtype == INT8 and has_zero_points(weight):
        points = weight.take(f"{name}_zero_point", INT8, shape=scales.shape)
    assert codes.dtype is not None
    scheme = Scheme(
        _ELEMENTS[codes.dtype],
        block=_block(weight, codes.shape, scales.shape),
        scale=float_type(scales).name if scales.dtype in FLOATS else "e8m0",
        affine=None if points is None else "zero_point",
    )

    def pieces() -> dict[str, Array]:
        affine = {} if points is None else {"affine": points.read()}
        return {"words": as_words(codes.read()), "scale_bits": scales.read(), **affine}

    layout = Layout.in_rows(scheme, codes.shape, float_type(scales))
    return weight.entry("int8" if codes.dtype == INT8 else "FP8", layout, pieces)


def _block(weight: Weight, shape: Shape, grid: Shape) -> Block:
    if math.prod(grid) == 1:
        return None
    if grid in (shape[:-1], (*shape[:-1], 1)):
        return -1
    if len(grid) != len(shape) or grid[:-2] != shape[:-2]:
        raise ValueError(f"its scales have shape {grid}, which is no grid over shape {shape}")
    if grid[:-1] == shape[:-1]:
        return block_edge(shape[-1], grid[-1], declared(weight, "group_size"))
    given = [weight.settings.get("weight_block_size"), *declared(weight, "block_structure")]
    tiles = [tile for tile in given if isinstance(tile, list) and len(tile) == 2]
    # A partial last tile makes the grid ambiguous, so it is never inferred.
    for tile in tiles or [_USUAL_TILE]:
        if (
            all(type(n) is int and n > 0 for n in tile)
            and grid_shape(shape[-2:], tuple(tile)) == grid[-2:]
        ):
            return tuple(tile)
    raise ValueError(
        f"its scales have shape {grid}, which is not tiles of {tiles or _USUAL_TILE} over shape "
        f"{shape}; keep the model's own config.json beside its weights"
    )
