"""Launching the search for scales."""

from __future__ import annotations

import math

from ..._common import Array, ceil_div
from ..._parts import Parts
from ..._scheme.candidates import LEAST_VARIANCE, MARGIN
from ..._scheme.rules import Rule
from . import arguments
from .arguments import MAX_AXES, divisor, traits_of
from .compiler import Kernel
from .gpu import Gpu, item_strides

THREADS = 256
VALUES_PER_THREAD = 4  # of a block's row


def search_scales(
    gpu: Gpu, chosen: arguments.Quantize, x: Array, importance: Array | None, out: Parts, rule: Rule
) -> None:
    """Improve on the scales that the job `chosen` has just found from its ranges."""
    assert rule.candidates is not None
    weights = (0,) * x.ndim if importance is None else item_strides(importance)
    edges = map(min, out.block_shape, out.shape)
    line, *others = reversed(list(zip(out.shape, edges, item_strides(x), weights, strict=True)))
    axes = [line, *(axis for axis in others if axis[0] > 1)]
    if len(axes) > MAX_AXES + 1:
        raise ValueError(
            f"shape {out.shape} has more than the {MAX_AXES + 1} axes that a search on a GPU "
            "handles; reshape the array"
        )
    team = min(1 << (ceil_div(line[1], VALUES_PER_THREAD) - 1).bit_length(), THREADS)
    job = arguments.Search(
        chosen.x, gpu.address(importance), chosen.out, chosen.rule, chosen.ranges, chosen.cells,
        math.prod(edge for _, edge, *_ in others),
        team, len(axes), len(rule.candidates), MARGIN, LEAST_VARIANCE,
    )  # fmt: skip
    for i, candidate in enumerate(rule.candidates.tolist()):
        job.candidates[i] = arguments.Candidate(*candidate[:5])
    for i, (extent, edge, *strides) in enumerate(axes):
        cells = divisor(ceil_div(extent, edge))
        job.axes[i] = arguments.SearchAxis(cells, divisor(edge), extent, *strides)
    kernel = Kernel("search_scales", traits_of(out.scheme, x.dtype))
    gpu.launch(kernel, job, ceil_div(chosen.cells * team, THREADS), THREADS)
