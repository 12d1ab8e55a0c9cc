"""ggml's block types, which interleave scales and codes. `_files.gguf` has the container."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._common import FLOAT32, UINT32, Array, DType
from ..._parts import Layout, Parts
from ..._scheme import Scheme, presets, scheme_name
from ..bits.fields import CHUNK_BYTES, joined, planes, without_negative_zero

Fields = tuple[Array, ...]  # packed codes, scales, and offsets if there are any


class BlockType(NamedTuple):
    scheme: Scheme
    record: DType  # one block
    split: Callable[[Array], Fields]


def _record(**fields: str | int) -> DType:
    """A field given as a number is that many bytes."""
    return np.dtype([(k, f"V{v}" if isinstance(v, int) else v) for k, v in fields.items()])


def _bytes(field: Array) -> Array:
    return field.copy().view(np.uint8).reshape(len(field), -1)


def _times(factor: Array, integers: Array) -> Array:
    """A block's float16 times each sub-block's small integer, which float32 holds exactly."""
    products = integers.reshape(len(factor), -1).astype(FLOAT32)
    products *= factor.astype(FLOAT32)[:, None]
    return products


def _nibbles(blocks: Array, run: int = 16) -> Array:
    return joined(planes(blocks["low"], run, 4), 4)


def _five_bits(blocks: Array, signed: bool) -> Array:
    high = _bytes(blocks["high"]).reshape(-1)
    codes = np.unpackbits(~high if signed else high, bitorder="little").view("<u8")
    codes <<= 4
    codes |= planes(blocks["low"], 16, 4).view("<u8")
    return joined(codes.view(np.uint8), 5)


def _fp4(blocks: Array, run: int) -> Array:
    return without_negative_zero(_nibbles(blocks, run).view(UINT32))


def _nvfp4(blocks: Array) -> Fields:
    scales = _bytes(blocks["scale"])
    scales[scales == 0x7F] = 0  # ggml reads NaN as zero, and ignores the sign
    return _fp4(blocks, 8), scales & 0x7F


def _iq4_xs(blocks: Array) -> Fields:
    small = planes(blocks["small_low"], 1, 4) | planes(blocks["small_high"], 1, 2) * 16
    return _nibbles(blocks), _times(blocks["scale"], small.view(np.int8) - 32)


def _k_codes(blocks: Array, run: int, low_bits: int, high_bits: int, signed: bool) -> Array:
    """The packed codes of a K-quant, whose low and high bits are stored apart."""
    from ..bits.loops import code_merger

    low = _bytes(blocks["low"]).view("<u8")
    high = _bytes(blocks["high"]).view("<u8") if high_bits else low
    packed = np.empty((len(blocks), 4 * (low_bits + high_bits)), np.uint64)
    code_merger(run, low_bits, high_bits, signed)(low, high, packed)
    return packed


def _q2_k(blocks: Array) -> Fields:
    small, codes = _bytes(blocks["small"]), _k_codes(blocks, 32, 2, 0, signed=False)
    return codes, _times(blocks["scale"], small & 15), _times(-blocks["least"], small >> 4)


def _q3_k(blocks: Array) -> Fields:
    small = planes(blocks["small_low"], 8, 4) | planes(blocks["small_high"], 4, 2) * 16
    scales = _times(blocks["scale"], small.view(np.int8) - 32)
    return _k_codes(blocks, 32, 2, 1, signed=True), scales


def _six_bit_terms(blocks: Array) -> Fields:
    """Q4_K's and Q5_K's eight scales and minimums, of which the last four are split in two."""
    terms, rest = [], blocks["rest"]
    for first, shift, factor in ("scales", 0, blocks["scale"]), ("leasts", 4, -blocks["least"]):
        later = rest >> shift & 0x0F0F0F0F | blocks[first] >> 2 & 0x30303030
        small = np.stack([blocks[first] & 0x3F3F3F3F, later], axis=1)
        terms.append(_times(factor, small.view(np.uint8)))
    return tuple(terms)


def _q5_k(blocks: Array) -> Fields:
    return _k_codes(blocks, 32, 4, 1, signed=False), *_six_bit_terms(blocks)


def _q6_k(blocks: Array) -> Fields:
    scales = _times(blocks["scale"], _bytes(blocks["small"]).view(np.int8))
    return _k_codes(blocks, 64, 4, 2, signed=True), scales


_HALF = "<f2"
_K_TERMS = {"scale": _HALF, "least": _HALF, "scales": "<u4", "leasts": "<u4", "rest": "<u4"}

# ggml stores a signed code plus half its range. Flipping the top bit makes it two's complement.
BLOCK_TYPES = {
    "Q4_0": BlockType(
        presets["q4_0"], _record(scale=_HALF, low=16), lambda b: (_nibbles(b) ^ 0x88, b["scale"])
    ),
    "Q4_1": BlockType(
        Scheme("uint4", block=32, scale="float16", affine="offset"),
        _record(scale=_HALF, least=_HALF, low=16),
        lambda b: (_nibbles(b), b["scale"], b["least"]),
    ),
    "Q5_0": BlockType(
        Scheme("int5", block=32, scale="float16"),
        _record(scale=_HALF, high=4, low=16),
        lambda b: (_five_bits(b, signed=True), b["scale"]),
    ),
    "Q5_1": BlockType(
        Scheme("uint5", block=32, scale="float16", affine="offset"),
        _record(scale=_HALF, least=_HALF, high=4, low=16),
        lambda b: (_five_bits(b, signed=False), b["scale"], b["least"]),
    ),
    "Q8_0": BlockType(
        presets["q8_0"], _record(scale=_HALF, low=32), lambda b: (b["low"], b["scale"])
    ),
    "IQ4_NL": BlockType(
        presets["iq4_nl"], _record(scale=_HALF, low=16), lambda b: (_nibbles(b), b["scale"])
    ),
    "IQ4_XS": BlockType(
        Scheme("iq4_nl", block=32),
        _record(scale=_HALF, small_high=2, small_low=4, low=128),
        _iq4_xs,
    ),
    "MXFP4": BlockType(
        presets["mxfp4"], _record(scale="u1", low=16), lambda b: (_fp4(b, 16), b["scale"])
    ),
    "NVFP4": BlockType(Scheme("e2m1", block=16, scale="ue4m3"), _record(scale=4, low=32), _nvfp4),
    "Q2_K": BlockType(
        Scheme("uint2", block=16, affine="offset"),
        _record(small=16, low=64, scale=_HALF, least=_HALF),
        _q2_k,
    ),
    "Q3_K": BlockType(
        Scheme("int3", block=16),
        _record(high=32, low=64, small_low=8, small_high=4, scale=_HALF),
        _q3_k,
    ),
    "Q4_K": BlockType(
        Scheme("uint4", block=32, affine="offset"),
        _record(**_K_TERMS, low=128),
        lambda b: (_nibbles(b, 32), *_six_bit_terms(b)),
    ),
    "Q5_K": BlockType(
        Scheme("uint5", block=32, affine="offset"), _record(**_K_TERMS, high=32, low=128), _q5_k
    ),
    "Q6_K": BlockType(
        Scheme("int6", block=16), _record(low=128, high=64, small=16, scale=_HALF), _q6_k
    ),
}
_WRITTEN = {presets[name.lower()]: name for name in ("Q4_0", "Q8_0", "IQ4_NL", "MXFP4")}


def from_blocks(
    kind: BlockType, layout: Layout, size: int, read: Callable[[int, int], Array]
) -> dict[str, Array]:
    """The pieces of `size` bytes of blocks, which `read(start, count)` supplies bit by bit."""
    pieces = {
        field: np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        for field, (shape, dtype) in layout.pieces().items()
    }
    step = CHUNK_BYTES // kind.record.itemsize * kind.record.itemsize
    with np.errstate(all="ignore"):  # a scale that is not finite is reported afterwards
        for start in range(0, size, step):
            fields = kind.split(read(start, min(step, size - start)).view(kind.record))
            for piece, field in zip(pieces.values(), fields, strict=True):
                flat, at = np.ascontiguousarray(field).view(np.uint8), start * piece.size // size
                piece[at : at + flat.size] = flat.reshape(-1)
    return pieces


def type_name(layout: Layout) -> str:
    """The ggml type that holds an array. If none does, a ValueError says why."""
    if layout.scheme not in _WRITTEN:
        raise ValueError(
            f"GGUF is not written in {scheme_name(layout.scheme)}; "
            f"use {', '.join(map(scheme_name, _WRITTEN))}, or a .safetensors file"
        )
    if not layout.shape or layout.axis != len(layout.shape) - 1 or layout.shape[-1] % 32:
        raise ValueError(
            f"GGUF needs whole blocks of 32 along the last axis, but shape {layout.shape} is "
            f"packed along axis {layout.axis}; use a .safetensors file"
        )
    return _WRITTEN[layout.scheme]


def to_blocks(name: str, lines: Parts) -> Array:
    """The bytes of an array whose `type_name` is `name`."""
    record = BLOCK_TYPES[name].record
    blocks = np.empty(lines.scale_bits.size, record)
    blocks["scale"] = lines.scale_bits.reshape(-1).view(record["scale"])
    stream = np.ascontiguousarray(lines.words).view(np.uint8).reshape(-1, record["low"].itemsize)
    for start in range(0, len(blocks), step := CHUNK_BYTES // record.itemsize):
        low = stream[start : start + step]
        if name != "Q8_0":
            halves = planes(low ^ 0x88 if name == "Q4_0" else low, 1, 4).reshape(-1, 2, 16)
            low = halves[:, 0] | halves[:, 1] * 16
        blocks["low"][start : start + step] = low.view(record["low"])[:, 0]
    return blocks.view(np.uint8)
