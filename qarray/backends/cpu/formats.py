"""What a kernel knows of a scheme at compile time, and the tables that it reads at run time."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from ..._common import Array
from ..._elements import Element
from ..._scheme import Scheme
from .floats import STORAGE
from .isa import Isa
from .vectors import I8, Type

STEP = 32  # values per step along a line: at any width they fill whole words, `bits` of them
SEGMENT = 2048  # values of a line whose scales are widened at once
GRAINS = (128, 64, 32, 16)

# Offsets in an element's table, in 32-bit words.
VALUES = 0  # float32, by code
THRESHOLDS = 256  # a binary search tree over the sorted values: level i starts at 2^i
SORTED_CODES = 512  # int32, by rank
VALUE_BYTES = 768  # for 4-bit elements: byte 0 of the 16 values, then byte 1, 2 and 3
TABLE_WORDS = 784


class Format(NamedTuple):
    """A scheme and a line's block, reduced to what changes the code of a kernel."""

    kind: str  # "int", "uint", "codebook" or a small float's name
    bits: int
    short: bool  # every value of a 4-bit table is exact in bfloat16
    ordered: bool  # a codebook's codes are its values' ranks
    scale: str
    two_level: bool
    affine: str | None
    grain: int  # aligned runs of this many values share a scale, so a vector needs only one
    block: Literal["grain", "line", "other"]  # how long a block is

    @property
    def scale_item(self) -> Type:
        return STORAGE[self.scale]

    @property
    def affine_item(self) -> Type:
        return I8 if self.affine == "zero_point" else self.scale_item


@lru_cache(maxsize=1024)
def format_of(scheme: Scheme, block: int, length: int) -> Format:
    """The format of lines of `length` values in blocks of `block`."""
    element = scheme._element
    grain = next((grain for grain in GRAINS if block % grain == 0), 1)
    kind: Literal["grain", "line", "other"] = "grain" if block == grain else "other"
    # A short line under a preset's own block keeps that preset's kernels.
    if block >= length and not (block == grain and scheme.block not in (None, -1)):
        grain, kind = GRAINS[0], "line"
    codebook = element.kind == "codebook"
    return Format(
        kind=element.name if element.kind == "float" else element.kind,
        bits=element.bits,
        short=element.bits == 4 and not (element.table.view(np.uint32) & 0xFFFF).any(),
        ordered=codebook and bool((np.diff(element.table.astype(np.float64)) > 0).all()),
        scale=scheme.scale,
        two_level=scheme.two_level,
        affine=scheme.affine,
        grain=grain,
        block=kind,
    )


@lru_cache(maxsize=512)
def table_of(element: Element) -> Array:
    table, size = np.zeros(TABLE_WORDS, np.float32), len(element.table)
    table[VALUES : VALUES + size] = element.table
    if element.kind == "codebook":
        thresholds, codes = element.ladder
        padded = np.full(size, np.inf, np.float32)
        padded[: len(thresholds)] = thresholds
        for level in range(element.bits):
            stride = size >> level
            start = THRESHOLDS + 2**level
            table[start : start + 2**level] = padded[stride // 2 - 1 :: stride]
        table.view(np.int32)[SORTED_CODES : SORTED_CODES + len(codes)] = codes
    if size == 16:
        table[VALUE_BYTES:].view(np.uint8)[:] = element.table.view(np.uint8).reshape(16, 4).T.flat
    return table


class Integers(NamedTuple):
    """An element's values as `int8 * unit`, in the form that an instruction set multiplies.

    A weight is `sum(plane * 16**i) - bias * 16**(planes - 1)` over its planes. Two planes of a
    nibble each keep 16-bit sums from saturating where a whole byte would not.
    """

    unit: float
    planes: int
    bias: int
    signed: Array  # int8 values by code, for a 4-bit element
    tables: Array  # the planes by code, for a 4-bit element


@lru_cache(maxsize=512)
def integers_of(element: Element, isa: Isa) -> Integers | None:
    """None if the element has no such form."""
    if element.bits != 4 and not (element.bits == 8 and element.kind == "int"):
        return None
    for unit in 1.0, 0.5:
        values = element.table.astype(np.float64) / unit
        if (values == np.rint(values)).all() and -128 <= values.min() <= values.max() <= 127:
            break
    else:
        return None
    signed = values.astype(np.int32)
    bias = max(-int(signed.min()), 0) if isa.unsigned_weights else 0
    planes = [signed + bias]
    # Each 16-bit half sums 16 products with activations of up to 128.
    if isa.narrow_sums and np.abs(signed).max() > 15:
        bias, planes = 8, [(signed + 128) & 15, (signed + 128) >> 4]
    return Integers(
        unit, len(planes), bias, signed.astype(np.int8), np.stack(planes).astype(np.uint8)
    )
