"""The constants of the rules that choose scales, worked out once for every back end."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import ml_dtypes
import numpy as np

from .._common import Array, DType
from .candidates import candidates
from .scheme import Scheme, element_of, scale_type_of

Method = Literal["peak", "ceil", "search", "given"]

# What a back end saw while quantizing, as a bit set over all blocks.
NON_FINITE = 1  # a block held NaN or infinity
NEGATIVE = 2  # an unsigned element met a negative value
OVERFLOW = 4  # a scale or offset was out of range, or its block decoded to infinity
UNDERFLOW = 8  # a block that needed a scale got one too small for the scale type
HELD = 16  # a block that needed a scale got one that the scale type holds

FLOAT32_MAX = float(np.finfo(np.float32).max)
SMALLEST_GLOBAL_SCALE = 2.0**-126


@dataclass(frozen=True, eq=False)
class Rule:
    """How to choose scales. `backends/reference` spells out what each constant does.

    Every float here is exact in float32.
    """

    method: Method
    global_given: bool  # the output already holds its global scale
    affine_given: bool  # the output already holds its zero points or offsets
    rounds_up: bool  # take the next stored scale where the nearest would clip
    flips: bool  # a scale turns negative to put the peak on the table's longer end
    reach: float  # the table value that a block's peak, or an affine block's span, maps to
    exponent: int  # the exponent of `reach`, for the OCP floor rule
    global_top: float  # the inner scale that the global scale gives the largest block
    scale_limit: float  # a wanted scale above this overflows
    offset_limit: float  # a wanted offset above this overflows
    offset_cap: float  # the largest stored offset that is finite in the array's dtype
    value_limit: float  # the least magnitude that rounds to infinity in the array's dtype
    candidates: Array | None  # what a search tries after the peak rule; see `candidates`


def auto_method(scheme: Scheme) -> Method:
    if scheme.element in ("iq4_nl", "cb4"):  # these tables were fitted with a search in the loop
        return "search"
    # With fine codes, the clipping from a coarse scale that was rounded down dominates the error.
    element = element_of(scheme)
    fine_codes = element.is_integer and element.bits >= 6
    return "ceil" if fine_codes and scheme.scale in ("e4m3", "ue4m3", "bfloat16") else "peak"


def _halfway_past_largest(dtype: DType) -> float:
    info = ml_dtypes.finfo(dtype)
    largest = float(info.max)
    return largest + 2.0 ** (math.floor(math.log2(largest)) - info.nmant - 1)


def rounding_limit(scheme: Scheme) -> float:
    """The largest float32 that counts as within the range of the scheme's scale type."""
    scale = scale_type_of(scheme)
    if scale.wide:
        return FLOAT32_MAX
    return float(np.nextafter(np.float32(_halfway_past_largest(scale.dtype)), np.float32(0)))


@lru_cache(maxsize=1024)
def make_rule(
    scheme: Scheme,
    method: Method,
    dtype: DType,
    global_given: bool,
    affine_given: bool,
    block_size: int = 1,
) -> Rule:
    element, scale = element_of(scheme), scale_type_of(scheme)
    flips = not scheme.affine and scale.signed and element.top != -element.bottom
    if scheme.affine:
        reach = float(np.float32(element.top - element.bottom))
    elif flips or element.top <= 0:
        reach = max(element.top, -element.bottom)
    else:
        reach = element.top
    # The floor rule would clip up to half of an affine block's span.
    rounds_up = method == "ceil" or (scale.exponent_only and scheme.affine is not None)
    scale_limit = rounding_limit(scheme)
    if rounds_up and not scale.wide:
        scale_limit = scale.largest * (1 + 2.0**-10)  # room for the global scale's rounding

    dtype_max = float(ml_dtypes.finfo(dtype).max)
    cap = scale.to_bits(np.float32(min(dtype_max, scale.largest)))
    if scale.to_float(cap) > dtype_max:
        cap = cap - 1
    return Rule(
        method=method,
        global_given=global_given,
        affine_given=affine_given,
        rounds_up=rounds_up,
        flips=flips,
        reach=reach,
        exponent=math.frexp(reach)[1] - 1,
        # At the top of a wide scale type, the global scale itself would underflow.
        global_top=1.0 if scale.wide else scale.largest,
        scale_limit=float(np.float32(scale_limit)),
        offset_limit=rounding_limit(scheme),
        offset_cap=float(scale.to_float(cap)),
        value_limit=math.inf if dtype == np.float32 else _halfway_past_largest(dtype),
        candidates=candidates(scheme, reach, flips, block_size) if method == "search" else None,
    )
