"""Checking the scales, zero points and offsets that a caller supplies, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._common import FLOAT32, Array, Shape
from .._scheme import Scheme, element_of, scale_type_of, scheme_name
from .._scheme.candidates import LEAST_IMPORTANCE
from .._scheme.rules import rounding_limit
from .inputs import host_array

WIDER_SCALE = "use a wider scale type, such as scale='float32', or a global scale (two_level=True)"


def check_levels(
    scheme: Scheme, scales: Any, global_scale: Any, zero_points: Any, offsets: Any
) -> None:
    """Refuse a term that the scheme lacks, and scales whose global scale is missing."""
    name = scheme_name(scheme)
    if global_scale is not None and not scheme.two_level:
        raise ValueError(
            f"global_scale was given, but {name} has one level; drop it or use two_level=True"
        )
    if scales is not None and global_scale is None and scheme.two_level:
        raise ValueError(f"{name} has two levels, so scales needs global_scale beside it")
    for kind, given in ("zero_point", zero_points), ("offset", offsets):
        if given is not None and scheme.affine != kind:
            raise ValueError(
                f"{kind}s was given, but {name} has none; drop it or use affine={kind!r}"
            )
        if given is not None and scales is None:
            raise ValueError(f"{kind}s only has a meaning under known scales; pass scales too")


def refuse(wrong: Array, values: Array, argument: str, expected: str) -> None:
    """Raise a ValueError for the first of `values` where `wrong` is true, if there is one."""
    if wrong.any():
        index = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{argument}{where} is {values[index]}, but {expected}")


def _on_grid(value: Any, grid: Shape, argument: str) -> Array:
    array = host_array(value, argument)
    if array.shape == grid:
        return array
    if array.ndim == 0 or (array.size == 1 and set(grid) <= {1}):
        return np.broadcast_to(array.reshape(()), grid)
    raise ValueError(
        f"{argument} has shape {array.shape}, but expected a scalar or the grid's shape {grid}, "
        "one entry per block"
    )


def _finite_float32(array: Array, argument: str) -> Array:
    with np.errstate(over="ignore"):
        values = array.astype(FLOAT32)
    refuse(~np.isfinite(values), array, argument, "expected a finite float32")
    return values


def stored_bits(value: Any, grid: Shape, scheme: Scheme, argument: str, exact: bool) -> Array:
    """Scales or offsets in the scale type: rounded to nearest, or refused unless `exact`."""
    stored = scale_type_of(scheme)
    values = _finite_float32(_on_grid(value, grid, argument), argument)
    if stored.name == "e8m0":
        refuse(values <= 0, values, argument, "e8m0 holds only positive powers of two")
    elif not stored.signed:
        refuse(values < 0, values, argument, f"{stored.name} is never negative; use 'e4m3'")
        values = np.abs(values)  # -0.0 would set the sign bit
    too_large = np.abs(values) > rounding_limit(scheme)
    refuse(too_large, values, argument, f"{stored.name} ends at {stored.largest:g}; {WIDER_SCALE}")
    least = stored.smallest if stored.name == "e8m0" else -stored.largest
    bits = stored.to_bits(np.clip(values, least, stored.largest))
    if exact:
        expected = f"expected a value that {stored.name} holds exactly; round it to that type first"
        refuse(stored.to_float(bits) != values, values, argument, expected)
    return bits


def integers_within(array: Array, least: int, most: int, argument: str) -> Array:
    """`array`, once it is known to hold whole numbers from `least` to `most`."""
    expected = f"expected an integer from {least} to {most}"
    if array.dtype.kind not in "iu":
        array = array.astype(np.float64)
        refuse(array != np.floor(array), array, argument, expected)
    if array.size and not least <= array.min() <= array.max() <= most:
        refuse((array < least) | (array > most), array, argument, expected)
    return array


def affine_terms(
    zero_points: Any, offsets: Any, grid: Shape, scheme: Scheme, exact: bool
) -> Array | None:
    if offsets is not None:
        return stored_bits(offsets, grid, scheme, "offsets", exact)
    if zero_points is None:
        return None
    element, points = element_of(scheme), _on_grid(zero_points, grid, "zero_points")
    return integers_within(points, *element.code_range, "zero_points").astype(element.code_dtype)


def checked_importance(value: Any, shape: Shape) -> Array:
    """Float32 weights of `shape`'s rank, not yet broadcast, from `LEAST_IMPORTANCE` to 1."""
    given = host_array(value, "importance")
    sizes = zip(given.shape[::-1], shape[::-1], strict=False)
    if given.ndim > len(shape) or any(size not in (1, extent) for size, extent in sizes):
        raise ValueError(
            f"importance has shape {given.shape}, which does not broadcast to x's shape {shape}; "
            "give one weight per column, per row or per value"
        )
    weights = given.astype(np.float64 if given.itemsize > 4 else FLOAT32)
    wrong = ~(np.isfinite(weights) & (weights >= 0))
    refuse(wrong, given, "importance", "expected a finite weight that is not negative")
    with np.errstate(under="ignore"):
        weights /= weights.max(initial=0) or 1
    np.maximum(weights, LEAST_IMPORTANCE, out=weights)
    return weights.astype(FLOAT32, copy=False).reshape(
        (1,) * (len(shape) - given.ndim) + given.shape
    )


def checked_global_scale(value: Any, may_be_zero: bool) -> Array:
    array = host_array(value, "global_scale")
    if array.size != 1:
        raise ValueError(f"global_scale has shape {array.shape}, but expected a scalar")
    given = array.reshape(())
    scale = _finite_float32(given, "global_scale")
    refuse((scale < 0) | ((scale == 0) & ((given != 0) | (not may_be_zero))), given,
           "global_scale", "expected a positive float32")  # fmt: skip
    return scale
