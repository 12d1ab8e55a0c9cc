"""`concatenate`, exactly: the result's blocks are the largest that every piece agrees with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from .._common import Array, Shape
from .._parts import Parts
from .._scheme import scheme_name
from .inputs import check_same_device
from .operand import backend_of
from .repacking import codes_of, gathered, packed_along, rebuilt, words_of
from .reshaping import reshape


def concatenate(pieces: Sequence[Parts], axis: int) -> Parts:
    _check_alike(pieces, axis)
    first, length = pieces[0], sum(piece.shape[axis] for piece in pieces)
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    pieces = [piece for piece in pieces if piece.size]  # an empty one has no say in the scales
    if len(pieces) < 2:
        return pieces[0] if pieces else reshape(first, shape)
    _check_global_scales(pieces)
    first, backend = pieces[0], backend_of(first)
    pieces = [packed_along(piece, first.axis) for piece in pieces]
    xp, bits = backend.xp, first.element.bits
    with backend.active():
        if axis == first.axis and any(piece.shape[axis] * bits % 32 for piece in pieces[:-1]):
            words = words_of(first, xp.concatenate([codes_of(p) for p in pieces], axis), axis)
        else:
            words = xp.concatenate([piece.words for piece in pieces], axis)
        if _share_one_scale(pieces):
            return rebuilt(first, shape, first.axis, shape, words, lambda grid: grid)
        block_shape = tuple(_common_edge(pieces, i, i == axis) for i in range(len(shape)))
        grids = {
            name: xp.concatenate([_refined(p, getattr(p, name), block_shape) for p in pieces], axis)
            for name in ("scale_bits", "affine")
            if getattr(first, name) is not None
        }
    return rebuilt(replace(first, **grids), shape, first.axis, block_shape, words, lambda g: g)


def _check_alike(pieces: Sequence[Parts], axis: int) -> None:
    first = pieces[0]
    if not first.ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated; use stack")
    for number, piece in enumerate(pieces[1:], 1):
        pair = f"arrays 0 and {number}"
        check_same_device(backend_of(first), backend_of(piece), pair)
        if piece.ndim != first.ndim or any(
            piece.shape[i] != first.shape[i] for i in range(first.ndim) if i != axis
        ):
            raise ValueError(
                f"{pair} have shapes {first.shape} and {piece.shape}, "
                f"but may differ only along axis {axis}"
            )
        if replace(piece.scheme, block=first.scheme.block) != first.scheme:
            raise ValueError(
                f"{pair} are {scheme_name(first.scheme)} and {scheme_name(piece.scheme)}, so "
                "joining them would re-round; quantize both in one scheme, or dequantize() them"
            )
        if piece.dtype != first.dtype:
            raise ValueError(
                f"{pair} decode to {first.dtype} and {piece.dtype}, so joining them would change "
                "values; quantize both from one dtype, or dequantize() them"
            )


def _host_bytes(pieces: Sequence[Parts], name: str) -> set[bytes]:
    arrays = [getattr(piece, name) for piece in pieces]
    return {backend_of(pieces[0]).to_host(a).tobytes() for a in arrays if a is not None}


def _check_global_scales(pieces: Sequence[Parts]) -> None:
    if all(piece.global_scale is pieces[0].global_scale for piece in pieces):
        return  # slices of one array: no need to wait for a device
    if len(found := _host_bytes(pieces, "global_scale")) > 1:
        scales = np.frombuffer(b"".join(found), np.float32)
        raise ValueError(
            f"the arrays have different global scales, from {scales.min()} to {scales.max()}, so "
            "joining them would re-round; quantize with one global_scale=, or dequantize() them"
        )


def _share_one_scale(pieces: Sequence[Parts]) -> bool:
    """Whether these are parts of one per-tensor array, which should come back as one block."""
    if any(piece.scheme.block is not None or piece.scale_bits.size > 1 for piece in pieces):
        return False
    return all(len(_host_bytes(pieces, name)) < 2 for name in ("scale_bits", "affine"))


def _common_edge(pieces: Sequence[Parts], axis: int, joined: bool) -> int:
    edges = [piece.block_shape[axis] for piece in pieces]
    cuts = [edge for edge, piece in zip(edges, pieces, strict=True) if edge < piece.shape[axis]]
    if joined:
        cuts.extend(itertools.accumulate(piece.shape[axis] for piece in pieces[:-1]))
    return math.gcd(*cuts) or edges[0]


def _refined(piece: Parts, grid: Array, block_shape: Shape) -> Array:
    """A piece's grid, with entries repeated to suit smaller blocks."""
    for axis, (extent, edge) in enumerate(zip(piece.shape, block_shape, strict=True)):
        starts, old_edge = range(0, extent, edge), piece.block_shape[axis]
        if len(starts) != grid.shape[axis]:
            grid = gathered(grid, axis, len(starts), partial(_owners, starts, old_edge))
    return grid


def _owners(starts: range, edge: int, piece: slice) -> Array:
    starts = starts[piece]
    return np.arange(starts.start, starts.stop, starts.step) // edge
