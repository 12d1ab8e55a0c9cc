"""Hypothesis strategies over every scheme and geometry."""

import numpy as np
from hypothesis import strategies as st

import qarray as qa
from qarray._scheme.elements import NAMES
from qarray._scheme.scale_types import GLOBAL_TYPES, NAMED_SCALES, OFFSET_TYPES, SCALE_TYPES

from .helpers import varied

CODEBOOKS = [
    (0.5, -1.0, 0.0, 2.0),
    (0.0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4, -0.0, -1 / 192, -2 / 3, -1, -1 / 3,
     -1 / 2, -1 / 6, -1 / 4),
    tuple(np.tan(np.linspace(-1.3, 1.2, 64))),
]  # fmt: skip
EDGES = st.sampled_from([1, 2, 3, 8, 16, 32, 48, 64, 128, 256, 4096, -1])
seeds = st.integers(0, 2**16)


def _global_blocks(block):
    """Those that cover whole blocks of `block` in any shape of up to 4 axes, along any axis."""

    def multiples(edge):
        return st.sampled_from([-1] if edge == -1 else [edge, 2 * edge, 3 * edge, 8 * edge, -1])

    if block is None:
        return st.just((-1,) * 4)
    if isinstance(block, tuple):
        return st.tuples(*map(multiples, block))
    return multiples(block) | st.tuples(*[multiples(block)] * 4)


@st.composite
def schemes(draw):
    element = draw(st.sampled_from([*NAMES, *CODEBOOKS]))
    scale = draw(st.sampled_from(list(NAMED_SCALES)) | st.sampled_from(list(SCALE_TYPES)))
    block = draw(EDGES | st.none() | st.lists(EDGES, min_size=2, max_size=3).map(tuple))
    affines, outer = [None], {}
    if "int" in element:
        affines.append("zero_point")
    # Integer offsets are chosen only for a table that starts at zero.
    if scale in OFFSET_TYPES and ("uint" in element or not SCALE_TYPES[scale].integers):
        affines.append("offset")
    if SCALE_TYPES[scale].integers or scale not in NAMED_SCALES or draw(st.booleans()):
        outer = {
            "two_level": True,
            "global_block": draw(st.none() | _global_blocks(block)),
            "global_type": draw(st.sampled_from(GLOBAL_TYPES)),
        }
    affine = draw(st.sampled_from(affines))
    return qa.Scheme(element, block=block, scale=scale, affine=affine, **outer)


@st.composite
def shapes_and_axes(draw):
    """Rank 1 to 4, with one long axis that is usually the packed one."""
    shape = draw(st.lists(st.integers(1, 7), max_size=3))
    axis = draw(st.integers(0, len(shape)))
    shape.insert(axis, draw(st.integers(1, 300) | st.sampled_from([32, 256, 2048, 2100])))
    return tuple(shape), draw(st.sampled_from([axis, axis, -1]))


def values_for(scheme, shape, seed):
    x = varied(*shape, seed=seed)
    return np.abs(x) if str(scheme.element).startswith("uint") and not scheme.affine else x
