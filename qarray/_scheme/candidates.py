"""The fixed candidates that `method="search"` tries for each block, shared by every back end."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._common import Array
from .scheme import Scheme, element_of

# A candidate must beat the best so far by this factor. Rounding in the sums of errors is then
# never why the peak rule's scale, or an earlier candidate that ties, is replaced.
MARGIN = 1 - 2.0**-14
# Importance is scaled to at most 1 and raised to at least this, so that weighted errors neither
# overflow nor vanish, and a block of zero importance is searched as if it were uniform.
LEAST_IMPORTANCE = 2.0**-80
FINE_SCALES = ("float32", "float16", "bfloat16")


class Candidate(NamedTuple):
    """A change to the peak rule's scale, whose magnitude is `span / reach`."""

    factor: float = 1  # multiplies `span` before the scale is rounded
    nudge: int = 0  # is added to the rounded magnitude's bits
    negate: bool = False  # the peak goes to the table's other end
    inset: float = 0  # the part of an affine block's range that is given up at its low end


def refits(scheme: Scheme) -> bool:
    """Whether a last candidate is the least-squares scale for the best codes so far."""
    return scheme.scale in FINE_SCALES and not scheme.affine


def _symmetric(scheme: Scheme, reach: float, flips: bool, extra: float) -> list[Candidate]:
    element, signs = element_of(scheme), (False, True) if flips else (False,)
    if scheme.scale == "e8m0":
        return [Candidate(nudge=1), Candidate(nudge=-1)]
    if scheme.scale not in FINE_SCALES:
        nudges = range(-2 - round(extra), 7)
        return [Candidate(1, nudge, sign) for sign in signs for nudge in nudges if nudge or sign]

    # Land the peak at several points around each end of the table, measured in its last gap.
    levels = np.unique(element.table[np.isfinite(element.table)]).astype(np.float64)
    levels = levels[levels >= element.bottom]
    ends = [(levels[-1], levels[-1] - levels[-2]), (-levels[0], levels[1] - levels[0])]
    if reach != element.top:
        ends.reverse()
    ends = [(end, gap) for end, gap in ends[: len(signs)] if end > 0]
    found = []
    for negate, (end, gap) in zip(signs, ends, strict=False):
        for landing in np.linspace(
            max(end - 1.05 * gap, 0.6 * end), end + (0.7 + 0.6 * extra) * gap, 16 // len(ends)
        ):
            found.append(Candidate(reach / landing, negate=negate))
    return found


def _affine(scheme: Scheme, extra: float) -> list[Candidate]:
    step = min(1 / (len(element_of(scheme).table) - 1), 0.2)
    insets = [min(step * (1 + extra) * part, 0.4) for part in (-0.2, 0, 0.25, 0.55)]
    if scheme.scale == "e8m0":
        return [
            Candidate(1, nudge, inset=inset) for nudge in (0, -1) for inset in (0, 0.1, 0.2, 0.3)
        ]
    return [
        Candidate(1 - low - high, inset=low) for low in insets for high in insets if low or high
    ]


def candidates(scheme: Scheme, reach: float, flips: bool, block_size: int) -> Array:
    """A float32 row for each `Candidate`, for blocks of `block_size` values."""
    # The peak of a larger block lies further out, so clipping more of it pays.
    extra = min(max(math.log2(block_size) - 5, 0), 8)
    found = _affine(scheme, extra) if scheme.affine else _symmetric(scheme, reach, flips, extra)
    return np.array(found, np.float32)
