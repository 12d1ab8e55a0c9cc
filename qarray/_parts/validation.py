"""The one validator of stored arrays, wherever they come from."""

from __future__ import annotations

import numpy as np

from .._common import Array
from .._scheme.scale_types import ScaleType
from .parts import Parts


def structural_flaw(parts: Parts) -> str | None:
    """Which invariant of `Parts` these host arrays break, if any. Kernels rely on them all."""
    expected, arrays = parts.layout.stored(), parts.arrays()
    if arrays.keys() != expected.keys():
        return f"it stores {', '.join(arrays)}, but its scheme has {', '.join(expected)}"
    for name, (shape, dtype) in expected.items():
        array = arrays[name]
        if (array.shape, array.dtype) != (shape, dtype):
            return f"{name} is {array.dtype} of shape {array.shape}, not {dtype} of shape {shape}"
        long = array.size and shape[parts.axis : parts.axis + 1] > (1,)
        if long and array.strides[parts.axis] != array.itemsize:
            return f"{name} is not contiguous along the packed axis"
    lines = parts.lines()
    used = lines.shape[-1] * parts.element.bits % 32
    if used and (lines.words[..., -1] >> used).any():
        return "the bits after the end of a line are not zero"
    return None


def _largest(bits: Array, stored: ScaleType) -> Array:
    """The greatest magnitude, or NaN. Floats order like their bits, so nothing is widened."""
    sign = 0 if stored.exponent_only else 1 << (8 * bits.itemsize - 1)
    top = int(bits.max(initial=0)) & ~sign
    if sign:
        top = max(top, int(bits.view(f"i{bits.itemsize}").max(initial=0)))
    return stored.to_float(np.array(top, stored.storage))


def flaw(parts: Parts) -> str | None:
    """A structural flaw, or else a stored value that no checked `quantize` produces."""
    if problem := structural_flaw(parts):
        return problem
    stored = parts.scale_type
    with np.errstate(all="ignore"):
        largest = _largest(parts.scale_bits, stored)
        if not np.isfinite(largest):
            return "a scale is NaN or infinite"
        if not stored.signed and parts.scale_bits.max(initial=0) > stored.largest_bits:
            return f"a scale is negative, which {stored.name} never is"
        outer = parts.global_scale
        if outer is not None and not (0 <= outer < np.inf and np.isfinite(largest * outer)):
            return f"the global scale {outer} is negative, or does not give finite scales"
        if parts.affine is not None and parts.scheme.affine == "offset":
            if not np.isfinite(_largest(parts.affine, stored)):
                return "an offset is NaN or infinite"
        elif parts.affine is not None:
            least, most = parts.element.code_range
            if parts.affine.min(initial=0) < least or parts.affine.max(initial=0) > most:
                return f"a zero point is outside {least} to {most}"
    return None
