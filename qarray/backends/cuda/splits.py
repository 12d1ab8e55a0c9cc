"""Giving a product that is split along K the memory where its parts meet."""

from __future__ import annotations

from .arguments import Splits
from .geometry import Cuts
from .gpu import Gpu
from .memory import COUNTER_BYTES


def splits_of(gpu: Gpu, cuts: Cuts, blocks: int, sums: int) -> Splits:
    """For a layer of `blocks` thread blocks, each of which has `sums` floats."""
    if cuts.splits == 1:
        return Splits(None, None, *cuts)
    assert 4 * blocks <= COUNTER_BYTES
    workspace = gpu.workspace(4 * blocks, 4 * blocks * cuts.splits * sums)
    return Splits(workspace.partials, workspace.counters, *cuts)
