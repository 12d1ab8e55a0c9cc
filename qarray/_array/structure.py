"""NumPy's structural functions for quantized arrays, with NumPy's own signatures.

A dense `out` asks for dense values, so they return NotImplemented for one, and it is decoded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._common import as_integer
from .._ops import joining
from .._ops.indexing import broadcast, in_bounds, index_array, values_at, with_new_axes
from .._ops.operand import parts_of
from .._ops.repacking import along, warn_if_grown

FEW_OF_MANY = 16  # to take fewer than one value in this many, flattening costs more than it saves


def reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: bool | None = None
) -> Any:
    result = a.reshape(newshape if shape is None else shape, order=order)
    return result.copy() if copy else result


def ravel(a: Any, order: str = "C") -> Any:
    return a.reshape(-1, order=order)


def transpose(a: Any, axes: Any = None) -> Any:
    return a.transpose(axes)


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    first, second = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    order = list(range(a.ndim))
    order[first], order[second] = second, first
    return a.transpose(order)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    # NumPy works out the permutation, on an array whose sizes name its axes.
    labelled = np.empty(range(a.ndim), bool)
    return a.transpose(np.moveaxis(labelled, source, destination).shape)


def squeeze(a: Any, axis: Any = None) -> Any:
    ones = [i for i, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(axes) <= set(ones):
        raise ValueError(f"cannot squeeze axis={axis} of shape {a.shape}: its size is not 1")
    return a[(*(0 if i in axes else slice(None) for i in range(a.ndim)), ...)]


def expand_dims(a: Any, axis: Any) -> Any:
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    places = normalize_axis_tuple(axes, a.ndim + len(axes))
    return type(a)(with_new_axes(a._operand, list(places)))


def flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


def take(
    a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Any:
    if out is not None:
        return NotImplemented
    indices = index_array(indices)
    if axis is None and (a.ndim < 2 or not 0 < indices.size * FEW_OF_MANY <= a.size):
        a, axis = a.reshape(-1), 0
    axis = axis if axis is None else normalize_axis_index(axis, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if indices.dtype == bool or mode != "raise":  # to `take`, booleans are 0 and 1
        indices = indices.astype(np.int64)
    extent = a.size if axis is None else a.shape[axis]
    if mode != "raise" and extent:
        indices = indices % extent if mode == "wrap" else indices.clip(0, extent - 1)
    if axis is not None:
        return a[along(axis, indices)]
    index = np.unravel_index(in_bounds(indices, 0, extent).ravel(), a.shape)
    flat = type(a)(values_at(a._operand, index))
    return flat.reshape(indices.shape) if indices.ndim else flat[0]


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    # NumPy checks the shapes, on an array that takes no memory.
    shape = np.broadcast_to(np.broadcast_to(False, array.shape), shape).shape
    return type(array)(broadcast(array._operand, shape))


def tile(A: Any, reps: Any) -> Any:
    if not parts_of(A):
        return NotImplemented
    counts = [as_integer(n, "each of reps") for n in (reps if np.iterable(reps) else [reps])]
    if min(counts, default=0) < 0:
        raise ValueError(f"reps={reps} must not be negative")
    rank = max(A.ndim, len(counts))
    sizes, counts = [*[1] * rank, *A.shape][A.ndim :], [*[1] * rank, *counts][len(counts) :]
    spaced = A.reshape([n for size in sizes for n in (1, size)])
    pairs = list(zip(counts, sizes, strict=True))
    tiles = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return tiles.reshape([count * size for count, size in pairs])


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if axis is None or not a.ndim:
        a, axis = a.reshape(-1), axis or 0
    axis = normalize_axis_index(axis, a.ndim)
    return a[along(axis, np.repeat(np.arange(a.shape[axis]), index_array(repeats)))]


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError(f"shift={shift} and axis={axis} must be scalars or flat sequences")
    shifts = [0] * a.ndim
    for step, along_axis in pairs:
        shifts[along_axis] += int(step)
    for i, (extent, step) in enumerate(zip(a.shape, shifts, strict=True)):
        if extent and step % extent:
            a = a[along(i, np.roll(np.arange(extent), step % extent))]
    return a


def _all_quantized(arrays: Sequence[Any]) -> list[Any]:
    for number, array in enumerate(arrays := list(arrays)):
        if not parts_of(array):
            raise TypeError(
                f"array {number} is a {type(array).__name__}, which cannot be joined to quantized "
                "ones; quantize() it, or dequantize() the others"
            )
    return arrays


def concatenate(arrays: Sequence[Any], axis: int | None = 0, out: Any = None) -> Any:
    if out is not None:
        return NotImplemented
    arrays = _all_quantized(arrays)
    if axis is None:
        arrays, axis = [array.reshape(-1) for array in arrays], 0
    pieces = [array._operand for array in arrays]
    joined = joining.concatenate(pieces, normalize_axis_index(axis, pieces[0].ndim or 1))
    warn_if_grown(joined, *pieces)
    return type(arrays[0])(joined)


def stack(arrays: Sequence[Any], axis: int = 0, out: Any = None) -> Any:
    if out is not None:
        return NotImplemented
    arrays = _all_quantized(arrays)
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"arrays to stack must have one shape, but have {sorted(shapes)}")
    return concatenate([expand_dims(array, axis) for array in arrays], axis)


def vstack(tup: Sequence[Any]) -> Any:
    return concatenate([a[(None,) * (2 - a.ndim) + (...,)] for a in _all_quantized(tup)])


def hstack(tup: Sequence[Any]) -> Any:
    arrays = [a if a.ndim else a[None] for a in _all_quantized(tup)]
    return concatenate(arrays, min(arrays[0].ndim - 1, 1))


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        cuts = list(indices_or_sections)
    elif (count := int(indices_or_sections)) < 1:
        raise ValueError(f"the number of sections must be 1 or more, not {count}")
    else:
        size, longer = divmod(ary.shape[axis], count)
        cuts = [i * size + min(i, longer) for i in range(1, count)]
    return [ary[along(axis, slice(*ends))] for ends in zip([0, *cuts], [*cuts, None], strict=True)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(pieces):
        raise ValueError(
            f"{len(pieces)} sections do not divide {ary.shape[axis]} equally; use array_split"
        )
    return pieces
