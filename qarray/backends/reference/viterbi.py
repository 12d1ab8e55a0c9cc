"""Viterbi's search of a trellis, with error feedback along each surviving path."""

from __future__ import annotations

import numpy as np

from ..._common import Array
from ..._scheme.trellises import START_BITS, Trellis
from ..protocol import Wanted


def search(trellis: Trellis, wanted: Wanted, scales: Array) -> tuple[Array, Array]:
    values, roots, shares = wanted
    (columns, blocks), states = values.shape, trellis.states
    levels = trellis.window_levels[:, None] * scales  # [window, block]
    parents, each = np.arange(len(levels)) >> trellis.bits, np.arange(blocks)
    costs = np.where(np.arange(states) < 2**START_BITS, 0, np.inf)[:, None]
    # What each state's surviving path would round in every column.
    targets = np.broadcast_to(values.T, (states, blocks, columns))
    survivors = []
    for column in range(columns):
        misses = (targets[parents, :, column] - levels) * roots[column]
        totals = (costs[parents] + misses.astype(np.float64) ** 2).reshape(-1, states, blocks)
        windows, costs = totals.argmin(0) * states + np.arange(states)[:, None], totals.min(0)
        survivors.append(windows)
        if shares is not None:
            errors = values[column] - levels[windows, each]
            targets = targets[parents[windows], each] + errors[..., None] * shares[column]
    path, state = np.empty(values.shape, np.uint16), costs.argmin(0)
    for column in reversed(range(columns)):
        path[column] = survivors[column][state, each]
        state = parents[path[column]]
    return path, costs.min(0).astype(np.float32)
