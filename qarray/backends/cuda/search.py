"""Launching the search for scales."""

from __future__ import annotations

import math

from ..._common import Array, ceil_div, round_up
from ..._parts import Parts
from ..._scheme.candidates import LEAST_VARIANCE, MARGIN, Candidate, siblings
from ..._scheme.rules import Rule
from . import arguments
from .arguments import MAX_AXES, divisor, traits_for
from .compiler import Kernel
from .gpu import Gpu, global_strides, item_strides

THREADS = 256
VALUES_PER_THREAD = 4  # of a block's row


def search_scales(
    gpu: Gpu, chosen: arguments.Quantize, x: Array, importance: Array | None, out: Parts, rule: Rule
) -> None:
    """Improve on the scales that the job `chosen` has just found from its ranges."""
    assert rule.candidates is not None
    weights = (0,) * x.ndim if importance is None else item_strides(importance)
    blocks = out.block_shape, out.layout.global_shape or out.shape
    edges = [map(min, block, out.shape) for block in blocks]
    strides = item_strides(x), weights, global_strides(out)
    line, *others = reversed(list(zip(out.shape, *edges, *strides, strict=True)))
    axes = [line, *(axis for axis in others if axis[0] > 1)]
    if len(axes) > MAX_AXES + 1:
        raise ValueError(
            f"shape {out.shape} has more than the {MAX_AXES + 1} axes that a search on a GPU "
            "handles; reshape the array"
        )
    team = min(1 << (ceil_div(line[1], VALUES_PER_THREAD) - 1).bit_length(), THREADS)
    joint, line_cells = siblings(out.scheme) * (not rule.global_given), ceil_div(*line[:2])
    slots = round_up(line_cells, joint or 1)
    job = arguments.Search(
        chosen.x, gpu.address(importance), chosen.out, chosen.rule, chosen.ranges, chosen.cells,
        math.prod(edge for _, edge, *_ in others), divisor(slots),
        team, joint, len(axes), len(rule.candidates), MARGIN, LEAST_VARIANCE,
    )  # fmt: skip
    for i, each in enumerate(map(Candidate._make, rule.candidates.tolist())):
        whole = map(int, (each.nudge, each.negate, each.anchor, each.slide))
        job.candidates[i] = arguments.Candidate(each.factor, each.inset, each.headroom, *whole)
    for i, (extent, edge, global_edge, *steps) in enumerate(axes):
        divisors = map(divisor, (ceil_div(extent, edge), edge, global_edge))
        job.axes[i] = arguments.SearchAxis(*divisors, extent, *steps)
    kernel = Kernel("search_scales", traits_for(out.layout, x.dtype))
    gpu.launch(kernel, job, ceil_div(chosen.cells // line_cells * slots * team, THREADS), THREADS)
